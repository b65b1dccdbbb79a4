"""Random draws from a shard set of noises or impulse responses.

What a worker keeps in memory saves it time, and never changes what a draw gives.
"""

import math
import os
from typing import Any, NamedTuple

import numpy as np

from streamload.audio.augment import Room
from streamload.audio.resample import resample
from streamload.errors import DataError
from streamload.shards.format.fields import AUDIO
from streamload.shards.index_cache import IndexCache
from streamload.shards.reader import REPAIR, SetReader, ShardReader
from streamload.storage.location import Location

_KEPT_INDEXES = 64
_KEPT_ROOM_BYTES = 32 << 20


class _Draw(NamedTuple):
    shard: int
    row: int
    start: int  # this and `frames` count in the stored sample
    frames: int
    channels: tuple[int, ...]  # the stored channel for each of the speech's
    shape: tuple[int, ...]  # of the speech, without time
    rate: int  # of the speech


class SoundBank:
    """Gives sounds at the speech's `rate`, and of shape (*channels, T).

    A sample with as many channels keeps their order. Otherwise its channels are taken in turn from
    a random one on.
    """

    def __init__(
        self, location: str | os.PathLike[str], storage_options: dict[str, Any] | None
    ) -> None:
        self._shards = SetReader(Location.of(location, storage_options))
        if AUDIO not in self._shards.fields:
            raise DataError(
                f"{self._shards.location} stores no audio; convert it without --audio none"
            )
        self._edges = np.append(0, np.cumsum(self._shards.totals["samples"]))
        self._open = IndexCache[ShardReader](_KEPT_INDEXES)
        self._rooms: dict[_Draw, Room] = {}
        self._room_bytes = 0

    def noise(
        self, rng: np.random.Generator, rate: int, channels: tuple[int, ...], frames: int
    ) -> np.ndarray:
        """A stretch of one sample, of about so many frames unless the sample is shorter."""
        return self._decode(self._draw(rng, rate, channels, frames))

    def room(self, rng: np.random.Generator, rate: int, channels: tuple[int, ...]) -> Room:
        """One sample, as an impulse response. All are as likely, so the first drawn are kept."""
        draw = self._draw(rng, rate, channels, None)
        if not (room := self._rooms.get(draw)):
            room = Room(self._decode(draw))
            if self._room_bytes + room.nbytes <= _KEPT_ROOM_BYTES:
                self._rooms[draw] = room
                self._room_bytes += room.nbytes
        return room

    def _draw(
        self, rng: np.random.Generator, rate: int, shape: tuple[int, ...], wanted: int | None
    ) -> _Draw:
        drawn = rng.integers(self._edges[-1])
        number = int(np.searchsorted(self._edges, drawn, "right")) - 1
        shard, row = self._shard(number), int(drawn - self._edges[number])
        stored = shard.index.payload(AUDIO, row)
        if not (frames := stored.frames):
            raise DataError(f"{shard.name_sample(row)} has no audio; drop it with `relabel`")
        count = frames if wanted is None else min(frames, -(-wanted * stored.rate // rate))
        start = int(rng.integers(frames - count + 1))
        first, needed = int(rng.integers(stored.channels)), math.prod(shape)
        if needed == stored.channels:
            first = 0
        channels = tuple((first + n) % stored.channels for n in range(needed))
        return _Draw(number, row, start, count, channels, shape, rate)

    def _decode(self, draw: _Draw) -> np.ndarray:
        shard = self._shard(draw.shard)
        field = shard.as_stored(AUDIO, draw.row)
        try:
            audio = shard.decode(field, draw.row, (draw.start, draw.frames))
        except DataError as error:
            raise DataError(f"{shard.name_sample(draw.row)}: {error}; {REPAIR}") from None
        if draw.channels != tuple(range(len(audio))):
            audio = audio.take(draw.channels, axis=0)
        by_time = np.ascontiguousarray(audio.T)
        return resample(by_time, field.rate or 0, draw.rate).T.reshape(*draw.shape, -1)

    def _shard(self, number: int) -> ShardReader:
        return self._open.get(number) or self._open.add(number, self._shards.shard(number))
