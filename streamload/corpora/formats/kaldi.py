"""Kaldi data directories."""

import re
from collections.abc import Iterator
from contextlib import suppress

from msgspec.structs import replace

from streamload.corpora.options import ReadOptions
from streamload.corpora.parsing.disk_table import DiskTable
from streamload.corpora.parsing.further_fields import cut_like, from_file, from_values
from streamload.corpora.parsing.paths import Paths, is_audio, visible_names
from streamload.corpora.parsing.rows import unusable
from streamload.corpora.parsing.text import check_span, lines, parse_seconds
from streamload.corpora.record import Blob, Record, StoredFeatures
from streamload.errors import DataError, StorageError
from streamload.storage.location import Location

_LISTS = ("segments", "wav.scp", "feats.scp")  # the first one present lists the utterances
_LABELS = {"utt2spk": "speaker", "utt2lang": "language"}
_DERIVED = ("spk2utt", "cmvn.scp", "utt2num_frames", "reco2dur")  # from the other files
_ARK = re.compile(r"(.+):(\d+)")
_RANGE = re.compile(r"(.+)\[(?:(\d+):(\d+)|:?)(?:,(?:(\d+:\d+)|:?))?\]")
_MEND = "mend the files, for example with utils/fix_data_dir.sh"


def read_kaldi(source: Location, options: ReadOptions) -> Iterator[Record]:
    return _Directory(source.parent if source.name in _LISTS else source, options).records()


def entries(path: Location) -> Iterator[tuple[str, int, str]]:
    """(key, line number, rest) for each line."""
    for number, line in lines(path):
        parts = line.split(None, 1)
        yield parts[0], number, parts[1] if len(parts) > 1 else ""


def scp_entries(path: Location, options: ReadOptions) -> Iterator[tuple[str, int, str]]:
    """Like `entries`, but a shell command passes only if the user allows it."""
    for entry in entries(path):
        if entry[2].endswith("|") and not options.allow_shell:
            raise DataError(
                f"{path}:{entry[1]}: this entry is a shell command; "
                "if you trust the corpus, let it run with --allow-shell"
            )
        yield entry


def scp_blob(entry: str, paths: Paths) -> Blob:
    if not entry:
        raise DataError("the id is not followed by a path; add one")
    if entry[-1] == "|":
        return Blob(entry[:-1].strip(), "command")
    if entry[-1].isdigit() and (ark := _ARK.fullmatch(entry)):
        return Blob(paths.resolve(ark[1]), "ark", int(ark[2]))
    is_quoted = len(entry) > 2 and entry[0] == entry[-1] == '"'
    if " " in entry or "\t" in entry:
        _check_is_one_path(entry, paths)
    return Blob(paths.resolve(entry[1:-1] if is_quoted else entry))


def _check_is_one_path(entry: str, paths: Paths) -> None:
    if len(list(filter(is_audio, entry.split()))) > 1 and not paths.locate(entry).exists():
        raise DataError(
            "the line has several paths, but wav.scp takes one; if they are channels, "
            'list them in a JSON manifest, as in {"id": ..., "audio": ["a.wav", "b.wav"]}'
        )


class _Directory:
    def __init__(self, folder: Location, options: ReadOptions) -> None:
        self._folder, self._options = folder, options
        known = (*_LISTS, *_LABELS, "text", "utt2dur", "spk2gender", "frame_shift")
        present = [name for name in known if (folder / name).exists()]
        if "wav.scp" not in present:
            if "feats.scp" not in present:
                with suppress(FileNotFoundError, NotADirectoryError):
                    (folder / "wav.scp").read(0, 1)  # a wrong credential hides every file
                raise DataError(
                    f"{folder} is no Kaldi data directory: it has neither wav.scp nor feats.scp"
                )
            present = [name for name in present if name != "segments"]
        # Audio that is not stored needs no shell: such commands are passed over, and never run.
        runs_commands = options.needs_audio or options.allow_shell
        self._skips_commands = "feats.scp" in present and not runs_commands
        self._list = present.pop(0)
        self._frame_shift = 0.01
        if "frame_shift" in present:
            for value, _, _ in self._entries(present.pop()):
                self._frame_shift = parse_seconds(value, f"frame shift in {folder}")
        self._tables = {
            name: DiskTable(self._entries(name), options.is_preview) for name in present
        }
        for option in options.fields:
            self._tables[option.source] = DiskTable(
                self._entries(option.source), options.is_preview
            )
        with suppress(StorageError):  # a web server cannot be listed
            used = (*known, *self._tables, *_DERIVED)
            for name in (name for name in visible_names(folder) if name not in used):
                if name.endswith(".scp"):
                    options.notes.unnamed.add(name)
                elif "." not in name and not (folder / name).is_folder():
                    options.notes.unused[f"the file {name}"] = 1
        self._audio_paths = Paths(folder, options.audio_root)
        self._feature_paths = Paths(folder, None, also=options.audio_root)
        self._transcribed = 0

    def records(self) -> Iterator[Record]:
        name = self._folder / self._list
        for key, number, rest in self._entries(self._list):
            try:
                record = self._record(key, f"{name}:{number}", rest)
            except DataError as error:
                record = unusable(key, f"{name}:{number}", error)
                self._leave_out(Record(key, record.where), rest)
            yield record
        if "text" in self._tables and self._transcribed != self._tables["text"].count:
            listed, name = DiskTable(self._entries(self._list)), self._folder / "text"
            for key, number, _ in self._entries("text"):
                if not listed.get(key):
                    problem = f"{key!r} is not in {self._list}; {_MEND}"
                    yield unusable(key, f"{name}:{number}", problem)

    def _leave_out(self, segment: Record, line: str) -> None:
        if self._list == "segments":
            with suppress(DataError):
                self._segment(segment, line.split())
                self._options.notes.leave_out(segment)

    def _entries(self, name: str) -> Iterator[tuple[str, int, str]]:
        path = self._folder / name
        if name.endswith(".scp") and not (name == "wav.scp" and self._skips_commands):
            return scp_entries(path, self._options)
        return entries(path)

    def _get(self, name: str, key: str) -> str | None:
        found = self._tables[name].get(key) if name in self._tables else ()
        if len(found) > 1 and len({value for _, value in found}) > 1:
            raise DataError(
                f"{key!r} is on lines {found[0][0]} and {found[-1][0]} of {name}; keep one"
            )
        return found[0][1] if found else None

    def _need(self, name: str, key: str) -> str:
        if (value := self._get(name, key)) is None:
            raise DataError(f"{key!r} has no line in {name}; {_MEND}")
        return value

    def _record(self, key: str, where: str, rest: str) -> Record:
        record = Record(key, where)
        if "text" in self._tables:
            record.text = self._need("text", key)
            self._transcribed += 1
        if self._list == "segments":
            self._segment(record, rest.split())
        else:
            if self._list == "wav.scp":
                record.audio = (scp_blob(rest, self._audio_paths),)
            if duration := self._get("utt2dur", key):
                record.stated_duration = parse_seconds(duration, "duration in utt2dur")
        for name, label in _LABELS.items():
            if value := self._get(name, key):
                record.meta[label] = value
        if gender := self._get("spk2gender", record.meta.get("speaker", "")):
            record.meta["gender"] = gender
        entry = rest if self._list == "feats.scp" else self._get("feats.scp", key)
        if entry is not None:
            record.features = self._features(entry)
        if self._skips_commands and record.audio and record.audio[0].kind == "command":
            record.audio = ()
            self._need("feats.scp", key)
        self._add_fields(record, rest.split()[0] if self._list == "segments" else key)
        return record

    def _add_fields(self, record: Record, recording: str) -> None:
        """A line for the utterance is taken whole. One for its recording is cut to the segment."""
        for option in self._options.fields:
            own = self._get(option.source, record.id)
            if (entry := self._get(option.source, recording) if own is None else own) is None:
                continue
            if option.source.endswith(".scp"):
                source = from_file(option, [scp_blob(entry, self._audio_paths)])
            else:
                source = from_values(option, entry)
            is_whole = own and recording != record.id
            record.fields[option.name] = source if is_whole else cut_like(source, record)

    def _segment(self, record: Record, fields: list[str]) -> None:
        if len(fields) not in (3, 4):
            raise DataError(
                "a line of segments reads 'utterance recording start end [channel]'; mend this one"
            )
        record.start = parse_seconds(fields[1], "start")
        end = parse_seconds(fields[2], "end")
        if end != -1:
            record.end, record.stated_duration = end, end - record.start
        check_span(record.start, record.end)
        if len(fields) == 4:
            if not fields[3].isdecimal():
                raise DataError(f"the channel {fields[3]!r} is not a number; count channels from 0")
            record.channels = (int(fields[3]),)
        record.audio = (scp_blob(self._need("wav.scp", fields[0]), self._audio_paths),)

    def _features(self, entry: str) -> StoredFeatures:
        part = _RANGE.fullmatch(entry)
        blob = scp_blob(part[1] if part else entry, self._feature_paths)
        whole = StoredFeatures(blob, "kaldi", self._frame_shift, settings={"type": "kaldi"})
        if not part:
            return whole
        first = int(part[2] or 0)
        rows = int(part[3]) - first + 1 if part[2] else None  # Kaldi's ranges include their end
        return replace(whole, key=part[4] or "", first_row=first, rows=rows)
