"""Stretches of long recordings: the right values, few bytes read, and every byte checked."""

import io
import shutil
import subprocess

import numpy as np
import pytest
import scipy.signal
import soundfile
from benchmarks.range_server import web_server
from support.sets import RATE, imprint, loader, make_shards, signal

import streamload
from streamload import Array, Audio, Chunks
from streamload.audio.augment import Room
from streamload.audio.codecs.decode import decode, decode_into
from streamload.audio.codecs.seeking import excerpt
from streamload.errors import DataError
from streamload.pipeline.transforms import sound_bank
from streamload.shards.format import seek_tables
from streamload.shards.format.index import LABELS, Payload
from streamload.shards.reader import SetReader
from streamload.storage.location import Location

SECONDS = 150
NAMES = ["utt0000", "utt0001"]


def voice(seconds, rate, channels):
    """Tones that glide and pause, so that lossy codecs vary their frames and any shift shows."""
    time = np.arange(round(seconds * rate))[:, None] / rate
    phase = 2 * np.pi * (200 * time + 30 * np.sin(time + np.arange(channels)))
    hiss = np.random.default_rng(0).normal(0, 0.01, phase.shape)
    return ((np.sin(phase) + np.sin(3 * phase)) / 4 + hiss) * (np.sin(2 * time) > -0.7)


def written(rate, channels, container, subtype, **options):
    soundfile.write(file := io.BytesIO(), voice(9, rate, channels), rate, subtype, format=container, **options)
    return file.getvalue()


def check_stretches(data, tolerance, monkeypatch, has_table=True):
    """From the whole file and from its blocks alike, a stretch is what decoding all of it gives."""
    monkeypatch.setattr(seek_tables, "LONG_MEMBER", 0)
    monkeypatch.setattr(seek_tables, "_BLOCK_BYTES", len(data) // 12)
    whole = decode(data)
    payload, frames = Payload(size=len(data), rate=whole.rate), whole.rate // 3
    table = seek_tables.make_table(data, payload)
    assert bool(table) == has_table
    for start in [1, *np.linspace(0, len(whole.samples) - frames, 9, dtype=int).tolist()]:
        direct, from_blocks = np.zeros((2, frames, whole.samples.shape[1]), np.float32)
        decode_into(data, start, direct)
        assert np.abs(direct - whole.samples[start : start + frames]).max() <= tolerance
        if table:
            head, blocks, within = table.excerpt(payload, start, frames)
            pieces = [data[block.offset : block.offset + block.size] for block in blocks]
            decode_into(excerpt(head, pieces), within, from_blocks)
            assert np.array_equal(from_blocks, direct) and sum(map(len, pieces)) < 0.7 * len(data)


@pytest.mark.parametrize(
    ("form", "tolerance", "has_table"),
    [
        ((16000, 1, "WAV", "PCM_16"), 0, True),
        ((8000, 3, "WAVEX", "PCM_24"), 0, True),
        ((8000, 2, "WAV", "FLOAT"), 0, True),
        ((8000, 1, "WAV", "ULAW"), 0, True),
        ((16000, 1, "FLAC", "PCM_16"), 0, True),
        ((11025, 2, "FLAC", "PCM_24"), 0, True),
        ((44100, 2, "MP3", "MPEG_LAYER_III"), 1e-6, True),
        ((16000, 1, "MP3", "MPEG_LAYER_III"), 1e-6, True),
        ((16000, 1, "OGG", "OPUS"), 1e-2, True),
        ((48000, 2, "OGG", "OPUS"), 1e-2, True),
        ((8000, 1, "WAV", "IMA_ADPCM"), 0, False),
        ((16000, 1, "OGG", "VORBIS"), 0, False),
    ],
    ids=str,
)
def test_a_stretch_equals_that_of_the_whole_file(form, tolerance, has_table, monkeypatch, capfd):
    check_stretches(written(*form), tolerance, monkeypatch, has_table)
    assert not capfd.readouterr().err


@pytest.mark.parametrize(
    ("suffix", "flags", "tolerance", "has_table"),
    [
        ("mp3", "-ar 48000 -b:a 32k", 1e-6, True),
        ("mp3", "-ar 8000 -ac 1 -b:a 16k", 1e-6, True),
        ("mp3", "-ar 22050 -q:a 9", 1e-6, True),
        ("mp3", "-write_xing 0", 0, False),
        ("opus", "-ac 1 -b:a 12k -frame_duration 60 -page_duration 100000", 1e-2, True),
        ("opus", "-ar 8000 -frame_duration 2.5", 1e-2, True),
        ("flac", "-frame_size 1000", 0, True),
    ],
)
def test_the_same_holds_for_files_from_ffmpeg(
    suffix, flags, tolerance, has_table, ffmpeg, tmp_path, monkeypatch, capfd
):
    source, file = written(16000, 2, "WAV", "PCM_16"), tmp_path / f"a.{suffix}"
    subprocess.run([ffmpeg, "-v", "error", "-i", "-", *flags.split(), file], input=source, check=True, timeout=60)
    check_stretches(file.read_bytes(), tolerance, monkeypatch, has_table)
    assert not capfd.readouterr().err


@pytest.fixture(scope="module")
def with_tables(tmp_path_factory):
    return make_shards(tmp_path_factory.mktemp("long"), [SECONDS] * 2, suffix="flac", shard_size=100)


@pytest.fixture(scope="module")
def without_tables(with_tables, tmp_path_factory):
    """The same set, with an index that ends after its labels as in format 1."""
    folder = shutil.copytree(with_tables, tmp_path_factory.mktemp("old") / "shards")
    last = first_shard(folder).index.payload(LABELS, 1)
    with open(folder / "shard-000000.idx", "r+b") as file:
        file.truncate(last.offset + last.size)
    return folder


def first_shard(folder):
    return SetReader(Location.of(folder)).shard(0)


def flip(file, at):
    data = bytearray(file.read_bytes())
    data[at] ^= 1
    file.write_bytes(data)


def check_audio(batches):
    originals, count = {name: signal(name, SECONDS) for name in NAMES}, 0
    for batch in batches:
        for name, meta, audio in zip(batch["id"], batch["meta"], batch["audio"].numpy()):
            start = round(meta["start"] * RATE)
            assert np.array_equal(audio, originals[name.partition("@")[0]][start : start + len(audio)])
            count += 1
    return count


def test_a_crop_reads_little_of_a_long_recording(with_tables, without_tables, tmp_path):
    """The tables last through relabel, and index makes them for a set that has none."""
    streamload.relabel(with_tables, tmp_path / "relabelled", lambda sample: sample)
    streamload.index(without_tables / "shard-000000.tar", tmp_path / "indexed", jobs=1)
    for made in ("relabelled", "indexed"):
        assert first_shard(tmp_path / made).stored_seek_tables() == first_shard(with_tables).stored_seek_tables()
    with web_server(with_tables) as server:
        assert check_audio(loader(server.url, crop=2.0)) == 2
        assert server.sent < 400_000 < (with_tables / "shard-000000.tar").stat().st_size / 15
    assert check_audio(loader(without_tables, crop=2.0)) == 2


def test_chunks_are_the_same_with_and_without_tables_and_no_recording_is_read_for_each(with_tables, without_tables):
    options, runs = {"chunks": Chunks(1), "buffer_mb": 1}, []
    for folder, passes in ((with_tables, 3), (without_tables, 4)):
        with web_server(folder) as server:
            runs.append(list(loader(server.url, **options)))
            assert server.sent < passes * (folder / "shard-000000.tar").stat().st_size
    assert check_audio(runs[0]) == 2 * SECONDS
    assert list(map(imprint, runs[0])) == list(map(imprint, runs[1]))


def test_damage_is_found_in_whichever_block_it_lies(with_tables, without_tables, tmp_path):
    """With a table it costs the chunks of one block, and without one those of the recording."""
    for source, fewest, most in ((with_tables, 1, 2), (without_tables, 30, 30)):
        folder = shutil.copytree(source, tmp_path / str(most))
        flip(folder / "shard-000000.tar", 2_000_000)
        with pytest.raises(DataError, match=r"utt000.*CRC of its audio is wrong"):
            list(loader(folder, chunks=Chunks(5, step=5)))
        skipping = loader(folder, chunks=Chunks(5, step=5), on_error="skip", max_skips=100)
        assert check_audio(batch for batch in skipping if not batch["filler"]) == 60 - skipping.stats()["skipped"]
        assert fewest <= skipping.stats()["skipped"] <= most


def test_damaged_tables_are_reported_and_not_used(with_tables, tmp_path):
    folder = shutil.copytree(with_tables, tmp_path / "copy")
    flip(folder / "shard-000000.idx", -10)
    assert check_audio(loader(folder, chunks=Chunks(5, step=5))) == 60
    assert streamload.verify(with_tables, jobs=1) == []
    (fault,) = streamload.verify(folder, jobs=1)
    assert "shard-000000.idx: its seek tables are damaged" in fault


def test_long_arrays_and_further_audio_are_cut_by_their_own_tables(tmp_path):
    audio, codes = signal("a", 100), np.arange(10_000 * 64, dtype=np.float32).reshape(-1, 64)
    sample = {"id": "a", "audio": Audio(audio, rate=RATE), "clean": Audio(-audio, rate=RATE)}
    streamload.convert([sample], tmp_path / "plain", jobs=1)
    streamload.add_fields(tmp_path / "plain", tmp_path / "added", lambda batch: {"codes": [Array(codes, rate=100)]})
    assert len(first_shard(tmp_path / "added").stored_seek_tables()) == 3
    with web_server(tmp_path) as server:
        for options in ({"crop": 1.0}, {"chunks": Chunks(1, step=33)}):
            for batch in loader(f"{server.url}/added", **options):
                for row, meta in enumerate(batch["meta"]):
                    first = round(meta["start"] * 100)
                    assert np.array_equal(batch["codes"][row], codes[first : first + 100])
                    assert np.array_equal(batch["clean"][row], -audio[first * 160 :][:RATE])
        assert 0 < server.sent < 1_500_000


def test_noise_is_read_by_the_stretch_and_is_the_same_whatever_is_kept(with_tables, without_tables):
    def draws(location, seeds):
        bank = sound_bank.SoundBank(location, None)
        return {seed: bank.noise(np.random.default_rng(seed), RATE, (), RATE).tobytes() for seed in seeds}

    with web_server(with_tables) as server:
        drawn = draws(server.url, range(10))
        assert server.sent < 1_000_000
    originals = b"".join(signal(name, SECONDS).tobytes() for name in NAMES)
    assert all(noise in originals for noise in drawn.values())
    assert drawn == draws(without_tables, range(10)) == draws(without_tables, range(9, -1, -1))


def test_kept_responses_save_requests_and_change_nothing(shards, monkeypatch):
    def run():
        with web_server(shards) as server:
            reverb = streamload.Reverb(server.url, p=1)
            return [imprint(batch) for batch in loader(shards, transforms=[reverb])], server.sent

    batches, sent = run()
    monkeypatch.setattr(sound_bank, "_KEPT_ROOM_BYTES", 200_000)
    batches_with_few_kept, sent_with_few_kept = run()
    assert batches_with_few_kept == batches and sent_with_few_kept > 1.3 * sent


@pytest.mark.parametrize("channels", [(), (3,)])
def test_block_convolution_equals_plain_convolution(channels):
    rng = np.random.default_rng(0)
    for length, taps in [(1, 1), (1, 900), (5000, 1), (4096, 2049), (100, 5000), (30_001, 2048), (70_000, 777)]:
        speech, response = (rng.normal(size=(*channels, size)).astype(np.float32) for size in (length, taps))
        direct_path = np.abs(response).argmax(axis=-1).min()
        wet = scipy.signal.fftconvolve(speech.astype(float), response, axes=-1)[..., direct_path:][..., :length]
        wet *= np.linalg.norm(speech) / np.linalg.norm(wet)
        assert np.abs(Room(response).reverberate(speech) - wet).max() < 1e-4
