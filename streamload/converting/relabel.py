"""`relabel`: new labels or a subset, over the tars of another set."""

from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np

from streamload.converting.output.folder import complete, locked, take_for_indexes
from streamload.converting.output.receipts import Receipt, Summary
from streamload.errors import DataError
from streamload.hashing import digest
from streamload.shards.format.labels import Label, encode_label
from streamload.shards.reader import SetReader, ShardReader
from streamload.storage.location import Location, PathLike

Edit = Callable[[dict[str, Any]], dict[str, Any] | None]


def relabel(
    shards: PathLike,
    out: PathLike,
    edit: Edit,
    *,
    overwrite: bool = False,
    storage_options: dict[str, Any] | None = None,
) -> Summary:
    """Write a set that shares the tars of `shards`, with other labels or fewer samples.

    >>> relabel("shards/train", "shards/long", lambda s: s if s["duration"] > 1 else None)

    Args:
        shards: The set's folder or URL. It stays as it is, and the new set needs its tars.
        out: The folder for the new indexes.
        edit: Gets a dict of a sample's `id`, `text`, `meta` and `duration`. It returns those that
            it wants to change, or None to drop the sample.
        overwrite: Replace a set of indexes that `out` already holds.
        storage_options: For remote storage: `timeout`, `retries`, `headers`, and fsspec's options.
    """
    source = SetReader(Location.of(shards, storage_options))
    folder = Location.of(out, storage_options)
    with locked(folder):
        take_for_indexes(folder, overwrite, [source.location])
        receipts, ids, were_renamed = [], [], False
        for number, shard in enumerate(source.shards()):
            receipts.append(Receipt(features=source.features, fields=source.listed_fields))
            before = shard.whole_labels()
            if not (labels := _edit_labels(shard, before, edit)):
                continue
            rows = np.array(list(labels))
            index = shard.index.select(rows)
            index.rows["characters"] = [len(label.text) for label, _ in labels.values()]
            encoded = [encoded for _, encoded in labels.values()]
            tables = shard.stored_seek_tables()
            receipts[-1].write_derived_index(folder, number, shard, index, encoded, tables)
            ids.append(np.array([digest(label.id) for label, _ in labels.values()], np.uint64))
            were_renamed |= any(label.id != before[row].id for row, (label, _) in labels.items())
        if were_renamed and (repeats := sum(map(len, ids)) - len(np.unique(np.concatenate(ids)))):
            raise DataError(
                f"{source.location}: edit gave {repeats:,} samples the id of another; "
                "give each its own"
            )
        complete(folder, receipts, [], owns_tars=False, group_by=source.group_by)
    return Summary.of(receipts, skipped=0)


def _edit_labels(
    shard: ShardReader, before: list[Label], edit: Edit
) -> dict[int, tuple[Label, bytes]]:
    """The new labels of the rows that stay, and their encodings."""
    labels = {}
    for row, (label, micros) in enumerate(zip(before, shard.index.rows["micros"].tolist())):
        if (edited := edit(label.view(micros))) is None:
            continue
        try:
            if unknown := edited.keys() - {"id", "text", "meta", "duration"}:
                names = ", ".join(sorted(unknown))
                raise ValueError(f"{names} would be lost; put other labels in meta")
            label = msgspec.convert(msgspec.structs.asdict(label) | edited, Label)
            labels[row] = label, encode_label(label)
        except (AttributeError, TypeError, ValueError, msgspec.ValidationError) as error:
            where = shard.name_sample(row)
            raise DataError(f"{where}: edit gave unusable labels: {error}") from None
    return labels
