"""A worker's whole job, from top to bottom.

1. plan       the feed says which samples form the next batch, from the indexes alone
2. read       each sample's bytes arrive, with their CRCs checked
3. decode     each field is decoded, where possible straight into its place in the batch
4. transform  the user's functions change the sample
5. extract    features are computed from the audio
6. collate    the samples are padded or packed into one batch, which batch transforms may change
"""

import contextlib
import functools
import gc
import logging
from collections.abc import Generator, Iterable
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits
from torch.utils.data import get_worker_info

from streamload.audio.features.extractor import Extractor
from streamload.errors import DataError
from streamload.pipeline.collate import Allocate, Collator, allocate_fresh, planned_seconds
from streamload.pipeline.columns import PaddedColumn
from streamload.pipeline.job import Batch, Job, Message, Tally
from streamload.pipeline.labels import labels_of
from streamload.pipeline.sources.source import Pipeline
from streamload.pipeline.spec import BatchSpec, SampleSpec, Stored
from streamload.pipeline.transforms.runner import Transformer
from streamload.shards.format.fields import ABSENT, AUDIO, FEATURES
from streamload.shards.reader import name_sample
from streamload.units import MICROS

FILLER_ID = "<filler>"
_log = logging.getLogger("streamload")


def work(
    pipeline: Pipeline, job: Job, number: int, allocate: Allocate = allocate_fresh
) -> Generator[Message, None, None]:
    """Do the `number`th worker's part of a job. `allocate` gives the memory for batches."""
    if get_worker_info():
        threadpool_limits(1)
        _freeze_inherited_objects()
        gc.collect()  # the last job's plan and indexes, if this worker is persistent

    worker = _Worker(pipeline, job, number, allocate if job.want == "batches" else allocate_fresh)
    with contextlib.closing(worker.feed) as feed:
        answer: Any = None
        if job.want == "count":
            answer = feed.plan().schedule(job.rank).count()
        elif job.want == "worst":
            answer = {name: worker.batch(spec) for name, spec in feed.worst_specs().items()}
        else:
            yield from worker.batches()
            if job.filler and number == 0:
                answer = worker.filler(0)
        amounts, origin = worker.tally.drain(), feed.next_origin
        yield Message("end", answer, amounts, filter_hash=feed.filter_hash, next_origin=origin)


@functools.cache  # once in a process, since what is frozen is never freed
def _freeze_inherited_objects() -> None:
    """A collection would otherwise walk, and so copy, all that the fork inherited."""
    gc.freeze()


class _Worker:
    def __init__(self, pipeline: Pipeline, job: Job, number: int, allocate: Allocate) -> None:
        self._options, self._allocate = pipeline.options, allocate
        self._transformer = Transformer(pipeline.options, job)
        self._fillers: dict[int, tuple[BatchSpec, Stored | DataError]] = {}  # by batch group
        self.tally, self._last_skip = Tally(), ""
        self.tally.lap(None)
        self.feed = pipeline.source.open(pipeline.options, job, number, self.tally)

    def batches(self) -> Generator[Message, None, None]:
        feed, origin = self.feed, self.feed.next_origin
        for spec in feed.specs():  # 1. plan
            if spec is None:
                yield Message("replayed", None, {})
            else:
                batch, amounts = self.batch(spec), self.tally.drain()
                news = spec.audio_rate, feed.filter_hash, self._last_skip, origin
                yield Message("batch", batch, amounts, *news)
                origin = None
            self.tally.lap(None)  # the worker was idle until the loader asked for more

    def batch(self, spec: BatchSpec) -> Batch:
        """The batch without its damaged samples, or a filler if none is left."""
        stored = self.feed.read(spec)  # 2. read
        return self._make(spec, stored, is_filler=False) or self.filler(spec.group)

    def _make(
        self, spec: BatchSpec, stored: Iterable[Stored | DataError], is_filler: bool
    ) -> Batch | None:
        contents, transformer = self._options.contents, self._transformer
        tally = Tally() if is_filler else self.tally
        collator = Collator(spec, self._options, self._allocate)
        transformer.start_batch(spec)
        for planned, read in zip(spec.samples, stored):
            tally.lap("read")
            try:
                sample = self._decode(spec, planned, read, collator)  # 3. decode
            except DataError as error:
                if not is_filler:
                    self._skip(error)
                continue
            tally.lap("decode")

            if contents.transforms:  # 4. transform
                sample = transformer.sample(sample, spec, planned)
                tally.lap("transforms")

            if contents.extractor:  # 5. extract
                self._extract(contents.extractor, sample, spec, planned, collator)
                tally.lap("features")

            collator.add(sample, planned.source)  # 6. collate

        if not (batch := collator.finish(tally)):
            return None
        if is_filler:
            batch["id"] = [FILLER_ID] * len(batch["id"])
        if contents.batch_transforms:
            batch = transformer.batch(batch | {"filler": is_filler}, spec)
            tally.lap("transforms")
        batch["filler"] = is_filler
        return batch

    def _decode(
        self,
        spec: BatchSpec,
        planned: SampleSpec,
        read: Stored | DataError,
        collator: Collator,
    ) -> dict[str, Any]:
        if isinstance(read, DataError):
            raise read
        sample = labels_of(read.label, planned, self._options.sampling)
        for field in spec.fields:
            stretch = planned.stretches.get(field.name, ABSENT)
            sample[field.name] = out = collator.room_to_decode(field, stretch)
            try:
                if stretch is not ABSENT:
                    field.decode_into(read.payloads[field.name], stretch, out)
            except DataError as error:
                raise DataError(
                    f"{name_sample(planned.tar, planned.row, read.label)}: its {field.name}: "
                    f"{error}; mend or convert it again, or pass on_error='skip'"
                ) from None
        return sample

    def _extract(
        self,
        extractor: Extractor,
        sample: dict[str, Any],
        spec: BatchSpec,
        planned: SampleSpec,
        collator: Collator,
    ) -> None:
        audio = sample[AUDIO] if self._options.contents.keeps_audio else sample.pop(AUDIO)
        channels = np.atleast_2d(audio)
        rate = spec.audio_rate or 0
        column = collator.columns[FEATURES]
        frames = int(extractor.num_frames(channels.shape[1], rate)) if audio.size else 0
        sample[FEATURES] = features = column.place(frames, len(channels))
        if self._options.sampling.budget.pad_to and extractor.pads_with_silence:
            assert isinstance(column, PaddedColumn)
            rows = column.whole_row(len(channels))
            for out, channel in zip(rows if audio.ndim == 2 else [rows], channels):
                extractor.compute_padded_into(out, channel, collator.widths[AUDIO])
            return
        rng = self._transformer.generator("dither", planned) if extractor.is_random else None
        for out, channel in zip(features if audio.ndim == 2 else [features], channels):
            extractor.compute_into(out, channel, rate, rng)

    def _skip(self, error: DataError) -> None:
        if self._options.reading.max_skips is None:
            raise error
        self.tally["skipped"] += 1
        self._last_skip = str(error)
        _log.warning("skipped %s", error)

    def filler(self, group: int) -> Batch:
        """A real sample, so that any loss stays finite."""
        known = self._fillers.get(group)
        candidates = ((spec, next(self.feed.read(spec))) for spec in self.feed.filler_specs(group))
        for spec, read in [known] if known else candidates:
            count = self._copies_in_filler(spec)
            if batch := self._make(
                spec._replace(samples=spec.samples * count), [read] * count, True
            ):
                self._fillers[group] = spec, read
                return batch
        raise DataError(
            "no sample can be read to stand in for a missing batch; run `streamload verify`"
        )

    def _copies_in_filler(self, spec: BatchSpec) -> int:
        """Two if they fit, for batch norms. Under `batch_size`, a filler has that size too."""
        budget = self._options.sampling.budget
        if budget.batch_size or budget.pack:
            return budget.batch_size or 1
        seconds = budget.width(planned_seconds(spec, self._options.contents) * MICROS) / MICROS
        fits_twice = 0 < 2 * seconds <= (budget.max_duration or 0) and budget.max_items != 1
        return 2 if fits_twice and not budget.max_tokens else 1
