"""Opus in Ogg (RFC 7845): its header, its packets, and the timestamps of its pages.

Times are in ticks of 48 kHz, whatever the rate at which a stream is decoded. A page's timestamp,
its granule, should count the ticks of all packets so far. ffmpeg takes it from its input, though,
and MKV, WebM and FLV keep only milliseconds. The packets are then right, and the timestamps are
not. Only the last one says something of its own: how much of the last page is audio.

    ticks of each page's packets    48,000    48,000     48,000
    uneven timestamps               48,024    95,976    143,000
    even timestamps                 48,000    96,000    143,024
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from streamload.audio.codecs.headers import OggPage, intact_ogg_page, ogg_page, seal_ogg_page

CLOCK = 48_000
RATES = (8000, 12000, 16000, 24000, 48000)  # at which Opus encodes and decodes

# Of a frame, for each of Opus's 32 configurations: SILK, hybrid, then CELT.
_FRAME_TICKS = (480, 960, 1920, 2880) * 3 + (480, 960) * 2 + (120, 240, 480, 960) * 4
_MOST_UNEVENNESS = CLOCK  # of one page's timestamp; a longer gap is not closed in silence
_MOST_PACKET_BYTES = 1 << 20
_HEAD = struct.Struct("<8sBBHihB")


class OpusHead(NamedTuple):
    channels: int
    pre_skip: int  # ticks at the start that are not audio
    rate: int  # at which libsndfile decodes, and so indexes count: the original's, or the next one
    gain_db: float
    is_one_stream: bool  # as mono and stereo nearly always are
    end: int  # the offset of the first page of audio


class AudioPage(NamedTuple):
    start: int
    page: OggPage
    packets: list[bytes]  # those that end in it


def opus_head(data: bytes) -> OpusHead | None:
    """None if this is not Ogg Opus."""
    page = intact_ogg_page(data, 0)
    if not page or page.end - page.body < _HEAD.size:
        return None
    magic, _, channels, pre_skip, original_rate, gain, mapping = _HEAD.unpack_from(data, page.body)
    if magic != b"OpusHead":
        return None
    comments = ogg_page(data, page.end)
    while comments and not comments.ends_packet:  # they may fill several pages
        comments = ogg_page(data, comments.end)
    if not comments:
        return None
    return OpusHead(
        channels=channels,
        pre_skip=pre_skip,
        rate=next((rate for rate in RATES if rate >= original_rate), CLOCK),
        gain_db=gain / 256,
        is_one_stream=mapping == 0 and channels in (1, 2),
        end=comments.end,
    )


def changed_head(data: bytes, head: OpusHead) -> bytes:
    """A stream's header pages, with the pre-skip and the rate of `head`."""
    first = ogg_page(data, 0)
    assert first
    changed = bytearray(data[: first.end])
    struct.pack_into("<Hi", changed, first.body + 10, head.pre_skip, head.rate)
    return seal_ogg_page(changed) + data[first.end : head.end]


def audio_pages(data: bytes, head: OpusHead) -> Iterator[AudioPage]:
    """The pages up to the stream's last, or up to the first that is damaged or out of turn."""
    start, unfinished, previous = head.end, b"", None
    while page := intact_ogg_page(data, start):
        is_in_turn = previous is None or page.number == previous.number + 1
        if not is_in_turn or page.is_continued != bool(unfinished):
            return
        packets, begin, end = [], page.body, page.body
        for size in page.segments:
            end += size
            if size < 255:
                packets.append(unfinished + data[begin:end])
                unfinished, begin = b"", end
        unfinished += data[begin:end]
        if b"" in packets or len(unfinished) > _MOST_PACKET_BYTES:
            return
        yield AudioPage(start, page, packets)
        if page.is_last:
            return
        start, previous = page.end, page


def timed_pages(data: bytes, head: OpusHead) -> Iterator[tuple[AudioPage, int]]:
    """The pages in which packets end, each with its even timestamp. They stop at a gap in time."""
    counted = origin = 0
    lag = None  # of the last timestamp behind the packets
    for audio in audio_pages(data, head):
        if not audio.packets:
            continue
        page, before = audio.page, counted
        counted += sum(map(packet_ticks, audio.packets))
        if lag is None:  # a stream that was cut from another does not start at 0
            origin = 0 if page.is_last else page.granule - counted
            lag = -origin
        unevenness = page.granule + lag - counted
        if unevenness > _MOST_UNEVENNESS or (unevenness < -_MOST_UNEVENNESS and not page.is_last):
            return
        if page.is_last:  # the later of two readings, so that no audio is lost
            end = max(page.granule + lag, page.granule - origin, before)
            yield audio, min(end, counted)
        else:
            yield audio, counted
        lag = counted - page.granule


def with_even_timestamps(data: bytes, most_ticks: int | None = None) -> bytes:
    """Ogg Opus as libsndfile needs it, which refuses or misplaces the rest. Other data stays.

    `most_ticks` trims the end, for a stream whose last timestamp does not.
    """
    if not (head := opus_head(data)):
        return data
    uneven, end, is_last = [], 0, False
    for (start, page, _), granule in timed_pages(data, head):
        if most_ticks:
            granule = min(granule, head.pre_skip + most_ticks)
        if granule != page.granule:
            uneven.append((start, page.end, granule))
        end, is_last = page.end, page.is_last
    if not uneven or not (is_last or _has_no_more_packets(data, end)):
        return data
    mended = bytearray(data)
    for start, end, granule in uneven:
        struct.pack_into("<q", mended, start + 6, granule)
        mended[start:end] = seal_ogg_page(mended[start:end])
    return bytes(mended)


def packet_ticks(packet: bytes) -> int:
    """Its first byte gives a frame's length. That or the second gives the number of frames."""
    code = packet[0] & 3
    frames = (1, 2, 2)[code] if code < 3 else packet[:2][-1] & 63
    return _FRAME_TICKS[packet[0] >> 3] * frames


def _has_no_more_packets(data: bytes, at: int) -> bool:
    while (page := ogg_page(data, at)) and page.granule == -1:
        at = page.end
    return at == len(data)
