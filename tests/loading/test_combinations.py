"""Seeded combinations of all options, on real shards: once, bounded, counted, and both kinds of resume."""

import itertools
from collections import Counter

import numpy as np
import pytest
from support.options import random_options
from support.recordings import corpus_of_kind
from support.sets import RATE, ids, imprint, lengths, make_shards

from streamload import Loader, Mix, ShardDataset, index

pytestmark = pytest.mark.filterwarnings("ignore:the state was saved with")


@pytest.fixture(scope="module")
def two_sets(tmp_path_factory):
    return [make_shards(tmp_path_factory.mktemp(name), lengths(40, seed=n), name) for n, name in enumerate("ab")]


@pytest.fixture(scope="module")
def sets_in_place(tmp_path_factory):
    folder, kinds = tmp_path_factory.mktemp("in-place"), ("files", "segments", "parquet")
    for n, kind in enumerate(kinds):
        index(
            corpus_of_kind(kind, folder / f"{kind}-corpus", lengths(40, seed=n)), folder / kind, shard_size=0.3, jobs=1
        )
    return [folder / kind for kind in kinds]


def assert_bounded(batch, options):
    audio = batch["audio"]
    assert audio.numel() <= options.get("pack", options.get("max_duration", np.inf) * RATE)
    assert len(batch["id"]) <= (options.get("batch_size") or options.get("max_items") or np.inf)
    assert batch["audio_lens"].max() <= options.get("crop", np.inf) * RATE
    assert not options.get("pad_to") or audio.shape[1] % (options["pad_to"] * RATE) == 0


@pytest.mark.parametrize("seed", range(3, 21))
def test_any_combination(two_sets, seed):
    assert_guarantees([two_sets[0], Mix(two_sets), Mix(two_sets, one_source_per_batch=True)][seed % 3], seed)


@pytest.mark.parametrize("seed", range(12))
def test_any_combination_on_corpora_where_they_lie(sets_in_place, seed):
    assert_guarantees([*sets_in_place, Mix(sets_in_place)][seed % 4], seed)


def assert_guarantees(source, seed):
    rng = np.random.default_rng(seed)
    options = random_options(rng)

    def run(ranks, workers, state=None, steps=None):
        loaders = [Loader(ShardDataset(source, rank=r, world_size=ranks, **options), workers) for r in range(ranks)]
        for running in loaders if state else ():
            running.load_state_dict(state)
        return loaders, [list(itertools.islice(running, steps)) for running in loaders]

    def names(ranks):
        return Counter(ids(itertools.chain(*ranks)))

    (alone, everything), layout = run(1, 0), (int(rng.integers(1, 4)), int(rng.choice([0, 0, 2])))
    total = names(everything).total() + alone[0].stats()["dropped"]
    loaders, whole = run(*layout)
    assert set(names(whole).values()) == {1}
    assert names(whole).total() + sum(running.stats()["dropped"] for running in loaders) == total
    loaders[0].set_epoch(0)
    assert loaders[0].num_batches() == len(whole[0])
    for batch in itertools.chain(*whole, loaders[0].worst_batches().values()):
        assert_bounded(batch, options)

    cut = max(len(whole[0]) // 2, 1)
    state = run(*layout, steps=cut)[0][0].state_dict()
    assert [list(map(imprint, rest)) for rest in run(*layout, state)[1]] == [list(map(imprint, w[cut:])) for w in whole]
    loaders, rest = run(layout[0] % 3 + 1, 0, state)
    delivered = names(batches[:cut] for batches in whole) + names(rest)
    assert set(delivered.values()) == {1}
    assert delivered.total() + sum(running.stats()["dropped"] for running in loaders) == total
