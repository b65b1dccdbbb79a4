"""A folder of shards, opened for reading."""

import copy
import hashlib
import os

import msgspec
import numpy as np
from zlib_ng.zlib_ng import crc32

from streamload.errors import DataError
from streamload.shards import manifest
from streamload.shards.index import Label, decode_label, rows_end, unpack_rows
from streamload.storage.files import Storage
from streamload.storage.urls import absolute, join, redact

REPAIR = "restore the file or convert the corpus again; `streamload verify` lists all damage"

_TOTALS = np.dtype(
    [(name, "<i8") for name in ("samples", "micros", "index_crc", "audio_bytes", "features_bytes", "max_characters")]
    + [("quantiles", "<i8", len(manifest.QUANTILES))]
)


class ShardSet:
    """The manifest as columns, and access to each shard's index."""

    def __init__(self, location: str | os.PathLike[str], storage: Storage) -> None:
        self.location, self.storage = absolute(location), storage
        url = join(self.location, manifest.NAME)
        try:
            parsed = manifest.decode_manifest(storage.read(url))
            self.features = parsed.features
            self.totals = np.zeros(len(parsed.shards), _TOTALS)
            self.rates: set[int] = set()
            self.channels: set[int] = set()
            for number, raw in enumerate(parsed.shards):
                shard = manifest.decode_shard(raw)
                self.totals[number] = tuple(getattr(shard, name) for name in _TOTALS.names or ())
                self.rates.update(shard.rates)
                self.channels.update(shard.channels)
        except (FileNotFoundError, NotADirectoryError):
            raise DataError(
                f"{redact(self.location)} has no {manifest.NAME}, so it is not a finished shard set; run "
                "`streamload convert` (again, if it was interrupted), or `streamload index` for existing tars"
            ) from None
        except (ValueError, OverflowError) as error:
            raise DataError(f"{redact(url)}: {error}") from None
        if not parsed.shards:
            raise DataError(f"{redact(url)} lists no shards; convert the corpus again")
        self._entries = b"".join(parsed.shards)
        self._ends = np.cumsum([0] + [len(raw) for raw in parsed.shards])
        self.has_audio = bool(self.totals["audio_bytes"].any())

    def __len__(self) -> int:
        return len(self.totals)

    def fingerprint(self) -> str:
        """Changes with the content, and not with the location."""
        return hashlib.blake2b(self.totals["index_crc"].tobytes(), digest_size=8).hexdigest()

    def shard(self, number: int) -> manifest.Shard:
        """A shard's entry, with the locations of its files made absolute."""
        entry = manifest.decode_shard(self._entries[self._ends[number] : self._ends[number + 1]])
        return msgspec.structs.replace(
            entry, tar=join(self.location, entry.tar), index=join(self.location, entry.index)
        )

    def only(self, number: int) -> "ShardSet":
        """A set of one shard, cheap to send to another process."""
        part = copy.copy(self)
        part.totals = self.totals[number : number + 1]
        part._entries = self._entries[self._ends[number] : self._ends[number + 1]]
        part._ends = np.array([0, len(part._entries)])
        return part

    def rows(self, number: int) -> np.ndarray:
        shard = self.shard(number)
        try:
            return unpack_rows(
                self.storage.read(shard.index, 0, rows_end(shard.samples)), shard.samples, shard.index_crc
            )
        except (FileNotFoundError, DataError) as error:
            problem = error if isinstance(error, DataError) else "is missing"
        raise DataError(
            f"{redact(shard.tar)}, samples 0 to {shard.samples - 1}: "
            f"the index {redact(shard.index)} {problem}; {REPAIR}"
        )

    def labels(self, number: int, rows: np.ndarray) -> list[Label | None]:
        """The labels of consecutive rows, with None for any that are damaged."""
        first = int(rows["label_offset"][0])
        size = int(rows["label_offset"][-1]) + int(rows["label_size"][-1]) - first
        data = self.storage.read(self.shard(number).index, first, size)
        labels = []
        for offset, length, crc in rows[["label_offset", "label_size", "label_crc"]].tolist():
            line = data[offset - first : offset - first + length]
            labels.append(decode_label(line) if crc32(line) == crc else None)
        return labels

    def payload(self, number: int, row: np.void, kind: str) -> bytes:
        """One sample's "audio" or "features" bytes, checked."""
        size = int(row[f"{kind}_size"])
        try:
            data = self.storage.read(self.shard(number).tar, int(row[f"{kind}_offset"]), size)
        except FileNotFoundError:
            data = None
        return checked(data, size, int(row[f"{kind}_crc"]), kind)


def checked(data: bytes | None, size: int, crc: int, kind: str) -> bytes:
    """`data`, if it is what the index promises. None stands for a missing file."""
    if data is None:
        raise DataError(f"the file with its {kind} is missing")
    if len(data) != size:
        raise DataError(f"the file ends before its {kind}, so it was cut short")
    if crc32(data) != crc:
        raise DataError(f"the CRC of its {kind} is wrong, so the shard is damaged or its index is stale")
    return data


def name_sample(tar: str, row: int, label: Label | None) -> str:
    return f"{redact(tar)}, sample {row}" + (f" ({label.id!r})" if label else "")


def spread(values: np.ndarray, count: int) -> np.ndarray:
    """Up to `count` of the values, evenly spaced."""
    return values if len(values) <= count else values[np.arange(count) * len(values) // count]
