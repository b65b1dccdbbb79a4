"""CSV and TSV files with a header, Common Voice's among them."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from streamload.corpora.formats.rttm import records_of_row
from streamload.corpora.options import NO_COLUMN, ReadOptions
from streamload.corpora.parsing.columns import columns, find, fold, no_column
from streamload.corpora.parsing.delimited import Dialect, opens_quote, read_cells, split_line
from streamload.corpora.parsing.paths import Paths, is_audio
from streamload.corpora.parsing.rows import Rows, unusable
from streamload.corpora.parsing.text import lines
from streamload.corpora.record import Record
from streamload.errors import DataError
from streamload.storage.location import Location

_HEADER_WITHIN = 20  # lines
_LONGEST_HEADER = 1 << 16


def is_common_voice(header: Dialect) -> bool:
    return {"clientid", "path", "sentence"} <= set(map(fold, header.names))


def find_header(path: Location, options: ReadOptions) -> Dialect | None:
    """The line and delimiter that give the most known column names, the audio's among them."""
    best, most = None, 0
    for number, line in islice(lines(path, exact=True), _HEADER_WITHIN):
        if not line.strip() or len(line) >= _LONGEST_HEADER:
            continue
        delimiters = "\t|" if "|" in line else ",\t;"
        for delimiter in delimiters:
            names = tuple(split_line(line, delimiter))
            found = columns(names, options.named)
            further = list(filter(None, (find(option.source, names) for option in options.fields)))
            known = len([*filter(None, found), *further])
            score = known + 1 if len(names) > 1 else known
            if (found.audio or further) and score > most and not any(map(is_audio, names)):
                is_csv = delimiter in ",;" or '"' in line
                best, most = Dialect(delimiter, "csv" if is_csv else "text", number, names), score
    return best


def read_table(
    source: Location, options: ReadOptions, *, segments: bool = True
) -> Iterator[Record]:
    header = _header(source, options)
    paths = Paths(source.parent, options.audio_root)
    rows = Rows(options, paths, segments=segments, decimal_comma=header.delimiter == ";")
    for where, row in table_rows(source, header, options):
        if isinstance(row, Record):
            yield row
        else:
            yield from records_of_row(row, where, rows, paths, options)


def read_common_voice(source: Location, options: ReadOptions) -> Iterator[Record]:
    if source.is_folder():
        raise DataError(f"Common Voice's lists overlap; name one, such as {source / 'train.tsv'}")
    header, folder = _header(source, options), source.parent
    paths = Paths(folder, options.audio_root, usual=(folder / "clips").url)
    rows = Rows(options, paths, segments=False)
    for where, row in table_rows(source, header, options):
        record = row if isinstance(row, Record) else rows.record(row, where)
        record.id = record.id.removesuffix(".mp3")
        yield record


def _header(path: Location, options: ReadOptions) -> Dialect:
    name, header = str(path), find_header(path, options)
    if header is None:
        first = [line for _, line in islice(lines(path), 1)]
        if not first:
            raise DataError(f"{name} is empty")
        cause = no_column("audio", options.audio_column, first)
        raise DataError(
            f"{name}: a table starts with a row of column names, but {cause}. "
            "A table without one needs --columns"
        )
    found = columns(header.names, options.named)
    where = f"{name}:{header.header_lines}"
    for role in ("text", "id"):
        wanted = getattr(options.named, role)
        if wanted not in (None, NO_COLUMN) and getattr(found, role) is None:
            raise DataError(f"{where}: {no_column(role, wanted, header.names)}")
    for column in header.names:
        if column and header.names.count(column) > 1:
            raise DataError(f"{where}: two columns are named {column!r}; rename one")
    return header


def table_rows(
    path: Location, dialect: Dialect, options: ReadOptions
) -> Iterator[tuple[str, dict[str, Any] | Record]]:
    """Each row's place and cells by name, or the record that says why it is unusable."""
    name, names = str(path), dialect.names
    further = [find(option.source, names) for option in options.fields]
    used = filter(None, (*columns(names, options.named), *further))
    last_needed = max(map(names.index, used), default=0)
    for number, cells in read_cells(path, dialect):
        is_comment = len(cells) == 1 and cells[0].startswith("#") and not is_audio(cells[0])
        if not any(cells) or tuple(cells) == names or is_comment:
            continue
        where = f"{name}:{number}"
        is_broken_off = len(cells) < len(names) and opens_quote(cells[-1])
        if len(cells) <= last_needed or any(cells[len(names) :]) or is_broken_off:
            cause = f"the row has {len(cells)} fields where {len(names)} were expected"
            remedy = f"check it for a stray or missing {dialect.delimiter!r} or line break"
            yield where, unusable("", where, f"{cause}; {remedy}")
            continue
        row = dict(zip(names, cells))
        row.pop("", None)
        yield where, row
