import itertools
from collections import Counter

import numpy as np
import pytest
from support.processes import run_ranks
from support.sets import RATE, ids, lengths, loader, make_shards

import streamload
from streamload import Mix
from streamload.pipeline.sources.indexed import set_items
from streamload.shards.format import fields


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Its ids overlap with those of `shards`, and its clips are shorter."""
    return make_shards(tmp_path_factory.mktemp("large"), lengths(1500, 0.1, 0.4, seed=2), shard_size=0.25)


def drawn(batches):
    """(source, id, seconds) of each real sample."""
    real = (batch for batch in batches if not batch["filler"])
    return [(m["source"], i, n / RATE) for b in real for m, i, n in zip(b["meta"], b["id"], b["audio_lens"].tolist())]


def share(samples, source):
    return sum(seconds for name, _, seconds in samples if name == str(source)) / sum(s for *_, s in samples)


@pytest.mark.parametrize("by_source", [False, True])
@pytest.mark.parametrize("weight", [0.5, 0.2])
def test_shares_hold_in_every_tenth_of_an_epoch(shards, large, weight, by_source):
    mix = Mix({shards: weight, large: 1 - weight}, hours=1, one_source_per_batch=by_source)
    running = loader(mix, 2, max_duration=4)
    batches = [drawn([batch]) for batch in running]
    assert running.dataset.hours == pytest.approx(1) == pytest.approx(running.stats()["audio_seconds"] / 3600, rel=0.01)
    for tenth in np.array_split(np.arange(len(batches)), 10):
        assert share([sample for at in tenth for sample in batches[at]], shards) == pytest.approx(weight, abs=0.03)


def test_a_list_of_sets_gives_each_sample_once_and_a_temperature_evens_them(shards, large):
    samples = drawn(loader(Mix([shards, large]), 2))
    assert len(samples) == len(set(samples)) == 1700
    small = share(samples, shards)
    expected = small**0.5 / (small**0.5 + (1 - small) ** 0.5)
    assert share(drawn(loader(Mix([shards, large], temperature=2))), shards) == pytest.approx(expected, abs=0.01)


def test_a_small_source_repeats_reshuffled(shards, large):
    samples = [name for source, name, _ in drawn(loader(Mix({shards: 3, large: 1}))) if source == str(shards)]
    assert set(Counter(samples).values()) == {3, 4} and samples[:100] != samples[200:300]


def test_a_large_source_carries_on_until_it_is_covered(shards, large):
    hours = sum(lengths(1500, 0.1, 0.4, seed=2)) / 3600 / 8 / 0.25
    seen = Counter()
    for epoch in range(8):
        ranks = 1 + epoch % 3
        for rank in range(ranks):
            running = loader(Mix({shards: 0.75, large: 0.25}, hours=hours), rank=rank, world_size=ranks)
            running.set_epoch(epoch)
            seen.update(name for source, name, _ in drawn(running) if source == str(large))
    assert len(seen) == 1500 and set(seen.values()) == {1}


def test_an_endless_mix_goes_on_evenly(shards):
    endless = loader(Mix([shards], endless=True), 2)
    counts = Counter(
        ids(itertools.islice(endless, 40)) + ids(itertools.islice(endless, 60))
    )  # a new iterator carries on
    assert (
        len(counts) == 200 and max(counts.values()) - min(counts.values()) <= 2 and endless.state_dict()["step"] == 100
    )
    with pytest.raises(TypeError, match="endless"):
        endless.num_batches()


def _sources_by_step(rank, mix):
    plain = loader(mix, 2, max_duration=4)
    planned, batches = plain.num_batches(), list(plain)
    assert planned == len(batches)
    return [{meta["source"] for meta in batch["meta"]} for batch in batches], drawn(batches)


def test_one_source_per_batch_is_the_same_on_all_ranks(shards, large):
    ranks = run_ranks(_sources_by_step, 3, Mix([shards, large], one_source_per_batch=True))
    for step in itertools.zip_longest(*(sources for sources, _ in ranks), fillvalue=set()):
        assert len(set.union(*step)) == 1
    samples = [sample for _, samples in ranks for sample in samples]
    assert len(samples) == len(set(samples)) == 1700


def test_sets_that_are_not_alike_are_refused(shards, tmp_path):
    with pytest.raises(streamload.DataError, match="sample_rate="):
        loader(Mix([shards, make_shards(tmp_path, [0.5], rate=8000)]))
    with pytest.raises(ValueError, match="weight"):
        Mix({shards: 0})


def test_rejected_samples_are_counted_and_never_decoded(shards, monkeypatch):
    decoded, decode = [], fields.decode_into
    monkeypatch.setattr(fields, "decode_into", lambda *arguments: decoded.append(decode(*arguments)))
    options = {"min_sample_duration": 0.25, "max_sample_duration": 0.8, "keep": lambda s: s["meta"]["speaker"] != "s2"}
    ranks = [loader(shards, rank=rank, world_size=3, **options) for rank in range(3)]
    expected = [f"utt{n:04d}" for n, seconds in enumerate(lengths(200)) if 0.25 <= seconds <= 0.8 and n % 5 != 2]
    assert sorted(ids(itertools.chain(*ranks))) == expected and len(decoded) == len(expected)
    assert sum(rank.stats()["filtered"] for rank in ranks) == 200 - len(expected)
    with pytest.raises(streamload.DataError, match="no sample"):
        list(loader(shards, min_sample_duration=5))


@pytest.mark.parametrize("shard_size", [2, 0.1], ids=["few shards", "many shards"])
def test_ranks_stay_balanced_under_duration_limits(tmp_path, shard_size, monkeypatch):
    monkeypatch.setattr(set_items, "_PROBED_SAMPLES", 0)  # as in a large corpus, most weights are estimates
    ordered = make_shards(tmp_path, sorted(lengths(1000, 0.05, 0.6)), shuffle=False, shard_size=shard_size)
    ranks = [loader(ordered, rank=rank, world_size=4, shuffle=False, max_sample_duration=0.4) for rank in range(4)]
    assert len(ids(itertools.chain(*ranks))) == sum(seconds <= 0.4 for seconds in lengths(1000, 0.05, 0.6))
    audio = [rank.stats()["audio_seconds"] for rank in ranks]
    assert (
        max(audio) < 1.05 * min(audio)
        and sum(rank.stats()["filtered"] + rank.stats()["samples"] for rank in ranks) == 1000
    )


def test_a_very_strict_filter_finds_its_sample_or_says_that_there_is_none(shards, large, monkeypatch):
    monkeypatch.setattr(set_items, "_PROBED_SAMPLES", 0)
    monkeypatch.setattr(set_items, "PROBES", 2)
    assert ids(loader(large, keep=lambda sample: sample["id"] == "utt1234")) == ["utt1234"]
    with pytest.raises(streamload.DataError, match=r"no sample of .*large"):
        list(loader(Mix({large: 1, shards: 1}), keep=lambda sample: sample["duration"] > 0.5))


def _words(text):
    return len(text.split())


@pytest.mark.parametrize(("count", "cap"), [(None, 150), (_words, 30)])
def test_a_cap_on_padded_tokens(shards, count, cap):
    batches = list(loader(shards, 2, max_tokens=cap, count_tokens=count))
    padded = [len(batch["text"]) * max(map(count or len, batch["text"])) for batch in batches]
    assert len(ids(batches)) == 200 and 0.8 * cap < max(padded) <= cap
    with pytest.raises(streamload.DataError, match=r"sample \d+.*max_tokens=5.*keep="):
        list(loader(shards, max_tokens=5, count_tokens=count))


@pytest.mark.parametrize(
    "options", [{}, {"max_tokens": 300}, {"max_sample_duration": 0.3}, {"transforms": [streamload.SpeedPerturb()]}]
)
@pytest.mark.parametrize("name", ["shards", "large"])
def test_worst_batches_are_at_least_as_bad_as_any_in_an_epoch(request, name, options):
    running = loader(request.getfixturevalue(name), 1, **options)
    worst, batches = running.worst_batches(), [*running, *running]
    measures = {
        "longest": lambda batch: batch["audio"].shape[1],
        "most_items": lambda batch: len(batch["id"]),
        "most_tokens": lambda batch: len(batch["id"]) * max(map(len, batch["text"])),
    }
    assert set(worst) == set(measures)
    for key, measure in measures.items():
        assert measure(worst[key]) >= max(map(measure, batches))
        assert 0.5 * 8 * RATE * ("max_tokens" not in options) < worst[key]["audio"].numel() <= 8 * RATE
