"""Telling whether a file that no reader uses holds labels for some audio."""

import re
from collections.abc import Collection, Iterable
from itertools import islice

from streamload.corpora.parsing.paths import is_audio
from streamload.storage.location import suffix_of

ANNOTATIONS = ("lab", "stm", "rttm", "ctm", "trn", "trs", "srt", "vtt", "textgrid")
_TABLES = ("txt", "csv", "tsv", "json", "jsonl", "data")
_BARE_NAMES = ("text", "prompts", "transcripts", "transcription")
_NO_LABELS = re.compile(r"readme|licen[cs]e|changelog|.*(md5|sha\d+|checksum)", re.IGNORECASE)
_WORD = re.compile(r"[^\s,;|\"'()]+")
HEAD_LINES = 50


def may_hold_labels(name: str) -> bool:
    suffix = suffix_of(name)
    is_text = suffix in (*ANNOTATIONS, *_TABLES) or name.lower() in _BARE_NAMES
    return is_text and not _NO_LABELS.match(name)


def says_something_of(lines: Iterable[str], stems: Collection[str]) -> bool:
    """Whether one of the first lines names a recording, and has more to it than that name.

    A bare name counts only at a line's start, since "rain" or "1" may stand in any sentence.
    """
    for line in islice(lines, HEAD_LINES):
        names = [word.rpartition("/")[2] for word in _WORD.findall(line)]
        is_named = any(is_audio(name) and name.rpartition(".")[0] in stems for name in names)
        has_an_id = any(
            name in stems and not (name.isalpha() or name.isdecimal()) for name in names
        )
        if len(names) > 1 and (is_named or has_an_id or names[0] in stems):
            return True
    return False
