import contextlib
import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from support import ids, loader, run_ranks
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

import streamload


def _train(rank, counts, accumulate, stock=False):
    """An uneven epoch, validation, and then a snapshot in the middle of an even epoch."""
    torch.manual_seed(0)
    model = DistributedDataParallel(
        torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 1))
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    scaler = torch.amp.GradScaler("cpu", init_scale=4, growth_interval=2)
    counters, filters = {"micro": 0}, list(warnings.filters)
    torch.manual_seed(rank)
    for epoch, steps in enumerate((counts[rank], 8)):
        model.train()
        with Join([model]) if stock else streamload.join(model, optimizer, scheduler, scaler, counters):
            for step in range(steps):
                counters["micro"] += 1
                due = counters["micro"] % accumulate == 0
                with contextlib.nullcontext() if due else model.no_sync():
                    scaler.scale(model(torch.randn(5, 4)).square().mean()).backward()
                if due:
                    scaler.step(optimizer)
                    scaler.update()
                    scheduler.step()
                    optimizer.zero_grad()
                if (epoch, step) == (1, 4):
                    state = {"weights": [weight.detach() for weight in model.parameters()], **counters}
                    state |= {"adam": optimizer.state_dict()["state"], "lr": optimizer.param_groups[0]["lr"]}
                    state |= {"epoch": scheduler.last_epoch, "scale": scaler.get_scale()}
                    snapshot = copy.deepcopy(state)
        if not stock:
            model.eval()
            with torch.no_grad():
                for _ in range(2 * rank):
                    model(torch.randn(5, 4))
            dist.all_reduce(total := torch.tensor([10.0]))
            assert total == 10 * len(counts) and warnings.filters == filters
    return snapshot


@pytest.mark.parametrize(("counts", "accumulate"), [((3, 7), 1), ((7, 3), 2), ((0, 5), 1), ((4, 0, 8), 3), ((5, 5), 2)])
def test_in_step(counts, accumulate):
    first, *others = run_ranks(_train, len(counts), counts, accumulate)
    assert first["micro"] == max(counts) + 5 and first["epoch"] == first["micro"] // accumulate
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


def test_stock_join_fails_the_same_check():
    early, late = run_ranks(_train, 2, (3, 7), 1, True)
    assert early["lr"] != late["lr"] and not torch.equal(early["weights"][0], late["weights"][0])


def _train_on_shards(rank, shards):
    torch.manual_seed(0)
    model = DistributedDataParallel(torch.nn.Linear(100, 1))
    optimizer = torch.optim.Adam(model.parameters())
    running, epochs = loader(shards, 2, max_duration=3 + 5 * rank, buffer_mb=1000), []
    for _ in range(2):
        with streamload.join(model, optimizer):
            epochs.append(batches := [])
            for batch in running:
                optimizer.zero_grad()
                model(batch["audio"][:, :100]).square().mean().backward()
                optimizer.step()
                batches.append(len(ids([batch])))
    return epochs, optimizer.state_dict()["state"]


def test_a_loader_with_uneven_ranks(shards):
    (many, state), (few, other) = run_ranks(_train_on_shards, 2, shards)
    assert len(many[0]) > len(few[0]) and state[0]["step"] == len(many[0]) + len(many[1])
    torch.testing.assert_close(state, other, rtol=0, atol=0)


def _sharded_optimizer(rank):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = DistributedDataParallel(torch.nn.Linear(2, 2))
    with (
        pytest.raises(TypeError) as caught,
        streamload.join(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)),
    ):
        pass
    return str(caught.value)


def test_what_join_cannot_shadow_is_sent_to_lockstep():
    assert "lockstep" in run_ranks(_sharded_optimizer, 2)[0]


def test_join_does_nothing_without_ddp():
    model = torch.nn.Linear(2, 1)
    with streamload.join(model, torch.optim.SGD(model.parameters()), None):
        model(torch.ones(2)).backward()
    assert model.weight.grad.tolist() == [[1, 1]]
