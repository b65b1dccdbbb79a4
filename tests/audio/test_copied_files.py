"""Whatever `convert` and `index` accept serves every way of loading a stretch of it."""

import io
import subprocess
import tarfile

import numpy as np
import pytest
import soundfile
from support.sets import loader, signal

import streamload
from streamload import Chunks, Fbank, SpeedPerturb

RATE = 8000


def every_encoding(samples):
    """Files by name, in each container, subtype and byte order that libsndfile writes."""
    files = {}
    for container in sorted(soundfile.available_formats().keys() - {"RAW", "SD2", "XI"}):  # these state no rate
        for subtype in soundfile.available_subtypes(container):
            for endian in ("FILE", "BIG"):
                file = io.BytesIO()
                try:
                    soundfile.write(file, samples, RATE, subtype, endian, container)
                except (ValueError, soundfile.LibsndfileError):
                    continue
                files[f"{container}-{subtype}-{endian}"] = file.getvalue()
    return files


def indexed(files, folder):
    """A set whose members are these very bytes, as in any set that has copied them."""
    with tarfile.open(folder / "files.tar", "w") as tar:
        for name, data in files.items():
            member = tarfile.TarInfo(f"{name}.wav")
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    streamload.index(folder / "files.tar", folder / "set", jobs=1)
    return folder / "set"


def converted(files, folder):
    streamload.convert([{"id": name, "audio": data} for name, data in files.items()], folder / "set", jobs=1)
    return folder / "set"


def rows(source, **options):
    for batch in loader(source, **options):
        for id, meta, audio, length in zip(batch["id"], batch["meta"], batch["audio"], batch["audio_lens"]):
            yield id, meta, audio[:length].numpy()


def assert_stretches_match_the_whole(shards, names):
    whole = {id: audio.copy() for id, _, audio in rows(shards)}
    assert whole.keys() == set(names)
    crops, chunks = list(rows(shards, crop=0.5)), list(rows(shards, chunks=Chunks(0.5, step=0.7)))
    assert len(crops) == len(whole) and len(chunks) > 3 * len(whole)
    for id, meta, audio in crops + chunks:
        expected = whole[meta.get("recording", id)][round(meta["start"] * RATE) :][: RATE // 2]
        assert np.abs(audio - expected).max() < 1e-6, id
    options = {"crop": 0.5, "sample_rate": 16000, "features": Fbank(), "transforms": [SpeedPerturb()]}
    assert sum(len(batch["id"]) for batch in loader(shards, **options)) == len(whole)


@pytest.mark.parametrize("make", [converted, indexed])
def test_every_encoding_that_libsndfile_writes_is_cropped_and_chunked(tmp_path, make):
    files = every_encoding(signal("a", 3, RATE))
    assert {"WAV-GSM610-FILE", "WAV-G721_32-FILE", "WAV-NMS_ADPCM_16-FILE"} < files.keys()
    assert_stretches_match_the_whole(make(files, tmp_path), files)


@pytest.mark.parametrize("codec", ["libmp3lame", "libgsm_ms", "adpcm_ms"])
def test_compressed_wavs_from_ffmpeg_are_cropped_and_streamed(tmp_path, ffmpeg, codec):
    soundfile.write(tmp_path / "in.wav", signal("a", 7, RATE), RATE)
    subprocess.run([ffmpeg, "-v", "error", "-i", tmp_path / "in.wav", "-c:a", codec, tmp_path / "a.wav"], check=True)
    shards = indexed({"a": (tmp_path / "a.wav").read_bytes()}, tmp_path)
    assert_stretches_match_the_whole(shards, ["a"])
    ((_, _, streamed),) = rows(tmp_path / "files.tar", sample_rate=RATE)
    assert np.array_equal(streamed, streamload.ShardSet(shards)["a"]["audio"].ravel())
