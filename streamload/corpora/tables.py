"""CSV and TSV files with a header, Common Voice's among them, and LJSpeech's without one."""

import csv
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from streamload.corpora.paths import Paths, folder_of, is_audio, is_folder
from streamload.corpora.record import ReadOptions, Record
from streamload.corpora.rows import ID_NAMES, Rows, columns, fold, no_column, unusable
from streamload.corpora.text import lines
from streamload.errors import DataError
from streamload.limits import MAX_LINE_BYTES
from streamload.storage.files import Storage
from streamload.storage.urls import join, redact

_HEADER_WITHIN = 20  # lines
_ESCAPED = re.compile(r'"[^"]*(?:""[^"]*)+"')
_COMMA_NUMBER = re.compile(r"-?\d+,\d+")


class Header(NamedTuple):
    line: int
    delimiter: str
    names: tuple[str, ...]
    quoting: bool  # off for most tab-separated files, whose transcripts hold unbalanced quotes

    @property
    def is_common_voice(self) -> bool:
        return {"clientid", "path", "sentence"} <= set(map(fold, self.names))


def find_header(path: str, options: ReadOptions, storage: Storage) -> Header | None:
    """The line and delimiter that give the most known column names, the audio's among them."""
    best, most = None, 0
    for number, line in islice(lines(path, storage, exact=True), _HEADER_WITHIN):
        if not line.strip() or len(line) >= 1 << 16:
            continue
        for delimiter in "\t|" if "|" in line else ",\t;":
            names = tuple(name.strip() for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
            found = columns(names, options.audio_column, options.text_column, options.id_column)
            known = sum(name is not None for name in found) + (len(names) > 1)
            if found.audio is not None and known > most and not any(map(is_audio, names)):
                best, most = Header(number, delimiter, names, delimiter in ",;" or '"' in line), known
    return best


def read_table(source: str, options: ReadOptions, storage: Storage, *, segments: bool = True) -> Iterator[Record]:
    header = _header(source, options, storage)
    rows = Rows(options, Paths(folder_of(source), options.audio_root), segments=segments)
    for where, row in _rows(source, header, options, storage):
        yield row if isinstance(row, Record) else rows.record(row, where)


def read_common_voice(source: str, options: ReadOptions, storage: Storage) -> Iterator[Record]:
    if is_folder(source, storage):
        raise DataError(f"Common Voice's lists overlap; name one, such as {redact(join(source, 'train.tsv'))}")
    header, folder = _header(source, options, storage), folder_of(source)
    rows = Rows(options, Paths(folder, options.audio_root or join(folder, "clips")), segments=False)
    for where, row in _rows(source, header, options, storage):
        record = row if isinstance(row, Record) else rows.record(row, where)
        record.id = record.id.removesuffix(".mp3")
        yield record


def read_ljspeech(source: str, options: ReadOptions, storage: Storage) -> Iterator[Record]:
    path = join(source, "metadata.csv") if is_folder(source, storage) else source
    folder = folder_of(path)
    rows = Rows(options, Paths(folder, options.audio_root or join(folder, "wavs")))
    for where, row in _rows(path, _ljspeech_header(path, storage), options, storage):
        if not isinstance(row, Record):
            row = rows.record(row | {"wav": f"{row['id'].removesuffix('.wav')}.wav"}, where)
        yield row


def _ljspeech_header(path: str, storage: Storage) -> Header:
    """The header that the file does not have, placed before its first row of data."""
    head = list(islice(lines(path, storage), _HEADER_WITHIN))
    delimiter = next((mark for mark in "|\t;," if 2 * sum(mark in line for _, line in head) >= len(head)), "|")
    for number, line in head:
        first, found, _ = line.partition(delimiter)
        if found and fold(first.strip('"')) not in ("sep=", *ID_NAMES):
            return Header(number - 1, delimiter, ("id", "text", "normalized_text"), delimiter in ",;" or line[0] == '"')
    raise DataError(f"{redact(path)} has no rows of the form 'id|text|normalized text'")


def _header(path: str, options: ReadOptions, storage: Storage) -> Header:
    name, header = redact(path), find_header(path, options, storage)
    if header is None:
        first = [line for _, line in islice(lines(path, storage), 1)]
        if not first:
            raise DataError(f"{name} is empty")
        cause = no_column("audio", options.audio_column, first)
        raise DataError(f"{name}: a table starts with a row of column names, but {cause}")
    found = columns(header.names, options.audio_column, options.text_column, options.id_column)
    for part, wanted, column in (("text", options.text_column, found.text), ("id", options.id_column, found.id)):
        if wanted and column is None:
            raise DataError(f"{name}:{header.line}: {no_column(part, wanted, header.names)}")
    for column in header.names:
        if column and header.names.count(column) > 1:
            raise DataError(f"{name}:{header.line}: two columns are named {column!r}; rename one")
    return header


def _rows(
    path: str, header: Header, options: ReadOptions, storage: Storage
) -> Iterator[tuple[str, dict[str, Any] | Record]]:
    name, names = redact(path), header.names
    found = columns(names, options.audio_column, options.text_column, options.id_column)
    needed = max(names.index(column) for column in (names[0], *found) if column is not None) + 1
    times = [column for column in (found.start, found.end, found.duration) if column and header.delimiter == ";"]
    for number, cells in _cells(path, header, storage):
        cells = [cell.strip() for cell in cells]
        if not any(cells) or tuple(cells) == names or (len(cells) == 1 and cells[0].startswith("#")):
            continue
        where = f"{name}:{number}"
        broken_off = len(cells) < len(names) and cells[-1].startswith('"') and cells[-1].count('"') % 2
        if len(cells) < needed or any(cells[len(names) :]) or broken_off:
            cause = f"the row has {len(cells)} fields where {len(names)} were expected"
            yield (
                where,
                unusable("", where, f"{cause}; check it for a stray or missing {header.delimiter!r} or line break"),
            )
            continue
        row = dict(zip(names, cells))
        row.pop("", None)
        for column in times:  # where semicolons part the fields, a comma marks decimals
            if _COMMA_NUMBER.fullmatch(row[column]):
                row[column] = row[column].replace(",", ".")
        yield where, row


def _cells(path: str, header: Header, storage: Storage) -> Iterator[tuple[int, list[str]]]:
    body = islice(lines(path, storage, exact=True), header.line, None)
    if not header.quoting:
        for number, line in body:
            cells = line.rstrip("\n").split(header.delimiter)
            if len(cells) > len(header.names) and '"' in line and len(line) < 1 << 16:  # a quoted delimiter?
                cells = next(csv.reader([line], delimiter=header.delimiter))
            elif '""' in line:  # only a CSV writer doubles the quotes inside a quoted field
                cells = [cell[1:-1].replace('""', '"') if _ESCAPED.fullmatch(cell) else cell for cell in cells]
            yield number, cells
        return
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))
    reader = csv.reader((line for _, line in body), delimiter=header.delimiter, skipinitialspace=True, strict=True)
    number = header.line + 1
    try:
        for cells in reader:
            yield number, cells
            number = header.line + reader.line_num + 1
    except csv.Error as error:
        raise DataError(
            f"{redact(path)}:{number}: the quotes do not match ({error}); "
            "put the whole field in quotes and double those inside it"
        ) from None
