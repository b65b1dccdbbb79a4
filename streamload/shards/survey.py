"""Looking into a shard set: its totals, and single samples."""

from collections import Counter
from typing import Any, NamedTuple

import msgspec
import numpy as np

from streamload.audio.decode import decode_into
from streamload.audio.encode import decode_features
from streamload.errors import DataError
from streamload.shards.index import MICROS, Label
from streamload.shards.shardset import ShardSet, name_sample, spread
from streamload.storage.urls import redact

_SURVEYED_SHARDS = 256
_BINS = 12


class Entry(NamedTuple):
    shard: int
    number: int
    row: np.void
    label: Label


def survey(shards: ShardSet) -> tuple[dict[str, Any], np.ndarray]:
    """Totals from the manifest; speakers and durations from up to 256 shards. Also returns those durations."""
    numbers = spread(np.arange(len(shards)), _SURVEYED_SHARDS).tolist()
    durations, speakers = [], Counter[str]()
    for number in numbers:
        rows = shards.rows(number)
        durations.append(rows["micros"] / MICROS)
        for label in filter(None, shards.labels(number, rows)):
            named = [str(label.meta["speaker"])] if label.meta.get("speaker") is not None else []
            speakers.update({*named, *(who for _, _, who in label.turns or ())})
    seconds, totals = np.concatenate(durations), shards.totals
    counts, edges = np.histogram(seconds, _BINS if np.ptp(seconds) else 1)
    return {
        "samples": int(totals["samples"].sum()),
        "hours": float(totals["micros"].sum() / MICROS / 3600),
        "shards": len(shards),
        "audio_bytes": int(totals["audio_bytes"].sum()),
        "features_bytes": int(totals["features_bytes"].sum()),
        "sample_rates": sorted(shards.rates),
        "channels": sorted(shards.channels),
        "features": msgspec.to_builtins(shards.features),
        "shortest": float(totals["quantiles"].min() / MICROS),
        "longest": float(totals["quantiles"].max() / MICROS),
        "surveyed_shards": len(numbers),
        "speakers": len(speakers),
        "histogram": [
            {"from": a, "to": b, "samples": n} for a, b, n in zip(edges.tolist(), edges[1:].tolist(), counts.tolist())
        ],
    }, seconds


def entries(shards: ShardSet, number: int) -> list[Entry]:
    rows = shards.rows(number)
    return [Entry(number, at, rows[at], label) for at, label in enumerate(shards.labels(number, rows)) if label]


def find(shards: ShardSet, sample_id: str) -> Entry:
    for number in range(len(shards)):
        for entry in entries(shards, number):
            if entry.label.id == sample_id:
                return entry
    example = entries(shards, 0)[0].label.id
    raise DataError(f"{redact(shards.location)} has no sample {sample_id!r}; its ids look like {example!r}")


def load(shards: ShardSet, entry: Entry, kind: str) -> np.ndarray:
    """A sample's "audio" as (frames, channels), or its "features"."""
    try:
        if not entry.row[f"{kind}_size"]:
            raise DataError(f"the set stores no {kind}")
        return decode_payload(shards, entry.row, kind, shards.payload(entry.shard, entry.row, kind))
    except DataError as error:
        raise DataError(f"{name_sample(shards.shard(entry.shard).tar, entry.number, entry.label)}: {error}") from None


def decode_payload(shards: ShardSet, row: np.void, kind: str, data: bytes) -> np.ndarray:
    if kind == "features" and shards.features:
        return decode_features(data, np.empty((row["feature_frames"], shards.features.dim), np.float32))
    audio = np.empty((row["frames"], row["channels"]), np.float32)
    decode_into(data, int(row["start"]), audio)
    return audio
