"""Notices when Accelerate is about to split a dataset that is already split by rank."""

import inspect
import operator
import sys

# Accelerate's two ways to share out an iterable, and where each keeps its number of processes.
_SPLITTERS = {
    "DataLoaderDispatcher": operator.attrgetter("state.num_processes"),  # reads on rank 0 only
    "IterableDatasetShard": operator.attrgetter("num_processes"),  # each rank keeps every nth item
}


def check_not_split_again(ranks: int) -> None:
    """Raise if one of Accelerate's splitters is reading a dataset that is split for `ranks`.

    Accelerate tells a dataset nothing, so this looks for it among the callers. A forked worker
    still has its parent's callers. For a spawned one, call this while the dataset is pickled.
    """
    accelerate = sys.modules.get("accelerate.data_loader")
    if ranks == 1 or accelerate is None:
        return
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals is not vars(accelerate):
            continue
        caller = frame.f_locals.get("self")
        for name, processes in _SPLITTERS.items():
            if isinstance(caller, getattr(accelerate, name, ())) and processes(caller) > 1:
                raise RuntimeError(
                    f"this ShardDataset is already split for {ranks} ranks, and Accelerate's "
                    f"{name} would split it again and lose samples. With Hugging Face's Trainer, "
                    "use streamload.integrations.transformers.Trainer. With Accelerate, pass "
                    "prepare() streamload.lockstep(streamload.Loader(dataset)), not a DataLoader"
                )
