import itertools
import json
import shutil

import pytest
from support.sets import ids, imprint, lengths, loader, make_shards

import streamload
from streamload.storage.prefetch.read_ahead import ReadAhead

SMALL_WINDOWS = {"max_duration": 8, "buffer_mb": 0.6}


def saved(running):
    return json.loads(json.dumps(running.state_dict()))


def resumed(state, *arguments, **options):
    fresh = loader(*arguments, **options)
    fresh.load_state_dict(state)
    return fresh


def with_states(running):
    """An epoch's batches, and the state before each and after the last."""
    batches, states = [], [saved(running)]
    for batch in running:
        batches.append(imprint(batch))
        states.append(saved(running))
    return batches, states


@pytest.mark.parametrize(("epoch", "persistent"), [(0, False), (1, True)])
def test_every_cut_point(shards, epoch, persistent):
    how = (shards, 3, {"persistent_workers": persistent})
    first, second = loader(*how, **SMALL_WINDOWS), loader(*how, **SMALL_WINDOWS)
    for _ in range(epoch):
        list(first)
    batches, states = with_states(first)
    assert len(batches) > 15
    for cut, state in enumerate(states):
        second.load_state_dict(state)
        second.set_epoch(epoch)
        assert second.num_batches() == len(batches)
        assert list(map(imprint, second)) == batches[cut:]
    assert [ids(second) for _ in range(2)] == [ids(first) for _ in range(2)]


def test_three_resumes_in_a_row_one_saved_straight_after_loading(shards):
    whole, got, state = list(map(imprint, loader(shards, 2))), [], saved(loader(shards, 2))
    for steps in (3, 0, 4, None):
        running = resumed(state, shards, 2)
        got += map(imprint, itertools.islice(running, steps))
        state = saved(running)
    assert got == whole and (state["epoch"], state["step"]) == (1, 0)


def test_a_state_from_just_after_the_end_repeats_nothing(shards):
    running = loader(shards, 2)
    list(running)
    state, following = saved(running), ids(running)
    assert ids(resumed(state, shards, 2)) == following
    for first_epoch in (0, 1):  # a loop may have saved either number
        again, got = resumed(state, shards, 2), []
        for epoch in range(first_epoch, 2):
            again.set_epoch(epoch)
            got += ids(again)
        assert got == following


def test_a_peek_keeps_the_loaded_place_and_another_epoch_drops_it(shards):
    batches, states = with_states(loader(shards))
    running = resumed(states[4], shards)
    next(iter(running))
    assert list(map(imprint, running)) == batches[4:]
    running.load_state_dict(states[4])
    running.set_epoch(5)
    assert len(ids(running)) == 200


@pytest.mark.parametrize(
    "layouts",
    [
        [(2, 2, 4), (3, 1, 4)],
        [(2, 2, 4), (2, 4, 4)],
        [(2, 2, 4), (3, 1, 4), (1, 2, 4)],
        [(2, 2, 4), (2, 2, 2)],
        [(1, 0, 8), (2, 1, 3), (1, 0, 8)],
    ],
)
def test_changed_ranks_workers_or_budget(shards, layouts):
    state, delivered = None, []
    for stage, (ranks, workers, budget) in enumerate(layouts, 1):
        loaders = [loader(shards, workers, max_duration=budget, rank=rank, world_size=ranks) for rank in range(ranks)]
        audio = []
        for running in loaders:
            if state:
                running.load_state_dict(state)
            total = running.num_batches()
            batches = list(itertools.islice(running, 3 if stage < len(layouts) else None))
            delivered += ids(batches)
            audio.append(sum(int(batch["audio_lens"].sum()) for batch in batches))
        state = saved(loaders[0])
    assert total == 3 * (len(layouts) - 1) + len(batches)
    assert sorted(delivered) == [f"utt{number:04d}" for number in range(200)]
    assert max(audio) < 1.15 * min(audio)


def test_the_state_stays_small_through_many_changes(shards):
    state, delivered = saved(loader(shards)), []
    for change in range(40):
        running = resumed(state, shards, max_duration=1 + change % 2)
        delivered += next(iter(running))["id"]
        state = saved(running)
    assert len(json.dumps(state)) < 4096
    assert sorted(delivered + ids(resumed(state, shards))) == sorted(ids(loader(shards)))


def test_a_foreign_state_is_refused_with_both_values(shards, tmp_path):
    state = with_states(loader(shards))[1][2]
    with pytest.raises(streamload.DataError, match="seed was 0 and is now 7"):
        resumed(state, shards, seed=7)
    with pytest.raises(streamload.DataError, match=r"data was '200 samples, \w+' and is now '5 samples"):
        resumed(state, make_shards(tmp_path, lengths(5)))
    with pytest.raises(streamload.DataError, match=r"max_sample_duration was None and is now 0\.5"):
        resumed(state, shards, max_sample_duration=0.5)
    with pytest.raises(streamload.DataError, match=r"version 9.*upgrade"):
        resumed(state | {"version": 9}, shards)
    with pytest.raises(streamload.DataError, match="not a state"):
        resumed({"epoch": 1}, shards)


def test_no_audio_from_before_the_resume_point_is_read(shards, monkeypatch):
    _, states = with_states(loader(shards, max_duration=3))
    announced, read, expect, fetch = set(), [], ReadAhead.expect, ReadAhead.read

    def spy_expect(self, ranges, first=False):
        if ranges.file.location.suffix == "tar":
            announced.update((ranges.file, offset) for offset in ranges.offsets.tolist())
        expect(self, ranges, first)

    monkeypatch.setattr(ReadAhead, "expect", spy_expect)
    monkeypatch.setattr(ReadAhead, "read", lambda self, span: read.append(span[2]) or fetch(self, span))
    sizes = []
    for state in (states[2], states[-3]):
        announced.clear()
        read.clear()
        rest = iter(resumed(state, shards, max_duration=3))
        batches = [next(rest)]
        sizes.append(sum(read))
        assert len(ids([*batches, *rest])) == len(announced)
    assert max(sizes) < 2 * min(sizes)


def _tokens(sample, rng):
    return sample | {"draw": int(rng.integers(1 << 30))}


@pytest.fixture(scope="module")
def others(tmp_path_factory):
    return make_shards(tmp_path_factory.mktemp("others"), lengths(40, seed=1), prefix="other")


FEATURES = {
    "mix": lambda a, b: (streamload.Mix({a: 1, b: 1}), {}),
    "by source": lambda a, b: (streamload.Mix({a: 2, b: 1}, one_source_per_batch=True), {}),
    "endless": lambda a, b: (streamload.Mix({a: 1, b: 1}, hours=0.01, endless=True), {}),
    "filters": lambda a, b: (
        a,
        {"min_sample_duration": 0.3, "keep": lambda s: s["meta"]["speaker"] != "s1", "max_tokens": 200},
    ),
    "chunks": lambda a, b: (a, {"chunks": streamload.Chunks(0.25)}),
    "transforms": lambda a, b: (
        a,
        {
            "features": streamload.Fbank(),
            "transforms": [
                streamload.SpeedPerturb(),
                streamload.Gain(),
                streamload.AddNoise(b),
                streamload.Reverb(b),
                _tokens,
            ],
            "batch_transforms": [streamload.SpecAugment(), _tokens],
        },
    ),
}


@pytest.mark.parametrize("feature", FEATURES)
def test_each_feature_repeats_and_resumes(shards, others, feature):
    source, options = FEATURES[feature](shards, others)
    running, batches, states = loader(source, 2, **options, **SMALL_WINDOWS), [], [None]
    running.set_epoch(1)
    for batch in itertools.islice(running, 24):
        batches.append(imprint(batch))
        states.append(saved(running))
    again = loader(source, 2, **options, **SMALL_WINDOWS)
    again.set_epoch(1)
    for cut in (0, 1, 6, len(batches) - 1):
        if cut:
            again.load_state_dict(states[cut])
        assert [imprint(batch) for batch in itertools.islice(again, 24 - cut)] == batches[cut:]
    if len(batches) < 24:
        rest = ids(resumed(states[5], source, 3, **options, max_duration=5))
        assert sorted(rest) == sorted(name for names, _ in batches[5:] for name in names if name != "<filler>")


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"keep": lambda sample: True}, {"keep": lambda sample: sample["id"] != "utt0042"}),
        ({"count_tokens": len}, {"count_tokens": lambda text: len(text.split())}),
    ],
)
def test_a_function_that_answers_differently_is_refused(shards, before, after):
    states = with_states(loader(shards, **before))[1]
    with pytest.raises(streamload.DataError, match="answers differently"):
        list(resumed(states[3], shards, 1, **after))
    assert ids(resumed(states[0], shards, **after))


def test_a_resume_does_not_guess_at_a_lost_index(shards, tmp_path):
    copy = shutil.copytree(shards, tmp_path / "copy")
    state = with_states(loader(copy))[1][4]
    (copy / "shard-000001.idx").unlink()
    with pytest.raises(streamload.DataError, match=r"shard-000001\.idx.*resume cannot skip"):
        list(resumed(state, copy, on_error="skip"))
