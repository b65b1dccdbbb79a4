"""`join`: torch's Join, with the training state brought along."""

import contextlib
import warnings
from collections.abc import Iterator, MutableMapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Join, Joinable, JoinHook
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import keystr, tree_leaves_with_path, tree_map_only

from streamload.loading.ranks import has_process_group

_HAVE_OWN_COLLECTIVES = {
    "FSDPModule",
    "FullyShardedDataParallel",
    "SyncBatchNorm",
    "ZeroRedundancyOptimizer",
}


@contextlib.contextmanager
def join(model: torch.nn.Module, *stateful: Any) -> Iterator[None]:
    """Let DDP ranks run different numbers of steps, and leave them all with the same state.

    >>> with join(model, optimizer, scheduler):
    ...     for batch in loader: ...

    On leaving, every rank gets the state of one that ran longest, and gradients are cleared.

    Args:
        model: A DistributedDataParallel. With any other model, this does nothing.
        stateful: All else that steps change: optimizer, scheduler, GradScaler, and any counters
            in a dict. None is passed over.

    Raises:
        TypeError: If steps have collectives that Join cannot stand in for, as with FSDP, ZeRO,
            SyncBatchNorm or DDP's Python reducer. `lockstep` serves those.
    """
    objects = [value for value in stateful if value is not None]
    for value in objects:
        if not isinstance(value, MutableMapping) and not hasattr(value, "load_state_dict"):
            raise TypeError(
                f"join takes objects with state_dict and load_state_dict, or dicts; got {value!r}"
            )
    ddp = getattr(model, "_orig_mod", model)  # under torch.compile
    if has_process_group() and dist.get_world_size() > 1:
        _refuse_other_collectives(ddp, objects)
    if not isinstance(ddp, DistributedDataParallel):
        yield
        return

    context = Join([ddp, _StateSync(ddp, objects)])
    try:
        yield
        with warnings.catch_warnings():  # Join leaves a process-wide filter behind
            context.__exit__(None, None, None)
        # Buffers now agree, so validation needs no collective.
        ddp.require_forward_param_sync = False
    finally:
        Join([ddp], enable=False)  # or it stays armed, and its collectives pair up with the user's


def _refuse_other_collectives(model: torch.nn.Module, objects: list[Any]) -> None:
    """A rank that has finished repeats only the collectives of DDP's default reducer."""
    parts = (*model.modules(), *objects)
    causes = {kind.__name__ for part in parts for kind in type(part).__mro__}
    causes &= _HAVE_OWN_COLLECTIVES
    if getattr(model, "_use_python_reducer", False):
        causes.add('DDP under optimize_ddp="python_reducer"')
    if getattr(model, "_delay_all_reduce_params", None):
        causes.add("DDP with delay_all_reduce_named_params")
    if causes:
        raise TypeError(
            f"Join cannot stand in for the collectives of {min(causes)}; "
            "use streamload.lockstep(loader)"
        )


@dataclass
class _Slot:
    number: int


class _Blank(NamedTuple):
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
        group = self.join_process_group
        self._ddp.zero_grad()  # an unfinished accumulation differs between ranks
        # DDP takes its parameters from the highest rank among the last to join, and so must the
        # rest.
        vote = torch.tensor(
            [dist.get_rank() if is_last_joiner else -1, not is_last_joiner], device=self.join_device
        )
        dist.all_reduce(vote, dist.ReduceOp.MAX, group)
        leader, uneven = vote.tolist()
        if uneven:
            for value in self._objects:
                self._broadcast(value, leader)

    def _broadcast(self, value: Any, leader: int) -> None:
        """Tensors travel one by one, as a pickle would copy them all and name the leader's GPU."""
        group = self.join_process_group
        device = self.join_device
        leads = dist.get_rank() == leader
        is_dict = isinstance(value, MutableMapping)
        tensors: list[torch.Tensor] = []

        def take_out(tensor: torch.Tensor) -> _Slot:
            tensors.append(tensor)
            return _Slot(len(tensors) - 1)

        box: list[Any] = [None, None]
        if leads:
            skeleton = tree_map_only(
                torch.Tensor, take_out, dict(value) if is_dict else value.state_dict()
            )
            box = [
                skeleton,
                [_Blank(tuple(t.shape), t.dtype, t.device.type == "cpu") for t in tensors],
            ]
        dist.broadcast_object_list(box, leader, group, device)
        for at, blank in enumerate(box[1]):
            if leads:
                dist.broadcast(_as_bytes(tensors[at].detach().to(device)), leader, group)
            else:
                arrived = torch.empty(blank.shape, dtype=blank.dtype, device=device)
                dist.broadcast(_as_bytes(arrived), leader, group)
                tensors.append(arrived.cpu() if blank.on_cpu else arrived)
        if not leads:
            state = tree_map_only(_Slot, lambda slot: tensors[slot.number], box[0])
            if is_dict:
                value.update(state)
            else:
                _load_exactly(value, state)


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Backends refuse some dtypes, such as int16. For a contiguous tensor this is a view."""
    return tensor.contiguous().view(-1).view(torch.uint8)


def _load_exactly(target: Any, state: Any) -> None:
    """Load a state, and undo the casts that loading makes.

    An optimizer casts what it loads to the dtype and device of the weights. With bf16 weights it
    would round fp32 moments here, while the rank that sent them goes on with them as they were.
    """
    sent = _tensors_by_path(state)  # before loading, which may take the state apart
    target.load_state_dict(state)
    for path, held in _tensors_by_path(target.state_dict()).items():
        original = sent.get(path, held)
        device = original.device if original.is_cpu else held.device
        if (held.dtype, held.device) != (original.dtype, device):
            held.data = original.to(device)  # an optimizer's state_dict holds its live tensors

    for path, held in _tensors_by_path(target.state_dict()).items():
        if path in sent and held.dtype != sent[path].dtype:
            raise TypeError(
                f"join cannot make {type(target).__name__} equal on all ranks: its load_state_dict "
                f"turns {path} from {sent[path].dtype} into {held.dtype}; "
                "use streamload.lockstep(loader)"
            )


def _tensors_by_path(state: Any) -> dict[str, torch.Tensor]:
    leaves = tree_leaves_with_path(state)
    return {keystr(path): leaf for path, leaf in leaves if torch.is_tensor(leaf)}
