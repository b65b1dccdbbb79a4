"""Looking into a shard set: its totals, and single samples."""

from collections import Counter
from typing import Any, NamedTuple

import msgspec
import numpy as np

from streamload.errors import DataError
from streamload.shards.format.fields import AUDIO, FEATURES, AudioField, Field
from streamload.shards.format.labels import Label
from streamload.shards.format.manifest import FieldTotals
from streamload.shards.reader import SetReader, ShardReader, spread
from streamload.units import MICROS

_SURVEYED_SHARDS = 256
_BINS = 12


class Sample(NamedTuple):
    shard: ShardReader
    row: int
    label: Label

    @property
    def micros(self) -> int:
        return int(self.shard.index.rows["micros"][self.row])

    def labels(self) -> dict[str, Any]:
        """`id`, `text`, `meta` and `duration`, and any `recording`, `offset` and `turns`."""
        labels = self.label.view(self.micros)
        if self.label.turns is not None:
            recording, offset = self.label.recording or self.label.id, self.label.offset
            labels |= {"recording": recording, "offset": offset, "turns": self.label.turns}
        return labels

    def fields(self) -> dict[str, dict[str, Any]]:
        """The shape of each field that the sample has, with its rate. Audio is (channels, T)."""
        found: dict[str, dict[str, Any]] = {}
        for name, field in self.shard.fields.items():
            if (payload := self.shard.index.payload(name, self.row)).size:
                shape = [payload.frames, *field.shape]
                if isinstance(field, AudioField):
                    shape = [payload.channels, payload.frames]
                found[name] = {"shape": shape, "rate": payload.rate or field.rate}
        return found

    def load(self, name: str) -> np.ndarray:
        """A whole field. Audio is (frames, channels)."""
        try:
            if not self.shard.index.payload(name, self.row).size:
                raise DataError(f"the sample has no {name}")
            field = self.shard.as_stored(name, self.row)
            values = self.shard.decode(field, self.row)
            return values.T if field.by_channel else values
        except DataError as error:
            raise DataError(f"{self.shard.name_sample(self.row)}: {error}") from None


def survey(shards: SetReader) -> tuple[dict[str, Any], np.ndarray]:
    """Totals from the manifest; speakers and durations from up to 256 shards.

    Also returns those durations.
    """
    numbers = spread(np.arange(len(shards)), _SURVEYED_SHARDS).tolist()
    durations, speakers, holders = [], Counter[str](), Counter[str]()
    for shard in map(shards.shard, numbers):
        durations.append(shard.index.rows["micros"] / MICROS)
        for name in shards.fields:
            holders[name] += int(np.count_nonzero(shard.index.payloads(name)["size"]))
        for label in filter(None, shard.labels()):
            named = [str(label.meta["speaker"])] if label.meta.get("speaker") is not None else []
            speakers.update({*named, *(who for _, _, who in label.turns or ())})
    seconds, totals = np.concatenate(durations), shards.totals
    counts, edges = np.histogram(seconds, _BINS if np.ptp(seconds) else 1)
    audio = shards.field_totals[AUDIO]
    return sizes(shards) | {
        "audio_bytes": audio.bytes,
        "features_bytes": shards.field_totals.get(FEATURES, FieldTotals()).bytes,
        "sample_rates": audio.rates,
        "channels": audio.channels,
        "features": msgspec.to_builtins(shards.features),
        "fields": {
            name: describe_field(field, shards.field_totals[name])
            | {"share": holders[name] / len(seconds)}
            for name, field in shards.fields.items()
        },
        "shortest": float(totals["quantiles"].min() / MICROS),
        "longest": float(totals["quantiles"].max() / MICROS),
        "surveyed_shards": len(numbers),
        "speakers": len(speakers),
        "histogram": [
            {"from": a, "to": b, "samples": n}
            for a, b, n in zip(edges.tolist(), edges[1:].tolist(), counts.tolist())
        ],
    }, seconds


def sizes(shards: SetReader) -> dict[str, Any]:
    samples, micros = (int(shards.totals[name].sum()) for name in ("samples", "micros"))
    return {"samples": samples, "hours": micros / MICROS / 3600, "shards": len(shards)}


def describe_field(field: Field, totals: FieldTotals) -> dict[str, Any]:
    sound = {"sample_rates": totals.rates, "channels": totals.channels}
    return (
        field.stored() | {"bytes": totals.bytes} | (sound if isinstance(field, AudioField) else {})
    )


def samples_of(shard: ShardReader) -> list[Sample]:
    return [Sample(shard, row, label) for row, label in enumerate(shard.whole_labels())]


class LabelValues:
    """Gives one label of a set's samples: a key of `meta`, or `id`, `text` or `recording`."""

    def __init__(self, shards: SetReader, key: str) -> None:
        self._shards, self._key, self._keys = shards, key, {"id", "text", "recording"}

    def of(self, label: Label) -> Any:
        if self._key not in self._keys:
            self._keys.update(label.meta)
        own = {"id": label.id, "text": label.text, "recording": label.recording}
        return label.meta.get(self._key, own.get(self._key))

    def check_found(self) -> None:
        if self._key not in self._keys:
            raise DataError(
                f"no sample of {self._shards.location} has a label {self._key!r}; "
                f"choose from {', '.join(sorted(self._keys)):.300}"
            )


def hours_by(shards: SetReader, key: str) -> dict[str, dict[str, Any]]:
    """The samples and hours for each value of one label, with the most hours first."""
    samples, micros, values = Counter[str](), Counter[str](), LabelValues(shards, key)
    for shard in shards.shards():
        for label, length in zip(shard.whole_labels(), shard.index.rows["micros"].tolist()):
            value = values.of(label)
            name = value if isinstance(value, str) else msgspec.json.encode(value).decode()
            samples[name] += 1
            micros[name] += length
    values.check_found()
    return {
        name: {"samples": samples[name], "hours": total / MICROS / 3600}
        for name, total in micros.most_common()
    }
