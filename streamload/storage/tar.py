"""The members of a tar, in one strict pass.

`tarfile` and webdataset take a cut or damaged tar for a shorter one, so they cannot serve here.
"""

import contextlib
import io
import os
from collections.abc import Callable, Iterator
from typing import IO, NamedTuple

from streamload.errors import DataError
from streamload.limits import MAX_LINE_BYTES, MAX_MEMBER_BYTES
from streamload.storage.activity import Reading
from streamload.storage.location import Location
from streamload.storage.unzip import unzipped

_BLOCK = 512
_ZEROS = bytes(_BLOCK)
# Sound hardly compresses, so a large member that is many times its archive is none.
_LARGE_MEMBER, _MAX_EXPANSION = 256 << 20, 50
_MAX_PADDING = 64 << 20


class Member(NamedTuple):
    name: str
    offset: int  # in the tar, after any unzipping
    size: int
    data: bytes  # empty unless it was wanted
    link: bool
    zipped: bool


def members(tar: Location, wanted: Callable[[str, int], bool]) -> Iterator[Member]:
    """The files and links in a tar. Only those whose name and size are `wanted` are read."""
    with contextlib.ExitStack() as files:
        file = files.enter_context(_pipe(tar) if tar.is_pipe else tar.open())
        with Reading(tar):
            stream = files.enter_context(unzipped(file, tar))
        try:
            yield from _parse(tar, stream, wanted, zipped=stream is not file)
        except DataError as error:
            raise DataError(f"{tar}: {error}") from None


def _parse(
    tar: Location, stream: IO[bytes], wanted: Callable[[str, int], bool], zipped: bool
) -> Iterator[Member]:
    seekable = not tar.is_pipe and stream.seekable()
    at, where = 0, "at its start"
    extended: dict[bytes, bytes] = {}  # what extended headers say of the next member

    def take(size: int) -> bytes:
        with Reading(tar):
            data = stream.read(size)
        if len(data) < size:
            raise DataError(f"the tar is cut {where}; copy it again")
        return data

    while (header := take(_BLOCK)) != _ZEROS:
        size, kind = _size(header, extended, at, where), header[156:157]
        offset, left = at + _BLOCK, size + -size % _BLOCK
        at = offset + left
        if kind in b"xLKg":
            if size > MAX_LINE_BYTES:
                raise DataError(
                    f"the extended header at byte {offset} is larger than {MAX_LINE_BYTES >> 20} MB"
                )
            data = take(left)[:size]
            if kind == b"x":
                extended |= _pax(data)
            elif kind == b"L":
                extended[b"path"] = data.rstrip(b"\0")
            continue
        name = _name(header, extended)
        if kind == b"S" or b"GNU.sparse.major" in extended:
            raise DataError(f"{name} is a sparse member; pack the tar without --sparse")
        if size > MAX_MEMBER_BYTES:
            raise DataError(
                f"{name} is larger than the limit of {MAX_MEMBER_BYTES:,} bytes; split it"
            )
        is_suspect = zipped and not tar.is_pipe and size > _LARGE_MEMBER
        if is_suspect and size > _MAX_EXPANSION * (tar.size() or size):
            raise DataError(
                f"{name} would unpack to {size:,} bytes, over {_MAX_EXPANSION} times the whole "
                "archive; if it is sound, unpack the archive first"
            )
        where, extended, data = f"in or after {name}", {}, b""
        is_file, is_link = kind in b"07\0", kind in b"12"
        if is_file and wanted(name, size):
            data, left = take(size), left - size
        if seekable and left >= _BLOCK:
            stream.seek(left - 1, os.SEEK_CUR)
            left = 1  # reading the last byte shows that the member is whole
        while left:
            left -= len(take(min(left, 1 << 20)))
        if is_file or is_link:
            yield Member(name, offset, size, data, is_link, zipped)
    rest, padding = take(_BLOCK), 0
    while rest and padding < _MAX_PADDING:  # reading to the end also has gzip check its CRC
        if rest.count(0) < len(rest):
            raise DataError(
                f"data follows the end mark {where}: the tar is damaged, "
                "or several were joined with cat"
            )
        padding, rest = padding + len(rest), stream.read(1 << 16)


def _size(header: bytes, extended: dict[bytes, bytes], at: int, where: str) -> int:
    """The size of the member, if its header is sound."""
    checksum = header[148:156]  # which is summed as if it held spaces
    with contextlib.suppress(ValueError):
        if b"size" in extended:
            size = int(extended[b"size"])
        elif header[124] == 0x80:
            size = int.from_bytes(header[125:136], "big")
        else:
            size = int(header[124:136].strip(b"\0 ") or b"0", 8)
        if size >= 0 and int(checksum.strip(b"\0 "), 8) == sum(header) - sum(checksum) + 8 * 0x20:
            return size
    if at == 0:
        raise DataError("this is not a tar, plain or gzipped; unpack any other compression first")
    raise DataError(f"the header at byte {at}, {where}, is damaged; copy the tar again")


def _name(header: bytes, extended: dict[bytes, bytes]) -> str:
    name = extended.get(b"path")
    if name is None:
        name = header[:100].partition(b"\0")[0]
        if header[345] and header[257:263] == b"ustar\0":
            name = header[345:500].partition(b"\0")[0] + b"/" + name
    return name.decode(errors="backslashreplace").removeprefix("./")


def _pax(data: bytes) -> dict[bytes, bytes]:
    """Records of the form 'LENGTH key=value', each with a newline."""
    fields, at = {}, 0
    while at < len(data):
        digits = data[at : at + 12].partition(b" ")[0]
        if not digits.isdigit() or int(digits) <= len(digits):
            raise DataError("an extended header is damaged; copy the tar again")
        key, _, value = data[at + len(digits) + 1 : at + int(digits) - 1].partition(b"=")
        fields[key] = value
        at += int(digits)
    return fields


@contextlib.contextmanager
def _pipe(command: Location) -> Iterator[io.BufferedReader]:
    from webdataset import gopen

    pipe = gopen(command.url, "rb", 1 << 20)
    status = None
    try:
        yield pipe.stream  # the wrapper's own errors would quote the command with any secret in it
        pipe.stream.close()
        status = pipe.proc.wait()
    except DataError:
        # If the command has ended with an error, that is the cause instead.
        if pipe.stream.read(1) or not (status := pipe.proc.wait()):
            raise
    finally:
        pipe.stream.close()
        pipe.proc.kill()
        pipe.proc.wait()
    if status:
        raise DataError(f"{command}: the command ended with status {status}")
