"""Running the filters on an index, and what `keep` and `cost` see of a sample."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from streamload.hashing import digest
from streamload.pipeline.options import Options
from streamload.pipeline.selection.lengths import Lens, whole_lens
from streamload.shards.format.fields import CORE_FIELDS
from streamload.shards.format.index import Index
from streamload.shards.format.labels import Label
from streamload.units import MICROS

_OWN_SOURCE = (
    'a corpus in the Mix has a label "source" of its own, and keep and cost see that label as '
    'meta["source"]; the name of the set is always in sample["source"]'
)


@dataclass(frozen=True)
class Selection:
    """An index with the answers of the filters, which are the same in every epoch."""

    index: Index
    kept: np.ndarray
    tokens: np.ndarray
    labels: Sequence[Label | None]  # only if a cost function will want them
    source: str | None  # the set's name in a mix
    values: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))  # of `group_by`


def select(
    index: Index, labels: Sequence[Label | None], options: Options, source: str | None = None
) -> Selection:
    """Run the filters. Rows with damaged labels are kept."""
    sampling, micros, tokens = options.sampling, index.rows["micros"], index.rows["characters"]
    kept = (micros >= sampling.shortest) & (micros <= sampling.longest)
    if sampling.chunks:
        kept &= micros > 0
    if labels and (keep := sampling.keep):
        every_row, lens = np.arange(len(index)), whole_lens(index, options.contents)
        views = views_of(index, labels, every_row, micros, lens, source)
        kept &= [view is None or bool(keep(view)) for view in views]
    if labels and (count := sampling.count_tokens):
        tokens = np.array([count(label.text) if label else 0 for label in labels])
    selection = Selection(index, kept, tokens, labels if callable(sampling.cost) else (), source)
    if sampling.group_by:
        return replace(selection, values=_values(labels, sampling.group_by, len(index)))
    return selection


def _values(labels: Sequence[Label | None], name: str, rows: int) -> np.ndarray:
    """A hash of each row's value of a label, or 0 where it has none."""
    values = [repr(label.meta.get(name) if label else None) for label in labels] or ["None"] * rows
    hashes = {value: digest(value) >> 1 for value in set(values)} | {"None": 0, "''": 0}
    return np.array([hashes[value] for value in values], np.int64)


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
