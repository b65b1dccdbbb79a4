"""What Hugging Face's `Trainer` iterates over, and how many updates its epochs make."""

import contextlib
import copy
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from streamload.distributed.lockstep import batch_sums, lockstep
from streamload.errors import DataError
from streamload.loading.loader import Loader
from streamload.pipeline.job import Batch

Inputs = Mapping[str, Any]

_EPOCHS_COUNTED_AHEAD = 20
_NO_BATCHES = (
    "the dataset has no batches: its filters leave out every sample, or drop_last does because "
    "no worker has batch_size samples"
)


class TrainerDataLoader:
    """The model's inputs for each step of a pass, with attributes that describe the latest step.

    Attributes:
        ids: The step's samples on this rank. A filler has none.
        is_last: Whether the pass ends with this step.
        place: The loader's state after this step. After the last, it is the next epoch's start.
    """

    def __init__(
        self, steps: lockstep, collate: Callable[[Batch], Inputs], new_loader: Callable[[], Loader]
    ) -> None:
        if steps.dataset.virtual_ranks:
            raise ValueError(
                "the Trainer counts batches and accumulates gradients in its own way, so it cannot "
                "keep the steps of virtual_ranks; leave that out, or write a loop around lockstep"
            )
        self._steps, self._collate, self._new_loader = steps, collate, new_loader
        self.dataset = steps.dataset
        self.ids: list[str] = []
        self.is_last = False
        self.place = steps.state_dict()
        self.is_endless = self.dataset.state_fingerprint().mix.endless
        self._is_reserved = self._trainer_is_next = False
        self._epoch = 0  # of the latest pass, or the next
        self._epoch_lengths: dict[int, int] = {}  # as far as they are known

    @property
    def is_countable(self) -> bool:
        return not self.is_endless and self.dataset.hours is not None

    def set_epoch(self, epoch: int) -> None:
        self._steps.set_epoch(epoch)
        self.place, self._epoch = self._steps.state_dict(), epoch

    def go_to(self, place: Mapping[str, Any]) -> None:
        self._steps.load_state_dict(place)
        self.place, self._epoch = self._steps.state_dict(), self._steps.epoch

    def _epoch_length(self, epoch: int) -> int:
        """An epoch's steps, with any from before a resume. All ranks must call it."""
        if epoch not in self._epoch_lengths:
            self._epoch_lengths[epoch] = self._steps.num_batches(epoch)
        if not self._epoch_lengths[epoch]:
            raise DataError(_NO_BATCHES)
        return self._epoch_lengths[epoch]

    def steps_left(self, steps_to_train: int) -> int:
        """The steps from `place` to the end of its epoch, if that can be counted.

        The worker that counts may take seconds to start, so it also counts the next epochs.
        """
        if not self.is_countable:
            return steps_to_train
        if self._epoch not in self._epoch_lengths:
            counted = -self.place["step"]
            for epoch in range(self._epoch, self._epoch + _EPOCHS_COUNTED_AHEAD):
                counted += self._epoch_length(epoch)
                if counted >= steps_to_train:
                    break
        return self._epoch_length(self._epoch) - self.place["step"]

    def updates_until(self, epochs: float, accumulation: int) -> int:
        """The optimizer's updates from `place` until so many epochs are done.

        Each epoch is counted, since their lengths differ and each ends with an update of its own.
        With epochs of 9, 10 and 11 steps and an accumulation of 2, 2.5 epochs are 5 + 5 + 3.
        """
        updates = 0
        for epoch in range(self._epoch, math.ceil(epochs)):
            steps_done = self.place["step"] if epoch == self._epoch else 0
            done = math.ceil(steps_done / accumulation)
            whole = done + math.ceil((self._epoch_length(epoch) - steps_done) / accumulation)
            share = min(epochs - epoch, 1)
            wanted = math.ceil(round(share * whole, 6))  # 2.1 - 2 is a little more than 0.1
            updates += max(wanted - done, 0)
        return updates

    def reserve(self, *, start_pass: bool) -> None:
        """Keep the place for the Trainer, which also hands this object to its callbacks.

        From now on, an iterator is a preview. With `start_pass`, the very next is the Trainer's.
        """
        self._is_reserved, self._trainer_is_next = True, start_pass

    def __iter__(self) -> Iterator[Inputs]:
        is_preview = self._is_reserved and not self._trainer_is_next
        self._trainer_is_next = False
        return self._preview() if is_preview else self._pass()

    def _preview(self) -> Iterator[Inputs]:
        """The epoch from its start, from a loader of its own, and without asking other ranks.

        Where the epoch's length is known, fillers make it up, for a callback that has collectives.
        """
        loader, steps_left = self._new_loader(), self._epoch_lengths.get(self._epoch, 0)
        loader.set_epoch(self._epoch)
        with contextlib.closing(loader.start_pass(filler=steps_left > 0)) as current:
            while (batch := next(current, None)) or steps_left > 0:
                batch, steps_left = batch or copy.deepcopy(current.filler), steps_left - 1
                assert batch
                yield self._collate(batch | {"totals": batch_sums(batch)})

    def _pass(self) -> Iterator[Inputs]:
        batches: Any = iter(self._steps)
        with contextlib.closing(batches):
            ahead = next(batches, None)
            if ahead is None and not self.place["step"]:
                raise DataError(_NO_BATCHES)
            while ahead is not None:
                batch, place = ahead, self._steps.state_dict()
                ahead = next(batches, None)
                self.ids = [] if batch["filler"] else list(batch["id"])
                self.is_last, self.place = ahead is None, place
                if self.is_last:
                    self._epoch_lengths[place["epoch"]] = place["step"]
                    self.place = self._steps.state_dict()
                yield self._collate(batch)
