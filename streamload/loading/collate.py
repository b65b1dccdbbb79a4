"""Making a batch: each clip is decoded once, straight into its row."""

import logging
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from streamload.audio.decode import decode_into
from streamload.audio.encode import decode_features
from streamload.audio.resample import resample, to_mono
from streamload.errors import DataError
from streamload.hashing import digest
from streamload.loading.clips import Clip, Feed, Order
from streamload.loading.options import Options
from streamload.loading.state import Job
from streamload.loading.stats import Tally
from streamload.loading.transforms import Transform
from streamload.loading.turns import clip_turns
from streamload.shards.shardset import name_sample

Batch = dict[str, Any]
Allocate = Callable[[tuple[int, ...]], np.ndarray]

FILLER_ID = "<filler>"
_log = logging.getLogger("streamload")


class Collator:
    def __init__(self, options: Options, job: Job, tally: Tally, allocate: Allocate) -> None:
        self._options, self._tally, self._allocate = options, tally, allocate
        self._seed = options.seed, job.epoch, job.rank
        self._field = "features" if options.feature_dim else "audio"
        self._spares: dict[int, Order] = {}
        self._skipped = 0

    def batch(self, order: Order, feed: Feed) -> Batch:
        """The order's batch without its bad samples, or a filler if none is left."""
        return self._build(order, self._tally, self._skip) or self.filler(feed, order.track)

    def filler(self, feed: Feed, track: int = 0) -> Batch:
        """A real sample, so that any loss stays finite; twice where the budget allows, for batch normalisation."""
        budget = self._options.budget
        for order in [self._spares[track]] if track in self._spares else feed.spares(track):
            (clip,) = order.clips
            if isinstance(clip, DataError):
                continue
            seconds = self._seconds(self._final_lengths(order)[0], order.rate)
            twice = 2 * seconds <= budget.max_duration and budget.max_items != 1 and not budget.max_tokens
            doubled = order._replace(lengths=order.lengths.repeat(1 + twice), clips=[clip] * (1 + twice))
            if batch := self._build(doubled, Tally(), lambda _: None, filler=True):
                self._spares[track] = order._replace(clips=[clip])
                return batch
        raise DataError("no sample can be read to stand in for a missing batch; run `streamload verify`")

    def _skip(self, error: DataError) -> None:
        if self._options.max_skips is None:
            raise error
        self._tally["skipped"] += 1
        self._skipped += 1
        _log.warning("skipped %s", error)
        check_skips(self._skipped, self._options.max_skips, f"; the last was {error}")

    def _final_lengths(self, order: Order) -> np.ndarray:
        fbank = self._options.shaping.fbank
        return fbank.num_frames(order.lengths, order.rate) if fbank else order.lengths

    def _seconds(self, length: float, rate: int) -> float:
        return float(length * self._options.frame_shift if self._options.feature_dim else length / rate)

    def _build(
        self, order: Order, tally: Tally, skip: Callable[[DataError], None], filler: bool = False
    ) -> Batch | None:
        options, shaping = self._options, self._options.shaping
        data = self._allocate(self._padded_shape(order))
        padding = options.feature_padding if options.feature_dim else 0.0
        samples: list[dict[str, Any]] = []
        lengths: list[int] = []
        planned = iter(order.lengths.tolist())
        if options.transforms or options.batch_transforms:
            _seed_globals(digest(*self._seed, *order.number))
        for clip in order.clips:
            tally.lap("read")
            length = next(planned, 0)
            try:
                if isinstance(clip, DataError):
                    raise clip
                row = data[len(samples)]
                signal = self._decode(clip, order.rate, np.empty(length, np.float32) if shaping.fbank else row[:length])
            except DataError as error:
                skip(error)
                continue
            sample = self._labels(clip)
            tally.lap("decode")
            if options.transforms:
                sample, signal = self._transform(sample, signal, clip, order.rate)
                if not shaping.fbank:
                    row[: len(signal)] = signal
                tally.lap("transforms")
            length = len(signal)
            if shaping.fbank:
                length = int(shaping.fbank.num_frames(length, order.rate))
                shaping.fbank._fill(row[:length], signal, order.rate)
                tally.lap("features")
            row[length:] = padding
            samples.append(sample)
            lengths.append(length)
        if not samples:
            return None

        data = np.ascontiguousarray(data[: len(samples), : None if shaping.chunks else max(lengths)])
        audio, room = self._seconds(sum(lengths), order.rate), self._seconds(len(data) * data.shape[1], order.rate)
        tally.add(samples=len(samples), audio_seconds=audio, padded_seconds=room)
        batch = _columns(samples) | {self._field: torch.from_numpy(data), f"{self._field}_lens": _tensor(lengths)}
        batch["filler"] = filler
        if filler:
            batch["id"] = [FILLER_ID] * len(samples)
        if options.batch_transforms:
            rng = np.random.default_rng(digest("batch", *self._seed, *order.number))
            batch = _apply(options.batch_transforms, batch, rng, lambda: f"the batch of {samples[0]['id']!r}")
            batch["filler"] = filler
            tally.lap("transforms")
            self._check_bounded(batch.get(self._field), data, order.rate)
        return batch

    def _check_bounded(self, result: object, planned: np.ndarray, rate: int) -> None:
        if isinstance(result, torch.Tensor) and result.numel() > planned.size:
            seconds = self._seconds(result.numel() / (self._options.feature_dim or 1), rate)
            if result.shape[2:] == planned.shape[2:] and seconds > self._options.budget.max_duration:
                raise ValueError(
                    f"batch_transforms grew {self._field} to {seconds:.1f} s, past max_duration; "
                    "if that is meant, put the larger tensor under a key of its own"
                )

    def _padded_shape(self, order: Order) -> tuple[int, ...]:
        chunks, dim = self._options.shaping.chunks, self._options.feature_dim
        room = (
            order._replace(lengths=np.append(order.lengths, round(chunks.duration * order.rate))) if chunks else order
        )
        return (len(order.lengths), int(self._final_lengths(room).max(initial=0)), *([dim] if dim else []))

    def _decode(self, clip: Clip, rate: int, out: np.ndarray) -> np.ndarray:
        try:
            if not rate:
                return decode_features(clip.parts[0].data, out)
            direct = clip.channels == 1 and clip.rate * clip.speed == rate
            stored, at = out if direct else np.empty((clip.frames, clip.channels), np.float32), 0
            for data, start, frames in clip.parts:
                decode_into(data, start, stored[at : at + frames])
                at += frames
            if not direct:
                mono = to_mono(stored, self._options.channel)
                peak = max(1.0, mono.max(), -mono.min())  # resampling overshoots at sharp edges
                np.clip(resample(mono, clip.rate * clip.speed, rate, len(out)), -peak, peak, out=out)
            return out
        except DataError as error:
            where = name_sample(clip.tar, clip.row, clip.label)
            raise DataError(f"{where}: {error}; mend or convert it again, or pass on_error='skip'") from None

    def _labels(self, clip: Clip) -> dict[str, Any]:
        label = clip.label
        sample: dict[str, Any] = {"id": label.id, "text": label.text, "meta": dict(label.meta)}
        if clip.source:
            _put(sample["meta"], "source", clip.source)
        if label.turns is not None or self._options.shaping.chunks:
            recording, start = label.recording or label.id, label.offset + clip.start / clip.rate
            _put(sample["meta"], "recording", recording)
            _put(sample["meta"], "start", start)
            seconds = clip.frames / clip.rate if self._options.shaping.rate else self._seconds(clip.frames, 0)
            sample["turns"] = clip_turns(label.turns or (), start, seconds, clip.speed)
            if self._options.shaping.chunks:
                sample["id"] = f"{recording}@{start:.5f}"
        return sample

    def _transform(
        self, sample: dict[str, Any], signal: np.ndarray, clip: Clip, rate: int
    ) -> tuple[dict[str, Any], np.ndarray]:
        def where() -> str:
            return name_sample(clip.tar, clip.row, clip.label)

        field = "audio" if rate else "features"
        sample |= {field: signal.copy(), "sample_rate": rate} if rate else {field: signal.copy()}
        rng = np.random.default_rng(digest("sample", *self._seed, *clip.key))
        sample = dict(_apply(self._options.transforms, sample, rng, where))
        sample.pop("sample_rate", None)
        result = np.asarray(sample.pop(field, ()), np.float32)
        if not 0 < len(result) <= len(signal) or result.shape[1:] != signal.shape[1:]:
            raise ValueError(
                f"{where()}: transforms turned {field} of shape {signal.shape} into {result.shape}; they may shorten "
                "it, but only SpeedPerturb may lengthen it, since batches are planned before they are read"
            )
        return sample, result


def check_skips(skipped: float, limit: int, detail: str = "") -> None:
    if skipped > limit:
        raise DataError(
            f"more than max_skips={limit} samples were damaged in one epoch{detail}; run `streamload verify`"
        )


def _apply(
    transforms: tuple[Transform, ...], value: dict[str, Any], rng: np.random.Generator, where: Callable[[], str]
) -> dict[str, Any]:
    for transform in transforms:
        try:
            value = transform(value, rng)
            if not isinstance(value, dict):
                raise TypeError(f"a transform must return its dict, not {type(value).__name__}")
        except Exception as error:
            name = getattr(transform, "__name__", type(transform).__name__)
            error.args = (f"{error} (in the transform {name}, on {where()})",)
            raise
    return value


def _put(meta: dict[str, Any], key: str, value: Any) -> None:
    """Set a key of ours without losing the corpus's own."""
    if meta.get(key, value) != value:
        meta[f"original_{key}"] = meta[key]
    meta[key] = value


def _columns(samples: list[dict[str, Any]]) -> Batch:
    """Samples' fields as lists, except that arrays are padded with zeros into a tensor, with `<name>_lens`."""
    batch: Batch = {}
    for name in dict.fromkeys(name for sample in samples for name in sample):
        values: list[Any] = [sample.get(name) for sample in samples]
        if all(isinstance(value, np.ndarray | torch.Tensor) and value.ndim for value in values):
            batch[name] = torch.nn.utils.rnn.pad_sequence(
                [torch.as_tensor(value) for value in values], batch_first=True
            )
            batch[f"{name}_lens"] = _tensor([len(value) for value in values])
        else:
            batch[name] = values
    return batch


def _tensor(lengths: list[int]) -> torch.Tensor:
    return torch.from_numpy(np.array(lengths, np.int64))


def _seed_globals(seed: int) -> None:
    """Transforms that draw from the global generators are repeatable too. The training process's are left alone."""
    if torch.utils.data.get_worker_info():
        random.seed(seed)
        np.random.seed(seed >> 32)
        torch.default_generator.manual_seed(seed >> 1)
