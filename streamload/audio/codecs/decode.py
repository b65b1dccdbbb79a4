"""Encoded bytes to float32 samples. The codec is told from the content, never from a name."""

import io
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec
import numpy as np
import soundfile
from miniaudio import ffi, lib

from streamload.audio.codecs.headers import flac_info, skip_id3
from streamload.audio.codecs.libopus import decode_opus
from streamload.audio.codecs.ogg_opus import with_even_timestamps
from streamload.audio.codecs.seeking import excerpt_from
from streamload.audio.codecs.truncation import check_not_cut, check_one_flac_stream, cut_short
from streamload.audio.codecs.wav import parse_wav, with_true_sizes
from streamload.errors import DataError
from streamload.limits import MAX_DECODED_SECONDS, MAX_DECODED_VALUES

try:
    from streamload.audio.codecs import flac_kernel

    FLAC_DECODER = "avx2" if flac_kernel.HAS_AVX2 else "baseline"
except ImportError:
    FLAC_DECODER = "miniaudio"

_SCALE = np.float32(1 / 32768)
_BLOCK_VALUES = 1 << 20
_KEEP_VALUES = 1 << 26  # audio of unknown length is counted before more than this is kept
# An index of format 1 or 2 may count a stream's pre-skip as audio, if its timestamps start late.
_MOST_OPUS_SHORTFALL = 0.007  # seconds
_BITS = {"PCM_24": 24, "PCM_32": 32, "FLOAT": 32, "DOUBLE": 32}
# libsndfile cannot seek in GSM, G.721 or NMS ADPCM, and in MP3 it lands on other samples.
_EXACT_IN_WAV = ("PCM_", "FLOAT", "DOUBLE", "ULAW", "ALAW", "IMA_ADPCM", "MS_ADPCM")
_SUFFIXES = {"WAV": "wav", "WAVEX": "wav", "MP3": "mp3", "OGG": "ogg", "FLAC": "flac"}


class UnknownCodec(DataError):
    """None of the built-in decoders opens these bytes."""

    def in_a_tar(self) -> DataError:
        return DataError(
            f"{self}; formats such as webm and m4a are read only by `streamload convert`"
        )


@dataclass(frozen=True)
class Sound:
    samples: np.ndarray  # (frames, channels), float32
    rate: int
    bits: int = 16  # the depth that loses nothing when the samples are stored again; 32 is float
    original: tuple[str, bytes] | None = None  # (suffix, bytes) of a file that may be copied


class _Decoder(msgspec.Struct):
    rate: int
    channels: int
    frames: int | None  # as the header states them, if it does
    bits: int
    suffix: str | None  # None if the file should not be copied as it is
    is_exact: bool  # whether `seek` reaches any frame exactly, and `frames` can be relied on
    read: Callable[[np.ndarray], int]
    seek: Callable[[int], object]
    close: Callable[[], object]

    def __enter__(self) -> "_Decoder":
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self.close()
        if isinstance(error, soundfile.LibsndfileError):
            raise DataError(f"the audio is damaged: {error.error_string.rstrip('.')}") from None


def decode(data: bytes) -> Sound:
    """Decode a whole file, at its true length."""
    check_not_cut(data)
    if data[:4] == b"fLaC":
        check_one_flac_stream(data)
    with _open(data) as decoder:
        stated = decoder.frames
        if stated is None:
            samples = _read_to_end(decoder)
        else:
            check_length(stated, decoder.rate, decoder.channels)
            samples = np.empty((stated, decoder.channels), np.float32)
            samples = samples[: decoder.read(samples)]
            if len(samples) < stated and decoder.suffix == "flac":
                raise DataError(
                    f"the FLAC stream is cut or damaged: {len(samples)} of {stated} frames decode"
                )
            if len(samples) < stated - decoder.rate // 4:  # more than a codec's delay explains
                raise cut_short(f"{len(samples):,} of its {stated:,} frames decode")
    if not len(samples):
        raise DataError("the audio holds no samples")
    if decoder.bits == 32 and not np.isfinite(samples).all():
        raise DataError("the audio holds NaN or infinite samples")
    original = (decoder.suffix, data) if decoder.suffix else None
    return Sound(samples, decoder.rate, decoder.bits, original)


def decode_into(data: bytes, start: int, out: np.ndarray) -> None:
    """Fill `out`, contiguous float32 of (frames,) or (frames, channels), from frame `start` on.

    miniaudio passes over a damaged FLAC frame in silence, so check the bytes' CRC first.
    """
    channels = out.shape[1] if out.ndim == 2 else 1
    is_for_kernel = FLAC_DECODER != "miniaudio" and data.startswith(b"fLaC")
    if is_for_kernel and flac_kernel.decode_into(data, start, out, channels, True):
        return
    wav, skipped = parse_wav(data), start * channels
    if wav and wav.pcm16 and wav.channels == channels and 2 * (skipped + out.size) <= wav.size:
        pcm = np.frombuffer(data, "<i2", out.size, wav.offset + 2 * skipped)
        np.multiply(pcm, _SCALE, out=out.reshape(-1))
        return
    if (opus := decode_opus(data, start, len(out))) and opus.samples.size == out.size:
        out[...] = opus.samples.reshape(out.shape)
        return
    with ExitStack() as stack:
        decoder = stack.enter_context(_open(data))
        if decoder.channels != channels:
            raise DataError(
                f"the audio has {decoder.channels} channels where {channels} were expected"
            )
        if start and decoder.is_exact:
            decoder.seek(start)
        elif start:
            if decoder.suffix in ("mp3", "opus"):
                rest, start = excerpt_from(data, decoder.rate, start)
                decoder = stack.enter_context(_open(rest))
            _skip(decoder, start)
        got = decoder.read(out.reshape(-1, channels))
    if decoder.suffix == "opus" and len(out) - got <= decoder.rate * _MOST_OPUS_SHORTFALL:
        out[got:] = 0
    elif got != len(out):
        raise DataError(f"only {got} of {len(out)} frames decode")


def audio_info(data: bytes) -> tuple[int, int, int]:
    """(frames, rate, channels), decoding only where the header cannot be relied on."""
    check_not_cut(data)
    with _open(data) as decoder:
        if decoder.frames and decoder.is_exact:
            check_length(decoder.frames, decoder.rate, decoder.channels)
            return decoder.frames, decoder.rate, decoder.channels
    sound = decode(data)
    return len(sound.samples), sound.rate, sound.samples.shape[1]


def depth_of(data: bytes) -> int:
    """A file's `Sound.bits`, from its header."""
    with _open(data) as decoder:
        return decoder.bits


def check_length(frames: int, rate: int, channels: int) -> None:
    if frames > MAX_DECODED_SECONDS * rate or frames * channels > MAX_DECODED_VALUES:
        raise DataError(
            f"the audio is longer than the limit of {MAX_DECODED_SECONDS // 3600} hours or "
            f"{MAX_DECODED_VALUES:,} samples over all channels; split the recording"
        )


def _skip(decoder: _Decoder, frames: int) -> None:
    block = np.empty((min(frames, _BLOCK_VALUES // decoder.channels), decoder.channels), np.float32)
    while frames and (got := decoder.read(block[:frames])):
        frames -= got


def _read_to_end(decoder: _Decoder) -> np.ndarray:
    blocks, frames = [], 0
    while True:
        block = np.empty((_BLOCK_VALUES // decoder.channels, decoder.channels), np.float32)
        got = decoder.read(block)
        frames += got
        check_length(frames, decoder.rate, decoder.channels)
        kept = frames * decoder.channels <= _KEEP_VALUES
        if kept:
            blocks.append(block[:got])
        if got < len(block):
            break
    if kept:
        return np.concatenate(blocks)
    decoder.seek(0)
    samples = np.empty((frames, decoder.channels), np.float32)
    return samples[: decoder.read(samples)]


def _open(data: bytes) -> _Decoder:
    if not data:
        raise DataError("the audio file is empty")
    if data[:4] == b"fLaC" and len(data) >= 42:
        _, bits, frames = flac_info(data)
        depth = 16 if bits <= 16 else 24 if bits <= 24 else 32
        suffix = "flac" if frames else None
        return _miniaudio(data, lib.ma_encoding_format_flac, suffix, frames or None, depth)
    if _is_untagged_mp3(data):  # libsndfile would stop at its own estimate of the length
        return _miniaudio(data, lib.ma_encoding_format_mp3, "mp3", frames=None, bits=16)
    return _libsndfile(data)


def _is_untagged_mp3(data: bytes) -> bool:
    at = skip_id3(data)
    head = data[at : at + 4096].lstrip(b"\0")[:48]
    layer3 = len(head) > 4 and head[0] == 0xFF and head[1] & 0xE6 == 0xE2
    return layer3 and b"Xing" not in head and b"Info" not in head


def _miniaudio(
    data: bytes, codec: int, suffix: str | None, frames: int | None, bits: int
) -> _Decoder:
    """The decoder reads `data` in place, so the caller keeps that alive."""
    config = lib.ma_decoder_config_init(lib.ma_format_f32, 0, 0)
    config.encodingFormat = codec
    handle, count = ffi.new("ma_decoder *"), ffi.new("ma_uint64 *")
    if lib.ma_decoder_init_memory(data, len(data), ffi.addressof(config), handle) != lib.MA_SUCCESS:
        raise UnknownCodec("the audio cannot be decoded: its header is damaged")

    def read(out: np.ndarray) -> int:
        room = ffi.from_buffer(out, require_writable=True)
        lib.ma_decoder_read_pcm_frames(handle, room, len(out), count)
        return count[0]

    def seek(frame: int) -> None:
        if lib.ma_decoder_seek_to_pcm_frame(handle, frame) != lib.MA_SUCCESS:
            raise DataError(f"the audio has no frame {frame}")

    return _Decoder(
        rate=handle.outputSampleRate,
        channels=handle.outputChannels,
        frames=frames,
        bits=bits,
        suffix=suffix,
        is_exact=suffix == "flac",
        read=read,
        seek=seek,
        close=partial(lib.ma_decoder_uninit, handle),
    )


class _SoundFile(soundfile.SoundFile):
    def seekable(self) -> bool:
        """soundfile would seek after every read, which in Opus decodes a stretch once more."""
        return False


def _libsndfile(data: bytes) -> _Decoder:
    wav = parse_wav(data)
    mended = wav is not None and wav.size != wav.stated
    data = with_true_sizes(data, wav) if wav and mended else with_even_timestamps(data)
    try:
        file = _SoundFile(io.BytesIO(data))
    except soundfile.LibsndfileError as error:
        cause = error.error_string.rstrip(".")
        raise UnknownCodec(f"the audio cannot be decoded: {cause}") from None
    suffix = "opus" if file.subtype == "OPUS" else _SUFFIXES.get(file.format)
    return _Decoder(
        rate=file.samplerate,
        channels=file.channels,
        frames=file.frames if file.frames < 1 << 60 else None,
        bits=_BITS.get(file.subtype, 16),
        suffix=None if mended else suffix,
        is_exact=suffix == "wav" and file.subtype.startswith(_EXACT_IN_WAV) and not mended,
        read=lambda out: len(file.read(out=out)),
        seek=file.seek,
        close=file.close,
    )
