import json
import shutil
import tarfile

import pytest
from support.processes import cli
from support.sets import ids, lengths, loader, make_shards

import streamload


@pytest.fixture
def copy(shards, tmp_path):
    return shutil.copytree(shards, tmp_path / "copy")


def members(tar):
    with tarfile.open(tar) as archive:
        return [member for member in archive if member.name.endswith(".flac")]


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 0x10
    path.write_bytes(data)


def flip_audio(folder):
    flip(folder / "shard-000001.tar", members(folder / "shard-000001.tar")[3].offset_data + 200)
    return 1


def cut_at_a_member(folder):
    tar = folder / "shard-000001.tar"
    tar.write_bytes(tar.read_bytes()[: members(tar)[-4].offset])
    return 4


def remove(*suffixes):
    def damage(folder):
        count = len(members(folder / "shard-000001.tar"))
        for suffix in suffixes:
            (folder / f"shard-000001.{suffix}").unlink()
        return count

    return damage


def replace(suffix):
    def damage(folder):
        count = len(members(folder / "shard-000001.tar"))
        shutil.copy(folder / f"shard-000002.{suffix}", folder / f"shard-000001.{suffix}")
        return count

    return damage


def flip_label(folder):
    flip(folder / "shard-000001.idx", -5)
    return 1


def flip_index_row(folder):
    flip(folder / "shard-000001.idx", 100)
    return len(members(folder / "shard-000001.tar"))


DAMAGE = [
    flip_audio,
    cut_at_a_member,
    remove("tar"),
    remove("tar", "idx"),
    replace("tar"),
    replace("idx"),
    flip_label,
    flip_index_row,
]


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_an_error_or_a_counted_skip_and_verify_lists_it(copy, damage):
    lost = damage(copy)
    with pytest.raises(streamload.DataError, match=r"shard-000001\.tar, samples? \d+.*streamload verify"):
        list(loader(copy))
    skipping = loader(copy, 2, on_error="skip")
    steps, batches = skipping.num_batches(), list(skipping)
    assert (len(set(ids(batches))), skipping.stats()["skipped"], len(batches)) == (200 - lost, lost, steps)
    faults = streamload.verify(copy, jobs=1)
    assert faults and all("shard-000001" in fault for fault in faults)


@pytest.mark.parametrize("workers", [0, 4])
def test_skips_have_a_limit(copy, workers):
    lost = remove("tar")(copy)
    assert ids(loader(copy, workers, on_error="skip", max_skips=lost))
    with pytest.raises(streamload.DataError, match=f"max_skips={lost - 1}"):
        list(loader(copy, workers, on_error="skip", max_skips=lost - 1))


def test_a_batch_lost_whole_becomes_a_filler(copy):
    flip_audio(copy)
    batches = list(loader(copy, 1, on_error="skip", max_items=1))
    (filler,) = [batch for batch in batches if batch["filler"]]
    assert len(batches) == 200 and filler["id"] == ["<filler>"] and filler["text"][0] and filler["audio"].any()


def test_verify_exits_by_what_it_finds(copy):
    assert cli("verify", copy, "--decode").returncode == 0
    flip(copy / "shard-000000.tar", 5)  # a header, which the loader never reads
    flip_audio(copy)
    done = cli("verify", copy)
    assert done.returncode == 1 and "shard-000000.tar: the samples are intact" in done.stdout
    assert "shard-000001.tar, sample 3" in done.stdout


def test_a_newer_format_is_refused_by_version(tmp_path):
    path = make_shards(tmp_path, lengths(2)) / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 4, "shards": "anything"}))
    with pytest.raises(streamload.DataError, match=r"version 4.*upgrade"):
        loader(path.parent)


def test_a_cut_manifest_is_refused(copy):
    path = copy / "manifest.json"
    path.write_bytes(path.read_bytes()[:-300])
    with pytest.raises(streamload.DataError, match=r"manifest\.json.*damaged"):
        loader(copy)
