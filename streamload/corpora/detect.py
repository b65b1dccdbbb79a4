"""Tell a corpus's format, and read it."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice

from msgspec import structs

from streamload.corpora.folders import METADATA_NAMES, read_folder
from streamload.corpora.jsonl import read_jsonl
from streamload.corpora.kaldi import read_kaldi
from streamload.corpora.lhotse import kind_of, read_lhotse
from streamload.corpora.nemo import MANIFEST
from streamload.corpora.parquet import read_parquet
from streamload.corpora.paths import exists, folder_of, is_audio, is_folder, name_of, suffix_of, visible_names
from streamload.corpora.record import ReadOptions, Record
from streamload.corpora.rows import columns
from streamload.corpora.rttm import read_rttm
from streamload.corpora.shar import is_shar, read_shar
from streamload.corpora.tables import find_header, read_common_voice, read_ljspeech, read_table
from streamload.corpora.tarlists import LIST_SUFFIXES, is_bucket, is_tar
from streamload.corpora.tars import read_tars
from streamload.corpora.text import lines, parse_object
from streamload.errors import DataError
from streamload.storage.files import Storage
from streamload.storage.urls import absolute, join, redact

Reader = Callable[[str, ReadOptions, Storage], Iterator[Record]]
_MANIFEST_SUFFIXES = ("jsonl", "json", "ndjson", "csv", "tsv", "list")


def _read_audiofolder(source: str, options: ReadOptions, storage: Storage) -> Iterator[Record]:
    if is_folder(source, storage):
        found = [name for name in METADATA_NAMES if exists(join(source, name), storage)]
        if not found:
            raise DataError(f"{redact(source)} holds none of {', '.join(METADATA_NAMES)}")
        source = join(source, found[0])
    options = structs.replace(options, audio_root=options.audio_root or folder_of(source))
    read = {"jsonl": read_jsonl, "parquet": read_parquet}.get(suffix_of(source), read_table)
    return read(source, options, storage, segments=False)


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


def read_corpus(source: str, options: ReadOptions, storage: Storage) -> Iterator[Record]:
    """The records of a corpus, in a fixed order. A faulty row has `problem` set; a faulty file raises DataError."""
    format, source = detect(os.fspath(source), options, storage)
    if options.audio_root:
        options = structs.replace(options, audio_root=absolute(options.audio_root))
    records = _READERS[format](source, options, storage)
    first = next(records, None)
    if first is None:
        raise DataError(f"{redact(source)}, read as {format!r}, holds no samples; check the path, or set --format")
    yield first
    yield from records


def detect(source: str, options: ReadOptions, storage: Storage) -> tuple[str, str]:
    """The format, and what its reader should get: for a folder with one manifest, that manifest."""
    format = options.format or ("rttm" if options.rttm or options.uem else None)
    if format is not None and format not in FORMATS:
        raise DataError(f"there is no format {format!r}; choose from {', '.join(FORMATS)}")
    if format == "tar" or (format is None and is_tar(source) and not os.path.isdir(source)):
        return "tar", source  # a pattern is not a path yet
    source = absolute(source)
    if format is not None:
        return format, source
    if is_folder(source, storage):
        return _of_folder(source, options, storage)
    if format := _of_file(source, options, storage):
        return format, source
    raise DataError(f"the format of {redact(source)} is not recognised; set --format to one of {', '.join(FORMATS)}")


def _of_file(path: str, options: ReadOptions, storage: Storage) -> str | None:
    name, suffix = name_of(path), suffix_of(path)
    if name in ("wav.scp", "feats.scp", "segments"):
        return "kaldi"
    if name == MANIFEST:
        return "tar"
    if suffix in ("parquet", "rttm"):
        return "audiofolder" if name in METADATA_NAMES else suffix
    if is_audio(name):
        raise DataError(f"{redact(path)} is one audio file; give the folder around it, or a manifest")
    if suffix in ("xlsx", "xls", "ods", "zip", "arrow"):
        raise DataError(f"{redact(path)}: .{suffix} files are not read; unpack it, or save it as CSV or parquet")
    head = [line for _, line in islice(lines(path, storage), 20) if not line.startswith(("#", "//"))]
    if not head:
        raise DataError(f"{redact(path)} is empty")
    if suffix in ("json", "jsonl", "ndjson") or head[0][0] == "{":
        return _of_json(path, head, options, storage)
    if suffix in LIST_SUFFIXES and is_tar(head[0]):
        return "tar"
    if header := find_header(path, options, storage):
        is_hub = name in METADATA_NAMES and any(column.endswith("file_name") for column in header.names)
        return "commonvoice" if header.is_common_voice else "audiofolder" if is_hub else "csv"
    if suffix in ("csv", "txt") and not options.audio_column:
        piped = 2 * sum("|" in line for line in head) >= len(head)
        if piped or (name == "metadata.csv" and is_folder(join(folder_of(path), "wavs"), storage)):
            return "ljspeech"
    return "csv" if suffix in ("csv", "tsv") else None


def _of_json(path: str, head: list[str], options: ReadOptions, storage: Storage) -> str:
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
        return "audiofolder" if name_of(path) in METADATA_NAMES and "file_name" in row else "jsonl"
    return "jsonl"


def _of_folder(folder: str, options: ReadOptions, storage: Storage) -> tuple[str, str]:
    names = visible_names(folder, storage)
    suffixes = set(map(suffix_of, names))
    stems = {name.rpartition(".")[0] for name in names if is_audio(name)}
    if "wav.scp" in names or "feats.scp" in names:
        return "kaldi", folder
    if is_shar(names):
        return "shar", folder
    if "rttm" in suffixes or ("rttm" in names and is_folder(join(folder, "rttm"), storage)):
        return "rttm", folder
    if "clips" in names and "tsv" in suffixes:
        return "commonvoice", folder
    if metadata := [join(folder, name) for name in METADATA_NAMES if name in names]:
        return detect(metadata[0], options, storage)
    if "parquet" in suffixes or ("data" in names and _holds_parquet(join(folder, "data"), storage)):
        return "parquet", folder
    if not stems and (suffixes & {"tar", "tgz"} or any(map(is_bucket, names))):
        return "tar", folder
    manifests = {
        name: format
        for name in names
        if suffix_of(name) in _MANIFEST_SUFFIXES and name.rpartition(".")[0] not in stems
        if (format := _of_manifest(join(folder, name), options, storage))
    }
    if set(manifests.values()) == {"lhotse"}:
        return "lhotse", folder
    if len(manifests) > 1:
        raise DataError(
            f"{redact(folder)} holds several manifests ({', '.join(islice(manifests, 5))}); "
            "name one, or take only the audio with --format folder"
        )
    return next(((format, join(folder, name)) for name, format in manifests.items()), ("folder", folder))


def _holds_parquet(folder: str, storage: Storage) -> bool:
    return is_folder(folder, storage) and "parquet" in map(suffix_of, storage.names(folder))


def _of_manifest(path: str, options: ReadOptions, storage: Storage) -> str | None:
    """The format of a file that lists audio; None for one that only lies in the same folder."""
    with suppress(DataError):
        format = _of_file(path, options, storage)
        if format == "jsonl":
            row = parse_object(next(lines(path, storage))[1])
            return format if columns(tuple(row), options.audio_column, None, None).audio else None
        return None if format == "csv" and not find_header(path, options, storage) else format
    return None
