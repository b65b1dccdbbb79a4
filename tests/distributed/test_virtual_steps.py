"""Training with `virtual_ranks` on real process groups of several sizes."""

import contextlib
import io

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support.processes import run_ranks
from support.sets import ids, imprint, lengths, loader, make_shards
from torch.nn.parallel import DistributedDataParallel

import streamload

VIRTUAL, EPOCHS = 6, 2
DURATIONS = lengths(18, 0.8, 1.0) + lengths(70, 0.1, 0.3)


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """With a cap on items, the virtual ranks that get the short clips have far more batches."""
    return make_shards(tmp_path_factory.mktemp("uneven"), DURATIONS, shuffle=False, shard_size=0.2)


def hiss(sample, rng):
    """Draws from the given generator and from a global one, and drops some samples."""
    noise = np.random.normal(0, 0.01, len(sample["audio"]))
    return sample | {"audio": sample["audio"] + noise} if rng.random() < 0.9 else None


def virtual_steps(shards, workers, *more_transforms):
    options = {
        "max_duration": 2,
        "max_items": 3,
        "transforms": [streamload.SpeedPerturb(), streamload.Gain(), hiss, *more_transforms],
        "features": streamload.Fbank(),
        "batch_transforms": [streamload.SpecAugment()],
    }
    return streamload.lockstep(loader(shards, workers, virtual_ranks=VIRTUAL, **options), timeout=60)


def train(shards, workers, checkpoint=None):
    """This rank's batches, the checkpoint after each, and the last weights."""
    torch.manual_seed(0)
    layers = torch.nn.Sequential(torch.nn.Linear(80, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
    model, optimizer = DistributedDataParallel(layers), torch.optim.SGD(layers.parameters(), lr=0.05, momentum=0.9)
    steps, batches, checkpoints = virtual_steps(shards, workers), [], []
    parts = {"model": layers, "optimizer": optimizer, "loader": steps}
    if checkpoint:
        for name, part in parts.items():
            part.load_state_dict(checkpoint[name])
        for weight, gradient in zip(layers.parameters(), checkpoint["gradients"]):
            weight.grad = gradient

    for _ in range(steps.epoch, EPOCHS):
        for batch in steps:
            with contextlib.nullcontext() if batch["last_in_step"] else model.no_sync():
                errors = model(batch["features"] / 10).squeeze(-1) - 1
                is_real = torch.arange(errors.shape[1]) < batch["features_lens"][:, None]
                weight = 0 if batch["filler"] else dist.get_world_size() / batch["totals"]["features_lens"]
                (errors[is_real].square().sum() * weight).backward()
            if batch["last_in_step"]:
                optimizer.step()
                optimizer.zero_grad()
            batches.append(batch | {"epoch": steps.epoch})
            saved = {name: part.state_dict() for name, part in parts.items()}
            torch.save(saved | {"gradients": [one.grad for one in layers.parameters()]}, file := io.BytesIO())
            checkpoints.append(file.getvalue())
    return {"batches": batches, "checkpoints": checkpoints, "weights": layers.state_dict()}


def opened(checkpoint):
    return torch.load(io.BytesIO(checkpoint))


def _train(rank, shards, workers, checkpoint=None):
    return train(shards, workers, checkpoint and opened(checkpoint))


@pytest.fixture(scope="module")
def runs(uneven):
    """Each rank's result, by the number of ranks."""
    return {ranks: run_ranks(_train, ranks, uneven, workers) for ranks, workers in ((1, 4), (2, 2), (3, 1))}


def in_steps(run):
    """Each step's batches, in the order of their virtual ranks."""
    per_step = VIRTUAL // len(run)
    streams = [rank["batches"][stream::per_step] for rank in run for stream in range(per_step)]
    return list(zip(*streams, strict=True))


def imprints(run):
    """What a filler holds is left out, since it counts for nothing."""
    return [
        [batch["totals"] if batch["filler"] else imprint(batch | {"last_in_step": None}) for batch in step]
        for step in in_steps(run)
    ]


def assert_same_weights(run, other):
    for rank in run:
        torch.testing.assert_close(rank["weights"], other[0]["weights"], rtol=0, atol=1e-5)


def test_any_number_of_ranks_ends_with_the_same_weights(runs):
    start, end = opened(runs[1][0]["checkpoints"][0])["model"], runs[1][0]["weights"]
    assert all((end[name] - start[name]).abs().max() > 1e-3 for name in start)
    assert_same_weights(runs[2], runs[1])
    assert_same_weights(runs[3], runs[1])


def test_steps_with_their_fillers_and_totals_are_alike_on_any_number_of_ranks(runs):
    assert imprints(runs[1]) == imprints(runs[2]) == imprints(runs[3])
    steps = in_steps(runs[1])
    for step in steps:
        frames = sum(int(batch["features_lens"].sum()) for batch in step if not batch["filler"])
        assert {(batch["totals"]["items"], batch["totals"]["features_lens"]) for batch in step} == {
            (len(ids(step)), frames)
        }
    assert any(step[at]["filler"] and step[at + 1]["filler"] for step in steps for at in (0, 2, 4))  # a whole rank's
    for ranks, run in runs.items():
        marks = [False] * (VIRTUAL // ranks - 1) + [True]
        assert all([batch["last_in_step"] for batch in step] == marks * ranks for step in in_steps(run))


def test_two_ranks_and_then_three_end_with_the_same_weights(runs, uneven):
    after_two_steps = runs[2][0]["checkpoints"][2 * 3 - 1]
    assert opened(after_two_steps)["loader"] == opened(runs[1][0]["checkpoints"][2 * 6 - 1])["loader"]
    resumed = run_ranks(_train, 3, uneven, 2, after_two_steps)
    assert imprints(resumed) == imprints(runs[1])[2:]
    assert_same_weights(resumed, runs[1])


def _resume_after_each(rank, shards, checkpoints, cuts):
    """Rank 0's loader state serves all ranks. The gradients so far are each rank's own."""
    states = [
        opened(checkpoints[rank][cut - 1]) | {"loader": opened(checkpoints[0][cut - 1])["loader"]} for cut in cuts
    ]
    return [train(shards, 1, state) for state in states]


def test_a_state_from_within_a_step_resumes_on_several_ranks(runs, uneven):
    whole = runs[2]
    first_epoch = sum(batch["epoch"] == 0 for batch in whole[0]["batches"])
    cuts = [1, first_epoch - 1, len(whole[0]["batches"]) - 2]  # the first step, and both epochs' last
    results = run_ranks(_resume_after_each, 2, uneven, [rank["checkpoints"] for rank in whole], cuts)
    for unbroken, resumes in zip(whole, results):
        for cut, resumed in zip(cuts, resumes):
            assert list(map(imprint, resumed["batches"])) == list(map(imprint, unbroken["batches"][cut:]))
            assert_same_weights([resumed], whole)


def _fail(rank, shards, name):
    def fail(sample, rng):
        return 1 / (sample["id"] != name) and sample

    delivered = 0
    with pytest.raises(Exception) as failure:
        for _ in virtual_steps(shards, 2, fail):
            delivered += 1
    return delivered, str(failure.value)


def test_an_error_on_one_rank_ends_all_between_steps(runs, uneven):
    name = in_steps(runs[3])[2][2]["id"][0]  # in the third step, and the first of rank 1's two batches
    delivered, errors = zip(*run_ranks(_fail, 3, uneven, name))
    assert delivered == (4, 4, 4)
    assert "division by zero" in errors[1] and name in errors[1]
    assert "another rank" in errors[0] and "another rank" in errors[2]
