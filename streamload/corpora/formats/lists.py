"""Lists without a header: `file|text` and its kin (LJSpeech, Piper, VITS), and FLEURS's."""

import difflib
import os
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from statistics import mean

from streamload.corpora.formats.tables import table_rows
from streamload.corpora.options import ReadOptions
from streamload.corpora.parsing.columns import ID_NAMES, columns, fold
from streamload.corpora.parsing.delimited import Dialect, read_cells
from streamload.corpora.parsing.paths import Paths, is_audio
from streamload.corpora.parsing.rows import Rows
from streamload.corpora.parsing.text import lines, share
from streamload.corpora.record import Record
from streamload.errors import DataError
from streamload.storage.location import Location

_LJSPEECH = ("id", "text", "normalized_text")
_FLEURS = (
    *("sentence_id", "audio", "raw_transcription", "transcription", "characters", "num_samples"),
    "gender",
)
_FLEURS_ROW = re.compile(r"\d+\t\d+\.wav(\t[^\t]*){3}\t\d+\t[A-Z]+")
_JUDGED_ROWS = 200
_SPEAKER = re.compile(r"^(?=.*(_|[A-Za-z]\d{3}|[A-Za-z]{3}-?\d))[A-Za-z0-9_.-]{1,32}$")  # as p225
_SENTENCE = re.compile(r"(\S+\s+){3}\S|[,?!\u3002\uff0c]|\s.*\.$|[\u3040-\u9fff]{6}")
_WORDS = re.compile(r"\s|[^\0-\x7f]")
_PHONEMES = re.compile(r"[\u0250-\u02d0]")
_NUMBERED_SPEAKER = re.compile(r"(spk|speaker)[_-]?\w+", re.IGNORECASE)


def is_fleurs(head: list[str]) -> bool:
    return share(_FLEURS_ROW.fullmatch, head) > 0.5


def read_list(source: Location, options: ReadOptions) -> Iterator[Record]:
    path = source / "metadata.csv" if source.is_folder() else source
    dialect = _dialect(path, options)
    options.notes.roles["columns"] = ", ".join(dialect.names)
    found = columns(dialect.names, options.named)
    if not found.audio and not found.id and not options.fields:
        raise DataError(f"--columns must name one column 'audio' or 'id', not only {dialect.names}")
    rows = None
    for where, row in table_rows(path, dialect, options):
        if isinstance(row, Record):
            yield row
            continue
        if not found.audio and found.id:
            row["wav"] = row[found.id] if is_audio(row[found.id]) else f"{row[found.id]}.wav"
        if rows is None:
            root = options.audio_root or _root(path, row.get(found.audio or "wav", ""))
            rows = Rows(options, Paths(path.parent, root), decimal_comma=dialect.delimiter == ";")
        yield rows.record(row, where)


def _root(path: Location, first: str) -> str:
    """The folder where the first row's file lies, of those that such lists use."""
    folder, split = path.parent, path.name.partition(".")[0]
    places = [folder / "wavs", folder / "wav", folder, folder / f"audio/{split}", folder.parent]
    if not folder.is_remote:
        places.append(Location(os.getcwd()))
    return next((place for place in places if (place / first).exists()), places[0]).url


def _dialect(path: Location, options: ReadOptions) -> Dialect:
    """With the column names that the file does not state, and without any title."""
    numbered = list(islice(lines(path), _JUDGED_ROWS))
    head = [line for _, line in numbered]
    if is_fleurs(head) and not options.columns:
        return Dialect("\t", "text", names=_FLEURS)
    usual = (mark for mark in "|\t;," if share(re.compile(re.escape(mark)).search, head) >= 0.5)
    delimiter = next(usual, "|")
    not_data = ("sep=", *ID_NAMES, *map(fold, options.columns[:1]))
    for number, line in numbered:
        first, found, _ = line.partition(delimiter)
        if (found or len(options.columns) == 1) and fold(first.strip('"')) not in not_data:
            is_csv = delimiter in ",;" or line[0] == '"'
            names = options.columns or _LJSPEECH
            dialect = Dialect(delimiter, "csv" if is_csv else "text", number - 1, names)
            if options.columns or options.text_column not in (None, "text"):
                return dialect
            rows = [cells for _, cells in islice(read_cells(path, dialect), _JUDGED_ROWS)]
            return dialect._replace(names=_judge_columns(rows, f"{path}:{number}"))
    raise DataError(f"{path} has no rows of the form 'id|text'")


def _judge_columns(rows: list[list[str]], where: str) -> tuple[str, ...]:
    """Three columns are `id|text|normalized text` in LJSpeech, and `id|speaker|text` in Piper."""
    rows = [row for row in rows if len(row) > 1]
    triples = [row for row in rows if len(row) > 2 and row[2]]
    if 2 * len(triples) <= len(rows):
        if not all(_NUMBERED_SPEAKER.fullmatch(row[1]) for row in rows):
            return _LJSPEECH
    elif 2 * len([row for row in rows if any(row[3:])]) <= len(triples):
        files, seconds, thirds = zip(*(row[:3] for row in triples))
        repeats = 2 * len(set(seconds)) <= len(set(thirds))
        is_sentence = _mostly(_SENTENCE, seconds)
        is_label = _mostly(_SPEAKER, seconds)
        has_reading = _are_alike(seconds, thirds) or (_mostly(_PHONEMES, thirds) and not is_label)
        if not repeats and (is_sentence or has_reading):
            return _LJSPEECH
        # A number may be a text, and the third column its reading: 7|21|twenty one.
        is_vits = all(map(is_audio, files)) and all(map(str.isdecimal, seconds))
        names_a_speaker = repeats or ((is_vits or is_label) and _mostly(_WORDS, thirds))
        if names_a_speaker and not is_sentence:
            return "id", "speaker", "text"
    raise DataError(
        f"{where}: the list has no header, and its rows do not show which column is the "
        "transcript; name them all, as in --columns id,speaker,text or --columns audio,text,lang"
    )


def _are_alike(texts: Sequence[str], others: Sequence[str]) -> bool:
    pairs = [(a[:200].lower(), b[:200].lower()) for a, b in zip(texts, others)]
    return mean(difflib.SequenceMatcher(None, a, b).ratio() for a, b in pairs) > 0.5


def _mostly(pattern: re.Pattern[str], cells: Sequence[str]) -> bool:
    return share(pattern.search, cells) > 0.5
