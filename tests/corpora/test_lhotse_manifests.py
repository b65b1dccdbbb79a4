import lilcom
import numpy as np
import pytest
from lhotse import AudioSource, CutSet, Fbank, Recording, RecordingSet, SupervisionSegment, SupervisionSet
from lhotse.features.io import LilcomChunkyWriter, LilcomFilesWriter, NumpyFilesWriter
from support.formats import RATE, features, holds, noise, put, read, sound

import streamload
from streamload.errors import DataError

pytestmark = pytest.mark.filterwarnings("ignore:__array_wrap__")


@pytest.fixture
def manifests(tmp_path):
    time = np.arange(12 * RATE)[:, None] / RATE
    chirp = 0.3 * np.sin(2 * np.pi * (100 + 20 * time) * time)
    recordings = RecordingSet.from_recordings([Recording.from_file(put(tmp_path / "r.flac", chirp))])
    supervisions = SupervisionSet.from_segments(
        SupervisionSegment(f"u{n}", "r", start, duration, text=f"text {n}", speaker="s", custom={"n": n})
        for n, (start, duration) in enumerate([(0.1234, 1.0), (4.5, 1.005), (10.7, 1.3)])
    )
    return recordings, supervisions


@pytest.fixture
def cuts(manifests):
    return CutSet.from_manifests(*manifests)


def saved(cuts, tmp_path):
    cuts.to_file(tmp_path / "cuts.jsonl.gz")
    return read(tmp_path / "cuts.jsonl.gz")


def test_cuts(cuts, tmp_path):
    trimmed = cuts.trim_to_supervisions().to_eager()
    for n, (record, cut) in enumerate(zip(saved(trimmed, tmp_path), trimmed, strict=True)):
        assert (record.id, record.text, record.meta) == (cut.id, f"text {n}", {"speaker": "s", "n": n})
        assert holds(record, cut.load_audio().T)


def test_a_cut_with_several_supervisions(cuts, tmp_path):
    (record,) = saved(cuts, tmp_path)
    assert record.text == "text 0 text 1 text 2"
    assert [one["start"] for one in record.meta["supervisions"]] == [0.1234, 4.5, 10.7]
    assert sound(record).original[0] == "flac"
    (half,) = saved(CutSet([cuts[0].truncate(duration=0.4)]), tmp_path)
    assert "beyond the cut" in half.problem


@pytest.mark.parametrize(
    "change",
    [
        lambda cuts: cuts.perturb_speed(0.9),
        lambda cuts: cuts.resample(8000),
        lambda cuts: cuts.perturb_speed(1.1).perturb_volume(0.5).resample(22050),
    ],
)
def test_transforms_agree_with_lhotse(cuts, tmp_path, change):
    changed = change(cuts.trim_to_supervisions()).to_eager()
    for record, cut in zip(saved(changed, tmp_path), changed, strict=True):
        ours, theirs = sound(record), cut.load_audio().T
        assert ours.rate == cut.sampling_rate and abs(len(ours.samples) - len(theirs)) <= 1
        # Lhotse cuts before it resamples, which moves the audio by up to a sample.
        inner = slice(200, len(theirs) - 200)
        assert np.abs(ours.samples[inner] - theirs[inner]).max() < 1.2 * np.abs(np.diff(theirs[inner], axis=0)).max()


def test_what_is_not_supported_is_named(cuts, tmp_path):
    (record,) = saved(CutSet([cuts[0].perturb_tempo(1.1)]), tmp_path)
    assert "Tempo" in record.problem


@pytest.mark.parametrize(
    "change",
    [
        lambda a, b: a.pad(duration=2.5),
        lambda a, b: a.pad(duration=2.5, direction="both"),
        lambda a, b: a.append(b),
        lambda a, b: a.mix(b.drop_supervisions(), offset_other_by=0.25, snr=10),
        lambda a, b: a.pad(duration=2, direction="left").mix(b.drop_supervisions(), snr=-3),
    ],
)
def test_padded_and_mixed_cuts_agree_with_lhotse(cuts, tmp_path, change):
    first, second, _ = cuts.trim_to_supervisions().to_eager()
    cut = change(first, second)
    (record,) = saved(CutSet([cut]), tmp_path)
    assert record.text == " ".join(one.text for one in cut.supervisions)
    np.testing.assert_allclose(sound(record).samples, cut.load_audio().T, atol=1e-5)


@pytest.mark.parametrize("source", ["", "x_recordings_dev.jsonl.gz", "x_supervisions_dev.jsonl.gz"])
def test_recordings_with_supervisions(manifests, tmp_path, source):
    recordings, supervisions = manifests
    recordings.to_file(tmp_path / "x_recordings_dev.jsonl.gz")
    supervisions.to_file(tmp_path / "x_supervisions_dev.jsonl.gz")
    for record, one in zip(read(tmp_path / source), supervisions, strict=True):
        assert (record.id, record.text) == (one.id, one.text)
        assert holds(record, recordings["r"].load_audio(offset=one.start, duration=one.duration).T)


def test_channels_spread_over_files_and_commands(tmp_path):
    sources = [
        AudioSource("file", [0, 1], str(put(tmp_path / "a.wav", noise(0, 1, 2)))),
        AudioSource("command", [2], f"cat {put(tmp_path / 'b.wav', noise(1, 1))}"),
    ]
    whole = Recording("r", sources, RATE, RATE, 1.0).to_cut()
    cuts = CutSet([whole.with_channels(1), whole.with_channels([1, 2]), whole])
    with pytest.raises(DataError, match=r"gz:2: .*--allow-shell"):
        saved(cuts, tmp_path)
    for record, cut in zip(read(tmp_path / "cuts.jsonl.gz", allow_shell=True), cuts, strict=True):
        assert holds(record, cut.load_audio().T)


@pytest.mark.parametrize("writer", [LilcomChunkyWriter, LilcomFilesWriter, NumpyFilesWriter])
def test_stored_features_agree_with_lhotse(cuts, tmp_path, writer):
    whole = cuts.compute_and_store_features(Fbank(), tmp_path / "feats", storage_type=writer)
    both = (whole + whole.trim_to_supervisions().drop_recordings()).to_eager()
    for n, (record, cut) in enumerate(zip(saved(both, tmp_path), both, strict=True)):
        matrix, blob = features(record)
        assert np.array_equal(matrix, cut.load_features()) and record.features.frame_shift == 0.01
        assert (blob is not None) == (n == 0 and writer is LilcomFilesWriter)
        assert blob is None or np.array_equal(lilcom.decompress(blob), matrix)


def test_other_feature_storage_is_refused_only_when_needed(cuts, tmp_path):
    stored = cuts.compute_and_store_features(Fbank(), tmp_path / "feats").to_eager()
    stored[0].features.storage_type = "memory_raw"
    (record,) = saved(stored, tmp_path)
    assert len(sound(record).samples) == 12 * RATE
    with pytest.raises(DataError, match="'memory_raw' are not supported"):
        features(record)


@pytest.mark.parametrize("codec", ["lilcom", "numpy"])
def test_shar(cuts, tmp_path, codec):
    trimmed = cuts.trim_to_supervisions().perturb_speed(0.9).to_eager()
    trimmed = trimmed.compute_and_store_features(Fbank(), tmp_path / "feats").to_eager()
    trimmed[0].features = None
    for cut in trimmed:
        cut.custom = {"room": cut.id}
    (folder := tmp_path / "shar").mkdir()
    trimmed.to_shar(folder, {"recording": "flac", "features": codec, "room": "jsonl"}, shard_size=2)
    for record, cut in zip(read(folder), CutSet.from_shar(in_dir=folder), strict=True):
        assert (record.id, record.text, record.meta["room"]) == (cut.id, cut.supervisions[0].text, cut.id)
        assert holds(record, cut.load_audio().T)
        assert np.array_equal(features(record)[0], cut.load_features()) if cut.has_features else not record.features
    assert [record.id for record in read(folder / "cuts.000001.jsonl.gz")] == ["u2_sp0.9"]
    (folder / "recording.000001.tar").replace(folder / "recording.000000.tar")
    with pytest.raises(DataError, match="in this cut's place"):
        read(folder)
    with pytest.raises(DataError, match=r"recording\.000001\.\* is missing"):
        read(folder / "cuts.000001.jsonl.gz")


def test_features_taken_over_accept_their_own_rate(cuts, tmp_path):
    cuts.compute_and_store_features(Fbank(), tmp_path / "feats").to_file(tmp_path / "cuts.jsonl")
    streamload.convert(tmp_path / "cuts.jsonl", tmp_path / "out", audio="none")
    (batch,) = streamload.Loader(streamload.ShardDataset(tmp_path / "out", max_duration=20, sample_rate=RATE), 0)
    assert batch["features"].shape == (1, 1200, 80)
    with pytest.raises(DataError, match="cannot be resampled"):
        streamload.ShardDataset(tmp_path / "out", max_duration=20, sample_rate=8000)
