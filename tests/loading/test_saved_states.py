"""States that were edited or cut, checkpoints of earlier releases, and loops that would lose their place."""

import copy
import itertools
import json
import warnings

import pytest
from support.sets import ids, lengths, loader, make_shards
from support.states import as_version_2, by_distributed_checkpoint

from streamload import DataError, Mix


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return make_shards(tmp_path_factory.mktemp("other"), lengths(100), "other")


def after(steps, running):
    list(itertools.islice(running, steps))
    return running


def test_no_edited_character_of_a_state_passes(shards):
    running = after(12, loader(shards, max_duration=3))
    text, refused = json.dumps(running.state_dict()), 0
    for at in (at for at, character in enumerate(text) if character.isalnum()):
        try:
            edited = json.loads(text[:at] + chr(ord(text[at]) ^ 1) + text[at + 1 :])
        except ValueError:
            continue
        if edited.keys() >= {"sources", "history"}:  # without these two, which hold nothing, it is still whole
            with pytest.raises(DataError, match=r"state is damaged|upgrade streamload"):
                running.load_state_dict(edited)
            refused += 1
    assert refused > 300


def test_a_cut_state_is_refused_with_a_remedy(shards):
    running = after(3, loader(shards))
    state = running.state_dict()
    with pytest.raises(DataError, match=r"checksum, so it was edited or cut. Load an intact copy"):
        running.load_state_dict(state | {"stages": state["stages"][:-20]})
    for key in state.keys() - {"sources", "history"}:
        with pytest.raises(DataError, match="state is damaged"):
            running.load_state_dict({name: value for name, value in state.items() if name != key})


def test_a_state_without_a_checksum_must_agree_with_its_own_step(shards):
    running = after(3, loader(shards))
    state = as_version_2(running.state_dict())
    running.load_state_dict(copy.deepcopy(state))
    state["stages"][0][1] += 1
    with pytest.raises(DataError, match="step do not match"):
        running.load_state_dict(state)


def test_a_distributed_checkpoint_still_tells_another_run(shards):
    state = after(3, loader(shards, crop=0.5)).state_dict()
    with pytest.raises(DataError, match=r"crop was 0\.5 and is now None"):
        by_distributed_checkpoint(state, loader(shards))
    with pytest.raises(DataError, match="shuffle was True and is now False"):
        by_distributed_checkpoint(as_version_2(state), loader(shards, crop=0.5, shuffle=False))


def test_a_loader_can_be_rolled_back_by_a_distributed_checkpoint(shards):
    running = after(3, loader(shards))
    state = running.state_dict()
    epochs = [ids(running), ids(running)]
    by_distributed_checkpoint(state, running)
    rest = ids(running)
    assert 0 < len(rest) < 200 and rest == epochs[0][-len(rest) :] and ids(running) == epochs[1]


@pytest.mark.parametrize("steps", [None, 4])
@pytest.mark.parametrize("weight", [0.8, 0.1], ids=["same mix", "steered"])
def test_any_epoch_is_counted_without_moving_the_loader(shards, other, steps, weight):
    def mixed(weight):
        return loader(Mix({shards: weight, other: 1 - weight}, hours=60 / 3600), max_duration=1.5, keep=bool)

    state, running, untouched = after(steps, mixed(0.8)).state_dict(), mixed(weight), mixed(weight)
    running.load_state_dict(state)
    untouched.load_state_dict(state)
    counts = {epoch: running.num_batches(epoch=epoch) for epoch in range(5)}
    assert running.state_dict() == untouched.state_dict() and len(set(counts.values())) > 1
    for epoch in range(running.epoch, 5):
        batches = list(running)
        assert len(batches) + (steps if steps and not epoch else 0) == counts[epoch]
        assert ids(batches) == ids(untouched)
    running.set_epoch(0)
    assert running.num_batches() == len(list(running)) == running.num_batches(0)
    with pytest.raises(ValueError, match="whole number from 0"):
        running.num_batches(-1)


def test_passes_that_are_cut_short_again_and_again_draw_a_warning(shards):
    running = after(2, after(2, loader(shards)))
    with pytest.warns(UserWarning, match=r"two passes over epoch 0 were cut short.*set_epoch"):
        after(2, running)


def test_the_remedies_and_a_peek_draw_no_warning(shards):
    by_epoch, unshuffled, peeked = loader(shards), loader(shards, shuffle=False), loader(shards)
    endless, seen = loader(Mix([shards], endless=True)), set()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "two passes")
        for epoch in range(4):
            by_epoch.set_epoch(epoch)
            seen.add(frozenset(ids(itertools.islice(by_epoch, 2))))
            after(2, unshuffled), after(2, endless), list(after(1, peeked))
    assert len(seen) == 4
