import itertools
from collections import Counter

import numpy as np
import pytest
import soundfile
from pyannote.core import Annotation, Segment, SlidingWindow
from support.sets import RATE, ids, loader, make_shards, signal

import streamload
from streamload import Chunks

SECONDS = 130
REGIONS = {
    "r0": [(0, 130)],
    "r1": [(5, 25), (40, 121.5)],
    "r2": [(10, 11), (60, 100)],
    **{f"r{n}": [(0, 35)] for n in range(3, 9)},
}


@pytest.fixture(scope="module")
def meetings(tmp_path_factory):
    folder, rng, turns = tmp_path_factory.mktemp("meetings"), np.random.default_rng(0), {}
    for name in REGIONS:
        soundfile.write(folder / f"{name}.flac", signal(name, SECONDS), RATE)
        starts, spans = rng.uniform(0, SECONDS - 6, 40).round(3), rng.uniform(0.2, 6, 40).round(3)
        turns[name] = [(start, span, f"spk{rng.integers(4)}") for start, span in zip(starts, spans)]
    lines = [f"SPEAKER {name} 1 {s} {d} <NA> <NA> {who} <NA> <NA>\n" for name in turns for s, d, who in turns[name]]
    (folder / "all.rttm").write_text("".join(lines))
    (folder / "all.uem").write_text("".join(f"{name} 1 {a} {b}\n" for name in REGIONS for a, b in REGIONS[name]))
    streamload.convert(
        folder, folder / "shards", rttm=folder / "all.rttm", uem=folder / "all.uem", shard_size=4, jobs=1
    )
    return folder


def annotations(rttm):
    found = {}
    for number, (_, name, _, start, span, _, _, who, *_) in enumerate(map(str.split, rttm.read_text().splitlines())):
        found.setdefault(name, Annotation())[Segment(float(start), float(start) + float(span)), number] = who
    return found


def places(batches):
    return [(meta["recording"], meta["start"]) for batch in batches for meta in batch["meta"]]


def assert_matches_pyannote(batch, reference, seconds):
    frames = SlidingWindow(duration=0.0619375, step=0.016875)
    count = int((seconds - frames.duration) / frames.step) + 1
    targets = streamload.speaker_targets(batch["turns"], count, frames.step, frame_length=frames.duration).numpy()
    for meta, turns, target in zip(batch["meta"], batch["turns"], targets):
        chunk = Segment(meta["start"], meta["start"] + seconds)
        cropped = reference[meta["recording"]].crop(chunk)
        theirs = sorted((who, s.start - chunk.start, s.end - chunk.start) for s, _, who in cropped.itertracks(True))
        ours = sorted((who, start, end) for start, end, who in turns)
        assert [turn[0] for turn in ours] == [turn[0] for turn in theirs]
        assert np.allclose([turn[1:] for turn in ours], [turn[1:] for turn in theirs])
        middles = [chunk.start + frames[at].middle for at in range(count)]
        timelines = [cropped.label_timeline(who) for who in cropped.labels()]
        columns = sorted([bool(timeline.overlapping(at)) for at in middles] for timeline in timelines)
        assert sorted(target.T[: len(columns)].astype(bool).tolist()) == columns and not target.T[len(columns) :].any()


def test_chunks_hold_the_right_audio_and_turns(meetings):
    reference, audio = annotations(meetings / "all.rttm"), {name: signal(name, SECONDS) for name in REGIONS}
    running = loader(meetings / "shards", 2, max_duration=32, chunks=Chunks(4))
    batches = list(running)
    for batch in batches:
        assert set(batch["audio_lens"].tolist()) == {4 * RATE} and len(batch["id"]) <= 8
        for (name, start), row in zip(places([batch]), batch["audio"].numpy()):
            assert any(a <= start and start + 4 <= b for a, b in REGIONS[name])
            assert np.array_equal(row, audio[name][round(start * RATE) :][: 4 * RATE])
    for batch in batches[:3]:
        assert_matches_pyannote(batch, reference, 4)
    assert running.stats()["filtered"] == 1  # the region of one second
    assert np.mean([len({name for name, _ in places([batch])}) for batch in batches]) > 3.5


def test_chunks_are_drawn_anew_and_in_proportion_to_duration(meetings):
    running = loader(meetings / "shards", max_duration=100, chunks=Chunks(6))
    epochs = [places(running) for _ in range(10)]
    assert not set(epochs[0]) & set(epochs[1])
    counts = Counter(name for name, _ in itertools.chain(*epochs))
    for name, regions in REGIONS.items():
        assert counts[name] == pytest.approx(10 * sum(b - a for a, b in regions if b - a >= 6) / 6, rel=0.08)


@pytest.mark.parametrize("step", [None, 2.5])
def test_validation_slides_over_every_region_once(meetings, step):
    options = {"max_duration": 50, "chunks": Chunks(10, step), "shuffle": False}
    batches = [b for rank in range(3) for b in loader(meetings / "shards", rank=rank, world_size=3, **options)]
    expected = [
        (name, start)
        for name, regions in REGIONS.items()
        for a, b in regions
        for start in [*np.arange(a, b - 10, step or 10), max(b - 10, a)]
    ]
    assert sorted(places(batches)) == sorted(expected) and len(set(ids(batches))) == len(expected)
    assert {batch["audio"].shape[1] for batch in batches} == {10 * RATE}
    assert [n for batch in batches for n in batch["audio_lens"].tolist() if n != 10 * RATE] == [RATE]


def test_a_chunk_may_span_several_parts_and_be_resampled(meetings):
    options = {"max_duration": 80, "chunks": Chunks(80), "sample_rate": 8000, "features": streamload.Fbank()}
    batches = list(loader(meetings / "shards", **options))
    assert {batch["features"].shape for batch in batches} == {(1, 8000, 80)}
    assert_matches_pyannote(batches[0], annotations(meetings / "all.rttm"), 80)


def test_no_chunk_crosses_a_part_that_was_dropped(meetings, tmp_path):
    streamload.relabel(meetings / "shards", tmp_path, lambda label: label if label["id"] in ("r0#0", "r0#2") else None)
    starts = sorted(start for _, start in places(loader(tmp_path, max_duration=50, chunks=Chunks(20, 20))))
    assert starts == [0, 12.5, 65, 77.5]


def test_targets_keep_the_speakers_who_talk_most():
    targets = streamload.speaker_targets(
        [[(0, 0.1, "c"), (0.1, 0.4, "a"), (0.2, 0.4, "b")], []], 4, 0.1, max_speakers=2
    )
    assert targets.tolist() == [[[0, 0], [1, 0], [1, 1], [1, 1]], [[0, 0]] * 4]


def test_the_real_meetings(samples, tmp_path):
    streamload.convert(samples / "meetings", tmp_path)
    reference = annotations(samples / "meetings" / "debug.development.rttm")
    (batch,) = loader(tmp_path, max_duration=100, chunks=Chunks(5), shuffle=False)
    assert len(batch["id"]) == 12
    assert_matches_pyannote(batch, reference, 5)
    for (name, start), row in zip(places([batch]), batch["audio"].numpy()):
        assert np.array_equal(
            row, soundfile.read(samples / f"meetings/{name}.wav", 5 * RATE, round(start * RATE), dtype="f4")[0]
        )


@pytest.mark.parametrize("seconds", [0.75, 0.35])
def test_chunks_have_one_width_from_any_rate(tmp_path, seconds):
    odd = make_shards(tmp_path, [3.0] * 4, rate=22050)
    for batch in loader(odd, max_duration=4 * seconds, chunks=Chunks(seconds), sample_rate=48000):
        assert set(batch["audio_lens"].tolist()) == {batch["audio"].shape[1]} == {round(48000 * seconds)}
