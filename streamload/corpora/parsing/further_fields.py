"""Further fields in a corpus: how the user names them, and what a reader makes of their values."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

import numpy as np
from msgspec import structs

from streamload.audio.codecs.arrays import as_dtype, narrowed, save_npy
from streamload.corpora.options import FieldOption
from streamload.corpora.parsing.paths import is_audio
from streamload.corpora.parsing.text import lines, parse_object
from streamload.corpora.record import Blob, FieldSource, Inline, Record
from streamload.errors import DataError
from streamload.shards.format.fields import AUDIO, check_field_name
from streamload.storage.location import Location, suffix_of

SYNTAX = "NAME[=SOURCE][,rate=HZ][,dtype=TYPE][,unaligned]"

_SETTING = re.compile(r"(.*),\s*(unaligned|(?:rate|dtype)=[^,]*)")
_NUMBERS = re.compile(r"\[.*\]|[-+\d.,;eE\s]+", re.DOTALL)
_BETWEEN_NUMBERS = re.compile(r",\s+|[;\s]+")
PICKLES = ("pt", "pth", "pkl", "pickle", "pyd", "npz")


def parse_field_options(texts: str | Sequence[str]) -> tuple[FieldOption, ...]:
    """From values of `--field`, such as "clean", "codes=dac.npy,rate=75" or "km=@train.km"."""
    options = tuple(map(_parse_option, [texts] if isinstance(texts, str) else texts))
    if len({option.name.lower() for option in options}) < len(options):
        raise ValueError("--field names one field twice")
    return options


def _parse_option(text: str) -> FieldOption:
    head, settings = text, {}
    while found := _SETTING.fullmatch(head):  # from the end, since a path may hold commas
        head, (key, _, value) = found[1], found[2].partition("=")
        settings[key] = value
    name, _, source = (part.strip() for part in head.partition("="))
    try:
        if "," in name or ("," in source and not source.startswith("@")):
            raise ValueError(f"{head.rpartition(',')[2]!r} is no setting")
        check_field_name(name)
        if name == AUDIO:
            raise ValueError("name the main audio with --audio-column")
        rate = float(settings["rate"]) if "rate" in settings else None
        dtype = np.dtype(settings["dtype"]) if "dtype" in settings else None
        if rate is not None and (not 0 < rate < np.inf or "unaligned" in settings):
            raise ValueError("a rate is above 0, and makes an array aligned")
        if dtype is not None and dtype.kind not in "biufc":
            raise ValueError("a dtype is one of numbers, such as int16 or float32")
    except (ValueError, TypeError) as error:
        raise ValueError(f"--field {text}: {error}. It reads {SYNTAX}") from None
    aligned = "unaligned" not in settings
    return FieldOption(name, source or name, rate=rate, dtype=dtype and dtype.name, aligned=aligned)


def from_file(option: FieldOption, blobs: Sequence[Blob], name: str = "") -> FieldSource:
    """A field that lies in files. Their `name`, by default the path, tells arrays from audio."""
    suffix = suffix_of(name or Location(blobs[0].path).name)
    if blobs[0].kind != "command" and suffix in PICKLES:
        raise DataError(
            f"{option.name} is a .{suffix} file, which is never loaded; save it as .npy"
        )
    kind: Literal["audio", "array"] | None = "audio"
    if suffix == "npy":
        kind = "array"
    elif blobs[0].kind in ("ark", "parquet", "arrow"):
        kind = None
    return FieldSource(tuple(blobs), kind, option.aligned, rate=option.rate, dtype=option.dtype)


def from_values(option: FieldOption, values: Any) -> FieldSource:
    """A field whose numbers are at hand: an array, nested lists, or text such as "4 4 17"."""
    try:
        array = np.asarray(_parse_numbers(values) if isinstance(values, str) else values)
        if array.dtype.kind not in "biufc" or not array.ndim:
            raise ValueError
    except (ValueError, TypeError, OverflowError, RuntimeError):
        raise DataError(
            f"{option.name} is {values!r:.60}, not an array of numbers with rows of one length; "
            "JSON has no NaN, so store such arrays as .npy, and a single number belongs in meta"
        ) from None
    array = as_dtype(array, option.dtype)
    blob = Inline("", data=save_npy(narrowed(array)))
    return FieldSource((blob,), "array", option.aligned, rate=option.rate, dtype=array.dtype.name)


def holds_numbers(text: str) -> bool:
    return _NUMBERS.fullmatch(text) is not None


def _parse_numbers(text: str) -> Any:
    """Numbers parted by spaces, semicolons or commas, perhaps in brackets, or nested JSON lists."""
    text = text.strip().strip('"')
    if re.match(r"\[\s*\[", text):
        return parse_object(f'{{"values": {text}}}')["values"]
    words = _BETWEEN_NUMBERS.split(text.strip("[]; \t,"))
    words = list(filter(None, words if len(words) > 1 else words[0].split(",")))
    try:
        return np.array(words, np.int64)
    except ValueError:
        return np.array(words, np.float64)


def cut_like(source: FieldSource, record: Record) -> FieldSource:
    """Aligned audio spans the same recording as the record's own, so a segment cuts it too."""
    if not source.aligned:
        return source
    return structs.replace(source, start=record.start, end=record.end, in_samples=record.in_samples)


def names_a_file(value: Any) -> bool:
    """Whether a value that would be kept as a mere label looks like a field's file."""
    value = value[0] if type(value) is list and value else value
    value = value.get("path") if type(value) is dict else value
    return type(value) is str and (is_audio(value) or suffix_of(value) in ("npy", *PICKLES))


def with_label_file(
    records: Iterable[Record], option: FieldOption, file: Location
) -> Iterator[Record]:
    """Give each record the numbers on its line of a file, as fairseq's frame labels come."""
    rest, count = lines(file), 0
    remedy = "it needs one line of numbers for each row, in the same order, and no empty ones"
    for count, record in enumerate(records, 1):
        if (found := next(rest, None)) is None:
            raise DataError(f"{file} has no line for row {count} ({record.where}); {remedy}")
        try:
            record.fields[option.name] = from_values(option, found[1])
        except DataError as error:
            record.problem = record.problem or f"{file}:{found[0]}: {error}"
        yield record
    if found := next(rest, None):
        raise DataError(f"{file}:{found[0]}: there are more lines than the {count} rows; {remedy}")
