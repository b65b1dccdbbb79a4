"""Reading a whole shard to list its damage."""

import re
from collections.abc import Iterator
from typing import IO

from zlib_ng.zlib_ng import crc32

from streamload.errors import DataError
from streamload.shards.reader import Read, SetReader, ShardReader, name_sample, read_now
from streamload.storage.prefetch.ranges import File, Span

_INDEX_NAME = re.compile(r"shard-\d{6,}\.idx")


def unlisted_shards(shards: SetReader) -> list[str]:
    """A manifest of version 1 has no count, but a line that it lost leaves an index behind."""
    if shards.version > 1 or not shards.location.is_folder():
        return []
    listed = {shards.shard(number).entry.index for number in range(len(shards))}
    lost = [n for n in shards.location.names() if _INDEX_NAME.fullmatch(n) and n not in listed]
    return [f"{shards.location / name}: the manifest does not list this shard" for name in lost]


def find_faults(shard: ShardReader, decode: bool) -> list[str]:
    """A line for each fault. With `decode`, every field is decoded as well as checked."""
    entry = shard.entry
    tars = [(shard.tar, entry.tar_size, entry.tar_crc)] if shard.tar else []
    tars += [(file, tar.size, tar.crc) for file, tar in zip(shard.added, entry.added)]
    faults: list[str] = []
    try:
        if not shard.tar:
            faults = list(_faults(shard, None, read_now, decode)) or _resized(shard)
    except DataError as error:
        faults = [str(error)]
    for tar, size, crc in tars:
        if not tar.location.exists():
            faults.append(
                f"{tar.location}: the file is missing, and with it {entry.samples} samples"
            )
            continue
        try:
            with tar.location.open() as file:
                walk = _Walk(file)
                found = list(_faults(shard, tar, walk.read, decode))
                if not found and size is not None and walk.finish(size) != (size, crc):
                    found = [
                        f"{tar.location}: the samples are intact, "
                        "but the tar is damaged between or after them"
                    ]
        except DataError as error:
            found = [str(error)]
        faults += found
    try:
        if not faults:
            shard.stored_seek_tables()
    except DataError as error:
        faults.append(str(error))
    return list(dict.fromkeys(faults))


def _resized(shard: ShardReader) -> list[str]:
    """Listed files that have changed where no sample lies."""
    files = map(shard.listed_file, range(len(shard.index.files or ())))
    return [
        f"{file}: the samples are intact, but the file has changed since it was indexed"
        for file, size in files
        if size and file.size() != size
    ]


def _faults(shard: ShardReader, tar: File | None, read: Read, decode: bool) -> Iterator[str]:
    """Those in one tar or, without one, in the listed files."""
    names = [name for name in shard.fields if shard.file_of(name) is tar]
    intact: set[tuple[int, int, int]] = set()  # members, which many rows may share
    for row, label in enumerate(shard.labels()):
        payloads = {name: shard.index.payload(name, row) for name in names}
        try:
            for name, payload in sorted(payloads.items(), key=lambda pair: pair[1].offset):
                member = payload.offset, payload.size, payload.crc
                is_read_by_decoding = decode and not shard.is_stretch(payload)
                if payload.size and member not in intact and not is_read_by_decoding:
                    shard.read(name, payload, read)
                    intact.add(member)
                if payload.size and decode:
                    shard.decode(shard.as_stored(name, row), row, read=read)
            if label is None and tar is shard.tar:
                raise DataError(f"its labels in {shard.index_file.location} are damaged")
        except DataError as error:
            yield f"{name_sample(tar.location if tar else shard.location, row, label)}: {error}"


class _Walk:
    """Reads ranges of a file, front to back where it can, and keeps the CRC of all it passes."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.size = self.crc = 0

    def read(self, span: Span) -> bytes:
        _, offset, size = span
        if offset < self.size:  # rows that share a member
            self._file.seek(offset)
            data = self._file.read(size)
            self._file.seek(self.size)
            return data
        self._advance(offset)
        return self._take(size)

    def finish(self, expected: int) -> tuple[int, int]:
        """The file's size and CRC, reading no more than one byte past the size expected."""
        self._advance(expected + 1)
        return self.size, self.crc

    def _advance(self, offset: int) -> None:
        while self.size < offset and self._take(min(offset - self.size, 1 << 22)):
            pass

    def _take(self, size: int) -> bytes:
        data = self._file.read(size)
        self.size, self.crc = self.size + len(data), crc32(data, self.crc)
        return data
