"""Telling a corpus's format from its name and its first bytes or lines."""

from contextlib import suppress
from itertools import islice

from streamload.corpora.annotations import transcripts
from streamload.corpora.annotations.survey import label_files
from streamload.corpora.annotations.timed_text import FORMAT_OF_SUFFIX
from streamload.corpora.columnar.files import (
    format_in,
    format_of,
    is_saved_dataset,
    is_saved_on_the_web,
)
from streamload.corpora.formats.fairseq import is_fairseq
from streamload.corpora.formats.folder import METADATA_NAMES
from streamload.corpora.formats.lhotse import kind_of
from streamload.corpora.formats.lhotse_shar import is_shar
from streamload.corpora.formats.lists import is_fleurs
from streamload.corpora.formats.mls import TRANSCRIPTS, is_mls
from streamload.corpora.formats.own_sets import is_own_set
from streamload.corpora.formats.tables import find_header, is_common_voice
from streamload.corpora.options import NO_COLUMN, USE_AN_ITERABLE, ReadOptions
from streamload.corpora.parsing.columns import columns
from streamload.corpora.parsing.json_rows import objects, shape_of
from streamload.corpora.parsing.paths import is_audio, visible_names
from streamload.corpora.parsing.text import lines, share
from streamload.corpora.tars.patterns import (
    LIST_SUFFIXES,
    NEMO_MANIFEST,
    expand,
    expand_braces,
    is_bucket,
    is_tar,
)
from streamload.errors import DataError
from streamload.storage.location import Location, suffix_of

_JSON_SUFFIXES = ("jsonl", "json", "ndjson")
_MANIFEST_SUFFIXES = (*_JSON_SUFFIXES, "csv", "tsv", "list")
_UNREAD_SUFFIXES = ("xlsx", "xls", "ods", "zip", "7z", "rar", "bz2", "xz", "zst")


def detect(source: Location, options: ReadOptions) -> tuple[str, Location]:
    """The format, and what its reader should get: for a folder with one manifest, that manifest."""
    if options.rttm or options.uem:
        return "rttm", source
    if source.suffix == "parquet" and not source.is_folder():  # it may be a pattern
        return "audiofolder" if source.name in METADATA_NAMES else "parquet", source
    if is_own_set(source):
        return "streamload", source
    if source.is_folder():
        format, source = _of_folder(source, options)
    elif is_saved_on_the_web(source):
        format = "arrow"
    elif found := _columnar_format(source) or _of_file(source, options):
        format = found
    elif transcripts.is_named_as_transcripts(source):
        format = "transcripts"
    else:
        raise DataError(
            f"the format of {source} is not recognised; name it with --format, or the columns of "
            f"a list with --columns. Or {USE_AN_ITERABLE}"
        )
    return tar_or_columnar(source) if format == "tar" else format, source


def tar_or_columnar(source: Location) -> str:
    """The format of files that are named as tars. CosyVoice names its parquet files so."""
    with suppress(DataError):
        return format_of(expand(source.url, source.remote)[0]) or "tar"
    return "tar"


def _columnar_format(source: Location) -> str | None:
    """By the file's content, or that of the first file of a pattern."""
    first = source.at(expand_braces(source.url)[0]) if "{" in source.url else source
    return format_of(first.matches()[0] if first.is_glob else first)


def _of_file(path: Location, options: ReadOptions) -> str | None:
    name, suffix = path.name, path.suffix
    if name in ("wav.scp", "feats.scp", "segments"):
        return "kaldi"
    if name == NEMO_MANIFEST:
        return "tar"
    if suffix in ("rttm", "stm"):
        return suffix
    if suffix in FORMAT_OF_SUFFIX:
        return FORMAT_OF_SUFFIX[suffix]
    has_audio = name == TRANSCRIPTS and (options.audio_root or (path.parent / "audio").is_folder())
    if has_audio and is_mls(path):
        return "mls"
    if is_audio(name):
        raise DataError(f"{path} is one audio file; give the folder around it, or a manifest")
    if suffix in _UNREAD_SUFFIXES:
        remedy = "unpack it, or save it as CSV or parquet"
        raise DataError(f"{path}: .{suffix} files are not read; {remedy}")
    if options.columns:
        return "ljspeech"
    if suffix in _JSON_SUFFIXES:
        return _of_json(path, options)
    head = [line for _, line in islice(lines(path), 20) if not line.startswith(("#", "//"))]
    if not head:
        raise DataError(f"{path} is empty")
    if head[0][0] == "{":
        return _of_json(path, options)
    if suffix in LIST_SUFFIXES and is_tar(head[0]):
        return "tar"
    return _of_table(path, head, options)


def _of_table(path: Location, head: list[str], options: ReadOptions) -> str | None:
    name, suffix = path.name, path.suffix
    if header := find_header(path, options):
        if is_common_voice(header):
            return "commonvoice"
        is_hub = name in METADATA_NAMES and any(c.endswith("file_name") for c in header.names)
        return "audiofolder" if is_hub else "csv"
    if is_fairseq(head):
        return "fairseq"
    if suffix in ("csv", "txt", "tsv", "list", "cleaned") and not options.audio_column:
        is_piped = share(lambda line: "|" in line, head) >= 0.5 and suffix != "tsv"
        has_wavs = name == "metadata.csv" and (path.parent / "wavs").is_folder()
        if is_piped or has_wavs or is_fleurs(head):
            return "ljspeech"
    return "csv" if suffix in ("csv", "tsv") else None


def _of_json(path: Location, options: ReadOptions) -> str:
    if shape_of(path, options.named) == "audios":
        return "gigaspeech"
    found = [row for _, row in islice(objects(path, options.named), 20)]
    if not found:
        raise DataError(f"{path} is empty")
    row = next((row for row in found if isinstance(row, dict)), {})
    kind = kind_of(row)
    if kind == "cuts" and "'shar'" in str(row):
        return "shar"
    if kind and not columns(tuple(row), options.named).audio:
        return "lhotse"
    return "audiofolder" if path.name in METADATA_NAMES and "file_name" in row else "jsonl"


def _of_folder(folder: Location, options: ReadOptions) -> tuple[str, Location]:
    names = visible_names(folder)
    suffixes = set(map(suffix_of, names))
    stems = {name.rpartition(".")[0] for name in names if is_audio(name)}
    if "wav.scp" in names or "feats.scp" in names:
        return "kaldi", folder
    if {"state.json", "dataset_dict.json"} & set(names) and is_saved_dataset(folder):
        return "arrow", folder
    if is_shar(names):
        return "shar", folder
    for kind in ("rttm", "stm"):
        if kind in suffixes or (kind in names and (folder / kind).is_folder()):
            return kind, folder
    if TRANSCRIPTS in names and "audio" in names and is_mls(folder / TRANSCRIPTS):
        return "mls", folder
    if "clips" in names and "tsv" in suffixes:
        return "commonvoice", folder
    if metadata := [folder / name for name in METADATA_NAMES if name in names]:
        return detect(metadata[0], options)
    if "parquet" in suffixes or ("data" in names and _holds_parquet(folder / "data")):
        return "parquet", folder
    if not stems and (suffixes & {"tar", "tgz"} or any(map(is_bucket, names))):
        return "tar", folder
    manifests = {
        name: format
        for name in names
        if suffix_of(name) in _MANIFEST_SUFFIXES and name.rpartition(".")[0] not in stems
        if (format := _of_manifest(folder / name, options))
    }
    if set(manifests.values()) == {"lhotse"}:
        return "lhotse", folder
    if len(manifests) > 1:
        raise DataError(
            f"{folder} holds several manifests ({', '.join(islice(manifests, 5))}); "
            "name one, or take only the audio with --format folder"
        )
    if not manifests:
        return (None if stems else format_in(folder, names)) or _of_labels(folder, options), folder
    name, format = manifests.popitem()
    return format, folder / name


def _of_labels(folder: Location, options: ReadOptions) -> str:
    """The format of a folder without a manifest. Labels that would be left lying stop the run."""
    if options.text_column == NO_COLUMN or not (found := label_files(folder, options)):
        return "folder"
    if any(is_own and file.suffix in transcripts.SUFFIXES for file, is_own in found):
        return "transcripts"
    timed = sorted({FORMAT_OF_SUFFIX.get(file.suffix, "") for file, _ in found} - {""})
    if len(timed) > 1:
        raise DataError(f"{folder} holds {' and '.join(timed)} files; choose one with --format")
    if timed:
        return timed[0]
    formats = {file: _of_manifest(file, options) for file, _ in found}
    manifests = [file for file, format in formats.items() if format]
    if not manifests and any(map(transcripts.is_named_as_transcripts, formats)):
        return "transcripts"
    file, is_own = (manifests[0], False) if manifests else found[0]
    alone = "take the audio alone with --format folder"
    if formats[file]:
        root = f" with --audio-root {folder}" if formats[file] in ("stm", "rttm") else ""
        remedy = f"convert that file{root}, or {alone}"
    elif not is_own and file.suffix in transcripts.LIST_SUFFIXES:
        remedy = (
            "if each line is a recording's name and its text, convert that file with "
            f"--format transcripts --audio-root {folder}; or {alone}"
        )
    else:
        remedy = alone
    raise DataError(
        f"{file} seems to hold labels for this audio, which would go unused; {remedy}. "
        f"Or {USE_AN_ITERABLE}"
    )


def _holds_parquet(folder: Location) -> bool:
    return folder.is_folder() and "parquet" in map(suffix_of, folder.names())


def _of_manifest(path: Location, options: ReadOptions) -> str | None:
    """The format of a file that lists audio; None for one that only lies in the same folder."""
    with suppress(DataError):
        format = _of_file(path, options)
        if format == "jsonl":
            _, row = next(objects(path, options.named))
            has_audio = isinstance(row, dict) and columns(tuple(row), options.named).audio
            return format if has_audio else None
        return None if format == "csv" and not find_header(path, options) else format
    return None
