"""`ShardSet`: a shard set as a collection, for use outside training."""

from collections.abc import Iterator
from typing import Any

from streamload.printing import PrintsAsCall, call_text
from streamload.shards.format.fields import AUDIO, AudioField
from streamload.shards.id_lookup import Lookup
from streamload.shards.reader import SetReader
from streamload.shards.survey import samples_of
from streamload.storage.location import Location, PathLike, options_of


class ShardSet(PrintsAsCall):
    """A shard set's labels and single samples. It does not import torch.

    >>> shards = ShardSet("shards/train")
    >>> len(shards), [sample["text"] for sample in shards], shards["utt1"]["audio"]

    Iteration gives each sample's `id`, `text`, `meta` and `duration`, and reads no audio. A sample
    with speaker turns also has `turns` and `offset`, both in seconds of its `recording`.

    `shards[id]` adds each field that the sample has as a numpy array, with `sample_rates` for the
    audio fields and `sample_rate` for `audio`. Audio is float32 of (T,), or (channels, T) if there
    are several. The first look-up reads every index, and later ones read only their sample.

    It may stand for its location, as in `ShardDataset(shards)`, and brings its storage options.

    Args:
        location: The set's folder or URL, or that of its manifest.
        storage_options: For remote storage: `timeout`, `retries`, `headers`, and fsspec's options.

    Attributes:
        fields: By name, each field's `kind` ("audio" or "array") and whether it is `aligned`. An
            array also has its `dtype`, its `rate`, and the `shape` of one step.
    """

    def __init__(
        self, location: PathLike, *, storage_options: dict[str, Any] | None = None
    ) -> None:
        self._call = call_text(ShardSet, locals())
        self._set = SetReader(Location.of(location, storage_options))
        self.storage_options = options_of(location) or storage_options
        self._lookup = Lookup(self._set)
        self.fields = {name: field.stored() for name, field in self._set.fields.items()}

    def __fspath__(self) -> str:
        return self._set.location.url

    def __len__(self) -> int:
        return int(self._set.totals["samples"].sum())

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (sample.labels() for shard in self._set.shards() for sample in samples_of(shard))

    def __contains__(self, id: object) -> bool:
        return isinstance(id, str) and self._lookup.find(id) is not None

    def __getitem__(self, id: str) -> dict[str, Any]:
        if not isinstance(id, str):
            raise TypeError(f"a ShardSet gives samples by their id, which is a string, not {id!r}")
        if (sample := self._lookup.find(id)) is None:
            raise KeyError(f"{self._set.location} has no sample {id!r}")
        decoded, rates = sample.labels(), {}
        for name, stored in sample.fields().items():
            decoded[name] = values = sample.load(name)
            if isinstance(self._set.fields[name], AudioField):
                decoded[name] = values[:, 0] if values.shape[1] == 1 else values.T
                rates[name] = stored["rate"]
        return decoded | {"sample_rate": rates.get(AUDIO), "sample_rates": rates}
