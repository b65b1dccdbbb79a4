import kaldiio
import numpy as np
import pytest
from support.formats import RATE, encoded, features, holds, noise, put, read, sound

from streamload.errors import DataError


def pcm(samples):
    return (samples[:, 0] * 32768).astype(np.int16)


def test_segments_agree_with_kaldiio(tmp_path):
    for n in range(2):
        put(tmp_path / f"my audio/{n}.wav", noise(n, 1))
    scp = put(tmp_path / "wav.scp", "".join(f"r{n} {tmp_path}/my audio/{n}.wav\n" for n in range(2)))
    segments = put(tmp_path / "segments", "b r1 0.25 0.5\na r0 0.5 -1\nc r0 0.75 1.3\n")
    put(tmp_path / "text", "\ufeffc\ta\tb \r\n\r\na\r\nb  één\r\n")
    put(tmp_path / "utt2spk", "a s1\nb s2\nc s1\n".encode("utf-16"))
    put(tmp_path / "spk2gender", "s1 f\ns2 m\n")
    records, expected = read(tmp_path), kaldiio.load_scp(str(scp), segments=str(segments))
    assert [(record.id, record.text) for record in records] == [("b", "één"), ("a", ""), ("c", "a\tb")]
    assert records[0].meta == {"speaker": "s2", "gender": "m"}
    for record in records:
        assert np.array_equal(pcm(sound(record).samples), expected[record.id][1])


def test_channels_and_faulty_lines(tmp_path):
    put(tmp_path / "r.wav", stereo := noise(0, 1, 2))
    put(tmp_path / "wav.scp", "r r.wav\n")
    put(tmp_path / "segments", "a r 0 0.5 1\nb gone 0 1\nc r 0\nd r 0 1\ne r 0 1\nf r x 1\n")
    put(tmp_path / "text", "a A\nb B\nc C\ne one\ne two\nf F\nz Z\n")
    first, *faulty = read(tmp_path / "wav.scp")
    assert holds(first, stereo[:8000, 1:])
    causes = ["no line in wav.scp", "start end", "no line in text", "lines 4 and 5", "not a number", "not in segments"]
    assert all(cause in record.problem for record, cause in zip(faulty, causes, strict=True))
    assert faulty[-1].where.endswith("text:7")


def test_commands_run_only_when_allowed(tmp_path):
    wav = put(tmp_path / "a.wav", noise(0))
    put(tmp_path / "wav.scp", f"a cat {wav} |\nb cat {wav} {tmp_path}/gone.wav | cat |\n")
    with pytest.raises(DataError, match=r"wav.scp:1: .*--allow-shell"):
        read(tmp_path)
    good, bad = read(tmp_path, allow_shell=True)
    assert holds(good, noise(0))
    with pytest.raises(DataError, match=r"status 1: .*gone\.wav"):
        sound(bad)


@pytest.mark.parametrize("function", [None, "soundfile"])
def test_audio_in_archives(tmp_path, function):
    clips = {f"u{n}": (RATE, pcm(noise(n))) for n in range(3)}
    kaldiio.save_ark(str(tmp_path / "a.ark"), clips, scp=str(tmp_path / "wav.scp"), write_function=function)
    assert [holds(record, noise(n)) for n, record in enumerate(read(tmp_path))] == [True] * 3


def test_unframed_flac_in_an_archive(tmp_path):
    put(tmp_path / "a.ark", b"a " + encoded(noise(0), "FLAC") + b"b " + encoded(noise(1), "FLAC"))
    put(tmp_path / "wav.scp", "a a.ark:2\n")
    (record,) = read(tmp_path)
    assert holds(record, noise(0)) and sound(record).original is None


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("f4", {}),
        ("f8", {}),
        ("f4", {"write_function": "numpy"}),
        *(("f4", {"compression_method": n}) for n in (2, 3, 5)),
    ],
)
def test_features_agree_with_kaldiio(tmp_path, dtype, options):
    matrices = {f"u{n}": np.random.default_rng(n).normal(size=(20 + n, 8)).astype(dtype) for n in range(3)}
    scp = tmp_path / "feats.scp"
    kaldiio.save_ark(str(tmp_path / "f.ark"), matrices, scp=str(scp), **options)
    put(scp, "{}\n{}[2:9]\n{}[0:4,1:3]\n".format(*scp.read_text().splitlines()))
    put(tmp_path / "frame_shift", "0.02\n")
    expected = kaldiio.load_scp(str(scp))
    for record, shape in zip(read(tmp_path), [(20, 8), (8, 8), (5, 3)], strict=True):
        matrix, blob = features(record)
        assert (matrix.shape, matrix.dtype, blob, record.features.frame_shift) == (shape, np.float32, None, 0.02)
        assert np.array_equal(matrix, expected[record.id].astype(np.float32))


@pytest.mark.parametrize(("function", "load"), [("pickle", sound), ("pickle", features), ("numpy", features)])
def test_pickles_are_never_loaded(tmp_path, function, load):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    scp = tmp_path / ("wav.scp" if load is sound else "feats.scp")
    kaldiio.save_ark(str(tmp_path / "a.ark"), {"u": np.array([[Trap()]])}, scp=str(scp), write_function=function)
    with pytest.raises(DataError, match="pickle"):
        load(read(tmp_path)[0])
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\0BFM \4\5\0\0\0\4\5\0\0\0abcd", "cut"),
        (b"\0BFM \4\0\0\0\x7f\4\0\0\0\x7f", "limit"),
        (b"", "end of the file"),
    ],
)
def test_damaged_archives(tmp_path, content, message):
    put(tmp_path / "f.ark", b"u " + content)
    put(tmp_path / "feats.scp", "u f.ark:2\n")
    with pytest.raises(DataError, match=rf"f\.ark:2: .*{message}"):
        features(read(tmp_path)[0])
