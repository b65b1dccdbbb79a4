"""Tell a corpus's format, and read it."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice

from msgspec import structs

from streamload.corpora.common.fields import with_label_file
from streamload.corpora.common.paths import is_audio, visible_names
from streamload.corpora.common.record import ReadOptions, Record
from streamload.corpora.common.rows import columns
from streamload.corpora.common.tarlists import LIST_SUFFIXES, NEMO_MANIFEST, is_bucket, is_tar
from streamload.corpora.common.text import lines, parse_object
from streamload.corpora.folders import METADATA_NAMES, read_folder
from streamload.corpora.jsonl import read_jsonl
from streamload.corpora.kaldi import read_kaldi
from streamload.corpora.lhotse import kind_of, read_lhotse
from streamload.corpora.parquet import read_parquet
from streamload.corpora.rttm import read_rttm
from streamload.corpora.shar import is_shar, read_shar
from streamload.corpora.tables import find_header, read_common_voice, read_ljspeech, read_table
from streamload.corpora.tars import read_tars
from streamload.errors import DataError
from streamload.storage.location import Location, absolute, suffix_of
from streamload.storage.remote import Remote

Reader = Callable[[Location, ReadOptions], Iterator[Record]]
_MANIFEST_SUFFIXES = ("jsonl", "json", "ndjson", "csv", "tsv", "list")


def _read_audiofolder(source: Location, options: ReadOptions) -> Iterator[Record]:
    if source.is_folder():
        found = [name for name in METADATA_NAMES if (source / name).exists()]
        if not found:
            raise DataError(f"{source} holds none of {', '.join(METADATA_NAMES)}")
        source = source / found[0]
    options = structs.replace(options, audio_root=options.audio_root or source.parent.url)
    read = {"jsonl": read_jsonl, "parquet": read_parquet}.get(source.suffix, read_table)
    return read(source, options, segments=False)


_READERS: dict[str, Reader] = {
    "jsonl": read_jsonl,
    "kaldi": read_kaldi,
    "folder": read_folder,
    "lhotse": read_lhotse,
    "shar": read_shar,
    "commonvoice": read_common_voice,
    "ljspeech": read_ljspeech,
    "csv": read_table,
    "audiofolder": _read_audiofolder,
    "parquet": read_parquet,
    "tar": read_tars,
    "rttm": read_rttm,
}
FORMATS = tuple(_READERS)
_WITH_ROWS = ("jsonl", "csv", "commonvoice", "ljspeech", "audiofolder", "parquet", "lhotse")


def read_corpus(name: str, options: ReadOptions, remote: Remote) -> Iterator[Record]:
    """The records of a corpus, in a fixed order.

    A faulty row has `problem` set; a faulty file raises DataError.
    """
    format, source = detect(Location(name, remote), options)
    label_files = [option for option in options.fields if option.source.startswith("@")]
    inside = tuple(option for option in options.fields if option not in label_files)
    records = _READERS[format](source, structs.replace(options, fields=inside))
    for option in label_files:
        if format not in _WITH_ROWS:
            raise DataError(
                f"--field {option.name}=@FILE matches lines with the rows of a manifest or table, "
                f"but {source} is read as {format!r}, which has no order of rows"
            )
        records = with_label_file(records, option, source.at(absolute(option.source[1:])))
    first = next(records, None)
    if first is None:
        raise DataError(
            f"{source}, read as {format!r}, holds no samples; check the path, or set --format"
        )
    yield first
    yield from records


def detect(source: Location, options: ReadOptions) -> tuple[str, Location]:
    """The format, and what its reader should get: for a folder with one manifest, that manifest."""
    format = options.format or ("rttm" if options.rttm or options.uem else None)
    if format is not None and format not in FORMATS:
        raise DataError(f"there is no format {format!r}; choose from {', '.join(FORMATS)}")
    if format == "tar" or (format is None and is_tar(source.url)):
        return "tar", source  # a pattern is not a path yet
    source = source.at(absolute(source.url))
    if format is not None:
        return format, source
    if source.is_folder():
        return _of_folder(source, options)
    if format := _of_file(source, options):
        return format, source
    raise DataError(
        f"the format of {source} is not recognised; set --format to one of {', '.join(FORMATS)}"
    )


def _of_file(path: Location, options: ReadOptions) -> str | None:
    name, suffix = path.name, path.suffix
    if name in ("wav.scp", "feats.scp", "segments"):
        return "kaldi"
    if name == NEMO_MANIFEST:
        return "tar"
    if suffix in ("parquet", "rttm"):
        return "audiofolder" if name in METADATA_NAMES else suffix
    if is_audio(name):
        raise DataError(f"{path} is one audio file; give the folder around it, or a manifest")
    if suffix in ("xlsx", "xls", "ods", "zip", "arrow"):
        raise DataError(
            f"{path}: .{suffix} files are not read; unpack it, or save it as CSV or parquet"
        )
    head = [line for _, line in islice(lines(path), 20) if not line.startswith(("#", "//"))]
    if not head:
        raise DataError(f"{path} is empty")
    if suffix in ("json", "jsonl", "ndjson") or head[0][0] == "{":
        return _of_json(path, head, options)
    if suffix in LIST_SUFFIXES and is_tar(head[0]):
        return "tar"
    if header := find_header(path, options):
        is_hub = name in METADATA_NAMES and any(
            column.endswith("file_name") for column in header.names
        )
        return "commonvoice" if header.is_common_voice else "audiofolder" if is_hub else "csv"
    if suffix in ("csv", "txt") and not options.audio_column:
        piped = 2 * sum("|" in line for line in head) >= len(head)
        if piped or (name == "metadata.csv" and (path.parent / "wavs").is_folder()):
            return "ljspeech"
    return "csv" if suffix in ("csv", "tsv") else None


def _of_json(path: Location, head: list[str], options: ReadOptions) -> str:
    for line in head:
        try:
            row = parse_object(line)
        except DataError:
            continue
        kind = kind_of(row)
        if kind == "cuts" and '"shar"' in line:
            return "shar"
        if kind and not columns(tuple(row), options.audio_column, None, None).audio:
            return "lhotse"
        return "audiofolder" if path.name in METADATA_NAMES and "file_name" in row else "jsonl"
    return "jsonl"


def _of_folder(folder: Location, options: ReadOptions) -> tuple[str, Location]:
    names = visible_names(folder)
    suffixes = set(map(suffix_of, names))
    stems = {name.rpartition(".")[0] for name in names if is_audio(name)}
    if "wav.scp" in names or "feats.scp" in names:
        return "kaldi", folder
    if is_shar(names):
        return "shar", folder
    if "rttm" in suffixes or ("rttm" in names and (folder / "rttm").is_folder()):
        return "rttm", folder
    if "clips" in names and "tsv" in suffixes:
        return "commonvoice", folder
    if metadata := [(folder / name) for name in METADATA_NAMES if name in names]:
        return detect(metadata[0], options)
    if "parquet" in suffixes or ("data" in names and _holds_parquet(folder / "data")):
        return "parquet", folder
    if not stems and (suffixes & {"tar", "tgz"} or any(map(is_bucket, names))):
        return "tar", folder
    manifests = {
        name: format
        for name in names
        if suffix_of(name) in _MANIFEST_SUFFIXES and name.rpartition(".")[0] not in stems
        if (format := _of_manifest((folder / name), options))
    }
    if set(manifests.values()) == {"lhotse"}:
        return "lhotse", folder
    if len(manifests) > 1:
        raise DataError(
            f"{folder} holds several manifests ({', '.join(islice(manifests, 5))}); "
            "name one, or take only the audio with --format folder"
        )
    return next(
        ((format, (folder / name)) for name, format in manifests.items()), ("folder", folder)
    )


def _holds_parquet(folder: Location) -> bool:
    return folder.is_folder() and "parquet" in map(suffix_of, folder.names())


def _of_manifest(path: Location, options: ReadOptions) -> str | None:
    """The format of a file that lists audio; None for one that only lies in the same folder."""
    with suppress(DataError):
        format = _of_file(path, options)
        if format == "jsonl":
            row = parse_object(next(lines(path))[1])
            return format if columns(tuple(row), options.audio_column, None, None).audio else None
        return None if format == "csv" and not find_header(path, options) else format
    return None
