"""A file with the transcript of each id: Kaldi's `text`, or a table that a spreadsheet saved."""

import re
import warnings
from collections.abc import Iterator
from itertools import islice

from streamload.corpora.options import NamedColumns
from streamload.corpora.parsing.columns import columns
from streamload.corpora.parsing.delimited import (
    Dialect,
    opens_quote,
    read_cells,
    split_line,
    unquote,
)
from streamload.corpora.parsing.text import lines, share
from streamload.errors import DataError
from streamload.storage.location import Location

_TITLE_ROWS, _JUDGED_LINES = 5, 50


def numbered_transcripts(file: Location) -> dict[str, tuple[int, str]]:
    """The line and text of each id."""
    rows = [(number, cells) for number, cells in _rows(file) if any(cells)]
    id_at, text_at, width = 0, 1, 2
    for at, (_, cells) in enumerate(rows[:_TITLE_ROWS]):
        if names := _id_and_text(cells):
            id_at, text_at = map(cells.index, names)
            width = len(cells)
            if others := ", ".join(name for name in cells if name and name not in names):
                warning = f"{file}: the text is {names[1]!r}, and {others} goes unused"
                warnings.warn(warning, stacklevel=2)
            del rows[: at + 1]
            break
    texts: dict[str, tuple[int, str]] = {}
    for number, cells in rows:
        if any(cells[width:]):
            raise DataError(
                f"{file}:{number}: there are more than {width} columns, so the text is not clear; "
                "quote the text, or add a header that names the columns id and text"
            )
        if width > 2 and len(cells) <= max(id_at, text_at):
            raise DataError(
                f"{file}:{number}: the row has {len(cells)} of {width} columns; mend it"
            )
        cells += [""] * width
        if cells[id_at] in texts:
            raise DataError(f"{file}:{number}: the id {cells[id_at]!r} is listed twice; keep one")
        texts[cells[id_at]] = number, cells[text_at]
    if not texts:
        raise DataError(f"{file} holds no transcripts; it needs an id, then its text, on each line")
    return texts


def _rows(file: Location) -> Iterator[tuple[int, list[str]]]:
    """A tab ends the id if there is one, so ids may hold spaces."""
    dialect, is_in_quotes = _dialect(file), False
    if dialect.quotes == "csv":
        yield from read_cells(file, dialect)
        return
    for number, cells in read_cells(file, dialect):
        if len(cells) > 1:
            is_in_quotes = opens_quote(cells[-1])
            yield number, cells
        elif is_in_quotes and cells[0]:
            raise DataError(
                f"{file}:{number}: a quoted text runs over several lines; put it on one"
            )
        else:
            yield number, list(map(unquote, cells[0].split(None, 1)))


def _dialect(file: Location) -> Dialect:
    """CSV if a comma, semicolon or | parts a header, or follows the first word of most lines.

    An id may hold those marks, so they count only if a line without a tab has one there too.
    """
    filled = (line.lstrip(" ") for _, line in lines(file, exact=True) if line.strip())
    head = list(islice(filled, _JUDGED_LINES))
    for delimiter in ",;|":
        follows_id = re.compile(rf'("[^"]*"|[^\s,;|]*)[{delimiter}]').match
        has_header = any(_id_and_text(split_line(line, delimiter)) for line in head[:_TITLE_ROWS])
        needs_no_tab = any(follows_id(line) for line in head if "\t" not in line)
        if has_header or (needs_no_tab and share(follows_id, head) > 0.5):
            return Dialect(delimiter, "csv")
    return Dialect("\t", "outer")


def _id_and_text(cells: list[str]) -> tuple[str, str] | None:
    """The names of these two columns, if the row is a header."""
    found = columns(tuple(cells), NamedColumns())
    key = found.id or found.audio
    return (key, found.text) if key and found.text else None
