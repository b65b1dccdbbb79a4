"""Many resumes, impossible states, and a batch made again."""

import itertools
import json
import random
import shutil

import numpy as np
import pytest
import torch
from support.planner import Synthetic, asr_like, plan_of, run, seen
from support.sets import ROOT, ids, imprint, lengths, loader, make_shards
from support.states import as_version_2

import streamload
from streamload import DataError, Mix
from streamload.pipeline.sources.indexed import set_items
from streamload.sampling.batching.budget import Budget
from streamload.sampling.layout import Layout, PlanData
from streamload.sampling.resume.history import Stage


@pytest.mark.parametrize(("version", "changes", "endless"), [(2, 300, False), (2, 300, True), (1, 70, False)])
def test_any_number_of_changes_resumes(version, changes, endless):
    source = Synthetic([np.linspace(1, 2, 500)] * 4)
    data = PlanData([source.quota()], 0, endless)
    stages = [Stage(Layout(1 + at % 2, 1, Budget(4), 1000), 1) for at in range(changes)]
    # What the stages delivered shows in what is left: two to four samples in each of their batches.
    left = seen(run(data, [*stages, Stage(Layout(1, 1, Budget(4), 1000), 0)], limit=3000, version=version))
    if endless:
        assert left.keys() == source.samples.keys() and max(left.values()) - min(left.values()) <= 2
    else:
        assert set(left.values()) == {1} and 1.5 * changes <= 2000 - len(left) <= 4 * 1.5 * changes


def test_a_change_of_layout_does_not_put_two_passes_of_an_endless_run_into_one_batch():
    data = PlanData([Synthetic([np.linspace(1, 2, 100)]).quota()], 0, endless=True)
    stages = [Stage(Layout(2, 1, Budget(20), 1000), 2), Stage(Layout(1, 1, Budget(20), 1000), 0)]
    assert all(seen([[step]]).most_common(1)[0][1] == 1 for step in run(data, stages, limit=40)[0])


def test_a_worker_replans_only_the_old_ranks_beside_it():
    source = asr_like(200_000, 2000)
    stages = [Stage(Layout(ranks, 1, Budget(600), 30), 1) for ranks in (64, 60, 62, 56, 64)]
    next(plan_of(PlanData([source.quota()], 0), stages, rank=37).all_steps(37))
    assert len(source.opened) < 2000 * 10 / 64


def test_an_endless_unshuffled_share_that_is_empty_gives_fillers(shards, tmp_path):
    mix = Mix(
        {shards: 1, make_shards(tmp_path, [0.5], "lone"): 1}, endless=True, one_source_per_batch=True, hours=1 / 3600
    )
    ranks = [list(itertools.islice(loader(mix, shuffle=False, rank=rank, world_size=2), 12)) for rank in range(2)]
    assert sorted("lone0000" in ids(batches) for batches in ranks) == [False, True]
    assert all(len(batches) == 12 and ids(batches) for batches in ranks)


def _nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


@pytest.mark.parametrize(
    ("path", "value"),
    [
        (("stages", 0, 0, 0), 10**9),
        (("stages", 0, 0, 1), 10**9),
        (("stages", 0, 0, 2, 0), 0),
        (("stages", 0, 0, 2, 0), -1),
        (("stages", 0, 0, 2, 0), float("nan")),
        (("stages", 0, 0, 2, 0), None),
        (("stages", 0, 0, 2, 1), 0),
        (("stages", 0, 0, 3), 0),
        (("stages", 0, 1), 10**18),
        (("stages", 0, 1), 0),
        (("epoch",), 10**30),
        (("options", "shuffle"), _nested(100_000)),
        (("history",), {"origin": [0, [[0.0]]]}),
        (("history",), {"origin": [0, [[1.0, 1.0]]]}),
        (("history",), {"past": [[7, []]]}),
        (("version",), 0),
    ],
    ids=lambda value: str(value) if isinstance(value, tuple) else "",
)
def test_an_impossible_state_is_refused_on_loading(shards, path, value):
    running = loader(shards)
    next(iter(running))
    inner = state = as_version_2(running.state_dict())  # which has no checksum
    for key in path[:-1]:
        inner = inner[key]
    inner[path[-1]] = value
    with pytest.raises(DataError, match="state is damaged"):
        running.load_state_dict(state)


@pytest.mark.parametrize("change", [{"samples": 10**9}, {"samples": 0}, {"micros": 10**15}, {"quantiles": [5]}, None])
def test_an_impossible_manifest_is_refused_on_opening(tmp_path, change):
    folder = shutil.copytree(ROOT / "tests/fixtures/v1/shards", tmp_path / "set")  # format 1 has no checksum
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["shards"][0] |= change or {"deep": "HERE"}
    (folder / "manifest.json").write_text(json.dumps(manifest).replace('"HERE"', "[" * 2_000_000 + "]" * 2_000_000))
    with pytest.raises(DataError, match=r"manifest\.json: (lists impossible totals|is damaged)"):
        loader(folder)


@pytest.mark.parametrize("damaged", [0, 1], ids=["probed", "not probed"])
def test_a_damaged_label_cannot_change_what_keep_said(shards, tmp_path, monkeypatch, damaged):
    monkeypatch.setattr(set_items, "PROBES", 1)
    monkeypatch.setattr(set_items, "_PROBED_SAMPLES", 1)
    copy, options = (
        shutil.copytree(shards, tmp_path / "copy"),
        {"keep": lambda s: s["text"] != "word", "on_error": "skip"},
    )
    before, after = loader(copy, **options), loader(copy, **options)
    next(iter(before))
    index = sorted(copy.glob("*.idx"))[damaged]
    index.write_bytes(index.read_bytes().replace(b'"word"', b'"ward"', 1))
    after.load_state_dict(before.state_dict())
    with pytest.raises(DataError, match=rf"{index.stem}\.tar, sample \d+.* (has damaged labels|labels are damaged)"):
        list(after)


def _noisy(sample, rng):
    return sample | {"noise": np.array([rng.random(), random.random(), np.random.random(), torch.rand(1).item()])}


@pytest.mark.parametrize("indexed", [True, False])
def test_any_steps_batch_can_be_made_again(shards, indexed):
    source = shards if indexed else sorted(shards.glob("*.tar"))
    options = {"transforms": [_noisy], "max_duration": 4}
    running = loader(source, 3, rank=1, world_size=2, **options)
    running.set_epoch(2)
    batches, states = zip(*((imprint(batch), running.state_dict()) for batch in running))
    debugging, generator = loader(source, **options), torch.get_rng_state()
    assert [imprint(debugging.batch_at(states[4], rank=1, step=at)) for at in range(len(batches))] == list(batches)
    assert imprint(debugging.batch_at(states[4], rank=1)) == batches[5]
    assert torch.equal(generator, torch.get_rng_state()) and debugging.epoch == 0
    with pytest.raises(ValueError, match=f"no step {len(batches)} in epoch 2"):
        debugging.batch_at(states[4], rank=1, step=len(batches))
    with pytest.raises(ValueError, match="no rank 2"):
        debugging.batch_at(states[4], rank=2)
    with pytest.warns(UserWarning, match="saved with 3 workers.*batch_at"):
        debugging.load_state_dict(states[4])


def test_a_batch_from_before_a_change_of_layout_and_mix_can_be_made_again(shards, tmp_path):
    other, options = make_shards(tmp_path, lengths(40), "other"), {"transforms": [_noisy], "keep": bool}
    first, second = loader(shards, 2, **options), loader(Mix([other, shards]), 1, max_duration=5, **options)
    batches = list(itertools.islice(first, 3))
    second.load_state_dict(first.state_dict())
    batches += itertools.islice(second, 3)
    assert [imprint(second.batch_at(second.state_dict(), step=at))[0] for at in range(6)] == [b["id"] for b in batches]
    assert all(
        torch.equal(second.batch_at(second.state_dict(), step=at)["noise"], batches[at]["noise"]) for at in (1, 3)
    )


def test_a_state_of_tars_without_an_index_looks_at_them_once(shards, monkeypatch):
    running = loader(sorted(shards.glob("*.tar")))
    state = running.state_dict()
    monkeypatch.delattr(streamload.storage.location.Location, "size")
    assert running.state_dict() == state
