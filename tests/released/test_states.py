"""A released state gives the batches that its release gave. Never record these fixtures again with newer code."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest
from support.planner import Synthetic, keys, run
from support.released import scenarios_v1 as version_1
from support.released import scenarios_v2 as version_2
from support.released.scenarios_v1 import V1, assert_as_recorded, make_loader, read_recorded, recorded_runs, run_leg
from support.released.scenarios_v2 import V2
from support.sets import loader
from support.states import as_version_2, by_distributed_checkpoint

from streamload.hashing import uniform
from streamload.sampling.batching.budget import Budget
from streamload.sampling.layout import Layout, PlanData
from streamload.sampling.resume.history import MixSettings, Stage

SCENARIOS = {1: version_1.scenarios, 2: version_2.scenarios}
RUNS = {1: recorded_runs(V1), 2: recorded_runs(V2)}
FIRST_STATES = {1: read_recorded(V1 / "first_states.json"), 2: read_recorded(V2 / "first_states.json")}


@pytest.mark.parametrize("version", RUNS)
def test_every_scenario_was_recorded(version):
    assert RUNS[version].keys() == FIRST_STATES[version].keys() == SCENARIOS[version](None).keys()
    assert {state["version"] for state in FIRST_STATES[version].values()} == {version}


@pytest.mark.parametrize(("version", "name"), [(version, name) for version in RUNS for name in RUNS[version]])
def test_released_states_give_the_released_batches(version, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # a Mix puts the names of its sets into the batches, so they must be the same
    options, legs = SCENARIOS[version](Path())[name]()
    state = FIRST_STATES[version][name]
    for (source, leg), recorded in zip(legs, RUNS[version][name], strict=True):
        assert_as_recorded(run_leg(source, options, leg, state), recorded)
        state = recorded[0]["state"]


@pytest.mark.parametrize("version", RUNS)
@pytest.mark.parametrize("name", ["no shuffle", "random chunks", "augmentation"])
def test_inverted_audio_is_not_taken_for_the_recorded(version, name):
    options, ((source, leg), *_) = SCENARIOS[version](None)[name]()
    inverting = [*options.get("batch_transforms", ()), lambda batch, rng: batch | {"audio": -batch["audio"]}]
    ranks = run_leg(source, options | {"batch_transforms": inverting}, leg, FIRST_STATES[version][name])
    with pytest.raises(AssertionError):
        assert_as_recorded(ranks, RUNS[version][name][0])


def is_whole_in_a_checkpoint(version, state):
    """Whether the keys that a new loader asks a distributed checkpoint for hold all that the state needs."""
    if version == 1:
        return state["options"]["mix"] is None
    return state["history"].keys() <= {"origin"}


@pytest.mark.filterwarnings("ignore:this checkpoint of a Mix", "ignore:the state was saved with")
@pytest.mark.parametrize(("version", "name"), [(v, name) for v in RUNS for name in RUNS[v] if "probes" not in name])
def test_released_distributed_checkpoints_load(version, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options, legs = SCENARIOS[version](Path())[name]()
    for (source, leg), recorded in zip(legs[:2], RUNS[version][name]):
        state = recorded[0]["state"]
        direct, stored = (make_loader(source, options | (leg.limits or {})) for _ in range(2))
        direct.load_state_dict(state)
        if is_whole_in_a_checkpoint(version, state):
            by_distributed_checkpoint(state, stored)
            assert place_of(stored) == place_of(direct)
        elif version == 2 and state["epoch"] and "began_in_version1" not in state["history"]:
            with pytest.warns(UserWarning, match="dcp_to_torch_save"):
                by_distributed_checkpoint(state, stored)


def place_of(running):
    """A single set's origin follows from its epoch, so a checkpoint need not give it."""
    state = as_version_2(running.state_dict())
    return state if running.dataset.pipeline.source.mix != MixSettings() else state | {"history": None}


def test_a_state_of_version_1_resumes():
    resumed = loader(V1 / "shards", 2, max_duration=0.3, seed=5)
    resumed.load_state_dict(json.loads((V1 / "state.json").read_text()))
    assert resumed.epoch == 2 and [batch["id"] for batch in resumed] == json.loads((V1 / "rest.json").read_text())


@pytest.mark.parametrize(
    ("by_source", "expected"), [(False, "c85304339c3d486d9ed0267956cb48a1"), (True, "2b8083d9bb7314376e921b9459229648")]
)
def test_the_plans_that_states_of_version_1_refer_to(by_source, expected):
    """Large enough for all lanes, several windows, and groups of old ranks."""
    sources = [Synthetic(np.split(1 + 9 * uniform(np.arange(40_000), n), 50), n, (0.9, 1.0, 1.1)) for n in range(2)]
    data = PlanData([sources[0].quota(0.7), sources[1].quota(1.6)], 3, by_source=by_source)
    stages = [Stage(Layout(10, 2, Budget(100), 2000), 31), Stage(Layout(3, 2, Budget(150, 40, 2000, 30), 200), 17)]
    batches = [keys([step]) for steps in run(data, stages, epoch=4, version=1) for step in steps]
    assert hashlib.md5(json.dumps(batches).encode()).hexdigest() == expected
