"""JSON manifests: a row on each line as NeMo and WeNet write them, an array, or SpeechBrain's."""

from collections.abc import Iterator
from itertools import islice

from streamload.corpora.formats.rttm import records_of_row
from streamload.corpora.options import NamedColumns, ReadOptions
from streamload.corpora.parsing.columns import columns
from streamload.corpora.parsing.json_rows import objects
from streamload.corpora.parsing.paths import Paths
from streamload.corpora.parsing.rows import Rows
from streamload.corpora.record import Record
from streamload.storage.location import Location


def read_jsonl(
    source: Location, options: ReadOptions, *, segments: bool = True
) -> Iterator[Record]:
    paths = Paths(source.parent, options.audio_root)
    rows = Rows(options, paths, segments=segments)
    first = (row for _, row in islice(objects(source, options.named), 100) if isinstance(row, dict))
    rows.transcribed = any(
        columns(tuple(row), NamedColumns()).text or type(row.get("words")) is str for row in first
    )
    for where, row in objects(source, options.named):
        if isinstance(row, Record):
            yield row
        elif row.get("_skipme"):
            options.notes.unused["rows marked _skipme"] += 1
            rows.leave_out(row, where)
        elif "rttm_filepath" in row:
            yield from records_of_row(row, where, rows, paths, options)
        else:
            yield rows.record(row, where)
