"""The manifest: a set's fields, and its shards with their totals.

It is written last, so it marks the set as complete.
"""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from streamload.errors import DataError
from streamload.shards.fields import AUDIO, FEATURES, ArrayField, AudioField, Field
from streamload.shards.index import Index

NAME = "manifest.json"
FORMAT, VERSION = "streamload", 1
QUANTILES = np.linspace(0, 1, 17)


class FeatureInfo(msgspec.Struct):
    """Features that `convert` computed, or took over from the corpus."""

    dim: int
    frame_shift: float
    settings: dict[str, Any]

    def field(self) -> ArrayField:
        return ArrayField(name=FEATURES, shape=(self.dim,), rate=1 / self.frame_shift)


class FieldTotals(msgspec.Struct, omit_defaults=True):
    """What a shard or a whole set holds of one field."""

    bytes: int = 0
    rates: list[int] = []
    channels: list[int] = []

    @classmethod
    def of(cls, payloads: np.ndarray) -> "FieldTotals":
        stored = payloads[payloads["size"] > 0]
        members = np.unique(stored["offset"], return_index=True)[1]  # rows may share one
        rates, channels = (sorted({*payloads[of].tolist()} - {0}) for of in ("rate", "channels"))
        return cls(int(stored["size"][members].sum(dtype=np.int64)), rates, channels)

    def add(self, other: "FieldTotals") -> None:
        self.bytes += other.bytes
        if (self.rates, self.channels) != (other.rates, other.channels):
            self.rates = sorted({*self.rates, *other.rates})
            self.channels = sorted({*self.channels, *other.channels})


class Shard(msgspec.Struct):
    tar: str  # relative to the set's folder, or absolute
    index: str
    samples: int
    micros: int
    tar_size: int | None  # this and the CRC are unknown for a tar that streamload did not write
    tar_crc: int | None
    index_crc: int
    audio_bytes: int
    features_bytes: int
    max_characters: int
    quantiles: list[int]  # durations below which 0, 1/16, ... of the shard's audio time lies
    rates: list[int]
    channels: list[int]

    def totals_of(self, name: str) -> FieldTotals:
        if name == AUDIO:
            return FieldTotals(self.audio_bytes, self.rates, self.channels)
        return FieldTotals(self.features_bytes)


class Manifest(msgspec.Struct):
    format: str
    version: int
    features: FeatureInfo | None
    shards: list[msgspec.Raw]  # decoded one at a time, so a very long list never exists as Python objects

    def stored_fields(self) -> dict[str, Field]:
        fields = [AudioField(name=AUDIO), *([self.features.field()] if self.features else [])]
        return {field.name: field for field in fields}


class _Header(msgspec.Struct):
    format: str
    version: int


def describe(
    tar: str,
    index_name: str,
    index: Index,
    index_crc: int,
    tar_size: int | None = None,
    tar_crc: int | None = None,
) -> Shard:
    rows = index.rows
    micros = np.sort(rows["micros"])
    total = np.cumsum(micros)
    quantiles = micros[np.minimum(np.searchsorted(total, QUANTILES * total[-1]), len(rows) - 1)]
    audio = FieldTotals.of(index.payloads(AUDIO))
    return Shard(
        tar=tar,
        index=index_name,
        samples=len(rows),
        micros=int(total[-1]),
        tar_size=tar_size,
        tar_crc=tar_crc,
        index_crc=index_crc,
        audio_bytes=audio.bytes,
        features_bytes=FieldTotals.of(index.payloads(FEATURES)).bytes,
        max_characters=int(rows["characters"].max()),
        quantiles=quantiles.tolist(),
        rates=audio.rates,
        channels=audio.channels,
    )


def encode_manifest(shards: Sequence[Shard], features: FeatureInfo | None) -> bytes:
    """JSON with one shard to a line."""
    head = msgspec.json.encode({"format": FORMAT, "version": VERSION, "features": features})
    return head[:-1] + b',"shards":[\n' + b",\n".join(map(msgspec.json.encode, shards)) + b"\n]}\n"


def decode_manifest(data: bytes) -> Manifest:
    try:
        header = msgspec.json.decode(data, type=_Header)
        if header.format != FORMAT:
            raise DataError("is not a streamload manifest")
        if header.version > VERSION:
            raise DataError(
                f"has format version {header.version}, and this release reads {VERSION}; upgrade streamload"
            )
        return msgspec.json.decode(data, type=Manifest)
    except msgspec.DecodeError as error:
        raise DataError(f"is damaged or not a streamload manifest ({error}); convert or index the data again") from None


decode_shard = msgspec.json.Decoder(Shard).decode
