"""Joining a shard's samples into larger items, anew in each pass over it.

Each function puts the samples in an order, and says where each joined item starts in it:

    segments of a recording    |aaa  bb  cccc|  dd eeee|     a row spans its pauses
    samples with one value     |A1 A3|A2 A4 A5|  |B2 B1|     end to end, as many as fit
    groups of two              |A3 A1|A5 A2|A4|  |B1 B2|     a short group is dropped later
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

# Rows that are filled as far as they go soon fall into the same cuts, wherever the first one ended.
# So this share of them ends at a random segment.
_SHORT_ROWS = 1 / 8
_OPEN_ROWS = 16  # of one value, into which a sample may be put


class Joined(NamedTuple):
    order: np.ndarray  # of the samples
    firsts: np.ndarray  # the place in it at which each joined item starts
    speeds: np.ndarray | None = None  # of each joined item, if its samples must share one


class Segments(NamedTuple):
    """In the order of their starts, which like the ends are microseconds of their recording."""

    starts: list[int]
    ends: list[int]
    tokens: list[int]
    is_cut_off: list[bool]  # from the segment before, so that no row may hold both


def join_segments(
    segments: Segments,
    room: list[int],
    most_tokens: float,
    speeds: list[int],
    chances: np.ndarray | None,
) -> Joined:
    """Rows of neighbouring segments. Segments that overlap stay together if a row can hold them.

    A row has the `room` of the speed that was drawn for its first segment or, if that is too
    little, of the fastest. `chances` are a random number for each segment, or None for full rows.
    """
    count, first = len(segments.starts), 0
    fastest, firsts, row_speeds = room.index(max(room)), [], []
    while first < count:
        speed = speeds[first]
        stops, furthest = _stops(segments, first, room[speed], most_tokens)
        if not stops:
            speed = fastest
            stops, furthest = _stops(segments, first, room[speed], most_tokens)
        stop = stops[-1] if stops else max(furthest, first + 1)
        if stops and chances is not None and stop < count and not segments.is_cut_off[stop]:
            chance = chances[first] if segments.is_cut_off[first] else chances[first] / _SHORT_ROWS
            stop = stops[int(chance * len(stops))] if chance < 1 else stop
        firsts.append(first)
        row_speeds.append(speed)
        first = stop
    return Joined(np.arange(count), np.array(firsts), np.array(row_speeds))


def _stops(segments: Segments, first: int, room: int, most_tokens: float) -> tuple[list[int], int]:
    """The segments that a row can end before without cutting speech, and the first too many."""
    starts, ends, tokens, is_cut_off = segments
    stops, reach, total = list[int](), 0, -1
    for at in range(first, len(starts)):
        reach, total = max(reach, ends[at]), total + 1 + tokens[at]
        if reach - starts[first] > room or total > most_tokens:
            return stops, at
        if at + 1 == len(starts) or is_cut_off[at + 1]:
            return [*stops, at + 1], at + 1
        if starts[at + 1] >= reach - 1000:  # times are often rounded to milliseconds
            stops.append(at + 1)
    return stops, len(starts)


def join_end_to_end(
    runs: list[np.ndarray],
    lengths: list[list[int]],
    tokens: list[int],
    room: int,
    most_tokens: float,
    speeds: list[int],
) -> Joined:
    """Rows of the samples of one run. Each sample goes into the open row that it fills best.

    `lengths` has every sample's microseconds at each speed. A row keeps its first sample's speed.
    """
    fastest = min(range(len(lengths)), key=lambda speed: sum(lengths[speed]))
    rows: list[_Row] = []
    for run in runs:
        open_rows: list[_Row] = []
        for at in run.tolist():
            fitting = (
                row
                for row in open_rows
                if row.length + lengths[row.speed][at] <= room
                and row.tokens + 1 + tokens[at] <= most_tokens
            )
            if not (row := max(fitting, key=lambda row: row.length, default=None)):
                row = _Row(speeds[at] if lengths[speeds[at]][at] <= room else fastest)
                rows.append(row)
                open_rows = [*open_rows[1 - _OPEN_ROWS :], row]
            row.members.append(at)
            row.length, row.tokens = (
                row.length + lengths[row.speed][at],
                row.tokens + 1 + tokens[at],
            )
    order = np.array([at for row in rows for at in row.members])
    firsts = np.cumsum([0, *(len(row.members) for row in rows[:-1])])
    return Joined(order, firsts, np.array([row.speed for row in rows]))


class _Row:
    def __init__(self, speed: int) -> None:
        self.speed, self.length, self.tokens = speed, 0, -1  # texts are joined with a space
        self.members: list[int] = []


def join_groups(runs: list[np.ndarray], size: int) -> Joined:
    starts = itertools.accumulate(map(len, runs), initial=0)
    firsts = [first for at, run in zip(starts, runs) for first in range(at, at + len(run), size)]
    return Joined(np.concatenate(runs), np.array(firsts))


def runs_of(values: np.ndarray, keys: np.ndarray) -> Iterator[np.ndarray]:
    """The samples of each value, in the order of their keys. A value of 0 is like no other.

    Values come in their stored order, so that neighbouring items are read from one place.
    """
    places = np.arange(len(values))
    _, first_places, value = np.unique(values, return_index=True, return_inverse=True)
    run = np.where(values == 0, places, first_places[value])
    order = np.lexsort((keys, run))
    yield from np.split(order, np.flatnonzero(np.diff(run[order])) + 1)
