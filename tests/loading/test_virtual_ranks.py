"""The steps of virtual ranks, on any number of real ranks and workers. Process groups are in tests/distributed."""

import itertools

import numpy as np
import pytest
from benchmarks.range_server import web_server
from support.options import random_options
from support.sets import ids, imprint, lengths, loader, make_shards
from torch.utils.data import DataLoader

from streamload import DataError, Gain, Loader, Mix, ShardDataset, lockstep

VIRTUAL = 6


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return make_shards(tmp_path_factory.mktemp("other"), lengths(50), "other")


def jitter(batch, rng):
    return batch | {"drawn": (rng.random(), np.random.random())}


def unmarked(batch):
    return imprint({key: value for key, value in batch.items() if key != "last_in_step"})


def run(source, options, ranks, workers, state=None, steps=None):
    """Each step's batches, with None for those of a rank that has ended; and the loaders."""
    per_step, loaders, by_rank = VIRTUAL // ranks, [], []
    for rank in range(ranks):
        dataset = ShardDataset(source, rank=rank, world_size=ranks, virtual_ranks=VIRTUAL, **options)
        loaders.append(running := Loader(dataset, workers))
        if state:
            running.load_state_dict(state)
        batches = list(itertools.islice(running, steps and steps * per_step))
        assert [batch["last_in_step"] for batch in batches] == ([False] * (per_step - 1) + [True]) * (
            len(batches) // per_step
        )
        by_rank += [batches[stream::per_step] for stream in range(per_step)]
    return [list(step) for step in itertools.zip_longest(*by_rank)], loaders


def real(steps):
    return [[(batch and not batch["filler"] and unmarked(batch)) or None for batch in step] for step in steps]


@pytest.mark.parametrize("seed", range(6))
def test_steps_are_the_same_on_any_ranks_and_workers_and_resume_on_others(shards, other, seed):
    rng = np.random.default_rng(seed)
    options = random_options(rng) | {"batch_transforms": [jitter]}
    options["transforms"] = [*options.get("transforms", ()), Gain()]
    source = [shards, Mix([shards, other], temperature=2), Mix([shards, other], one_source_per_batch=True)][seed % 3]
    whole, (alone,) = run(source, options, 1, 1)
    alone.set_epoch(0)
    assert alone.num_batches() == VIRTUAL * len(whole)
    for ranks, workers in ((1, 4), (2, 2), (3, 1)):
        assert real(run(source, options, ranks, workers)[0]) == real(whole)

    first, loaders = run(source, options, 2, 1, steps=1)
    second, others = run(source, options, 3, 1, loaders[0].state_dict(), steps=1)
    state = others[0].state_dict()
    assert state == run(source, options, 1, 1, steps=2)[1][0].state_dict() and state["step"] == 2
    assert real(first + second + run(source, options, 1, 3, state)[0]) == real(whole)
    assert unmarked(alone.batch_at(state, rank=4, step=1)) == unmarked(whole[1][4])


def test_the_steps_are_those_of_so_many_real_ranks(shards):
    steps, (running,) = run(shards, {"max_duration": 2, "max_sample_duration": 0.9}, 1, 4)
    plain = [
        loader(shards, max_duration=2, max_sample_duration=0.9, rank=at, world_size=VIRTUAL) for at in range(VIRTUAL)
    ]
    assert real(steps) == real(itertools.zip_longest(*plain))
    assert running.stats()["samples"] + running.stats()["filtered"] == 200 and running.stats()["fillers"] > 0


def test_an_endless_mix_carries_on_within_a_step(shards, other):
    whole, cut = (loader(Mix([shards, other], endless=True), workers, virtual_ranks=4) for workers in (0, 3))
    passes = [batch for count in (3, 6, 21) for batch in itertools.islice(cut, count)]
    assert list(map(imprint, passes)) == list(map(imprint, itertools.islice(whole, 30)))


@pytest.mark.parametrize("delivered", [1, 5])
def test_a_state_from_within_a_step_resumes_on_the_same_ranks_only(shards, delivered):
    def steps(workers=0, **options):
        return lockstep(loader(shards, workers, **{"max_duration": 2, "virtual_ranks": 3} | options))

    whole, first = list(steps()), steps()
    list(itertools.islice(first, delivered))
    (resumed := steps(2)).load_state_dict(state := first.state_dict())
    assert resumed.batch_at(state)["id"] == whole[delivered]["id"] and resumed.num_batches() == len(whole)
    assert list(map(imprint, resumed)) == list(map(imprint, whole[delivered:]))  # with the whole step's totals
    assert whole[0]["totals"] == whole[2]["totals"] and whole[0]["totals"]["items"] == len(ids(whole[:3]))
    for change in ({"rank": 0, "world_size": 3}, {"virtual_ranks": None}, {"max_duration": 3}):
        (refused := steps(**change)).load_state_dict(state)
        with pytest.raises(DataError, match=r"saved within a step.*only on 1 ranks.*last_in_step"):
            next(iter(refused))


def test_virtual_ranks_may_be_turned_on_and_off_between_steps(shards):
    names, state = [], None
    for virtual, batches in ((None, 3), (4, 8), (2, 2), (None, None)):
        running = loader(shards, max_duration=2, virtual_ranks=virtual)
        if state:
            running.load_state_dict(state)
        names += ids(itertools.islice(running, batches))
        state = running.state_dict()
    assert len(names) == len(set(names)) == 200


def test_what_cannot_keep_the_steps_is_refused(shards):
    with pytest.raises(ValueError, match="virtual_ranks=6 cannot be dealt out to 4 ranks"):
        loader(shards, virtual_ranks=6, rank=0, world_size=4)
    with pytest.raises(ValueError, match="until='first'"):
        lockstep(loader(shards, virtual_ranks=2), until="first")
    with pytest.raises(TypeError, match=r"needs a streamload\.Loader"):
        next(iter(DataLoader(loader(shards, virtual_ranks=2).dataset, batch_size=None)))
    with pytest.raises(DataError, match="planned on an index"):
        loader(shards / "shard-000000.tar", virtual_ranks=2)


def test_global_generators_give_the_same_without_workers_and_are_put_back(shards):
    def drawn(workers):
        return [batch["drawn"] for batch in loader(shards, workers, virtual_ranks=2, batch_transforms=[jitter])]

    np.random.seed(0)
    assert drawn(0) == drawn(2)
    assert np.random.random() == np.random.RandomState(0).random()


def test_streams_that_fit_the_buffer_are_read_in_large_requests(shards):
    with web_server(shards) as server:
        samples = len(ids(loader(server.url, max_duration=2, max_items=1, virtual_ranks=VIRTUAL)))
        assert sum(".tar" in path for path, _, _ in server.requests) < samples / 2


def test_many_streams_leave_room_in_the_buffer_for_their_plans(shards):
    with web_server(shards) as server:
        batches = iter(loader(server.url, max_duration=1, buffer_mb=0.8, virtual_ranks=VIRTUAL))
        delivered = sum(batch["audio_lens"].sum().item() * 2 for batch in itertools.islice(batches, 3 * VIRTUAL))
        assert server.sent - delivered < 0.4e6
