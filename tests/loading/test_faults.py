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

from streamload import DataError, Loader, Mix, ShardDataset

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


@pytest.mark.parametrize("seed", range(24))
def test_damage_that_is_restored_between_save_and_resume_moves_no_other_sample(small, tmp_path, seed):
    """One rank meets the damage. It skips and counts it, or it stops and the run starts again."""
    rng = np.random.default_rng(seed)
    options, copy = random_options(rng) | {"on_error": "skip"}, shutil.copytree(small, tmp_path / "copy")

    def rank(number):
        return Loader(ShardDataset(copy, rank=number, world_size=2, **options), 0)

    whole = [list(rank(number)) for number in range(2)]
    cut = int(rng.integers(1, min(map(len, whole)) + 1))
    file, share = rng.choice(sorted(copy.glob("*.tar" if seed % 3 == 2 else "*.idx"))), rng.random()
    flip(file, share)
    first = rank(0)
    try:
        before = list(itertools.islice(first, cut))
    except DataError as error:
        assert file.suffix == ".idx" and file.stem in str(error) and "cannot pass over this" in str(error)
        return
    flip(file, share)
    lost = Counter(ids(whole[0][:cut])) - Counter(ids(before))
    assert lost.total() == first.stats()["skipped"] and not Counter(ids(before)) - Counter(ids(whole[0][:cut]))
    for number in range(2):
        STORES[seed % len(STORES)](first.state_dict(), resumed := rank(number))
        assert list(map(imprint, resumed)) == list(map(imprint, whole[number][cut:]))


@pytest.mark.parametrize("needs_labels", [{"keep": is_kept}, {"max_tokens": 90, "count_tokens": len}])
def test_a_damaged_label_is_skipped_unless_the_plan_needs_it(small, tmp_path, needs_labels):
    copy = shutil.copytree(small, tmp_path / "copy")
    flip(copy / "shard-000001.idx", 0.99)
    assert len(ids(loader(copy, on_error="skip"))) == 59
    with pytest.raises(DataError, match=r"shard-000001\.tar, sample \d+: its labels are damaged.*cannot pass over"):
        list(loader(copy, on_error="skip", **needs_labels))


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
