"""GigaSpeech.json and WenetSpeech.json: gigabytes of recordings, each with a list of segments."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from streamload.corpora.options import USE_AN_ITERABLE, ReadOptions
from streamload.corpora.parsing.json_rows import objects
from streamload.corpora.parsing.paths import Paths
from streamload.corpora.parsing.rows import Rows
from streamload.corpora.record import Record
from streamload.errors import DataError
from streamload.storage.location import Location

_HELD_OUT = re.compile(r"DEV|TEST")


def read_gigaspeech(source: Location, options: ReadOptions) -> Iterator[Record]:
    options = replace(options, id_column=options.id_column or "sid")
    rows = Rows(options, Paths(source.parent, options.audio_root))
    rows.transcribed = True
    wanted = _plain(options.subset or "")
    seen: set[str] = set()
    for where, recording in objects(source):
        if isinstance(recording, Record):
            yield recording
            continue
        for number, segment in enumerate(_segments(recording, where), 1):
            subsets = {_plain(str(name)) for name in segment.get("subsets") or ()}
            seen |= subsets
            row = segment | {"path": recording.get("path"), "aid": recording.get("aid")}
            if not wanted:
                _check_one_split(seen, source)
            elif wanted not in subsets:
                options.notes.unused[f"segments outside the subset {wanted}"] += 1
                rows.leave_out(row, where)
                continue
            yield rows.record(row, f"{where}, segment {number}")
    if wanted and wanted not in seen:
        raise DataError(f"{source} has no subset {wanted!r}, only {', '.join(sorted(seen))}")


def _segments(recording: dict[str, Any], where: str) -> list[dict[str, Any]]:
    segments = recording.get("segments")
    if not isinstance(segments, list) or not all(isinstance(one, dict) for one in segments):
        raise DataError(f"{where} has no list of segments, as GigaSpeech does; {USE_AN_ITERABLE}")
    return segments


def _plain(subset: str) -> str:
    return subset.strip("{} ").upper()


def _check_one_split(subsets: set[str], source: Location) -> None:
    """The training subsets lie inside each other, but each held-out one is a split of its own."""
    if len({name if _HELD_OUT.match(name) else "" for name in subsets}) > 1:
        raise DataError(
            f"{source} holds several splits ({', '.join(sorted(subsets))}); name one with --subset"
        )
