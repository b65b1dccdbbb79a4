"""Long recordings with speaker turns in RTTM files, and annotated regions in UEM files."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from streamload.corpora.options import ReadOptions
from streamload.corpora.parsing.disk_table import DiskTable
from streamload.corpora.parsing.paths import Paths, files_with_suffix
from streamload.corpora.parsing.recording_finder import RecordingFinder
from streamload.corpora.parsing.rows import Rows, segment_id, unusable
from streamload.corpora.parsing.text import check_span, lines, parse_seconds
from streamload.corpora.parsing.times import is_time
from streamload.corpora.record import Blob, Record
from streamload.errors import DataError
from streamload.storage.location import Location

_OTHER_TYPES = {
    *("SPKR-INFO", "SEGMENT", "NOSCORE", "NO_RT_METADATA", "LEXEME", "NON-LEX", "NON-SPEECH"),
    *("FILLER", "EDIT", "IP", "SU", "CB", "A/P"),
}
_RTTM_FORM = "an RTTM line, 'SPEAKER uri channel start duration ...'"
_UEM_FORM = "a UEM line, 'uri channel start end'"
_Line = tuple[str, list[str]]  # where, fields


def read_rttm(source: Location, options: ReadOptions) -> Iterator[Record]:
    """`source` is an RTTM file, or the audio: a folder, a Kaldi directory or one file."""
    labels = source.at(options.rttm) if options.rttm else source
    rttms = files_with_suffix(labels, "rttm")
    if not rttms:
        raise DataError(f"{labels} holds no .rttm file; name one with --rttm")
    if options.uem:
        uems = files_with_suffix(source.at(options.uem), "uem")
        if not uems:
            raise DataError(f"{source.at(options.uem)} holds no .uem file")
    elif rttms == [labels]:
        beside = labels.parent / (labels.name.removesuffix(".gz").rsplit(".", 1)[0] + ".uem")
        uems = [beside] if beside.exists() else []
    else:
        uems = files_with_suffix(labels, "uem")
    turns, regions = _Lines(rttms, is_rttm=True), _Lines(uems, is_rttm=False)
    if not turns.table.count:
        raise DataError(f"{labels} holds no SPEAKER lines; check the export")
    audio = RecordingFinder(source.parent if rttms == [source] else source, options)
    for uri in sorted({*turns.table, *regions.table}):
        spoken, annotated = turns.get(uri), regions.get(uri)
        where = (spoken or annotated)[0][0]
        try:
            if uems and not annotated:
                raise DataError(f"{uri!r} has turns but no annotated region; add it to the UEM")
            records = list(_records(uri, where, audio.find(uri), spoken, annotated))
        except DataError as error:
            records = [unusable(uri, where, error)]
        yield from records
    if unused := audio.count_unused():
        options.notes.unused["recordings without turns"] += unused


def records_of_row(
    row: dict[str, Any], where: str, rows: Rows, paths: Paths, options: ReadOptions
) -> list[Record]:
    """The record of a manifest's or table's row. One that names an RTTM file may give several."""
    if not row.get("rttm_filepath"):
        return [rows.record(row, where)]
    options.notes.roles["turns"] = "rttm_filepath"
    return _with_turns(rows.record(row, where), paths)


def _with_turns(row: Record, paths: Paths) -> list[Record]:
    """A row of NeMo's diarization manifests, with the turns and regions of the files it names."""
    if row.problem:
        return [row]
    name = Location(row.audio[0].path).name.rpartition(".")[0] if row.audio else row.id
    try:
        if not row.audio or row.in_samples:
            raise DataError("a row with rttm_filepath needs audio, and any times in seconds")
        rttm, uem = row.meta.pop("rttm_filepath"), row.meta.pop("uem_filepath", None)
        spoken = _lines_of(name, paths.locate(str(rttm)), is_rttm=True)
        annotated = _lines_of(name, paths.locate(str(uem)), is_rttm=False) if uem else []
        regions = list(_records(name, row.where, row.audio[0], spoken, annotated))
    except DataError as error:
        return [unusable(row.id, row.where, error)]
    records = []
    row = replace(row, text="" if row.text == "-" else row.text)  # NeMo's word for no transcript
    for region in regions:
        start = max(row.start, region.start)
        end = min((end for end in (row.end, region.end) if end is not None), default=None)
        if end is None or start < end:
            id = row.id if len(regions) == 1 else segment_id(row.id, start, end)
            part = replace(row, id=id, start=start, end=end, turns=region.turns, recording=name)
            records.append(part)
    return records or [unusable(row.id, row.where, "the row's stretch lies outside its UEM")]


def _lines_of(name: str, path: Location, is_rttm: bool) -> list[_Line]:
    """The lines of a file that is for one recording, whatever it calls that, or else for `name`."""
    found = _Lines([path], is_rttm)
    names = list(found.table)
    if len(names) > 1 and name not in names:
        raise DataError(f"{path} describes several recordings, and none is named {name!r}")
    return found.get(names[0] if len(names) == 1 else name)


def _records(
    uri: str, where: str, blob: Blob, spoken: list[_Line], annotated: list[_Line]
) -> Iterator[Record]:
    turns = sorted({turn for entry in spoken if (turn := _turn(*entry))[1] > turn[0]})
    spans: list[list[float]] = []
    for start, end in sorted(_region(*entry) for entry in annotated):
        if spans and start <= spans[-1][1]:
            spans[-1][1] = max(spans[-1][1], end)
        else:
            spans.append([start, end])
    whole = Record(uri, where, (blob,), turns=turns, recording=uri)
    if not spans:
        yield whole
    for start, end in spans:
        inside = [turn for turn in turns if turn[0] < end and turn[1] > start]
        id = uri if len(spans) == 1 else segment_id(uri, start, end)
        yield replace(whole, id=id, start=start, end=end, stated_duration=end - start, turns=inside)


def _turn(where: str, fields: list[str]) -> tuple[float, float, str]:
    try:
        if fields[7:8] == ["<NA>"] and is_time(fields[5]):
            raise DataError("the recording's name seems to hold a space; write _ for each")
        if not 8 <= len(fields) <= 10:
            raise DataError(
                "a turn reads 'SPEAKER uri channel start duration <NA> <NA> speaker <NA> <NA>'; "
                "mend it"
            )
        start = parse_seconds(fields[3], "start")
        duration = parse_seconds(fields[4], "duration")
        check_span(start, start + duration if duration else None)
    except DataError as error:
        raise DataError(f"{error} ({where})") from None
    return start, round(start + duration, 9), fields[7]


def _region(where: str, fields: list[str]) -> tuple[float, float]:
    try:
        start, end = parse_seconds(fields[2], "start"), parse_seconds(fields[3], "end")
        check_span(start, end)
    except DataError as error:
        raise DataError(f"{error} ({where})") from None
    return start, end


class _Lines:
    """The lines of RTTM or UEM files, by recording."""

    def __init__(self, paths: list[Location], is_rttm: bool) -> None:
        self._paths = paths
        self.table = DiskTable(self._rows(is_rttm))

    def get(self, uri: str) -> list[_Line]:
        found = ((number, value.split()) for number, value in self.table.get(uri))
        return [(f"{self._paths[int(file)]}:{number}", fields) for number, (file, *fields) in found]

    def _rows(self, is_rttm: bool) -> Iterator[tuple[str, int, str]]:
        for file, path in enumerate(self._paths):
            for number, line in lines(path):
                fields = line.split()
                if line.startswith((";", "#")) or (is_rttm and fields[0].upper() in _OTHER_TYPES):
                    continue
                if is_rttm and fields[0].upper() == "SPEAKER" and len(fields) > 1:
                    yield fields[1], number, f"{file} {line}"
                elif not is_rttm and len(fields) == 4:
                    yield fields[0], number, f"{file} {line}"
                else:
                    form = _RTTM_FORM if is_rttm else _UEM_FORM
                    raise DataError(
                        f"{path}:{number}: {line!r:.60} is not {form}; mend or remove it"
                    )
