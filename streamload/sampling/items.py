"""From a shard's index rows to items: the things that the planner places in batches.

Items are the rows of an int64 array, with the columns named below.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from streamload.audio.fbank import Fbank
from streamload.audio.resample import resampled_length
from streamload.checks import check_positive
from streamload.hashing import mix, uniform
from streamload.shards.index import MICROS, to_micros

SOURCE, SHARD, ROW = 0, 1, 2
START, FRAMES = 3, 4  # the stretch of stored audio, counted from the start of the row; a chunk may run into later rows
SPEED = 5  # an index into the speed factors
LENGTH = 6  # microseconds that the item takes in a batch, after every change of length
TOKENS = 7
KEY = 8  # 32 random bits, new with each pass over the source
NO_ITEMS = np.empty((0, 9), np.int64)


@dataclass(frozen=True)
class Chunks:
    """Yield chunks of `duration` seconds in place of whole samples.

    With `shuffle=True` chunks are drawn at random. With a `step`, or `shuffle=False`, they form a sliding window.
    """

    duration: float
    step: float | None = None

    def __post_init__(self) -> None:
        check_positive(duration=self.duration, step=self.step)


@dataclass(frozen=True)
class Shaping:
    """All that decides which items a shard gives and how long they are."""

    shortest: int = 0  # limits on a sample's stored duration, in microseconds
    longest: int = 1 << 62
    speeds: tuple[float, ...] = (1.0,)
    chunks: Chunks | None = None
    rate: int | None = None  # of the audio delivered; None when stored features are
    fbank: Fbank | None = None
    frame_shift: float = 0.0  # of stored features

    def length(self, frames: np.ndarray, rate: np.ndarray) -> np.ndarray:
        """Microseconds in a batch for so many frames, played at `rate`."""
        assert self.rate
        samples = resampled_length(frames, rate, self.rate)
        length = to_micros(samples, self.rate)
        if self.fbank:
            length = np.maximum(length, frame_length(self.fbank.num_frames(samples, self.rate), self.fbank.frame_shift))
        return length


def frame_length(frames: np.ndarray, frame_shift: float) -> np.ndarray:
    return np.ceil(frames * (frame_shift * MICROS) - 1e-3).astype(np.int64)


class Table(NamedTuple):
    items: np.ndarray
    audio: np.ndarray  # stored microseconds of each item: its share of the shard
    dropped: np.ndarray  # for each sample that a filter rejects, the number of items before it


def make_table(
    rows: np.ndarray, wanted: np.ndarray | None, tokens: np.ndarray, shaping: Shaping, *seed: int | str
) -> Table:
    """The items of one shard in one pass. `wanted` is the verdict of a predicate, if there is one."""
    micros = rows["micros"]
    kept = (micros >= shaping.shortest) & (micros <= shaping.longest)
    if wanted is not None:
        kept &= wanted
    if shaping.chunks:
        numbers, starts, frames, kept = _chunks(rows, kept, shaping.chunks, seed)
        audio = np.full(len(numbers), round(shaping.chunks.duration * MICROS))
    else:
        numbers = np.flatnonzero(kept)
        starts, frames, audio = np.zeros_like(numbers), rows["frames"][numbers].astype(np.int64), micros[numbers]

    items = np.zeros((len(numbers), NO_ITEMS.shape[1]), np.int64)
    bits = mix(numbers + (starts << 28), "item", *seed)
    items[:, ROW], items[:, START], items[:, FRAMES] = numbers, starts, frames
    items[:, TOKENS], items[:, KEY] = tokens[numbers], bits >> np.uint64(32)
    if shaping.rate is None:
        stored = rows["feature_frames"][numbers].astype(np.int64)
        items[:, LENGTH] = np.maximum(audio, frame_length(stored, shaping.frame_shift))
    elif shaping.chunks:  # every chunk takes a full row, even one from a short region
        items[:, LENGTH] = shaping.length(
            np.array(round(shaping.chunks.duration * shaping.rate)), np.array(shaping.rate)
        )
    else:
        items[:, SPEED] = (bits & np.uint64(0xFFFFFFFF)) % np.uint64(len(shaping.speeds))
        items[:, LENGTH] = shaping.length(frames, rows["rate"][numbers] * np.array(shaping.speeds)[items[:, SPEED]])
    return Table(items, audio, np.searchsorted(numbers, np.flatnonzero(~kept)))


def _chunks(
    rows: np.ndarray, kept: np.ndarray, chunks: Chunks, seed: tuple[int | str, ...]
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """(row, start, frames) of each chunk, and the rows that lie in a usable region.

    A region is a run of kept rows whose audio continues from one to the next.
    """
    ends = np.cumsum(rows["frames"], dtype=np.int64)
    begins = ends - rows["frames"]
    continues = (rows["follows"] > 0) & kept & np.append(False, kept[:-1])
    heads = np.flatnonzero(~continues)
    span = np.diff(begins[heads], append=ends[-1])
    rate = rows["rate"][heads].astype(np.int64)
    size = np.rint(chunks.duration * rate).astype(np.int64)
    room = span - size

    if chunks.step is None:  # as many chunks as fit, on average, each from its own stretch of the region
        usable = kept[heads] & (room >= 0)
        counts = np.floor(span / size + uniform(heads, "count", *seed)).astype(np.int64) * usable
    else:
        usable, step = kept[heads], np.maximum(1, np.rint(chunks.step * rate).astype(np.int64))
        counts = (1 + -(-np.maximum(room, 0) // step)) * usable
    region = np.repeat(np.arange(len(heads)), counts)
    nth = np.arange(len(region)) - np.repeat(np.cumsum(counts) - counts, counts)
    if chunks.step is None:
        draw = (nth + uniform(np.arange(len(region)), "start", *seed)) / counts[region]
        within = (draw * (room[region] + 1)).astype(np.int64)
    else:
        within = nth * step[region]
    at = begins[heads][region] + np.clip(within, 0, np.maximum(room, 0)[region])
    numbers = np.searchsorted(ends, at, "right")
    return numbers, at - begins[numbers], np.minimum(size, span)[region], usable[np.cumsum(~continues) - 1]
