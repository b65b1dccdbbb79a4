"""Rows of several samples: segments of a recording with their pauses, and utterances end to end."""

import itertools
import shutil
from collections import Counter

import numpy as np
import pytest
import soundfile
from benchmarks.range_server import web_server
from support.fields import RATES, SECONDS, expected, samples
from support.sets import RATE, imprint, loader, signal, write_manifest

import streamload
from streamload import Array, Audio, DataError, Mel, SpeedPerturb

LONG = 60  # seconds in a recording


def rows_of(batches):
    for batch in batches:
        for at in range(0 if batch["filler"] else len(batch["id"])):
            row = {key: value[at] for key, value in batch.items() if key != "filler"}
            yield row | {key[:-5]: row[key[:-5]][:n].numpy() for key, n in row.items() if key.endswith("_lens")}


def names(row):
    return tuple(segment["id"] for segment in row["segments"])


def make_recordings(folder, times, how=streamload.convert, **options):
    """`times` has each recording's (start, end) pairs. The id r0-007 is the eighth segment of r0."""
    rows = []
    for name, pairs in times.items():
        for prefix in ("", "clean "):
            soundfile.write(folder / f"{prefix}{name}.flac", signal(prefix + name, LONG), RATE, "PCM_16")
        files = {"audio_filepath": f"{name}.flac", "clean": f"clean {name}.flac"}
        for at, (start, end) in enumerate(pairs):
            labels = {"id": f"{name}-{at:03d}", "text": f"{name}.{at}", "offset": start, "duration": end - start}
            rows.append(labels | files)
    options |= {"whole_recordings": True} if how is streamload.convert else {}
    how(write_manifest(folder / "m.jsonl", rows), folder / "set", jobs=1, **options)
    return folder / "set"


def random_times(seed):
    edges = np.cumsum(np.random.default_rng(seed).uniform([0.05, 0.2], [0.3, 1.0], (150, 2))).round(3).reshape(-1, 2)
    return edges[edges[:, 1] < LONG].tolist()


TIMES = {f"r{number}": random_times(number) for number in range(3)}
ALL = {f"{name}-{at:03d}": pair for name, pairs in TIMES.items() for at, pair in enumerate(pairs)}


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    return make_recordings(tmp_path_factory.mktemp("recordings"), TIMES, fields=["clean"], shard_size=4)


def test_a_row_holds_whole_segments_with_their_pauses_times_and_previous_text(recordings):
    running = loader(recordings, 2, concat=4, max_duration=20)
    rows = list(rows_of(running))
    assert sorted(name for row in rows for name in names(row)) == sorted(ALL) and running.stats()["samples"] == len(ALL)
    for row in rows:
        recording, first = row["id"][:2], int(row["id"][3:])
        assert names(row) == tuple(f"{recording}-{first + at:03d}" for at in range(len(row["segments"])))
        begin, end = ALL[row["id"]][0], ALL[names(row)[-1]][1]
        for field, prefix in (("audio", ""), ("clean", "clean ")):
            assert np.array_equal(row[field], signal(prefix + recording, LONG)[round(begin * RATE) : round(end * RATE)])
        for segment in row["segments"]:
            assert [segment["start"] + begin, segment["end"] + begin] == pytest.approx(ALL[segment["id"]], abs=1e-4)
        assert row["text"] == " ".join(segment["text"] for segment in row["segments"]) and end - begin <= 4 + 1e-6
        before = [f"{recording}.{at}" for at in range(first) if TIMES[recording][at][0] >= begin - 4 - 1e-6]
        assert row["meta"]["previous_text"] == " ".join(before)
    assert np.mean([len(row["audio"]) for row in rows]) > 0.75 * 4 * RATE


def test_the_cuts_move_between_epochs_unless_nothing_is_shuffled(recordings):
    shuffled, still = loader(recordings, concat=4), loader(recordings, concat=4, shuffle=False)
    first, second, third, fourth = ({names(row) for row in rows_of(one)} for one in (shuffled, shuffled, still, still))
    assert len(first & second) < 0.5 * len(first) and third == fourth and len(third) <= len(first)


def test_times_and_fields_stay_right_at_any_speed_and_rows_fit_whisper(tmp_path):
    times = [(at * 2.0, at * 2.0 + 1.5) for at in range(29)]
    clicks = np.zeros(LONG * RATE)
    clicks[[round((start + 0.5) * RATE) for start, _ in times]] = 0.9
    soundfile.write(tmp_path / "r.flac", clicks, RATE)
    sounds = ((at, Audio(tmp_path / "r.flac", start=start, end=end)) for at, (start, end) in enumerate(times))
    corpus = [{"id": str(at), "audio": sound, "echo": sound} for at, sound in sounds]
    streamload.convert(corpus, tmp_path / "set", whole_recordings=True, jobs=1)
    whisper = {"features": Mel.whisper(), "pad_to": 30, "max_duration": 60, "load": ["audio", "echo"]}
    running, speeds = loader(tmp_path / "set", concat=30, transforms=[SpeedPerturb((0.8, 1.25))], **whisper), set()
    for batch in itertools.chain(running, running, running):
        assert batch["features"].shape[1] == 3000 and batch["audio"].equal(batch["echo"])
        for row in rows_of([batch]):
            for segment in row["segments"]:
                speeds.add(speed := round(1.5 / (segment["end"] - segment["start"]), 3))
                own = row["audio"][round(segment["start"] * RATE) : round(segment["end"] * RATE)]
                assert abs(own.argmax() - 0.5 / speed * RATE) <= 1.5
    assert speeds == {0.8, 1.25}


def test_turns_are_in_the_time_of_their_row(tmp_path):
    soundfile.write(tmp_path / "talk.wav", signal("talk", 12), RATE)
    turns = [(1.0, 2.0, "a"), (5.0, 6.5, "b"), (9.0, 10.0, "a")]
    lines = (f"SPEAKER talk 1 {start} {end - start} <NA> <NA> {who} <NA> <NA>\n" for start, end, who in turns)
    (tmp_path / "talk.rttm").write_text("".join(lines))
    (tmp_path / "talk.uem").write_text("talk 1 0.5 3\ntalk 1 4 7\ntalk 1 8 11\n")
    streamload.convert(
        tmp_path / "talk.rttm", tmp_path / "set", uem=tmp_path / "talk.uem", whole_recordings=True, jobs=1
    )
    rows = rows_of(
        loader(tmp_path / "set", concat=8, max_duration=20, transforms=[SpeedPerturb((2.0,))], shuffle=False)
    )
    found = [
        (row["meta"]["start"] + 2 * a, row["meta"]["start"] + 2 * b, who) for row in rows for a, b, who in row["turns"]
    ]
    assert sorted(found) == turns


@pytest.mark.parametrize("way", ["keep", "relabel"])
def test_no_row_spans_a_segment_that_is_left_out(recordings, tmp_path, way):
    def keep(sample):
        return int(sample["id"][3:]) % 7 != 3

    if way == "relabel":
        streamload.relabel(recordings, tmp_path, lambda sample: sample if keep(sample) else None)
    running = loader(recordings, concat=4, keep=keep) if way == "keep" else loader(tmp_path, concat=4)
    rows = list(rows_of(running))
    for row in rows:
        numbers = [int(name[3:]) for name in names(row)]
        assert set(np.diff(numbers)) <= {1} and (numbers[0] % 7 != 4 or not row["meta"]["previous_text"])
    assert sum(len(row["segments"]) for row in rows) == sum(keep({"id": name}) for name in ALL) > 2 * len(rows)


def test_overlapping_segments_stay_in_one_row_where_it_can_hold_them(tmp_path):
    pairs = [pair for at in range(0, 40, 2) for pair in ((at, at + 1.0), (at + 0.5, at + 1.5))]
    chain = [(at * 0.8, at * 0.8 + 1) for at in range(10)]  # which is longer than a row
    running = loader(
        make_recordings(tmp_path, {"r0": pairs, "r1": chain, "r2": [(0, 6), (7, 8)]}, fields=["clean"]), concat=5
    )
    for _ in range(3):
        rows = {names(row): len(row["audio"]) / RATE for row in rows_of(running)}
        assert sum(map(len, rows)) == 52 and rows.pop(("r2-000",)) == 6 and max(rows.values()) <= 5
        assert all(len(row) % 2 == int(row[0][3:]) % 2 == 0 for row in rows if row[0] < "r1")


def test_rows_are_read_by_range_and_damage_costs_whole_rows(recordings, tmp_path):
    with web_server(recordings) as server:
        assert list(map(imprint, loader(server.url, concat=4))) == list(map(imprint, loader(recordings, concat=4)))
        assert server.sent < 1.5 * sum(file.stat().st_size for file in recordings.glob("*.tar"))
    tar = shutil.copytree(recordings, tmp_path / "copy") / "shard-000000.tar"
    data = bytearray(tar.read_bytes())
    data[500_000] ^= 1
    tar.write_bytes(data)
    running = loader(tar.parent, concat=4, on_error="skip")
    delivered = sum(len(row["segments"]) for row in rows_of(running))
    assert 0 < running.stats()["skipped"] == len(ALL) - delivered < 20


def test_utterances_of_one_speaker_lie_end_to_end_with_all_their_fields(tmp_path):
    streamload.convert((one | {"speaker": one["id"][-1]} for one in samples()), tmp_path, group_by="speaker", jobs=1)
    running = loader(tmp_path, concat=3, group_by="speaker", padding={"codes": -1})
    rows = list(rows_of(running))
    assert Counter(name for row in rows for name in names(row)) == Counter(SECONDS.keys())
    assert len({names(row) for row in rows} & {names(row) for row in rows_of(running)}) < len(rows) / 4
    for row in rows:
        parts = [expected(name) for name in names(row)]
        assert len({name[-1] for name in names(row)}) == 1 and "previous_text" not in row["meta"]
        for field in ("audio", "clean", "voice", "prompt"):
            assert np.array_equal(row[field], np.concatenate([[], *(part.get(field, []) for part in parts)]))
        assert len(row["other"]) <= 3 * RATES["other"] and row["codes"].min() >= 0
        for part, segment in zip(parts, row["segments"]):
            nearest = {round(segment["start"] * 75 + error) for error in (-1e-3, 1e-3)}
            assert any(np.array_equal(row["codes"][at:][:9], part["codes"][:9]) for at in nearest)


@pytest.mark.parametrize("mean", [5, 7, 12])
def test_rows_of_asr_lengths_are_four_fifths_full(tmp_path, mean):
    seconds = np.random.default_rng(0).lognormal(np.log(mean), 0.5, 1200).clip(1, 24)
    corpus = (
        {"x": Array(np.zeros(round(s * 10), np.uint8), rate=10), "speaker": at % 40} for at, s in enumerate(seconds)
    )
    streamload.convert(corpus, tmp_path, group_by="speaker", jobs=1)
    lens = np.concatenate(
        [batch["x_lens"] for batch in loader(tmp_path, concat=30, group_by="speaker", max_duration=600)]
    )
    assert lens.max() <= 300 and lens.mean() > 0.8 * 300


@pytest.mark.parametrize("size", [{"max_duration": 12}, {"max_duration": None, "batch_size": 3}])
def test_the_worst_batches_cover_the_rows_of_later_epochs(recordings, size):
    def extremes(batches):
        sizes = [(*batch["audio"].shape, len(batch["id"]) * max(map(len, batch["text"]))) for batch in batches]
        return np.max(sizes, axis=0)

    running = loader(recordings, concat=4, load="audio", **size)
    later = extremes(batch for _ in range(5) for batch in running)
    assert (extremes(running.worst_batches().values()) >= later).all()


def test_segments_on_their_own_are_drawn_from_all_over_a_shard(tmp_path):
    times = {f"r{number}": [(at / 4, at / 4 + 0.1) for at in range(64)] for number in range(8)}
    recordings = make_recordings(tmp_path, times, fields=["clean"])
    running = loader(recordings, max_duration=None, batch_size=8, buffer_mb=0.01, load="audio")
    batches = [batch["id"] for batch in running]
    assert len(set(itertools.chain(*batches))) == 8 * len(batches) == 512
    assert np.mean([len({name[:2] for name in batch}) for batch in batches]) > 2


def test_limits_on_tokens_and_costs_see_the_joined_text(recordings):
    for batch in loader(recordings, concat=4, max_tokens=20):
        assert len(batch["text"]) * max(map(len, batch["text"])) <= 20
    for batch in loader(recordings, concat=4, max_duration=None, pack=100, cost=lambda sample: len(sample["text"])):
        assert sum(map(len, batch["text"])) <= 100


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"concat": 4}, "holds each sample on its own.*--whole-recordings"),
        ({"concat": 4, "group_by": "speaker"}, r"`streamload convert \S+ NEW_FOLDER --group-by speaker`"),
        ({"concat": 4, "crop": 1}, "excludes crop and chunks"),
        ({"concat": 9}, "concat=9 s exceeds max_duration=8"),
        ({"group_by": "speaker"}, "needs group_size .* or concat"),
    ],
)
def test_what_cannot_be_joined_is_refused_at_once(shards, options, message):
    with pytest.raises((ValueError, DataError), match=message):
        loader(shards, **options)
