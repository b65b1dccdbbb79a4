"""Opening what the user named as a dataset's source."""

import os
from collections.abc import Sequence
from typing import Any

from streamload.corpora.tars.patterns import LIST_SUFFIXES, expand, is_tar
from streamload.errors import DataError
from streamload.pipeline.sources.indexed.source import IndexedSource
from streamload.pipeline.sources.mix import Mix
from streamload.pipeline.sources.source import Source
from streamload.pipeline.sources.unindexed import UnindexedSource
from streamload.shards.reader import SetReader
from streamload.storage.location import Location, PathLike, absolute
from streamload.storage.remote.client import Remote

SourceLike = PathLike | Sequence[PathLike] | Mix


def open_source(source: SourceLike, storage_options: dict[str, Any] | None) -> Source:
    remote = Remote(storage_options)

    def open_set(name: PathLike) -> SetReader:
        return SetReader(Location(absolute(name), remote))

    if isinstance(source, Mix):
        if tars := next(filter(_names_tars, source.sources), None):
            raise DataError(
                f"Mix needs indexed shards; run `streamload index` on {Location(tars)} first"
            )
        return IndexedSource(list(map(open_set, source.sources)), source)
    if isinstance(source, str | os.PathLike):
        if not _names_tars(source):
            return IndexedSource([open_set(source)], None)
    elif not (source := list(source)) or not all(map(_names_tars, source)):
        raise DataError(
            "a list as the source names tars; to read several shard sets together, pass Mix([...])"
        )
    return UnindexedSource(expand(source, remote))


def _names_tars(source: PathLike) -> bool:
    """A tar itself, a brace pattern, or a file that lists tars."""
    name = os.fspath(source)
    return not os.path.isdir(name) and (
        is_tar(name) or "{" in name or Location(name).suffix in LIST_SUFFIXES
    )
