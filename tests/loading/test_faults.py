"""Seeded runs with faults: no healthy sample is lost or repeated, whatever one process happens to read."""

import itertools
import shutil
from collections import Counter

import numpy as np
import pytest
from benchmarks.range_server import RangeHandler, web_server
from support.options import is_kept, random_options
from support.sets import ids, imprint, lengths, loader, make_shards
from support.states import STORES
from torch.utils.data import get_worker_info

from streamload import DataError, Loader, Mix, ShardDataset
from streamload.storage.location import Location

pytestmark = pytest.mark.filterwarnings("ignore:the state was saved with")


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return make_shards(tmp_path_factory.mktemp("small"), lengths(60), shard_size=0.2)


class Garbling(RangeHandler):
    """With the fault "invert", a reply has the right length and the wrong bytes."""

    def send_file(self, file, fault=None, headers=None):
        if fault == "invert":
            (file := self.server.scratch / file.name).write_bytes(
                bytes(255 - np.fromfile(self.server.folder / file.name, np.uint8))
            )
        return super().send_file(file, None, headers)


@pytest.mark.parametrize("seed", range(8))
def test_one_bad_reply_to_one_worker_changes_nothing(small, tmp_path, seed):
    rng = np.random.default_rng(seed)
    options, suffix = random_options(rng) | {"on_error": "skip"}, ".tar" if seed % 4 == 3 else ".idx"
    replies, bad = itertools.count(), int(rng.integers(4 if suffix == ".tar" else 10))

    def fault(path, _):
        return "invert" if path.endswith(suffix) and next(replies) == bad else None

    with web_server(small, fault, handler=Garbling) as server:
        server.scratch = tmp_path
        running = Loader(ShardDataset(server.url, **options), 2)
        batches = list(map(imprint, running))
    assert [fault for _, _, fault in server.requests].count("invert") == 1
    assert batches == list(map(imprint, Loader(ShardDataset(small, **options), 2)))
    assert running.stats()["skipped"] == 0


def flip(file, share):
    data = bytearray(file.read_bytes())
    data[int(share * len(data))] ^= 0x10
    file.write_bytes(data)


@pytest.mark.parametrize("victim", [0, 1])
def test_an_index_that_one_worker_cannot_read_stops_the_pass_and_loses_nothing(small, monkeypatch, victim):
    def read(location, *span):
        is_victim = (worker := get_worker_info()) and worker.id == victim
        return b"garbled" if is_victim and location.name == "shard-000001.idx" else real_read(location, *span)

    real_read, running, delivered = Location.read, loader(small, 2, on_error="skip"), []
    with monkeypatch.context() as patch, pytest.raises(DataError, match="damaged for one worker and not for another"):
        patch.setattr(Location, "read", read)
        delivered.extend(running)
    (resumed := loader(small, 2, on_error="skip")).load_state_dict(running.state_dict())
    names = ids([*delivered, *resumed])
    assert len(set(names)) == len(names) == 60 - running.stats()["skipped"] - resumed.stats()["skipped"]


@pytest.mark.parametrize("seed", range(24))
def test_damage_that_is_restored_between_save_and_resume_moves_no_other_sample(small, tmp_path, seed):
    rng = np.random.default_rng(seed)
    options, copy = random_options(rng) | {"on_error": "skip"}, shutil.copytree(small, tmp_path / "copy")
    options |= {"drop_last": False} | ({"keep": is_kept} if seed % 3 == 1 else {})

    def rank(number=0, ranks=1):
        return Loader(ShardDataset(copy, rank=number, world_size=ranks, **options), 0)

    everything = Counter(ids(rank()))
    file = rng.choice(sorted(copy.glob("*.tar" if seed % 3 == 2 else "*.idx")))
    share = [0.05, 0.99, rng.random()][seed % 3]  # in the rows, in the labels, or anywhere in a tar
    flip(file, share)
    damaged = list(rank())
    cut, first = int(rng.integers(1, len(damaged))), rank()
    delivered = Counter(ids(itertools.islice(first, cut)))
    flip(file, share)

    STORES[seed % len(STORES)](first.state_dict(), resumed := rank())
    rest = list(resumed)
    assert file.suffix == ".tar" or list(map(imprint, rest)) == list(map(imprint, damaged[cut:]))
    assert Counter(ids(resumed)).total() >= everything.total() - 1  # the next epoch reads the restored file
    for number in range(2):
        (other := rank(number, 2)).load_state_dict(first.state_dict())
        delivered.update(ids(other))
    assert set(delivered.values()) == {1} and delivered.keys() >= set(ids(damaged))


@pytest.mark.parametrize(
    ("share", "options"), [(0.05, {}), (0.99, {"keep": is_kept}), (0.99, {"max_tokens": 90, "count_tokens": len})]
)
def test_several_ranks_cannot_skip_what_their_plans_need(small, tmp_path, share, options):
    copy = shutil.copytree(small, tmp_path / "copy")
    flip(copy / "shard-000001.idx", share)
    with pytest.raises(DataError, match=r"shard-000001\.tar, samples? \d+.*restore the file.*on one rank"):
        for rank in range(2):
            list(loader(copy, on_error="skip", rank=rank, world_size=2, **options))
    alone = loader(copy, 2, on_error="skip", **options)
    assert ids(alone) and (alone.stats()["skipped"] == 1) == bool(options)


@pytest.mark.parametrize("seed", range(8))
def test_a_steered_run_is_the_same_however_its_states_are_stored(small, shards, seed):
    rng, store = np.random.default_rng(seed), STORES[min(seed, len(STORES) - 1)]
    state, options, hours = None, random_options(rng), 20 / 3600
    for _ in range(5):
        if state and state["step"] == 0 and '"past"' not in state["stages"]:
            options = random_options(rng) | {"seed": options["seed"]}
        weight = rng.choice([0, 0.1, 0.5, 0.9]) if state or seed % 2 else 0
        source = Mix({small: 1 - weight, shards: weight}, hours=hours) if weight else small
        direct, stored = (Loader(ShardDataset(source, **options), 0) for _ in range(2))
        if state:
            direct.load_state_dict(state)
            store(state, stored)
        steps = rng.choice([None, 2, 3])
        batches, again = ([batch["id"] for batch in itertools.islice(one, steps)] for one in (direct, stored))
        state = direct.state_dict()
        assert again == batches and stored.state_dict() == state
