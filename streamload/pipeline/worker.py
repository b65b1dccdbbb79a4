"""A worker's whole job, from top to bottom.

1. plan       the feed says which samples form the next batch, from the indexes alone
2. read       each sample's bytes arrive, with their CRCs checked
3. decode     each field is decoded, where possible straight into its place in the batch
4. transform  the user's functions change the sample
5. extract    features are computed from the audio
6. collate    the samples are padded or packed into one batch, which batch transforms may change
"""

import functools
import gc
import itertools
import logging
import weakref
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits
from torch.utils.data import get_worker_info

from streamload.audio.features.extractor import Extractor
from streamload.errors import DataError
from streamload.pipeline.collate import Allocate, Collator, allocate_fresh, planned_seconds
from streamload.pipeline.job import Batch, Counters, Job, Kind, Message, Report
from streamload.pipeline.row_samples import Read, decode_row
from streamload.pipeline.sources.source import Pipeline
from streamload.pipeline.spec import BatchSpec
from streamload.pipeline.transforms.runner import TransformRunner
from streamload.shards.format.fields import AUDIO, FEATURES
from streamload.units import MICROS

FILLER_ID = "<filler>"
_FILLER_ATTEMPTS = 2048
_KEPT_BYTES = 32 << 20
_log = logging.getLogger("streamload")


def work(
    pipeline: Pipeline, job: Job, number: int, allocate: Allocate = allocate_fresh
) -> Generator[Message, None, None]:
    """Do the `number`th worker's part of a job. `allocate` gives the memory for batches."""
    if get_worker_info():
        threadpool_limits(1)
        _keep_freed_memory()
        _freeze_inherited_objects()
        gc.collect()  # the last job's plan and indexes, if this worker is persistent

    worker = _Worker(pipeline, job, number, allocate if job.want == "batches" else allocate_fresh)
    feed = worker.feed
    close_feed = weakref.finalize(worker, feed.close)  # at exit too, while modules are still whole
    try:
        answer: Any = None
        if job.want == "count":
            answer = max(feed.plan().schedule(rank).count() for rank in job.planned_ranks)
        elif job.want == "worst":
            answer = {name: worker.batch(spec) for name, spec in feed.worst_specs().items()}
        else:
            yield from worker.batches()
            if job.dealing or (job.filler and number == 0):
                answer = worker.filler(0)
        yield worker.message("end", answer)
    finally:
        close_feed()


def _keep_freed_memory() -> None:
    """glibc's malloc keeps up to twice the largest block that was ever freed, and returns the rest.

    Without this block, the system would supply fresh pages for nearly every sample's arrays.
    """
    np.empty(_KEPT_BYTES // 2, np.uint8)


@functools.cache  # once in a process, since what is frozen is never freed
def _freeze_inherited_objects() -> None:
    """A collection would otherwise walk, and so copy, all that the fork inherited."""
    gc.freeze()


class _Worker:
    def __init__(self, pipeline: Pipeline, job: Job, number: int, allocate: Allocate) -> None:
        self._options, self._allocate = pipeline.options, allocate
        self._transforms = TransformRunner(pipeline.options, job)
        self._fillers: dict[int, tuple[BatchSpec, list[Read]]] = {}  # by batch group
        self.counters, self._last_skip = Counters(), ""
        self.counters.lap(None)
        self.feed = pipeline.source.open(pipeline.options, job, number, self.counters)
        self._report: Report | None = self.feed.report

    def message(self, kind: Kind, value: Any, rate: int | None = None) -> Message:
        report, self._report = self._report, None
        counts = {} if kind == "replayed" else self.counters.drain()
        findings = tuple(self.feed.findings)
        self.feed.findings.clear()
        return Message(kind, value, counts, rate, self._last_skip, report=report, findings=findings)

    def batches(self) -> Generator[Message, None, None]:
        for spec in self.feed.specs():  # 1. plan
            if spec is None:
                yield self.message("replayed", None)
            else:
                yield self.message("batch", self.batch(spec), spec.audio_rate)
            self.counters.lap(None)  # the worker was idle until the loader asked for more

    def batch(self, spec: BatchSpec) -> Batch:
        """The batch without its damaged and dropped samples, or a filler if none is left."""
        reads = self._timed(self._read(spec))  # 2. read
        with self._transforms.seeded_for(spec):
            batch = self._make(spec, reads, is_filler=False)
        return batch or self.filler(spec.group)

    def _read(self, spec: BatchSpec) -> Iterator[Read]:
        return self.feed.read([request for sample in spec.samples for request in sample.requests])

    def _timed(self, reads: Iterator[Read]) -> Iterator[Read]:
        for read in reads:
            self.counters.lap("read")
            yield read

    def _make(self, spec: BatchSpec, reads: Iterator[Read], is_filler: bool) -> Batch | None:
        sampling = self._options.sampling
        contents, transforms = self._options.contents, self._transforms
        counters = Counters() if is_filler else self.counters
        collator = Collator(spec, self._options, self._allocate)
        for number, planned in enumerate(spec.samples):
            try:  # 3. decode
                room = functools.partial(collator.room_to_decode, number)
                sample, stored = decode_row(planned, reads, spec.fields, sampling, room)
            except DataError as error:
                if not is_filler:
                    self._skip(error, planned.size)
                continue
            counters.lap("decode")

            if contents.transforms:  # 4. transform
                changed = transforms.sample(
                    sample, spec, planned, collator.most_steps(number), stored
                )
                counters.lap("transforms")
                if changed is None:
                    counters["dropped"] += planned.size
                    continue
                sample = changed

            if contents.extractor:  # 5. extract
                self._extract(contents.extractor, sample, spec, number, collator)
                counters.lap("features")

            collator.add(number, sample)  # 6. collate

        if sampling.budget.group_size:
            counters["dropped"] += collator.keep_whole_groups(sampling.budget.group_size)
        if not (batch := collator.finish(counters, transforms.added_audio)):
            return None
        if is_filler:
            batch["id"] = [FILLER_ID] * len(batch["id"])
        if contents.batch_transforms:
            batch = transforms.batch(batch | {"filler": is_filler}, spec)
            counters.lap("transforms")
        batch["filler"] = is_filler
        return batch

    def _extract(
        self,
        extractor: Extractor,
        sample: dict[str, Any],
        spec: BatchSpec,
        number: int,
        collator: Collator,
    ) -> None:
        audio = sample[AUDIO] if self._options.contents.keeps_audio else sample.pop(AUDIO)
        channels = np.atleast_2d(audio)
        rate = spec.audio_rate or 0
        column = collator.columns[FEATURES]
        frames = int(extractor.num_frames(channels.shape[1], rate)) if audio.size else 0
        sample[FEATURES] = features = column.room(number, frames, len(channels))
        if self._options.sampling.budget.pad_to and extractor.pads_with_silence:
            rows = column.whole_row(number, len(channels))
            for out, channel in zip(rows if audio.ndim == 2 else [rows], channels):
                extractor.compute_padded_into(out, channel, collator.widths[AUDIO])
            return
        planned = spec.samples[number]
        rng = self._transforms.generator("dither", planned) if extractor.is_random else None
        for out, channel in zip(features if audio.ndim == 2 else [features], channels):
            extractor.compute_into(out, channel, rate, rng)

    def _skip(self, error: DataError, samples: int) -> None:
        if self._options.reading.max_skips is None:
            raise error
        self.counters["skipped"] += samples
        self._last_skip = str(error)
        _log.warning("skipped %s", error)

    def filler(self, group: int) -> Batch:
        """A real sample, so that any loss stays finite."""
        known, budget = self._fillers.get(group), self._options.sampling.budget
        specs = itertools.islice(self.feed.filler_specs(group), _FILLER_ATTEMPTS)
        candidates = ((spec, list(self._read(spec))) for spec in specs)
        for spec, reads in itertools.chain([known] if known else [], candidates):
            count = budget.filler_size(planned_seconds(spec, self._options) * MICROS)
            copies = BatchSpec.of(spec.fields, spec.samples * count, budget)
            with self._transforms.seeded_for(copies):
                batch = self._make(copies, iter(reads * count), is_filler=True)
            if batch:
                self._fillers[group] = spec, reads
                return batch
        raise DataError(
            "no sample can stand in for a missing batch, since all that were tried are damaged or "
            "were dropped by a transform; run `streamload verify`, and check that transforms "
            "return their sample"
        )
