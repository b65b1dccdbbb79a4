"""`lockstep`: the same number of steps on every rank."""

import contextlib
import copy
import itertools
import json
import weakref
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from msgspec.structs import asdict

from streamload.checks import check_choice, check_positive
from streamload.errors import DataError
from streamload.loading.epoch_pass import Pass
from streamload.loading.loader import Loader
from streamload.loading.ranks import has_process_group
from streamload.loading.state.saved import to_json
from streamload.pipeline.job import Batch, Job
from streamload.printing import PrintsAsCall, call_text

_groups: "weakref.WeakKeyDictionary[Any, dict[float, Any]]" = weakref.WeakKeyDictionary()


class lockstep(PrintsAsCall):
    """Wraps a `Loader` so that every rank runs the same number of steps. It has the same methods.

    >>> for batch in lockstep(loader):
    ...     weight = 0 if batch["filler"] else world_size / batch["totals"]["items"]

    `totals` holds the step's sums over all ranks: `items`, `characters` and each `*_lens` that any
    rank's batch has. Ranks agree over a gloo group of their own, one step ahead, so neither the GPU
    nor other collectives wait.

    Processes whose datasets have the same `rank=`, as under tensor parallelism, are one replica of
    the model, and their batch counts once. `world_size` above is then the dataset's.

    With `virtual_ranks`, a step is several batches in a row. Each has the totals of the whole step,
    and the last has `last_in_step` set, so that is when to call the optimizer.

    Args:
        loader: This rank's loader.
        until: With "last", a rank that has run out gets batches marked `filler`, whose loss should
            count for nothing. With "first", all ranks stop when one runs out.
        timeout: Seconds to wait for another rank.
        group: A gloo group of the ranks that share the data, if not all do.
    """

    def __init__(
        self, loader: Loader, *, until: str = "last", timeout: float = 1800, group: Any = None
    ) -> None:
        if not isinstance(loader, Loader):
            raise TypeError(f"lockstep takes a streamload.Loader, not {type(loader).__name__}")
        check_positive(timeout=timeout)
        self._call = call_text(lockstep, locals())
        self._loader, self._timeout, self._given_group = loader, timeout, group
        self._until_first = check_choice("until", until, ("last", "first")) == "first"
        self.dataset = loader.dataset
        if self._until_first and self.dataset.virtual_ranks:
            raise ValueError(
                "with until='first', the end of an epoch would depend on the number of ranks, so "
                "it excludes virtual_ranks"
            )

    @property
    def epoch(self) -> int:
        return self._loader.epoch

    def set_epoch(self, epoch: int) -> None:
        self._loader.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        return self._loader.state_dict()

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self._loader.load_state_dict(saved)

    def stats(self) -> dict[str, float]:
        return self._loader.stats()

    def batch_at(
        self, saved: Mapping[str, Any], *, rank: int | None = None, step: int | None = None
    ) -> Batch:
        """As the loader's, and so without `totals`."""
        return self._loader.batch_at(saved, rank=rank, step=step)

    def worst_batches(self) -> dict[str, Batch]:
        return {
            name: batch | {"totals": batch_sums(batch)}
            for name, batch in self._loader.worst_batches().items()
        }

    def num_batches(self, epoch: int | None = None) -> int:
        """The common number of steps in an epoch, by default this one. All ranks must call it."""
        group = self._group()
        count = torch.tensor([self._loader.num_batches(epoch)])
        common = dist.ReduceOp.MIN if self._until_first else dist.ReduceOp.MAX
        if group:
            dist.all_reduce(count, common, group)
        return int(count)

    def __iter__(self) -> Iterator[Batch]:
        group = self._group()
        processes = dist.get_world_size(group) if group else 1
        needs_filler = processes > 1 and not self._until_first
        with contextlib.closing(self._loader.start_pass(needs_filler)) as current:
            adds_to_totals = True
            if group:
                data_ranks = self._compare_ranks(current.job, group)
                first_of_replica = data_ranks.index(current.job.rank)
                adds_to_totals = first_of_replica == dist.get_rank(group)
            names: list[str] = []
            ahead = _Offer(current, group, adds_to_totals, current.delivered_before)
            ahead.fetch(names)
            while True:
                offer = ahead
                with_data, totals = offer.outcome()
                if with_data < (processes if self._until_first else 1):
                    break
                names = sorted({*names, *totals})
                ahead = _Offer(current, group, adds_to_totals)
                for left in reversed(range(offer.size)):
                    # One batch of the next step for each of this one keeps the workers busy.
                    ahead.fetch(names, but=left)
                    batch = (
                        offer.batches.popleft() if offer.batches else copy.deepcopy(current.filler)
                    )
                    assert batch
                    batch["totals"] = {"items": 0, "characters": 0} | totals  # these two come first
                    current.step(batch)
                    yield batch
            if offer.batches:
                _count_left_over(current, offer.batches[0])
            current.finish()

    def _group(self) -> Any:
        if self._given_group or not has_process_group():
            return self._given_group
        made = _groups.setdefault(dist.group.WORLD, {})
        if self._timeout not in made:
            made[self._timeout] = dist.new_group(
                backend="gloo", timeout=timedelta(seconds=self._timeout)
            )
        return made[self._timeout]

    def _compare_ranks(self, job: Job, group: Any) -> list[int]:
        """Refuse to start unless all processes follow one plan and take all its parts between them.

        Returns the rank that each process's dataset has.
        """
        identity, options, _, mix = self.dataset.state_fingerprint()
        layout = job.stages[-1].layout
        mine = {
            **identity,
            **options,
            "mix": asdict(mix),
            "epoch": job.epoch,
            "history": (job.history, job.planner),
            "until": "first" if self._until_first else "last",
            "world_size": job.ranks,
            "virtual_ranks": self.dataset.virtual_ranks,
            "num_workers": layout.workers,
            "batch limits": asdict(layout.budget),
            "buffer_mb": layout.buffer_mb,
            "saved place": job.stages if len(job.stages) > 1 else job.stages[0].steps,
            "rank": job.rank,
        }
        views = _gather_json(to_json(mine), group)
        data_ranks = [view.pop("rank") for view in views]
        first = views[0]
        for number, view in enumerate(views):
            differences = [
                f"{name} is {first.get(name)!r} on rank 0 and {view.get(name)!r} on rank {number}"
                for name in first | view  # some options are listed only where they are set
                if view.get(name) != first.get(name)
            ]
            if differences:
                raise DataError(
                    f"ranks would overlap or miss data: {'; '.join(differences)}. Give all the same"
                )
        if (found := set(data_ranks)) != set(range(job.ranks)):
            raise DataError(
                f"the datasets are split for {job.ranks} ranks, but the processes took the "
                f"parts {sorted(found)}; correct rank= and world_size=, or leave them out"
            )
        return data_ranks


class _Offer:
    """This rank's batches of the next step, with the all-reduce that tells what the others have.

    The message has three flags, and two numbers for each name of a total that the pass has met:
    whether the batch has that key, and its sum. Only a step with a new name needs a second
    exchange, in which the ranks send their sums by name.
    """

    def __init__(self, current: Pass, group: Any, adds_to_totals: bool, delivered: int = 0) -> None:
        self._current, self._group, self._adds_to_totals = current, group, adds_to_totals
        self.size = self._missing = current.per_step - delivered
        self.batches: deque[Batch] = deque()  # all of the step's, or none if the rank has run out
        self._error: Exception | None = None

    def fetch(self, names: list[str], but: int = 0) -> None:
        """Fetch all but so many of the batches. With the last, the exchange begins."""
        try:
            if not self._error:
                self.batches.extend(itertools.islice(self._current, self._missing - but))
        except Exception as error:  # the other ranks must hear of it, or they would wait
            self._error = error
        self._missing = but
        if not but:
            self._send(names)

    def _send(self, names: list[str]) -> None:
        current, group, self._names = self._current, self._group, names
        self._sums = Counter[str]()
        fillers = [current.filler] if current.filler and not self.batches else []
        for batch in (*current.set_aside, *self.batches, *fillers):
            sums = batch_sums(batch)
            self._sums.update(sums if self._adds_to_totals else dict.fromkeys(sums, 0))
        current.set_aside.clear()
        has_new_name = not self._sums.keys() <= set(names)
        message: list[int] = [bool(self.batches), self._error is not None, has_new_name]
        for name in names:
            message += [name in self._sums, self._sums.get(name, 0)]
        self._message = torch.tensor(message, dtype=torch.int64)
        self._work = dist.all_reduce(self._message, group=group, async_op=True) if group else None

    def outcome(self) -> tuple[int, dict[str, int]]:
        """The number of processes with data, and the totals."""
        try:
            if self._work:
                self._work.wait()
            with_data, failed, with_new_name, *pairs = self._message.tolist()
            if not failed:
                return with_data, self._gather_totals() if with_new_name else self._totals(pairs)
        except RuntimeError as error:
            raise self._error or RuntimeError(
                "lockstep lost contact with another rank, which has died, hung or left its loop: "
                f"{error}"
            ) from None
        raise self._error or RuntimeError(
            "loading failed on another rank; its own error gives the cause"
        )

    def _totals(self, pairs: list[int]) -> dict[str, int]:
        counted = zip(self._names, pairs[0::2], pairs[1::2])
        return {name: total for name, with_key, total in counted if with_key}

    def _gather_totals(self) -> dict[str, int]:
        totals = Counter[str]()
        for sums in _gather_json(self._sums, self._group) if self._group else [self._sums]:
            totals.update(sums)
        return dict(sorted(totals.items()))


def _count_left_over(current: Pass, undelivered: Batch) -> None:
    """Go through the rest of a pass that another rank has ended."""
    delivered = current.counters["samples"] - _samples_in(undelivered)
    for _ in current:
        pass
    current.counters["left_over"] = current.counters["samples"] - delivered
    current.counters["samples"] = delivered


def _samples_in(batch: Batch) -> int:
    if batch["filler"] or not isinstance(batch.get("segments"), list):
        return batch_sums(batch)["items"]
    return sum(map(len, batch["segments"]))


def batch_sums(batch: Batch) -> dict[str, int]:
    """What a loss may be averaged over. A filler counts for nothing."""
    sums = {"items": len(batch.get("id", ())), "characters": sum(map(len, batch.get("text", ())))}
    for name, value in batch.items():
        if name.endswith("_lens") and torch.is_tensor(value):
            sums[name] = int(value.sum())
    return dict.fromkeys(sums, 0) if batch["filler"] else sums


def _gather_json(value: Any, group: Any) -> list[Any]:
    data = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
    size = torch.tensor([len(data)])
    dist.all_reduce(size, dist.ReduceOp.MAX, group)
    padded = torch.nn.functional.pad(data, (0, int(size) - len(data)), value=ord(" "))
    gathered = [torch.empty_like(padded) for _ in range(dist.get_world_size(group))]
    dist.all_gather(gathered, padded, group)
    return [json.loads(part.numpy().tobytes()) for part in gathered]
