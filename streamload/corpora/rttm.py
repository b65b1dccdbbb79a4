"""Long recordings with speaker turns in RTTM files, and annotated regions in UEM files."""

from collections import defaultdict
from collections.abc import Iterator

from streamload.corpora.common.lookup import Lookup
from streamload.corpora.common.paths import Paths, files_below, is_audio
from streamload.corpora.common.record import Blob, ReadOptions, Record
from streamload.corpora.common.rows import segment_id, unusable
from streamload.corpora.common.text import check_span, lines, seconds
from streamload.corpora.kaldi import scp_blob, scp_entries
from streamload.errors import DataError
from streamload.storage.location import Location

_OTHER_TYPES = {
    *("SPKR-INFO", "SEGMENT", "NOSCORE", "NO_RT_METADATA", "LEXEME", "NON-LEX", "NON-SPEECH"),
    *("FILLER", "EDIT", "IP", "SU", "CB", "A/P"),
}
Entry = tuple[str, list[str]]  # where, fields


def read_rttm(source: Location, options: ReadOptions) -> Iterator[Record]:
    """`source` is an RTTM file, or the audio: a folder, a Kaldi directory or one file."""
    labels = source.at(options.rttm) if options.rttm else source
    rttms = _files(labels, "rttm")
    if not rttms:
        raise DataError(f"{labels} holds no .rttm file; name one with --rttm")
    if options.uem:
        uems = _files(source.at(options.uem), "uem")
        if not uems:
            raise DataError(f"{source.at(options.uem)} holds no .uem file")
    elif rttms == [labels]:
        beside = labels.parent / (labels.name.removesuffix(".gz").rsplit(".", 1)[0] + ".uem")
        uems = [beside] if beside.exists() else []
    else:
        uems = _files(labels, "uem")
    turns, regions = _Lines(rttms, True), _Lines(uems, False)
    if not turns.lookup.count:
        raise DataError(f"{labels} holds no SPEAKER lines; check the export")
    audio = _Audio(source.parent if rttms == [source] else source, options)
    for uri in sorted({*turns.lookup, *regions.lookup}):
        spoken, annotated = turns.get(uri), regions.get(uri)
        where = (spoken or annotated)[0][0]
        try:
            if uems and not annotated:
                raise DataError(f"{uri!r} has turns but no annotated region; add it to the UEM")
            records = list(_records(uri, where, audio.find(uri), spoken, annotated))
        except DataError as error:
            records = [unusable(uri, where, error)]
        yield from records


def _records(
    uri: str, where: str, blob: Blob, spoken: list[Entry], annotated: list[Entry]
) -> Iterator[Record]:
    turns = sorted({turn for entry in spoken if (turn := _turn(*entry))[1] > turn[0]})
    spans: list[list[float]] = []
    for start, end in sorted(_region(*entry) for entry in annotated):
        if spans and start <= spans[-1][1]:
            spans[-1][1] = max(spans[-1][1], end)
        else:
            spans.append([start, end])
    if not spans:
        yield Record(uri, where, (blob,), turns=turns, recording=uri)
    for start, end in spans:
        inside = [turn for turn in turns if turn[0] < end and turn[1] > start]
        id = uri if len(spans) == 1 else segment_id(uri, start, end)
        yield Record(
            id,
            where,
            (blob,),
            start=start,
            end=end,
            claimed=end - start,
            turns=inside,
            recording=uri,
        )


def _turn(where: str, fields: list[str]) -> tuple[float, float, str]:
    try:
        if not 8 <= len(fields) <= 10:
            raise DataError(
                "a turn reads 'SPEAKER uri channel start duration <NA> <NA> speaker <NA> <NA>'; "
                "mend it"
            )
        start, duration = seconds(fields[3], "start"), seconds(fields[4], "duration")
        check_span(start, start + duration if duration else None)
    except DataError as error:
        raise DataError(f"{error} ({where})") from None
    return start, round(start + duration, 9), fields[7]


def _region(where: str, fields: list[str]) -> tuple[float, float]:
    try:
        start, end = seconds(fields[2], "start"), seconds(fields[3], "end")
        check_span(start, end)
    except DataError as error:
        raise DataError(f"{error} ({where})") from None
    return start, end


def _files(path: Location, suffix: str) -> list[Location]:
    if not path.is_folder():
        return [path]
    return [file for file in files_below(path) if suffix in (file.name, file.suffix)]


class _Lines:
    """The lines of RTTM or UEM files, by recording."""

    def __init__(self, paths: list[Location], rttm: bool) -> None:
        self._names = paths
        self.lookup = Lookup(self._rows(paths, rttm))

    def get(self, uri: str) -> list[Entry]:
        found = ((number, value.split()) for number, value in self.lookup.get(uri))
        return [(f"{self._names[int(file)]}:{number}", fields) for number, (file, *fields) in found]

    def _rows(self, paths: list[Location], rttm: bool) -> Iterator[tuple[str, int, str]]:
        form = (
            "an RTTM line, 'SPEAKER uri channel start duration ...'"
            if rttm
            else "a UEM line, 'uri channel start end'"
        )
        for file, path in enumerate(paths):
            for number, line in lines(path):
                fields = line.split()
                if line.startswith((";", "#")) or (rttm and fields[0].upper() in _OTHER_TYPES):
                    continue
                if not (
                    fields[0].upper() == "SPEAKER" and len(fields) > 1 if rttm else len(fields) == 4
                ):
                    raise DataError(
                        f"{self._names[file]}:{number}: {line!r:.60} is not {form}; "
                        "mend or remove it"
                    )
                yield fields[1 if rttm else 0], number, f"{file} {line}"


class _Audio:
    """Finds a recording by its name: in wav.scp, or among the files below a folder."""

    def __init__(self, source: Location, options: ReadOptions) -> None:
        self._exact: dict[str, list[str]] = defaultdict(list)
        self._loose: dict[str, list[str]] = defaultdict(list)  # ES2004a for ES2004a.Mix-Headset.wav
        self._paths = Paths(source, options.audio_root)
        self._place = scp = source / "wav.scp"
        if is_audio(source.name):
            self._place = source
            self._add(source, source.name)
        elif scp.exists():
            for key, _, entry in scp_entries(scp, options):
                self._exact[key].append(entry)
        else:
            self._place = source.at(options.audio_root) if options.audio_root else source
            for file in files_below(self._place):
                if is_audio(file.name):
                    self._add(file, file.url[len(self._place.url) :].lstrip("/"))
        self._listed = self._place == scp

    def _add(self, path: Location, relative: str) -> None:
        name = path.name
        for key in {name, name.rpartition(".")[0], relative.rpartition(".")[0]}:
            self._exact[key].append(path.url)
        self._loose[name.partition(".")[0]].append(path.url)

    def find(self, uri: str) -> Blob:
        found = self._exact.get(uri) or self._loose.get(uri, [])
        if not found:
            raise DataError(
                f"{self._place} has no audio named {uri!r}; say where it lies with --audio-root"
            )
        if len(found) > 1:
            raise DataError(
                f"{uri!r} could be {Location(found[0])} or {Location(found[1])}; "
                "narrow it with --audio-root"
            )
        return scp_blob(found[0], self._paths) if self._listed else Blob(found[0])
