"""`split`: a derived set for each value of a label.

One pass cuts each shard into a piece for each value, and the pieces wait in a temporary file. A
value that fills much of its shards then gets an index for each, as with `relabel`. The pieces of a
rarer one are pooled into shards of the usual size, which list the files that they draw on.
"""

import os
import tempfile
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import IO, Any

import msgspec
import numpy as np

from streamload.converting.output.folder import complete, locked, take_for_indexes
from streamload.converting.output.receipts import Receipt, shard_name
from streamload.hashing import digest
from streamload.shards.format.file_table import Place
from streamload.shards.format.index import PAYLOAD, ROW, Index
from streamload.shards.format.labels import encode_label
from streamload.shards.format.seek_tables import SeekTable, join_tables, needed_parts
from streamload.shards.reader import SetReader, ShardReader
from streamload.shards.survey import LabelValues
from streamload.shards.writer import safe_key
from streamload.storage.location import Location, PathLike, naming_a_full_disk

_COMMON = 1 / 4  # of the samples in the shards that hold a value


def split(
    shards: PathLike,
    out: PathLike,
    *,
    by: str,
    overwrite: bool = False,
    storage_options: dict[str, Any] | None = None,
) -> dict[Any, str]:
    """Write a set for each value of a label, over the audio of `shards`, and return them by value.

    >>> split("sets/train", "sets/by-lang", by="lang")
    {'de': 'sets/by-lang/de', 'en': 'sets/by-lang/en'}

    Samples that lack the label are under None, and a list or dict is under its JSON. A folder has
    its value's name if that is plain and is not taken in any case, or else a likeness with a hash.

    Args:
        shards: The set's folder or URL. It stays as it is, and the new sets need its audio.
        out: The folder in which each value gets a folder.
        by: A key of the samples' `meta`.
        overwrite: Replace sets of indexes that those folders already hold.
        storage_options: For remote storage: `timeout`, `retries`, `headers`, and fsspec's options.
    """
    source = SetReader(Location.of(shards, storage_options))
    parent = Location.of(out, storage_options)
    with tempfile.TemporaryFile() as spool, locked(parent):
        with naming_a_full_disk(tempfile.gettempdir()):
            found = _cut(source, by, spool)
        names = _folder_names(sorted(found))
        for name in names.values():  # all first, so that a refusal leaves no half of a split
            take_for_indexes(parent / name, overwrite, [source.location])
        sets: dict[Any, str] = {}
        for text, name in names.items():
            _write_set(source, parent / name, found[text], spool)
            value = text if text[0] in "[{" else msgspec.json.decode(text)
            location = (parent / name).url if parent.is_remote else os.path.join(out, name)
            sets[name if value in sets else value] = location  # True and 1 would be one key
    return sets


class _Piece(msgspec.Struct, array_like=True):
    """The samples of one shard that have one value."""

    shard: int
    rows: bytes
    further: dict[str, bytes]
    labels: list[bytes]
    places: list[dict[str, Place]]
    seek_tables: list[SeekTable]

    def index(self) -> Index:
        further = {name: np.frombuffer(table, PAYLOAD) for name, table in self.further.items()}
        return Index(np.frombuffer(self.rows, ROW), further)


@dataclass
class _Value:
    samples: int = 0
    samples_of_its_shards: int = 0
    bounds: "array[int]" = field(default_factory=lambda: array("q"))  # of each piece in the spool

    def pieces(self, spool: IO[bytes]) -> Iterator[_Piece]:
        for start, end in zip(self.bounds[::2], self.bounds[1::2]):
            spool.seek(start)
            yield msgspec.msgpack.decode(spool.read(end - start), type=_Piece)


def _cut(source: SetReader, by: str, spool: IO[bytes]) -> dict[str, _Value]:
    """Each value, by its JSON."""
    found, values = defaultdict[str, _Value](_Value), LabelValues(source, by)
    for number, shard in enumerate(source.shards()):
        labels, tables = shard.whole_labels(), shard.stored_seek_tables()
        rows_of = defaultdict[str, list[int]](list)
        for row, label in enumerate(labels):
            rows_of[_as_json(values.of(label))].append(row)
        for text, rows in rows_of.items():
            index = shard.index.select(np.array(rows))
            piece = _Piece(
                shard=number,
                rows=index.rows.tobytes(),
                further={name: table.tobytes() for name, table in index.further.items()},
                labels=[encode_label(labels[row]) for row in rows],
                places=[shard.places(shard.index, row, shard.fields) for row in rows],
                seek_tables=list(needed_parts(tables, index).values()),
            )
            value, start = found[text], spool.tell()
            value.bounds.extend([start, start + spool.write(msgspec.msgpack.encode(piece))])
            value.samples += len(rows)
            value.samples_of_its_shards += len(labels)
    values.check_found()
    return found


def _as_json(value: Any) -> str:
    is_whole_number = isinstance(value, float) and value.is_integer()
    return msgspec.json.encode(int(value) if is_whole_number else value, order="sorted").decode()


def _folder_names(values: Iterable[str]) -> dict[str, str]:
    """For values in JSON. They differ even on a file system that ignores case."""
    names, taken = {}, set()
    for text in values:
        value = msgspec.json.decode(text)
        name = "unlabelled" if value is None else safe_key(value if text[0] == '"' else text)
        while name.lower() in taken:
            name += f"-{digest(text):016x}"
        taken.add(name.lower())
        names[text] = name
    return names


def _write_set(source: SetReader, out: Location, value: _Value, spool: IO[bytes]) -> None:
    receipts = []
    for number, (parent, pieces) in enumerate(_new_shards(source, value, spool)):
        receipt = Receipt(features=source.features, fields=source.listed_fields)
        index = Index.joined([piece.index() for piece in pieces])
        labels = [label for piece in pieces for label in piece.labels]
        tables = join_tables(table for piece in pieces for table in piece.seek_tables)
        if parent:
            receipt.write_derived_index(out, number, parent, index, labels, tables)
        else:
            places = [row for piece in pieces for row in piece.places]
            file = out / shard_name(number, "idx")
            receipt.write_index_in_place(file, index, labels, places, tables)
        receipts.append(receipt)
    complete(out, receipts, [], owns_tars=False, group_by=source.group_by)


def _new_shards(
    source: SetReader, value: _Value, spool: IO[bytes]
) -> Iterator[tuple[ShardReader | None, list[_Piece]]]:
    """The pieces of each, and the old shard if they keep its tars."""
    has_one_piece = len(value.bounds) == 2
    keeps_tars = has_one_piece or value.samples >= _COMMON * value.samples_of_its_shards
    pool, pooled, usual = list[_Piece](), 0, source.totals["samples"].mean()
    for piece in value.pieces(spool):
        if keeps_tars and (parent := source.shard(piece.shard)).tar:
            yield parent, [piece]
            continue
        pool.append(piece)
        pooled += len(piece.labels)
        if pooled >= usual:
            yield None, pool
            pool, pooled = [], 0
    if pool:
        yield None, pool
