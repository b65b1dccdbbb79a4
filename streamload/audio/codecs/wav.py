"""The WAV header, read directly: 16-bit samples need no decoder, and piped files misstate sizes."""

import struct
from typing import NamedTuple

_PCM, _FLOAT, _ALAW, _MULAW, _EXTENSIBLE = 1, 3, 6, 7, 0xFFFE


class Wav(NamedTuple):
    channels: int
    pcm16: bool
    offset: int  # of the first sample
    size: int  # of the samples really present
    stated: int  # the size that the header gives
    frame_bytes: int  # 0 if the samples are compressed in blocks


def parse_wav(data: bytes) -> Wav | None:
    """Locate the samples, or return None if this is not a RIFF WAV that has any."""
    if data[:4] != b"RIFF" or data[8:12] != b"WAVE":
        return None
    at, rate, channels, pcm16, frame_bytes = 12, 0, 0, False, 0
    while at + 8 <= len(data):
        name, stated = struct.unpack_from("<4sI", data, at)
        at += 8
        if name == b"fmt " and at + 16 <= len(data):
            tag, channels, rate, _, align, bits = struct.unpack_from("<HHIIHH", data, at)
            if tag == _EXTENSIBLE:
                tag = int.from_bytes(data[at + 24 : at + 26], "little")
            pcm16 = tag == _PCM and bits == 16
            is_plain = tag in (_PCM, _FLOAT, _ALAW, _MULAW) and 8 * align == bits * channels
            frame_bytes = align if is_plain else 0
        elif name == b"data" and rate and channels:
            present = len(data) - at
            unstated = stated == 0 and data[at : at + 4] not in (b"LIST", b"id3 ")
            size = present if unstated else min(stated, present)
            return Wav(channels, pcm16, at, size=size, stated=stated, frame_bytes=frame_bytes)
        at += stated + stated % 2
    return None


def with_true_sizes(data: bytes, wav: Wav) -> bytes:
    riff = struct.pack("<4sI", b"RIFF", wav.offset + wav.size - 8)
    header = riff + data[8 : wav.offset - 4] + struct.pack("<I", wav.size)
    return header + memoryview(data)[wav.offset :]
