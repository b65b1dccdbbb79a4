"""Folders of audio, with LibriSpeech's transcript lists, a transcript beside each file, or none."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice

from streamload.corpora.formats.kaldi import entries
from streamload.corpora.options import NO_COLUMN, ReadOptions
from streamload.corpora.parsing.paths import is_audio, visible_names, walk, warn_of_splits
from streamload.corpora.parsing.rows import unusable
from streamload.corpora.parsing.text import read_transcript
from streamload.corpora.record import Blob, Record
from streamload.errors import DataError
from streamload.storage.location import Location, suffix_of

METADATA_NAMES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_BESIDE = (".txt", ".normalized.txt", ".lab")
_LIST = ".trans.txt"
_PREVIEWED_FOLDERS = 100


def read_folder(source: Location, options: ReadOptions) -> Iterator[Record]:
    if not source.is_folder():
        raise DataError(f"{source} is not a folder")
    reads_text = options.text_column != NO_COLUMN
    folders = surveyed_folders(source, options) if reads_text else ()
    transcribed = any(has_transcripts(names) for _, names in folders)
    if options.is_preview:
        bare_names = [name for name in visible_names(source) if not suffix_of(name)]
        warn_of_splits(bare_names, source, options.notes)
    for folder, names in walk(source):
        metadata = [name for name in names if name in METADATA_NAMES]
        if metadata and options.format is None and reads_text:
            raise DataError(
                f"{folder / metadata[0]} describes a part of this folder; "
                "convert one such part at a time, or pass over its labels with --format folder"
            )
        prefix = f"{folder.url}/"[len(source.url.rstrip("/")) :].lstrip("/")
        yield from _read_one(folder, names, prefix, transcribed, reads_text)
        texts = _text_files(names) if reads_text else {}
        used = {_beside(name, texts) for name in names if is_audio(name)}
        for name in names:
            if not is_audio(name) and name not in used and not name.lower().endswith(_LIST):
                options.notes.count_unused_file(name, "files")


def surveyed_folders(
    source: Location, options: ReadOptions
) -> Iterator[tuple[Location, list[str]]]:
    return islice(walk(source), _PREVIEWED_FOLDERS if options.is_preview else None)


def _read_one(
    folder: Location, names: list[str], prefix: str, transcribed: bool, reads_text: bool
) -> Iterator[Record]:
    audio = {name: name.rpartition(".")[0] for name in names if is_audio(name)}
    stems, texts = Counter(audio.values()), _text_files(names) if reads_text else {}
    listed: dict[str, Record] = {}
    for path in [folder / name for name in names if name.lower().endswith(_LIST)]:
        for key, number, text in entries(path):
            where = f"{path}:{number}"
            if key not in stems:
                problem = f"there is no audio file for {key!r}; restore it, or remove the line"
                yield unusable(key, where, problem)
            elif key in listed:
                problem = f"{key!r} also has a transcript at {listed[key].where}; keep one"
                yield unusable(key, where, problem)
            else:
                listed[key] = Record(key, where, text=text, meta={"speaker": key.partition("-")[0]})
    for name, stem in audio.items():
        path, own = (folder / name), stem if stems[stem] == 1 else name
        if (legible := str(path).encode(errors="backslashreplace").decode()) != str(path):
            problem = "the file's name is not UTF-8; rename it, for example with convmv"
            yield unusable("", legible, problem)
            continue
        if line := listed.get(stem):
            yield Record(own, line.where, (Blob(path.url),), text=line.text, meta=dict(line.meta))
            continue
        record = Record(prefix + own, str(path), (Blob(path.url),))
        if beside := _beside(name, texts):
            try:
                record.text = read_transcript(folder / beside)
            except DataError as error:
                record.problem = str(error)
        elif transcribed:
            record.problem = (
                "other files have transcripts, but this one has none; "
                f"add {stem}.txt, which may be empty"
            )
        yield record


def has_transcripts(names: list[str]) -> bool:
    texts = _text_files(names)
    return any(
        name.lower().endswith(_LIST) or (is_audio(name) and _beside(name, texts)) for name in names
    )


def _text_files(names: list[str]) -> dict[str, str]:
    """The possible transcripts, by their names with the last suffix in lower case."""
    return {name[:-4] + name[-4:].lower(): name for name in names if name.lower().endswith(_BESIDE)}


def _beside(name: str, texts: dict[str, str]) -> str | None:
    stem = name.rpartition(".")[0]
    candidates = f"{name}.txt", *(stem + end for end in _BESIDE)
    return next((texts[own] for own in candidates if own in texts), None)
