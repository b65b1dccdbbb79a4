"""Seeded combinations of joined rows, groups, headroom and virtual ranks: once, bounded, counted and resumable."""

import itertools
from collections import Counter

import numpy as np
import pytest
from support.options import is_kept
from support.recordings import segment_rows
from support.sets import RATE, imprint, lengths, make_shards, write_manifest

import streamload
from streamload import Loader, Mix, ShardDataset
from streamload.loading.forecast import forecast

pytestmark = pytest.mark.filterwarnings("ignore:the state was saved with", "ignore:this is the batch of")


@pytest.fixture(scope="module")
def sets(tmp_path_factory):
    """Two of recordings with 48 segments each, and two of 60 utterances in groups."""
    made = {"segments": [], "speakers": []}
    for name in "ab":
        folder = tmp_path_factory.mktemp(name)
        rows = [
            row | {"id": name + row["id"], "speaker": f"s{row['offset'] % 9}"}
            for row in segment_rows(folder, "flac", 4, 12)
        ]
        streamload.convert(
            write_manifest(folder / "m.jsonl", rows), folder / "set", whole_recordings=True, shard_size=0.5, jobs=1
        )
        made["segments"].append(folder / "set")
        made["speakers"].append(make_shards(folder, lengths(60), name, group_by="speaker"))
    return made


def lengthen(sample, rng):
    return sample | {"audio": np.pad(sample["audio"], (int(rng.integers(RATE // 10 + 1)), 0))}


def random_options(rng, kind):
    def one_of(*choices):
        return choices[rng.integers(len(choices))]

    if kind == "groups":
        options = {"batch_size": 6, "group_by": "speaker", "group_size": one_of(2, 3)} | one_of({}, {"crop": 0.3})
    else:
        options = one_of({"max_duration": 7.0}, {"batch_size": 2}, {"pack": 7 * RATE, "cost": "audio"})
        options |= {"concat": 2.5} | ({"group_by": "speaker"} if kind == "end to end" else {})
    options |= {} if "pack" in options else {"pad_to": one_of(None, 0.25), "bucket": one_of(True, False)}
    options |= one_of({}, {"headroom": 0.1})
    options["transforms"] = one_of([], [streamload.SpeedPerturb()]) + ([lengthen] if "headroom" in options else [])
    options |= one_of({}, {"features": streamload.Fbank(), "load": ["audio"]}) | one_of({}, {"keep": is_kept})
    return options | {"shuffle": one_of(True, True, False), "buffer_mb": one_of(0.3, 100), "seed": int(rng.integers(9))}


def samples_in(ranks):
    batches = [batch for batch in itertools.chain(*ranks) if not batch["filler"]]
    rows = (row for batch in batches for row in batch.get("segments") or [[{"id": name}] for name in batch["id"]])
    return Counter(sample["id"] for row in rows for sample in row)


@pytest.mark.parametrize("seed", range(27))
def test_any_combination(sets, seed):
    rng, kind = np.random.default_rng(seed), ["segments", "end to end", "groups"][seed % 3]
    both = sets["segments" if kind == "segments" else "speakers"]
    source, options = (
        [both[0], Mix(both), Mix(both, one_source_per_batch=True)][seed // 3 % 3],
        random_options(rng, kind),
    )
    options["virtual_ranks"] = virtual = 2 if seed // 9 == 2 else None
    total = (48 if kind == "segments" else 60) * (1 if source is both[0] else 2)

    def run(ranks, workers, state=None, steps=None):
        loaders = [Loader(ShardDataset(source, rank=r, world_size=ranks, **options), workers) for r in range(ranks)]
        for running in loaders if state else ():
            running.load_state_dict(state)
        return loaders, [list(itertools.islice(running, steps)) for running in loaders]

    ranks, workers = int(rng.integers(1, 3)), int(rng.choice([0, 0, 2]))
    loaders, whole = run(ranks, workers)
    delivered, per_step = samples_in(whole), virtual // ranks if virtual else 1
    assert set(delivered.values()) == {1} and delivered.total() == sum(one.stats()["samples"] for one in loaders)
    assert sum(one.stats()[count] for one in loaders for count in ("samples", "filtered", "dropped")) == total
    assert loaders[0].num_batches(0) == len(whole[0])
    planned = forecast(loaders[0].dataset, ranks, max(workers, 1))["steps"]
    assert max(planned[:per_step]) * per_step == len(whole[0])
    for batch in itertools.chain(*whole, loaders[0].worst_batches().values()):
        assert batch["audio"].numel() <= options.get("pack", options.get("max_duration", np.inf) * RATE)
        assert batch["audio_lens"].max() <= (options.get("concat", 1.2) + options.get("headroom", 0)) * RATE

    cut = max(min(map(len, whole)) // per_step // 2, 1) * per_step
    state = run(ranks, workers, steps=cut)[0][0].state_dict()
    assert [list(map(imprint, rest)) for rest in run(ranks, workers, state)[1]] == [
        list(map(imprint, w[cut:])) for w in whole
    ]
    assert loaders[0].batch_at(state, rank=0, step=0)["audio"].equal(whole[0][0]["audio"])
    after = samples_in(batches[:cut] for batches in whole) + samples_in(run(3 - ranks, 0, state)[1])
    assert set(after.values()) == {1} and (kind == "groups" or after == delivered)
