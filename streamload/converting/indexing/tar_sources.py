"""Whether the source of `index` is a set of tars, each of which becomes one shard."""

import contextlib
import warnings

from streamload.converting.output.folder import is_same_folder
from streamload.corpora.detect import detect, tar_or_columnar
from streamload.corpora.options import ReadOptions
from streamload.corpora.tars.patterns import expand, is_tar
from streamload.errors import DataError
from streamload.shards.reader import SetReader
from streamload.storage.location import Location, absolute


def tars_in(paths: list[str], options: ReadOptions, out: Location) -> list[Location] | None:
    """The tars, or None for any other corpus. Commands among them are never run."""
    if not paths or options.format not in (None, "tar"):
        return None
    if options.format or len(paths) > 1:
        tars = expand(paths, out.remote, allow_shell=True)
        if not (options.format or is_tar(tars[0].url) or _is_plain_tar(tars[0])):
            raise DataError(
                f"{tars[0]} is no tar, and only tars can be listed; name parquet files by a "
                "pattern in quotes, or index each corpus alone and merge the sets"
            )
        return tars
    if is_tar(paths[0]):
        is_columnar = tar_or_columnar(out.at(paths[0])) != "tar"
        return None if is_columnar else expand(paths, out.remote, allow_shell=True)
    try:
        tars = expand(paths, out.remote, allow_shell=True)
    except DataError:  # which the corpus's reader finds again, if it does list tars
        return None
    if not _is_plain_tar(tars[0]):
        return None
    source = out.at(absolute(paths[0]))
    is_folder_of_tars = source.is_folder() and not is_same_folder(source, out)
    return None if is_folder_of_tars and _is_more_than_its_tars(source, options) else tars


def _is_plain_tar(file: Location) -> bool:
    if file.is_pipe:
        return True
    if file.name.endswith(".tar"):
        return tar_or_columnar(file) == "tar"
    with contextlib.suppress(FileNotFoundError, IsADirectoryError):
        return not file.is_glob and (file.size() or 0) > 512 and file.read(257, 5) == b"ustar"
    return False


def _is_more_than_its_tars(folder: Location, options: ReadOptions) -> bool:
    """A set with a damaged manifest or index is not, since its tars can mend it."""
    with contextlib.suppress(DataError):
        format, _ = detect(folder, options)
        if format == "streamload":
            shards = SetReader(folder)
            return bool(shards.group_by) or any(
                shard.added or (shard.entry.tar_size and shard.index.same_recording.any())
                for shard in shards.shards()
            )
        if format not in ("tar", "shar"):
            warnings.warn(
                f"the tars in {folder} are indexed; for the corpus beside them, pass "
                f"--format {format} or name its manifest",
                stacklevel=4,
            )
        return format == "shar"
    return False
