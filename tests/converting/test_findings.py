"""Warnings on corpora that were likely misread, and silence on those that were not."""

import json

import numpy as np
import pytest
from support.formats import encoded, noise, pack, put

import streamload
from streamload import Array, DataError
from streamload.cli import main
from streamload.converting.findings.transcripts import find_fault

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

CLIP = encoded(noise(0, 1.0))


def manifest(folder, rows):
    """Each row gets a clip of 1 s, unless its path is empty."""
    rows = [{"id": f"u{n}", "audio": f"{n}.wav", "text": "a"} | row for n, row in enumerate(rows)]
    for row in rows:
        if row["audio"]:
            put(folder / row["audio"], CLIP)
    return put(folder / "m.jsonl", rows)


def warned(source, out, write=streamload.convert, **options):
    return "\n".join(write(source, out, **{"jobs": 1} | options).warnings)


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("1 00:00:01,000 --> 00:00:02,500 The kettle", "times"),
        ("[00:01.20] The kettle", "times"),
        ("Ann (01:15): The kettle", "times"),
        ("0:00 the kettle 0:02 is on", "times"),
        ("[0.00-1.20] The kettle", "times"),
        ("[0.00s -> 1.20s] The kettle", "times"),
        ("<|0.00|> The kettle<|1.20|>", "times"),
        ("0 0 120.5 121.5 " * 3, "only numbers"),
        ("# 0.2000 125 pau 0.5000 125 dh 1.0000 125 ax", "times"),
        ("a 1 0.10 0.30 the a 1 0.40 0.20 kettle", "times"),
        ("0 3050 h# 3050 4559 sh 4559 5723 ix", "times"),
        ("h# sh ix hv eh dcl jh ih h#", "phone"),
        ("{DH AH0 K EH1 T AH0 L}", "phone"),
        ("sil m i z u o sil", "phone"),
        ("xx^xx-sil+m=i/A:xx", "phone"),
        ("<male> the kettle", "STM"),
        ("<o,f0,female> the kettle", "STM"),
        ("the kettle is on " * 10, "far more text"),
        ("水开了" * 15, "far more text"),
    ],
)
def test_text_that_is_no_transcript(text, fault):
    assert fault in find_fault(text, 2.0)


@pytest.mark.parametrize(
    "text",
    [
        "Meet at 10:30, or at 12:45:10.",
        "9:15 is too late, see John 3:16.",
        "It rose 1.25, 1.50 and 1.75",
        "2.5-3.5 million live there",
        "4 0 4 1 7 7 2 9 3 0 1 1 5 8 6 2 2 4 9 0 3 1",
        "From 1990 to 1990 and 1991",
        "<unk> the kettle <noise>",
        "OH <EXCLAMATIONPOINT> NO <EXCLAMATIONPOINT> YES <QUESTIONMARK> WHY <QUESTIONMARK> SO <COMMA> GO <PERIOD>",
        "T H E | K E T T L E | I S | O N | A N D | T H E | G A T E | I S | S T I L L | O P E N |",
        "b b c r s v p",
        "uh uh ah eh er",
        "ðə kˈɛɾəl ɪz ˈɑːn",
        "ni3 hao3 ma5 wo3 hen3 hao3",
        "甚至出现交易几乎停滞的情况",
        "やかんのおゆがもうすぐわきそうですからね",
    ],
)
def test_transcripts_that_resemble_it(text):
    assert find_fault(text, 2.0) is None


@pytest.mark.parametrize("text", ["#\n0.2000 125 pau\n0.5000 125 dh\n", "[00:00.100 --> 00:00.600]  The kettle\n"])
def test_timed_text_beside_a_file_is_a_bad_sample(tmp_path, text):
    put(tmp_path / "c/a.wav", CLIP)
    put(tmp_path / "c/a.lab", text)
    with pytest.raises(DataError, match="timed labels"):
        streamload.convert(tmp_path / "c", tmp_path / "set", jobs=1)


@pytest.mark.parametrize("write", [streamload.convert, streamload.index])
def test_warnings_are_the_same_with_jobs_parts_and_reruns(tmp_path, write):
    rows = [{"text": "<male> a" if n % 3 == 0 else "a", "split": "test" if n == 7 else "train"} for n in range(12)]
    source, options = manifest(tmp_path, rows), {"shard_size": 0.05, "jobs": 1}
    with pytest.warns(UserWarning) as issued:
        first = write(source, tmp_path / "set", **options)
    assert first.shards > 4 and first.warnings == tuple(str(one.message) for one in issued)
    text, splits = first.warnings
    assert text.startswith("4 of 12 samples") and text.count("m.jsonl:") == 3
    assert "1 in test, 11 in train" in splits
    again = write(source, tmp_path / "set", **options)
    assert again.reused == first.shards and again.warnings == first.warnings
    assert write(source, tmp_path / "jobs", **options | {"jobs": 2}).warnings == first.warnings
    for part in range(2):
        write(source, tmp_path / "parts", part=(part, 2), **options)
    assert write(source, tmp_path / "parts", finish=True, **options).warnings == first.warnings


def test_existing_tars_are_checked_too(tmp_path):
    labels = json.dumps({"text": "<male> a", "duration": 3.0}).encode()
    tars = [pack(tmp_path / f"{s}-0.tar", {f"{s[1]}.wav": CLIP, f"{s[1]}.json": labels}) for s in ("train", "test")]
    for _ in range(2):
        found = warned(tars, tmp_path / "set", streamload.index)
        assert "2 of 2 samples have a label of STM's" in found and "splits test and train" in found
        assert "2 of 2 samples have a stated duration" in found


def test_the_command_repeats_a_warning_in_its_summary_and_shows_it_in_a_dry_run(tmp_path, capsys):
    source = str(manifest(tmp_path, [{"text": "<male> a"}]))
    for arguments in ([str(tmp_path / "set"), "--jobs", "1"], ["--dry-run"]):
        with pytest.raises(SystemExit):
            main(["convert", source, *arguments])
        assert "1 of 1 samples have a label of STM's" in capsys.readouterr().out


def test_a_stated_duration_that_disagrees(tmp_path):
    agreeing = [{"duration": value} for value in (1, 1.08, 1000, 16000, None)]
    found = warned(manifest(tmp_path, [*agreeing, {"duration": 0.4}, {"duration": 3}]), tmp_path / "set")
    assert "2 of 7 samples have a stated duration" in found and "('u5'): 0.4 stated, 1 s decoded" in found
    advised = streamload.convert(manifest(tmp_path, [{"duration": 0.4, "offset": 0}]), tmp_path / "cut", jobs=1)
    assert advised.hours * 3600 == pytest.approx(0.4) and not advised.warnings


def test_rows_without_audio_beside_rows_with_it(tmp_path):
    rows = [{"units": [1]}, {"audio": "", "units": [2]}]
    found = warned(manifest(tmp_path, rows), tmp_path / "some", fields=["units"], shard_size=0.001)
    assert "1 of 2 samples have no audio" in found and "m.jsonl:2" in found
    assert not warned([{"units": Array([1])}], tmp_path / "none")


def test_the_advised_split_parts_the_set(tmp_path):
    source = manifest(tmp_path, [{"subset": "train-clean-100"}, {"subset": "dev-clean"}])
    assert "`streamload split SET OUT --by subset`" in warned(source, tmp_path / "set")
    assert len(streamload.split(tmp_path / "set", tmp_path / "parted", by="subset")) == 2


@pytest.mark.parametrize(
    ("paths", "is_mixed"),
    [
        (["data/train/a.wav", "data/test/a.wav"], True),
        (["dev/en/train/a.wav", "dev/de/eval/a.wav"], True),
        (["train_1.wav", "test_1.wav"], True),
        (["train-clean/a.wav", "train-other/a.wav", "train-other/x-dev_1.wav"], False),
        (["dev/train/a.wav", "dev/more/a.wav"], False),
        (["train/a.wav", "test/a.wav", *(f"{word}/a.wav" for word in range(20))], False),
    ],
)
def test_splits_in_paths(tmp_path, paths, is_mixed):
    found = warned(manifest(tmp_path, [{"audio": path} for path in paths]), tmp_path / "set")
    assert ("in Python with streamload.relabel" in found) == ("streamload split" in found) == is_mixed


def test_splits_in_list_files(tmp_path):
    for name in ("yes/a.wav", "no/a.wav"):
        put(tmp_path / "c" / name, CLIP)
    put(tmp_path / "c/testing_list.txt", "up/a.wav\n")
    assert not warned(tmp_path / "c", tmp_path / "set")
    put(tmp_path / "c/testing_list.txt", "no/a.wav\n")
    assert "testing_list.txt names 'no/a'" in warned(tmp_path / "c", tmp_path / "set")
    put(tmp_path / "dev.csv", "index,path\nu0,1.wav\n")
    assert "dev.csv names 'u1'" in warned(manifest(tmp_path, [{}, {}]), tmp_path / "rows")


def arrays(*shapes, dtype=np.int16, **others):
    return [{"codes": Array(np.ones(shape, dtype), rate=50)} | others for shape in shapes]


def test_arrays_whose_time_axis_is_not_first(tmp_path):
    for rows in (arrays((12, 50), audio=CLIP), arrays((12, 50), (12, 70))):
        with pytest.raises(DataError, match=r"first axis.*transpose"):
            streamload.convert(rows, tmp_path / "refused", jobs=1)
    assert "(12, 500) in every sample" in warned(arrays((12, 500), (12, 500)), tmp_path / "codes")
    assert "(80, 431) in every sample" in warned(arrays((80, 431), dtype=np.float32), tmp_path / "mels")
    assert not warned(arrays((6, 32), (300, 32)), tmp_path / "one short")
    assert not warned(arrays((100, 768), (100, 768), dtype=np.float32), tmp_path / "vectors")


def test_add_fields_names_the_time_axis(tmp_path):
    def turned(batch):
        return arrays((12, 50))

    streamload.convert([{"audio": CLIP}], tmp_path / "sound", jobs=1)
    with pytest.raises(DataError, match="time must be the first axis"):
        streamload.add_fields(tmp_path / "sound", tmp_path / "refused", turned)
    streamload.convert([{"units": Array([1])}], tmp_path / "units", jobs=1)
    assert "(12, 50)" in streamload.add_fields(tmp_path / "units", tmp_path / "added", turned).warnings[0]


def test_a_transform_that_transposes_an_aligned_array_draws_a_warning(tmp_path):
    streamload.convert(arrays((50, 8)), tmp_path / "set", jobs=1)
    transforms = [lambda sample, rng: sample | {"codes": sample["codes"].T}]
    dataset = streamload.ShardDataset(tmp_path / "set", batch_size=1, transforms=transforms)
    with pytest.warns(UserWarning, match="time must be the first axis"):
        list(streamload.Loader(dataset, 0))
