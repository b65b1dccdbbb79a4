"""From what a user gives `convert` or `index` to the corpus's records."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from streamload.checks import check_choice
from streamload.corpora.columnar.hf_dataset import is_dataset, read_dataset
from streamload.corpora.formats.iterable import read_iterable
from streamload.corpora.options import TIME_UNITS, NamedColumns, ReadOptions
from streamload.corpora.parsing.further_fields import parse_field_options
from streamload.corpora.record import Record
from streamload.corpora.registry import read_corpus
from streamload.corpora.tars.patterns import is_tar
from streamload.storage.location import PathLike, absolute
from streamload.storage.remote.client import Remote

Corpus = PathLike | Sequence[PathLike] | Iterable[Mapping[str, Any]]


def read_options(arguments: Mapping[str, Any], **of_the_run: Any) -> ReadOptions:
    """The options for reading among the arguments of `convert` or `index`."""
    if arguments["time_unit"] is not None:
        check_choice("time_unit", arguments["time_unit"], TIME_UNITS)
    names = [f"{role}_column" for role in NamedColumns._fields]
    values = {name: arguments[name] for name in (*names, "format", "time_unit", "subset")}
    for name in ("audio_root", "rttm", "uem"):
        values[name] = absolute(arguments[name]) if arguments[name] else None
    columns = arguments["columns"]
    columns = re.split("[,|]", columns) if isinstance(columns, str) else columns
    return ReadOptions(
        **values | of_the_run,
        columns=tuple(map(str.strip, columns)),
        fields=parse_field_options(arguments["fields"]),
        allow_shell=arguments["allow_shell"],
        is_preview=arguments["dry_run"],
    )


def paths_of(source: Corpus) -> list[str]:
    """The paths or URLs that a source consists of. An iterable of samples has none."""
    if isinstance(source, str | os.PathLike):
        return [os.fspath(source)]
    if not isinstance(source, Sequence):
        return []
    paths = [os.fspath(name) for name in source if isinstance(name, str | os.PathLike)]
    return paths if len(paths) == len(source) else []


def read_source(source: Any, options: ReadOptions, remote: Remote) -> Iterator[Record]:
    paths = paths_of(source)
    if len(paths) == 1 or (paths and (options.format == "tar" or all(map(is_tar, paths)))):
        return read_corpus("::".join(paths), options, remote)  # as WebDataset joins patterns
    if is_dataset(source):
        return read_dataset(source, options)
    if options.format or options.allow_shell or set(options.given()) - {"audio_root"}:
        raise ValueError(
            "format, the column options, fields, rttm, uem and allow_shell describe a corpus on "
            "disk; an iterable's dicts name their own fields"
        )
    return read_iterable(source, options)
