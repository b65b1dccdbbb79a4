"""Parquet and Arrow files whose audio column holds encoded files, as on the hub, or paths."""

from collections.abc import Iterator
from functools import partial

from streamload.corpora.columnar.arrow import arrow_records
from streamload.corpora.columnar.files import format_of, named_files, reporting_damage
from streamload.corpora.columnar.parquet import parquet_records
from streamload.corpora.columnar.table_rows import Table
from streamload.corpora.options import ReadOptions
from streamload.corpora.record import Record
from streamload.storage.location import Location


def read_columnar(
    source: Location, options: ReadOptions, *, segments: bool = True
) -> Iterator[Record]:
    for name, path in named_files(source, options.notes).items():
        is_arrow = (format_of(path) or options.format) == "arrow"
        read = arrow_records if is_arrow else parquet_records
        table_of = partial(Table, path=path, name=name, options=options, segments=segments)
        with (
            path.open(buffered=False) as file,
            reporting_damage(path, "Arrow" if is_arrow else "parquet"),
        ):
            yield from read(file, path, table_of, options.in_place)
