"""The stretch of audio that a row describes. A time that is only half understood stops the run."""

from functools import lru_cache
from typing import Any, NamedTuple

from streamload.corpora.options import NO_COLUMN, USE_AN_ITERABLE, ReadOptions
from streamload.corpora.parsing.columns import (
    END_LIKE,
    LENGTH_LIKE,
    START_LIKE,
    Columns,
    find,
    fold,
    no_column,
    unit_in_name,
)
from streamload.corpora.parsing.text import check_span, parse_seconds
from streamload.corpora.record import Record
from streamload.errors import CorpusError, DataError

_EMPTY = (None, "")
_FEWEST_SAMPLES = 400  # a start and a stop that are closer than this hardly count samples
_SHORTEST = {"ms": 40, "samples": _FEWEST_SAMPLES}  # of lengths that are credible in these units
_SPAN_NAMES = ("timestamp", "timestamps", "span", "interval", "segment", "times")
SAY_HOW_TO_CUT = (
    "name the columns that cut the audio with --start-column and --end-column, and their unit "
    "with --time-unit; or pass --start-column none if each file is already one sample"
)


class _Cell(NamedTuple):
    column: str | None
    value: Any


class Times:
    """Reads the times of one file's rows.

    Without `segments`, times only tell where a clip came from, unless the user names them.
    """

    def __init__(self, options: ReadOptions, segments: bool, decimal_comma: bool) -> None:
        self._named, self._unit, self._notes = options.named, options.time_unit, options.notes
        is_asked = options.start_column or options.end_column or options.time_unit
        self._cuts = options.start_column != NO_COLUMN and bool(segments or is_asked)
        self._decimal_comma = decimal_comma
        self._with_value: dict[str, str] = {}  # the first row that has a start, and an end
        self._without_value: dict[str, str] = {}

    def apply(self, record: Record, row: dict[str, Any], found: Columns) -> None:
        """Set the record's stretch, and take the columns that gave it out of the row."""
        duration = row.pop(found.duration, None) if found.duration else None
        if not self._cuts:
            record.stated_duration = self.stated(duration)
            return
        start_column, end_column, unit = found.start, found.end, self._unit
        if not (start_column or end_column or self._named.start or self._named.end):
            self._check_unused_times(row, record.where, lacks_end=False)
            record.stated_duration = self.stated(duration)
            return
        if self._named.start not in (None, NO_COLUMN) and start_column is None:
            raise DataError(no_column("start", self._named.start, row))
        if self._named.end not in (None, NO_COLUMN) and end_column is None:
            raise DataError(no_column("end", self._named.end, row))
        if start_column and not end_column and (stop := _speechbrain_stop(row, found, duration)):
            end_column, unit = stop, unit or "samples"
        start = row.pop(start_column, None) if start_column else None
        end = row.pop(end_column, None) if end_column else None
        has_length = end not in _EMPTY or duration not in _EMPTY
        self._check_unused_times(
            row, record.where, lacks_end=start not in _EMPTY and not has_length
        )
        if start_column:
            self._check_agrees("start", start_column, start not in _EMPTY, record.where)
        # NeMo writes a whole file as an offset of 0 with a duration of null.
        is_open = not end_column and str(start).strip() in ("0", "0.0")
        length_column = end_column or found.duration
        if start not in _EMPTY and length_column and (has_length or not is_open):
            self._check_agrees("end", length_column, has_length, record.where)
        if start in _EMPTY and end in _EMPTY:
            record.stated_duration = self.stated(duration)
            return
        if not start_column and not self._named.end:
            raise CorpusError(f"{record.where}: {end_column!r} has no start; {SAY_HOW_TO_CUT}")
        if end in _EMPTY and duration not in _EMPTY:
            end_column, end = found.duration, duration
        self._cut(record, _Cell(start_column, start), _Cell(end_column, end), unit)

    def _cut(self, record: Record, start: _Cell, end: _Cell, unit: str | None) -> None:
        """The end may be a length."""
        units = {
            unit or unit_in_name(name) or "s"
            for name, value in (start, end)
            if name and value not in _EMPTY
        }
        if len(units) > 1 or "frames" in units:
            raise CorpusError(
                f"{record.where}: the unit of {start.column!r} and {end.column!r} is not clear; "
                "give it with --time-unit, which takes s, ms or samples"
            )
        unit = units.pop()
        stretch = f"{start.column or 0} to {end.column or 'the end'}, in {unit}"
        self._notes.roles.setdefault("stretch", stretch)
        scale = 1000 if unit == "ms" else 1
        record.in_samples = unit == "samples"
        if start.column:
            record.start = parse_seconds(start.value, "start", self._decimal_comma) / scale
        if end.column and end.value not in _EMPTY:
            is_length = _is_length(end.column)
            value = parse_seconds(
                end.value, "duration" if is_length else "end", self._decimal_comma
            )
            if is_length and not unit_in_name(end.column) and 0 < value < _SHORTEST.get(unit, 0):
                raise CorpusError(
                    f"{record.where}: the {end.column} {value:g} seems to be in seconds, but the "
                    f"start is in {unit}; give both in one unit. Or {USE_AN_ITERABLE}"
                )
            # NeMo's duration of 0, Kaldi's end of -1 and SpeechBrain's stop at the start all mean
            # that the file is used to its end.
            ends_at_its_start = record.in_samples and value == record.start
            if is_length and value:
                record.end = record.start + value / scale
            elif not is_length and value != -1 and not ends_at_its_start:
                record.end = value / scale
        check_span(record.start, record.end)
        record.stated_duration = None if record.end is None else record.end - record.start

    def _check_unused_times(self, row: dict[str, Any], where: str, lacks_end: bool) -> None:
        if self._named.start and not lacks_end:  # the user has chosen among the times
            return
        for name in _time_like(tuple(row), lacks_end):
            if fold(name) in _SPAN_NAMES:
                if type(span := row[name]) is list and len(span) == 2 and all(map(is_time, span)):
                    raise CorpusError(
                        f"{where}: {name!r} looks like a start and an end, "
                        "which are not read from a "
                        f"list; pass --start-column none to store whole files. Or {USE_AN_ITERABLE}"
                    )
            elif is_time(row[name]):
                raise CorpusError(
                    f"{where}: {name!r} looks like a time, but would go unused; {SAY_HOW_TO_CUT}"
                )

    def _check_agrees(self, part: str, column: str, has_value: bool, where: str) -> None:
        """An empty time is no sign of a file's edge, in a manifest whose other rows have one."""
        (self._with_value if has_value else self._without_value).setdefault(part, where)
        if part not in self._with_value or part not in self._without_value:
            return
        other = self._with_value[part]
        edge = 0 if part == "start" or _is_length(column) else -1
        remedy = f"write {edge} for the file's {part}"
        problem = f"the {column} is empty or not a number, though {other} has one; {remedy}"
        if not has_value:
            raise DataError(problem)
        if other == where:
            raise CorpusError(f"{self._without_value[part]}: {problem}")

    def stated(self, duration: Any) -> float | None:
        """A duration that cuts nothing is only a hint, so a faulty one is no reason to stop."""
        if type(duration) in (float, int) and 0 < duration < 1e9:  # the usual case, and quick
            return float(duration)
        if duration is None:
            return None
        try:
            seconds = parse_seconds(duration, "duration", self._decimal_comma)
        except DataError:
            return None
        return seconds if seconds > 0 else None


def is_time(value: Any) -> bool:
    """A number, or text such as 1.5, 1,5 or 00:01:30."""
    if isinstance(value, str):
        return value.strip().translate({ord(mark): None for mark in ".,:"}).isdecimal()
    return isinstance(value, int | float) and not isinstance(value, bool)


def may_hold_times(names: tuple[str, ...]) -> bool:
    """Whether any of the columns could cut the audio, or stop the run for seeming to."""
    return bool(_time_like(names, False))


def _speechbrain_stop(row: dict[str, Any], found: Columns, duration: Any) -> str | None:
    """SpeechBrain's rows have an id, a duration in seconds, and `start` and `stop` in samples."""
    column = find("stop", row)
    if not column or fold(found.start or "") != "start" or not found.duration or not found.id:
        return None
    start = str(row[found.start or ""]).strip().removesuffix(".0")
    stop = str(row[column]).strip().removesuffix(".0")
    if not start.isdecimal() or not stop.isdecimal():
        return None
    length = int(stop) - int(start)
    if is_time(duration):
        milliseconds = 1000 * parse_seconds(duration, "duration", decimal_comma=True)
        if abs(length - milliseconds) < 10:
            return None
    return column if start == stop or length >= _FEWEST_SAMPLES else None


@lru_cache(maxsize=1024)
def _is_length(name: str) -> bool:
    return LENGTH_LIKE.fullmatch(fold(name)) is not None


@lru_cache(maxsize=1024)
def _time_like(names: tuple[str, ...], with_lengths: bool) -> list[str]:
    patterns = (START_LIKE, END_LIKE, LENGTH_LIKE) if with_lengths else (START_LIKE, END_LIKE)
    return [
        name
        for name in names
        if fold(name) in _SPAN_NAMES or any(pattern.fullmatch(fold(name)) for pattern in patterns)
    ]
