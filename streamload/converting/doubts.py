"""Labels that went unused, but that the decoded audio shows were meant to choose a part of it."""

import re
from typing import Any, NamedTuple

from streamload.audio.decode import Sound
from streamload.corpora.common.columns import END_LIKE, START_LIKE, fold
from streamload.corpora.common.options import ReadOptions
from streamload.corpora.common.record import MAX_OVERSHOOT, Record
from streamload.corpora.common.times import SAY_HOW_TO_CUT
from streamload.errors import CorpusError

_CHANNEL_NAMES = ("channel", "channelid", "channelselector", "chan")
_FORMATS_WITH_ROWS = ("jsonl", "csv", "audiofolder", "parquet", "tar")


class Doubts(NamedTuple):
    """What the user has left open."""

    channel: bool = False
    times: bool = False

    @classmethod
    def of(cls, options: ReadOptions) -> "Doubts":
        has_rows = options.notes.format in _FORMATS_WITH_ROWS
        return cls(has_rows and not options.channel_column, has_rows and not options.start_column)

    def check(self, record: Record, sound: Sound) -> None:
        frames, channels = sound.samples.shape
        if self.channel and channels > 1:
            for key, value in record.meta.items():
                if fold(key) in _CHANNEL_NAMES and str(value) in (
                    *map(str, range(channels + 1)),
                    "A",
                    "B",
                ):
                    raise CorpusError(
                        f"{record.where}: the audio has {channels} channels, and {key!r} may name "
                        f"the one with this text; pass --channel-column {key} to keep that "
                        "channel (counted from 0), or --channel-column none to keep all"
                    )
        if self.times and not record.start and record.end is None and len(record.meta) > 1:
            start, end = (_number(record.meta, like) for like in (START_LIKE, END_LIKE))
            length = frames / sound.rate
            if (
                start is not None
                and end
                and start < end <= length + MAX_OVERSHOOT
                and end - start < length / 2 - MAX_OVERSHOOT
            ):
                raise CorpusError(
                    f"{record.where}: the labels run from {start:g} to {end:g}, but all "
                    f"{length:g} s of the audio would be stored; {SAY_HOW_TO_CUT}"
                )


def _number(meta: dict[str, Any], like: re.Pattern[str]) -> float | None:
    for key, value in meta.items():
        if like.fullmatch(fold(key)) and str(value).replace(".", "", 1).isdecimal():
            return float(value)
    return None
