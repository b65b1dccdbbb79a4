"""The files in a folder that hold labels for its audio, though they are not beside it as text."""

import re
from contextlib import suppress
from itertools import islice

from streamload.corpora.annotations.pairing import names_of_audio, recording_of
from streamload.corpora.annotations.transcripts import is_list
from streamload.corpora.formats.folder import METADATA_NAMES, has_transcripts, surveyed_folders
from streamload.corpora.options import ReadOptions
from streamload.corpora.parsing.paths import is_audio
from streamload.corpora.parsing.stray_labels import (
    ANNOTATIONS,
    HEAD_LINES,
    may_hold_labels,
    says_something_of,
)
from streamload.corpora.parsing.text import lines
from streamload.errors import DataError
from streamload.storage.location import Location

_TEXT_KEY = re.compile(r'"(text|transcript|transcription|sentence)"\s*:')
_SURVEYED_STEMS, _SURVEYED_FILES = 1_000_000, 200


def label_files(source: Location, options: ReadOptions) -> list[tuple[Location, bool]]:
    """Some of them, each with whether it is named after a recording."""
    stems: set[str] = set()
    others: list[Location] = []
    for root in filter(None, (source.url, options.audio_root)):
        for folder, names in surveyed_folders(source.at(root), options):
            if has_transcripts(names) and not options.audio_root:
                return []
            if len(stems) < _SURVEYED_STEMS:
                stems.update(*map(names_of_audio, filter(is_audio, names)))
            if root == source.url and len(others) < _SURVEYED_FILES:
                others += [folder / name for name in islice(filter(may_hold_labels, names), 5)]
    found = ((file, recording_of(file.name, stems) is not None) for file in others)
    return [(file, is_own) for file, is_own in found if _describes(file, is_own, stems)]


def _describes(file: Location, is_named_after: bool, stems: set[str]) -> bool:
    """Whether a file is the transcript of a recording, or has a line that says something of one."""
    if file.name in METADATA_NAMES:
        return False
    is_named_after = is_named_after or file.name.partition(".")[0] in stems
    if file.suffix in ("stm", "rttm") or (is_named_after and file.suffix in ("txt", *ANNOTATIONS)):
        return True
    with suppress(DataError):
        head = [line for _, line in islice(lines(file), HEAD_LINES)]
        if is_named_after:
            return file.suffix == "json" and any(map(_TEXT_KEY.search, head))
        return says_something_of(head, stems) or is_list(file, stems)
    return False
