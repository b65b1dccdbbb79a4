"""What commit 7d5ac32 released must keep working. Never record these fixtures again with newer code."""

import json
import shutil

import interface
import pytest
from scenarios import MEETINGS, SECOND, V1, assert_as_recorded, run_leg, scenarios

import streamload

RUNS = json.loads((V1 / "runs.json").read_text())
RELEASED = json.loads((V1 / "interface.json").read_text())


def test_every_scenario_was_recorded():
    assert list(RUNS) == list(scenarios(None))


@pytest.mark.parametrize("name", RUNS)
def test_released_states_give_the_released_batches(name, tmp_path):
    source, options, legs = scenarios(tmp_path)[name]()
    state = RUNS[name][0][0]["state"] | {"epoch": 3, "step": 0, "stages": [], "after_epoch": False}  # at first
    for leg, recorded in zip(legs, RUNS[name], strict=True):
        assert_as_recorded(run_leg(source, options, leg, state), recorded)
        state = recorded[0]["state"]


@pytest.mark.parametrize("folder", [SECOND, MEETINGS], ids=lambda folder: folder.name)
def test_released_sets_are_whole(folder):
    assert streamload.verify(folder, decode=True, jobs=1) == []


def assert_still_callable(released, current, is_positional):
    """Old parameters keep their places and defaults. New ones, and only those, may be left out or come later."""
    positional = [entry[0] for entry in released if is_positional(entry)]
    assert [entry[0] for entry in current if is_positional(entry)][: len(positional)] == positional
    defaults = {str(name): default for name, _, default in current}
    for name, _, default in released:
        assert default in ("required", defaults.pop(str(name))), name
    assert "required" not in defaults.values()


def test_released_names_and_arguments_remain():
    current = interface.names()
    assert len(RELEASED["names"]) > 50 and RELEASED["names"].keys() <= current.keys()
    for name, parameters in RELEASED["names"].items():
        assert_still_callable(parameters or [], current[name] or [], lambda entry: "POSITIONAL" in entry[1])


def test_released_commands_and_flags_remain():
    current = interface.flags()
    assert len(RELEASED["flags"]) == 7
    for command, parameters in RELEASED["flags"].items():
        assert_still_callable(parameters, current[command], lambda entry: entry[1] == "argument")


def test_a_rerun_of_convert_knows_the_released_output_and_completes_it(tmp_path):
    out = shutil.copytree(V1 / "converted", tmp_path / "out")
    summary = interface.convert_in_memory(out)
    assert summary.reused == summary.shards == 3
    (out / "shard-000001.tar").unlink()
    assert interface.convert_in_memory(out).reused == 2
    assert streamload.verify(out, decode=True, jobs=1) == []
