"""The manifest: the list of a set's shards with their totals. It is written last, so it marks the set complete."""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from streamload.errors import DataError
from streamload.shards.index import Packed

NAME = "manifest.json"
FORMAT, VERSION = "streamload", 1
QUANTILES = np.linspace(0, 1, 17)


class FeatureInfo(msgspec.Struct):
    dim: int
    frame_shift: float
    settings: dict[str, Any]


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


class Manifest(msgspec.Struct):
    format: str
    version: int
    features: FeatureInfo | None
    shards: list[msgspec.Raw]  # decoded one at a time, so a very long list never exists as Python objects


class _Header(msgspec.Struct):
    format: str
    version: int


def describe(tar: str, index: str, packed: Packed, tar_size: int | None, tar_crc: int | None) -> Shard:
    rows = packed.rows
    micros = np.sort(rows["micros"])
    total = np.cumsum(micros)
    quantiles = micros[np.minimum(np.searchsorted(total, QUANTILES * total[-1]), len(rows) - 1)]
    members = np.unique(rows["audio_offset"], return_index=True)[1]
    return Shard(
        tar=tar,
        index=index,
        samples=len(rows),
        micros=int(total[-1]),
        tar_size=tar_size,
        tar_crc=tar_crc,
        index_crc=packed.crc,
        audio_bytes=int(rows["audio_size"][members].sum(dtype=np.int64)),
        features_bytes=int(rows["features_size"].sum(dtype=np.int64)),
        max_characters=int(rows["characters"].max()),
        quantiles=quantiles.tolist(),
        rates=sorted(set(rows["rate"].tolist()) - {0}),
        channels=sorted(set(rows["channels"].tolist()) - {0}),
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
