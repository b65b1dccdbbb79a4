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
from streamload.corpora.parsing.paths import AUDIO_SUFFIXES, Paths, is_audio, is_file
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
_TAG = re.compile(r"^[A-Za-z0-9_.-]{1,32}$")
_LOCALE = re.compile(r"^[a-z]{2,3}_[A-Z][A-Za-z]{1,3}$")  # as en_US
_WORDS = re.compile(r"\s|[^\0-\x7f]")
_PHONEMES = re.compile(r"[\u0250-\u02d0]")
_NUMBERED_SPEAKER = re.compile(r"(spk|speaker)[_-]?\w+", re.IGNORECASE)
_NAME_THEM = "name them all, as in --columns id,speaker,text or --columns audio,text,lang"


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
    may_warn = dialect.text_is_last
    for where, row in table_rows(path, dialect, options):
        if isinstance(row, Record):
            yield row
            continue
        if not found.audio and found.id:
            row["wav"] = row[found.id]
        if rows is None:
            first, suffix = row.get(found.audio or "wav", ""), "" if found.audio else ".wav"
            root = options.audio_root or _root(path, first)
            paths = Paths(path.parent, options.audio_root, usual=root, suffix=suffix)
            rows = Rows(options, paths, decimal_comma=dialect.delimiter == ";")
        if may_warn and _may_part_columns(dialect.delimiter, row.get(dialect.names[-1], "")):
            may_warn = False
            options.notes.warnings.add(
                f"{where}: {dialect.delimiter!r} is kept as a part of the text in rows such as "
                "this; if it starts another column, name them all with --columns"
            )
        yield rows.record(row, where)


def _may_part_columns(delimiter: str, text: str) -> bool:
    """Prose has commas and semicolons too, but no letter right after them."""
    return any(delimiter in "|\t" or part[:1].isalpha() for part in text.split(delimiter)[1:])


def _root(path: Location, first: str) -> str:
    """The folder where the first row's file lies, of those that such lists use."""
    folder, split = path.parent, path.name.partition(".")[0]
    places = [folder / "wavs", folder / "wav", folder, folder / f"audio/{split}", folder.parent]
    if not folder.is_remote:
        places.append(Location(os.getcwd()))
    first = first.replace("\\", "/")
    suffixes = [""] if is_audio(first) else [".wav", "", *sorted(f".{s}" for s in AUDIO_SUFFIXES)]
    files = ((place, place / (first + suffix)) for suffix in suffixes for place in places)
    return next((place for place, file in files if is_file(file)), places[0]).url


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
            is_quoted = line[0] == '"'
            spans_lines = any(delimiter not in other and other[-1] == '"' for other in head[1:])
            is_csv = delimiter in ",;" or is_quoted or spans_lines
            names = options.columns or _LJSPEECH
            dialect = Dialect(delimiter, "csv" if is_csv else "text", number - 1, names)
            if is_csv and _has_stray_quotes(path, dialect):
                dialect = dialect._replace(quotes="outer")
            if not options.columns and options.text_column in (None, "text"):
                dialect = dialect._replace(names=_judge_columns(path, dialect, options))
            is_last = columns(dialect.names, options.named).text == dialect.names[-1]
            return _with_text_last(path, dialect) if is_last and not is_quoted else dialect
    raise DataError(f"{path} has no rows of the form 'id|text'")


def _rows(path: Location, dialect: Dialect) -> Iterator[list[str]]:
    return (cells for _, cells in read_cells(path, dialect) if len(cells) > 1)


def _has_stray_quotes(path: Location, dialect: Dialect) -> bool:
    """Whether no CSV writer made the list: its quotes do not match, or enclose other rows."""
    try:
        for cells in _rows(path, dialect):
            further_lines = [line for cell in cells for line in cell.splitlines()[1:]]
            if any(
                re.match(rf"[^\s\d]*\d\S*[{dialect.delimiter}]", line) for line in further_lines
            ):
                return True
    except DataError:
        return True
    return False


def _with_text_last(path: Location, dialect: Dialect) -> Dialect:
    """The text takes the rest of its line, unless the rows seem to have further columns."""
    width, rows = len(dialect.names), list(islice(_rows(path, dialect), _JUDGED_ROWS))
    widths = {len(cells) for cells in rows}
    is_padded = all(len(cells) > width and not cells[-1] for cells in rows)
    if is_padded or (len(widths) == 1 and max(widths) > width):
        return dialect
    if dialect.quotes != "csv":
        return dialect._replace(text_is_last=True)
    is_unquoted = any(any(cells[width:]) for cells in _rows(path, dialect))
    return dialect._replace(quotes="outer", text_is_last=True) if is_unquoted else dialect


def _judge_columns(path: Location, dialect: Dialect, options: ReadOptions) -> tuple[str, ...]:
    rows = list(islice(_rows(path, dialect), _JUDGED_ROWS))
    triples = [row for row in rows if len(row) > 2 and row[2]]
    names: tuple[str, ...] | None = None
    if 2 * len(triples) <= len(rows):
        if not all(_NUMBERED_SPEAKER.fullmatch(row[1]) for row in rows):
            is_padded = 2 * len([row for row in rows if len(row) > 2]) > len(rows)
            names = _LJSPEECH if is_padded or _has_readings(path, dialect) else ("id", "text")
    elif 2 * len([row for row in rows if any(row[3:])]) <= len(triples):
        files, seconds, thirds = zip(*(row[:3] for row in triples))
        names = _three_columns(files, seconds, thirds)
        if names == _LJSPEECH and _are_labels(thirds, seconds):
            options.notes.warnings.add(
                f"{path}: the third column is stored as normalized_text, but holds values such as "
                f"{thirds[0]!r:.40}; if the columns are others, {_NAME_THEM}"
            )
    if names is None:
        raise DataError(
            f"{path}:{dialect.header_lines + 1}: the list has no header, and its rows do not show "
            f"what its columns are; {_NAME_THEM}"
        )
    return names


def _has_readings(path: Location, dialect: Dialect) -> bool:
    """Whether the few rows with a third column hold a normalized text there."""
    triples = list(islice((row for row in _rows(path, dialect) if any(row[2:])), _JUDGED_ROWS))
    return bool(triples) and _are_alike([row[1] for row in triples], [row[2] for row in triples])


def _three_columns(
    files: Sequence[str], seconds: Sequence[str], thirds: Sequence[str]
) -> tuple[str, ...] | None:
    """LJSpeech has a normalized text last, Piper a speaker in the middle, and StyleTTS2 last."""
    is_sentence = _mostly(_SENTENCE, seconds)
    if _are_labels(thirds, seconds) and not _mostly(_LOCALE, thirds):
        recur = 2 * len(set(thirds)) <= len(thirds)
        if _mostly(_SPEAKER, thirds) or (recur and all(map(str.isdecimal, thirds))):
            return "id", "text", "speaker"
    repeats = 2 * len(set(seconds)) <= len(set(thirds))
    is_label = _mostly(_SPEAKER, seconds)
    # A number may be a text, and the third column its reading: 7|21|twenty one.
    is_vits = all(map(is_audio, files)) and all(map(str.isdecimal, seconds))
    may_be_read = not is_label and not (is_vits and _mostly(_SENTENCE, thirds))
    has_reading = _are_alike(seconds, thirds) or (may_be_read and _mostly(_PHONEMES, thirds))
    if not repeats and (is_sentence or has_reading):
        return _LJSPEECH
    names_a_speaker = repeats or ((is_vits or is_label) and _mostly(_WORDS, thirds))
    return ("id", "speaker", "text") if names_a_speaker and not is_sentence else None


def _are_labels(cells: Sequence[str], texts: Sequence[str]) -> bool:
    """Whether these sentences are followed by something like a name, a language or a length."""
    are_short_or_few = _mostly(_TAG, cells) or 2 * len(set(cells)) <= len(set(texts))
    return are_short_or_few and _mostly(_SENTENCE, texts) and not _are_alike(texts, cells)


def _are_alike(texts: Sequence[str], others: Sequence[str]) -> bool:
    pairs = [(a[:200].lower(), b[:200].lower()) for a, b in zip(texts, others)]
    return mean(difflib.SequenceMatcher(None, a, b).ratio() for a, b in pairs) > 0.5


def _mostly(pattern: re.Pattern[str], cells: Sequence[str]) -> bool:
    return share(pattern.search, cells) > 0.5
