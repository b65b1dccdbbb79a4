"""CSV and TSV files with a header, Common Voice's among them."""

import csv
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from streamload.corpora.formats.rttm import records_of_row
from streamload.corpora.options import NO_COLUMN, ReadOptions
from streamload.corpora.parsing.columns import columns, find, fold, no_column
from streamload.corpora.parsing.paths import Paths, is_audio
from streamload.corpora.parsing.rows import Rows, unusable
from streamload.corpora.parsing.text import lines
from streamload.corpora.record import Record
from streamload.errors import DataError
from streamload.limits import MAX_LINE_BYTES
from streamload.storage.location import Location

_HEADER_WITHIN = 20  # lines
_ESCAPED = re.compile(r'"[^"]*(?:""[^"]*)+"')


class Header(NamedTuple):
    line: int
    delimiter: str
    names: tuple[str, ...]
    quoting: bool  # off for most tab-separated files, whose transcripts hold unbalanced quotes

    @property
    def is_common_voice(self) -> bool:
        return {"clientid", "path", "sentence"} <= set(map(fold, self.names))


def find_header(path: Location, options: ReadOptions) -> Header | None:
    """The line and delimiter that give the most known column names, the audio's among them."""
    best, most = None, 0
    for number, line in islice(lines(path, exact=True), _HEADER_WITHIN):
        if not line.strip() or len(line) >= 1 << 16:
            continue
        for delimiter in "\t|" if "|" in line else ",\t;":
            names = tuple(
                name.strip()
                for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            )
            found = columns(names, options.named)
            known = sum(name is not None for name in found) + (len(names) > 1)
            further = sum(find(option.source, names) is not None for option in options.fields)
            has_data_column = found.audio is not None or further
            if has_data_column and known + further > most and not any(map(is_audio, names)):
                best = Header(number, delimiter, names, delimiter in ",;" or '"' in line)
                most = known + further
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
    rows = Rows(
        options, Paths(folder, options.audio_root or (folder / "clips").url), segments=False
    )
    for where, row in table_rows(source, header, options):
        record = row if isinstance(row, Record) else rows.record(row, where)
        record.id = record.id.removesuffix(".mp3")
        yield record


def _header(path: Location, options: ReadOptions) -> Header:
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
    for part, wanted, column in (
        ("text", options.text_column, found.text),
        ("id", options.id_column, found.id),
    ):
        if wanted not in (None, NO_COLUMN) and column is None:
            raise DataError(f"{name}:{header.line}: {no_column(part, wanted, header.names)}")
    for column in header.names:
        if column and header.names.count(column) > 1:
            raise DataError(f"{name}:{header.line}: two columns are named {column!r}; rename one")
    return header


def table_rows(
    path: Location, header: Header, options: ReadOptions
) -> Iterator[tuple[str, dict[str, Any] | Record]]:
    name, names = str(path), header.names
    found = columns(names, options.named)
    further = [find(option.source, names) for option in options.fields]
    needed = (
        max(names.index(column) for column in (names[0], *found, *further) if column is not None)
        + 1
    )
    for number, cells in table_cells(path, header):
        cells = [cell.strip() for cell in cells]
        is_comment = len(cells) == 1 and cells[0].startswith("#") and not is_audio(cells[0])
        if not any(cells) or tuple(cells) == names or is_comment:
            continue
        where = f"{name}:{number}"
        broken_off = (
            len(cells) < len(names) and cells[-1].startswith('"') and cells[-1].count('"') % 2
        )
        if len(cells) < needed or any(cells[len(names) :]) or broken_off:
            cause = f"the row has {len(cells)} fields where {len(names)} were expected"
            remedy = f"check it for a stray or missing {header.delimiter!r} or line break"
            yield where, unusable("", where, f"{cause}; {remedy}")
            continue
        row = dict(zip(names, cells))
        row.pop("", None)
        yield where, row


def table_cells(path: Location, header: Header) -> Iterator[tuple[int, list[str]]]:
    body = islice(lines(path, exact=True), header.line, None)
    if not header.quoting:
        for number, line in body:
            cells = line.rstrip("\n").split(header.delimiter)
            # Too many cells may come from a delimiter within quotes.
            if len(cells) > len(header.names) and '"' in line and len(line) < 1 << 16:
                cells = next(csv.reader([line], delimiter=header.delimiter))
            elif '""' in line:  # only a CSV writer doubles the quotes inside a quoted field
                cells = [
                    cell[1:-1].replace('""', '"') if _ESCAPED.fullmatch(cell) else cell
                    for cell in cells
                ]
            yield number, cells
        return
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))
    reader = csv.reader(
        (line for _, line in body), delimiter=header.delimiter, skipinitialspace=True, strict=True
    )
    number = header.line + 1
    try:
        for cells in reader:
            yield number, cells
            number = header.line + reader.line_num + 1
    except csv.Error as error:
        raise DataError(
            f"{path}:{number}: the quotes do not match ({error}); "
            "put the whole field in quotes and double those inside it"
        ) from None
