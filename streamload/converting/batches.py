"""One shard as padded batches, in which every sample occurs once and as it is stored."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

from streamload.errors import DataError
from streamload.shards.columns import Placement, column_of
from streamload.shards.format.fields import Field
from streamload.shards.format.labels import Label
from streamload.shards.reader import REPAIR, ShardReader
from streamload.units import MICROS

_THREADS = 8


def batches_of(
    shard: ShardReader, labels: list[Label], fields: Sequence[Field], max_duration: float
) -> Iterator[tuple[list[int], dict[str, Any]]]:
    """Each batch with its rows.

    Threads decode the next batch while the caller works on this one.
    """
    with ThreadPoolExecutor(_THREADS) as pool:
        groups = _by_length(shard.index.weights, max_duration * MICROS)
        decode = partial(_decode, shard, fields)
        ahead = pool.map(decode, groups[0])
        for rows, following in zip(groups, [*groups[1:], []]):
            samples, ahead = list(ahead), pool.map(decode, following)
            yield rows, _collate([labels[row] for row in rows], samples, fields)


def _by_length(weights: np.ndarray, budget: float) -> list[list[int]]:
    """The longest come first, so that a lack of memory shows at once."""
    rows, groups = np.argsort(-weights, kind="stable").tolist(), []
    while rows:
        count = max(1, int(budget // weights[rows[0]]))
        groups.append(rows[:count])
        del rows[:count]
    return groups


def _decode(shard: ShardReader, fields: Sequence[Field], row: int) -> list[np.ndarray]:
    try:
        return [shard.decode(field, row) for field in fields]
    except DataError as error:
        raise DataError(f"{shard.name_sample(row)}: {error}; {REPAIR}") from None


def _collate(
    labels: list[Label], samples: list[list[np.ndarray]], fields: Sequence[Field]
) -> dict[str, Any]:
    import torch  # nothing else in this folder needs it

    batch: dict[str, Any] = {
        "id": [label.id for label in labels],
        "text": [label.text for label in labels],
        "meta": [dict(label.meta) for label in labels],
    }
    placement = Placement.padded(len(samples))
    for field, arrays in zip(fields, zip(*samples)):
        allocate = partial(np.empty, dtype=field.dtype)
        column = column_of(arrays, placement, allocate, by_channel=field.by_channel)
        batch |= {key: torch.from_numpy(array) for key, array in column.finish(field.name).items()}
    return batch
