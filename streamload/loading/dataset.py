"""`ShardDataset`: the options that define the batches."""

import functools
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from streamload.audio.features.extractor import as_extractor, required_rate
from streamload.audio.features.fbank import Fbank
from streamload.audio.features.mel import Mel
from streamload.checks import check_choice, check_positive
from streamload.loading.options import (
    check_joining,
    check_virtual_ranks,
    check_whisper_width,
    fit_to_fields,
    make_budget,
)
from streamload.loading.ranks import check_not_split_again, detect_rank
from streamload.loading.state.saved import Fingerprint, to_json
from streamload.loading.workers import watchdog
from streamload.pipeline.contents import Contents
from streamload.pipeline.job import Batch, Counters, Job
from streamload.pipeline.options import NO_LIMIT, Options, Reading, Sampling
from streamload.pipeline.sources.opening import SourceLike, open_source
from streamload.pipeline.sources.source import Pipeline
from streamload.pipeline.transforms.audio import AudioTransform, Gain, SpeedPerturb, Transform
from streamload.pipeline.worker import work
from streamload.printing import PrintsAsCall, call_text
from streamload.sampling.layout import Layout
from streamload.sampling.order.cuts import Chunks
from streamload.shards.field_choice import FieldOptions
from streamload.shards.format.fields import AUDIO, CORE_FIELDS
from streamload.units import MICROS

LOG_EPSILON = math.log(1e-10)


class _Default(int):
    """A default that can be told from the same number when a user passes that."""


_BUFFER_MB = _Default(2000)


class ShardDataset(PrintsAsCall, IterableDataset[dict[str, Any]]):
    """Batches of samples, padded or packed, split across ranks and workers.

    >>> dataset = ShardDataset("shards/train", max_duration=600)
    >>> for batch in Loader(dataset, num_workers=4):
    ...     batch["id"], batch["text"], batch["meta"], batch["audio"], batch["audio_lens"]

    An epoch gives each sample once over all ranks. Every rank must get the same arguments. One of
    `max_duration`, `batch_size` and `pack` is required.

    Args:
        source: A folder or URL made by `convert`, `index` or `relabel`; a `Mix` of such; or tars
            without an index, as a path, a brace pattern or a list.
        max_duration: Seconds: the most that a batch's size times its longest sample may be.
        batch_size: Exactly so many samples of like length. Each worker's last batch may be short.
        pack: Join each field along time, without padding, until the samples' costs sum to nearly
            this. Each field then has `_offsets` too, and `max_duration` and `max_tokens` cap sums.
        cost: What a sample takes of a pack: a field's name, for its length, or a function of the
            dict that `keep` gets, with the lengths after any crop and change of speed.
        bucket: Without it, batches are drawn at random, and not by length.
        concat: Join samples into rows of up to these seconds, anew in each epoch: neighbouring
            segments of a recording with their pauses or, with `group_by`, samples end to end.
            `text` is the joined texts, and `segments` lists each sample's `id`, `start`, `end`,
            `text` and `meta`. For a recording, `meta["previous_text"]` leads up to the row.
        group_by: The label, such as "speaker", that the samples of a row or a group share. The set
            must have been written with the same `group_by`.
        group_size: With `batch_size`, so many samples each of different values, side by side. What
            fills no group or batch is left out of that epoch, and counted in `stats()["dropped"]`.
        headroom: Seconds by which transforms may lengthen a sample. The limits on a batch count
            them. Without it, transforms may still fill the width that a padded batch has anyway.
        virtual_ranks: A step is so many batches, the same on any number of ranks that divides it,
            and with any number of workers. Each rank gets its part of them in a row, and the last
            has `batch["last_in_step"]` set. It needs a `Loader`.
        drop_last: Leave out each worker's short last batch, and count it in `stats()["dropped"]`.
        crop: Take a stretch of at most these seconds from each sample, drawn anew each epoch.
        pad_to: Round the width of a batch's aligned fields up to a multiple of these seconds.
        shuffle: Without shuffling, every epoch has the same batches.
        seed: Decides the order and all augmentation, together with the epoch.
        features: An `Fbank` or a `Mel` to compute in the workers, or any object that has
            `num_frames(samples, rate)` and is called with `(samples, rate)`. The `features` take
            the place of `audio`, unless `load` is a list that names `audio`.
        on_error: "raise" stops at a damaged sample. "skip" drops, logs and counts it. On several
            ranks it still stops at a damaged index, and at damaged labels that `keep`,
            `count_tokens` or `cost` need, since every rank's batches are planned on those.
        rank, world_size: Give both, or neither to take them from the process group or launcher.
        max_items: The largest batch size.
        max_tokens: The most that a batch's size times its longest transcript may be.
        count_tokens: Gives a transcript's length for `max_tokens`. The default counts characters.
        quadratic_duration: With a value of q, a sample of T seconds counts as T + T²/q.
        min_sample_duration, max_sample_duration: Leave out samples beyond these seconds.
        keep: Gets a dict of `id`, `text`, `meta`, `duration` and `lens` (each field's length), and
            returns whether to keep the sample. A sample that is left out is never read.
        chunks: A `Chunks`, to get pieces of long recordings in place of whole samples.
        load: The names of the fields to load. Each arrives as `batch[name]`, padded in time, with
            `batch[name + "_lens"]`; the others are not read. The default is stored `features`, or
            `audio` if there are none or another option needs it, and all further fields.
        sample_rate: Resample all audio fields to this, or those of a dict to their values. A field
            whose stored rates differ needs it.
        channel: "all" gives audio as (batch, channels, time). "mix" gives the channels' mean, and
            a number that channel. A dict chooses for each field. Audio with several needs it.
        feature_padding: The value that pads `features`.
        padding: The value that pads each other field, such as {"codes": -1}. The default is 0.
        transforms: Functions `(sample, rng) -> sample` on dicts of numpy arrays and labels, run
            before features are computed. One that returns None drops its sample, which is counted
            in `stats()["dropped"]`. A `SpeedPerturb` may be among them. They must leave the
            `sample_rate` as it is. A waveform that one adds, such as a clean target, is scaled
            together with `audio` if its name is added to the tuple `sample["aligned"]`.
        stack: Keys under which transforms give each sample a number. Each arrives as one tensor.
        batch_transforms: Functions `(batch, rng) -> batch`, run last.
        max_skips: With `on_error="skip"`, more damaged samples on a rank in an epoch are an error.
        buffer_mb: Stored bytes that each worker reads ahead and sorts by length. Unless it is
            passed, a rank's workers hold at most 5,200 MB of remote shards between them.
        cache_dir, cache_mb: A local folder that keeps remote data, and its greatest size.
        storage_options: For remote storage: `timeout`, `retries`, `headers`, and fsspec's options.
    """

    def __init__(
        self,
        source: SourceLike,
        *,
        max_duration: float | None = None,
        batch_size: int | None = None,
        pack: int | None = None,
        cost: str | Callable[[dict[str, Any]], float] | None = None,
        drop_last: bool = False,
        crop: float | None = None,
        pad_to: float | None = None,
        shuffle: bool = True,
        seed: int = 0,
        features: Fbank | Mel | Any | None = None,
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
        load: str | Sequence[str] | None = None,
        sample_rate: int | Mapping[str, int] | None = None,
        channel: int | str | Mapping[str, int | str] | None = None,
        feature_padding: float = LOG_EPSILON,
        padding: Mapping[str, float] | None = None,
        transforms: Sequence[Transform | SpeedPerturb] = (),
        stack: str | Sequence[str] = (),
        batch_transforms: Sequence[Transform] = (),
        max_skips: int = 1000,
        buffer_mb: float = _BUFFER_MB,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_mb: float = 50_000,
        storage_options: dict[str, Any] | None = None,
        bucket: bool = True,
        concat: float | None = None,
        group_by: str | None = None,
        group_size: int | None = None,
        headroom: float = 0.0,
        virtual_ranks: int | None = None,
    ) -> None:
        self._call = call_text(ShardDataset, locals())
        budget = make_budget(
            drop_last,
            bucket,
            max_duration=max_duration,
            max_items=max_items,
            max_tokens=max_tokens,
            quadratic_duration=quadratic_duration,
            batch_size=batch_size,
            pack=pack,
            pad_to=pad_to,
            group_size=group_size,
        )
        check_positive(crop=crop, world_size=world_size, concat=concat, headroom=headroom or None)
        check_positive(virtual_ranks=virtual_ranks)
        if virtual_ranks and (virtual_ranks % 1 or virtual_ranks > 100_000):
            raise ValueError(
                f"virtual_ranks must be a whole number to 100,000, not {virtual_ranks}"
            )
        if virtual_ranks and world_size:
            check_virtual_ranks(virtual_ranks, world_size)
        check_positive(
            min_sample_duration=min_sample_duration or None, max_sample_duration=max_sample_duration
        )
        if max_skips is None or not 0 <= max_skips < math.inf:
            raise ValueError(f"max_skips must be a whole number from 0, not {max_skips!r}")
        check_positive(buffer_mb=buffer_mb, cache_mb=cache_mb)
        check_choice("on_error", on_error, ("raise", "skip"))
        transforms = list(transforms)
        extractor = None if features is None else as_extractor(features)
        if (rank is None) != (world_size is None) or not 0 <= (rank or 0) < (world_size or 1):
            raise ValueError(
                "pass rank and world_size together, with 0 <= rank < world_size; "
                f"got {rank}, {world_size}"
            )
        speeds = [
            transform.factors for transform in transforms if isinstance(transform, SpeedPerturb)
        ]
        if len(speeds) > 1 or (speeds and chunks):
            raise ValueError(
                "SpeedPerturb can be listed once, and not together with chunks, "
                "whose length is fixed"
            )
        if chunks and crop:
            raise ValueError(
                "crop takes one stretch of each sample and chunks takes many; pass one"
            )
        if chunks and chunks.step is None and not shuffle:
            chunks = Chunks(chunks.duration, chunks.duration)

        sampling = Sampling(
            budget=budget,
            buffer_mb=float(buffer_mb),
            shuffle=bool(shuffle),
            seed=int(seed),
            shortest=round((min_sample_duration or 0) * MICROS),
            longest=round(max_sample_duration * MICROS) if max_sample_duration else NO_LIMIT,
            keep=keep,
            count_tokens=count_tokens,
            chunks=chunks,
            speeds=tuple(map(float, speeds[0])) if speeds else (1.0,),
            crop=crop and float(crop),
            cost=cost,
            concat=concat and float(concat),
            group_by=group_by,
            headroom=float(headroom or 0),
            virtual_ranks=virtual_ranks and int(virtual_ranks),
        )
        check_joining(sampling)
        changers = [one for one in transforms if isinstance(one, AudioTransform)]
        request = FieldOptions(
            load=(load or None) if load is None or isinstance(load, str) else tuple(load),
            sample_rate=sample_rate,
            channel=channel,
            computes_features=features is not None,
            feature_rate=required_rate(extractor),
            needs_audio=bool(extractor) or any(not isinstance(c, Gain) for c in changers),
            changes_speed=sampling.speeds != (1.0,),
            changes_level=bool(changers),
            cuts_recordings=chunks is not None or bool(concat and not group_by),
        )
        opened = open_source(source, storage_options)
        contents = Contents.of(
            request.check(opened.choose_fields(request, sampling)),
            extractor=extractor,
            stacked=(stack,) if isinstance(stack, str) else tuple(stack),
            keeps_audio=isinstance(request.load, tuple) and AUDIO in request.load,
            feature_padding=feature_padding,
            padding=dict(padding or {}),
            transforms=tuple(one for one in transforms if not isinstance(one, SpeedPerturb)),
            batch_transforms=tuple(batch_transforms),
        )
        check_whisper_width(sampling, contents, opened.longest)
        reading = Reading(
            max_skips=int(max_skips) if on_error == "skip" else None,
            cache_dir=os.path.abspath(os.path.expanduser(cache_dir)) if cache_dir else None,
            cache_mb=cache_mb,
            shares_memory=isinstance(buffer_mb, _Default),
        )
        self.pipeline = Pipeline(
            opened, Options(fit_to_fields(sampling, contents), contents, reading)
        )
        self.given_rank = (
            None if rank is None or world_size is None else (int(rank), int(world_size))
        )
        self._parent_rank: tuple[int, int] | None = None
        self._unpickled_by = 0
        # The epoch, and how often it was set. Persistent workers see it change.
        self.shared_epoch = torch.zeros(2, dtype=torch.int64).share_memory_()

    @functools.cached_property
    def hours(self) -> float | None:
        """An epoch's audio over all ranks, or None for tars without an index.

        Under duration limits it is an estimate. With `keep`, it reads the labels of some shards.
        """
        return self.pipeline.source.hours(self.pipeline.options)

    @property
    def virtual_ranks(self) -> int | None:
        return self.pipeline.options.sampling.virtual_ranks

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass of a stock DataLoader. A `Loader` has its own."""
        self.shared_epoch[0] = check_epoch(epoch)
        self.shared_epoch[1] += 1

    def __iter__(self) -> Iterator[dict[str, Any]]:
        if self.virtual_ranks:
            raise TypeError("virtual_ranks needs a streamload.Loader, which keeps each step whole")
        info = get_worker_info()
        rank, layout = self.rank_and_layout(info.num_workers if info else 1)
        job = self.pipeline.first_job(int(self.shared_epoch[0]), layout, rank)
        if info:
            watchdog.start()
        return self._batches(job, info.id if info else 0)

    def _batches(self, job: Job, worker: int) -> Iterator[Batch]:
        counters = Counters()
        for message in work(self.pipeline, job, worker):
            counters.receive(message, self.pipeline.options.reading.max_skips)
            if message.kind == "batch":
                yield message.value

    def __getstate__(self) -> dict[str, Any]:
        check_not_split_again((self.given_rank or detect_rank())[1])
        # A spawned worker has no process group, and this is where its parent can still ask one.
        return self.__dict__ | {"_parent_rank": detect_rank()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = state
        self._unpickled_by = os.getpid()
        self.shared_epoch.share_memory_()

    def rank_and_layout(self, workers: int) -> tuple[int, Layout]:
        """Internal, for `Loader`: this process's rank, and the layout with so many workers."""
        inherited = (
            self._parent_rank if get_worker_info() and self._unpickled_by == os.getpid() else None
        )
        rank, ranks = self.given_rank or detect_rank(inherited)
        check_not_split_again(ranks)
        sampling = self.pipeline.options.sampling
        return rank, Layout(ranks, workers, sampling.budget, sampling.buffer_mb)

    def state_fingerprint(self) -> Fingerprint:
        """Internal, for `Loader` and `lockstep`. These keys are part of the state's format."""
        source, (sampling, contents, _) = self.pipeline
        longest = sampling.longest
        within_epoch: dict[str, Any] = {
            "shuffle": sampling.shuffle,
            "endless": source.mix.endless,
            "min_sample_duration": sampling.shortest / MICROS,
            "max_sample_duration": None if longest == NO_LIMIT else longest / MICROS,
            "keep": sampling.keep is not None,
            "count_tokens": sampling.count_tokens is not None,
            "speeds": sampling.speeds,
            "chunks": sampling.chunks,
            "sample_rate": next((f.rate for f in contents.fields if f.name == AUDIO), None),
            "features": _framing(contents),
        }
        if sampling.budget.filled_by != "max_duration":
            within_epoch["batches filled by"] = sampling.budget.filled_by
        if cost := sampling.cost:
            within_epoch["cost"] = cost if isinstance(cost, str) else "a function"
        shaping = {"crop": sampling.crop, "concat": sampling.concat, "headroom": sampling.headroom}
        shaping |= {"group_size": sampling.budget.group_size}
        within_epoch |= {name: value for name, value in shaping.items() if value}
        if sampling.group_by:
            within_epoch["group_by"] = sampling.group_by
        if sampling.budget.pad_to and contents.extractor:  # see `micros_in_batch`
            within_epoch["features with pad_to"] = True
        names = [field.name for field in contents.fields]
        if len(names) != 1 or names[0] not in CORE_FIELDS:  # the keys above tell those two apart
            within_epoch["load"] = {field.name: field.rate for field in contents.fields}
        identity = {"data": source.fingerprint(), "seed": sampling.seed}
        return Fingerprint(identity, to_json(within_epoch), source.known_sources, source.mix)


def check_epoch(epoch: int) -> int:
    if int(epoch) != epoch or epoch < 0:
        raise ValueError(f"the epoch must be a whole number from 0, not {epoch!r}")
    return int(epoch)


def _framing(contents: Contents) -> Any:
    """What decides the number of computed frames."""
    if isinstance(extractor := contents.extractor, Fbank):
        return [extractor.frame_length, extractor.frame_shift, extractor.snip_edges]
    if not extractor:
        return None
    rate = int(next(field.rate for field in contents.fields if field.name == AUDIO) or 16000)
    return int(extractor.num_frames(np.arange(0, 30 * rate, 997), rate).sum())
