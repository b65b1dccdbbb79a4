"""Folders of audio, with LibriSpeech's transcript lists, a transcript beside each file, or none."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice

from streamload.corpora.formats.kaldi import entries
from streamload.corpora.options import USE_AN_ITERABLE, ReadOptions
from streamload.corpora.parsing.paths import is_audio, visible_names, walk, warn_of_splits
from streamload.corpora.parsing.rows import unusable
from streamload.corpora.parsing.stray_labels import ANNOTATIONS, may_hold_labels, says_something_of
from streamload.corpora.parsing.text import lines, read_transcript
from streamload.corpora.record import Blob, Record
from streamload.errors import DataError
from streamload.storage.location import Location, suffix_of

METADATA_NAMES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_BESIDE = (".txt", ".normalized.txt", ".lab")
_LIST = ".trans.txt"
_TEXT_KEY = re.compile(r'"(text|transcript|transcription|sentence)"\s*:')
_SURVEYED_STEMS, _SURVEYED_FILES, _PREVIEWED_FOLDERS = 1_000_000, 200, 100


def read_folder(source: Location, options: ReadOptions) -> Iterator[Record]:
    if not source.is_folder():
        raise DataError(f"{source} is not a folder")
    folders = islice(walk(source), _PREVIEWED_FOLDERS if options.is_preview else None)
    transcribed = _survey(folders, check_labels=options.format is None)
    if options.is_preview:
        bare_names = [name for name in visible_names(source) if not suffix_of(name)]
        warn_of_splits(bare_names, source, options.notes)
    for folder, names in walk(source):
        metadata = [name for name in names if name in METADATA_NAMES]
        if metadata and options.format is None:
            raise DataError(
                f"{folder / metadata[0]} describes a part of this folder; "
                "convert one such part at a time, or pass over its labels with --format folder"
            )
        prefix = f"{folder.url}/"[len(source.url.rstrip("/")) :].lstrip("/")
        yield from _read_one(folder, names, prefix, transcribed)
        texts = _text_files(names)
        used = {_beside(name, texts) for name in names if is_audio(name)}
        for name in names:
            if not is_audio(name) and name not in used and not name.lower().endswith(_LIST):
                options.notes.count_unused_file(name, "files")


def _survey(folders: Iterable[tuple[Location, list[str]]], check_labels: bool) -> bool:
    """Whether there are transcripts. If not, labels that would be left lying stop the run."""
    stems: set[str] = set()
    others: list[Location] = []
    for folder, names in folders:
        if _has_transcripts(names):
            return True
        if len(stems) < _SURVEYED_STEMS:
            stems.update(name.rpartition(".")[0] for name in names if is_audio(name))
        if check_labels and len(others) < _SURVEYED_FILES:
            others += [folder / name for name in islice(filter(may_hold_labels, names), 5)]
    for file in others:
        if file.name not in METADATA_NAMES and _describes(file, stems):
            raise DataError(
                f"{file} seems to hold labels for this audio, which would go unused; convert that "
                "file or the folder of one split, or take the audio alone with --format folder. "
                f"Or {USE_AN_ITERABLE}"
            )
    return False


def _describes(file: Location, stems: set[str]) -> bool:
    """Whether a file is the transcript of a recording, or has a line that says something of one."""
    stem = file.name.partition(".")[0]
    is_named_after = stem in stems or f"{stem}_mic1" in stems  # as in VCTK
    if file.suffix in ("stm", "rttm") or (is_named_after and file.suffix in ("txt", *ANNOTATIONS)):
        return True
    with suppress(DataError):
        head = [line for _, line in islice(lines(file), 50)]
        if is_named_after:
            return file.suffix == "json" and any(map(_TEXT_KEY.search, head))
        return says_something_of(head, stems)
    return False


def _read_one(
    folder: Location, names: list[str], prefix: str, transcribed: bool
) -> Iterator[Record]:
    audio = {name: name.rpartition(".")[0] for name in names if is_audio(name)}
    stems, texts = Counter(audio.values()), _text_files(names)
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


def _has_transcripts(names: list[str]) -> bool:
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
