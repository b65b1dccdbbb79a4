"""Labels that went unused, but that the decoded audio shows were meant to choose a part of it."""

import re
from typing import Any, NamedTuple

from streamload.audio.codecs.decode import Sound
from streamload.corpora.options import ReadOptions
from streamload.corpora.parsing.columns import END_LIKE, START_LIKE, fold
from streamload.corpora.parsing.times import SAY_HOW_TO_CUT
from streamload.corpora.record import MAX_OVERSHOOT, Record

_CHANNEL_NAMES = ("channel", "channelid", "channelselector", "chan")
_FORMATS_WITH_ROWS = ("jsonl", "csv", "audiofolder", "parquet", "arrow", "tar")


class UnusedLabel(NamedTuple):
    cause: str
    remedy: str  # in the options of `convert`


class UnusedLabelCheck(NamedTuple):
    """Looks for the kinds of label that the user has neither named nor ruled out."""

    channel: bool = False
    times: bool = False

    @classmethod
    def of(cls, options: ReadOptions) -> "UnusedLabelCheck":
        if options.notes.format not in _FORMATS_WITH_ROWS:
            return cls()
        return cls(channel=not options.channel_column, times=not options.start_column)

    def find(self, record: Record, sound: Sound) -> UnusedLabel | None:
        if self.channel and (unused := _unused_channel(record, sound)):
            return unused
        return _unused_times(record, sound) if self.times else None


def _unused_channel(record: Record, sound: Sound) -> UnusedLabel | None:
    if (channels := sound.samples.shape[1]) == 1:
        return None
    possible = {*map(str, range(channels + 1)), "A", "B"}  # some corpora count from 1
    for key, value in record.meta.items():
        if fold(key) in _CHANNEL_NAMES and str(value) in possible:
            return UnusedLabel(
                f"the audio has {channels} channels, and {key!r} may name the one with this text",
                f"pass --channel-column {key} to keep that channel (counted from 0), "
                "or --channel-column none to keep all",
            )
    return None


def _unused_times(record: Record, sound: Sound) -> UnusedLabel | None:
    if record.start or record.end is not None or len(record.meta) < 2:
        return None
    start = _number(record.meta, START_LIKE)
    end = _number(record.meta, END_LIKE)
    length = len(sound.samples) / sound.rate
    if start is None or end is None or not start < end <= length + MAX_OVERSHOOT:
        return None
    if end - start >= length / 2 - MAX_OVERSHOOT:  # they may tell where the clip came from
        return None
    stored = f"all {length:g} s of the audio would be stored"
    return UnusedLabel(f"the labels run from {start:g} to {end:g}, but {stored}", SAY_HOW_TO_CUT)


def _number(meta: dict[str, Any], like: re.Pattern[str]) -> float | None:
    for key, value in meta.items():
        if like.fullmatch(fold(key)) and str(value).replace(".", "", 1).isdecimal():
            return float(value)
    return None
