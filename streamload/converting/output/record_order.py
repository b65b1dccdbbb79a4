"""The order of a set's samples, worked out on a hash or a number for each."""

import numpy as np

from streamload.hashing import mix

MAX_RUN = 128  # samples with one value of `group_by` that lie together
PIECE_BYTES = 2 << 20  # of a corpus's file, whose samples stay neighbours for one request to serve


def shuffled(groups: np.ndarray, names: np.ndarray, seed: int | None) -> np.ndarray:
    """Shuffle the groups, keeping the records of each together and in the corpus's order.

    A group is known by its first record's id, not its path, so that moving the corpus changes
    nothing.
    """
    first = first_of(groups)
    return np.argsort(first if seed is None else mix(names[first], seed), kind="stable")


def first_of(values: np.ndarray) -> np.ndarray:
    """For each value, the place where it first occurs."""
    _, first, member = np.unique(values, return_index=True, return_inverse=True)
    return first[member]


def by_start(recordings: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """The order in which each recording's segments follow its first one, by their starts."""
    return np.lexsort((starts, first_of(recordings)))


def runs_of(values: np.ndarray) -> np.ndarray:
    """A run's number for each sample. The samples of one value are split evenly, in their order.

    So 300 samples of a speaker make three runs of 100, and not two of 128 and one of 44.
    """
    _, member, counts = np.unique(values, return_inverse=True, return_counts=True)
    by_value = np.argsort(member, kind="stable")
    places = np.empty(len(values), np.int64)  # among the samples of the same value
    places[by_value] = np.arange(len(values)) - np.repeat(np.cumsum(counts) - counts, counts)
    runs = -(-counts // MAX_RUN)
    return (np.cumsum(runs) - runs)[member] + places * runs[member] // counts[member]


def after_left_out(
    recordings: np.ndarray, starts: np.ndarray, ends: np.ndarray, kept: np.ndarray
) -> np.ndarray:
    """For each segment, whether one that is not `kept` touches it, the one before, or their pause.

    kept        |--a--|   |--b--|   |--c--|   |--d--|      b and c are marked, but not d
    left out                |-|
    """
    marked = np.zeros(len(kept), bool)
    affected = np.flatnonzero(np.isin(recordings, recordings[~kept]))
    affected = affected[by_start(recordings[affected], starts[affected])]
    for segments in np.split(affected, np.flatnonzero(np.diff(recordings[affected])) + 1):
        rows, gone = segments[kept[segments]], segments[~kept[segments]]
        before, after = rows[:-1], rows[1:]
        begun = starts[gone].searchsorted(np.maximum(ends[before], ends[after]))
        latest_end = np.append(-np.inf, np.maximum.accumulate(ends[gone]))
        marked[after] = latest_end[begun] > starts[before]
    return marked
