"""The headers of FLAC frames, Ogg pages and MP3 frames."""

import functools
import struct
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32

Data = bytes | bytearray

_MIRRORED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
_OGG_HEADER = struct.Struct("<5xBqIIIB")  # flags, granule, stream, number, CRC, segments
_MPEG1_KBPS = (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0)
_MPEG2_KBPS = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0)


class FlacInfo(NamedTuple):
    channels: int
    bits: int
    frames: int  # 0 if the stream does not state them


def flac_info(data: bytes) -> FlacInfo:
    """STREAMINFO packs 20 bits of rate, 3 of channels, 5 of depth and 36 of length."""
    packed = int.from_bytes(data[18:26], "big")
    return FlacInfo((packed >> 41 & 7) + 1, (packed >> 36 & 31) + 1, packed & (1 << 36) - 1)


def first_flac_frame(data: bytes) -> int:
    """The offset at which the blocks of metadata end."""
    at, is_last = 4, False
    while not is_last and at < len(data):
        is_last, at = data[at] >= 128, at + 4 + int.from_bytes(data[at + 1 : at + 4], "big")
    return at


def flac_frame_number(header: bytes) -> int | None:
    """None if the header's CRC is wrong. The number is coded as UTF-8 codes a character."""
    length = max(1, 8 - (header[4] ^ 255).bit_length())
    number = header[4] & (127 if length == 1 else 127 >> length)
    for byte in header[5 : 4 + length]:
        number = number << 6 | byte & 63
    block_bytes = {6: 1, 7: 2}.get(header[2] >> 4, 0)
    rate_bytes = {12: 1, 13: 2, 14: 2}.get(header[2] & 15, 0)
    crc = 0
    for byte in header[: 5 + length + block_bytes + rate_bytes]:
        crc ^= byte
        for _ in range(8):
            crc = (crc << 1 ^ 0x107) if crc & 128 else crc << 1
    return None if crc else number


class OggPage(NamedTuple):
    is_continued: bool  # whether it starts within a packet
    is_last: bool
    granule: int  # the time at which its last whole packet ends
    number: int  # in its stream
    segments: bytes  # their sizes; one of under 255 bytes ends a packet
    body: int  # this and `end` are offsets in the file
    end: int

    @property
    def ends_packet(self) -> bool:
        return bool(self.segments) and self.segments[-1] < 255


def ogg_page(data: bytes, at: int) -> OggPage | None:
    """The page at this offset, if a whole one is there."""
    if data[at : at + 4] != b"OggS" or at + 27 > len(data):
        return None
    flags, granule, _, number, _, count = _OGG_HEADER.unpack_from(data, at)
    body = at + 27 + count
    segments = data[at + 27 : body]
    if (end := body + sum(segments)) > len(data):
        return None
    is_continued, is_last = bool(flags & 1), bool(flags & 4)
    return OggPage(is_continued, is_last, granule, number, segments, body, end)


def intact_ogg_page(data: bytes, at: int) -> OggPage | None:
    """The page, if its checksum is right. Compressed bytes may look like the start of one."""
    page = ogg_page(data, at)
    stored = data[at : page.end] if page else b""
    return page if stored and seal_ogg_page(bytearray(stored)) == stored else None


def seal_ogg_page(page: bytearray) -> bytes:
    """The page with its checksum renewed.

    Ogg's CRC is zlib's with the bit order mirrored and without the two inversions.
    """
    page[22:26] = bytes(4)
    mirrored = crc32(page.translate(_MIRRORED), 0xFFFFFFFF) ^ 0xFFFFFFFF
    page[22:26] = mirrored.to_bytes(4, "big").translate(_MIRRORED)
    return bytes(page)


class Mp3Frame(NamedTuple):
    """A frame is a header, side information, and room for the data of this and later frames."""

    size: int
    samples: int
    side: int  # the offset of the side information in the frame
    side_size: int
    room: int
    reach_bits: int

    def reach(self, data: Data, at: int) -> int:
        """How many bytes of earlier frames' room the frame at this offset starts with."""
        return (data[at + self.side] << 8 | data[at + self.side + 1]) >> 16 - self.reach_bits


def mp3_frame(data: Data, at: int) -> Mp3Frame | None:
    """The frame of layer III at this offset, if a whole one is there."""
    frame = _mp3_frame(int.from_bytes(data[at : at + 4], "big"))
    return frame if frame and at + frame.size <= len(data) else None


@functools.lru_cache(maxsize=256)
def _mp3_frame(header: int) -> Mp3Frame | None:
    version, is_mono = header >> 19 & 3, header >> 6 & 3 == 3
    is_mpeg1 = version == 3
    kbps = (_MPEG1_KBPS if is_mpeg1 else _MPEG2_KBPS)[header >> 12 & 15]
    rate = (44100, 48000, 32000, 0)[header >> 10 & 3] * (1, 0, 2, 4)[version] // 4
    if header & 0xFFE60000 != 0xFFE20000 or not kbps or not rate:
        return None
    samples, reach_bits = (1152, 9) if is_mpeg1 else (576, 8)
    size = samples * 125 * kbps // rate + (header >> 9 & 1)
    side = 4 if header >> 16 & 1 else 6  # a checksum may come first
    mono_size, stereo_size = (17, 32) if is_mpeg1 else (9, 17)
    side_size = mono_size if is_mono else stereo_size
    room = size - side - side_size
    return Mp3Frame(size, samples, side, side_size, room=room, reach_bits=reach_bits)


def mp3_tag(data: Data, at: int, frame: Mp3Frame) -> int:
    """The offset of a Xing or Info tag that counts the frames, or 0 if this frame has none."""
    at += 4 + frame.side_size
    has_tag = frame.room >= 16 and data[at : at + 4] in (b"Xing", b"Info") and data[at + 7] & 1
    return at if has_tag else 0


def skip_id3(data: bytes) -> int:
    """The offset at which any ID3 tags end."""
    at = 0
    while data[at : at + 3] == b"ID3" and at + 10 < len(data):
        at += 10 + sum(byte << shift for byte, shift in zip(data[at + 6 : at + 10], (21, 14, 7, 0)))
    return at
