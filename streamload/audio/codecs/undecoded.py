"""Audio that decoders pass over in silence: the later parts of joined files, and an Ogg's lost end.

Only `convert` and `index` look for these, so a set that already holds such a file still loads.
"""

import re

from streamload.audio.codecs.headers import (
    OggPage,
    intact_ogg_page,
    mp3_frame,
    mp3_tag,
    ogg_page,
    skip_id3,
)
from streamload.audio.codecs.truncation import check_one_flac_stream, cut_short
from streamload.audio.codecs.wav import parse_wav
from streamload.errors import DataError

# The group is 8 bytes that open a file of m4a, AIFF, RF64, CAF, WMA, SPHERE, AU or WebM.
_SIGNATURE = re.compile(
    rb"(?:....(?=ftyp)|(?:FORM|RF64)....|(?=caff|0&\xb2u|NIST_1A|\.snd|\x1aE\xdf\xa3))(.{8})",
    re.DOTALL,
)
_CHUNK_NAME = re.compile(rb"[\w ]{4}")
_MP3_SYNC = re.compile(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb]")
_MP3_RUN = 4  # frames in a row, which other bytes never resemble
_STRAY_BYTES = 4096  # after the audio, which are too few to matter
_WITH_FFMPEG = "write it anew with ffmpeg -i IN OUT.flac"
_JOIN_AGAIN = "join the parts with an audio tool, such as sox, and not byte by byte"


def check_all_decodes(data: bytes) -> str:
    """Refuse a file that would certainly lose audio. Returns any reason to think that it may."""
    start = skip_id3(data)
    if data.startswith(b"RIFF"):
        return _check_wav(data)
    if data.startswith(b"OggS"):
        return _check_ogg(data)
    if found := _SIGNATURE.match(data):
        if data.find(found[1], found.end()) > 0:
            raise _joined(_JOIN_AGAIN)
        return ""
    if start and data.startswith(b"fLaC", start):  # `decode` checks one that has no tag before it
        check_one_flac_stream(data[start:])
    padded = data[start : start + _STRAY_BYTES]
    return _check_mp3(data, start + len(padded) - len(padded.lstrip(b"\0")))


def _joined(remedy: str) -> DataError:
    return DataError(
        f"the audio is several files joined, of which only the first would be stored; {remedy}"
    )


def _check_wav(data: bytes) -> str:
    if not (wav := parse_wav(data)):
        return ""
    rest = data[wav.offset + wav.size :]
    for header in re.finditer(rb"RIFF....WAVE", rest, re.DOTALL):
        if (later := parse_wav(rest[header.start() :])) and later.size:
            raise _joined(f"{_JOIN_AGAIN}, or run ffmpeg -ignore_length 1 -i IN OUT.flac")
    at = 0
    while True:
        at += 1 if rest.startswith(b"\0", at) else 0  # a chunk of an odd size is padded
        end = at + 8 + int.from_bytes(rest[at + 4 : at + 8], "little")
        if not _CHUNK_NAME.match(rest, at) or end > len(rest):
            return _describe_stray(rest[at:])
        at = end


def _describe_stray(rest: bytes) -> str:
    """Tags and padding may follow the audio. Much else is likely to be more audio."""
    stray = rest[skip_id3(rest) :].strip(b"\0")
    if len(stray) < _STRAY_BYTES or b"APETAGEX" in stray:
        return ""
    return f"{len(stray):,} bytes follow the length that its header states"


def _check_mp3(data: bytes, at: int) -> str:
    if not (first := mp3_frame(data, at)):
        return ""
    if not (tag := mp3_tag(data, at, first)):  # every frame is decoded, but at the first's rate
        late = _find_mp3_frames(data, max(at, len(data) - 2 * _STRAY_BYTES))
        if late and _mp3_rate(data, late) != _mp3_rate(data, at):
            raise DataError(f"the MP3 stream changes its rate midway; {_WITH_FFMPEG}")
        return ""
    frames, size = (int.from_bytes(data[n : n + 4], "big") for n in (tag + 8, tag + 12))
    states_size = data[tag + 7] & 2
    if states_size and at + size >= len(data):  # the usual case, which needs no walk
        return ""
    if not frames or not (end := _after_mp3_frames(data, at + first.size, frames)):
        return ""
    if _find_mp3_frames(data, end):
        raise _joined(_WITH_FFMPEG)
    return _describe_stray(data[end:])


def _mp3_rate(data: bytes, at: int) -> tuple[int, int]:
    """The bits of a frame's header that give its version and its rate."""
    return data[at + 1] & 0x18, data[at + 2] & 0x0C


def _after_mp3_frames(data: bytes, at: int, count: int) -> int | None:
    for _ in range(count):
        if not (frame := mp3_frame(data, at)):
            return None
        at += frame.size
    return at


def _find_mp3_frames(data: bytes, start: int) -> int | None:
    places = (found.start() for found in _MP3_SYNC.finditer(data, start))
    return next((at for at in places if _after_mp3_frames(data, at, _MP3_RUN)), None)


def _check_ogg(data: bytes) -> str:
    at = 0
    while data.startswith(b"OggS\0\2", at) and (page := ogg_page(data, at)):
        at = page.end  # streams that play together, all begin here
    decodes_only_first = data.startswith((b"OpusHead", b"\1vorbis"), 28)  # ffmpeg gets the others
    while decodes_only_first and (at := data.find(b"OggS\0\2", at + 1)) > 0:
        if intact_ogg_page(data, at):
            raise _joined(_WITH_FFMPEG)
    at = data.rfind(b"OggS\0")
    last = intact_ogg_page(data, at)
    if not last:  # `decode` refuses a file that is cut within a page
        return ""
    if last.is_last:
        return _describe_stray(data[last.end :])
    if _is_full(data, last, before=ogg_page(data, data.rfind(b"OggS\0", 0, at))):
        raise cut_short("its Ogg stream breaks off before the page that would end it")
    return "its Ogg stream has no end mark, as if it was cut or recorded live"


def _is_full(data: bytes, page: OggPage, before: OggPage | None) -> bool:
    """Whether more was to follow. Writers of files close a page at 1 s, 4 kB or 255 segments.

    Some recorders never mark the end, but their pages, or at least the last, are shorter.
    """
    is_vorbis = data[28:35] == b"\1vorbis"
    rate = int.from_bytes(data[40:44], "little") if is_vorbis else 48000
    lasts_a_second = before is not None and page.granule - before.granule >= 0.9 * rate
    ends_in_a_packet = page.segments.endswith(b"\xff")
    is_large = page.end - page.body >= 4096 or len(page.segments) == 255
    return lasts_a_second or ends_in_a_packet or is_large
