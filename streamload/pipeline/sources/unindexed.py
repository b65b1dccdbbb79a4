"""The source of tars without an index: whole tars go to each worker, which reads them in order.

A worker reads a few tars side by side until it has a window, makes an index for that window, and
batches it as the planner would. Nothing is known ahead, so a resume reads its way to its place.
"""

import contextlib
import dataclasses
import functools
import itertools
import os
import queue
import threading
import warnings
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn, TypeVar

import numpy as np
from msgspec.structs import replace

from streamload.audio.codecs.decode import UnknownCodec, audio_info
from streamload.corpora.options import ReadOptions
from streamload.corpora.tars.reader import scan
from streamload.errors import DataError, StorageError
from streamload.hashing import digest, permutation
from streamload.pipeline.job import Counters, Finding, Job, Report
from streamload.pipeline.options import NO_LIMIT, Options, Sampling
from streamload.pipeline.selection.filters import select
from streamload.pipeline.selection.items import check_items, items_of
from streamload.pipeline.selection.lengths import stretch_of
from streamload.pipeline.sources.known_sources import KnownSources
from streamload.pipeline.sources.node_memory import memory_warning
from streamload.pipeline.spec import BatchSpec, SampleSpec
from streamload.sampling.batching.batchers import Batcher, LastBatcher, batcher_for
from streamload.sampling.batching.ordering import Ordering, reach_for
from streamload.sampling.layout import WINDOW_BATCHES
from streamload.sampling.order.items import KEY, NO_ITEMS, ROW, SPEED, START
from streamload.sampling.order.step_order import leaving_order, worker_phase
from streamload.sampling.resume.history import MixSettings
from streamload.shards.fetcher import StoredSample
from streamload.shards.field_choice import FieldOptions, audio_field, check_channels, mixed_rates
from streamload.shards.format.fields import AUDIO, FEATURES, AudioField, Field
from streamload.shards.format.index import Entry, Index, Payload
from streamload.shards.reader import name_sample
from streamload.storage.location import Location
from streamload.units import MICROS, to_micros

_OPEN_TARS = 4
_FIRST_WINDOW_BATCHES = 4  # windows start small and double, so that the first batch comes soon
_PACK_SAMPLES = 64  # stands in for the size of a pack, as costs are not known while reading
T = TypeVar("T")


def _cannot_plan(*_: object) -> NoReturn:
    raise TypeError("tars without an index cannot be planned ahead; run `streamload index` on them")


class UnindexedSource:
    """A `Source`."""

    mix, known_sources, longest = MixSettings(), KnownSources(), NO_LIMIT

    def __init__(self, tars: list[Location]) -> None:
        self._tars = tars

    def fingerprint(self) -> str:
        return self._fingerprint

    @functools.cached_property
    def _fingerprint(self) -> str:
        """Local tars are known by name and size, so they may move. Others by where they are."""
        names = [f"{t.name} {t.size()}" if os.path.isfile(t.url) else str(t) for t in self._tars]
        return f"{len(names)} tars, {digest(*names):016x}"

    def choose_fields(self, request: FieldOptions, sampling: Sampling) -> tuple[Field, ...]:
        loaded = {request.load} if isinstance(request.load, str) else set(request.load or ())
        available = {AUDIO, FEATURES} if request.computes_features else {AUDIO}
        if sampling.chunks or loaded - available:
            raise DataError(
                "chunks, stored features and further fields need an index; "
                "run `streamload index` or `streamload convert`"
            )
        if sampling.joins or sampling.virtual_ranks:
            raise DataError(
                "concat, group_size and virtual_ranks are planned on an index, which these tars "
                "lack; run `streamload index` on them"
            )
        return (audio_field(AudioField(name=AUDIO), request),)

    def hours(self, options: Options) -> None:
        return None

    def open(self, options: Options, job: Job, worker: int, counters: Counters) -> "UnindexedFeed":
        return UnindexedFeed(self._tars, options, job, worker, counters)


class _Sample(NamedTuple):
    stored: StoredSample
    audio: Payload


class _Window(NamedTuple):
    samples: list[_Sample]
    faults: list[SampleSpec]  # whose requests are the errors
    is_last: bool = False


class UnindexedFeed:
    """A `Feed`."""

    plan = worst_specs = _cannot_plan

    def __init__(
        self, tars: Sequence[Location], options: Options, job: Job, worker: int, counters: Counters
    ) -> None:
        self._tars, self._options, self._job = tars, options, job
        self._worker, self._counters = worker, counters
        self._seed = (options.sampling.seed, job.epoch) if options.sampling.shuffle else (0, 0)
        self._resamples = options.contents.fields[0].rate is not None
        self._stop = threading.Event()
        saved, layout = job.stages[0].layout, job.stages[-1].layout
        if len(job.stages) > 1:
            raise DataError(
                f"tars without an index resume only as they were saved, with {saved}, "
                f"not {layout}; "
                "restore that, or run `streamload index` on them and start the epoch afresh"
            )
        workers, warning = layout.ranks * layout.workers, ""
        if job.rank == worker == 0 and len(tars) < workers:
            warning = (
                f"{len(tars)} tars without an index cannot feed {workers} workers on "
                f"{layout.ranks} ranks, so some get no data; run `streamload index` to split "
                "inside tars, or use fewer workers"
            )
        if worker == 0 and job.want == "batches":
            warning = warning or self._memory_warning()
        self.report = Report(replayed_steps=job.stages[-1].steps, warning=warning)
        self.findings: list[Finding] = []

    def _memory_warning(self) -> str:
        """Only if full buffers cannot fit is a tar asked for its size, to stand for all."""
        job, buffer = self._job, self._options.sampling.buffer_mb * 1e6
        if not memory_warning(job, buffer, 0):
            return ""
        size = 0
        with contextlib.suppress(StorageError, OSError):  # a stream need not tell its size
            size = self._tars[0].size() or 0
        share = size * len(self._tars) / (job.ranks * job.workers)
        return memory_warning(job, min(buffer, share), 0)

    def close(self) -> None:
        self._stop.set()

    def specs(self) -> Iterator[BatchSpec | None]:
        layout, steps = self._job.stages[-1].layout, self._job.stages[-1].steps
        order = np.arange(len(self._tars))
        if self._options.sampling.shuffle:
            order = permutation(len(self._tars), "shards", *self._seed)
        mine = order[self._job.rank :: layout.ranks][self._worker :: layout.workers]
        phase = worker_phase(self._worker, layout.workers, *self._seed)
        # So many of this worker's turns were surely delivered, so they need no decoding.
        turn, replayed = 0, steps // layout.workers
        windows = _made_ahead(self._windows([self._tars[at] for at in mine]), self._stop)
        carried: list[_Sample] = []
        for number, (samples, faults, is_last) in enumerate(windows):
            samples[:0] = carried
            batcher, filtered = self._batch(samples, len(carried), number)
            self._counters["filtered"] += 0 if turn < replayed else filtered
            batches = batcher.batches()
            carried = [samples[row] for row in batcher.over[:, ROW]]
            last = LastBatcher(batcher.over if is_last else NO_ITEMS, layout.budget)
            self._counters["dropped"] += last.dropped
            batches = [batches[at] for at in leaving_order(turn, len(batches), phase)]
            batches += last.batches()
            if faults and not batches:  # a filler then carries them
                batches = [NO_ITEMS]
            for items in batches:
                spec = self._spec(items, samples, faults)._replace(key=(self._worker, turn))
                self._counters.lap("read")
                yield None if turn < replayed else spec
                turn, faults = turn + 1, []
            samples.clear()

    def read(self, requests: Sequence[Any]) -> Iterator[StoredSample | DataError]:
        return iter(requests)

    def filler_specs(self, group: int) -> Iterator[BatchSpec]:
        for tar in self._tars:
            with contextlib.closing(_read_tar(tar)) as read:
                for samples in ([sample] for sample in read if isinstance(sample, _Sample)):
                    batcher, _ = self._batch(samples, 0, 0)
                    for items in (*batcher.batches(), batcher.over):
                        if len(items):
                            yield self._spec(items, samples, [])

    def _windows(self, tars: Sequence[Location]) -> Generator[_Window, None, None]:
        sampling, window = self._options.sampling, _Window([], [])
        batches, seconds, size = _FIRST_WINDOW_BATCHES, 0.0, 0
        budget, crop = sampling.budget, sampling.crop or np.inf
        batch_samples = _PACK_SAMPLES if budget.pack else budget.batch_size or np.inf
        for at in range(0, len(tars), _OPEN_TARS):
            with contextlib.ExitStack() as stack:
                opened = map(contextlib.closing, map(_read_tar, tars[at : at + _OPEN_TARS]))
                side_by_side = itertools.zip_longest(*map(stack.enter_context, opened))
                for sample in filter(None, itertools.chain.from_iterable(side_by_side)):
                    if self._stop.is_set():
                        return
                    if isinstance(sample, SampleSpec):
                        window.faults.append(sample)
                        continue
                    window.samples.append(sample)
                    seconds += min(sample.audio.frames / sample.audio.rate, crop)
                    size += sample.audio.size
                    # One window is read while another is in use, so each has half the buffer.
                    is_full = size >= sampling.buffer_mb * 1e6 / 2
                    is_full |= len(window.samples) >= batches * batch_samples
                    if is_full or seconds >= batches * (budget.max_duration or np.inf):
                        yield window
                        window, seconds, size = _Window([], []), 0.0, 0
                        batches = min(2 * batches, WINDOW_BATCHES)
        yield window._replace(is_last=True)

    def _batch(self, samples: list[_Sample], carried: int, number: int) -> tuple[Batcher, int]:
        """A window's batches, and how many of its samples were filtered.

        Its first `carried` samples were over in the window before.
        """
        if not samples:
            return LastBatcher(NO_ITEMS, self._options.sampling.budget), 0
        self._settle_rate(samples)
        sampling, labels = self._options.sampling, [sample.stored.label for sample in samples]
        entries = [
            Entry(to_micros(s.audio.frames, s.audio.rate), len(label.text), {AUDIO: s.audio})
            for s, label in zip(samples, labels)
        ]
        selection = select(Index.of(entries), labels, self._options)
        seed = self._job.rank, self._worker, number, *self._seed
        made = items_of(selection, self._options, lambda row: str(samples[row].stored), *seed)
        check_items(made.items, sampling, lambda row: str(samples[row].stored))
        old, new = np.split(made.items, [carried])
        # Tars are read in order, so a pair meets in a window again if its tars do.
        same_window = 1 if len(self._tars) <= _OPEN_TARS else 1 / _OPEN_TARS
        batches = sampling.budget.weigh(made.items, made.weights).sum() / sampling.budget.weight
        reach, is_old = reach_for(same_window, batches), self._job.planner.has_old_ordering
        ordering = Ordering(sampling.shuffle, reach, is_old)
        return batcher_for(new, old, sampling.budget, ordering), len(made.filtered)

    def _settle_rate(self, samples: list[_Sample]) -> None:
        """Without `sample_rate=`, the first sample decides it, and all others must agree."""
        (field,) = self._options.contents.fields
        assert isinstance(field, AudioField)
        if field.rate is None:
            field = replace(field, rate=samples[0].audio.rate)
            contents = dataclasses.replace(self._options.contents, fields=(field,))
            self._options = self._options._replace(contents=contents)
        for sample in samples:
            if not self._resamples and sample.audio.rate != field.rate:
                raise mixed_rates(str(sample.stored), {sample.audio.rate, field.rate or 0})
            if sample.audio.channels > 1 and field.channel is None:
                check_channels(str(sample.stored), {sample.audio.channels}, None)

    def _spec(
        self, items: np.ndarray, samples: list[_Sample], faults: list[SampleSpec]
    ) -> BatchSpec:
        (field,), sampling, specs = self._options.contents.fields, self._options.sampling, []
        for item in items.tolist():
            stored, audio = samples[item[ROW]]
            speed, start = sampling.speeds[item[SPEED]], item[START] / MICROS
            planned = SampleSpec(
                request=stored,
                stretches={AUDIO: stretch_of(field, audio, start, sampling.crop, speed)},
                start=start,
                seconds=min(audio.frames / audio.rate, (sampling.crop or np.inf) * speed),
                speed=speed,
                key=(self._worker, item[ROW], item[KEY]),
            )
            specs.append(planned)
        return BatchSpec.of((field,), specs + faults, sampling.budget)


def _read_tar(tar: Location) -> Generator[_Sample | SampleSpec, None, None]:
    options = ReadOptions(is_streaming=True)
    for row, (record, payloads) in enumerate(scan(tar, options)):
        label = record.label()
        while options.notes.warnings:
            warnings.warn(options.notes.warnings.pop(), stacklevel=1)
        if record.fields or options.notes.unnamed:  # Python shows a warning once
            warnings.warn(
                "tars without an index give only `audio`, and these hold further fields; "
                "run `streamload index` or `streamload convert` to load them",
                stacklevel=1,
            )
        try:
            if record.problem:
                raise DataError(record.problem)
            if not record.audio:
                raise DataError("it has no `audio`, and its other fields need an index")
            data = payloads[AUDIO]
            frames, rate, channels = audio_info(data)
            first, last = record.audio_source().frame_range(frames, rate)
        except DataError as error:
            where = name_sample(tar, row, label)
            cause = error.in_a_tar() if isinstance(error, UnknownCodec) else error
            fault = DataError(f"{where}: {cause}; mend the tar, or pass on_error='skip'")
            yield SampleSpec(request=fault, stretches={})
            continue
        audio = Payload(
            size=len(data), frames=last - first, start=first, rate=rate, channels=channels
        )
        yield _Sample(StoredSample(label, {AUDIO: [data]}, tar, row), audio)


def _made_ahead(values: Generator[T, None, None], stop: threading.Event) -> Iterator[T]:
    """The values, each made on a background thread while the one before it is in use."""
    ready: queue.Queue[Any] = queue.Queue()
    taken = threading.Semaphore(0)

    def produce() -> None:
        try:
            with contextlib.closing(values):
                for value in values:
                    ready.put([value])
                    while not taken.acquire(timeout=0.05):
                        if stop.is_set():
                            return
            ready.put([])
        except Exception as error:
            ready.put(error)

    threading.Thread(target=produce, name="streamload-read", daemon=True).start()
    while box := ready.get():
        if isinstance(box, Exception):
            raise box
        taken.release()
        yield box.pop()
