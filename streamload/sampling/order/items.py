"""From a shard's index rows to items: the things that the planner places in batches.

An item is a sample, a chunk of one, or several. Items are the rows of an int64 array with the
columns below. For three samples at 16 kHz, of which a filter rejects the second:

    sample   seconds        ROW  START  FRAMES   LENGTH
    0        2.0       ->   0    0      32000    2000000
    1        0.1            (counted as filtered)
    2        1.5       ->   2    0      24000    1500000
"""

from typing import NamedTuple

import numpy as np

from streamload.hashing import Part, mix
from streamload.sampling.order.cuts import Chunks, Clock, place_chunks
from streamload.units import MICROS

SOURCE, SHARD, ROW = 0, 1, 2
# A chunk's stretch, in frames of its row's `Clock`. A crop has a START too, in microseconds.
START, FRAMES = 3, 4
SPEED = 5  # an index into the speed factors
LENGTH = 6  # microseconds that the item takes in a batch, after every change of length
TOKENS = 7
KEY = 8  # 32 random bits, new with each pass over the source
COST = 9  # in a pack
# Equal in items that must not share a batch: copies of a sample, or groups with the same value.
IDENTITY = 10
# An item may stand for several samples: its members, which were joined in a pass; see `members.py`.
# The START of a member of a row is its microseconds into that row.
PASS, FIRST_MEMBER, MEMBERS = 11, 12, 13
NO_ITEMS = np.empty((0, 14), np.int64)
_NEIGHBOURS = 4  # segments that stay side by side, so that one request can serve them


class ShardItems(NamedTuple):
    items: np.ndarray
    weights: np.ndarray  # each item's share of the shard; at first, its stored microseconds
    filtered: np.ndarray  # for each sample that a filter rejects, the number of items before it
    members: np.ndarray = NO_ITEMS  # of all joined items, each one's side by side


def make_items(
    clock: Clock,
    weights: np.ndarray,
    kept: np.ndarray,
    tokens: np.ndarray,
    chunks: Chunks | None,
    speeds: int,
    *seed: Part,
) -> ShardItems:
    """The items of one shard in one pass, each with one of so many speeds drawn for it.

    `weights` are the rows' stored microseconds. They give each item's LENGTH, which the caller
    then adjusts to the fields that it loads. Without `chunks`, the seed may end in a list of
    passes, whose items then follow each other.
    """
    if chunks:
        numbers, starts, frames, kept = place_chunks(clock, kept, chunks, seed)
        weights = np.full(len(numbers), round(chunks.duration * MICROS))
    else:
        numbers = np.flatnonzero(kept)
        if seed and isinstance(seed[-1], list):
            numbers = np.tile(numbers, len(seed[-1]))
        starts, frames = np.zeros_like(numbers), clock.frames[numbers]
        weights = weights[numbers]

    items = np.zeros((len(numbers), NO_ITEMS.shape[1]), np.int64, order="F")  # used by column
    items[:, ROW], items[:, START], items[:, FRAMES] = numbers, starts, frames
    items[:, LENGTH], items[:, TOKENS] = weights, tokens[numbers]
    items[:, IDENTITY], items[:, MEMBERS] = numbers + (starts << 28), 1  # within the shard
    bits = mix(items[:, IDENTITY], "item", *seed)
    items[:, KEY] = bits >> np.uint64(32)
    items[:, SPEED] = (bits & np.uint64(0xFFFFFFFF)) % np.uint64(speeds)
    return ShardItems(items, weights, np.searchsorted(numbers, np.flatnonzero(~kept)))


def in_shuffled_runs(shard: ShardItems, *seed: Part) -> ShardItems:
    """Segments are stored in their recording's order, in which a stripe would have one speaker."""
    order = np.argsort(mix(shard.items[:, ROW] // _NEIGHBOURS, "run", *seed), kind="stable")
    return shard._replace(items=shard.items[order], weights=shard.weights[order])
