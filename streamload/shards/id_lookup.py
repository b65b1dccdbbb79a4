"""Finding samples by id, with a table of the ids' hashes that takes 16 bytes a sample."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from streamload.errors import DataError
from streamload.hashing import digest
from streamload.shards.index_cache import IndexCache
from streamload.shards.reader import SetReader, ShardReader
from streamload.shards.survey import Sample

_OPEN_SHARDS = 64


class Lookup:
    """The table is made on first use, from every index.

    A look-up then reads one sample's labels.
    """

    def __init__(self, *sets: SetReader) -> None:
        self._shards = [(shards, number) for shards in sets for number in range(len(shards))]
        self._firsts = np.cumsum([0, *(count for s in sets for count in s.totals["samples"])])
        self._open = IndexCache[ShardReader](_OPEN_SHARDS)

    def find(self, sample_id: str) -> Sample | None:
        return next(
            (s for s in self._with_hash(digest(sample_id)) if s.label.id == sample_id), None
        )

    def get(self, sample_id: str) -> Sample:
        if sample := self.find(sample_id):
            return sample
        where, example = self._shards[0][0].location, self._shard(0).whole_labels()[0].id
        raise DataError(f"{where} has no sample {sample_id!r}; its ids look like {example!r}")

    def repeats(self) -> Iterator[tuple[Sample, Sample]]:
        """Pairs of samples with one id."""
        hashes, _ = self._table
        for repeated in np.unique(hashes[1:][hashes[1:] == hashes[:-1]]).tolist():
            seen: dict[str, Sample] = {}
            for sample in self._with_hash(repeated):
                if (first := seen.setdefault(sample.label.id, sample)) is not sample:
                    yield first, sample

    def _shard(self, at: int) -> ShardReader:
        shards, number = self._shards[at]
        return self._open.get(at) or self._open.add(at, shards.shard(number))

    @cached_property
    def _table(self) -> tuple[np.ndarray, np.ndarray]:
        """The hashes in order, and the place of each among all the samples."""
        hashes = np.zeros(self._firsts[-1], np.uint64)
        for at, first in enumerate(self._firsts[:-1].tolist()):
            labels = self._shard(at).labels()
            hashes[first : first + len(labels)] = [digest(x.id) if x else 0 for x in labels]
        places = np.argsort(hashes, kind="stable")
        return hashes[places], places

    def _with_hash(self, wanted: int) -> Iterator[Sample]:
        hashes, places = self._table
        first, stop = (
            np.searchsorted(hashes, np.uint64(wanted), side) for side in ("left", "right")
        )
        for place in places[first:stop].tolist():
            at = int(np.searchsorted(self._firsts, place, "right")) - 1
            shard, row = self._shard(at), place - int(self._firsts[at])
            if label := shard.labels(slice(row, row + 1))[0]:
                yield Sample(shard, row, label)
