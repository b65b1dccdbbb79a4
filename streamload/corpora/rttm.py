"""Long recordings with speaker turns in RTTM files, and annotated regions in UEM files."""

from collections import defaultdict
from collections.abc import Iterator

from streamload.corpora.kaldi import scp_blob, scp_entries
from streamload.corpora.lookup import Lookup
from streamload.corpora.paths import Paths, exists, folder_of, is_audio, is_folder, name_of, suffix_of, walk
from streamload.corpora.record import Blob, ReadOptions, Record
from streamload.corpora.rows import segment_id, unusable
from streamload.corpora.text import check_span, lines, seconds
from streamload.errors import DataError
from streamload.storage.files import Storage
from streamload.storage.urls import absolute, join, redact

_OTHER_TYPES = {
    *("SPKR-INFO", "SEGMENT", "NOSCORE", "NO_RT_METADATA", "LEXEME", "NON-LEX", "NON-SPEECH"),
    *("FILLER", "EDIT", "IP", "SU", "CB", "A/P"),
}
Entry = tuple[str, list[str]]  # where, fields


def read_rttm(source: str, options: ReadOptions, storage: Storage) -> Iterator[Record]:
    """`source` is an RTTM file, or the audio: a folder, a Kaldi directory or one file."""
    labels = absolute(options.rttm) if options.rttm else source
    rttms = _files(labels, "rttm", storage)
    if not rttms:
        raise DataError(f"{redact(labels)} holds no .rttm file; name one with --rttm")
    if options.uem:
        uems = _files(absolute(options.uem), "uem", storage)
        if not uems:
            raise DataError(f"{redact(options.uem)} holds no .uem file")
    elif rttms == [labels]:
        beside = join(folder_of(labels), name_of(labels).removesuffix(".gz").rsplit(".", 1)[0] + ".uem")
        uems = [beside] if exists(beside, storage) else []
    else:
        uems = _files(labels, "uem", storage)
    turns, regions = _Lines(rttms, True, storage), _Lines(uems, False, storage)
    if not turns.lookup.count:
        raise DataError(f"{redact(labels)} holds no SPEAKER lines; check the export")
    audio = _Audio(folder_of(source) if rttms == [source] else source, options, storage)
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


def _records(uri: str, where: str, blob: Blob, spoken: list[Entry], annotated: list[Entry]) -> Iterator[Record]:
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
        yield Record(id, where, (blob,), start=start, end=end, claimed=end - start, turns=inside, recording=uri)


def _turn(where: str, fields: list[str]) -> tuple[float, float, str]:
    try:
        if not 8 <= len(fields) <= 10:
            raise DataError("a turn reads 'SPEAKER uri channel start duration <NA> <NA> speaker <NA> <NA>'; mend it")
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


def _files(path: str, suffix: str, storage: Storage) -> list[str]:
    if not is_folder(path, storage):
        return [path]
    found = ((folder, name) for folder, names in walk(path, storage) for name in names)
    return [join(folder, name) for folder, name in found if suffix in (name, suffix_of(name))]


class _Lines:
    """The lines of RTTM or UEM files, by recording."""

    def __init__(self, paths: list[str], rttm: bool, storage: Storage) -> None:
        self._names = [redact(path) for path in paths]
        self.lookup = Lookup(self._rows(paths, rttm, storage))

    def get(self, uri: str) -> list[Entry]:
        found = ((number, value.split()) for number, value in self.lookup.get(uri))
        return [(f"{self._names[int(file)]}:{number}", fields) for number, (file, *fields) in found]

    def _rows(self, paths: list[str], rttm: bool, storage: Storage) -> Iterator[tuple[str, int, str]]:
        form = (
            "an RTTM line, 'SPEAKER uri channel start duration ...'" if rttm else "a UEM line, 'uri channel start end'"
        )
        for file, path in enumerate(paths):
            for number, line in lines(path, storage):
                fields = line.split()
                if line.startswith((";", "#")) or (rttm and fields[0].upper() in _OTHER_TYPES):
                    continue
                if not (fields[0].upper() == "SPEAKER" and len(fields) > 1 if rttm else len(fields) == 4):
                    raise DataError(f"{self._names[file]}:{number}: {line!r:.60} is not {form}; mend or remove it")
                yield fields[1 if rttm else 0], number, f"{file} {line}"


class _Audio:
    """Finds a recording by its name: in wav.scp, or among the files below a folder."""

    def __init__(self, source: str, options: ReadOptions, storage: Storage) -> None:
        self._exact: dict[str, list[str]] = defaultdict(list)
        self._loose: dict[str, list[str]] = defaultdict(list)  # ES2004a for ES2004a.Mix-Headset.wav
        self._paths = Paths(source, options.audio_root)
        self._place = scp = join(source, "wav.scp")
        if is_audio(name_of(source)):
            self._place = source
            self._add(source, name_of(source))
        elif exists(scp, storage):
            for key, _, entry in scp_entries(scp, options, storage):
                self._exact[key].append(entry)
        else:
            self._place = absolute(options.audio_root) if options.audio_root else source
            for folder, names in walk(self._place, storage):
                for name in filter(is_audio, names):
                    self._add(join(folder, name), join(folder, name)[len(self._place) :].lstrip("/"))
        self._listed = self._place == scp

    def _add(self, path: str, relative: str) -> None:
        name = name_of(relative)
        for key in {name, name.rpartition(".")[0], relative.rpartition(".")[0]}:
            self._exact[key].append(path)
        self._loose[name.partition(".")[0]].append(path)

    def find(self, uri: str) -> Blob:
        found = self._exact.get(uri) or self._loose.get(uri, [])
        if not found:
            raise DataError(f"{redact(self._place)} has no audio named {uri!r}; say where it lies with --audio-root")
        if len(found) > 1:
            raise DataError(f"{uri!r} could be {redact(found[0])} or {redact(found[1])}; narrow it with --audio-root")
        return scp_blob(found[0], self._paths) if self._listed else Blob(found[0])
