"""Byte ranges of files, and which of them are read in one go."""

from typing import NamedTuple

import numpy as np

from streamload.storage.location import Location

MAX_REQUEST = 8 << 20  # bytes that are read ahead in one go
SMALL_GAP = 1 << 12  # reading through so many bytes is always cheaper than another request


class File(NamedTuple):
    location: Location
    version: int  # changes when the content does, so that a cache can tell


Span = tuple[File, int, int]  # with an offset and a size


class Ranges(NamedTuple):
    """Parts of one file that will be needed, in the file's order."""

    file: File
    offsets: np.ndarray
    sizes: np.ndarray
    max_gaps: np.ndarray | int = SMALL_GAP  # between neighbours: the most that is read through

    def run_starts(self) -> np.ndarray:
        """For each range, whether a new request starts there."""
        gaps = self.offsets[1:] - (self.offsets + self.sizes)[:-1]
        return np.append(True, (gaps < 0) | (gaps > self.max_gaps))
