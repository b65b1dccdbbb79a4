"""Writing one tar and collecting its index."""

import hashlib
import re
import tarfile
from collections.abc import Mapping, Sequence
from typing import IO, NamedTuple

import msgspec
from msgspec.structs import replace
from zlib_ng.zlib_ng import crc32

from streamload.shards.format.fields import CORE_FIELDS, StoredField
from streamload.shards.format.file_table import Place
from streamload.shards.format.index import Entry
from streamload.shards.format.seek_tables import SeekTable, SeekTables, add_table

_UNSAFE = re.compile(r"[^A-Za-z0-9_-]")
_KEY_LENGTH = 90  # with a suffix, this fits a plain tar header


class Encoded(NamedTuple):
    """One sample, ready to be written."""

    id: str
    label: bytes
    members: dict[str, tuple[str, bytes]]  # (suffix, bytes) by field
    entry: Entry  # its payloads do not say yet where they lie
    fields: list[StoredField] | None = (
        None  # its own, if the tar's readers could not tell them otherwise
    )
    # For the fields that can be read where the corpus has them:
    places: Mapping[str, Place] = {}
    seek_tables: Sequence[SeekTable] = ()


class TarWriter:
    """Writes plain, byte-reproducible WebDataset tars."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.entries: list[Entry] = []
        self.labels: list[bytes] = []
        self.seek_tables: SeekTables = {}
        self.size = self.crc = 0

    def add(self, sample: Encoded) -> None:
        key, payloads = safe_key(sample.id), dict(sample.entry.payloads)
        for name, (suffix, data) in sample.members.items():
            offset = self._member(f"{key}.{member_suffix(name, suffix)}", data)
            payloads[name] = replace(payloads[name], offset=offset, size=len(data), crc=crc32(data))
            add_table(self.seek_tables, data, payloads[name])
        described = sample.label
        if sample.fields is not None:
            fields = msgspec.json.encode([field.stored() for field in sample.fields])
            described = described.removesuffix(b"}\n") + b',"fields":' + fields + b"}\n"
        self._member(f"{key}.json", described)
        self.entries.append(sample.entry._replace(payloads=payloads))
        self.labels.append(sample.label)

    def add_unless_empty(self, sample: Encoded) -> None:
        """A sample whose payloads all lie elsewhere gets a row, and nothing in the tar."""
        if sample.members:
            self.add(sample)
        else:
            self.entries.append(sample.entry)
            self.labels.append(sample.label)

    def finish(self) -> None:
        self._write(bytes(2 * tarfile.BLOCKSIZE))
        self._write(bytes(-self.size % tarfile.RECORDSIZE))

    def _member(self, name: str, data: bytes) -> int:
        header = tarfile.TarInfo(name)
        header.size = len(data)
        self._write(header.tobuf(tarfile.PAX_FORMAT))  # plain ustar, unless the name is long
        offset = self.size
        self._write(data)
        self._write(bytes(-len(data) % tarfile.BLOCKSIZE))
        return offset

    def _write(self, data: bytes) -> None:
        self._file.write(data)
        self.size += len(data)
        self.crc = crc32(data, self.crc)


def member_suffix(field: str, suffix: str) -> str:
    """As in KEY.flac for `audio`, and KEY.clean.flac for the further field `clean`."""
    return suffix if field in CORE_FIELDS else f"{field}.{suffix}"


def safe_key(sample_id: str) -> str:
    """The id itself if every tar reader takes it as one key, or else a likeness with a hash."""
    key = _UNSAFE.sub("_", sample_id)
    if key == sample_id and 0 < len(key) <= _KEY_LENGTH:
        return key
    return f"{key[:64]}-{hashlib.blake2b(sample_id.encode(), digest_size=8).hexdigest()}"
