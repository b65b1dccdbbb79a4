"""Batches of P speakers with K samples each."""

from collections import Counter

import numpy as np
import pytest
from support.sets import ids, lengths, loader, make_shards, signal

import streamload
from streamload import Array, DataError, SpeedPerturb

GROUPS = {"max_duration": None, "group_by": "speaker", "group_size": 4}


def make_set(folder, counts):
    corpus = (
        {"id": f"{speaker}-{at}", "speaker": f"s{speaker}", "x": Array(np.zeros(20 + at % 9, np.uint8), rate=10)}
        for speaker, count in enumerate(counts)
        for at in range(count)
    )
    streamload.convert(corpus, folder, group_by="speaker", shard_size=1, jobs=1)
    return folder


def assert_in_groups(batch, size):
    speakers = np.reshape([meta["speaker"] for meta in batch["meta"]], (-1, 4))
    assert speakers.size == size and (speakers == speakers[:, :1]).all() and len(set(speakers[:, 0])) == size // 4


@pytest.mark.parametrize(("ranks", "workers"), [(1, 0), (3, 2)])
@pytest.mark.parametrize("counts", [[23] * 150, np.random.default_rng(0).integers(20, 200, 50)], ids=["few", "uneven"])
def test_an_epoch_leaves_out_few_samples_and_other_ones_each_time(tmp_path, counts, ranks, workers):
    make_set(tmp_path, counts)
    loaders = [loader(tmp_path, workers, **GROUPS, batch_size=32, rank=at, world_size=ranks) for at in range(ranks)]
    everything, left_out = {sample["id"] for sample in streamload.ShardSet(tmp_path)}, []
    for _ in range(2):
        batches = [batch for running in loaders for batch in running]
        for batch in batches:
            assert_in_groups(batch, 32)
        assert len(set(ids(batches))) == len(ids(batches)) > 0.85 * len(everything)
        left_out.append(everything - set(ids(batches)))
        assert len(left_out[-1]) == sum(running.stats()["dropped"] for running in loaders)
    assert len(left_out[0] & left_out[1]) < 0.3 * len(left_out[0])


@pytest.mark.parametrize("shuffle", [True, False])
def test_each_of_many_ranks_meets_enough_speakers(tmp_path, shuffle):
    options = GROUPS | {"batch_size": 64, "shuffle": shuffle, "world_size": 4}
    make_set(tmp_path, [48] * 24)
    assert sum(loader(tmp_path, **options, rank=rank).num_batches() for rank in range(4)) * 64 > 0.85 * 48 * 24


def test_a_large_share_that_fills_no_batch_draws_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="60% of this rank's samples were dropped.*lower batch_size"):
        list(loader(make_set(tmp_path, [64, 8, 8]), **GROUPS, batch_size=8))


def test_speakers_meet_many_others(tmp_path):
    running, met = loader(make_set(tmp_path, [40] * 100), **GROUPS, batch_size=32), set()
    for batch in running:
        speakers = {meta["speaker"] for meta in batch["meta"]}
        met |= speakers if "s0" in speakers else set()
    assert len(met) > 40  # in its ten batches, of at most 71


@pytest.fixture(scope="module")
def grouped(tmp_path_factory):
    return make_shards(tmp_path_factory.mktemp("grouped"), lengths(120), group_by="speaker")


def test_each_sample_of_a_group_has_its_own_crop_and_speed(grouped):
    seconds, starts = dict(zip((f"utt{at:04d}" for at in range(120)), lengths(120))), set()
    for batch in loader(grouped, **GROUPS, batch_size=8, crop=0.1):
        for name, row, meta in zip(batch["id"], batch["audio"].numpy(), batch["meta"]):
            assert np.array_equal(row, signal(name, seconds[name])[round(meta["start"] * 16000) :][:1600])
            starts.add(meta["start"])
    assert len(starts) > 100
    running = loader(grouped, **GROUPS, batch_size=8, transforms=[SpeedPerturb()])
    worst = running.worst_batches()["longest"]
    assert_in_groups(worst, 8)
    assert worst["audio"].shape[1] >= max(batch["audio"].shape[1] for batch in running)


def test_a_group_that_loses_a_sample_is_dropped_whole(grouped):
    running = loader(
        grouped, **GROUPS, batch_size=12, transforms=[lambda s, rng: None if s["id"].endswith("07") else s]
    )
    batches = list(running)
    for batch in batches:
        assert_in_groups(batch, len(batch["id"]))
    assert Counter(len(batch["audio"]) for batch in batches)[12] >= len(batches) - 2 < len(batches)
    assert len(ids(batches)) + running.stats()["dropped"] == 120 and "utt0007" not in ids(batches)


def test_too_few_speakers_or_samples_are_reported(grouped):
    with pytest.warns(UserWarning, match="too few values fill a group"):
        assert not list(loader(grouped, **GROUPS, batch_size=24))
    with pytest.raises(DataError, match="too few values of group_by fill a group of 4 for a batch of 24"):
        next(iter(loader(streamload.Mix([grouped], endless=True), **GROUPS, batch_size=24)))
    with pytest.raises(DataError, match="no value of 'speaker' has group_size=50"):
        list(loader(grouped, **GROUPS | {"group_size": 50}, batch_size=50))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 8}, "not written in groups by 'speaker'.*--group-by speaker"),
        ({"batch_size": 6}, "needs a batch_size that it divides"),
        ({"max_duration": 8}, "needs a batch_size that it divides"),
        ({"batch_size": 8, "group_by": None}, "needs group_by"),
        ({"batch_size": 8, "concat": 3}, "pass one"),
        ({"batch_size": 8, "chunks": streamload.Chunks(0.2)}, "excludes chunks"),
    ],
)
def test_what_cannot_be_grouped_is_refused_at_once(shards, options, message):
    with pytest.raises(ValueError, match=message):
        loader(shards, **GROUPS | options)
