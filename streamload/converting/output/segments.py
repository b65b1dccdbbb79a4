"""Where segments lie in their recordings, for sets that keep recordings whole."""

import math
from array import array

import numpy as np

from streamload.converting.output.record_order import after_left_out, by_start
from streamload.corpora.record import Record
from streamload.hashing import digest


class SegmentTimes:
    """The recording, start and end of each record, and of each segment that was left out.

    Each choice of a file's channels counts as a recording of its own.
    """

    def __init__(self) -> None:
        self._records, self._left_out = _Spans(), _Spans()
        self._last_left_out = ""

    def add(self, record: Record) -> None:
        self._records.add(*_span(record))

    def leave_out(self, record: Record) -> None:
        """A faulty row whose audio is not known is taken to follow the row before it."""
        records, is_new = self._records, record.where != self._last_left_out
        self._last_left_out = record.where
        if record.audio:
            self._left_out.add(*_span(record))
        elif is_new and records.ends and records.ends[-1] < math.inf:
            self._left_out.add(records.recordings[-1], records.ends[-1], records.ends[-1])

    def in_time(self, order: np.ndarray) -> np.ndarray:
        """That order, with each recording's segments together and by their starts."""
        recordings, starts = np.asarray(self._records.recordings), np.asarray(self._records.starts)
        return order[by_start(recordings[order], starts[order])]

    def after_left_out(self, kept: np.ndarray) -> np.ndarray:
        """For each record, whether speech that the set lacks may lie in its pause."""
        records, left_out = self._records, self._left_out
        return after_left_out(
            np.asarray(records.recordings + left_out.recordings),
            np.asarray(records.starts + left_out.starts),
            np.asarray(records.ends + left_out.ends),
            np.append(kept, np.zeros(len(left_out.starts), bool)),
        )[: len(kept)]

    def parted(self, in_time: np.ndarray, final: np.ndarray) -> np.ndarray:
        """For each record, whether `final` lacks segments between it and the one before."""
        recordings = np.asarray(self._records.recordings)
        ranks, parted = np.zeros(len(recordings), np.int64), np.zeros(len(recordings), bool)
        ranks[in_time] = np.arange(len(in_time))
        parted[final[1:]] = (np.diff(recordings[final]) == 0) & (np.diff(ranks[final]) != 1)
        return parted


class _Spans:
    def __init__(self) -> None:
        self.recordings, self.starts, self.ends = array("Q"), array("d"), array("d")

    def add(self, recording: int, start: float, end: float) -> None:
        self.recordings.append(recording)
        self.starts.append(start)
        self.ends.append(end)


def _span(record: Record) -> tuple[int, float, float]:
    if record.offset is not None:  # a stored part of a recording with speaker turns
        end = record.offset + (record.stated_duration or 0)
        return digest(record.recording or ""), record.offset, end
    recording = digest(repr((record.audio or record.id, record.channels, record.effects)))
    return recording, record.start, math.inf if record.end is None else record.end
