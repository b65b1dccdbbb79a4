"""A shard set as the planner sees it. Only the indexes in use are in memory."""

import dataclasses
import functools
from collections.abc import Callable, Container, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from zlib_ng.zlib_ng import crc32

from streamload.errors import DataError
from streamload.hashing import mix
from streamload.pipeline.options import Options
from streamload.pipeline.selection.filters import Selection, select
from streamload.pipeline.selection.items import (
    check_items,
    items_of,
    kept_micros,
    nothing_left,
)
from streamload.pipeline.sources.indexed.index_damage import IndexReader, ReadShard
from streamload.sampling.batching.budget import ITEM_WEIGHT
from streamload.sampling.order.epoch_order import PlacedItems, ShardPass, SourceQuota, Taken
from streamload.sampling.order.items import (
    COST,
    IDENTITY,
    PASS,
    ROW,
    SHARD,
    SOURCE,
    TOKENS,
    ShardItems,
    in_shuffled_runs,
)
from streamload.shards.fetcher import INDEX_THREADS
from streamload.shards.index_cache import IndexCache
from streamload.shards.reader import SetReader, ShardReader, spread
from streamload.storage.location import Location
from streamload.units import MICROS

# To learn what the filters keep, they are tried on enough shards to hold so many samples, but on at
# least PROBES shards and at most eight times as many.
PROBES = 32
_PROBED_SAMPLES = 200_000
_KEPT_PASSES = 16


@dataclasses.dataclass
class OpenShard:
    reader: ShardReader
    selection: Selection
    skipped: Container[int]  # rows that are planned, and then counted as damaged
    items_in_pass: Callable[[int], ShardItems]


@dataclasses.dataclass
class InUse:
    """The shards of a set's latest window, which the next is likely to need too."""

    shards: dict[int, OpenShard] = dataclasses.field(default_factory=dict)
    placed: dict[ShardPass, PlacedItems] = dataclasses.field(default_factory=dict)
    all_shards: dict[int, OpenShard] | None = None  # of a set that a window holds whole


class SetItems:
    """One set, with its number and its name in a mix.

    A set that `is_drawn_from` no more is only replanned, so it need not fit today's batch limits.
    """

    def __init__(
        self,
        shards: SetReader,
        options: Options,
        *,
        number: int,
        name: str | None,
        is_drawn_from: bool,
        has_old_ordering: bool,
        indexes: IndexReader,
        in_use: IndexCache[InUse],
    ) -> None:
        self.shards, self._options, self._number, self._name = shards, options, number, name
        self._is_drawn_from, self._indexes = is_drawn_from, indexes
        sampling = options.sampling
        keeps_order = has_old_ordering or not sampling.shuffle or sampling.joins or sampling.chunks
        self._shuffles_segments = not keeps_order
        # A remote index is dear to read again, so it does not compete with those of other sets.
        self._in_use = IndexCache[InUse](1) if shards.location.is_remote else in_use
        self._open = IndexCache[OpenShard]()  # those that a window still holds
        self._probed: set[int] = set()
        # What the functions said of the rows of probed shards, so that they need not run again.
        self._filter_answers: dict[int, tuple[np.ndarray, np.ndarray | None]] = {}
        self.filter_crc = 0  # of what the functions say of the probed shards
        self._weigh_shards()

    def _weigh_shards(self) -> None:
        shards, sampling = self.shards, self._options.sampling
        self.weights = micros = kept_micros(shards, sampling)
        self.micros = int(micros.sum())  # of one pass over the set
        if sampling.budget.batch_size and not sampling.chunks and not sampling.concat:
            uncropped = kept_micros(shards, dataclasses.replace(sampling, crop=None))
            samples = shards.totals["samples"] * (uncropped / shards.totals["weight"])
            self.weights = np.ceil(samples * ITEM_WEIGHT).astype(np.int64)
        if sampling.needs_probe:
            self._probe(micros)
        self.weights = np.maximum(self.weights, 1)
        if sampling.budget.filled_by == "max_duration":
            self.micros = int(self.weights.sum())

    @functools.cached_property
    def may_be_remote(self) -> bool:
        """Whether its samples may lie on remote storage, as its first shard lets one expect."""
        shards = self.shards
        if shards.location.is_remote or shards.has_remote_runs:
            return True
        first = shards.shard(0)
        return any(
            place.is_remote for place in (first.location, *map(Location, first.entry.folders))
        )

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
        if sampling.concat:
            items = min(items, 1 / (sampling.concat * MICROS))
        items /= sampling.budget.group_size or 1
        return SourceQuota(
            shards=self,
            number=self._number,
            weight=weight,
            bytes_per_weight=max(sum(loaded), 1) / micros / weight_per_micro,
            items_per_weight=items / weight_per_micro,
        )

    def placed(self, wanted: Sequence[ShardPass]) -> dict[ShardPass, PlacedItems]:
        """The items of these shards. All other shards are dropped from memory."""
        used = self._used()
        used.shards = self.open(number for number, _ in wanted)
        used.placed = {
            key: used.placed.get(key) or self._place(used.shards[key[0]], *key) for key in wanted
        }
        return used.placed

    def whole_passes(self, passes: range) -> Taken:
        sampling, parts, filtered = self._options.sampling, [], 0
        self._used().all_shards = shards = self.open(range(len(self.weights)))
        for number, shard in shards.items():
            if sampling.chunks or sampling.joins:  # the number of items differs between passes
                made = [shard.items_in_pass(one) for one in passes]
                filtered += sum(len(one.filtered) for one in made)
            else:
                made = [self._items(number, shard.reader, shard.selection, passes)]
                filtered += len(made[0].filtered) * len(passes)
            parts += [one.items for one in made]
        items = np.concatenate(parts)
        return Taken(items[np.argsort(items[:, PASS], kind="stable")], filtered)

    def _used(self) -> InUse:
        return self._in_use.get(self._number) or self._in_use.add(self._number, InUse())

    def open(self, numbers: Iterable[int]) -> dict[int, OpenShard]:
        """Remote indexes are fetched side by side. The user's filters run on this thread only."""
        found = {number: self._open.get(number) for number in numbers}
        missing = [number for number, shard in found.items() if shard is None]
        with ThreadPoolExecutor(INDEX_THREADS) as pool:
            each = pool.map if self.shards.location.is_remote and len(missing) > 1 else map
            for number, read in zip(missing, each(self._read, missing)):
                selection = self._select(number, read)
                items_in_pass: Callable[[int], ShardItems]
                items_in_pass = functools.partial(self._items, number, read.reader, selection)
                if self._options.sampling.joins:  # each batch then looks its members up
                    items_in_pass = functools.lru_cache(_KEPT_PASSES)(items_in_pass)
                shard = OpenShard(read.reader, selection, read.skipped, items_in_pass)
                found[number] = self._open.add(number, shard)
        return {number: shard for number, shard in found.items() if shard}

    def _read(self, number: int) -> ReadShard:
        needs_labels = self._options.sampling.needs_labels and number not in self._filter_answers
        reader, is_probed = self.shards.shard(number), number in self._probed
        return self._indexes.read(reader, self._number, number, needs_labels, is_probed)

    def _select(self, number: int, read: ReadShard) -> Selection:
        index, labels, sampling = read.rows, read.labels, self._options.sampling
        if number in self._filter_answers:
            bits, tokens = self._filter_answers[number]
            kept = np.unpackbits(bits, count=len(index)).view(bool)
            tokens = index.rows["characters"] if tokens is None else tokens
            return Selection(index, kept, tokens, labels=(), source=self._name)
        selection = select(index, labels, self._options, self._name)
        if labels and number in self._probed and not (callable(sampling.cost) or sampling.group_by):
            tokens = selection.tokens.astype(np.int32) if sampling.count_tokens else None
            self._filter_answers[number] = np.packbits(selection.kept), tokens
        return selection

    def _probe(self, estimated_micros: np.ndarray) -> None:
        """Make the weights exact for some shards, or all of a small set, and scale the others."""
        estimates, exact = self.weights, dict[int, int]()
        budget, micros = self._options.sampling.budget, 0
        checked = [ROW, TOKENS, COST] if self._options.sampling.cost else [ROW, TOKENS]
        candidates = np.flatnonzero(estimates)
        enough = _PROBED_SAMPLES // int(self.shards.totals["samples"].mean())
        first = spread(candidates, np.clip(enough, PROBES, 8 * PROBES))
        order = np.append(first, np.setdiff1d(candidates, first)).tolist()
        for at in range(0, len(order), PROBES):
            if at >= len(first) and any(exact.values()):  # a very strict filter must look further
                break
            self._probed.update(order[at : at + PROBES])
            for number, shard in self.open(order[at : at + PROBES]).items():
                made = shard.items_in_pass(0)
                exact[number] = int(budget.weigh(made.items, made.weights).sum())
                micros += int(made.weights.sum())
                self.filter_crc = crc32(made.items[:, checked].tobytes(), self.filter_crc)
        if not any(exact.values()) and budget.group_size:
            raise DataError(
                f"no value of {self._options.sampling.group_by!r} has group_size="
                f"{budget.group_size} samples in {self.shards.location}; lower that, or loosen "
                "any filters"
            )
        if not any(exact.values()):
            raise DataError(nothing_left(self.shards.location))
        probed = list(exact)
        scale = sum(exact.values()) / estimates[probed].sum()
        self.weights = (estimates * scale).astype(np.int64)
        self.weights[probed] = list(exact.values())
        self.micros = round(self.micros * (micros / int(estimated_micros[probed].sum())))

    def _place(self, shard: OpenShard, number: int, source_pass: int) -> PlacedItems:
        made = shard.items_in_pass(source_pass)
        weights = self._options.sampling.budget.weigh(made.items, made.weights)
        return PlacedItems(made._replace(weights=weights), int(self.weights[number]))

    def _items(
        self, number: int, reader: ShardReader, selection: Selection, passes: int | range
    ) -> ShardItems:
        """Those of one pass or, where each item is a sample, of several."""
        sampling = self._options.sampling
        drawn = np.asarray(passes) if sampling.shuffle else np.zeros_like(passes)
        seed = self._number, number, drawn.tolist()
        made = items_of(selection, self._options, reader.name_sample, *seed)
        if self._shuffles_segments and not drawn.ndim and selection.index.same_recording.any():
            made = in_shuffled_runs(made, sampling.seed, *seed)
        if self._is_drawn_from:
            rows = made.members if sampling.budget.group_size else made.items
            check_items(rows, sampling, reader.name_sample)
        for items in (made.items, made.members):
            items[:, SOURCE], items[:, SHARD] = self._number, number
            items[:, PASS] = np.repeat(passes, len(items) // drawn.size)
        if not sampling.budget.group_size:  # a value is the same in every shard, but a row is not
            in_set = mix(made.items[:, IDENTITY], "identity", self._number, number)
            made.items[:, IDENTITY] = in_set.view(np.int64)
        return made
