"""fairseq's TSV: a root folder, then lines of `path<TAB>samples`, with label files beside it."""

import re
from collections.abc import Iterator
from itertools import islice

from streamload.corpora.options import NO_COLUMN, ReadOptions
from streamload.corpora.parsing.paths import Paths
from streamload.corpora.parsing.rows import unusable
from streamload.corpora.parsing.text import lines, share
from streamload.corpora.record import Blob, Record
from streamload.errors import DataError
from streamload.storage.location import Location

_ROW = re.compile(r"([^\t]+\.\w+)\t(\d+)")
_OTHER_LABELS = ("ltr", "phn", "km")


def is_fairseq(head: list[str]) -> bool:
    return "\t" not in head[0] and share(_ROW.fullmatch, head) >= 0.5


def read_fairseq(source: Location, options: ReadOptions) -> Iterator[Record]:
    """The transcripts are in the .wrd file, or in that whose suffix `--text-column` names."""
    rows = lines(source)
    stem = source.name.removesuffix(".gz").rpartition(".")[0]
    root = "".join(line for _, line in islice(rows, 1))
    stated_root = options.audio_root or Paths(source.parent, None).resolve(root or ".")
    paths = Paths(source.parent, options.audio_root, usual=stated_root)
    suffix = options.text_column or "wrd"
    file = source.parent / f"{stem}.{suffix}"
    texts = None
    if suffix != NO_COLUMN and (options.text_column or file.exists()):
        texts = lines(file, exact=True)  # an empty line is an empty transcript
        options.notes.roles["text"] = file.name
    named = {suffix, *(option.source.rpartition(".")[2] for option in options.fields)}
    for other in set(_OTHER_LABELS) - named:
        if (source.parent / f"{stem}.{other}").exists():
            options.notes.unused[f"the label file {stem}.{other}"] = 1
    for count, (number, line) in enumerate(rows, 1):
        where, text = f"{source}:{number}", next(texts, None) if texts else (0, "")
        if text is None:
            raise DataError(f"{file} has no line for row {count} ({where}); it needs one for each")
        if row := _ROW.fullmatch(line):
            audio = (Blob(paths.resolve(row[1])),)
            yield Record(
                paths.id(row[1]), where, audio, text[1].strip(), stated_duration=float(row[2])
            )
        else:
            yield unusable("", where, "a row is a path, a tab and a number of samples; mend it")
    for number, line in texts or ():
        if line.strip():
            raise DataError(f"{file}:{number}: there are more lines than {source} has rows")
