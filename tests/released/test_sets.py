"""Released shard sets open whole. Never make these fixtures again with newer code, nor change these values."""

import json
import shutil
import tarfile

import numpy as np
import pytest
from support.fields import assert_same, unpadded
from support.released import interface
from support.released.scenarios_v1 import MEETINGS, SECOND, V1
from support.released.scenarios_v2 import (
    ADDED,
    FIELDS,
    LONG,
    LONG_RATE,
    LONG_SECONDS,
    TEXT,
    V2,
    fields_of,
    ramp,
    seekable,
)
from support.sets import RATE, loader, make_shards

import streamload


def test_shards_of_version_1_open_whole():
    assert streamload.verify(V1 / "shards", decode=True, jobs=1) == []
    (audio,), (features,) = loader(V1 / "shards", load="audio"), loader(V1 / "shards")
    for n in range(24):
        expected = np.round(8000 * np.sin(np.arange(400 + 80 * n) * (n + 1) / 50)) / 32768
        at = audio["id"].index(f"clip.{n}")
        assert (audio["text"][at], audio["meta"][at]) == (f"número {n}", {"speaker": f"s{n % 3}"})
        assert np.array_equal(audio["audio"][at, : audio["audio_lens"][at]], expected)
        at = features["id"].index(f"clip.{n}")
        stored = features["features"][at, : features["features_lens"][at]].numpy()
        assert np.abs(stored - streamload.Fbank()(expected, RATE)).max() < 0.03


@pytest.mark.parametrize("folder", [SECOND, MEETINGS], ids=lambda folder: folder.name)
def test_further_sets_of_version_1_are_whole(folder):
    assert streamload.verify(folder, decode=True, jobs=1) == []


def test_sets_of_version_2_open_whole():
    assert [streamload.verify(folder, decode=True, jobs=1) for folder in (FIELDS, ADDED, TEXT, LONG)] == [[]] * 4
    wanted = {f"f{number}": fields_of(number) for number in range(48)}
    assert_same(unpadded(loader(FIELDS)), wanted)
    assert_same(unpadded(loader(ADDED)), {name: f | {"first": f["codes"][0]} for name, f in wanted.items()})
    assert_same(unpadded(loader(TEXT)), {f"t{n}": {"words": np.arange(2 + n % 9)} for n in range(30)})
    assert np.array_equal(streamload.ShardSet(LONG)["long"]["audio"], ramp(0, LONG_SECONDS * LONG_RATE))


@pytest.mark.parametrize("fixtures", [V1, V2], ids=lambda folder: folder.name)
def test_a_rerun_of_convert_knows_the_released_output_and_completes_it(fixtures, tmp_path):
    out = shutil.copytree(fixtures / "converted", tmp_path / "out")
    summary = interface.convert_in_memory(out)
    assert summary.reused == summary.shards == 3
    (out / "shard-000001.tar").unlink()
    assert interface.convert_in_memory(out).reused == 2
    assert streamload.verify(out, decode=True, jobs=1) == []


def test_released_seek_tables_give_the_right_stretches_without_the_rest(tmp_path):
    """Each member's last byte is damaged, so only a read that goes by the stored table can succeed."""
    folder = seekable(tmp_path)
    assert streamload.verify(folder, decode=True, jobs=1) == []
    whole = {name: streamload.ShardSet(folder)[name] for name in ("wav", "flac", "mp3", "opus")}
    with tarfile.open(tar := folder / "shard-000000.tar") as opened:
        ends = [member.offset_data + member.size - 1 for member in opened if member.size >= 1 << 20]
    data = np.fromfile(tar, np.uint8)
    data[ends] ^= 1
    data.tofile(tar)
    assert len(ends) == 5

    crops, seen = loader(folder, max_duration=1, crop=1, on_error="skip"), []
    for batch in (batch for _ in range(5) for batch in crops if not batch["filler"]):
        (name,), start = batch["id"], batch["meta"][0]["start"]
        stretch = whole[name]["audio"][round(start * RATE) :][:RATE]
        assert np.abs(batch["audio"][0].numpy() - stretch).max() <= {"mp3": 1e-5, "opus": 0.01}.get(name, 0)
        if name == "wav":
            assert np.array_equal(batch["codes"][0], whole[name]["codes"][round(start * 50) :][:50])
        seen.append(name)
    assert min(map(seen.count, whole)) >= 3


def test_a_corpus_converts_to_the_bytes_that_the_release_made_of_it(tmp_path):
    """A saved state knows its data by these CRCs, and must still load after a lost set is made again."""
    manifest = json.loads((make_shards(tmp_path, [0.2, 0.3, 0.4]) / "manifest.json").read_text())
    assert manifest["checksum"] == 1826262735
