"""Subtitles in a tar's JSON, as YODAS has them: a `transcript` that lists cues in milliseconds."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from streamload.corpora.options import USE_AN_ITERABLE
from streamload.corpora.record import Record
from streamload.errors import CorpusError

_CUES = "transcript_cues"


def with_cues_set_aside(row: dict[str, Any]) -> dict[str, Any]:
    """The row with an empty transcript, so that its cues reach the record's meta."""
    cues = row.get("transcript")
    if type(cues) is list and all(type(cue) is dict and "start" in cue for cue in cues):
        row[_CUES], row["transcript"] = cues, ""
    return row


def cue_segments(record: Record) -> Iterator[Record]:
    """A segment for each cue, which lasts until its own end or the next cue.

    Or the record itself.
    """
    if not (cues := record.meta.pop(_CUES, None)):
        yield record
        return
    times = [cue[key] for cue in cues for key in ("start", "end", "duration") if key in cue]
    if any(type(time) is not int for time in times) or (max(times) < 1000 and any(times)):
        raise CorpusError(
            f"{record.where}: the transcript lists cues whose times are not clearly whole "
            f"milliseconds; {USE_AN_ITERABLE}"
        )
    next_starts = [*(cue["start"] for cue in cues[1:]), None]
    for number, (cue, next_start) in enumerate(zip(cues, next_starts)):
        start = cue.pop("start")
        end = start + cue.pop("duration") if "duration" in cue else cue.pop("end", next_start)
        yield replace(
            record,
            id=f"{record.id}#{number}",
            text=str(cue.pop("text", None) or ""),
            meta=record.meta | cue,
            start=start / 1000,
            end=None if end is None else end / 1000,
            problem=None
            if end is None or 0 <= start < end
            else f"cue {number} has no length; mend its times",
        )
