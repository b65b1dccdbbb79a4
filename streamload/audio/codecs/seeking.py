"""Where decoding can start in the middle of a file, and how a piece of it becomes a file again.

    file      |header|----------|----------|----------|----------|
    points           0          16,384     32,768     49,152         the first frame at each
    excerpt   |head|            |----------|----------|              decodes from frame 16,384 on

WAV, FLAC and .npy give exactly what the whole file gives. A lossy decoder must first run for half a
second, its lead. MP3 then agrees but for rounding. Opus mostly agrees exactly, but can stay a few
thousandths off for some seconds. Ogg Vorbis, MP3 without a Xing or Info tag, and lilcom have no
points.
"""

import itertools
import re
import struct
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from streamload.audio.codecs.arrays import NPY_MAGIC, load_npy
from streamload.audio.codecs.headers import (
    first_flac_frame,
    flac_frame_number,
    mp3_frame,
    mp3_tag,
    skip_id3,
)
from streamload.audio.codecs.ogg_opus import CLOCK, OpusHead, changed_head, opus_head, timed_pages
from streamload.audio.codecs.wav import parse_wav

Point = tuple[int, int]  # an offset in the file, and the first frame that decodes from there


class SeekPoints(NamedTuple):
    head: bytes  # stands in for the file's header
    lead: int  # frames that must be decoded before the first that is wanted
    points: Iterator[Point]  # found one by one; they end early if the file is irregular


def seek_points(data: bytes, rate: int, spacing: int) -> SeekPoints | None:
    """Points that are about `spacing` bytes apart. `rate` is that at which audio decodes."""
    if data.startswith(NPY_MAGIC):
        values = load_npy(data)
        if not values.size or not values.ndim or not values.flags.c_contiguous:
            return None
        first = 10 if data[6] == 1 else 12
        first += int.from_bytes(data[8:first], "little")
        return _even_points(data, first, values.nbytes, values.nbytes // len(values), spacing)
    if wav := parse_wav(data):
        if not wav.frame_bytes:
            return None
        return _even_points(data, wav.offset, wav.size, wav.frame_bytes, spacing)
    if data.startswith(b"fLaC"):
        # Only STREAMINFO stays, as the last block, and says that length and checksum are unknown.
        head = b"fLaC\x80" + data[5:21] + bytes([data[21] & 0xF0]) + bytes(20)
        return SeekPoints(head, 0, _flac_points(data, spacing))
    found = _opus(data) if data.startswith(b"OggS") else _mp3(data, rate)
    return found and found._replace(points=_thinned(found.points, spacing))


def excerpt(head: bytes, pieces: Sequence[bytes]) -> bytes:
    """A file made of a head, and of consecutive bytes that start at a point."""
    joined = b"".join([head, *pieces])
    return _mended_mp3(bytearray(joined), len(head)) if mp3_frame(head, 0) else joined


def excerpt_from(data: bytes, rate: int, start: int) -> tuple[bytes, int]:
    """The end of a file from shortly before the frame `start`, and that frame's place in it."""
    if found := seek_points(data, rate, 1):
        early = itertools.takewhile(lambda point: point[1] <= start - found.lead, found.points)
        if last := deque(early, maxlen=1):
            offset, frame = last[0]
            return excerpt(found.head, [data[offset:]]), start - frame
    return data, start


def _thinned(points: Iterator[Point], spacing: int) -> Iterator[Point]:
    due = 0
    for offset, frame in points:
        if offset >= due:
            yield offset, frame
            due = offset + spacing


def _even_points(data: bytes, first: int, size: int, frame_bytes: int, spacing: int) -> SeekPoints:
    frames = range(0, size // frame_bytes, -(-spacing // frame_bytes))
    return SeekPoints(data[:first], 0, ((first + n * frame_bytes, n) for n in frames))


def _flac_points(data: bytes, spacing: int) -> Iterator[Point]:
    """Compressed bytes may look like one frame's header, but hardly like two that count on."""
    at, frame = first_flac_frame(data), 0
    block, longest = struct.unpack_from(">HH", data, 8)
    has_even_blocks = block == longest and data[at : at + 2] == b"\xff\xf8"
    if not has_even_blocks or flac_frame_number(data[at : at + 16].ljust(16)) != 0:
        return
    yield at, frame
    like_the_first = re.compile(re.escape(data[at : at + 3]))
    while True:
        headers = (
            (found.start(), number)
            for found in like_the_first.finditer(data, at + spacing, len(data) - 16)
            if (number := flac_frame_number(data[found.start() : found.start() + 16]))
        )
        for (at, number), (_, following) in itertools.pairwise(headers):
            if following == number + 1 and number * block > frame:
                frame = number * block
                yield at, frame
                break
        else:
            return


def _opus(data: bytes) -> SeekPoints | None:
    """The head is the header pages, with no samples to skip at the start."""
    if not (head := opus_head(data)):
        return None
    points = _opus_points(data, head)
    return SeekPoints(changed_head(data, head._replace(pre_skip=0)), head.rate // 2, points)


def _opus_points(data: bytes, head: OpusHead) -> Iterator[Point]:
    """Pages that start and end with a packet."""
    ticks_a_frame, before = CLOCK // head.rate, 0
    for (start, page, _), after in timed_pages(data, head):
        if page.ends_packet and not page.is_continued and not page.is_last:
            yield start, before // ticks_a_frame - head.pre_skip // ticks_a_frame
        before = after


def _mp3(data: bytes, rate: int) -> SeekPoints | None:
    """The head is the frame with the tag. Every excerpt thus loses the encoder's delay alike."""
    at = skip_id3(data)
    if not (first := mp3_frame(data, at)) or not mp3_tag(data, at, first):
        return None
    end, lead = at + first.size, rate // 2
    return SeekPoints(data[at:end], lead, _mp3_points(data, end, lead // first.samples - 2))


def _mp3_points(data: bytes, at: int, warm_up: int) -> Iterator[Point]:
    """A frame may keep its data in earlier ones, the bit reservoir.

    A point is a frame after which, `warm_up` frames on, no data from before it is needed.
    """
    recent: deque[tuple[Point, int]] = deque(maxlen=warm_up + 1)
    samples = room = 0
    while frame := mp3_frame(data, at):
        recent.append(((at, samples), room))
        point, room_then = recent[0]
        if len(recent) > warm_up and frame.reach(data, at) <= room - room_then:
            yield point
        at, samples, room = at + frame.size, samples + frame.samples, room + frame.room


def _mended_mp3(data: bytearray, at: int) -> bytes:
    """State the true size, and silence frames whose data is gone. Else the decoder prints notes."""
    first, room = mp3_frame(data, 0), 0
    assert first
    flags_at = mp3_tag(data, 0, first) + 7
    if data[flags_at] & 2:
        size_at = flags_at + 5  # after the count of frames, which `mp3_tag` requires
        data[size_at : size_at + 4] = len(data).to_bytes(4, "big")
    while (frame := mp3_frame(data, at)) and frame.reach(data, at) > room:
        # The silent frame reaches back as far as it can, which keeps those bytes for later frames.
        blank = room << 8 * frame.side_size - frame.reach_bits
        side = at + frame.side
        data[side : side + frame.side_size] = blank.to_bytes(frame.side_size, "big")
        at, room = at + frame.size, room + frame.room
    return bytes(data)
