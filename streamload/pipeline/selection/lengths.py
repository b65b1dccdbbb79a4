"""How long the fields of a sample will be in a batch, told from the index alone."""

import math

import numpy as np

from streamload.pipeline.contents import Contents
from streamload.pipeline.options import Options, Sampling
from streamload.sampling.order.cuts import Clock
from streamload.sampling.order.items import LENGTH, ROW, SPEED
from streamload.shards.format.fields import AUDIO, FEATURES, ArrayField, AudioField, Field, Stretch
from streamload.shards.format.index import Index, Payload
from streamload.units import MICROS

Lens = dict[str, np.ndarray]  # by field, a length for each of some rows


def whole_lens(index: Index, contents: Contents) -> Lens:
    """The steps of each row's loaded fields and computed features, if nothing is cut or sped up."""
    return with_features(_lens(index, np.arange(len(index)), 1.0, None, contents), contents)


def sample_lens(items: np.ndarray, index: Index, options: Options) -> Lens:
    """The steps of each loaded field of these samples, after their speed and their cut."""
    speeds = np.array(options.sampling.speeds)[items[:, SPEED]]
    return _lens(index, items[:, ROW], speeds, options.sampling, options.contents)


def with_headroom(lens: Lens, options: Options) -> Lens:
    """The most steps that transforms may make of these."""
    lens = dict(lens)
    for field in options.contents.fields:
        if extra := headroom_steps(field, options.sampling):
            lens[field.name] = np.where(lens[field.name], lens[field.name] + extra, 0)
    return lens


def headroom_steps(field: Field, sampling: Sampling) -> int:
    return math.ceil(sampling.headroom * (field.rate or 0) - 1e-6) if field.aligned else 0


def with_features(lens: Lens, contents: Contents) -> Lens:
    """With the frames of the features that are computed from `audio`, if any are."""
    if not contents.extractor:
        return lens
    rate = next(int(field.rate or 0) for field in contents.fields if field.name == AUDIO)
    frames = contents.extractor.num_frames(lens[AUDIO], rate)
    return lens | {FEATURES: np.where(lens[AUDIO], frames, 0)}


def _lens(
    index: Index,
    rows: np.ndarray,
    speeds: np.ndarray | float,
    cutting: Sampling | None,
    contents: Contents,
) -> Lens:
    lens = {}
    for field in contents.fields:
        payloads = index.payloads(field.name)
        if field.aligned and cutting and cutting.chunks:  # even a short chunk takes a full row
            steps = chunk_steps(field, cutting.chunks.duration)
        else:
            played = np.maximum(payloads["rate"][rows], 1) * (speeds if field.aligned else 1)
            steps = field.length(payloads["frames"][rows].astype(np.int64), played)
        if field.aligned and cutting and cutting.crop:
            steps = np.minimum(steps, field.steps_in(cutting.crop))
        lens[field.name] = np.where(index.has(field.name)[rows], steps, 0)
    return lens


def chunk_steps(field: Field, seconds: float) -> int:
    if isinstance(field, AudioField):
        return max(round(seconds * (field.rate or 0)), 1)
    return field.steps_in(seconds)


def micros_in_batch(items: np.ndarray, index: Index, lens: Lens, options: Options) -> np.ndarray:
    """The microseconds of each item's longest aligned field. One that has none takes its weight."""
    sampling, contents, _ = options
    stored, lengths = index.rows["micros"][items[:, ROW]], np.zeros(len(items), np.int64)
    for field in (field for field in contents.fields if field.aligned):
        micros = field.micros(lens[field.name])
        if isinstance(field, ArrayField) and not sampling.cut_seconds:
            # Its frames may cover a little less than the audio did.
            micros = np.where(micros, np.maximum(micros, stored), 0)
        lengths = np.maximum(lengths, micros)
    # Some features have a frame more than their audio. Under `pad_to`, that must not widen a batch.
    if contents.extracted and not sampling.budget.pad_to:
        lengths = np.maximum(lengths, contents.extracted.micros(lens[FEATURES]))
    # A weight that is not a true duration is no reason to refuse a sample.
    weights = items[:, LENGTH]
    weights = np.where(stored, weights, np.minimum(weights, sampling.budget.longest_item))
    return np.where(lengths, lengths, weights)


def shortest_aligned(index: Index, contents: Contents) -> np.ndarray:
    """The stored seconds of each row's shortest aligned field. A crop must lie within all."""
    shortest = np.full(len(index), np.inf)
    for field in (field for field in contents.fields if field.aligned):
        payloads = index.payloads(field.name)
        rate = field.rate if isinstance(field, ArrayField) else np.maximum(payloads["rate"], 1)
        seconds = np.where(index.has(field.name), payloads["frames"] / rate, np.inf)
        shortest = np.minimum(shortest, seconds)
    return np.where(np.isfinite(shortest), shortest, 0)


def clock_of(index: Index, sampling: Sampling) -> Clock:
    rows = index.rows
    if not sampling.chunks:
        return Clock(rows["frames"], rows["rate"], index.continues)
    has_audio = rows["rate"] > 0
    return Clock(
        np.where(has_audio, rows["frames"], rows["micros"]),
        np.where(has_audio, rows["rate"], MICROS),
        # The arrays of a recording's parts have frames of their own, which do not join up.
        index.continues & (sampling.grid is None),
        sampling.grid,
    )


def stretch_of(
    field: Field, payload: Payload, start: float, seconds: float | None, speed: float
) -> Stretch:
    """All of a payload or, if the field is aligned and `seconds` are given, those from `start`."""
    rate = payload.rate * speed if field.aligned else payload.rate
    whole = field.whole(payload.start, payload.frames, rate, payload.channels)
    return field.cut(whole, start, seconds, speed) if seconds and field.aligned else whole
