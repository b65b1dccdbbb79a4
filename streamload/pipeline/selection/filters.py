"""What `keep` and `cost` see of a sample. It is made for every label that is planned."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from streamload.pipeline.selection.lengths import Lens
from streamload.shards.format.fields import CORE_FIELDS
from streamload.shards.format.index import Index
from streamload.shards.format.labels import Label
from streamload.units import MICROS

_OWN_SOURCE = (
    'a corpus in the Mix has a label "source" of its own, and keep and cost see that label as '
    'meta["source"]; the name of the set is always in sample["source"]'
)


class _RowLens(Mapping[str, int]):
    """One row's lengths. A field that this shard lacks has 0, as another shard may have it."""

    __slots__ = ("_lens", "_row")

    def __init__(self, lens: Lens, row: int) -> None:
        self._lens, self._row = lens, row

    def __getitem__(self, name: str) -> int:
        return self._lens[name].item(self._row) if name in self._lens else 0

    def __contains__(self, name: object) -> bool:
        return name in self._lens

    def __iter__(self) -> Iterator[str]:
        return iter(self._lens)

    def __len__(self) -> int:
        return len(self._lens)

    def __repr__(self) -> str:
        return repr(dict(self))


def views_of(
    index: Index,
    labels: Sequence[Label | None],
    rows: np.ndarray,
    micros: np.ndarray,
    lens: Lens,
    source: str | None,
) -> Iterator[dict[str, Any] | None]:
    """None where the label is damaged. Fields that are not in `lens` have their stored lengths."""
    stored = {name: index.payloads(name)["frames"][rows] for name in (*CORE_FIELDS, *index.further)}
    lens = {name: frames for name, frames in stored.items() if frames.any()} | lens
    for at, (row, seconds) in enumerate(zip(rows.tolist(), (micros / MICROS).tolist())):
        if (label := labels[row]) is None:
            yield None
            continue
        view = {
            "id": label.id,
            "text": label.text,
            "meta": label.meta,
            "duration": seconds,
            "lens": _RowLens(lens, at),
        }
        if source:
            view["source"] = source
            if label.meta.setdefault("source", source) != source:
                warnings.warn(_OWN_SOURCE, stacklevel=1)
        yield view
