"""A row with named fields, from JSON, a table or parquet, as a `Record`."""

import re
from collections.abc import Collection, Iterable
from functools import lru_cache, partial
from typing import Any, NamedTuple

from streamload.corpora.common import fields
from streamload.corpora.common.paths import AmbiguousPaths, Paths
from streamload.corpora.common.record import Blob, FieldOption, FieldSource, ReadOptions, Record
from streamload.corpora.common.text import check_span, seconds
from streamload.errors import DataError

# In order of preference. Case, spaces, hyphens and underscores do not count.
AUDIO_NAMES = (
    *(
        "audiofilepath",
        "wav",
        "audio",
        "audiopath",
        "audiofile",
        "audiofilename",
        "wavpath",
        "wavfile",
        "wavfilename",
    ),
    *("path", "filepath", "filename", "file"),
)
TEXT_NAMES = (
    "text",
    "txt",
    "sentence",
    "transcript",
    "transcription",
    "wrd",
    "normalizedtext",
    "textnormalized",
)
ID_NAMES = ("id", "key", "uttid", "utt", "utteranceid", "segmentid")
SPEAKER_NAMES = ("speaker", "speakerid", "spk", "spkid", "clientid")
_WATCHED_ROWS = 200  # in which further columns of files are looked for
_FILLERS = re.compile(r"[\s_-]")


class Columns(NamedTuple):
    """Which of a row's fields plays which part."""

    audio: str | None
    text: str | None
    id: str | None
    speaker: str | None
    start: str | None
    end: str | None
    duration: str | None


def fold(name: str) -> str:
    return _FILLERS.sub("", name).lower()


@lru_cache(maxsize=1024)
def columns(names: tuple[str, ...], audio: str | None, text: str | None, id: str | None) -> Columns:
    folded = {fold(name): name for name in reversed(names)}

    def pick(wanted: str | None, usual: Iterable[str]) -> str | None:
        if wanted:
            return wanted if wanted in names else folded.get(fold(wanted))
        return next((folded[name] for name in usual if name in folded), None)

    return Columns(
        pick(audio, [*AUDIO_NAMES, *(name for name in folded if name.endswith("filename"))]),
        pick(text, TEXT_NAMES),
        pick(id, ID_NAMES),
        pick(None, SPEAKER_NAMES),
        pick(None, ("offset", "start", "starttime")),
        pick(None, ("end", "endtime")),
        pick(None, ("duration",)),
    )


def field_column(option: FieldOption, names: Collection[str]) -> str | None:
    if option.source in names:
        return option.source
    return next((name for name in names if fold(name) == fold(option.source)), None)


def unusable(id: str, where: str, error: Exception | str) -> Record:
    """The record of a faulty row. A fault of the whole manifest is raised instead."""
    if isinstance(error, AmbiguousPaths):
        raise DataError(f"{where}: {error}") from None
    return Record(id or where.rpartition("/")[2], where, problem=str(error))


def segment_id(name: str, start: float, end: float | None) -> str:
    return f"{name}@{start:.10g}" if end is None else f"{name}@{start:.10g}-{end:.10g}"


def no_column(part: str, wanted: str | None, names: Iterable[str]) -> str:
    what = f"no field {wanted!r}" if wanted else f"no field for the {part}"
    return f"there is {what} among {', '.join(names):.300}; name the right one with --{part}-column"


class Rows:
    """Turns the rows of one file into records. Columns that play no part become `meta`.

    `segments` says whether a start and an end cut the audio; in some formats they only tell where a
    clip came from.
    """

    def __init__(
        self,
        options: ReadOptions,
        paths: Paths,
        *,
        segments: bool = True,
        decimal_comma: bool = False,
    ) -> None:
        self._seconds = partial(seconds, decimal_comma=decimal_comma)
        self._named = options.audio_column, options.text_column, options.id_column
        self._paths, self._segments = paths, segments
        self._fields, self._to_watch = options.fields, _WATCHED_ROWS
        self.transcribed = False  # once a row has a transcript, all must

    def record(
        self, row: dict[str, Any], where: str, audio: tuple[Blob, ...] | None = None, name: str = ""
    ) -> Record:
        """Use up `row`.

        If `audio` is given, the row need not name a file, and `name` stands in for a missing id.
        """
        record = Record("", where, meta=row)
        values = {
            option: row.pop(column)
            for option in self._fields
            if (column := field_column(option, row))
        }
        found = columns(tuple(row), *self._named)
        try:
            if found.id is not None:
                record.id = _string(row.pop(found.id), "id").strip()
            elif self._named[2]:
                raise DataError(no_column("id", self._named[2], row))
            if audio is not None:
                record.audio = audio
            elif self._fields and row.get(found.audio or "") is None:  # such a sample has no audio
                row.pop(found.audio or "", None)
                name = name or where.rpartition("/")[2]
            elif found.audio is None:
                raise DataError(no_column("audio", self._named[0], row))
            else:
                files = _files(row.pop(found.audio, record.id))
                record.audio = tuple([Blob(self._paths.resolve(file)) for file in files])
                name = record.id or self._paths.id(files[0])
            if found.text is not None:
                record.text = _string(row.pop(found.text, record.id), "transcript")
                self.transcribed = True
            elif self._named[1]:
                raise DataError(no_column("text", self._named[1], row))
            elif self.transcribed:
                raise DataError(
                    "other samples have a transcript, but this one has none; "
                    "add one, which may be empty"
                )
            if found.speaker not in (None, "speaker") and found.speaker in row:
                same = fold(found.speaker) == "speaker"
                row["speaker"] = row.pop(found.speaker) if same else row[found.speaker]
            self._times(record, row, found)
            for option, value in values.items():
                if source := self._field(option, value):
                    record.fields[option.name] = fields.cut_like(source, record)
        except DataError as error:
            return unusable(record.id or name, where, error)
        if not record.id:
            record.id = (
                segment_id(name, record.start, record.end) if record.start or record.end else name
            )
        if self._to_watch:
            self._to_watch -= 1
            unnamed = (key for key, value in row.items() if fields.names_a_file(value))
            record.left_out = tuple(
                key for key in unnamed if fold(key) not in (*AUDIO_NAMES, *ID_NAMES)
            )
        return record

    def _field(self, option: FieldOption, value: Any) -> FieldSource | None:
        """A cell holds a path, a path for each channel, numbers, or nothing."""
        if value is None or (isinstance(value, str) and not value.strip()):
            return None
        if isinstance(value, Blob):
            return fields.from_file(option, [value])
        is_path = isinstance(value, str) and not fields.holds_numbers(value)
        if (
            is_path
            or isinstance(value, dict)
            or (isinstance(value, list) and value and isinstance(value[0], str))
        ):
            return fields.from_file(
                option, [Blob(self._paths.resolve(file)) for file in _files(value)]
            )
        return fields.from_values(option, value)

    def _times(self, record: Record, row: dict[str, Any], found: Columns) -> None:
        duration = row.pop(found.duration, None) if found.duration else None
        start = row.pop(found.start, None) if found.start and self._segments else None
        end = row.pop(found.end, None) if found.end and self._segments else None
        if start in (None, "") and end in (None, ""):
            record.claimed = self._claim(duration)
            return
        record.start = 0.0 if found.start is None else self._seconds(start, "start")
        if end not in (None, ""):
            record.end = None if (stop := self._seconds(end, "end")) == -1 else stop
        elif duration not in (None, "") and (
            length := self._seconds(duration, "duration")
        ):  # NeMo's 0 means all
            record.end = record.start + length
        check_span(record.start, record.end)
        record.claimed = None if record.end is None else record.end - record.start

    def _claim(self, duration: Any) -> float | None:
        """A duration that cuts nothing is only a hint, so a faulty one is no reason to stop."""
        try:
            claimed = 0 if duration is None else self._seconds(duration, "duration")
        except DataError:
            return None
        return claimed if claimed > 0 else None


def _string(value: Any, part: str) -> str:
    if type(value) is str:
        return value
    if isinstance(value, dict | list):
        raise DataError(
            f"the {part} is {value!r:.60}, not a string; mend it, or name another field"
        )
    return "" if value is None else str(value)


def _files(value: Any) -> list[str]:
    """A path, {"path": ...}, or a list of paths with one channel or more each."""
    if isinstance(value, dict):
        value = value.get("path")
    if type(value) is str and (value := value.strip()):
        return [value]
    if isinstance(value, list) and value and all(isinstance(item, str) and item for item in value):
        return value
    raise DataError(f"the audio path is {value!r:.60}; give the path of a file")
