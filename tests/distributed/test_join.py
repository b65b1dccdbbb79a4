import contextlib
import copy
import os
import warnings

import pytest
import torch
import torch.distributed as dist
from support.processes import free_port, run_ranks
from support.sets import ids, loader, make_shards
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


class _MixedPrecision(torch.optim.Optimizer):
    """Momentum in fp32 and a count in int16, whatever the weights are."""

    def __init__(self, weights):
        super().__init__(weights, {})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            state = self.state[weight]
            if not state:
                state.update(moment=torch.zeros(weight.shape), count=torch.tensor(300, dtype=torch.int16))
            state["count"] += 1
            weight -= 0.01 * state["moment"].mul_(0.9).add_(weight.grad)


class _Wrapper:
    """Holds an optimizer without being one."""

    def __init__(self, optimizer, copies=False):
        self.inner, self.step, self.copies = optimizer, optimizer.step, copies

    def state_dict(self):
        state = {"inner": self.inner.state_dict()}
        return copy.deepcopy(state) if self.copies else state

    def load_state_dict(self, state):
        self.inner.load_state_dict(state.pop("inner"))


def _train_in_bf16(rank):
    makers = {
        "NAdam": torch.optim.NAdam,
        "ASGD": torch.optim.ASGD,
        "mixed": _MixedPrecision,
        "wrapped": lambda weights: _Wrapper(_MixedPrecision(weights)),
    }
    results = {}
    for name, make in makers.items():
        model = DistributedDataParallel(torch.nn.Linear(4, 2).bfloat16())
        optimizer = make(model.parameters())
        for steps in (5 * rank, 4 - 2 * rank, 3):  # rank 0 has no state at first, and leads next
            with streamload.join(model, optimizer):
                for _ in range(steps):
                    model.zero_grad()
                    model(torch.randn(3, 4).bfloat16()).square().mean().backward()
                    optimizer.step()
        state = getattr(optimizer, "inner", optimizer).state_dict()["state"]
        results[name] = {"state": state, "weights": model.state_dict()}

    with (
        contextlib.nullcontext() if rank else pytest.raises(TypeError, match=r"turns .*moment.* into torch.bfloat16"),
        streamload.join(model, _Wrapper(optimizer.inner, copies=True)),
    ):
        if rank:
            model(torch.randn(3, 4).bfloat16()).sum().backward()
    return results


def test_optimizer_states_keep_their_own_dtypes():
    first, second = run_ranks(_train_in_bf16, 2)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    mixed = first["mixed"]["state"][0]
    assert mixed["moment"].dtype == first["NAdam"]["state"][0]["mu_product"].dtype == torch.float32
    assert mixed["count"].dtype == torch.int16 and mixed["count"] == 312


def _other_collectives(rank, shards):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def refuses(cause, model, *stateful):
        with pytest.raises(TypeError, match=f"{cause}.*lockstep"), streamload.join(model, *stateful):
            pass

    model = DistributedDataParallel(torch.nn.Linear(2, 2))
    refuses("ZeroRedundancyOptimizer", model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam))
    del model._use_python_reducer
    refuses("has no _use_python_reducer", model)
    layer = torch.nn.Linear(2, 2)
    delay = {"delay_all_reduce_named_params": [("bias", layer.bias)], "param_to_hook_all_reduce": layer.weight}
    refuses("delay_all_reduce_named_params", DistributedDataParallel(layer, **delay))
    with torch._dynamo.config.patch(optimize_ddp="python_reducer"):
        model = DistributedDataParallel(torch.nn.Linear(100, 1))
    refuses("python_reducer", torch.compile(model, backend="eager"))

    optimizer, fillers = torch.optim.Adam(model.parameters()), 0
    for batch in streamload.lockstep(loader(shards, shuffle=False, max_items=2)):
        optimizer.zero_grad()
        (model(batch["audio"][:, :100]).square().mean() * (not batch["filler"])).backward()
        optimizer.step()
        fillers += batch["filler"]
    return fillers, model.state_dict()


def test_what_join_cannot_shadow_is_sent_to_lockstep(tmp_path):
    shards = make_shards(tmp_path, [1.0] * 2 + [0.2] * 10, shuffle=False)
    (fillers, weights), (other_fillers, other_weights) = run_ranks(_other_collectives, 2, shards)
    assert fillers + other_fillers
    torch.testing.assert_close(weights, other_weights, rtol=0, atol=0)


class _Holder(torch.nn.Module):
    """A wrapper that streamload cannot know, with a frozen module beside the one that it trains."""

    def __init__(self, inner):
        super().__init__()
        self.inner, self.teacher = inner, torch.nn.Linear(2, 2).requires_grad_(False)

    def forward(self, inputs):
        return self.inner(inputs) - self.teacher(inputs)


def _train_wrapped(rank, port):
    from lightning.fabric import Fabric

    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2"}
    fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    wrappers = {
        "compiled": lambda layer: torch.compile(DistributedDataParallel(layer), backend="eager"),
        "nested": lambda layer: _Holder(_Holder(DistributedDataParallel(layer))),
        "fabric": fabric.setup_module,
    }
    results = {}
    for name, wrap in wrappers.items():
        layer = torch.nn.Linear(2, 2)
        model, optimizer = wrap(layer), fabric.setup_optimizers(torch.optim.Adam(layer.parameters()))
        with streamload.join(model, optimizer):
            for _ in range(3 + 2 * rank):
                optimizer.zero_grad()
                model(torch.randn(3, 2)).square().sum().backward()
                optimizer.step()
        results[name] = layer.state_dict(), optimizer.state_dict()["state"]
    return results


def test_join_finds_the_ddp_in_a_wrapper():
    early, late = run_ranks(_train_wrapped, 2, free_port())
    torch.testing.assert_close(early, late, rtol=0, atol=0)
    assert [adam[0]["step"] for _, adam in early.values()] == [5, 5, 5]


def _refusals(rank):
    from torch.distributed._composable import replicate
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

    def layer():
        return torch.nn.Linear(2, 2)

    def refuses(cause, model, *stateful):
        with pytest.raises(TypeError, match=f"{cause}.*lockstep"), streamload.join(model, *stateful):
            pass

    first, second = DistributedDataParallel(layer()), DistributedDataParallel(layer())
    refuses("no DistributedDataParallel in this Linear", layer())
    refuses("no DistributedDataParallel", replicate(layer()))
    refuses("no DistributedDataParallel", first.forward)
    refuses("FSDPModule", _Holder(fully_shard(layer())))
    refuses("FullyShardedDataParallel", FullyShardedDataParallel(layer(), device_id=torch.device("cpu")))
    refuses("SyncBatchNorm", torch.nn.Sequential(first, torch.nn.SyncBatchNorm(2, affine=False)))
    refuses("parameter 1.weight lies outside", torch.nn.Sequential(first, layer()))
    refuses("2 DistributedDataParallel", torch.nn.Sequential(first, second))
    refuses("2 DistributedDataParallel", first, second, torch.optim.SGD(second.parameters()))

    average = torch.optim.swa_utils.AveragedModel(first)  # holds a copy of the DDP, which never runs
    with streamload.join(first, average, first, torch.optim.SGD(first.parameters())):
        for _ in range(1 + rank):
            first(torch.ones(2)).sum().backward()
            average.update_parameters(first)
    return int(average.n_averaged)


def test_on_several_ranks_join_refuses_what_it_cannot_keep_in_step():
    assert run_ranks(_refusals, 2) == [2, 2]


def test_on_one_rank_join_does_nothing_without_ddp():
    model = torch.nn.Linear(2, 1)
    with streamload.join(model, torch.optim.SGD(model.parameters()), None):
        model(torch.ones(2)).backward()
    assert model.weight.grad.tolist() == [[1, 1]]
