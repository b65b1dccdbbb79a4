"""Samples to the bytes that a shard stores."""

import io
import struct

import numpy as np
import soundfile

from streamload.audio.codecs import ogg_opus
from streamload.audio.codecs.decode import Sound
from streamload.audio.codecs.headers import ogg_page, seal_ogg_page
from streamload.errors import DataError


def encode_audio(sound: Sound, codec: str) -> tuple[str, bytes]:
    """(suffix, bytes) for `codec`: copy, flac, wav or opus.

    A file that is already in that form stays as it is.
    """
    if sound.original and codec in ("copy", sound.original[0]):
        return sound.original
    samples, bits = sound.samples, sound.bits
    if bits == 32 and not (samples * 32768 % 1).any() and samples.min() >= -1 and samples.max() < 1:
        bits = 16  # float files often hold 16-bit audio
    # Float audio beyond ±1 fits no integer format.
    if bits == 32 and (codec in ("copy", "wav") or np.abs(samples).max() > 1):
        return "wav", float_wav(samples, sound.rate)
    if codec == "opus":
        if sound.rate not in ogg_opus.RATES:
            raise DataError(
                f"Opus cannot store {sound.rate} Hz; "
                f"pass --sample-rate with one of {ogg_opus.RATES}"
            )
        ogg = _write(np.clip(samples, -1, 1), sound.rate, "OGG", "OPUS")
        return "opus", _with_fixed_serial(ogg)
    bits = min(bits, 24)
    top = 1 << bits - 1
    whole = np.clip(np.rint(samples * np.float32(top)), -top, top - 1)
    pcm = whole.astype(np.int16) if bits == 16 else whole.astype(np.int32) << 8
    # FLAC holds up to 8 channels.
    suffix = "wav" if codec == "wav" or samples.shape[1] > 8 else "flac"
    return suffix, _write(pcm, sound.rate, suffix.upper(), f"PCM_{bits}")


def _write(samples: np.ndarray, rate: int, container: str, subtype: str) -> bytes:
    buffer = io.BytesIO()
    try:
        soundfile.write(buffer, samples, rate, subtype, format=container)
    except soundfile.LibsndfileError as error:
        cause = error.error_string
        raise DataError(f"the audio cannot be stored as {container}: {cause}") from None
    return buffer.getvalue()


def float_wav(samples: np.ndarray, rate: int) -> bytes:
    """libsndfile would add the time of day, and the same input must give the same bytes."""
    data, frame = samples.astype("<f4").tobytes(), 4 * samples.shape[1]
    if len(data) >= (1 << 32) - 36:
        raise DataError("the audio is too long for a WAV file; split the recording")
    layout = struct.pack("<IHHIIHH", 16, 3, samples.shape[1], rate, rate * frame, frame, 32)
    riff = struct.pack("<4sI8s", b"RIFF", 36 + len(data), b"WAVEfmt ")
    return riff + layout + struct.pack("<4sI", b"data", len(data)) + data


def _with_fixed_serial(ogg: bytes) -> bytes:
    """libsndfile draws an Ogg stream's serial number from the clock, so each page is rewritten."""
    pages, at = [], 0
    while page := ogg_page(ogg, at):
        changed = bytearray(ogg[at : page.end])
        changed[14:18] = b"\1\0\0\0"
        pages.append(seal_ogg_page(changed))
        at = page.end
    return b"".join(pages)
