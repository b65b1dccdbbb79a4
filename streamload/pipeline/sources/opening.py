"""Opening what the user named as a dataset's source."""

import itertools
import os
import re
import shlex
from collections.abc import Sequence
from typing import Any

from streamload.converting.output.receipts import CLAIM, shard_name
from streamload.corpora.parsing.paths import is_audio
from streamload.corpora.parsing.text import lines
from streamload.corpora.tars.patterns import LIST_SUFFIXES, expand, is_tar
from streamload.errors import DataError
from streamload.pipeline.sources.indexed.source import IndexedSource
from streamload.pipeline.sources.mix import Mix
from streamload.pipeline.sources.source import Source
from streamload.pipeline.sources.unindexed import UnindexedSource
from streamload.shards.format import manifest
from streamload.shards.reader import SetReader
from streamload.shards.shard_set import ShardSet
from streamload.storage.location import Location, PathLike, absolute, options_of
from streamload.storage.remote.client import Remote

SourceLike = PathLike | Sequence[PathLike] | Mix


def open_source(source: SourceLike, storage_options: dict[str, Any] | None) -> Source:
    remote = Remote(storage_options)

    def open_set(name: PathLike, own_options: dict[str, Any] | None) -> SetReader:
        location = Location(absolute(name), Remote(own_options) if own_options else remote)
        try:
            return SetReader(location)
        except DataError:
            if _is_corpus(location):
                raise _needs_index(name) from None
            raise

    if isinstance(source, Mix):
        if tars := next(filter(_names_tars, source.sources), None):
            raise DataError(
                f"Mix needs indexed shards; run `streamload index` on {Location(tars)} first"
            )
        return IndexedSource(list(map(open_set, source.sources, source.storage_options)), source)
    if isinstance(source, str | os.PathLike):
        if isinstance(source, ShardSet) or not _names_tars(source):
            return IndexedSource([open_set(source, options_of(source))], None)
        if _is_table(Location(absolute(source), remote)):
            raise _needs_index(source)
    elif not (source := list(source)) or not all(map(_names_tars, source)):
        if source and all(_is_corpus(Location(absolute(name), remote)) for name in source):
            raise _needs_index(*source)
        raise DataError(
            "a list as the source names tars; to read several shard sets together, pass Mix([...])"
        )
    return UnindexedSource(expand(source, remote))


def _names_tars(source: PathLike) -> bool:
    """A tar itself, a brace pattern, or a file that lists tars."""
    name = os.fspath(source)
    suffix = Location(name).suffix
    is_pattern = "{" in name and suffix not in ("parquet", "arrow", "jsonl")
    return not os.path.isdir(name) and (is_tar(name) or is_pattern or suffix in LIST_SUFFIXES)


def _is_table(file: Location) -> bool:
    """Whether a file that is named like a list of tars lists audio instead."""
    if file.suffix not in LIST_SUFFIXES or file.is_remote or not file.exists():
        return False
    head = [line for _, line in itertools.islice(lines(file), 20)]
    has_audio = any(is_audio(word) for line in head for word in re.split(r'[\s,|"]', line))
    return has_audio and not any(map(is_tar, head))


def _is_corpus(source: Location) -> bool:
    """Whether something is there that is no shard set, not even a damaged or unfinished one."""
    if manifest.is_ours(source if source.name == manifest.NAME else source / manifest.NAME):
        return False
    folder = source.parent if source.name == manifest.NAME else source
    if not folder.is_folder():
        return source.is_glob or "{" in source.url or source.exists()
    names = folder.names()
    return bool(names) and CLAIM not in names and shard_name(0, "idx") not in names


def _needs_index(*names: PathLike) -> DataError:
    shown = [str(Location(os.fspath(name))) for name in names]
    return DataError(
        f"{shown[0]} is not a shard set. Make one that reads this corpus where it lies, with "
        f"`streamload index {shlex.join(shown)} OUT`, and pass OUT. `streamload convert` would "
        "copy it into tars instead"
    )
