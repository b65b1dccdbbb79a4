"""Lists without a header: `file|text` and its kin (LJSpeech, Piper, VITS), and FLEURS's."""

import difflib
import os
import re
from collections.abc import Iterator
from itertools import islice
from statistics import mean

from streamload.corpora.common.columns import ID_NAMES, columns, fold
from streamload.corpora.common.options import ReadOptions
from streamload.corpora.common.paths import Paths, is_audio
from streamload.corpora.common.record import Record
from streamload.corpora.common.rows import Rows
from streamload.corpora.common.text import lines
from streamload.corpora.tables import Header, table_cells, table_rows
from streamload.errors import DataError
from streamload.storage.location import Location

_LJSPEECH = ("id", "text", "normalized_text")
_FLEURS = (
    "sentence_id",
    "audio",
    "raw_transcription",
    "transcription",
    "characters",
    "num_samples",
    "gender",
)
_FLEURS_ROW = re.compile(r"\d+\t\d+\.wav(\t[^\t]*){3}\t\d+\t[A-Z]+")
_JUDGED_ROWS = 200
_SPEAKER = re.compile(r"[A-Za-z0-9_.-]{1,32}")


def is_fleurs(head: list[str]) -> bool:
    return all(map(_FLEURS_ROW.fullmatch, head))


def read_list(source: Location, options: ReadOptions) -> Iterator[Record]:
    path = source / "metadata.csv" if source.is_folder() else source
    header = _header(path, options)
    options.notes.roles["columns"] = ", ".join(header.names)
    found = columns(header.names, options.named)
    if not found.audio and not found.id and not options.fields:
        raise DataError(f"--columns must name one column 'audio' or 'id', not only {header.names}")
    rows = None
    for where, row in table_rows(path, header, options):
        if isinstance(row, Record):
            yield row
            continue
        if not found.audio and found.id:
            row["wav"] = row[found.id] if is_audio(row[found.id]) else f"{row[found.id]}.wav"
        if rows is None:
            root = options.audio_root or _root(path, row.get(found.audio or "wav", ""))
            rows = Rows(options, Paths(path.parent, root), decimal_comma=header.delimiter == ";")
        yield rows.record(row, where)


def _root(path: Location, first: str) -> str:
    """The folder where the first row's file lies, of those that such lists use."""
    folder, split = path.parent, path.name.partition(".")[0]
    places = [folder / "wavs", folder / "wav", folder, folder / f"audio/{split}", folder.parent]
    places += [] if folder.is_remote else [Location(os.getcwd())]
    return next((place for place in places if (place / first).exists()), places[0]).url


def _header(path: Location, options: ReadOptions) -> Header:
    """The header that the file does not have, placed before its first row of data."""
    head = list(islice(lines(path), _JUDGED_ROWS))
    if is_fleurs([line for _, line in head]) and head and not options.columns:
        return Header(0, "\t", _FLEURS, False)
    usual = (mark for mark in "|\t;," if 2 * sum(mark in line for _, line in head) >= len(head))
    delimiter = next(usual, "|")
    not_data = ("sep=", *ID_NAMES, *map(fold, options.columns[:1]))
    for number, line in head:
        first, found, _ = line.partition(delimiter)
        if (found or len(options.columns) == 1) and fold(first.strip('"')) not in not_data:
            header = Header(
                number - 1,
                delimiter,
                options.columns or _LJSPEECH,
                delimiter in ",;" or line[0] == '"',
            )
            if options.columns or options.text_column:
                return header
            rows = [cells for _, cells in islice(table_cells(path, header), _JUDGED_ROWS)]
            return header._replace(names=_judge_columns(rows, f"{path}:{number}"))
    raise DataError(f"{path} has no rows of the form 'id|text'")


def _judge_columns(rows: list[list[str]], where: str) -> tuple[str, ...]:
    """Three columns are `id|text|normalized text` in LJSpeech, and `id|speaker|text` in Piper."""
    rows = [[cell.strip() for cell in row] for row in rows]
    triples = [(row[1], row[2]) for row in rows if len(row) > 2 and row[2]]
    if 2 * len(triples) <= sum(len(row) > 1 for row in rows):
        return _LJSPEECH
    if 2 * sum(any(row[3:]) for row in rows) <= len(triples):
        seconds, thirds = zip(*triples)
        alike = mean(
            difflib.SequenceMatcher(None, a[:200].lower(), b[:200].lower()).ratio()
            for a, b in triples
        )
        repeats = 2 * len(set(seconds)) <= len(set(thirds))
        are_names = all(map(_SPEAKER.fullmatch, seconds))
        has_numbers = all(re.search(r"[\d_]", second) for second in seconds)
        are_sentences = 2 * sum(" " in third or not third.isascii() for third in thirds) > len(
            thirds
        )
        start_alike = all(a.lower().split()[:1] == b.lower().split()[:1] for a, b in triples)
        if (alike > 0.5 or (start_alike and not are_names)) and not repeats:
            return _LJSPEECH
        if are_names and (repeats or (has_numbers and are_sentences)):
            return "id", "speaker", "text"
        is_longer = sum(map(len, seconds)) > sum(map(len, thirds))
        if not are_names and not repeats and (is_longer or not "".join(seconds).isascii()):
            return _LJSPEECH
    raise DataError(
        f"{where}: the list has no header, and its rows do not show which column is the "
        "transcript; name them all, as in --columns id,speaker,text or --columns audio,text,lang"
    )
