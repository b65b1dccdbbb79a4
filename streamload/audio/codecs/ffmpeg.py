"""ffmpeg as the decoder of last resort, at conversion only."""

import contextlib
import dataclasses
import shutil
import subprocess
import tempfile

from streamload.audio.codecs.decode import Sound, UnknownCodec, decode
from streamload.audio.codecs.ogg_opus import CLOCK, changed_head, opus_head, with_even_timestamps
from streamload.errors import DataError, NoRangeError
from streamload.limits import MAX_DECODED_SECONDS, MAX_MEMBER_BYTES

ONLY_FFMPEG = "only ffmpeg decodes this format, and a loader does not run it"
# Containers that hold their own audio. Playlists are left out: they would have ffmpeg open what the
# data names.
_CONTAINERS = (
    "mov,aac,nistsphere,shn,asf,matroska,ogg,wav,w64,flac,mp3,amr,ape,wv,ac3,aiff,au,caf,avi,flv,"
    "mpeg,mpegts"
)
_MAX_OUTPUT = MAX_MEMBER_BYTES - (1 << 24)
_COMMAND = "ffmpeg -nostdin -v error -xerror -threads 1 -protocol_whitelist file"
_LIMITS = f"-map 0:a:0 -t {MAX_DECODED_SECONDS + 1} -fs {_MAX_OUTPUT}"
_TO_WAV = "-af asetpts=N/SR/TB -c:a pcm_f32le -f wav"  # uneven timestamps are then no error
_TO_OGG = "-c:a copy -map_metadata -1 -fflags +bitexact -f opus"  # the same bytes each time
_MATROSKA = b"\x1a\x45\xdf\xa3"  # with which WebM starts too


def decode_any(data: bytes) -> Sound:
    """Like `decode`, with ffmpeg for what the built-in decoders cannot open."""
    try:
        return decode(data)
    except UnknownCodec as error:
        if not shutil.which("ffmpeg"):
            raise DataError(
                f"{error}; formats such as m4a and shorten need ffmpeg, which is not installed"
            ) from None
    sound = decode(_run_ffmpeg(data, _TO_WAV))
    if data.startswith(_MATROSKA) and b"A_OPUS" in data[: 1 << 16]:
        with contextlib.suppress(DataError):  # such as a gap in time; the samples then serve
            if len((copy := _copied_opus(data, len(sound.samples))).samples) == len(sound.samples):
                return copy
    bits = 16 if _fits_16_bits_or_is_lossy(sound) else 24
    is_beyond_full_scale = abs(sound.samples).max() > 1  # which only floats hold
    return dataclasses.replace(sound, bits=32 if is_beyond_full_scale else bits, original=None)


def _copied_opus(data: bytes, frames: int) -> Sound:
    """The same packets in Ogg, at the rate and length at which ffmpeg decodes them."""
    ogg = with_even_timestamps(_run_ffmpeg(data, _TO_OGG), most_ticks=frames)
    if not (head := opus_head(ogg)):
        raise DataError("the file holds no Opus")
    return decode(changed_head(ogg, head._replace(rate=CLOCK)) + ogg[head.end :])


def _run_ffmpeg(data: bytes, output_options: str) -> bytes:
    with tempfile.NamedTemporaryFile() as source, tempfile.TemporaryFile() as output:
        source.write(data)  # m4a cannot be read from a pipe
        source.flush()
        command = [*_COMMAND.split(), "-format_whitelist", _CONTAINERS, "-i", source.name]
        command += [*_LIMITS.split(), *output_options.split(), "-"]
        done = subprocess.run(command, stdout=output, stderr=subprocess.PIPE)
        if done.returncode and b"matches no streams" in done.stderr:
            raise DataError("the file has no audio track; mend the path, or leave the sample out")
        if done.returncode:
            log = done.stderr.decode(errors="replace").replace(f"{source.name}: ", "")
            cause = "".join(log.strip().splitlines()[-1:])
            raise DataError(f"neither libsndfile nor ffmpeg can decode the audio: {cause}")
        if output.tell() >= _MAX_OUTPUT:
            raise DataError(
                "the audio decodes to more than ffmpeg's limit of 4 GB; split the recording"
            )
        output.seek(0)
        return output.read()


def decode_natively(data: bytes) -> Sound:
    """Like `decode`, but sound audio that only ffmpeg opens is told apart from damage."""
    try:
        return decode(data)
    except UnknownCodec:
        decode_any(data)
    raise NoRangeError(ONLY_FFMPEG)


def _fits_16_bits_or_is_lossy(sound: Sound) -> bool:
    """Lossless audio lies on a grid of 16 or 24 bits. Lossy audio does not, and 16 serve it."""
    scaled = sound.samples * 32768
    return not (scaled % 1).any() or bool((scaled * 256 % 1).any())
