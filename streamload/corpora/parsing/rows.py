"""A row with named columns, from JSON, a table or parquet, as a `Record`."""

import re
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

from streamload.corpora.options import NO_COLUMN, USE_AN_ITERABLE, FieldOption, ReadOptions
from streamload.corpora.parsing.columns import (
    AUDIO_NAMES,
    ID_NAMES,
    Columns,
    columns,
    find,
    fold,
    is_time_like,
    no_column,
)
from streamload.corpora.parsing.further_fields import (
    cut_like,
    from_file,
    from_values,
    holds_numbers,
    names_a_file,
)
from streamload.corpora.parsing.paths import Paths, is_audio
from streamload.corpora.parsing.text import read_transcript
from streamload.corpora.parsing.times import Times, may_hold_times
from streamload.corpora.record import Blob, FieldSource, Record
from streamload.errors import CorpusError, DataError

_WATCHED_ROWS = 200  # whose columns are noted, and searched for files that were not named
_USUAL_AUDIO = (".wav", ".flac", ".mp3", ".opus", ".ogg", ".m4a")
_TEXT_SUFFIXES = {".txt", ".lab"}
_BYTES_OR_SAMPLES = re.compile(r"(.+\.\w+):(\d+):(\d+)")  # fairseq's path:offset:length
_TEXT_FILE = re.compile(r"\S+\.(?:txt|lab)", re.IGNORECASE)
_FILE_COLUMN = re.compile(
    r"(?i)(text|txt|trans[a-z]*|lab[a-z]*)[ _-]?(file[ _-]?)?(file|path|name)"
)
_DECIMAL_COMMAS = re.compile(r"(\s*-?\d+(,\d+)?)+")


def unusable(id: str, where: str, error: Exception | str) -> Record:
    """The record of a faulty row. A fault of the whole corpus is raised instead."""
    if isinstance(error, CorpusError):
        raise CorpusError(error if where in str(error) else f"{where}: {error}") from None
    return Record(id or where.rpartition("/")[2], where, problem=str(error))


def segment_id(name: str, start: float, end: float | None) -> str:
    return f"{name}@{start:.10g}" if end is None else f"{name}@{start:.10g}-{end:.10g}"


class Rows:
    """Turns the rows of one file into records. Columns that play no part become `meta`.

    `segments` says whether a start and an end cut the audio. In some formats they only tell where
    a clip came from.
    """

    def __init__(
        self, options: ReadOptions, paths: Paths, segments: bool = True, decimal_comma: bool = False
    ) -> None:
        self._named, self._fields, self._notes = options.named, options.fields, options.notes
        self._paths, self._times = paths, Times(options, segments, decimal_comma)
        self._decimal_comma, self._to_watch = decimal_comma, _WATCHED_ROWS
        self.transcribed = False  # once a row has a transcript, all must
        self._plain_columns = lru_cache(maxsize=1024)(partial(_plain_columns, options))

    def record(
        self, row: dict[str, Any], where: str, audio: tuple[Blob, ...] | None = None, name: str = ""
    ) -> Record:
        """Use up `row`. With `audio` it need not name a file, and `name` stands in for an id."""
        if audio is None and not self._to_watch and (plain := self._plain_record(row, where)):
            return plain
        record, values = Record("", where, meta=row), self._take_fields(row)
        found = columns(tuple(row), self._named)
        try:
            if self._to_watch:
                self._note_roles(found, row, audio is not None)
            if found.id is not None:
                record.id = _string(row[found.id], "id").strip()
            elif self._named.id:
                self._check_not_named("id", row)
            if found.speaker is not None:
                _set_speaker(row, found.speaker)
            elif self._named.speaker:
                self._check_not_named("speaker", row)
            self._times.apply(record, row, found)
            if audio is None:
                name = self._set_audio(record, row, found) or name or where.rpartition("/")[2]
            else:
                record.audio = audio
            self._set_text(record, row, found)
            if self._named.channel:
                self._set_channel(record, row, found)
            row.pop(found.id or "", None)
            for option, value in values.items():
                if source := self._field(option, value):
                    record.fields[option.name] = cut_like(source, record)
        except DataError as error:
            self._notes.leave_out(record)
            return unusable(record.id or name, where, error)
        if not record.id:
            is_segment = record.start or record.end
            record.id = segment_id(name, record.start, record.end) if is_segment else name
            record.id += f"/{record.channels[0]}" if record.channels else ""
        return record

    def _plain_record(self, row: dict[str, Any], where: str) -> Record | None:
        """A short cut for the usual row, a whole audio file and its text. It gives the same record.

        The row stays untouched if it is any other.
        """
        if not (found := self._plain_columns(tuple(row))):
            return None
        audio_column, text_column, id_column, speaker_column, duration_column = found
        path, text, id = row[audio_column], row[text_column], row[id_column] if id_column else ""
        if not (type(path) is type(text) is type(id) is str and path.endswith(_USUAL_AUDIO)):
            return None
        if path[0].isspace() or text[-4:].lower() in _TEXT_SUFFIXES:
            return None
        if speaker_column:
            _set_speaker(row, speaker_column)
        del row[audio_column], row[text_column]
        if id_column:
            del row[id_column]
        try:
            audio = (Blob(self._paths.resolve(path)),)
        except DataError as error:
            return unusable(id, where, error)
        self.transcribed = True
        record = Record(id.strip() or self._paths.id(path), where, audio, text, row)
        if duration_column:
            record.stated_duration = self._times.stated(row.pop(duration_column))
        return record

    def leave_out(self, row: dict[str, Any], where: str, audio: tuple[Blob, ...] = ()) -> None:
        """Pass over a row. Only its place in a recording is read, and only if that is wanted."""
        if self._notes.on_left_out:
            record, found = Record("", where, audio, meta=row), columns(tuple(row), self._named)
            with suppress(DataError):
                self._times.apply(record, row, found)
                if not audio:
                    self._set_audio(record, row, found)
                if self._named.channel:
                    self._set_channel(record, row, found)
            self._notes.leave_out(record)

    def _take_fields(self, row: dict[str, Any]) -> dict[FieldOption, Any]:
        if not self._fields:
            return {}
        present = {field: column for field in self._fields if (column := find(field.source, row))}
        values = {column: row.pop(column) for column in set(present.values())}
        return {option: values[column] for option, column in present.items()}

    def _note_roles(self, found: Columns, row: dict[str, Any], has_audio: bool) -> None:
        self._to_watch -= 1
        roles = {"audio": None if has_audio else found.audio, "text": found.text, "id": found.id}
        for role, column in (roles | {"speaker": found.speaker, "channel": found.channel}).items():
            if column:
                self._notes.roles.setdefault(role, column)
        for key, value in row.items():
            has_role = key in found or fold(key) in (*AUDIO_NAMES, *ID_NAMES)
            if not has_role and names_a_file(value):
                self._notes.unnamed.add(key)

    def _check_not_named(self, part: str, row: dict[str, Any]) -> None:
        if (named := getattr(self._named, part)) not in (None, NO_COLUMN):
            raise DataError(no_column(part, named, row))

    def _set_audio(self, record: Record, row: dict[str, Any], found: Columns) -> str:
        """Returns a name for the file. With further fields, a sample need not have one."""
        value = row.pop(found.audio) if found.audio else None
        if self._fields and value in (None, ""):
            return ""
        if found.audio is None:
            raise DataError(no_column("audio", self._named.audio, row))
        times = {key for key in value if is_time_like(key)} if isinstance(value, dict) else None
        if isinstance(value, dict) and times and self._named.start != NO_COLUMN:
            if "file" not in value or times != {"start", "stop"}:  # as SpeechBrain has them
                raise CorpusError(
                    f"the times inside {found.audio!r} are not read; pass --start-column none to "
                    f"store whole files. Or {USE_AN_ITERABLE}"
                )
            start, stop = (_whole_number(value[key], key) for key in ("start", "stop"))
            record.in_samples = True
            record.start = start
            record.end = stop if stop != start else None
        files = _files(value)
        if files[0][-1].isdigit() and (span := _BYTES_OR_SAMPLES.fullmatch(files[0])):
            path = self._paths.resolve(span[1])
            offset, length = int(span[2]), int(span[3])
            if not is_audio(span[1]):  # bytes of an uncompressed zip
                record.audio = (Blob(path, offset=offset, size=length),)
                return self._paths.id(files[0])
            record.in_samples, record.start, record.end = True, offset, offset + length
            files = [span[1]]
        record.audio = tuple([Blob(self._paths.resolve_audio(file)) for file in files])
        return record.id or self._paths.id(files[0])

    def _set_text(self, record: Record, row: dict[str, Any], found: Columns) -> None:
        column = found.text
        if column is None and not self._named.text and type(row.get("words")) is str:
            column = self._notes.roles["text"] = "words"  # SpeechBrain's; elsewhere it is a list
        if column is not None:
            record.text, self.transcribed = _string(row.pop(column, record.id), "transcript"), True
            is_path = _FILE_COLUMN.fullmatch(column) or _TEXT_FILE.fullmatch(record.text)
            if record.text and is_path:
                record.text = self._read_text(record.text)
        elif self._named.text != NO_COLUMN:
            self._check_not_named("text", row)
            if self.transcribed:
                raise DataError(
                    "other samples have a transcript, but this one has none; "
                    "add one, which may be empty"
                )
            if nested := [key for key, value in row.items() if _holds_segments(value)]:
                raise CorpusError(
                    f"{nested[0]!r} holds transcribed segments, which are not read from inside a "
                    "row; pass --text-column none to store whole files without text. "
                    f"Or {USE_AN_ITERABLE}"
                )

    def _read_text(self, path: str) -> str:
        """A column such as NeMo's text_filepath names the file with the transcript."""
        file = self._paths.locate(path)
        if not file.exists():  # --audio-root need not hold the transcripts
            file = self._paths.folder / path
        return read_transcript(file)

    def _set_channel(self, record: Record, row: dict[str, Any], found: Columns) -> None:
        if found.channel is None:
            self._check_not_named("channel", row)
        elif (value := row[found.channel]) not in (None, ""):
            letter = str(value).strip().upper()
            record.channels = (_whole_number({"A": 0, "B": 1}.get(letter, value), "channel"),)

    def _field(self, option: FieldOption, value: Any) -> FieldSource | None:
        """A cell holds a path, a path for each channel, numbers, or nothing."""
        if value is None or (isinstance(value, str) and not value.strip()):
            return None
        if isinstance(value, Blob):
            return from_file(option, [value])
        if isinstance(value, list) and value and isinstance(value[0], str):
            if not all(isinstance(item, str) and not holds_numbers(item) for item in value):
                return from_values(option, " ".join(map(str, value)))
        elif isinstance(value, str) and holds_numbers(value):
            if self._decimal_comma and "," in value and _DECIMAL_COMMAS.fullmatch(value):
                raise DataError(
                    f"the commas in {option.name} {value!r:.40} could mark decimals or part "
                    "numbers; write decimal points, and part numbers with spaces"
                )
            return from_values(option, value)
        elif not isinstance(value, str | dict):
            return from_values(option, value)
        return from_file(option, [Blob(self._paths.resolve(file)) for file in _files(value)])


def _plain_columns(options: ReadOptions, names: tuple[str, ...]) -> tuple[Any, ...] | None:
    """The audio, text, id, speaker and duration of rows that have nothing else to heed."""
    found = columns(names, options.named)
    if not found.audio or not found.text or _FILE_COLUMN.fullmatch(found.text):
        return None
    if options.fields or any(options.named) or may_hold_times(names):
        return None
    return found.audio, found.text, found.id, found.speaker, found.duration


def _set_speaker(row: dict[str, Any], column: str) -> None:
    is_renamed = column == "speaker" or fold(column) == "speaker"
    row["speaker"] = row.pop(column) if is_renamed else row[column]


def _string(value: Any, part: str) -> str:
    if type(value) is str:
        return value
    if isinstance(value, dict | list):
        raise DataError(
            f"the {part} is {value!r:.60}, not a string; name another field. Or {USE_AN_ITERABLE}"
        )
    return "" if value is None else str(value)


def _whole_number(value: Any, part: str) -> int:
    if not (text := str(value).strip().removesuffix(".0")).isdecimal():
        raise DataError(f"the {part} {value!r:.40} is not a whole number from 0; mend it")
    return int(text)


def _holds_segments(value: Any) -> bool:
    return type(value) is list and bool(value) and type(value[0]) is dict and "text" in value[0]


def _files(value: Any) -> list[str]:
    """A path, {"path": ...}, {"file": ...}, or a list of paths with one channel or more each."""
    if isinstance(value, dict):
        value = value.get("path") or value.get("file") or value.get("files")
    if type(value) is str and (value := value.strip()):
        return [value]
    if isinstance(value, list) and value and all(isinstance(item, str) and item for item in value):
        return value
    raise DataError(f"the audio path is {value!r:.60}; give the path of a file")
