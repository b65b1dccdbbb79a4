"""A file of new transcripts for `relabel`: Kaldi's `text`, or a table that a spreadsheet saved."""

import csv
import re
import warnings
from collections.abc import Iterator

from streamload.corpora.options import NamedColumns
from streamload.corpora.parsing.columns import columns
from streamload.corpora.parsing.text import lines
from streamload.errors import DataError
from streamload.storage.location import Location

_QUOTED = re.compile(r'"((?:[^"]|"")*)"')
_TITLE_ROWS = 5


def read_transcripts(file: Location) -> dict[str, str]:
    """The text of each id."""
    rows = [(number, cells) for number, cells in _rows(file) if any(cells)]
    id_at, text_at, width = 0, 1, 2
    for at, (_, cells) in enumerate(rows[:_TITLE_ROWS]):
        found = columns(tuple(cells), NamedColumns())
        if found.id and found.text:
            id_at = cells.index(found.id)
            text_at = cells.index(found.text)
            width = len(cells)
            if others := [name for name in cells if name and name not in (found.id, found.text)]:
                warnings.warn(
                    f"{file}: the text is {found.text!r}, and {', '.join(others)} goes unused",
                    stacklevel=2,
                )
            del rows[: at + 1]
            break
    texts: dict[str, str] = {}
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
        texts[cells[id_at]] = cells[text_at]
    if not texts:
        raise DataError(f"{file} holds no transcripts; it needs an id, then its text, on each line")
    return texts


def _rows(file: Location) -> Iterator[tuple[int, list[str]]]:
    """A tab ends the id if there is one, so ids may hold spaces."""
    numbered = list(lines(file, exact=True))
    head = [line.strip() for _, line in numbered[:50] if line.strip()]
    if separator := _separator(head):
        reader = csv.reader(
            (line for _, line in numbered), delimiter=separator, skipinitialspace=True, strict=True
        )
        try:
            yield from ((reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
        except csv.Error as error:
            raise DataError(f"{file}:{reader.line_num}: {error}; mend its quotes") from None
        return
    is_open = False
    for number, line in numbered:
        if "\t" in line:
            cells = [cell.strip() for cell in line.split("\t")]
            is_open = cells[-1].startswith('"') and cells[-1].count('"') % 2 == 1
            yield number, list(map(_unquoted, cells))
        elif is_open and line.strip():
            raise DataError(
                f"{file}:{number}: a quoted text runs over several lines; put it on one"
            )
        else:
            cells = line.strip().split(None, 1)  # only doubled quotes show a spreadsheet here
            yield number, [_unquoted(cell) if '""' in cell else cell for cell in cells]


def _separator(head: list[str]) -> str | None:
    """A comma, semicolon or | that parts a header, or follows the first word of most lines."""
    if any("\t" in line for line in head):
        return None
    for separator in ",;|":
        follows_id = re.compile(rf'("[^"]*"|[^\s,;|]*)[{separator}]')
        splits = (line.replace('"', "").split(separator) for line in head[:_TITLE_ROWS])
        if any(map(_is_header, splits)) or 2 * sum(
            bool(follows_id.match(line)) for line in head
        ) > len(head):
            return separator
    return None


def _is_header(cells: list[str]) -> bool:
    found = columns(tuple(cells), NamedColumns())
    return bool(found.id and found.text)


def _unquoted(cell: str) -> str:
    return found[1].replace('""', '"') if (found := _QUOTED.fullmatch(cell)) else cell
