"""The compiled FLAC decoder, against libFLAC."""

import io
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import soundfile
from support import flac
from support.sets import RATE, ROOT

from streamload import DataError
from streamload.audio.codecs import decode
from streamload.audio.codecs.seeking import excerpt, seek_points

flac_kernel = pytest.importorskip("streamload.audio.codecs.flac_kernel")


def by_libflac(data):
    return soundfile.read(io.BytesIO(data), dtype="float32", always_2d=True)[0]


def by_kernel(data, start, frames, channels=1):
    """What both forms of the kernel give, or None if they decline. They must leave the rows around it alone."""
    results = []
    for wants_avx2 in (False, True):
        out = np.full((frames + 2, channels), np.nan, np.float32)
        is_done = flac_kernel.decode_into(data, start, out[1:-1], channels, wants_avx2)
        assert np.isnan(out[[0, -1]]).all()
        results.append(out[1:-1] if is_done else None)
    assert np.array_equal(*results)
    return results[0]


def written(samples, subtype="PCM_16"):
    file = io.BytesIO()
    soundfile.write(file, samples, RATE, subtype, format="FLAC")
    return file.getvalue()


@pytest.mark.parametrize(
    ("encoder", "streams", "longest"),
    [
        (flac.by_soundfile, 60, 50_000),
        (flac.by_flac, 60, 70_000),
        (flac.by_ffmpeg, 16, 30_000),
        (flac.by_hand, 40, 3000),
    ],
)
def test_every_bit_is_libflacs(encoder, streams, longest):
    if encoder is flac.by_flac and not shutil.which("flac"):
        pytest.skip("needs the flac program")
    declined = 0
    for seed in range(streams):
        rng = np.random.default_rng(seed)
        frames, channels = int(longest ** rng.uniform(0.6, 1)), 1 + seed % 2
        samples = flac.signal(rng, frames, channels)
        data = encoder(rng, samples)
        expected = by_libflac(data)
        assert np.array_equal(expected * 32768, samples), seed
        whole = np.empty_like(expected)
        decode.decode_into(data, 0, whole)
        assert np.array_equal(whole, expected), seed
        if by_kernel(data, 0, frames, channels) is None:
            declined += 1
            continue
        for start, stop in [(0, frames), (frames - 1, frames), *np.sort(rng.integers(frames, size=(4, 2))).tolist()]:
            assert np.array_equal(by_kernel(data, start, stop - start, channels), expected[start:stop]), seed
        assert by_kernel(data, 1, frames, channels) is None
    # Random weights make sums beyond 32 bits, which the kernel leaves to the library.
    assert declined <= (streams // 2 if encoder is flac.by_hand else 0)


@pytest.mark.parametrize("channels", [1, 2])
def test_excerpts_from_seek_points(channels):
    rng = np.random.default_rng(0)
    samples = rng.normal(0, 300, (600_000, channels)).astype(np.int16)  # frames past 127 have longer numbers
    data = written(samples)
    found = seek_points(data, RATE, 1 << 15)
    points = list(found.points)
    assert len(points) > 15
    for (offset, first), (end, stop) in zip(points, points[2:]):
        part = by_kernel(excerpt(found.head, [data[offset:end]]), 5000, stop - first - 5000, channels)
        assert np.array_equal(part * 32768, samples[first + 5000 : stop])


@pytest.mark.parametrize(("subtype", "channels"), [("PCM_24", 1), ("PCM_S8", 2), ("PCM_16", 3)])
def test_other_streams_go_to_the_library(subtype, channels):
    data = written(np.random.default_rng(0).uniform(-0.5, 0.5, (9000, channels)), subtype)
    assert all(by_kernel(data, 0, 9000, asked) is None for asked in (1, 2, 3))
    out = np.empty((4000, channels), np.float32)
    decode.decode_into(data, 5000, out)
    assert np.array_equal(out, by_libflac(data)[5000:])


@pytest.mark.parametrize("channels", [1, 2])
def test_any_flipped_bit_or_cut_is_declined(channels):
    rng = np.random.default_rng(1)
    data = flac.by_hand(rng, rng.normal(0, 30, (170, channels)).astype(np.int16), block=64)
    assert by_kernel(data, 0, 170, channels) is not None
    assert by_kernel(data, 0, 170, 3 - channels) is None
    for bit in range(8 * 42, 8 * len(data)):
        damaged = bytearray(data)
        damaged[bit // 8] ^= 1 << bit % 8
        assert by_kernel(damaged, 0, 170, channels) is None, bit
    for size in range(len(data)):
        assert by_kernel(data[:size], 0, 170, channels) is None, size


def test_sound_frames_that_are_wrong_together_are_declined():
    rng = np.random.default_rng(0)
    data = written(rng.normal(0, 300, 20_000).astype(np.int16))
    offsets = [offset for offset, _ in seek_points(data, RATE, 1).points]
    without_a_frame = data[: offsets[1]] + data[offsets[2] :]
    assert by_kernel(without_a_frame, 0, 10_000) is None
    with pytest.raises(DataError, match="of 20000 frames decode"):
        decode.decode_into(without_a_frame, 0, np.empty(20_000, np.float32))
    beyond_16_bits = flac.by_hand(rng, np.full((2000, 1), 32767), error=1)
    assert by_kernel(beyond_16_bits, 0, 2000) is None


def test_threads_share_nothing():
    rng = np.random.default_rng(0)
    signals = [flac.signal(rng, 60_000, 1) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda data: by_kernel(data, 0, 60_000), [written(one) for one in signals] * 10))
    assert all(np.array_equal(result * 32768, signals[n % 4]) for n, result in enumerate(results))


def test_without_the_kernel_the_library_decodes(tmp_path):
    shutil.copytree(ROOT / "streamload", tmp_path / "streamload", ignore=shutil.ignore_patterns("*.so"))
    (tmp_path / "streamload/audio/codecs/flac_kernel.so").write_text("no library")
    (tmp_path / "a.flac").write_bytes(written(np.arange(5000, dtype=np.int16)))
    code = "import numpy; from streamload.audio.codecs import decode; out = numpy.empty(1, 'f')"
    code += "; decode.decode_into(open('a.flac', 'rb').read(), 4500, out); print(decode.FLAC_DECODER, out * 32768)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, timeout=60) == b"miniaudio [4500.]\n"
