"""Opus decoded by libopus itself, straight to a lower rate and to mono where those are wanted.

The libopus inside libsndfile's wheel is a slow build, and libsndfile offers neither shortcut.
PyAV's wheel has a fast build, which is loaded here without importing PyAV and all of FFmpeg.
"""

import ctypes
import functools
import importlib.util
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from streamload.audio.codecs.ogg_opus import CLOCK, AudioPage, audio_pages, opus_head, packet_ticks

_LONGEST_PACKET = 5760  # ticks
# libopus offers 8 and 12 kHz too, but gets up to 6 dB further from the original than soxr does.
_CLEAN_RATES = (16000, 24000)
_SET_PHASE_INVERSION_DISABLED = 4046
_LEAD = CLOCK // 2  # ticks that are decoded before the first that is wanted


class Decoded(NamedTuple):
    samples: np.ndarray  # (frames, channels), float32
    reduction: int  # the stored rate over the rate of the samples


@functools.cache
def library() -> ctypes.CDLL | None:
    """The libopus of PyAV's wheel, or else the system's, which conda's PyAV uses."""
    pyav = importlib.util.find_spec("av")
    bundled = Path(pyav.origin).parents[1].glob("av.libs/libopus*") if pyav and pyav.origin else ()
    try:
        return ctypes.CDLL(str(next(iter(bundled), "libopus.so.0")))
    except OSError:
        return None


def decode_opus(
    data: bytes, start: int, frames: int, most_reduction: float = 1, wants_mono: bool = False
) -> Decoded | None:
    """A stretch, counted at the stored rate. None leaves the data to libsndfile.

    The rate is lowered as far as `most_reduction` allows, while the stretch still starts on a
    sample. From 48 kHz with a most of 3, the start 600 gives 16 kHz, and 602 gives 24 kHz.
    """
    if not (head := opus_head(data)) or not head.is_one_stream or not (opus := library()):
        return None
    first = head.pre_skip * head.rate // CLOCK + start
    factors = [head.rate // rate for rate in _CLEAN_RATES if head.rate % rate == 0]
    reduction = max((f for f in factors if f <= most_reduction and first % f == 0), default=1)
    rate, channels = head.rate // reduction, 1 if wants_mono else head.channels
    ticks_a_frame = CLOCK // rate
    first, frames = first // reduction, -(-frames // reduction)

    packets, skipped = _after(audio_pages(data, head), first * ticks_a_frame - _LEAD)
    first -= skipped // ticks_a_frame
    if first * ticks_a_frame > _LEAD + _LONGEST_PACKET:  # the stream ends before the stretch
        return None

    state = ctypes.create_string_buffer(opus.opus_decoder_get_size(channels))
    if opus.opus_decoder_init(state, rate, channels) != 0:
        return None
    # Mono is then the mean of the two channels, as it is when they are decoded first.
    opus.opus_decoder_ctl(state, _SET_PHASE_INVERSION_DISABLED, 0)
    room = _LONGEST_PACKET // ticks_a_frame  # the most that one call may write
    samples = np.empty((first + frames + room, channels), np.float32)
    memory, frame_bytes, done = ctypes.c_char.from_buffer(samples.data), 4 * channels, 0
    for packet in packets:
        place = ctypes.byref(memory, done * frame_bytes)
        if (got := opus.opus_decode_float(state, packet, len(packet), place, room, 0)) <= 0:
            return None
        if (done := done + got) >= first + frames:
            samples = samples[first : first + frames]
            if head.gain_db:
                samples *= np.float32(10 ** (head.gain_db / 20))
            return Decoded(samples, reduction)
    return None


def _after(pages: Iterator[AudioPage], ticks: int) -> tuple[Iterator[bytes], int]:
    """The packets from the one that holds this time on, and the ticks of those before it."""
    packets, skipped = itertools.chain.from_iterable(page.packets for page in pages), 0
    for packet in packets:
        if skipped + (length := packet_ticks(packet)) > ticks:
            return itertools.chain([packet], packets), skipped
        skipped += length
    return packets, skipped
