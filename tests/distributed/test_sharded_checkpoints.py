"""FSDP2 under `lockstep`, saved and loaded by torch.distributed.checkpoint."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support.processes import run_ranks
from support.sets import imprint, loader, make_shards
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

import streamload

pytestmark = pytest.mark.skipif(not hasattr(torch.cpu.Stream, "record_event"), reason="no FSDP2 on this torch's CPU")

EPOCHS, SAMPLES = 2, 72


def _train(rank, shards, folder, resume=None):
    """Saves after every step of a fresh run. Returns each step's epoch and batch, and the weights as they go."""
    torch.manual_seed(0)
    model = fully_shard(torch.nn.Sequential(torch.nn.Linear(100, 6), torch.nn.Tanh(), torch.nn.Linear(6, 6)))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    steps = streamload.lockstep(loader(shards, 1, max_items=7, transforms=[streamload.Gain()]))

    def state():
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "loader": steps}

    def whole_weights():
        return [weight.full_tensor().detach().clone() for weight in model.parameters()]

    if resume:
        dcp.load(saved := state(), checkpoint_id=folder / str(resume))
        set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])

    batches, weights = [], [whole_weights()]
    for epoch in range(steps.epoch, EPOCHS):
        for batch in steps:
            weight = 0 if batch["filler"] else dist.get_world_size() / batch["totals"]["items"]
            ((model(10 * batch["audio"][:, :100]) - 1).square().sum() * weight).backward()
            optimizer.step()
            optimizer.zero_grad()
            batches.append((epoch, imprint(batch)))
            weights.append(whole_weights())
            if not resume:
                dcp.save(state(), checkpoint_id=folder / str(len(batches)))
    return batches, weights


def _train_and_resume(rank, shards, folder):
    batches, weights = _train(rank, shards, folder)
    first_epoch = sum(epoch == 0 for epoch, _ in batches)
    for done in 2, first_epoch, first_epoch + 1:
        later_batches, later_weights = _train(rank, shards, folder, resume=done)
        assert later_batches == batches[done:] != []
        torch.testing.assert_close(later_weights, weights[done:], rtol=0, atol=0)
    return batches, weights


def test_fsdp2_resumes_within_an_epoch_on_any_number_of_ranks(tmp_path):
    shards = make_shards(tmp_path, [1.0] * 12 + [0.2] * (SAMPLES - 12))
    saving = run_ranks(_train_and_resume, 2, shards, tmp_path)
    resumed = run_ranks(_train, 3, shards, tmp_path, 2)

    torch.testing.assert_close(resumed[0][1][0], saving[0][1][2], rtol=0, atol=0)
    steps = [step for batches, _ in saving for step in batches[:2]]
    steps += [step for batches, _ in resumed for step in batches]
    assert any("<filler>" in names for batches, _ in saving for _, (names, _) in batches)
    for epoch in range(EPOCHS):
        delivered = [name for at, (names, _) in steps if at == epoch for name in names if name != "<filler>"]
        assert sorted(delivered) == [f"utt{number:04d}" for number in range(SAMPLES)]
