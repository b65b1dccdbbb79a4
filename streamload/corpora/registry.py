"""Every format's reader with the options that it uses, and `read_corpus`, which runs one."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from streamload.corpora.annotations.timed_text import read_ctm, read_subtitles, read_textgrids
from streamload.corpora.annotations.transcripts import read_transcript_files
from streamload.corpora.columnar.reader import read_columnar
from streamload.corpora.detect import detect, tar_or_columnar
from streamload.corpora.formats.fairseq import read_fairseq
from streamload.corpora.formats.folder import METADATA_NAMES, read_folder
from streamload.corpora.formats.gigaspeech import read_gigaspeech
from streamload.corpora.formats.jsonl import read_jsonl
from streamload.corpora.formats.kaldi import read_kaldi
from streamload.corpora.formats.lhotse import read_lhotse
from streamload.corpora.formats.lhotse_shar import read_shar
from streamload.corpora.formats.lists import read_list
from streamload.corpora.formats.mls import read_mls
from streamload.corpora.formats.own_sets import read_own_set
from streamload.corpora.formats.rttm import read_rttm
from streamload.corpora.formats.stm import read_stm
from streamload.corpora.formats.tables import read_common_voice, read_table
from streamload.corpora.options import NO_COLUMN, ReadOptions
from streamload.corpora.parsing.further_fields import with_label_file
from streamload.corpora.record import Record
from streamload.corpora.tars.patterns import is_tar
from streamload.corpora.tars.reader import read_tars
from streamload.errors import DataError
from streamload.storage.location import Location, absolute
from streamload.storage.remote.client import Remote


class _Reader(NamedTuple):
    read: Callable[[Location, ReadOptions], Iterator[Record]]
    options: tuple[str, ...]  # that it uses
    has_rows: bool = False  # whether its samples come in an order that a label file can follow


def _read_audiofolder(source: Location, options: ReadOptions) -> Iterator[Record]:
    if source.is_folder():
        found = [name for name in METADATA_NAMES if (source / name).exists()]
        if not found:
            raise DataError(f"{source} holds none of {', '.join(METADATA_NAMES)}")
        source = source / found[0]
    options = replace(options, audio_root=options.audio_root or source.parent.url)
    read = {"jsonl": read_jsonl, "parquet": read_columnar}.get(source.suffix, read_table)
    return read(source, options, segments=False)


_COLUMNS = (
    *("audio_column", "text_column", "id_column", "speaker_column", "channel_column"),
    *("start_column", "end_column", "time_unit", "fields"),
)
_OF_ROWS = (*_COLUMNS, "audio_root")
_READERS = {
    "jsonl": _Reader(read_jsonl, _OF_ROWS, has_rows=True),
    "csv": _Reader(read_table, _OF_ROWS, has_rows=True),
    "commonvoice": _Reader(read_common_voice, _OF_ROWS, has_rows=True),
    "ljspeech": _Reader(read_list, (*_OF_ROWS, "columns"), has_rows=True),
    "audiofolder": _Reader(_read_audiofolder, _OF_ROWS, has_rows=True),
    "parquet": _Reader(read_columnar, _OF_ROWS, has_rows=True),
    "arrow": _Reader(read_columnar, _OF_ROWS, has_rows=True),
    "gigaspeech": _Reader(read_gigaspeech, (*_OF_ROWS, "subset")),
    "fairseq": _Reader(read_fairseq, ("text_column", "audio_root"), has_rows=True),
    "mls": _Reader(read_mls, ("audio_root",), has_rows=True),
    "kaldi": _Reader(read_kaldi, ("fields", "audio_root")),
    "lhotse": _Reader(read_lhotse, ("text_column", "fields", "audio_root"), has_rows=True),
    "shar": _Reader(read_shar, ("text_column", "fields")),
    "tar": _Reader(read_tars, _COLUMNS),
    "streamload": _Reader(read_own_set, ()),
    "rttm": _Reader(read_rttm, ("rttm", "uem", "audio_root")),
    "stm": _Reader(read_stm, ("audio_root",)),
    "ctm": _Reader(read_ctm, ("audio_root",)),
    "subtitles": _Reader(read_subtitles, ("text_column", "audio_root")),
    "textgrid": _Reader(read_textgrids, ("text_column", "speaker_column", "audio_root")),
    "transcripts": _Reader(read_transcript_files, ("text_column", "audio_root")),
    "folder": _Reader(read_folder, ()),
}
FORMATS = tuple(_READERS)


def read_corpus(name: str, options: ReadOptions, remote: Remote) -> Iterator[Record]:
    """The records of a corpus, in a fixed order.

    A faulty row has `problem` set, and a faulty file raises DataError. `options.notes` fills up as
    the records are read.
    """
    format, source = _choose(Location(name, remote), options)
    options.notes.format, reader = format, _READERS[format]
    label_files = [option for option in options.fields if option.source.startswith("@")]
    in_corpus = tuple(option for option in options.fields if option not in label_files)
    check_options(source, format, replace(options, fields=in_corpus))
    records = reader.read(source, options)
    for option in label_files:
        if not reader.has_rows:
            raise DataError(
                f"--field {option.name}=@FILE matches lines with the rows of a manifest or table, "
                f"but {source} is read as {format!r}, which has no order of rows"
            )
        records = with_label_file(records, option, source.at(absolute(option.source[1:])))
    is_empty, has_audio, drops_text = True, False, options.text_column == NO_COLUMN
    for record in records:
        is_empty = False
        if drops_text:
            record.text = ""
        has_audio = has_audio or bool(record.audio or record.problem)
        yield record
    if is_empty:
        raise DataError(
            f"{source}, read as {format!r}, holds no samples; check the path, or set --format"
        )
    if options.audio_column and not has_audio:
        raise DataError(
            f"--audio-column: no sample of {source} has {options.audio_column!r}; check the name"
        )


def _choose(source: Location, options: ReadOptions) -> tuple[str, Location]:
    format = options.format
    if format is not None and format not in FORMATS:
        raise DataError(f"there is no format {format!r}; choose from {', '.join(FORMATS)}")
    if format == "tar" or (format is None and is_tar(source.url)):
        format = format or tar_or_columnar(source)
        if format == "tar":
            return format, source  # a pattern is not a path yet
    source = source.at(absolute(source.url))
    if format == "csv" and options.columns:
        return "ljspeech", source
    return (format, source) if format else detect(source, options)


def check_options(source: Location, format: str, options: ReadOptions) -> None:
    """An option that a reader would pass over shows that the user expects something else."""
    for name in options.given():
        if name not in _READERS[format].options and getattr(options, name) != NO_COLUMN:
            flag = "--field" if name == "fields" else "--" + name.replace("_", "-")
            raise DataError(
                f"{source} is read as {format!r}, which has no use for {flag}; "
                "leave that out, or choose another --format"
            )
