"""Loaders for Lightning's `Trainer`."""

import functools
import operator
from collections.abc import Generator, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from streamload.distributed.lockstep import lockstep
from streamload.errors import DataError, require
from streamload.loading.dataset import ShardDataset
from streamload.loading.loader import Loader
from streamload.pipeline.job import Batch
from streamload.printing import PrintsAsCall, call_text

if TYPE_CHECKING:
    import lightning.pytorch as pl
else:
    pl = require("lightning.pytorch", "lightning")

__all__ = ["DataModule"]


class DataModule(PrintsAsCall, pl.LightningDataModule):
    """Hands loaders to a stock `Trainer`, in `lockstep`, and saves their place in checkpoints.

    `train` is one loader. `val` and `test` are each one loader or several.

    With `limit_train_batches=N`, each of Lightning's epochs is the next N steps of the data, across
    the loader's own epochs. `until` applies to training; validation and testing always see every
    sample. Under `ModelParallelStrategy`, the processes of one replica get the same batches.
    """

    def __init__(
        self,
        train: Loader | None = None,
        val: Loader | Sequence[Loader] = (),
        test: Loader | Sequence[Loader] = (),
        *,
        until: str = "last",
    ) -> None:
        super().__init__()
        self._call = call_text(DataModule, locals())
        val, test = _listed(val), _listed(test)
        self._training = None if train is None else _Training(lockstep(train, until=until), self)
        for stage, loaders in (
            ("train", self._training),
            ("val", [_Evaluation(loader) for loader in val]),
            ("test", [_Evaluation(loader) for loader in test]),
        ):
            if loaders:  # Lightning takes any hook that is defined for a promise of data
                setattr(self, f"{stage}_dataloader", functools.partial(_given, loaders))
        self._datasets = [loader.dataset for loader in (train, *val, *test) if loader]
        if any(dataset.virtual_ranks for dataset in self._datasets):
            raise ValueError(
                "Lightning counts batches and accumulates gradients in its own way, so it cannot "
                "keep the steps of virtual_ranks; leave that out, or write a loop around lockstep"
            )
        self._ranked_by_strategy: list[ShardDataset] = []

    def setup(self, stage: str) -> None:
        strategy = self.trainer and self.trainer.strategy
        if isinstance(strategy, pl.strategies.ModelParallelStrategy):
            replica = strategy.distributed_sampler_kwargs
            for dataset in self._datasets:
                if dataset.given_rank is None:
                    dataset.given_rank = replica["rank"], replica["num_replicas"]
                    self._ranked_by_strategy.append(dataset)

    def state_dict(self) -> dict[str, Any]:
        return self._training.place() if self._training else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._training:
            self._training.resume(state_dict)

    def teardown(self, stage: str) -> None:
        if self._training:
            self._training.stop(self._training.place())
        while self._ranked_by_strategy:
            self._ranked_by_strategy.pop().given_rank = None

    def on_exception(self, exception: BaseException) -> None:
        self.teardown("fit")


class _Training:
    """One endless stream of steps, which Lightning takes in epochs.

    Lightning fetches a batch ahead to learn which is the last, and drops it when it stops early.
    The place to save, and to carry on from, is therefore looked up by the number of batches that it
    has trained on.
    """

    def __init__(self, steps: lockstep, module: DataModule) -> None:
        self._steps, self._module = steps, module
        self._start: dict[str, Any] | None = None
        self._stream: Generator[Batch | None, None, None] | None = None
        # The last few places, by the number of batches before them.
        self._places: dict[int, dict[str, Any]] = {}

    def place(self) -> dict[str, Any]:
        if self._places:
            return self._places[self._trained()]
        return self._start or self._steps.state_dict()

    def stop(self, place: dict[str, Any]) -> None:
        if self._stream:
            self._stream.close()
        self._start, self._stream, self._places = place, None, {}

    def resume(self, place: dict[str, Any]) -> None:
        if self._stream:
            # `estimated_stepping_batches` made Lightning fetch a batch before it read the
            # checkpoint. This has it drop that batch and set up its data again.
            self._private("fit_loop._combined_loader")
            self._trainer().fit_loop._combined_loader = None  # noqa: SLF001
        self.stop(place)

    def __iter__(self) -> Iterator[Batch]:
        trainer = self._trainer()
        if trainer.overfit_batches:
            self.stop(self._start or self.place())
        elif self._places and max(self._places) != self._trained():
            self.stop(self.place())
        self._stream = self._stream or self._run()
        # Lightning takes a limit for the epoch's length, and would not validate after an epoch that
        # ended sooner.
        limited = isinstance(trainer.limit_train_batches, int)
        begun = False
        for batch in self._stream:
            if batch is not None:
                begun = True
                yield batch
            elif begun and not limited:
                return

    def _run(self) -> Generator[Batch | None, None, None]:
        """Batches, with None after each of the loader's epochs."""
        if self._start:
            self._steps.load_state_dict(self._start)
        count = self._trained()
        self._places = {count: self._steps.state_dict()}
        while True:
            is_empty = self._steps.state_dict()["step"] == 0  # a resumed epoch may have no more
            for batch in self._steps:
                count, is_empty = count + 1, False
                self._places[count] = self._steps.state_dict()
                self._places.pop(count - 3, None)
                yield batch
            if is_empty:
                raise DataError(
                    "the training loader has no batches; with until='first', every rank needs one"
                )
            self._places[count] = self._steps.state_dict()
            yield None

    def _trainer(self) -> Any:
        if self._module.trainer is None:
            raise RuntimeError(
                "pass the DataModule itself to the Trainer: trainer.fit(model, datamodule=...)"
            )
        return self._module.trainer

    def _private(self, path: str) -> Any:
        """A part of the Trainer that Lightning has no public call for."""
        try:
            return operator.attrgetter(path)(self._trainer())
        except AttributeError:
            raise ImportError(
                f"Lightning's Trainer has no {path}; streamload is tested with 2.6, so install that"
            ) from None

    def _trained(self) -> int:
        # Lightning restores its counters last, after `configure_optimizers` may have begun a pass.
        restoring = self._private("_checkpoint_connector._loaded_checkpoint")
        if self._trainer().state.fn == "fit" and "loops" in restoring:
            return restoring["loops"]["fit_loop"]["epoch_loop.batch_progress"]["total"]["processed"]
        return self._private("fit_loop.epoch_loop.batch_progress.total.processed")


class _Evaluation:
    """The same batches on every pass."""

    def __init__(self, loader: Loader) -> None:
        self._steps = lockstep(loader)

    def __iter__(self) -> Iterator[Batch]:
        self._steps.set_epoch(1)  # or a pass cut short by `limit_val_batches` would draw a warning
        self._steps.set_epoch(0)
        return iter(self._steps)


def _listed(loaders: Loader | Sequence[Loader]) -> Sequence[Loader]:
    return loaders if isinstance(loaders, Sequence) else [loaders]


def _given(loaders: Any) -> Any:
    return loaders
