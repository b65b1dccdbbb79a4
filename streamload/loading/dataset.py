"""`ShardDataset`: the options that define the batches."""

import math
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from streamload.audio.fbank import Fbank
from streamload.checks import check_channel, check_choice, check_positive
from streamload.loading.catalog import kept_micros
from streamload.loading.options import Options
from streamload.loading.ranks import detect_rank
from streamload.loading.sources import SourceLike, fit_to_data, open_sources
from streamload.loading.state import Job, to_json
from streamload.loading.transforms import SpeedPerturb, Transform
from streamload.loading.work import work
from streamload.sampling.batching import Budget
from streamload.sampling.items import Chunks, Shaping
from streamload.sampling.plan import Layout, Stage
from streamload.shards.index import MICROS
from streamload.storage.files import Storage

LOG_EPSILON = math.log(1e-10)


class ShardDataset(IterableDataset[dict[str, Any]]):
    """Padded batches from shards, split across ranks and workers.

    `source` is a folder or URL made by `convert` or `index`, a `Mix` of such, or tars without an index (a brace pattern
    or a list). A batch's size times its longest item is at most `max_duration` seconds. docs/reference.md describes
    every option.
    """

    def __init__(
        self,
        source: SourceLike,
        *,
        max_duration: float,
        shuffle: bool = True,
        seed: int = 0,
        features: Fbank | None = None,
        on_error: str = "raise",
        rank: int | None = None,
        world_size: int | None = None,
        max_items: int | None = None,
        max_tokens: int | None = None,
        count_tokens: Callable[[str], int] | None = None,
        quadratic_duration: float | None = None,
        min_sample_duration: float | None = None,
        max_sample_duration: float | None = None,
        keep: Callable[[dict[str, Any]], bool] | None = None,
        chunks: Chunks | None = None,
        load: str | None = None,
        sample_rate: int | None = None,
        channel: int | str | None = None,
        feature_padding: float = LOG_EPSILON,
        transforms: Sequence[Transform | SpeedPerturb] = (),
        batch_transforms: Sequence[Transform] = (),
        max_skips: int = 1000,
        buffer_mb: float = 2000,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_mb: float = 50_000,
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        check_positive(max_duration=max_duration or 0, max_items=max_items, max_tokens=max_tokens)
        check_positive(quadratic_duration=quadratic_duration, sample_rate=sample_rate, world_size=world_size)
        check_positive(min_sample_duration=min_sample_duration or None, max_sample_duration=max_sample_duration)
        if max_skips is None or not 0 <= max_skips < math.inf:
            raise ValueError(f"max_skips must be a whole number from 0, not {max_skips!r}")
        check_positive(buffer_mb=buffer_mb, cache_mb=cache_mb)
        check_choice("on_error", on_error, ("raise", "skip"))
        check_choice("load", load or "audio", ("audio", "features"))
        transforms = list(transforms)
        if features is not None and not isinstance(features, Fbank):
            raise TypeError(f"features must be a streamload.Fbank, not {features!r}; compute others in a transform")
        if (rank is None) != (world_size is None) or not 0 <= (rank or 0) < (world_size or 1):
            raise ValueError(
                f"pass rank and world_size together, with 0 <= rank < world_size; got {rank}, {world_size}"
            )
        speeds = [transform.factors for transform in transforms if isinstance(transform, SpeedPerturb)]
        if len(speeds) > 1 or (speeds and chunks):
            raise ValueError("SpeedPerturb can be listed once, and not together with chunks, whose length is fixed")
        if chunks and chunks.step is None and not shuffle:
            chunks = Chunks(chunks.duration, chunks.duration)

        options = Options(
            budget=Budget(float(max_duration), _whole(max_items), _whole(max_tokens), _real(quadratic_duration)),
            shaping=Shaping(
                shortest=round((min_sample_duration or 0) * MICROS),
                longest=round(max_sample_duration * MICROS) if max_sample_duration else Shaping.longest,
                speeds=tuple(map(float, speeds[0])) if speeds else (1.0,),
                chunks=chunks,
                rate=_whole(sample_rate),
                fbank=features,
            ),
            shuffle=bool(shuffle),
            seed=int(seed),
            channel=check_channel(channel),
            feature_dim=features.num_mel_bins if features else 0,
            feature_padding=feature_padding,
            keep=keep,
            count_tokens=count_tokens,
            transforms=tuple(transform for transform in transforms if not isinstance(transform, SpeedPerturb)),
            batch_transforms=tuple(batch_transforms),
            max_skips=int(max_skips) if on_error == "skip" else None,
            buffer_mb=float(buffer_mb),
            cache_dir=os.path.abspath(os.path.expanduser(cache_dir)) if cache_dir else None,
            cache_mb=cache_mb,
            storage=Storage(storage_options),
        )
        self._sources = open_sources(source, options.storage)
        self._options = fit_to_data(options, self._sources, load)
        self._given_rank = None if rank is None or world_size is None else (int(rank), int(world_size))
        self._parent_rank: tuple[int, int] | None = None
        self._unpickled_by = 0
        self._epoch = torch.zeros(1, dtype=torch.int64).share_memory_()  # persistent workers see it change

    @property
    def hours(self) -> float | None:
        """An epoch's audio over all ranks, or None for tars without an index. Under duration limits, an estimate."""
        sets, mix = self._sources.sets, self._sources.mix
        sizes = [max(int(kept_micros(shards, self._options.shaping).sum()), 1) for shards in sets]
        if self._sources.endless:
            return math.inf
        return sum(mix._lengths(sizes) if mix else sizes) / MICROS / 3600 if sets else None

    def set_epoch(self, epoch: int) -> None:
        """For use with a stock DataLoader."""
        self._epoch[0] = check_epoch(epoch)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        info = get_worker_info()
        rank, layout = self._place(info.num_workers if info else 1)
        if rank == 0 and not (info and info.id):
            self._warn_of_idle_workers(layout)
        messages = work(self._sources, self._options, Job(int(self._epoch), [Stage(layout, 0)], rank))
        return (message.value for message in messages if message.kind == "batch")

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker has no process group, and this is where its parent can still ask one.
        return self.__dict__ | {"_parent_rank": detect_rank()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = state
        self._unpickled_by = os.getpid()
        self._epoch.share_memory_()

    def _place(self, workers: int) -> tuple[int, Layout]:
        """This process's rank, and the layout with so many workers on each rank."""
        inherited = self._parent_rank if get_worker_info() and self._unpickled_by == os.getpid() else None
        rank, ranks = self._given_rank or detect_rank(inherited)
        return rank, Layout(ranks, workers, self._options.budget, self._options.buffer_mb)

    def _warn_of_idle_workers(self, layout: Layout) -> None:
        tars, consumers = len(self._sources.tars), layout.ranks * layout.workers
        if 0 < tars < consumers:
            warnings.warn(
                f"{tars} tars without an index cannot feed {consumers} workers on {layout.ranks} ranks, "
                "so some get no data; run `streamload index` to split inside tars, or use fewer workers",
                stacklevel=3,
            )

    def _fingerprint(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """What a saved state must share with this dataset always, and what it must share within an epoch."""
        options, shaping, mix = self._options, self._options.shaping, self._sources.mix
        fbank = shaping.fbank
        identity = {"data": self._sources.fingerprint(), "seed": options.seed}
        within_epoch = {
            "shuffle": options.shuffle,
            "mix": mix and mix._settings(),
            "min_sample_duration": shaping.shortest / MICROS,
            "max_sample_duration": None if shaping.longest == Shaping.longest else shaping.longest / MICROS,
            "keep": options.keep is not None,
            "count_tokens": options.count_tokens is not None,
            "speeds": shaping.speeds,
            "chunks": shaping.chunks,
            "sample_rate": shaping.rate,
            "features": fbank and [fbank.frame_length, fbank.frame_shift, fbank.snip_edges],
        }
        return identity, to_json(within_epoch)


def check_epoch(epoch: int) -> int:
    if int(epoch) != epoch or epoch < 0:
        raise ValueError(f"the epoch must be a whole number from 0, not {epoch!r}")
    return int(epoch)


def _whole(value: float | None) -> int | None:
    return None if value is None else int(value)


def _real(value: float | None) -> float | None:
    return None if value is None else float(value)
