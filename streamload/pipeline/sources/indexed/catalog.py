"""A shard set as the planner sees it. Only the indexes in use are in memory."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from zlib_ng.zlib_ng import crc32

from streamload.errors import DataError
from streamload.pipeline.options import Options
from streamload.pipeline.selection.items import (
    Selection,
    check_items,
    items_of,
    kept_micros,
    nothing_left,
    select,
)
from streamload.sampling.batching.budget import ITEM_WEIGHT
from streamload.sampling.order.epoch_order import PlacedItems, ShardPass, SourceQuota
from streamload.sampling.order.items import COST, ROW, SHARD, SOURCE, TOKENS, ShardItems
from streamload.shards.format.fields import AUDIO
from streamload.shards.format.index import Entry, Index, Payload
from streamload.shards.format.labels import Label
from streamload.shards.reader import REPAIR, SetReader, ShardReader, spread
from streamload.units import MICROS

# To learn what the filters keep, they are tried on enough shards to hold so many samples, but on at
# least PROBES shards and at most eight times as many.
PROBES = 32
_PROBED_SAMPLES = 200_000
_NO_SKIP = "A resume cannot skip it, as it must replan what was delivered"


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
    """One source, with its number and its name in a mix.

    While a resume is `replanning` delivered batches, damage that would change them is an error.
    A source that no longer `is_in_use` is only replanned, so it need not fit today's batch limits.
    """

    def __init__(
        self,
        shards: SetReader,
        number: int,
        name: str | None,
        options: Options,
        replanning: bool,
        is_in_use: bool,
        on_use: Callable[["Catalog"], None],
    ) -> None:
        self.shards, self._number, self._name = shards, number, name
        self._options, self.replanning = options, replanning
        self._on_use, self._is_in_use = on_use, is_in_use
        self._probed: set[int] = set()
        # What the functions said of the rows of probed shards, so that they need not run again.
        self._filter_answers: dict[int, tuple[np.ndarray, np.ndarray | None]] = {}
        self.damaged_label: str | None = None  # in a probed shard
        self._open: dict[int, OpenShard] = {}
        # A window may still hold a shard that was dropped here. Its index is then not read again.
        self._readers = WeakValueDictionary[int, ShardReader]()
        self._placed: dict[ShardPass, PlacedItems] = {}
        self.filter_crc = 0  # of what keep and count_tokens say of the probed shards
        self.weights = micros = kept_micros(shards, options.sampling)
        self.micros = int(micros.sum())  # of one pass over the source
        if options.sampling.budget.batch_size:
            whole = kept_micros(shards, dataclasses.replace(options.sampling, crop=None))
            samples = shards.totals["samples"] * (whole / shards.totals["weight"])
            self.weights = np.ceil(
                micros if options.sampling.chunks else samples * ITEM_WEIGHT
            ).astype(np.int64)
        if options.sampling.needs_probe:
            self._probe(micros)
        self.weights = np.maximum(self.weights, 1)
        if options.sampling.budget.filled_by == "max_duration":
            self.micros = int(self.weights.sum())

    def quota(self, weight: int) -> SourceQuota:
        """This source as a part of an epoch."""
        totals, sampling = self.shards.totals, self._options.sampling
        stored = self.shards.field_totals
        loaded = [stored[f.name].bytes for f in self._options.contents.fields if f.name in stored]
        # Limits and filters are taken to leave the bytes and the items in a weight as they are.
        micros = int(totals["weight"].sum())
        if sampling.crop:
            micros = min(micros, round(int(totals["samples"].sum()) * sampling.crop * MICROS))
        weight_per_micro = int(self.weights.sum()) / max(self.micros, 1)
        items = int(totals["samples"].sum()) / micros
        if sampling.chunks:
            items = 1 / (sampling.chunks.duration * MICROS)
        density = max(sum(loaded), 1) / micros / weight_per_micro, items / weight_per_micro
        return SourceQuota(self, self._number, weight, *density)

    def placed(self, wanted: Sequence[ShardPass]) -> dict[ShardPass, PlacedItems]:
        """The items of these shards. All other shards are dropped from memory."""
        self._on_use(self)
        self._open = self.open(number for number, _ in wanted)
        self._placed = {key: self._placed.get(key) or self._place(*key) for key in wanted}
        return self._placed

    def drop_shards(self) -> None:
        self._open, self._placed = {}, {}

    def open(self, numbers: Iterable[int]) -> dict[int, OpenShard]:
        """Remote indexes are fetched side by side. The user's filters run on this thread only."""
        found = {number: self._open.get(number) for number in numbers}
        missing = [number for number, shard in found.items() if shard is None]
        if self.shards.location.is_remote and len(missing) > 1:
            with ThreadPoolExecutor(PROBES) as pool:
                found |= zip(missing, map(self._select, missing, pool.map(self._load, missing)))
        else:
            found |= {number: self._select(number, self._load(number)) for number in missing}
        return {number: shard for number, shard in found.items() if shard}

    def _select(self, number: int, loaded: _Loaded) -> OpenShard:
        reader, index, labels, fault = loaded
        if number in self._filter_answers and not fault:
            bits, tokens = self._filter_answers[number]
            kept = np.unpackbits(bits, count=len(index)).view(bool)
            tokens = index.rows["characters"] if tokens is None else tokens
            return OpenShard(reader, Selection(index, kept, tokens, (), self._name), None)
        if not all(labels):
            self._note_damage(number, reader.name_sample(labels.index(None)))
        selection = select(index, labels, self._options, self._name)
        sampling = self._options.sampling
        if labels and number in self._probed and not callable(sampling.cost):
            tokens = selection.tokens.astype(np.int32) if sampling.count_tokens else None
            self._filter_answers[number] = np.packbits(selection.kept), tokens
        return OpenShard(reader, selection, fault)

    def _note_damage(self, number: int, sample: str) -> None:
        """A damaged label is planned as kept. If the shard is probed, the hash shows that."""
        if number in self._probed:
            self.damaged_label = sample
        elif self.replanning:
            raise DataError(f"{sample}: its labels are damaged; {REPAIR}. {_NO_SKIP}")

    def _probe(self, estimated_micros: np.ndarray) -> None:
        """Make the weights exact for some shards, or all of a small set, and scale the others."""
        estimates, exact = self.weights, dict[int, int]()
        budget, micros = self._options.sampling.budget, 0
        checked = [ROW, TOKENS, COST] if budget.pack else [ROW, TOKENS]
        candidates = np.flatnonzero(estimates)
        enough = _PROBED_SAMPLES // int(self.shards.totals["samples"].mean())
        first = spread(candidates, np.clip(enough, PROBES, 8 * PROBES))
        order = np.append(first, np.setdiff1d(candidates, first)).tolist()
        for at in range(0, len(order), PROBES):
            if at >= len(first) and any(exact.values()):  # a very strict filter must look further
                break
            self._probed.update(order[at : at + PROBES])
            for number, shard in self.open(order[at : at + PROBES]).items():
                made = self._items(number, shard, 0)
                exact[number] = int(budget.weigh(made.items, made.weights).sum())
                micros += int(made.weights.sum())
                self.filter_crc = crc32(made.items[:, checked].tobytes(), self.filter_crc)
        if not any(exact.values()):
            raise DataError(nothing_left(self.shards.location))
        probed = list(exact)
        scale = sum(exact.values()) / estimates[probed].sum()
        self.weights = (estimates * scale).astype(np.int64)
        self.weights[probed] = list(exact.values())
        self.micros = round(self.micros * (micros / int(estimated_micros[probed].sum())))

    def _load(self, number: int) -> _Loaded:
        reader = self._readers[number] = self._readers.get(number) or self.shards.shard(number)
        try:
            index = reader.index
        except DataError as error:
            if self._options.reading.max_skips is None:
                raise
            if self.replanning:
                raise DataError(f"{error}. {_NO_SKIP}") from None
            return _Loaded(reader, _stand_ins(reader), fault=error)
        needs_labels = self._options.sampling.needs_labels and number not in self._filter_answers
        return _Loaded(reader, index, reader.labels() if needs_labels else ())

    def _place(self, number: int, source_pass: int) -> PlacedItems:
        made = self._items(number, self._open[number], source_pass)
        weights = self._options.sampling.budget.weigh(made.items, made.weights)
        return PlacedItems(made._replace(weights=weights), int(self.weights[number]))

    def _items(self, number: int, shard: OpenShard, source_pass: int) -> ShardItems:
        seed = self._number, number, source_pass * self._options.sampling.shuffle
        made = items_of(shard.selection, self._options, shard.reader.name_sample, *seed)
        if self._is_in_use:
            check_items(made.items, self._options.sampling, shard.reader.name_sample)
        made.items[:, SOURCE], made.items[:, SHARD] = self._number, number
        return made


def _stand_ins(shard: ShardReader) -> Index:
    """Rows of average length for a lost index, so that its samples are planned and then counted."""
    micros, rate = shard.entry.weight // shard.entry.samples, max(shard.entry.rates, default=1)
    audio = Payload(frames=max(micros * rate // MICROS, 1), rate=rate)
    return Index.of([Entry(micros, 0, {AUDIO: audio})] * shard.entry.samples)
