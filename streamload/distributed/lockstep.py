"""`lockstep`: the same number of steps on every rank."""

import contextlib
import copy
import json
import weakref
from collections import Counter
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

_groups: "weakref.WeakKeyDictionary[Any, dict[float, Any]]" = weakref.WeakKeyDictionary()


class lockstep:
    """Wraps a `Loader` so that every rank runs the same number of steps. It has the same methods.

    >>> for batch in lockstep(loader):
    ...     weight = 0 if batch["filler"] else world_size / batch["totals"]["items"]

    `totals` holds the step's sums over all ranks: `items`, `characters` and each `*_lens` that any
    rank's batch has. Ranks agree over a gloo group of their own, one step ahead, so neither the GPU
    nor other collectives wait.

    Processes whose datasets have the same `rank=`, as under tensor parallelism, are one replica of
    the model, and their batch counts once. `world_size` above is then the dataset's.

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
        self._loader, self._timeout, self._given_group = loader, timeout, group
        self._until_first = check_choice("until", until, ("last", "first")) == "first"
        self.dataset = loader.dataset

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
            ahead = _Offer(current, group, adds_to_totals, names)
            while True:
                offer = ahead
                with_data, totals = offer.outcome()
                if with_data < (processes if self._until_first else 1):
                    break
                names = sorted({*names, *totals})
                ahead = _Offer(current, group, adds_to_totals, names)
                batch = offer.batch or copy.deepcopy(current.filler)
                assert batch
                batch["totals"] = {"items": 0, "characters": 0} | totals  # these two come first
                current.step(batch["filler"])
                yield batch
            if offer.batch:
                _count_left_over(current, offer.batch)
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
            "world_size": layout.ranks,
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
        if (found := set(data_ranks)) != set(range(layout.ranks)):
            raise DataError(
                f"the datasets are split for {layout.ranks} ranks, but the processes took the "
                f"parts {sorted(found)}; correct rank= and world_size=, or leave them out"
            )
        return data_ranks


class _Offer:
    """This rank's next batch, with the all-reduce that tells what the other ranks have.

    The message has three flags, and two numbers for each name of a total that the pass has met:
    whether the batch has that key, and its sum. Only a step with a new name needs a second
    exchange, in which the ranks send their sums by name.
    """

    def __init__(self, current: Pass, group: Any, adds_to_totals: bool, names: list[str]) -> None:
        self._group, self._names = group, names
        self._error: Exception | None = None
        self._sums: dict[str, int] = {}
        self.batch: Batch | None = None
        try:
            self.batch = next(current, None)
            if delivered := self.batch or current.filler:
                sums = batch_sums(delivered)
                self._sums = sums if adds_to_totals else dict.fromkeys(sums, 0)
        except Exception as error:  # the other ranks must hear of it, or they would wait
            self._error = error
        has_new_name = not self._sums.keys() <= set(names)
        message: list[int] = [self.batch is not None, self._error is not None, has_new_name]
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
    delivered = current.counters["samples"] - batch_sums(undelivered)["items"]
    for _ in current:
        pass
    current.counters["left_over"] = current.counters["samples"] - delivered
    current.counters["samples"] = delivered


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
