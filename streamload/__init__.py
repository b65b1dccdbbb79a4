"""Stream speech corpora into PyTorch training."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from streamload.audio.fbank import Fbank as Fbank
    from streamload.audio.mel import Mel as Mel
    from streamload.converting.adding import add_fields as add_fields
    from streamload.converting.corpus import convert as convert
    from streamload.converting.indexing import index as index
    from streamload.converting.merging import merge as merge
    from streamload.converting.relabelling import relabel as relabel
    from streamload.converting.verify import verify as verify
    from streamload.corpora.iterable import Array as Array
    from streamload.corpora.iterable import Audio as Audio
    from streamload.distributed.joining import join as join
    from streamload.distributed.stepping import lockstep as lockstep
    from streamload.errors import DataError as DataError
    from streamload.errors import StorageError as StorageError
    from streamload.loading.dataset import ShardDataset as ShardDataset
    from streamload.loading.feature_statistics import feature_stats as feature_stats
    from streamload.loading.loader import Loader as Loader
    from streamload.pipeline.mix import Mix as Mix
    from streamload.pipeline.positions import position_ids as position_ids
    from streamload.pipeline.spec_augment import SpecAugment as SpecAugment
    from streamload.pipeline.transforms import AddNoise as AddNoise
    from streamload.pipeline.transforms import Gain as Gain
    from streamload.pipeline.transforms import Reverb as Reverb
    from streamload.pipeline.transforms import SpeedPerturb as SpeedPerturb
    from streamload.pipeline.turns import speaker_targets as speaker_targets
    from streamload.sampling.chunks import Chunks as Chunks
    from streamload.shards.shard_set import ShardSet as ShardSet

# Names are imported on first use, so that the command line and conversion jobs do without torch.
_HOMES = {
    "audio.fbank": ["Fbank"],
    "audio.mel": ["Mel"],
    "converting.adding": ["add_fields"],
    "converting.merging": ["merge"],
    "shards.shard_set": ["ShardSet"],
    "converting.corpus": ["convert"],
    "converting.indexing": ["index"],
    "converting.relabelling": ["relabel"],
    "corpora.iterable": ["Array", "Audio"],
    "distributed.joining": ["join"],
    "distributed.stepping": ["lockstep"],
    "errors": ["DataError", "StorageError"],
    "loading.dataset": ["ShardDataset"],
    "loading.feature_statistics": ["feature_stats"],
    "loading.loader": ["Loader"],
    "pipeline.mix": ["Mix"],
    "pipeline.positions": ["position_ids"],
    "pipeline.transforms": ["AddNoise", "Gain", "Reverb", "SpeedPerturb"],
    "pipeline.spec_augment": ["SpecAugment"],
    "pipeline.turns": ["speaker_targets"],
    "sampling.chunks": ["Chunks"],
    "converting.verify": ["verify"],
}
__all__ = sorted(name for names in _HOMES.values() for name in names)


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
