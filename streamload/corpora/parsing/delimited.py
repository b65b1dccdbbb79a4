"""Delimited text as people save it, whether it is a table, a list or a file of transcripts."""

import csv
import re
from collections.abc import Iterator
from itertools import islice
from typing import Literal, NamedTuple

from streamload.corpora.parsing.text import lines
from streamload.errors import DataError
from streamload.limits import MAX_LINE_BYTES
from streamload.storage.location import Location

_QUOTED = re.compile(r'"([^"]*(?:""[^"]*)*)"')


class Dialect(NamedTuple):
    """How a file parts its cells.

    With "csv", quotes must match, and may enclose delimiters and line breaks. Transcripts between
    tabs or bars often hold stray quotes, so otherwise each line is a row. "outer" then drops the
    quotes around a whole cell, and "text" does so only where doubled ones show a CSV writer.
    """

    delimiter: str
    quotes: Literal["csv", "outer", "text"]
    header_lines: int = 0  # before the first row
    names: tuple[str, ...] = ()  # of the columns, if they are known
    text_is_last: bool = False  # and may hold the delimiter. Not with "csv".


def read_cells(path: Location, dialect: Dialect) -> Iterator[tuple[int, list[str]]]:
    """The line on which each row starts, and its cells without the spaces around them."""
    body = islice(lines(path, exact=True), dialect.header_lines, None)
    if dialect.quotes != "csv":
        yield from ((number, _split_row(line, dialect)) for number, line in body)
        return
    _allow_long_cells()
    texts = (line for _, line in body)
    reader = csv.reader(texts, delimiter=dialect.delimiter, skipinitialspace=True, strict=True)
    number = dialect.header_lines + 1
    try:
        for cells in reader:
            yield number, [cell.strip() for cell in cells]
            number = dialect.header_lines + reader.line_num + 1
    except csv.Error as error:
        raise DataError(
            f"{path}:{number}: the quotes do not match ({error}); "
            "put the whole field in quotes and double those inside it"
        ) from None


def split_line(line: str, delimiter: str, skip_spaces: bool = True) -> list[str]:
    """The cells of one line of CSV, whose quotes need not match."""
    _allow_long_cells()
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=skip_spaces))
    return [cell.strip() for cell in cells]


def unquote(cell: str, only_if_doubled: bool = True) -> str:
    found = _QUOTED.fullmatch(cell) if '""' in cell or not only_if_doubled else None
    return found[1].replace('""', '"').strip() if found else cell


def opens_quote(cell: str) -> bool:
    return cell.startswith('"') and cell.count('"') % 2 == 1


def _split_row(line: str, dialect: Dialect) -> list[str]:
    cells = [cell.strip() for cell in line.split(dialect.delimiter)]
    last = len(dialect.names) - 1
    # Spreadsheets pad rows with empty cells, but a text may end in a comma.
    has_more = cells[last + 1 :] if dialect.delimiter == "," else any(cells[last + 1 :])
    if dialect.text_is_last and has_more and not any(map(opens_quote, cells[:last])):
        cells[last:] = [unquote(line.split(dialect.delimiter, last)[last].strip(), False)]
    if '"' not in line:
        return cells
    if dialect.names and len(cells) > len(dialect.names):  # a delimiter may lie within quotes
        return split_line(line, dialect.delimiter, skip_spaces=False)
    return [unquote(cell, only_if_doubled=dialect.quotes == "text") for cell in cells]


def _allow_long_cells() -> None:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))
