"""Estimating each record's size in a shard, from its stated duration and a few files' headers."""

import io
import os
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import soundfile

from streamload.converting.samples.prepare import Recipe
from streamload.corpora.record import FieldSource, Record
from streamload.storage.location import Location

_PROBES = 200
_BYTES_PER_VALUE = {"flac": 1.1, "wav": 2.0, "opus": 0.22, "none": 0.0}
_BYTES_PER_FEATURE = {"lilcom": 1.1, "float16": 2.0}
_FEATURES_A_SECOND = 8000
_TAR_OVERHEAD = 2000  # for a sample, and half as much again for each further field
_DAY = 86400


def estimate_bytes(
    stated: np.ndarray, record_at: Callable[[int], Record], recipe: Recipe, spool: str
) -> np.ndarray:
    """`stated` has the records' durations as the corpus gives them, or 0."""
    places = np.unique(np.linspace(0, len(stated) - 1, _PROBES).astype(int))
    records = list(map(record_at, places))
    probes = [_probe(record.audio_source(), recipe, spool) for record in records]
    probed = [(stated[at], *probe) for at, probe in zip(places, probes) if probe]
    typical = 10.0, 10.0, 10.0 * _bytes_a_second(recipe, 16000, 1)
    given, seconds, stored = np.array(probed or [typical]).T
    per_second = stored.sum() / seconds.sum()
    if recipe.fbank or records[0].features:
        per_second += _BYTES_PER_FEATURE[recipe.feature_codec] * _FEATURES_A_SECOND
    per_second *= np.mean([bool(record.audio or record.features) for record in records])

    known = (given > 0) & np.isfinite(given)
    unit = np.median(seconds[known] / given[known]) if known.any() else 1.0  # may be milliseconds
    durations = np.where((stated > 0) & (stated * unit < _DAY), stated * unit, seconds.mean())
    further = [
        _field_bytes(source, recipe, spool, seconds.mean())
        for record in records
        for source in record.fields.values()
    ]
    return durations * per_second + _TAR_OVERHEAD + sum(further) / len(records)


def recording_bytes(
    sizes: np.ndarray, recordings: np.ndarray, record_at: Callable[[int], Record]
) -> np.ndarray:
    """The sizes where recordings are stored whole: their segments share the file's size."""
    _, first, member, counts = np.unique(
        recordings, return_index=True, return_inverse=True, return_counts=True
    )
    totals = np.bincount(member, sizes)
    for number, record in enumerate(map(record_at, first.tolist())):
        if record.audio and (record.start or record.end):
            blob = record.audio[0]
            if blob.size or (blob.kind == "file" and os.path.isfile(blob.path)):
                totals[number] = blob.size or os.path.getsize(blob.path)
    return (totals / counts)[member]


def _field_bytes(source: FieldSource, recipe: Recipe, spool: str, usual_seconds: float) -> float:
    """A field that cannot be probed is taken for audio of the usual length."""
    blob, size = source.blobs[0], source.blobs[0].size
    if source.kind == "audio":
        probe = _probe(source, recipe, spool)
        size = int(probe[1]) if probe else size
    elif size is None and blob.kind == "file" and os.path.isfile(blob.path):
        size = os.path.getsize(blob.path)
    guess = usual_seconds * _bytes_a_second(replace(recipe, audio="flac"), 16000, 1)
    return (size or guess) + _TAR_OVERHEAD / 2


def _bytes_a_second(recipe: Recipe, rate: int, channels: int) -> float:
    values = (recipe.sample_rate or rate) * (channels if recipe.channel is None else 1)
    return values * _BYTES_PER_VALUE.get(recipe.audio, _BYTES_PER_VALUE["flac"])


def _probe(source: FieldSource, recipe: Recipe, spool: str) -> tuple[float, float] | None:
    """(seconds, stored bytes) by a local file's header. The conversion reports any fault."""
    if not source.blobs:
        return None
    blob, path = source.blobs[0], source.blobs[0].path or spool
    if blob.kind not in ("file", "samples", "checked", "arrow") or not os.path.isfile(path):
        return None
    try:
        size = os.path.getsize(path) if blob.size is None else blob.size
        is_whole = blob.size is None and not blob.offset
        file = (
            path if is_whole else io.BytesIO(Location(path).read(blob.offset, min(size, 1 << 24)))
        )
        info = soundfile.info(file)
    except (OSError, soundfile.LibsndfileError, TypeError):  # it wants the rate of a .raw file
        return None
    unit = info.samplerate if source.in_samples else 1
    seconds = (info.duration if source.end is None else source.end / unit) - source.start / unit
    if not 0 < seconds < _DAY:
        return None
    is_uncut = source.end is None or (blob.kind == "checked" and seconds == info.duration)
    is_unchanged = recipe.channel is None and recipe.sample_rate in (None, info.samplerate)
    keeps_codec = blob.kind != "samples" and recipe.audio in ("copy", info.format.lower())
    if is_uncut and is_unchanged and keeps_codec:
        return seconds, size
    return seconds, seconds * _bytes_a_second(recipe, info.samplerate, info.channels)
