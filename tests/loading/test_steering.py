"""A state loads into a mix with other weights or sources, and each source carries on where it was."""

import itertools
import json
import logging
import shutil
from collections import Counter

import numpy as np
import pytest
from support.planner import keys, random_layout, random_source
from support.sets import ROOT, ids, imprint, lengths, loader, make_shards
from support.states import as_version_2

from streamload import DataError, Mix
from streamload.loading.state.progress import Progress
from streamload.loading.state.progress import Run as RunSettings
from streamload.loading.state.saved import Fingerprint
from streamload.pipeline.job import Report
from streamload.pipeline.sources.known_sources import KnownSource
from streamload.pipeline.sources.mix import quotas_of
from streamload.sampling.layout import PlanData
from streamload.sampling.resume.history import MixSettings
from streamload.sampling.resume.replay import replay

pytestmark = pytest.mark.filterwarnings("ignore:the state was saved with")

SIZES = {"a": 300, "b": 200, "c": 100}
SECONDS = {f"{name}{n:04d}": s for name, size in SIZES.items() for n, s in enumerate(lengths(size, 0.05, 0.15))}


@pytest.fixture(scope="module")
def sets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("steering")
    return {n: make_shards(folder / n, lengths(size, 0.05, 0.15), n, shard_size=0.2) for n, size in SIZES.items()}


class Run:
    """A training run on several ranks, which is stopped, saved as JSON and resumed for each leg."""

    def __init__(self, sets, **options):
        self.sets, self.options, self.state, self.names = sets, {"max_duration": 0.6} | options, None, []

    def loaders(self, weights, ranks=1, workers=0, **mixing):
        mix = Mix({self.sets[name]: weight for name, weight in weights.items()}, **{"hours": 12 / 3600} | mixing)
        for rank in range(ranks):
            running = loader(mix, workers, rank=rank, world_size=ranks, **self.options)
            if self.state:
                running.load_state_dict(self.state)
            yield running

    def leg(self, weights, steps=None, ranks=1, workers=0, **mixing):
        loaders = list(self.loaders(weights, ranks, workers, **mixing))
        batches = [list(itertools.islice(running, steps)) for running in loaders]
        states = [json.loads(json.dumps(running.state_dict())) for running in loaders]
        assert states == states[:1] * ranks
        names = ids(filter(None, itertools.chain(*itertools.zip_longest(*batches))))
        self.state, self.names = states[0], self.names + names
        return names

    def assert_no_early_repeats(self):
        for source, size in SIZES.items():
            own = [name for name in self.names if name[0] == source]
            assert len(own) > size or len(set(own)) == len(own), source
            times = Counter(own)
            assert len(own) <= size or (len(times) == size and max(times.values()) - min(times.values()) <= 1), source


def share(names, source):
    return sum(SECONDS[name] for name in names if name[0] == source) / sum(map(SECONDS.get, names))


@pytest.mark.parametrize("steps", [None, 4], ids=["between epochs", "within one"])
@pytest.mark.parametrize("by_source", [False, True])
def test_new_weights_take_effect_and_no_source_is_rewound(sets, steps, by_source, caplog):
    run, how = Run(sets), {"ranks": 2, "one_source_per_batch": by_source}
    run.leg({"a": 0.8, "b": 0.2}, steps, **how)
    with caplog.at_level(logging.WARNING, "streamload"):
        assert share(run.leg({"a": 0.3, "b": 0.7}, **how), "a") == pytest.approx(0.3, abs=0.05)
    assert f"{sets['a']} was at weight 0.8 and is now at weight 0.3" in caplog.text
    for _ in range(8):
        assert share(run.leg({"a": 0.3, "b": 0.7}, **how), "a") == pytest.approx(0.3, abs=0.04)
        run.assert_no_early_repeats()
    assert len({name for name in run.names if name[0] == "a"}) == 300
    assert not as_version_2(run.state)["history"].get("past")  # all is paid, so the history is gone


@pytest.mark.parametrize("endless", [False, True])
def test_sources_join_rest_leave_and_return(sets, endless):
    run = Run(sets, keep=lambda sample: sample["duration"] > 0)
    legs = [({"a": 1}, 1, 0), ({"c": 1, "a": 1}, 2, 2), ({"a": 0, "b": 1, "c": 1}, 3, 0), ({"b": 1}, 1, 0)]
    for weights, ranks, workers in [*legs, ({"c": 1, "b": 1, "a": 1}, 2, 0)]:
        names = run.leg(weights, 3, ranks, workers, endless=endless, hours=9 / 3600 if endless else 18 / 3600)
        assert {name[0] for name in names} == {name for name in weights if weights[name]}
        run.assert_no_early_repeats()


def test_an_endless_run_takes_new_weights_and_gives_every_sample_before_any_again(sets):
    run = Run(sets)
    run.leg({"a": 0.8, "b": 0.2}, 11, ranks=2, endless=True, hours=2 / 3600)
    assert share(run.leg({"a": 0.3, "b": 0.7}, 90, 3, endless=True, hours=2 / 3600), "a") == pytest.approx(
        0.3, abs=0.03
    )
    for source, size in (("a", 300), ("b", 200)):
        first_pass = [name for name in run.names if name[0] == source][: size - 25]  # a window may span two passes
        assert len(set(first_pass)) == len(first_pass)
    assert len(set(run.names)) == 500


def test_a_steered_run_resumes_batch_for_batch(sets):
    run, weights = Run(sets), {"a": 0.2, "c": 0.8}
    run.leg({"a": 0.9, "b": 0.1}, 3, workers=2)
    (whole,) = run.loaders(weights, workers=2)
    expected = [imprint(batch) for _ in range(3) for batch in whole]
    names = [name for steps in (5, None, 2, None, None) for name in run.leg(weights, steps, workers=2)]
    assert names == [name for batch_ids, _ in expected for name in batch_ids]


def test_sources_are_known_by_their_data(sets, tmp_path, caplog):
    run = Run(sets)
    run.leg({"a": 2, "b": 1}, 4)
    (unmoved,) = run.loaders({"a": 2, "b": 1})
    run.sets = sets | {"a": shutil.copytree(sets["a"], tmp_path / "moved")}
    assert run.leg({"b": 1, "a": 2}) == ids(unmoved) and not caplog.text
    with pytest.raises(DataError, match="another run: data was '500 samples"):
        run.leg({"c": 1})


def test_a_plain_dataset_becomes_a_mix_and_back(sets):
    names, state = [], None
    for source, steps in ((sets["a"], 9), (Mix([sets["b"], sets["a"]]), 9), (sets["a"], None)):
        running = loader(source, max_duration=0.6)
        if state:
            running.load_state_dict(state)
        names += ids(itertools.islice(running, steps))
        state = running.state_dict()
    assert sorted(name for name in names if name[0] == "a") == sorted(name for name in SECONDS if name[0] == "a")


@pytest.mark.parametrize("steps", [None, 4])
def test_a_deleted_source_matters_only_while_its_batches_are_replanned(sets, tmp_path, steps):
    run = Run(sets | {"b": shutil.copytree(sets["b"], tmp_path / "b")})
    run.leg({"a": 1, "b": 1}, steps)
    shutil.rmtree(tmp_path / "b")
    if steps:
        with pytest.raises(DataError, match=r"/b has left the mix.*weight of 0"):
            run.leg({"a": 1})
        run.sets = sets
    assert share(run.leg({"a": 1, "b": 0} if steps else {"a": 1}), "a") == 1
    run.assert_no_early_repeats()


def test_a_resting_source_keeps_what_it_owes_without_the_state_growing(sets):
    run, sizes = Run(sets), []
    run.leg({"a": 1, "b": 1}, 4)
    for _ in range(4):
        run.leg({"a": 0, "b": 1})
        sizes.append(len(json.dumps(run.state)))
    assert len(set(sizes)) == 1
    with pytest.raises(DataError, match=r"min_sample_duration was.*has yet to give"):
        loader(Mix({sets["a"]: 0, sets["b"]: 1}), min_sample_duration=0.1).load_state_dict(run.state)
    for _ in range(3):
        run.leg({"a": 1, "b": 0})
    run.assert_no_early_repeats()
    assert len(set(run.names)) == 500


def test_a_state_of_version_1_is_steered_too(sets):
    run = Run(sets)
    run.state = as_version_2(next(run.loaders({"a": 0.8, "b": 0.2})).state_dict())  # which orders as version 1 does
    run.leg({"a": 0.8, "b": 0.2})
    run.leg({"a": 0.8, "b": 0.2}, 3)
    released = json.loads((ROOT / "tests/fixtures/v1/state.json").read_text())
    run.state = {key: as_version_2(run.state)[key] for key in released} | {"version": 1}
    run.state["options"]["mix"] = [[0.8, 0.2], 1.0, 12 / 3600, run.state["options"].pop("endless"), False]
    with pytest.raises(DataError, match="first load this state of an earlier release"):
        run.leg({"a": 1, "c": 1})
    assert share(run.leg({"a": 0.3, "b": 0.7}), "a") == pytest.approx(0.3, abs=0.05)
    run.leg({"a": 1, "c": 1})
    run.assert_no_early_repeats()


@pytest.mark.parametrize("steps", [None, 3])
def test_epochs_give_each_sample_once_again_after_the_open_pass(sets, steps):
    run = Run(sets)
    run.leg({"a": 0.3, "b": 0.7}, steps)
    running = loader(Mix([sets["a"], sets["c"]]), max_duration=0.6)
    running.load_state_dict(run.state)
    epochs = [ids(running) for _ in range(4)]
    assert sorted(epochs[2]) == sorted(epochs[3]) == sorted(name for name in SECONDS if name[0] in "ac")
    assert len(set(Counter(name for names in (run.names, *epochs) for name in names if name[0] == "a").values())) == 1
    running.set_epoch(0)  # before the origin, where cursors are negative
    assert len(set(ids(running))) == 400


@pytest.mark.parametrize("endless", [False, True])
def test_an_upsampled_source_finishes_its_pass_on_all_ranks_before_the_next(sets, endless):
    run, how = Run(sets), {"ranks": 4, "endless": endless, "hours": None}
    run.leg({"a": 0.9, "b": 0.1}, 6, **how)  # a's quota is one and a half passes
    run.leg({"a": 0.3, "b": 0.7}, 30, **how)
    run.leg({"a": 0.3, "b": 0.7}, 30, **how)
    first_pass = [name for name in run.names if name[0] == "a"][:270]  # ranks are not quite abreast
    assert len(set(first_pass)) == 270


def test_a_pass_with_a_new_source_and_keep_can_be_counted_and_started_over(sets):
    run = Run(sets, keep=bool)
    run.leg({"a": 1}, 3)
    (running,) = run.loaders({"a": 1, "c": 1})
    first = next(iter(running))
    assert running.num_batches() == 3 + len(batches := list(running)) and batches[0]["id"] == first["id"]
    with pytest.raises(ValueError, match="mix is not the state's"):
        running.batch_at(run.state, step=4)


def test_an_epoch_that_pays_debts_can_be_started_twice(sets):
    run = Run(sets)
    run.leg({"a": 1, "b": 1}, 2)
    run.leg({"a": 0.05, "b": 1})
    ((running,), passes) = run.loaders({"a": 0.05, "b": 1}), []
    for _ in range(2):
        running.set_epoch(1)
        passes.append(ids(running))
    assert passes[0] == passes[1]


def test_an_epoch_that_is_left_early_drops_its_history_too(sets, tmp_path):
    run = Run(sets | {"b": shutil.copytree(sets["b"], tmp_path / "b")})
    (running,) = run.loaders({"a": 1, "b": 1})
    next(iter(running))
    running.set_epoch(1)
    run.state = running.state_dict()
    shutil.rmtree(tmp_path / "b")
    assert share(run.leg({"a": 1}), "a") == 1


def test_a_source_that_has_left_need_not_fit_the_new_limits(sets, tmp_path):
    run = Run(sets | {"l": make_shards(tmp_path, [0.5] * 20, "l")})
    run.leg({"a": 1, "l": 1}, 4)
    run.options["max_duration"] = 0.3
    assert share(run.leg({"a": 1}, 5) + run.leg({"a": 1, "l": 0}), "a") == 1
    run.assert_no_early_repeats()


def test_keep_and_stats_tell_sources_apart(sets):
    def keep(sample):
        return sample["meta"]["source"] == sample["source"] == str(sets["a"]) or sample["duration"] < 0.1

    running = loader(Mix([sets["a"], sets["b"]]), 1, keep=keep)
    names = ids(running)
    assert set(names) == {name for name, s in SECONDS.items() if name[0] == "a" or (name[0] == "b" and s < 0.1)}
    for source in "ab":
        seconds = sum(SECONDS[name] for name in names if name[0] == source)
        assert running.stats()[f"audio_seconds/{sets[source]}"] == pytest.approx(seconds)
    assert running.dataset.hours * 3600 == pytest.approx(running.stats()["audio_seconds"])


@pytest.mark.parametrize("endless", [False, True])
@pytest.mark.parametrize("seed", range(9))
def test_any_history_of_mixes_and_layouts_gives_each_source_pass_by_pass(seed, endless):
    """On the planner alone. A source's samples must differ by at most one delivery once all are drawn evenly."""
    rng = np.random.default_rng(seed)
    sources = [random_source(rng, number, 5, 60) for number in range(3)]
    known = tuple(KnownSource(str(number)) for number in range(3))

    def data_of(mix):
        active = [sources[number] for number in mix.active]
        weights = quotas_of(mix, [int(source.weights.sum()) for source in active])
        quotas = [source.quota()._replace(weight=weight) for source, weight in zip(active, weights)]
        return PlanData(quotas, seed or None, endless, mix.by_source)

    def leg(state, mix, layout, steps):
        dataset = Fingerprint({"data": ""}, {}, known, mix)
        progress = Progress.from_state(state, dataset) if state else Progress(RunSettings(known, mix))
        progress.begin(layout)
        place, origins, longest = progress.place, set(), 0
        for rank in range(layout.ranks):
            plan, origin = replay(progress.run.planner, place.history, place.epoch, place.stages, [rank], data_of)
            taken = list(itertools.islice(plan.all_steps(rank), steps))
            delivered.update(key := keys(taken))
            assert {source for source, _, _ in key} <= set(mix.active)
            longest = max(longest, len(taken))
            origins.add(origin)
        assert len(origins) == 1
        for _ in range(longest):
            progress.step(Report())
        if longest != steps:
            progress.finish(Report(None, *origins))
        return as_version_2(progress.to_state(dataset))

    state, delivered, hours = None, Counter(), min(source.weights.sum() for source in sources) / 3600e6
    for _ in range(4 if endless else 8):
        weights = tuple(rng.permutation([1.0, *rng.choice([0, 0.1, 1, 5], 2)]).tolist())
        by_source = rng.integers(3) == 0 and (not endless or seed % 4 == 0)  # its paces take a while
        mix = MixSettings(weights, False, 1.0, float(hours), endless, bool(by_source))
        for _ in range(rng.integers(1, 3)):
            state = leg(state, mix, random_layout(rng, 12 if seed % 2 else 3), int(rng.integers(1, 4)))

    if not endless:  # pay all debts
        while state["stages"] or state["history"].get("past"):
            state = leg(state, MixSettings((1.0,) * 3, False, 1.0, float(hours)), random_layout(rng, 3), None)
    for source in sources:
        times = [delivered[key] for key in source.samples]
        if not endless:
            position, pass_size = state["history"]["origin"][2][source.number]
            assert set(times) <= {position // pass_size, -(-position // pass_size)}
        else:  # workers drift apart, by more the smaller their shares are
            assert max(times) - min(times) <= 2 + max(times) // 2
