"""Transcripts apart from their audio: in a parallel folder as in VCTK, or listed as in AISHELL."""

import re
from collections.abc import Collection, Iterator
from itertools import islice

from streamload.corpora.annotations.pairing import Pairing, recording_of, stem_of
from streamload.corpora.annotations.transcript_list import numbered_transcripts
from streamload.corpora.options import USE_AN_ITERABLE, ReadOptions
from streamload.corpora.parsing.paths import is_audio
from streamload.corpora.parsing.rows import unusable
from streamload.corpora.parsing.stray_labels import HEAD_LINES, may_hold_labels, says_something_of
from streamload.corpora.parsing.text import lines, read_transcript
from streamload.corpora.record import Blob, Record
from streamload.errors import DataError
from streamload.storage.location import Location

SUFFIXES = ("txt", "lab")  # of a file with one transcript
LIST_SUFFIXES = ("txt", "tsv", "csv", "")
_SAYS_TEXT = re.compile(r"(?i)(?<![a-z])(text|transcri|trans\b|prompts|sentences)")


def is_named_as_transcripts(file: Location) -> bool:
    """Only its name, or its folder's, tells a list of transcripts from one of other labels."""
    names = f"{file.parent.name}/{file.name}"
    return file.suffix in LIST_SUFFIXES and _SAYS_TEXT.search(names) is not None


def read_transcript_files(source: Location, options: ReadOptions) -> Iterator[Record]:
    """`source` is a file of transcripts, or a folder with such files."""
    audio, unused, is_folder = Pairing(source, options), options.notes.unused, source.is_folder()
    files = audio.files(may_hold_labels, options.text_column)
    used = {file.url for file in files if _name_of(file, audio)}
    are_lists = not used
    if are_lists:
        used = {file.url for file in files if not is_folder or is_list(file, audio.by_name)}
    for file in files:
        if file.url not in used:
            options.notes.count_unused_file(file.name, "files")
        elif are_lists:
            yield from _of_list(file, audio, options)
        else:
            yield from _of_file(file, audio, options)
    for path in audio.unclaimed():
        if is_folder:
            problem = "other files have transcripts, but this one has none; add one, even if empty"
            yield unusable(stem_of(path), str(audio.root / path), problem)
        else:
            unused["recordings without transcripts"] += 1


def _name_of(file: Location, audio: Pairing) -> str | None:
    """Of the recording whose transcript fills the file."""
    return recording_of(file.name, audio.by_name) if file.suffix in SUFFIXES else None


def is_list(file: Location, recordings: Collection[str]) -> bool:
    head = (line.replace(":", " ") for _, line in islice(lines(file), HEAD_LINES))
    return is_named_as_transcripts(file) and says_something_of(head, recordings)


def _of_file(file: Location, audio: Pairing, options: ReadOptions) -> Iterator[Record]:
    try:
        paths, text = audio.claim(_name_of(file, audio), file), read_transcript(file)
    except DataError as error:
        yield unusable("", str(file), error)
        return
    if not paths:
        options.notes.count_unused_file(file.name, "files")
    for path in paths:
        yield Record(stem_of(path), str(file), (Blob((audio.root / path).url),), text)


def _folders_and_name(key: str) -> tuple[list[str], str]:
    *folders, name = re.split(r"[/\\]", key)
    return folders, stem_of(name) if is_audio(name) else name


def _of_list(file: Location, audio: Pairing, options: ReadOptions) -> Iterator[Record]:
    try:
        transcripts = numbered_transcripts(file)
    except DataError as error:
        raise DataError(f"{error}. Or {USE_AN_ITERABLE}") from None
    places = (_folders_and_name(key)[0][-1:] for key in transcripts)
    names_real_folders = any(audio.folders.intersection(place) for place in places)
    for key, (number, text) in transcripts.items():
        before, colon, after = key.partition(":")
        if colon and _folders_and_name(before)[1] in audio.by_name and key not in audio.by_name:
            key, text = before, f"{after} {text}".strip()  # NAME:TEXT, as in JSUT
        text = text.removeprefix(":: ").removeprefix(": ")
        where, (folders, name) = f"{file}:{number}", _folders_and_name(key)
        try:
            is_absent = names_real_folders and not audio.folders.issuperset(folders[-1:])
            paths = [] if is_absent else audio.claim(name, file, folders)
        except DataError as error:
            yield unusable(key, where, error)
            continue
        if not paths and options.audio_root:  # which may choose one split
            options.notes.unused["transcripts without audio"] += 1
        elif not paths:
            yield unusable(key, where, audio.no_audio(key))
        for path in paths:
            id = name if len(audio.by_name[name]) == 1 else stem_of(path)
            yield Record(id, where, (Blob((audio.root / path).url),), text)
