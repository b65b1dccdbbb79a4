"""Opening a shard set and its shards, and reading from them with every CRC checked."""

import contextlib
import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence

import msgspec
import numpy as np
from zlib_ng.zlib_ng import crc32

from streamload.audio.codecs.seeking import excerpt
from streamload.errors import DataError
from streamload.shards.format import manifest
from streamload.shards.format.fields import ABSENT, AudioField, Field, Stretch
from streamload.shards.format.file_table import Block, Place, unwrap_value
from streamload.shards.format.index import LABELS, Index, Payload, head_size
from streamload.shards.format.labels import Label, decode_label
from streamload.shards.format.seek_tables import (
    LONG_MEMBER,
    LONG_RECORDING,
    Excerpt,
    SeekTable,
    SeekTables,
    decode_tables,
    make_table,
)
from streamload.shards.format.tar_paths import Finder
from streamload.storage.location import Location
from streamload.storage.prefetch.ranges import File, Span
from streamload.storage.urls import is_http

REPAIR = "restore the file or make the set again; `streamload verify` lists all damage"

MOVED = 'if the corpus has moved, say so in manifest.json with "moved":{"/old/dir":"/new/dir"}'
_PROBED_FILES = 4  # by which their folder is found after the set has moved
_KEPT_FILES = 32  # of those that a shard lists: all its containers, and few of its loose files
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
            self.group_by = parsed.group_by
            self.totals = np.zeros(len(parsed.shards), _TOTALS)  # a row for each shard
            self.field_totals = {name: manifest.FieldTotals() for name in self.fields}
            self.has_remote_runs = False
            for number, entry in enumerate(parsed.entries()):
                self.has_remote_runs |= entry.remote_runs
                self.totals[number] = tuple(getattr(entry, name) for name in _TOTALS.names or ())
                for name, totals in self.field_totals.items():
                    totals.add(entry.totals_of(name))
        except (FileNotFoundError, NotADirectoryError):
            raise DataError(
                f"{location} has no {manifest.NAME}, so it is not a finished shard set; run "
                "`streamload convert` (again, if it was interrupted), or `streamload index` to "
                "read a corpus where it lies"
            ) from None
        except (ValueError, OverflowError, RecursionError) as error:
            raise DataError(f"{file}: {error}") from None
        if not parsed.shards:
            raise DataError(f"{file} lists no shards; convert the corpus again")
        self.fields = {name: f for name, f in self.fields.items() if self.field_totals[name].bytes}
        self._finder = Finder(location, parsed.origin, parsed.moved)
        self._entries = b"".join(parsed.shards)
        self._ends = np.cumsum([0] + [len(raw) for raw in parsed.shards])

    def __len__(self) -> int:
        """The number of shards."""
        return len(self.totals)

    def fingerprint(self) -> str:
        """Changes with the content, and not with the location."""
        planning = b"remote runs" if self.has_remote_runs else b""  # which changes the batches
        content = self.totals["index_crc"].tobytes() + planning
        return hashlib.blake2b(content, digest_size=8).hexdigest()

    def shard(self, number: int) -> "ShardReader":
        entry = manifest.decode_shard(self._entries[self._ends[number] : self._ends[number + 1]])
        return ShardReader(self.location, entry, self.fields, self._finder)

    def shards(self) -> Iterator["ShardReader"]:
        return map(self.shard, range(len(self)))


def read_now(span: Span) -> bytes | None:
    file, offset, size = span
    try:
        return file.location.read(offset, size)
    except (FileNotFoundError, NotADirectoryError):
        return None


class FieldRead(msgspec.Struct, gc=False):
    """The bytes to read for one field of one row, or for its labels."""

    row: int
    name: str
    payload: Payload
    excerpt: Excerpt | None = None  # if only a part of the payload is read
    listed: "Extent | None" = None  # where it lies, if that is in a listed file

    @property
    def pieces(self) -> Sequence[Payload]:
        """Each has a CRC of its own, and they lie end to end."""
        return self.excerpt.blocks if self.excerpt else (self.payload,)

    def as_file(self, data: bytes) -> bytes:
        """What a decoder takes, given the bytes of the pieces."""
        return excerpt(self.excerpt.head, [data]) if self.excerpt else data


class Extent(msgspec.Struct, gc=False):
    """The bytes of a file that give some pieces of a payload."""

    span: Span
    is_listed: bool = False  # whether the file is in a table of files
    blocks: Sequence[Block] = ()  # if they must be unwrapped
    skip: int = 0  # the unwrapped bytes before the first piece


class ShardReader:
    """An index, which is read on first use, with the tar or the listed files that it points into.

    It is cheap to send to another process.
    """

    def __init__(
        self, folder: Location, entry: manifest.Shard, fields: dict[str, Field], finder: Finder
    ) -> None:
        self.entry, self.fields, self._finder = entry, fields, finder
        self.index_file = File(folder / entry.index, entry.index_crc)
        self.added = [File(finder.tar(tar.tar, tar.size), tar.crc or 0) for tar in entry.added]
        self.tar: File | None = None
        if not entry.file_table:
            version = entry.index_crc if entry.tar_crc is None else entry.tar_crc
            self.tar = File(finder.tar(entry.tar, entry.tar_size), version)
        self.location = (self.tar or self.index_file).location  # by which messages name the shard
        self._name = str(self.location)
        self.long_member = LONG_MEMBER if self.tar else LONG_RECORDING  # no shorter one has a table
        self._index: Index | None = None
        self._folders: list[Location] = []
        self._listed: dict[int, File] = {}
        self._seek_tables: dict[tuple[int, int], SeekTable | None] | None = None
        self._files = {LABELS: self.index_file}
        for tar, file in zip(entry.added, self.added):
            self._files |= dict.fromkeys(tar.fields, file)

    def __str__(self) -> str:
        return self._name

    def file_of(self, name: str) -> File | None:
        """The file that holds a field or the labels, or None if the field lies in listed files."""
        return self._files.get(name, self.tar)

    @property
    def may_list_remote_files(self) -> bool:
        folders = self._listed_folders()
        return any(folder.is_remote or self._finder.leads_to_remote for folder in folders)

    def listed_file(self, number: int) -> File:
        """Its size serves as its version. Should a cache hold another, the CRCs show that."""
        if file := self._listed.get(number):
            return file
        assert self.index.files
        folder, name, size = self.index.files.file(number)
        is_escaped = is_http(self.entry.folders[folder])
        file = File(self._finder.file(self._listed_folders()[folder], name, is_escaped), size)
        if len(self._listed) < _KEPT_FILES:
            self._listed[number] = file
        return file

    def _listed_folders(self) -> list[Location]:
        if not self._folders and (files := self.index.files):
            found = []
            for number, name in enumerate(self.entry.folders):
                probed = spread(files.files_in(number), _PROBED_FILES).tolist()
                found.append(self._finder.folder(name, [files.file(n)[1:] for n in probed]))
            self._folders = found
        return self._folders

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
            f"{self}, samples 0 to {self.entry.samples - 1}: "
            f"the index {self.index_file.location} {fault}; {REPAIR}"
        )

    def _read_index_once(self) -> Index:
        samples, further = self.entry.samples, list(self.entry.fields)
        size = head_size(samples, len(further)) + self.entry.file_table
        if (head := read_now((self.index_file, 0, size))) is None:
            raise DataError("is missing")
        index = Index.decode(head, samples, further, self.entry.index_crc, self.entry.file_table)
        if index.rows["micros"].sum() != self.entry.micros:
            raise DataError("does not last as long as the manifest says")
        return index

    def extent(self, name: str, pieces: Sequence[Payload]) -> Extent:
        """Where consecutive pieces of a field or of labels lie."""
        first, last = pieces[0].offset, pieces[-1]
        size = last.offset + last.size - first
        if file := self._files.get(name, self.tar):
            return Extent((file, first, size))
        assert self.index.files
        number, offset, blocks = self.index.files.find(first, size)
        if not blocks:
            return Extent((self.listed_file(number), offset, size), is_listed=True)
        size = blocks[-1].offset + blocks[-1].size - blocks[0].offset
        span = self.listed_file(number), blocks[0].offset, size
        return Extent(span, is_listed=True, blocks=blocks, skip=offset)

    def place(self, name: str, payload: Payload) -> Place:
        """Where a payload lies now, for another index to point there."""
        extent = self.extent(name, [payload])
        file, offset, _ = extent.span
        if not extent.is_listed:
            size = self.entry.tar_size if file is self.tar else None
            return Place(file.location.url, offset, file_size=size or 0)
        offset = extent.skip if extent.blocks else offset
        return Place(file.location.url, offset, extent.blocks, file_size=file.version)

    def places(self, index: Index, row: int, names: Iterable[str]) -> dict[str, Place]:
        """The same for some fields of a row, in an index that was derived from this one."""
        payloads = {name: index.payload(name, row) for name in names}
        return {name: self.place(name, one) for name, one in payloads.items() if one.size}

    def read(self, name: str, payload: Payload, read: Read = read_now) -> bytes:
        """The bytes of a field or of labels, if they are what the index promises."""
        extent = self.extent(name, [payload])
        return self.checked(name, [payload], extent, read(extent.span))

    def checked(
        self, name: str, pieces: Sequence[Payload], extent: Extent, data: bytes | None
    ) -> bytes:
        """The bytes of consecutive pieces, given those that were read of their extent."""
        if data is None:
            raise _fault(name, extent, "the file with its {} is missing", MOVED)
        if len(data) != extent.span[2]:
            raise _fault(name, extent, "the file ends before its {}, so it was cut short")
        if extent.blocks:
            size = sum(piece.size for piece in pieces)
            data = unwrap_value(data, extent.blocks, extent.skip, size)
        if len(pieces) == 1:
            is_intact = crc32(data) == pieces[0].crc
        else:
            view, first = memoryview(data), pieces[0].offset
            is_intact = all(crc32(view[p.offset - first :][: p.size]) == p.crc for p in pieces)
        if not is_intact:
            cause = "the shard is damaged or its index is stale"
            if extent.is_listed:
                cause = "the file has changed since it was indexed"
            raise _fault(name, extent, "the CRC of its {} is wrong, so " + cause)
        return data

    def locate(
        self, field: Field, row: int, stretch: Stretch, is_cut: bool
    ) -> tuple[list[FieldRead], Stretch]:
        """The reads for a stretch that starts in a row, and that stretch within their bytes.

        Only the needed blocks are read of a long member that `is_cut`, or is more than the row.
        """
        payload = self.index.payload(field.name, row)
        reads = [FieldRead(row, field.name, payload)]
        if payload.size < self.long_member and len(stretch.parts) == 1:
            return reads, stretch
        for later in range(row + 1, row + len(stretch.parts)):
            reads.append(FieldRead(later, field.name, self.index.payload(field.name, later)))
        if not (isinstance(field, AudioField) or stretch.is_cut):
            return reads, stretch
        if not is_cut and (payload.size < self.long_member or not self.is_stretch(payload)):
            return reads, stretch
        parts = []
        for read, (start, frames) in zip(reads, stretch.parts):
            if table := self.seek_table(read.payload):
                read.excerpt = table.excerpt(read.payload, start, frames)
            parts.append((read.excerpt.start if read.excerpt else start, frames))
        return reads, msgspec.structs.replace(stretch, parts=parts)

    def is_stretch(self, payload: Payload) -> bool:
        """Whether a seek table lets a row be read without the rest of its member."""
        table = self.seek_table(payload)
        return table is not None and table.saves_reading(payload)

    def stored_seek_tables(self) -> SeekTables:
        """Those that follow the labels in the index. Damage is an error."""
        if all(self.index.payloads(name)["size"].max() < self.long_member for name in self.fields):
            return {}
        last = self.index.payload(LABELS, len(self.index) - 1)
        # A server may refuse a range that starts at the end of the file.
        data = self.index_file.location.read(last.offset + last.size - 1)[1:]
        try:
            return decode_tables(data)
        except DataError as error:
            raise DataError(f"{self.index_file.location}: {error}; {REPAIR}") from None

    def seek_table(self, payload: Payload) -> SeekTable | None:
        """A member's table, if the index has one or it has been learnt."""
        if payload.size < self.long_member:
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
        """Read and decode one field of one sample, or the `part` (first frame, frames) of it."""
        payload = self.index.payload(field.name, row)
        if not payload.size:
            return np.empty(field.shape_of(ABSENT.length, ABSENT.channels), field.dtype)
        first, frames = part or (0, payload.frames)
        stretch = field.whole(payload.start + first, frames, payload.rate, payload.channels)
        if part:
            stretch = msgspec.structs.replace(stretch, is_cut=frames < payload.frames)
            self.learn_seek_table(field.name, payload, read)
        (wanted,), stretch = self.locate(field, row, stretch, is_cut=bool(part))
        values = np.empty(field.shape_of(stretch.length, stretch.channels), field.dtype)
        field.decode_into([self.read_pieces(wanted, read)], stretch, values)
        return values

    def read_pieces(self, wanted: FieldRead, read: Read = read_now) -> bytes:
        """What a decoder takes, from one request."""
        extent = self.extent(wanted.name, wanted.pieces)
        return wanted.as_file(self.checked(wanted.name, wanted.pieces, extent, read(extent.span)))

    def name_sample(self, row: int) -> str:
        return name_sample(self.location, row, self.labels(slice(row, row + 1))[0])


def _fault(name: str, extent: Extent, cause: str, advice: str = "") -> DataError:
    """A listed file is named here, since the name of a sample has only its shard."""
    cause = cause.format("labels" if name == LABELS else name)
    if not extent.is_listed:
        return DataError(cause)
    return DataError("; ".join(filter(None, [f"{extent.span[0].location}: {cause}", advice])))


def name_sample(shard: Location | str, row: int, label: Label | None) -> str:
    return f"{shard}, sample {row}" + (f" ({label.id!r})" if label else "")


def spread(values: np.ndarray, count: int) -> np.ndarray:
    """Up to `count` of the values, evenly spaced."""
    return values if len(values) <= count else values[np.arange(count) * len(values) // count]
