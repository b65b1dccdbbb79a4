"""The manifest: a set's fields, and its shards with their totals.

It is written last, so it marks the set as complete.
"""

import contextlib
import functools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec
import numpy as np
from zlib_ng.zlib_ng import crc32

from streamload.errors import DataError
from streamload.limits import MAX_SHARD_SAMPLES
from streamload.shards.format.fields import (
    AUDIO,
    FEATURES,
    ArrayField,
    AudioField,
    Field,
    StoredField,
)
from streamload.shards.format.index import Index
from streamload.storage.location import Location

NAME = "manifest.json"
FORMAT, VERSION = "streamload", 3  # a set gets version 2 unless a shard has a table of files
QUANTILES = np.linspace(0, 1, 17)
_START = re.compile(rb'\s*\{\s*"format"\s*:\s*"streamload"')
_SHARDS = re.compile(rb'"shards"\s*:\s*\[')


class FeatureInfo(msgspec.Struct):
    """Features that `convert` computed, or took over from the corpus."""

    dim: int
    frame_shift: float
    settings: dict[str, Any]

    def field(self) -> ArrayField:
        return ArrayField(name=FEATURES, shape=(self.dim,), rate=1 / self.frame_shift)


class FieldTotals(msgspec.Struct):
    """What a shard or a whole set holds of one field."""

    bytes: int = 0
    rates: list[int] = []
    channels: list[int] = []
    samples: int = 0  # that have it; the manifest tells this of further fields only

    @classmethod
    def of(cls, payloads: np.ndarray) -> "FieldTotals":
        stored = payloads[payloads["size"] > 0]
        members = np.unique(stored["offset"], return_index=True)[1]  # rows may share one
        rates, channels = (sorted({*payloads[of].tolist()} - {0}) for of in ("rate", "channels"))
        return cls(int(stored["size"][members].sum(dtype=np.int64)), rates, channels, len(stored))

    def add(self, other: "FieldTotals") -> None:
        self.bytes, self.samples = self.bytes + other.bytes, self.samples + other.samples
        if (self.rates, self.channels) != (other.rates, other.channels):
            self.rates = sorted({*self.rates, *other.rates})
            self.channels = sorted({*self.channels, *other.channels})


class AddedTar(msgspec.Struct):
    """A tar in which `add_fields` stored more fields of a shard's samples."""

    tar: str
    size: int | None
    crc: int | None
    fields: list[str]


class Shard(msgspec.Struct, omit_defaults=True):
    tar: str  # relative to the set's folder, or absolute; empty with a table of files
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
    fields: dict[str, FieldTotals] = {}  # the further ones, in the order of the index's tables
    untimed: int = 0  # the `Index.weights` of the samples that have no duration
    added: list[AddedTar] = []
    file_table: int = 0  # its size in the index
    folders: list[str] = []  # of those files, named as tars are
    remote_runs: bool = False  # whether it was made over remote files that hold runs of its rows

    def __post_init__(self) -> None:
        """Version 1 has no checksum, and planning on such numbers would take all memory or time."""
        is_possible = (
            0 < self.samples <= MAX_SHARD_SAMPLES
            and len(self.quantiles) == len(QUANTILES)
            and 0 <= self.samples * self.quantiles[0] <= self.micros
            and self.micros <= self.samples * self.quantiles[-1]
            and self.untimed >= 0
            and self.samples <= self.weight < 1 << 56
        )
        if not is_possible:
            raise DataError(
                f"lists impossible totals for {self.index}: {self.samples} samples that last "
                f"{self.micros} microseconds; restore it, or make the set again"
            )

    @property
    def weight(self) -> int:
        return self.micros + self.untimed

    @property
    def payload_bytes(self) -> int:
        return self.audio_bytes + self.features_bytes + sum(f.bytes for f in self.fields.values())

    def totals_of(self, name: str) -> FieldTotals:
        if name == AUDIO:
            return FieldTotals(self.audio_bytes, self.rates, self.channels)
        if name == FEATURES:
            return FieldTotals(self.features_bytes)
        return self.fields.get(name) or FieldTotals()


class Manifest(msgspec.Struct):
    format: str
    version: int
    features: FeatureInfo | None
    # Decoded one at a time, so a very long list never exists as Python objects.
    shards: list[msgspec.Raw]
    fields: list[StoredField] = []  # all but `audio`, and features that `features` describes
    count: int | None = None  # of shards; version 1 has neither this nor a checksum
    checksum: int | None = None
    origin: str | None = None  # the folder in which the set was made, if its tars lie outside
    # The checksum leaves these out.
    group_by: str | None = None  # the label whose samples lie together
    moved: dict[str, str] = {}  # for users to fill in: where the files of a folder lie now

    def stored_fields(self) -> dict[str, Field]:
        features = [self.features.field()] if self.features else []
        return {field.name: field for field in (AudioField(name=AUDIO), *features, *self.fields)}

    def entries(self) -> Iterator[Shard]:
        """Each shard. After the last, the whole is checked against the count and the checksum."""
        checksum = _start_checksum(self.features, self.fields)
        for entry in map(decode_shard, self.shards):
            checksum = _add_shard(checksum, entry)
            yield entry
        if self.version == 1 and self.count is None and self.checksum is None:
            return
        remedy = "restore it, or run the command that made the set again"
        if self.count != len(self.shards):
            raise DataError(f"lists {len(self.shards)} shards, but had {self.count}; {remedy}")
        if self.checksum != checksum:
            raise DataError(f"does not match its checksum, so it was damaged or edited; {remedy}")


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
        fields={name: FieldTotals.of(payloads) for name, payloads in index.further.items()},
        untimed=int(index.weights.sum() - total[-1]),
        file_table=len(index.files.data) if index.files else 0,
    )


def _start_checksum(features: FeatureInfo | None, fields: Sequence[Field]) -> int:
    """The checksum is of the values and not of the file, so spaces and line ends do not count."""
    header = [msgspec.to_builtins(features), [field.stored() for field in fields]]
    return crc32(json.dumps(header, separators=(",", ":")).encode())


def _add_shard(checksum: int, shard: Shard) -> int:
    """File names are left out, so that they can be mended after a move. CRCs guard the files."""
    _, _, *totals, _, file_table, _, remote_runs = msgspec.structs.astuple(shard)
    later = [value for value in (file_table, remote_runs) if value]
    return crc32(msgspec.json.encode(totals + later), checksum)


def encode_manifest(
    shards: Sequence[Shard],
    features: FeatureInfo | None,
    fields: Iterable[Field] = (),
    origin: str | None = None,
    group_by: str | None = None,
) -> bytes:
    """JSON with one shard to a line."""
    fields = sorted(fields, key=lambda field: field.name)
    checksum = functools.reduce(_add_shard, shards, _start_checksum(features, fields))
    lists_files = any(shard.file_table for shard in shards)
    head = msgspec.json.encode(
        {
            "format": FORMAT,
            "version": VERSION if lists_files else 2,
            "features": features,
            "fields": [f.stored() for f in fields],
        }
        | {"count": len(shards), "checksum": checksum}
        | ({"origin": origin} if origin else {})
        | ({"group_by": group_by} if group_by else {})
        | ({"moved": {}} if lists_files else {})
    )
    return head[:-1] + b',"shards":[\n' + b",\n".join(map(msgspec.json.encode, shards)) + b"\n]}\n"


def is_ours(file: Location) -> bool:
    """Whether a file is there, and starts as our manifests do. Corpora use the name as well."""
    with file.if_present(), contextlib.suppress(IsADirectoryError):
        return _START.match(file.read(0, 64)) is not None
    return False


def features_of(file: Location) -> FeatureInfo | None:
    """What a manifest says of stored features, without reading its list of shards."""
    if not is_ours(file):
        return None
    head = _SHARDS.split(file.read(0, 1 << 20), maxsplit=1)[0]
    return decode_manifest(head + b'"shards":[]}').features


def decode_manifest(data: bytes) -> Manifest:
    try:
        header = msgspec.json.decode(data, type=_Header)
        if header.format != FORMAT:
            raise DataError("is not a streamload manifest")
        if header.version > VERSION:
            raise DataError(
                f"has format version {header.version}, and this release reads {VERSION}; "
                "upgrade streamload"
            )
        return msgspec.json.decode(data, type=Manifest)
    except (msgspec.DecodeError, RecursionError) as error:
        raise DataError(
            f"is damaged or not a streamload manifest ({error}); convert or index the data again"
        ) from None


decode_shard = msgspec.json.Decoder(Shard).decode
