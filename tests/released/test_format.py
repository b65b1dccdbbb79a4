"""Files of format version 1, which every later release must open. Never regenerate them or change these values."""

import hashlib
import json

import numpy as np
import pytest
from support import RATE, ROOT, loader
from test_planner import Synthetic, keys, run

import streamload
from streamload.hashing import uniform
from streamload.sampling.batching import Budget
from streamload.sampling.history import Stage
from streamload.sampling.layout import Layout, PlanData

V1 = ROOT / "tests/fixtures/v1"


def test_shards_of_version_1_open_whole():
    assert streamload.verify(V1 / "shards", decode=True, jobs=1) == []
    (audio,), (features,) = loader(V1 / "shards", load="audio"), loader(V1 / "shards")
    for n in range(24):
        expected = np.round(8000 * np.sin(np.arange(400 + 80 * n) * (n + 1) / 50)) / 32768
        at = audio["id"].index(f"clip.{n}")
        assert (audio["text"][at], audio["meta"][at]) == (f"número {n}", {"speaker": f"s{n % 3}"})
        assert np.array_equal(audio["audio"][at, : audio["audio_lens"][at]], expected)
        at = features["id"].index(f"clip.{n}")
        stored = features["features"][at, : features["features_lens"][at]].numpy()
        assert np.abs(stored - streamload.Fbank()(expected, RATE)).max() < 0.03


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
