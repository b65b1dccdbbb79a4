"""Opening a shard set and its shards, and reading from them with every CRC checked."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator, Sequence

import msgspec
import numpy as np
from zlib_ng.zlib_ng import crc32

from streamload.audio.codecs.seeking import excerpt
from streamload.errors import DataError
from streamload.shards.format import manifest
from streamload.shards.format.fields import ABSENT, AudioField, Field, Stretch
from streamload.shards.format.index import LABELS, Index, Payload, head_size
from streamload.shards.format.labels import Label, decode_label
from streamload.shards.format.seek_tables import (
    LONG_MEMBER,
    Excerpt,
    SeekTable,
    SeekTables,
    decode_tables,
    make_table,
)
from streamload.shards.format.tar_paths import TarFinder
from streamload.storage.location import Location
from streamload.storage.prefetch.ranges import File, Span

REPAIR = "restore the file or convert the corpus again; `streamload verify` lists all damage"

_ATTEMPTS = 3  # at reading an index or its labels, since one bad reply must not end a run

Read = Callable[[Span], bytes | None]  # gives None if the file is missing

_TOTALS = np.dtype(
    [(name, "<i8") for name in ("samples", "micros", "weight", "index_crc", "max_characters")]
    + [("quantiles", "<i8", len(manifest.QUANTILES))]
)


class SetReader:
    """A shard set's manifest, held as columns so that a million hours take little memory."""

    def __init__(self, location: Location) -> None:
        """`location` is the set's folder, or its manifest."""
        self.location = location = location.parent if location.name == manifest.NAME else location
        file = location / manifest.NAME
        try:
            parsed = manifest.decode_manifest(file.read())
            self.features, self.fields = parsed.features, parsed.stored_fields()
            self.version, self.listed_fields = parsed.version, parsed.fields
            self.totals = np.zeros(len(parsed.shards), _TOTALS)  # a row for each shard
            self.field_totals = {name: manifest.FieldTotals() for name in self.fields}
            for number, entry in enumerate(parsed.entries()):
                self.totals[number] = tuple(getattr(entry, name) for name in _TOTALS.names or ())
                for name, totals in self.field_totals.items():
                    totals.add(entry.totals_of(name))
        except (FileNotFoundError, NotADirectoryError):
            raise DataError(
                f"{location} has no {manifest.NAME}, so it is not a finished shard set; run "
                "`streamload convert` (again, if it was interrupted), or `streamload index` for "
                "existing tars"
            ) from None
        except (ValueError, OverflowError, RecursionError) as error:
            raise DataError(f"{file}: {error}") from None
        if not parsed.shards:
            raise DataError(f"{file} lists no shards; convert the corpus again")
        self.fields = {name: f for name, f in self.fields.items() if self.field_totals[name].bytes}
        self._tars = TarFinder(location, parsed.origin)
        self._entries = b"".join(parsed.shards)
        self._ends = np.cumsum([0] + [len(raw) for raw in parsed.shards])

    def __len__(self) -> int:
        """The number of shards."""
        return len(self.totals)

    def fingerprint(self) -> str:
        """Changes with the content, and not with the location."""
        return hashlib.blake2b(self.totals["index_crc"].tobytes(), digest_size=8).hexdigest()

    def shard(self, number: int) -> "ShardReader":
        entry = manifest.decode_shard(self._entries[self._ends[number] : self._ends[number + 1]])
        return ShardReader(self.location, entry, self.fields, self._tars)

    def shards(self) -> Iterator["ShardReader"]:
        return map(self.shard, range(len(self)))


def read_now(span: Span) -> bytes | None:
    file, offset, size = span
    try:
        return file.location.read(offset, size)
    except FileNotFoundError:
        return None


class FieldRead(msgspec.Struct, gc=False):
    """The bytes to read for one field of one row, or for its labels."""

    row: int
    name: str
    payload: Payload
    excerpt: Excerpt | None = None  # if only a part of the payload is read

    @property
    def pieces(self) -> Sequence[Payload]:
        """Each has a CRC of its own, and they lie end to end."""
        return self.excerpt.blocks if self.excerpt else (self.payload,)

    def join(self, pieces: list[bytes]) -> bytes:
        """What a decoder takes, given the bytes of the pieces."""
        return excerpt(self.excerpt.head, pieces) if self.excerpt else pieces[0]


class ShardReader:
    """One tar and its index, which is read on first use. It is cheap to send to another process."""

    def __init__(
        self, folder: Location, entry: manifest.Shard, fields: dict[str, Field], tars: TarFinder
    ) -> None:
        self.entry, self.fields = entry, fields
        tar_version = entry.index_crc if entry.tar_crc is None else entry.tar_crc
        self.tar = File(tars.find(entry.tar, entry.tar_size), tar_version)
        self.added = [File(tars.find(tar.tar, tar.size), tar.crc or 0) for tar in entry.added]
        self.index_file = File(folder / entry.index, entry.index_crc)
        self._index: Index | None = None
        self._seek_tables: dict[tuple[int, int], SeekTable | None] | None = None
        self._files = {LABELS: self.index_file}
        for tar, file in zip(entry.added, self.added):
            self._files |= dict.fromkeys(tar.fields, file)

    def __str__(self) -> str:
        return str(self.tar.location)

    def file_of(self, name: str) -> File:
        """The file that holds a field, or the labels."""
        return self._files.get(name, self.tar)

    @property
    def index(self) -> Index:
        # Up to Python 3.11, a cached_property would let only one thread read any index at a time.
        if self._index is None:
            self._index = self._read_index()
        return self._index

    def _read_index(self) -> Index:
        for _ in range(_ATTEMPTS):
            try:
                return self._read_index_once()
            except DataError as error:
                fault = str(error)
        raise DataError(
            f"{self.tar.location}, samples 0 to {self.entry.samples - 1}: "
            f"the index {self.index_file.location} {fault}; {REPAIR}"
        )

    def _read_index_once(self) -> Index:
        samples, further = self.entry.samples, list(self.entry.fields)
        if (head := read_now((self.index_file, 0, head_size(samples, len(further))))) is None:
            raise DataError("is missing")
        index = Index.decode(head, samples, further, self.entry.index_crc)
        if index.rows["micros"].sum() != self.entry.micros:
            raise DataError("does not last as long as the manifest says")
        return index

    def span(self, name: str, payload: Payload) -> Span:
        return self._files.get(name, self.tar), payload.offset, payload.size

    def read(self, name: str, payload: Payload, read: Read = read_now) -> bytes:
        """The bytes of a field or of labels, if they are what the index promises."""
        data = read(self.span(name, payload))
        name = "labels" if name == LABELS else name
        if data is None:
            raise DataError(f"the file with its {name} is missing")
        if len(data) != payload.size:
            raise DataError(f"the file ends before its {name}, so it was cut short")
        if crc32(data) != payload.crc:
            raise DataError(
                f"the CRC of its {name} is wrong, so the shard is damaged or its index is stale"
            )
        return data

    def locate(
        self, field: Field, row: int, stretch: Stretch, is_cut: bool
    ) -> tuple[list[FieldRead], Stretch]:
        """The reads for a stretch that starts in a row, and that stretch within their bytes.

        Of a long member that `is_cut`, or that rows share, only the needed blocks are read.
        """
        payload = self.index.payload(field.name, row)
        reads = [FieldRead(row, field.name, payload)]
        for later in range(row + 1, row + len(stretch.parts)):
            reads.append(FieldRead(later, field.name, self.index.payload(field.name, later)))
        if not (is_cut or payload.start) or not (isinstance(field, AudioField) or stretch.is_cut):
            return reads, stretch
        parts = []
        for read, (start, frames) in zip(reads, stretch.parts):
            if table := self.seek_table(read.payload):
                read.excerpt = table.excerpt(read.payload, start, frames)
            parts.append((read.excerpt.start if read.excerpt else start, frames))
        return reads, msgspec.structs.replace(stretch, parts=parts)

    def stored_seek_tables(self) -> SeekTables:
        """Those that follow the labels in the index. Damage is an error."""
        if all(self.index.payloads(name)["size"].max() < LONG_MEMBER for name in self.fields):
            return {}
        last = self.index.payload(LABELS, len(self.index) - 1)
        # A server may refuse a range that starts at the end of the file.
        return decode_tables(self.index_file.location.read(last.offset + last.size - 1)[1:])

    def seek_table(self, payload: Payload) -> SeekTable | None:
        """A member's table, if the index has one or it has been learnt."""
        if payload.size < LONG_MEMBER:
            return None
        return self.seek_tables().get((payload.size, payload.crc))

    def learn_seek_table(self, name: str, payload: Payload, read: Read = read_now) -> None:
        """Make the table of a long member that has none, by reading and checking all of it once."""
        key = payload.size, payload.crc
        if payload.size >= LONG_MEMBER and key not in (known := self.seek_tables()):
            try:
                known[key] = make_table(self.read(name, payload, read), payload)
            except DataError:  # the member is then read whole, which reports the damage
                known[key] = None

    def seek_tables(self) -> dict[tuple[int, int], SeekTable | None]:
        """Those stored and those learnt so far. None marks a member that can have none."""
        if self._seek_tables is None:
            stored: SeekTables = {}
            with contextlib.suppress(DataError, FileNotFoundError):  # they only save time
                stored = self.stored_seek_tables()
            self._seek_tables = dict(stored)
        return self._seek_tables

    def labels(self, rows: slice = slice(None)) -> list[Label | None]:
        """The labels of consecutive rows, in one request, with None for any that are damaged."""
        places = self.index.payloads(LABELS)[rows]
        first = places["offset"].item(0)
        begins = places["offset"] - first
        ends = begins + places["size"]
        for _ in range(_ATTEMPTS):
            data = read_now((self.index_file, first, ends.item(-1))) or b""
            lines = [data[begin:end] for begin, end in zip(begins.tolist(), ends.tolist())]
            found, expected = list(map(crc32, lines)), places["crc"].tolist()
            if found == expected:
                return list(map(decode_label, lines))
        return [decode_label(x) if a == b else None for x, a, b in zip(lines, found, expected)]

    def whole_labels(self) -> list[Label]:
        """The labels of every row. Damage is an error."""
        labels = self.labels()
        if None in labels:
            sample = self.name_sample(labels.index(None))
            raise DataError(f"{sample}: its labels are damaged; {REPAIR}")
        return list(filter(None, labels))

    def as_stored(self, name: str, row: int) -> Field:
        """A field as it decodes without any change. Audio is (channels, frames)."""
        if not isinstance(field := self.fields[name], AudioField):
            return field
        return msgspec.structs.replace(
            field, rate=self.index.payload(name, row).rate, channel="all"
        )

    def decode(
        self, field: Field, row: int, part: tuple[int, int] | None = None, read: Read = read_now
    ) -> np.ndarray:
        """Read and decode one field of one sample, or the `part` (first frame, frames) of audio."""
        payload = self.index.payload(field.name, row)
        if not payload.size:
            return np.empty(field.shape_of(ABSENT.length, ABSENT.channels), field.dtype)
        first, frames = part or (0, payload.frames)
        stretch = field.whole(payload.start + first, frames, payload.rate, payload.channels)
        wanted = FieldRead(row, field.name, payload)
        if part:
            self.learn_seek_table(field.name, payload, read)
            (wanted,), stretch = self.locate(field, row, stretch, is_cut=True)
        values = np.empty(field.shape_of(stretch.length, stretch.channels), field.dtype)
        field.decode_into([self._read_at_once(wanted, read)], stretch, values)
        return values

    def _read_at_once(self, wanted: FieldRead, read: Read) -> bytes:
        first, size = wanted.pieces[0].offset, sum(piece.size for piece in wanted.pieces)
        data = read((self.file_of(wanted.name), first, size))

        def from_data(span: Span) -> bytes | None:
            return data and data[span[1] - first : span[1] - first + span[2]]

        return wanted.join([self.read(wanted.name, piece, from_data) for piece in wanted.pieces])

    def name_sample(self, row: int) -> str:
        return name_sample(self.tar.location, row, self.labels(slice(row, row + 1))[0])


def name_sample(tar: Location, row: int, label: Label | None) -> str:
    return f"{tar}, sample {row}" + (f" ({label.id!r})" if label else "")


def spread(values: np.ndarray, count: int) -> np.ndarray:
    """Up to `count` of the values, evenly spaced."""
    return values if len(values) <= count else values[np.arange(count) * len(values) // count]
