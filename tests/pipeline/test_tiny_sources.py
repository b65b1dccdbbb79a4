"""A window holds many passes over a tiny source. They are planned at once, into the batches of earlier releases."""

import hashlib
import itertools

import pytest
from support.sets import lengths, loader, make_shards

from streamload import Chunks, Mix, SpeedPerturb


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return make_shards(tmp_path_factory.mktemp("tiny"), lengths(7, seed=3), "tiny", shard_size=0.05)


@pytest.mark.parametrize(
    ("options", "recorded"),
    [
        ({}, "b54f80ee"),
        ({"crop": 0.5, "transforms": [SpeedPerturb()], "rank": 1, "world_size": 2}, "c9da79ae"),
        ({"shuffle": False, "bucket": False, "min_sample_duration": 0.3}, "827948a2"),
        ({"max_duration": None, "pack": 100_000}, "c2c48be8"),
        ({"chunks": Chunks(0.25)}, "590d6fd3"),
    ],
)
def test_the_batches_are_those_of_planning_pass_by_pass(tiny, options, recorded):
    running, seen = loader(Mix([tiny], hours=0.03), **options), hashlib.md5()
    for batch in running:
        seen.update(repr((batch["id"], batch["audio_lens"].tolist())).encode())
    seen.update(str(running.stats()["filtered"]).encode())
    assert seen.hexdigest()[:8] == recorded


def test_an_endless_mix_with_one_source_to_a_batch_keeps_its_turns(shards, tiny):
    mix = Mix({shards: 0.7, tiny: 0.3}, endless=True, one_source_per_batch=True)
    turns = [batch["id"][0][0] for batch in itertools.islice(loader(mix), 40)]
    assert "".join(turns) == "utututuututuutututuutututuututuutututuut"
