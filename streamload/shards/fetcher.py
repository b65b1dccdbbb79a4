"""Fetching the stored bytes of samples ahead of need.

Its callers name shards, rows, fields and stretches. Only this folder knows in which files and at
which offsets those lie, and which of them one request can serve.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import msgspec
import numpy as np
from zlib_ng.zlib_ng import crc32

from streamload.errors import DataError
from streamload.shards.format.fields import Field, Stretch
from streamload.shards.format.index import LABELS, Index, Payload
from streamload.shards.format.labels import Label, decode_label
from streamload.shards.format.seek_tables import LONG_MEMBER
from streamload.shards.reader import REPAIR, Extent, FieldRead, ShardReader, name_sample, read_now
from streamload.storage.location import Location
from streamload.storage.prefetch.cache import DiskCache
from streamload.storage.prefetch.ranges import SMALL_GAP, File, Ranges, Span
from streamload.storage.prefetch.read_ahead import ReadAhead
from streamload.storage.prefetch.scattered import READS_AHEAD

INDEX_THREADS = 32  # that read remote indexes side by side
_LARGE_GAP = 1 << 20  # long labels, and members of foreign tars that are no field
_LEARNING_THREADS, _LEARNING_BYTES = 8, 128 << 20  # the most members that are read whole at once


class StoredSample(msgspec.Struct, frozen=True, gc=False):
    """One sample as it was read: checked, but not decoded."""

    label: Label
    payloads: dict[str, list[bytes]]  # for each field, the bytes of each part of its stretch
    file: Location | str  # this and the row are for messages
    row: int

    def __str__(self) -> str:
        return name_sample(self.file, self.row, self.label)


class SampleRequest(msgspec.Struct, gc=False):
    """What must be read for one sample."""

    shard: ShardReader
    reads: list[FieldRead]
    stretches: dict[str, Stretch]  # what to decode of the bytes that those give


class Expected(NamedTuple):
    """The coming samples of one shard."""

    shard: ShardReader
    rows: np.ndarray  # in order, and each as often as a sample touches it
    requests: Iterable[SampleRequest]  # gone through only if rows are not enough to tell the bytes
    is_partial: bool = False  # whether some requests leave out fields that their row has


class Fetcher:
    """One worker's reading.

    Args:
        fields: Those that are loaded.
        cut_fields: The names of those that only stretches are taken from.
        cuts_repeatedly: Whether a long member gives many stretches, so that it is worth reading
            once for a seek table if the index has none.
        ahead_bytes: How far reading may run ahead.
        held_bytes: How much remote data may be held in memory.
        cache_dir, cache_mb: The local folder that keeps remote data, if any, and its size.
    """

    def __init__(
        self,
        fields: Sequence[Field],
        *,
        cut_fields: Collection[str],
        cuts_repeatedly: bool,
        ahead_bytes: float,
        held_bytes: float,
        cache_dir: str | None,
        cache_mb: float,
    ) -> None:
        self._fields = {field.name: field for field in fields}
        self._cut_fields, self._cuts_repeatedly = cut_fields, cuts_repeatedly
        self._cache = DiskCache(cache_dir, cache_mb * 1e6) if cache_dir else None
        self._ahead = ReadAhead(ahead_bytes, self._cache, held_bytes)
        self.after_batch, self.close = self._ahead.after_batch, self._ahead.close
        self._foreseen: Iterable[SampleRequest] = ()

    def request(self, shard: ShardReader, row: int, stretches: dict[str, Stretch]) -> SampleRequest:
        """These stretches of a row's fields. Further parts of a stretch lie in the next rows."""
        index = shard.index
        request = SampleRequest(shard, [FieldRead(row, LABELS, index.payload(LABELS, row))], {})
        for name, stretch in stretches.items():
            field, is_cut = self._fields[name], name in self._cut_fields
            reads, request.stretches[name] = shard.locate(field, row, stretch, is_cut)
            for read in reads:
                if read.row != row:  # its speaker turns are needed too
                    request.reads.append(
                        FieldRead(read.row, LABELS, index.payload(LABELS, read.row))
                    )
                if not shard.file_of(name):  # now, while no decoding empties the CPU's caches
                    read.listed = shard.extent(name, read.pieces)
                request.reads.append(read)
        return request

    def announce(self, expected: Sequence[Expected]) -> None:
        """Have these samples read ahead. Each must then be fetched exactly once."""
        self._find_seek_tables(expected)
        for shard, rows, requests, is_partial in expected:
            labels = _ranges(shard.index_file, shard.index, [LABELS], rows)
            self._ahead.expect(labels, first=True)
            names = [n for n in self._fields if shard.file_of(n) or shard.may_list_remote_files]
            if (is_partial and names) or self._is_excerpted(shard, names, rows):
                reads = (read for request in requests for read in request.reads)
                found = _ranges_of(shard, (read for read in reads if read.name in names))
            else:
                found = _whole(shard, names, rows)
            for ranges in found:
                self._ahead.expect(ranges)

    def foresee(self, requests: Iterable[SampleRequest]) -> None:
        """Hint at what follows the next fetch. Only slow storage has the first few looked at."""
        self._foreseen = itertools.islice(requests, READS_AHEAD)

    def fetch(self, requests: Sequence[SampleRequest]) -> Iterator[StoredSample | DataError]:
        """Each sample, or its damage. It is read only when it is asked for."""
        self._ahead.foresee(_scattered_spans(itertools.chain(requests, self._foreseen)))
        self._ahead.hurry(
            span
            for request in requests
            for read in request.reads
            for span in _parts(request.shard.extent(read.name, read.pieces), read.pieces)
        )
        yield from map(self._fetch, requests)

    def _fetch(self, request: SampleRequest) -> StoredSample | DataError:
        shard, label, faults = request.shard, None, []
        payloads: dict[str, list[bytes]] = {}
        for read in request.reads:  # even after a fault, as all were announced
            try:
                data = self._read(shard, read)
            except DataError as error:
                where = name_sample(shard.location, read.row, label)
                faults.append(DataError(f"{where}: {error}; {REPAIR}"))
                continue
            if read.name == LABELS:
                label = _with_more_turns(label, decode_label(data))
            else:
                payloads.setdefault(read.name, []).append(read.as_file(data))
        if faults or label is None:
            return faults[0]
        return StoredSample(label, payloads, str(shard), request.reads[0].row)

    def _read(self, shard: ShardReader, read: FieldRead) -> bytes:
        name, payload = read.name, read.payload
        if not read.excerpt and (file := shard.file_of(name)):  # nearly all reads, so it is quick
            data = self._ahead.read((file, payload.offset, payload.size))
            if data is not None and len(data) == payload.size and crc32(data) == payload.crc:
                return data
            return self._read_again(shard, read)
        pieces = read.pieces
        extent = read.listed or shard.extent(name, pieces)
        if extent.is_listed and _is_local(extent):
            data = self._ahead.read_scattered(extent.span)
        elif (read.excerpt or extent.blocks) and not _is_local(extent):
            parts = [self._ahead.read(span) for span in _parts(extent, pieces)]
            data = None if None in parts else b"".join(filter(None, parts))
        else:
            data = self._ahead.read(extent.span)
        try:
            return shard.checked(name, pieces, extent, data)
        except DataError:
            return self._read_again(shard, read)

    def _read_again(self, shard: ShardReader, read: FieldRead) -> bytes:
        """Damage may be that of one reply only, or of the cache."""
        extent = shard.extent(read.name, read.pieces)
        self._ahead.distrust(extent.span)
        return shard.checked(read.name, read.pieces, extent, read_now(extent.span))

    def _is_excerpted(self, shard: ShardReader, names: list[str], rows: np.ndarray) -> bool:
        """Whether some of these rows may need only a part of a member."""
        if not names or not shard.seek_tables():
            return False
        return any(
            shard.seek_table(payload) if name in self._cut_fields else shard.is_stretch(payload)
            for _, name, payload in _members(shard, names, rows, shard.long_member)
        )

    def _find_seek_tables(self, expected: Sequence[Expected]) -> None:
        """Read the tables of these shards, and make those that an index lacks."""
        remote = [shard for shard, *_ in expected if shard.index_file.location.is_remote]
        with ThreadPoolExecutor(INDEX_THREADS) as pool:
            list(pool.map(ShardReader.seek_tables, remote))
        members = {
            (member.shard, member.name, member.payload.offset): member
            for shard, rows, *_ in expected
            if self._cuts_repeatedly
            for member in _members(shard, self._fields, rows, LONG_MEMBER)
            if member.name in self._cut_fields or member.payload.start
            if (member.payload.size, member.payload.crc) not in shard.seek_tables()
        }.values()
        if members:
            fitting = _LEARNING_BYTES // max(member.payload.size for member in members)
            with ThreadPoolExecutor(min(max(fitting, 1), _LEARNING_THREADS)) as pool:
                list(pool.map(self._learn_seek_table, members))

    def _learn_seek_table(self, member: "_Member") -> None:
        member.shard.learn_seek_table(member.name, member.payload, self._read_unannounced)

    def _read_unannounced(self, span: Span) -> bytes | None:
        file, offset, size = span
        if not self._cache or not file.location.is_remote:
            return read_now(span)
        try:
            return self._cache.read_many(*file, [(offset, size)])[0]
        except FileNotFoundError:
            return None


class _Member(NamedTuple):
    shard: ShardReader
    name: str
    payload: Payload


def _members(
    shard: ShardReader, names: Iterable[str], rows: np.ndarray, least_size: int
) -> Iterator[_Member]:
    for name in names:
        for row in rows[shard.index.payloads(name)["size"][rows] >= least_size].tolist():
            yield _Member(shard, name, shard.index.payload(name, row))


def _is_local(extent: Extent) -> bool:
    return not extent.span[0].location.is_remote


def _scattered_spans(requests: Iterable[SampleRequest]) -> Iterator[Span]:
    for request in requests:
        for read in request.reads:
            if read.listed and _is_local(read.listed):
                yield read.listed.span


def _parts(extent: Extent, pieces: Sequence[Payload]) -> list[Span]:
    """An extent in the units that samples may share, so that each is fetched and held once."""
    file, offset, _ = extent.span
    if extent.blocks:
        return [(file, block.offset, block.size) for block in extent.blocks]
    return [(file, offset + piece.offset - pieces[0].offset, piece.size) for piece in pieces]


def _whole(shard: ShardReader, wanted: list[str], rows: np.ndarray) -> Iterator[Ranges]:
    """Some fields of these rows, in each file that has any."""
    for tar in (shard.tar, *shard.added):
        held = [name for name in shard.fields if shard.file_of(name) is tar]
        names = [name for name in held if name in wanted]
        if not tar:
            members = _members(shard, names, rows, least_size=1)
            yield from _ranges_of(shard, (FieldRead(0, m.name, m.payload) for m in members))
        elif names:
            ranges = _ranges(tar, shard.index, names, rows, holds_others=names != held)
            if len(ranges.offsets):
                yield ranges


def _ranges_of(shard: ShardReader, reads: Iterable[FieldRead]) -> Iterator[Ranges]:
    """Exactly the parts that these reads take, in each file."""
    places: dict[File, list[tuple[int, int]]] = defaultdict(list)
    for read in reads:
        extent = shard.extent(read.name, read.pieces)
        if not (extent.is_listed and _is_local(extent)):  # those are foreseen instead
            places[extent.span[0]] += [span[1:] for span in _parts(extent, read.pieces)]
    for file, pairs in places.items():
        offsets, sizes = np.array(sorted(pairs), np.int64).T
        yield Ranges(file, offsets, sizes)


def _ranges(
    file: File, index: Index, names: list[str], rows: np.ndarray, holds_others: bool = False
) -> Ranges:
    """The payloads of some fields of some rows.

    One request covers neighbouring rows with all that lies between them, unless that could be a
    field that is not loaded.
    """
    offsets, sizes = (
        np.array([index.payloads(name)[column][rows] for name in names], np.int64).ravel()
        for column in ("offset", "size")
    )
    present = sizes.nonzero()[0]
    order = present[offsets[present].argsort(kind="stable")]
    if holds_others:
        return Ranges(file, offsets[order], sizes[order])
    are_neighbours = np.diff(rows[order % len(rows)]) <= 1
    return Ranges(
        file, offsets[order], sizes[order], np.where(are_neighbours, _LARGE_GAP, SMALL_GAP)
    )


def _with_more_turns(label: Label | None, later: Label) -> Label:
    if label and label.turns is not None:
        label.turns += later.turns or []
    return label or later
