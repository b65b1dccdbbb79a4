"""A shard set as the planner sees it. Only the indexes in use are in memory."""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32

from streamload.errors import DataError
from streamload.pipeline.options import Options
from streamload.pipeline.selection import Selection, items_of, kept_micros, nothing_left, select
from streamload.sampling.epoch_order import PlacedItems, ShardPass, SourceQuota
from streamload.sampling.items import ROW, SHARD, SOURCE, TOKENS, ShardItems
from streamload.shards.fields import AUDIO
from streamload.shards.index import Entry, Index, Payload
from streamload.shards.labels import Label
from streamload.shards.reading import SetReader, ShardReader, spread
from streamload.units import MICROS

# To learn what the filters keep, they are tried on enough shards to hold so many samples, but on at
# least PROBES shards and at most eight times as many.
PROBES = 32
_PROBED_SAMPLES = 200_000


class OpenShard(NamedTuple):
    reader: ShardReader
    selection: Selection
    fault: DataError | None  # if the index is unreadable; its rows are then only stand-ins


class _Loaded(NamedTuple):
    reader: ShardReader
    rows: Index
    labels: Sequence[Label | None] = ()
    fault: DataError | None = None


class Catalog:
    """The `number`th source of a dataset. A resume is `replanning`, so it cannot skip an index."""

    def __init__(self, shards: SetReader, number: int, options: Options, replanning: bool) -> None:
        self.shards, self._number = shards, number
        self._options, self._replanning = options, replanning
        self._open: dict[int, OpenShard] = {}
        self._placed: dict[ShardPass, PlacedItems] = {}
        self.filter_crc = 0  # of what keep and count_tokens say of the probed shards
        self.weights = kept_micros(shards, options.sampling)
        if options.sampling.filters or options.sampling.needs_labels:
            self._probe()
        self.weights = np.maximum(self.weights, 1)

    def quota(self, micros: int) -> SourceQuota:
        """This source as a part of an epoch."""
        totals, chunks = self.shards.totals, self._options.sampling.chunks
        stored = self.shards.field_totals
        loaded = [stored[f.name].bytes for f in self._options.contents.fields if f.name in stored]
        total = int(totals["weight"].sum())
        items = 1 / (chunks.duration * MICROS) if chunks else int(totals["samples"].sum()) / total
        return SourceQuota(self, self._number, micros, max(sum(loaded), 1) / total, items)

    def placed(self, wanted: Sequence[ShardPass]) -> dict[ShardPass, PlacedItems]:
        """The items of these shards. All other shards are dropped from memory."""
        self._open = self.open(number for number, _ in wanted)
        self._placed = {key: self._placed.get(key) or self._place(*key) for key in wanted}
        return self._placed

    def open(self, numbers: Iterable[int]) -> dict[int, OpenShard]:
        """Remote indexes are fetched side by side. The user's filters run on this thread only."""
        found = {number: self._open.get(number) for number in numbers}
        missing = [number for number, shard in found.items() if shard is None]
        with ThreadPoolExecutor(PROBES) as pool:
            loads = (pool.map if self.shards.location.is_remote else map)(self._load, missing)
            for number, (reader, index, labels, fault) in zip(missing, loads):
                selection = select(index, labels, self._options.sampling)
                found[number] = OpenShard(reader, selection, fault)
        return {number: shard for number, shard in found.items() if shard}

    def _probe(self) -> None:
        """Make the weights exact for some shards, or all of a small set, and scale the others."""
        estimates, exact = self.weights, dict[int, int]()
        candidates = np.flatnonzero(estimates)
        enough = _PROBED_SAMPLES // int(self.shards.totals["samples"].mean())
        first = spread(candidates, np.clip(enough, PROBES, 8 * PROBES))
        order = np.append(first, np.setdiff1d(candidates, first)).tolist()
        for at in range(0, len(order), PROBES):
            if at >= len(first) and any(exact.values()):  # a very strict filter must look further
                break
            for number, shard in self.open(order[at : at + PROBES]).items():
                made = self._items(number, shard, 0)
                exact[number] = int(made.weights.sum())
                self.filter_crc = crc32(made.items[:, [ROW, TOKENS]].tobytes(), self.filter_crc)
        if not any(exact.values()):
            raise DataError(nothing_left(self.shards.location))
        probed = list(exact)
        scale = sum(exact.values()) / estimates[probed].sum()
        self.weights = (estimates * scale).astype(np.int64)
        self.weights[probed] = list(exact.values())

    def _load(self, number: int) -> _Loaded:
        reader = self.shards.shard(number)
        try:
            index = reader.index
        except DataError as error:
            if self._options.reading.max_skips is None:
                raise
            if self._replanning:
                raise DataError(
                    f"{error}. A resume cannot skip it, as it must replan what was delivered"
                ) from None
            return _Loaded(reader, _stand_ins(reader), fault=error)
        return _Loaded(
            reader, index, reader.labels() if self._options.sampling.needs_labels else ()
        )

    def _place(self, number: int, source_pass: int) -> PlacedItems:
        made = self._items(number, self._open[number], source_pass)
        return PlacedItems(made, int(self.weights[number]))

    def _items(self, number: int, shard: OpenShard, source_pass: int) -> ShardItems:
        seed = self._number, number, source_pass * self._options.sampling.shuffle
        made = items_of(shard.selection, self._options, shard.reader.name_sample, *seed)
        made.items[:, SOURCE], made.items[:, SHARD] = self._number, number
        return made


def _stand_ins(shard: ShardReader) -> Index:
    """Rows of average length for a lost index, so that its samples are planned and then counted."""
    micros, rate = shard.entry.weight // shard.entry.samples, max(shard.entry.rates, default=1)
    audio = Payload(frames=max(micros * rate // MICROS, 1), rate=rate)
    return Index.of([Entry(micros, 0, {AUDIO: audio})] * shard.entry.samples)
