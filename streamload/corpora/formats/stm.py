"""STM files, as in TED-LIUM: `recording channel speaker start end <labels> text` on each line."""

import re
from collections.abc import Iterator

from msgspec.structs import replace

from streamload.corpora.options import ReadOptions
from streamload.corpora.parsing.paths import files_with_suffix
from streamload.corpora.parsing.recording_finder import RecordingFinder
from streamload.corpora.parsing.rows import segment_id, unusable
from streamload.corpora.parsing.text import check_span, lines, parse_seconds
from streamload.corpora.record import Record
from streamload.errors import DataError
from streamload.storage.location import Location

_LINE = re.compile(
    r"(\S+)\s+(\S+)\s+(\S+)\s+(\S+)\s+(\S+)(?:\s+<([^<>]*,[^<>]*|NA|[oO]?)>)?\s*(.*)"
)
_CHANNELS = {"1": (0,), "A": (0,), "2": (1,), "B": (1,)}  # others, such as NA, stand for all
_GAP = "ignore_time_segment_in_scoring"


def read_stm(source: Location, options: ReadOptions) -> Iterator[Record]:
    """`source` is an STM file, or a folder with those and the audio."""
    folder = source if source.is_folder() else source.parent
    recordings = RecordingFinder(folder.parent if folder.name == "stm" else folder, options)
    for path in files_with_suffix(source, "stm"):
        ids: set[str] = set()
        for number, line in lines(path):
            if line.startswith(";"):
                continue
            if line.lower().endswith(_GAP):
                options.notes.unused[f"segments marked {_GAP}"] += 1
                continue
            try:
                record = _record(line, f"{path}:{number}", recordings)
                if record.id in ids:  # two speakers at once
                    record.id += f"/{record.meta['speaker']}"
                ids.add(record.id)
                yield record
            except DataError as error:
                yield unusable("", f"{path}:{number}", error)
    if unused := recordings.count_unused():
        options.notes.unused["recordings without segments"] += unused


def _record(line: str, where: str, recordings: RecordingFinder) -> Record:
    if not (found := _LINE.fullmatch(line)):
        raise DataError("an STM line reads 'recording channel speaker start end <labels> text'")
    name, channel, speaker, start, end, labels, text = found.groups()
    start, end = parse_seconds(start, "start"), parse_seconds(end, "end")
    check_span(start, end)
    channels = _CHANNELS.get(channel.upper())
    meta = {"speaker": speaker} | ({"labels": labels} if labels and labels != "NA" else {})
    id = segment_id(f"{name}-{channel}" if channels == (1,) else name, start, end)
    record = Record(id, where, (recordings.find(name),), text=text, meta=meta, channels=channels)
    return replace(record, start=start, end=end, stated_duration=end - start)
