"""A dataset's options once they have been checked against its data. This is all that a worker needs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from streamload.errors import DataError
from streamload.loading.transforms import Transform
from streamload.sampling.batching import Budget
from streamload.sampling.items import LENGTH, ROW, TOKENS, Shaping, Table, make_table
from streamload.shards.index import MICROS, Label
from streamload.storage.files import Storage


@dataclass(frozen=True, kw_only=True)
class Options:
    budget: Budget
    shaping: Shaping
    shuffle: bool
    seed: int
    channel: int | str | None
    feature_dim: int  # 0 when batches hold audio
    feature_padding: float
    keep: Callable[[dict[str, Any]], bool] | None
    count_tokens: Callable[[str], int] | None
    transforms: tuple[Transform, ...]
    batch_transforms: tuple[Transform, ...]
    max_skips: int | None  # None: damage is an error
    buffer_mb: float
    cache_dir: str | None
    cache_mb: float
    storage: Storage

    @property
    def filters(self) -> bool:
        """Whether a shard's items can differ from its samples."""
        plain = Shaping()
        limited = (self.shaping.shortest, self.shaping.longest) != (plain.shortest, plain.longest)
        return bool(limited or self.keep or self.shaping.chunks)

    @property
    def needs_labels(self) -> bool:
        return bool(self.keep or self.count_tokens)

    @property
    def frame_shift(self) -> float:
        return self.shaping.fbank.frame_shift if self.shaping.fbank else self.shaping.frame_shift

    @property
    def batch_bytes(self) -> int:
        """The size of a full batch. The rate of tars without an index is not known yet, and taken to be high."""
        per_second = self.feature_dim / self.frame_shift if self.feature_dim else self.shaping.rate or 48000
        return int(4 * per_second * self.budget.max_duration)

    def judge(self, rows: np.ndarray, labels: list[Label | None] | None) -> tuple[np.ndarray | None, np.ndarray]:
        """Which rows the predicate keeps, and their token counts. Damaged labels stay in, to be reported on reading."""
        wanted, tokens = None, rows["characters"]
        if labels and self.keep:
            pairs = zip(labels, rows["micros"].tolist())
            wanted = np.array([label is None or bool(self.keep(label.view(micros))) for label, micros in pairs])
        if labels and self.count_tokens:
            tokens = np.array([self.count_tokens(label.text) if label else 0 for label in labels])
        return wanted, tokens

    def table(
        self,
        rows: np.ndarray,
        verdicts: tuple[np.ndarray | None, np.ndarray],
        shaping: Shaping,
        name: Callable[[int], str],
        *seed: int | str,
    ) -> Table:
        """`make_table`, refusing any item that no batch could hold. `name` describes a row."""
        table = make_table(rows, *verdicts, shaping, self.seed, *seed)
        if len(table.items):
            longest, wordiest = (
                table.items[table.items[:, LENGTH].argmax()],
                table.items[table.items[:, TOKENS].argmax()],
            )
            if longest[LENGTH] > self.budget.micros:
                raise self.too_long(name(int(longest[ROW])), int(longest[LENGTH]))
            if wordiest[TOKENS] > (self.budget.max_tokens or np.inf):
                raise self.too_wordy(name(int(wordiest[ROW])), int(wordiest[TOKENS]))
        return table

    def too_long(self, sample: str, micros: float) -> DataError:
        fits = np.floor(self.budget.max_duration * min(*self.shaping.speeds, 1) * 100) / 100
        return DataError(
            f"{sample} takes {micros / MICROS:.3f} s, more than max_duration={self.budget.max_duration:g}; raise that, "
            f"leave such samples out with max_sample_duration={fits:g}, or cut them up with chunks=Chunks(...)"
        )

    def too_wordy(self, sample: str, tokens: int) -> DataError:
        return DataError(
            f"{sample} has {tokens} tokens, more than max_tokens={self.budget.max_tokens}; "
            "raise that, or leave such samples out with keep=..."
        )


def mixed_rates(where: str, rates: set[int]) -> DataError:
    return DataError(f"{where}: the audio has several sample rates {sorted(rates)}; pass sample_rate= to resample it")


def many_channels(where: str, channels: set[int]) -> DataError:
    return DataError(
        f"{where}: the audio has {' or '.join(map(str, sorted(channels)))} channels and batches hold one; "
        "pass channel='mix' for their mean, or a channel's number"
    )


def nothing_left(where: str) -> DataError:
    return DataError(f"no sample of {where} is left by the duration limits, keep and chunks; loosen them")
