"""Sets and states of version 2, which every later release must open. Never record them again."""

import json

import numpy as np
import pytest
from field_tools import assert_same, unpadded
from scenarios import assert_as_recorded, run_leg
from scenarios_v2 import ADDED, FIELDS, LONG, LONG_RATE, LONG_SECONDS, TEXT, V2, fields_of, ramp, scenarios
from support import loader

import streamload

RUNS = json.loads((V2 / "runs.json").read_text().replace('"V2/', f'"{V2}/'))


def test_sets_of_version_2_open_whole():
    assert [streamload.verify(folder, decode=True, jobs=1) for folder in (FIELDS, ADDED, TEXT, LONG)] == [[]] * 4
    wanted = {f"f{number}": fields_of(number) for number in range(48)}
    assert_same(unpadded(loader(FIELDS)), wanted)
    assert_same(unpadded(loader(ADDED)), {name: f | {"first": f["codes"][0]} for name, f in wanted.items()})
    assert_same(unpadded(loader(TEXT)), {f"t{n}": {"words": np.arange(2 + n % 9)} for n in range(30)})
    assert np.array_equal(streamload.ShardSet(LONG)["long"]["audio"], ramp(0, LONG_SECONDS * LONG_RATE))


@pytest.mark.parametrize("name", scenarios())
def test_states_of_version_2_give_the_recorded_batches(name):
    (options, legs), state = scenarios()[name], None
    for (source, leg), recorded in zip(legs, RUNS[name], strict=True):
        assert_as_recorded(run_leg(source, options, leg, state), recorded)
        state = recorded[0]["state"]
