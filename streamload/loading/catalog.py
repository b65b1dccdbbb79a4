"""Shard sets as the planner sees them. Only the indexes in use are in memory."""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32

from streamload.errors import DataError
from streamload.loading.mix import Mix
from streamload.loading.options import Options, nothing_left
from streamload.sampling.items import ROW, SHARD, SOURCE, TOKENS, Shaping, Table
from streamload.sampling.plan import Data, Ingredient
from streamload.sampling.tape import Placed, place
from streamload.shards import index
from streamload.shards.index import MICROS
from streamload.shards.shardset import ShardSet, name_sample, spread
from streamload.storage.readahead import File
from streamload.storage.urls import is_remote, redact

PROBES = 32  # indexes that are read at least to learn what the filters keep,
_PROBED_SAMPLES = 200_000  # and more until they hold so many samples


class OpenShard(NamedTuple):
    tar: File
    idx: File
    rows: np.ndarray
    verdicts: tuple[np.ndarray | None, np.ndarray]
    fault: DataError | None  # if the index is unreadable. The rows are then stand-ins, planned only to be skipped.


class Catalog:
    """One source of the planner."""

    def __init__(self, shards: ShardSet, number: int, options: Options, replanning: bool = False) -> None:
        self.shards, self._number, self._options, self._replanning = shards, number, options, replanning
        self._open: dict[int, OpenShard] = {}
        self._placed: dict[tuple[int, int], Placed] = {}
        self.verdicts = 0  # a CRC of what keep and count_tokens say of the probed shards
        self.weights = kept_micros(shards, options.shaping)
        if options.filters or options.needs_labels:
            self._probe()
        self.weights = np.maximum(self.weights, 1)

    def _probe(self) -> None:
        """Make the weights exact for a sample of the shards, or all of a small set, and scale the others to match."""
        estimates, exact = self.weights, dict[int, int]()
        candidates = np.flatnonzero(estimates)
        count = np.clip(_PROBED_SAMPLES // int(self.shards.totals["samples"].mean()), PROBES, 8 * PROBES)
        first = spread(candidates, count)
        order = np.append(first, np.setdiff1d(candidates, first)).tolist()
        for at in range(0, len(order), PROBES):
            if at >= len(first) and any(exact.values()):  # a filter that is too strict for the sample looks further
                break
            for number, shard in self.open(order[at : at + PROBES]).items():
                table = self._table(number, shard, 0)
                exact[number] = int(table.audio.sum())
                self.verdicts = crc32(table.items[:, [ROW, TOKENS]].tobytes(), self.verdicts)
        if not any(exact.values()):
            raise nothing_left(redact(self.shards.location))
        probed = list(exact)
        self.weights = (estimates * (sum(exact.values()) / estimates[probed].sum())).astype(np.int64)
        self.weights[probed] = list(exact.values())

    def placed(self, wanted: Sequence[tuple[int, int]]) -> dict[tuple[int, int], Placed]:
        shards = self._open = self.open(number for number, _ in wanted)
        self._placed = {
            key: self._placed.get(key) or place(self._table(key[0], shards[key[0]], key[1]), int(self.weights[key[0]]))
            for key in wanted
        }
        return self._placed

    def open(self, numbers: Iterable[int]) -> dict[int, OpenShard]:
        found = {number: self._open.get(number) for number in numbers}
        missing = [number for number, shard in found.items() if shard is None]
        if len(missing) > 1 and is_remote(self.shards.location):
            with ThreadPoolExecutor(PROBES) as pool:
                files = dict(zip(missing, pool.map(self._read, missing)))
        else:
            files = {}
        return {n: shard or self._judge(n, *(files.get(n) or self._read(n))) for n, shard in found.items()}

    def _read(self, number: int) -> tuple[np.ndarray, list | None, DataError | None]:
        try:
            rows = self.shards.rows(number)
        except DataError as error:
            if self._options.max_skips is None:
                raise
            if self._replanning:
                raise DataError(f"{error}. A resume cannot skip it, as it must replan what was delivered") from None
            return self._stand_ins(number), None, error
        return rows, self.shards.labels(number, rows) if self._options.needs_labels else None, None

    def _judge(self, number: int, rows: np.ndarray, labels: list | None, fault: DataError | None) -> OpenShard:
        entry = self.shards.shard(number)
        version = entry.index_crc if entry.tar_crc is None else entry.tar_crc
        files = File(entry.tar, version), File(entry.index, entry.index_crc)
        return OpenShard(*files, rows, self._options.judge(rows, labels), fault)

    def _stand_ins(self, number: int) -> np.ndarray:
        totals = self.shards.totals[number]
        rows = np.zeros(totals["samples"], index.ROW)
        rows["micros"], rows["rate"] = totals["micros"] // totals["samples"], max(self.shards.rates, default=1)
        rows["frames"] = np.maximum(rows["micros"] * rows["rate"] // MICROS, 1)
        return rows

    def _table(self, number: int, shard: OpenShard, lap: int) -> Table:
        def name(row: int) -> str:
            return name_sample(shard.tar.url, row, self.shards.labels(number, shard.rows[row : row + 1])[0])

        options = self._options
        table = options.table(
            shard.rows, shard.verdicts, options.shaping, name, self._number, number, lap * options.shuffle
        )
        table.items[:, SOURCE], table.items[:, SHARD] = self._number, number
        return table


def kept_micros(shards: ShardSet, shaping: Shaping) -> np.ndarray:
    """Each shard's audio within the duration limits, as its quantiles let one expect. Zero only where there is none."""
    low, high = shards.totals["quantiles"][:, :-1], shards.totals["quantiles"][:, 1:] + 1
    inside = (np.minimum(high, shaping.longest + 1) - np.maximum(low, shaping.shortest)).clip(0) / (high - low)
    return np.ceil(shards.totals["micros"] * inside.mean(axis=1)).astype(np.int64)


def planning_data(catalogs: Sequence[Catalog], mix: Mix | None, options: Options) -> Data:
    sizes = [int(catalog.weights.sum()) for catalog in catalogs]
    stored = "audio_bytes" if options.shaping.rate else "features_bytes"
    chunks = options.shaping.chunks
    ingredients = []
    for catalog, length in zip(catalogs, mix._lengths(sizes) if mix else sizes):
        totals = catalog.shards.totals
        size, samples = (float(totals[name].sum() / totals["micros"].sum()) for name in (stored, "samples"))
        ingredients.append(Ingredient(catalog, length, size, 1 / (chunks.duration * MICROS) if chunks else samples))
    by_source = bool(mix and mix._by_source and len(catalogs) > 1)
    return Data(ingredients, options.seed if options.shuffle else None, bool(mix and mix._endless), by_source)
