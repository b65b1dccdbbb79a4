"""`whole_recordings` and `group_by`: which samples lie together, and what they decode to."""

import itertools
import json
from collections import Counter

import pytest
import soundfile
import webdataset
from support.formats import noise, put
from support.recordings import assert_same_samples, rows_where, segment_rows, shards_of, write_recording
from support.sets import RATE, ids, loader, write_manifest

import streamload
from streamload import DataError
from streamload.shards.reader import SetReader
from streamload.storage.location import Location


def both(source, folder, **options):
    streamload.convert(source, folder / "cut", jobs=1, **options)
    streamload.convert(source, folder / "whole", whole_recordings=True, jobs=1, **options)
    return folder / "whole", folder / "cut"


@pytest.mark.parametrize(("suffix", "tolerance"), [("wav", 0), ("flac", 0), ("mp3", 1e-4), ("opus", 0.01)])
def test_each_recording_is_stored_once_as_it_is(tmp_path, suffix, tolerance):
    rows = segment_rows(tmp_path, suffix)
    whole, cut = both(write_manifest(tmp_path / "m.jsonl", rows), tmp_path, shard_size=0.02)
    assert_same_samples(whole, cut, tolerance)
    assert streamload.verify(whole, decode=True, jobs=1) == []
    tars = sorted(map(str, whole.glob("*.tar")))
    stored = [sample[suffix] for sample in webdataset.WebDataset(tars, shardshuffle=False)]
    assert sorted(stored) == sorted(path.read_bytes() for path in tmp_path.glob(f"*.{suffix}"))
    for shard in shards_of(whole):
        for name, run in itertools.groupby((label.id for label in shard.labels()), lambda id: id[:2]):
            assert list(run) == [f"{name}-{at:02d}" for at in range(6)]
    assert len(rows_where(whole, "same_recording")) == 15 and not rows_where(whole, "after_left_out")

    assert sorted(ids(loader(tars[0]))) == sorted(label.id for label in shards_of(whole)[0].labels())
    streamload.convert(tars, tmp_path / "from-tars", jobs=1)
    assert_same_samples(tmp_path / "from-tars", cut)


def test_whole_recordings_with_fields_features_channels_and_turns(tmp_path):
    put(tmp_path / "call.wav", noise(0, 4, channels=2))
    put(tmp_path / "clean.flac", noise(1, 4))
    common = {"wav": "call.wav", "clean": "clean.flac", "duration": 0.5}
    rows = [common | {"offset": at / 2, "side": at % 2, "codes": [at, 2]} for at in range(8)]
    options = {"fields": ["clean", "codes"], "channel_column": "side", "features": "fbank"}
    whole, cut = both(put(tmp_path / "m.jsonl", rows), tmp_path, **options)
    assert_same_samples(whole, cut)
    assert len(rows_where(whole, "same_recording")) == 6
    with pytest.raises(DataError, match="give the set's folder"):
        streamload.convert(whole / "*.tar", tmp_path / "from-tars", jobs=1)

    write_recording(tmp_path / "meeting/m.flac", 70)
    put(tmp_path / "meeting/m.rttm", "SPEAKER m 1 20 30 <NA> <NA> ann <NA> <NA>\n")
    whole, cut = both(tmp_path / "meeting", tmp_path / "turns")
    assert_same_samples(whole, cut)
    assert rows_where(whole, "same_recording") == rows_where(whole, "continues") == ["m#1"]


def test_a_long_recording_that_cannot_be_entered_becomes_flac(tmp_path):
    soundfile.write(tmp_path / "a.wav", noise(0, 140)[:, 0], RATE, "IMA_ADPCM")
    whole, cut = both(put(tmp_path / "m.jsonl", [{"wav": "a.wav", "offset": 100, "duration": 1}]), tmp_path)
    assert_same_samples(whole, cut)
    assert "flac" in next(iter(webdataset.WebDataset(str(whole / "shard-000000.tar"), shardshuffle=False)))


@pytest.mark.parametrize("option", [{"audio": "flac"}, {"audio": "none"}, {"sample_rate": 8000}, {"channel": 0}])
def test_options_that_change_the_audio_are_refused(tmp_path, option):
    with pytest.raises(ValueError, match=f"as it is, so it cannot go with {next(iter(option))}"):
        streamload.convert(tmp_path, tmp_path / "out", whole_recordings=True, **option)


def test_pauses_that_hold_a_left_out_segment_are_marked(tmp_path):
    rows = {row["id"]: row for row in segment_rows(tmp_path, recordings=5)}
    rows["r0-02"]["_skipme"] = True
    del rows["r1-03"]["text"]
    rows["r2-01"]["id"] = "twice"
    rows["again"] = rows["r2-04"] | {"id": "twice", "offset": 4.75, "duration": 0.1}
    rows["r3-01"]["codes"] = "gone.npy"
    rows["overlap"] = rows["r4-02"] | {"id": "overlap", "offset": 2.2, "duration": 0.2, "_skipme": True}
    manifest = write_manifest(tmp_path / "m.jsonl", rows.values())
    streamload.convert(manifest, tmp_path / "out", whole_recordings=True, on_error="skip", fields=["codes"], jobs=1)
    assert rows_where(tmp_path / "out", "after_left_out") == ["r0-03", "r1-04", "r2-05", "r3-02", "r4-02", "r4-03"]


def test_kaldi_and_gigaspeech_mark_what_they_leave_out(tmp_path):
    write_recording(tmp_path / "r.flac", 4)
    put(tmp_path / "kaldi/wav.scp", f"r {tmp_path}/r.flac\n")
    put(tmp_path / "kaldi/segments", "".join(f"u{at} r {at} {at}.5\n" for at in (3, 1, 0, 2)))
    put(tmp_path / "kaldi/text", "u0 a\nu2 b\nu3 c\n")
    times = [{"sid": f"u{at}", "begin_time": at, "end_time": at + 0.5, "text_tn": "a"} for at in range(4)]
    segments = [one | {"subsets": ["{XL}"] if one["sid"] == "u1" else ["{XL}", "{S}"]} for one in times]
    giga = put(tmp_path / "Giga.json", json.dumps({"audios": [{"aid": "r", "path": "r.flac", "segments": segments}]}))
    for source, options in [(tmp_path / "kaldi", {"on_error": "skip"}), (giga, {"subset": "S"})]:
        streamload.convert(source, tmp_path / "out", whole_recordings=True, overwrite=True, jobs=1, **options)
        assert rows_where(tmp_path / "out", "after_left_out") == ["u2"]


def runs_of(folder):
    speakers = ([label.meta.get("speaker") for label in shard.labels()] for shard in shards_of(folder))
    return [(name, len(list(run))) for shard in speakers for name, run in itertools.groupby(shard)]


def test_group_by_makes_even_shuffled_runs_of_a_corpus_or_a_set(tmp_path):
    counts = {"many": 300, "more": 129, None: 3} | {f"s{number}": 5 for number in range(40)}
    speakers = [name for name, count in counts.items() for _ in range(count)]
    samples = [{"id": str(n), "codes": streamload.Array([n]), "speaker": name} for n, name in enumerate(speakers)]
    streamload.convert(samples, tmp_path / "plain", jobs=1)
    for source, out in [(samples, tmp_path / "a"), (tmp_path / "plain", tmp_path / "b")]:
        with pytest.warns(UserWarning, match="3 samples lack the label 'speaker'"):
            summary = streamload.convert(source, out, group_by="speaker", shard_size=0.3, jobs=1)
        runs = [run for run in runs_of(out) if run[0]]
        expected = Counter({("many", 100): 3, ("more", 65): 1, ("more", 64): 1})
        assert Counter(runs) == expected + Counter((f"s{number}", 5) for number in range(40))
        assert [name for name, _ in runs[:5]] != ["many"] * 3 + ["more"] * 2
        assert summary.shards > 2 and SetReader(Location.of(out)).group_by == "speaker"
    with pytest.raises(DataError, match=r"no sample has the label 'spk'.*speaker"):
        streamload.convert(samples, tmp_path / "c", group_by="spk", jobs=1)
    with pytest.raises(DataError, match="overwrite"):
        streamload.convert(samples[:300], tmp_path / "plain", group_by="speaker", jobs=1)


def test_speakers_who_share_recordings_are_grouped_without_a_second_copy(tmp_path):
    manifest = write_manifest(tmp_path / "m.jsonl", segment_rows(tmp_path, speakers=2))
    whole, cut = both(manifest, tmp_path, group_by="speaker", shard_size=0.1)
    assert_same_samples(whole, cut)
    assert sorted(runs_of(whole)) == sorted(runs_of(cut)) == [(f"r{n}/{s}", 3) for n in range(3) for s in range(2)]
    assert len(list(webdataset.WebDataset(list(map(str, whole.glob("*.tar"))), shardshuffle=False))) == 3
    assert {f"r{n}-0{at}" for n in range(3) for at in range(2, 6)} <= set(rows_where(whole, "after_left_out"))
