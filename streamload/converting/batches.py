"""One shard as padded batches, in which every sample occurs once and as it is stored."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

from streamload.errors import DataError
from streamload.shards.format.fields import ABSENT, Field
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
    values = []
    for field in fields:
        payload, stretch = shard.index.payload(field.name, row), ABSENT
        if payload.size:
            stretch = field.whole(payload.start, payload.frames, payload.rate, payload.channels)
        values.append(np.empty(field.shape_of(stretch.length, stretch.channels), field.dtype))
        try:
            if payload.size:
                field.decode_into([shard.read(field.name, payload)], stretch, values[-1])
        except DataError as error:
            raise DataError(f"{shard.name_sample(row)}: {error}; {REPAIR}") from None
    return values


def _collate(
    labels: list[Label], samples: list[list[np.ndarray]], fields: Sequence[Field]
) -> dict[str, Any]:
    import torch  # nothing else in this folder needs it

    batch: dict[str, Any] = {
        "id": [label.id for label in labels],
        "text": [label.text for label in labels],
        "meta": [dict(label.meta) for label in labels],
    }
    for field, arrays in zip(fields, zip(*samples)):
        padded = np.zeros((len(arrays), *np.max([array.shape for array in arrays], 0)), field.dtype)
        for room, array in zip(padded, arrays):
            room[tuple(map(slice, array.shape))] = array
        batch[field.name] = torch.from_numpy(padded)
        batch[f"{field.name}_lens"] = torch.tensor(list(map(field.length_of, arrays)))
    return batch
