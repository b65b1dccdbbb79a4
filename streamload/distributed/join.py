"""`join`: torch's Join, with the training state brought along."""

import collections
import contextlib
import copy
import warnings
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Join, Joinable, JoinHook
from torch.nn.parallel import DistributedDataParallel

from streamload.loading.ranks import has_process_group

_HAVE_OWN_COLLECTIVES = {
    "FSDPModule",
    "FullyShardedDataParallel",
    "SyncBatchNorm",
    "ZeroRedundancyOptimizer",
}
# DDP has no public way to tell that it has another reducer than its default.
_OTHER_REDUCERS = {
    "_use_python_reducer": 'DDP under optimize_ddp="python_reducer"',
    "_delay_all_reduce_params": "DDP with delay_all_reduce_named_params",
}


@contextlib.contextmanager
def join(model: torch.nn.Module, *stateful: Any) -> Iterator[None]:
    """Let DDP ranks run different numbers of steps, and leave them all with the same state.

    >>> with join(model, optimizer, scheduler):
    ...     for batch in loader: ...

    On leaving, every rank gets the state of one that ran longest, and gradients are cleared.

    Args:
        model: A DistributedDataParallel, or a module around one, as `torch.compile` and Lightning
            Fabric make. On one rank any model will do.
        stateful: All else that steps change: optimizer, scheduler, GradScaler, and any counters
            in a dict. None is passed over.

    Raises:
        TypeError: On several ranks, unless one DDP holds all that is trained, and Join can stand in
            for all its collectives. So it refuses FSDP, ZeRO, DeepSpeed, `replicate`, SyncBatchNorm
            and a plain module. `lockstep` serves those.
    """
    objects = [value for value in stateful if value is not None]
    for value in objects:
        if not isinstance(value, MutableMapping) and not hasattr(value, "load_state_dict"):
            raise TypeError(
                f"join takes objects with state_dict and load_state_dict, or dicts; got {value!r}"
            )
    modules = list(model.modules()) if isinstance(model, torch.nn.Module) else []
    ddps = [module for module in modules if isinstance(module, DistributedDataParallel)]
    if has_process_group() and dist.get_world_size() > 1:
        obstacle = _other_collectives([*modules, *objects]) or _outside_ddp(model, ddps, objects)
        if obstacle:
            raise TypeError(f"{obstacle}; use streamload.lockstep(loader) in place of join")
    if not ddps:
        yield
        return

    ddp = ddps[0]
    context = Join([ddp, _StateSync(ddp, objects)])
    try:
        yield
        with warnings.catch_warnings():  # Join leaves a process-wide filter behind
            context.__exit__(None, None, None)
        # Buffers now agree, so validation needs no collective.
        ddp.require_forward_param_sync = False
    finally:
        Join([ddp], enable=False)  # or it stays armed, and its collectives pair up with the user's


def _other_collectives(parts: list[Any]) -> str | None:
    """A rank that has finished repeats only the collectives of DDP's default reducer."""
    causes = {kind.__name__ for part in parts for kind in type(part).__mro__}
    causes &= _HAVE_OWN_COLLECTIVES
    for ddp in (part for part in parts if isinstance(part, DistributedDataParallel)):
        for name, cause in _OTHER_REDUCERS.items():
            if not hasattr(ddp, name):
                causes.add(f"the DDP of torch {torch.__version__}, which has no {name}")
            elif getattr(ddp, name):
                causes.add(cause)
    return f"Join cannot stand in for the collectives of {min(causes)}" if causes else None


def _outside_ddp(model: Any, ddps: list[DistributedDataParallel], objects: list[Any]) -> str | None:
    """Gradients that the one DDP does not reduce are reduced by something that Join cannot see."""
    if not ddps:
        return f"there is no DistributedDataParallel in this {type(model).__name__}"
    # A listed DDP that no optimizer trains is only state, such as an average of the weights.
    groups = [group for value in objects for group in getattr(value, "param_groups", ())]
    optimized = {weight for group in groups for weight in group["params"]}
    listed = [value for value in objects if isinstance(value, DistributedDataParallel)]
    trained = {*ddps, *(ddp for ddp in listed if optimized.intersection(ddp.parameters()))}
    if len(trained) > 1:
        return f"Join cannot stand in for {len(trained)} DistributedDataParallel modules"
    reduced = set(ddps[0].parameters())
    for name, weight in model.named_parameters():
        if weight.requires_grad and weight not in reduced:
            return f"the parameter {name} lies outside the model's DistributedDataParallel"
    return None


class _Placeholder(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    on_cpu: bool


class _StateSync(Joinable, JoinHook):
    def __init__(self, ddp: DistributedDataParallel, objects: list[Any]) -> None:
        super().__init__()
        self._ddp, self._objects = ddp, objects

    def join_hook(self, **kwargs: Any) -> JoinHook:
        return self

    @property
    def join_device(self) -> torch.device:
        return self._ddp.join_device

    @property
    def join_process_group(self) -> Any:
        return self._ddp.join_process_group

    def post_hook(self, is_last_joiner: bool) -> None:
        self._ddp.zero_grad()  # an unfinished accumulation differs between ranks
        # DDP takes its parameters from the highest rank that ran longest, and so must the rest.
        candidate, ran_out_early = (dist.get_rank(), 0) if is_last_joiner else (-1, 1)
        vote = torch.tensor([candidate, ran_out_early], device=self.join_device)
        dist.all_reduce(vote, dist.ReduceOp.MAX, self.join_process_group)
        leader, some_ran_out_early = vote.tolist()
        if some_ran_out_early:
            for value in self._objects:
                if dist.get_rank() == leader:
                    self._send(value)
                else:
                    self._receive(value, leader)

    def _send(self, value: Any) -> None:
        """Tensors travel one by one, as a pickle would copy them all and name this rank's GPU."""
        rank, group, device = dist.get_rank(), self.join_process_group, self.join_device
        state = dict(value) if isinstance(value, MutableMapping) else value.state_dict()
        tensors = [tensor for _, tensor in _find_tensors(state)]
        placeholders = [_Placeholder(tuple(t.shape), t.dtype, t.is_cpu) for t in tensors]
        outline = _substitute(state, tensors, placeholders)
        dist.broadcast_object_list([(outline, placeholders)], rank, group, device)
        for tensor in tensors:
            dist.broadcast(_as_bytes(tensor.detach().to(device)), rank, group)

    def _receive(self, value: Any, leader: int) -> None:
        group, device = self.join_process_group, self.join_device
        message: list[Any] = [None]
        dist.broadcast_object_list(message, leader, group, device)
        (outline, placeholders), tensors = message[0], []
        for shape, dtype, on_cpu in placeholders:
            tensor = torch.empty(shape, dtype=dtype, device=device)
            dist.broadcast(_as_bytes(tensor), leader, group)
            tensors.append(tensor.cpu() if on_cpu else tensor)
        state = _substitute(outline, placeholders, tensors)
        if isinstance(value, MutableMapping):
            value.update(state)
        else:
            _load_exactly(value, state)


def _substitute(state: Any, old: list[Any], new: list[Any]) -> Any:
    """A copy of the state, with each of the `old` objects replaced by its `new` one."""
    return copy.deepcopy(state, memo=dict(zip(map(id, old), new)))


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Backends refuse some dtypes, such as int16. For a contiguous tensor this is a view."""
    return tensor.contiguous().view(-1).view(torch.uint8)


def _load_exactly(target: Any, state: Any) -> None:
    """Load a state, and undo the casts that loading makes.

    An optimizer casts what it loads to the dtype and device of the weights. With bf16 weights it
    would round fp32 moments here, while the rank that sent them goes on with them as they were.
    """
    sent = dict(_find_tensors(state))  # before loading, which may take the state apart
    target.load_state_dict(state)
    for path, held in _find_tensors(target.state_dict()):
        original = sent.get(path, held)
        device = original.device if original.is_cpu else held.device
        if (held.dtype, held.device) != (original.dtype, device):
            held.data = original.to(device)  # an optimizer's state_dict holds its live tensors

    for path, held in _find_tensors(target.state_dict()):
        if path in sent and held.dtype != sent[path].dtype:
            raise TypeError(
                f"join cannot make {type(target).__name__} equal on all ranks: its load_state_dict "
                f"turns {path} from {sent[path].dtype} into {held.dtype}; "
                "use streamload.lockstep(loader)"
            )


def _find_tensors(state: Any, path: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """Each tensor in nested containers, after a path such as "['state'][0]['exp_avg']"."""
    if torch.is_tensor(state):
        yield path, state
    elif isinstance(state, Mapping | list | tuple | collections.deque):
        for key, value in state.items() if isinstance(state, Mapping) else enumerate(state):
            yield from _find_tensors(value, f"{path}[{key!r}]")
