"""`merge`: one set over the tars of several."""

import os
from collections.abc import Sequence
from typing import Any

from streamload.converting.output.folder import complete, locked, take_for_indexes
from streamload.converting.output.receipts import Receipt, Summary
from streamload.errors import DataError
from streamload.shards.format.fields import AUDIO, Field, add_field
from streamload.shards.format.labels import encode_label
from streamload.shards.id_lookup import Lookup
from streamload.shards.reader import SetReader
from streamload.storage.location import Location, PathLike


def merge(
    sets: Sequence[PathLike],
    out: PathLike,
    *,
    overwrite: bool = False,
    storage_options: dict[str, Any] | None = None,
) -> Summary:
    """Join shard sets into one by writing new indexes, and no audio.

    >>> merge(["shards/january", "shards/february"], "shards/all")

    Ids must differ, and fields of one name must be alike. Returns a summary, as `convert` does.

    Args:
        sets: The sets' folders or URLs. They stay as they are, and the new set needs their tars.
        out: The folder for the new indexes.
        overwrite: Replace a set of indexes that `out` already holds.
        storage_options: For remote storage: `timeout`, `retries`, `headers`, and fsspec's options.
    """
    if isinstance(sets, str | os.PathLike) or not (sets := list(sets)):
        raise ValueError("merge takes a list of one or more shard sets")
    sources = [SetReader(Location.of(name, storage_options)) for name in sets]
    _check_fields(sources)
    if repeat := next(iter(Lookup(*sources).repeats()), None):
        one, other = repeat
        raise DataError(
            f"the id {one.label.id!r} is in both {one.shard.index_file.location} and "
            f"{other.shard.index_file.location}; drop or rename one with relabel"
        )
    folder, receipts = Location.of(out, storage_options), list[Receipt]()
    with locked(folder):
        take_for_indexes(folder, overwrite, [source.location for source in sources])
        for source in sources:
            for shard in source.shards():
                receipt = Receipt(features=source.features, fields=source.listed_fields)
                labels = list(map(encode_label, shard.whole_labels()))
                number, tables = len(receipts), shard.stored_seek_tables()
                receipt.write_derived_index(folder, number, shard, shard.index, labels, tables)
                receipts.append(receipt)
        groupings = {source.group_by for source in sources}
        group_by = groupings.pop() if len(groupings) == 1 else None
        complete(folder, receipts, [], owns_tars=False, group_by=group_by)
    return Summary.of(receipts, skipped=0)


def _check_fields(sources: list[SetReader]) -> None:
    fields: dict[str, Field] = {}
    with_speech = [source for source in sources if source.features or AUDIO in source.fields]
    for source in with_speech:
        first = with_speech[0]
        if (source.features, AUDIO in source.fields) != (first.features, AUDIO in first.fields):
            raise DataError(
                f"{first.location} and {source.location} do not store audio and features alike; "
                "convert both with the same --features, and both or neither with --audio none"
            )
    for source in sources:
        try:
            for field in source.fields.values():
                add_field(fields, field)
        except DataError as error:
            raise DataError(f"{source.location}: {error}") from None
