"""Files whose headers show that audio is missing, or would be lost. Decoders pass over both."""

import re

from streamload.audio.codecs.headers import first_flac_frame, flac_frame_number
from streamload.audio.codecs.wav import parse_wav
from streamload.errors import DataError

_HEADER_BYTES = 64  # by which some programs overstate a size
_SPHERE_NUMBER = re.compile(rb"(sample_count|channel_count|sample_n_bytes) -i (\d+)")
_WEBM_SIZE = re.compile(rb"\x1aE\xdf\xa3.{,64}?\x18S\x80g\x01(.{7})", re.DOTALL)  # of its segment
_FLAC_FRAME = re.compile(rb"\xff[\xf8\xf9]")
_LONGEST_FLAC_FRAME = 1 << 17  # bytes, which usual encoders stay far below
FLAC_START = re.compile(rb"fLaC[\0\x80]\0\0\x22")


def cut_short(detail: str) -> DataError:
    return DataError(
        f"the audio is cut short: {detail}; fetch the file again, or if its text fits what is "
        "there, write it anew with ffmpeg"
    )


def check_not_cut(data: bytes) -> None:
    """For WAV and its kin, AIFF, AU, SPHERE, Ogg and WebM."""
    stated, present = _sizes(data)
    if stated > present + _HEADER_BYTES and not _is_placeholder(stated):
        raise cut_short(f"its header states {stated:,} bytes, and {present:,} are there")


def _sizes(data: bytes) -> tuple[int, int]:
    if wav := parse_wav(data):
        return wav.stated, wav.size
    if data[:4] in (b"RF64", b"riff"):  # the second is Wave64
        at = 20 if data[:4] == b"RF64" else 16
        return int.from_bytes(data[at : at + 8], "little", signed=True), len(data)
    if data[:4] == b".snd":
        return int.from_bytes(data[8:12], "big"), len(data) - int.from_bytes(data[4:8], "big")
    if data[:4] in (b"FORM", b"RIFX"):
        return int.from_bytes(data[4:8], "big"), len(data) - 8
    if data[:7] == b"NIST_1A" and b"embedded-" not in data[:1024]:  # which is compressed
        numbers = {name: int(value) for name, value in _SPHERE_NUMBER.findall(data[:1024])}
        one_channel = numbers.get(b"sample_count", 0) * numbers.get(b"sample_n_bytes", 0)
        present = len(data) - 1024
        counts_all_channels = one_channel == present  # as some programs do
        channels = 1 if counts_all_channels else numbers.get(b"channel_count", 1)
        return one_channel * channels, present
    if data[:4] == b"OggS" and len(page := data[data.rfind(b"OggS\0") :]) > 27:
        end = len(data) - len(page) + 27 + page[26] + sum(page[27 : 27 + page[26]])
        return end, len(data)
    if (found := _WEBM_SIZE.match(data)) and found[1] != b"\xff" * 7:  # as live recorders state
        return int.from_bytes(found[1], "big"), len(data) - found.end()
    return 0, 0


def _is_placeholder(size: int) -> bool:
    """A program that writes to a pipe states about 2 GB (sox, arecord) or 4 GB (ffmpeg)."""
    return size >= 1 << 62 or any(abs(size - limit) <= 1 << 17 for limit in (1 << 31, 1 << 32))


def check_one_flac_stream(data: bytes) -> None:
    """Each frame states its rate, channels and depth. A decoder takes all to be like the first."""
    at = first_flac_frame(data)
    usual = _format(data[at : at + 4].ljust(4, b"\0"))
    latest: dict[tuple[int, int, int], int] = {}  # the offset of a header of each other format
    is_mixed = FLAC_START.search(data, at) is not None
    for found in _FLAC_FRAME.finditer(data, at, len(data) - 16):
        header = data[found.start() : found.start() + 16]
        format = _format(header)
        if format != usual and flac_frame_number(header) is not None:
            # Compressed bytes may look like two headers, but hardly with a whole frame between.
            if format in latest and _is_flac_frame(data, latest[format], found.start()):
                is_mixed = True
                break
            latest[format] = found.start()
    if is_mixed:
        raise DataError(
            "the FLAC stream changes its rate or channels midway, or is several files joined, "
            "so a part would be lost; join the parts with an audio tool, such as sox"
        )


def _is_flac_frame(data: bytes, start: int, end: int) -> bool:
    """A frame ends in its CRC-16, so the CRC of all its bytes is 0."""
    if end - start > _LONGEST_FLAC_FRAME:
        return False
    crc = 0
    for byte in data[start:end]:
        crc ^= byte << 8
        for _ in range(8):
            crc = (crc << 1 ^ 0x18005) if crc & 0x8000 else crc << 1
    return not crc


def _format(header: bytes) -> tuple[int, int, int]:
    layout = header[3] >> 4
    return header[2] & 15, 2 if layout > 7 else layout + 1, header[3] & 15
