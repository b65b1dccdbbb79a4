"""`Card`: one sample on the page, with its fields as pictures and sound."""

import base64
import dataclasses
import struct
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from markupsafe import Markup

from streamload.audio.codecs.decode import Sound
from streamload.audio.codecs.encode import encode_audio
from streamload.audio.features.fbank import Fbank
from streamload.errors import DataError
from streamload.shards.format.fields import AudioField, Field
from streamload.shards.format.index import Payload
from streamload.shards.format.labels import Turn
from streamload.shards.reader import ShardReader, spread
from streamload.shards.survey import Sample
from streamload.units import MICROS

SHOWN_SECONDS = 30
_SHOWN_FIELDS, _SHOWN_CHANNELS = 8, 2
_WIDTH, _HEIGHT, _LEVELS = 1000, 128, 48  # the most pixels of a picture, and its colours
_RAMP = [bytes.fromhex(rgb) for rgb in ("100c28", "481870", "a02c7a", "ea5860", "fdaa6e", "fcfac8")]
_LOG_RANGE = 16  # of a spectrogram's natural logarithms, which is 70 dB
_MOST_BYTES_UNSEEKABLE, _MOST_SECONDS_UNSEEKABLE = 64 << 20, 600


class TooSlow(Exception):
    """A stretch lies in a long file that can only be read from its start."""


class Stored(NamedTuple):
    """One field of one row of a shard."""

    shard: ShardReader
    row: int
    name: str

    @property
    def payload(self) -> Payload:
        return self.shard.index.payload(self.name, self.row)

    def excerpt(self, start: float, seconds: float) -> np.ndarray:
        """A stretch as (channels, time, ...). An array without a rate comes whole."""
        payload, field = self.payload, self.shard.as_stored(self.name, self.row)
        first, frames = 0, payload.frames
        if field.rate:
            frames = min(field.steps_in(seconds), payload.frames)
            first = min(round(start * field.rate), payload.frames - frames)
        is_large = payload.size > _MOST_BYTES_UNSEEKABLE
        if not is_large:
            self.shard.learn_seek_table(self.name, payload)
        is_far_in = payload.start + first > _MOST_SECONDS_UNSEEKABLE * (payload.rate or np.inf)
        if (is_large or is_far_in) and not self.shard.seek_table(payload):
            raise TooSlow(f"its {self.name} lies in a long file without a seek table")
        values = self.shard.decode(field, self.row, (first, frames))
        return values if field.by_channel else values[None]


@dataclasses.dataclass
class Track:
    """One channel of one field."""

    name: str
    values: np.ndarray  # time comes first
    rate: float | None  # None for an array that has no clock
    is_audio: bool
    padded: float = 0.0  # the seconds that it takes of a batch's row

    @property
    def seconds(self) -> float:
        return len(self.values) / (self.rate or np.inf)

    def sound(self, seconds: float) -> Markup:
        """The first seconds as a data URL. FLAC adds no noise, and all browsers play it."""
        samples = self._first(seconds)[:, None]
        samples /= max(abs(samples).max(), 1)  # a model gets floats beyond ±1 unclipped
        return _data_url("audio/flac", encode_audio(Sound(samples, int(self.rate or 0)), "flac")[1])

    def picture(self, seconds: float) -> Markup:
        return _data_url("image/png", _png(self.image(seconds)))

    def image(self, seconds: float) -> np.ndarray:
        """(height, width) of 0 to 1: audio's spectrogram, an array's values, or its one curve."""
        values = self._first(seconds)
        if self.is_audio:
            values = Fbank(high_freq=0)(values, int(self.rate or 0))
        if not values.size:
            return np.zeros((1, 1))
        frames = spread(spread(values.reshape(len(values), -1), _WIDTH).T, _HEIGHT)[::-1]
        low, high = np.percentile(frames, [0.5, 99.9])
        if self.is_audio:  # so that silence stays dark
            high = max(high, 0)
            low = high - _LOG_RANGE
        scaled = np.clip((frames - low) / (high - low or 1), 0, 1)
        if len(scaled) == 1:
            return np.where(np.linspace(1, 0, _HEIGHT)[:, None] <= scaled, 0.75, 0)
        return scaled

    def _first(self, seconds: float) -> np.ndarray:
        values = self.values[: max(round(seconds * (self.rate or 0)), 1)]
        return np.nan_to_num(values.real.astype(np.float32), posinf=0, neginf=0)


@dataclasses.dataclass
class Card:
    id: str
    text: str
    meta: dict[str, Any]
    seconds: float  # of the whole sample
    tracks: list[Track] = dataclasses.field(default_factory=list)
    turns: Sequence[Turn] = ()
    segments: Sequence[Turn] = ()  # each with its id and text in place of a speaker
    fault: str = ""


def channel_tracks(field: Field, channels: np.ndarray, padded: float = 0.0) -> list[Track]:
    """The tracks of a field, given with its channels on the first axis."""
    tracks = []
    for number, values in enumerate(channels[:_SHOWN_CHANNELS]):
        name = field.name + (f", channel {number} of {len(channels)}" if len(channels) > 1 else "")
        tracks.append(Track(name, values, field.rate, isinstance(field, AudioField), padded))
    return tracks


def card_of(sample: Sample) -> Card:
    label = sample.label
    card = Card(label.id, label.text, label.meta, sample.micros / MICROS)
    card.turns = [(a - label.offset, b - label.offset, who) for a, b, who in label.turns or ()]
    for name in list(sample.fields())[:_SHOWN_FIELDS]:
        try:
            channels = Stored(sample.shard, sample.row, name).excerpt(0, SHOWN_SECONDS)
            card.tracks += channel_tracks(sample.shard.as_stored(name, sample.row), channels)
        except (DataError, TooSlow) as error:
            card.fault = str(error)
    return card


def _data_url(kind: str, data: bytes) -> Markup:
    return Markup(f"data:{kind};base64,{base64.b64encode(data).decode()}")


def _png(image: np.ndarray) -> bytes:
    """A PNG with a palette. Each line of pixels starts with a 0, which says it has no filter."""
    stops = np.linspace(0, _LEVELS - 1, len(_RAMP))
    palette = np.transpose([np.interp(range(_LEVELS), stops, part) for part in zip(*_RAMP)])
    lines = np.pad(np.rint(image * (_LEVELS - 1)), ((0, 0), (1, 0)))
    chunks = [
        b"IHDR" + struct.pack(">IIBBxxx", image.shape[1], image.shape[0], 8, 3),
        b"PLTE" + palette.astype(np.uint8).tobytes(),
        b"IDAT" + zlib.compress(lines.astype(np.uint8).tobytes()),
        b"IEND",
    ]
    framed = (
        (len(c) - 4).to_bytes(4, "big") + c + zlib.crc32(c).to_bytes(4, "big") for c in chunks
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)
