"""Samples that a program yields as dicts, with `Audio` and `Array` for their fields."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import msgspec
import numpy as np

from streamload.audio.codecs.encode import float_wav
from streamload.checks import check_channel, check_positive
from streamload.corpora.options import FieldOption, ReadOptions
from streamload.corpora.parsing.further_fields import from_file, from_values, names_a_file
from streamload.corpora.parsing.paths import Paths
from streamload.corpora.parsing.rows import unusable
from streamload.corpora.parsing.text import check_span, parse_seconds
from streamload.corpora.record import Blob, FieldSource, Inline, Record
from streamload.errors import DataError
from streamload.printing import PrintsAsCall
from streamload.shards.format.fields import AUDIO, FEATURES, check_field_name
from streamload.shards.format.labels import Turn
from streamload.storage.location import Location

_ENCODED = (bytes, bytearray, memoryview)
_MAX_CHANNELS = 1024
_AUDIO_PATH = "audio.path"  # the label for the name that `datasets` keeps beside a file's bytes


@dataclass(frozen=True, eq=False, repr=False)
class Audio(PrintsAsCall):
    """A field of sound, in a sample for `convert`.

    >>> {"id": "a", "audio": "noisy/a.wav", "clean": Audio("clean/a.wav")}
    >>> {"id": "b", "prompt": Audio(samples, rate=24000, start=1.0, end=4.0, aligned=False)}

    Args:
        source: A path or URL, the bytes of an encoded file, or samples: floats in ±1, int16 or
            int32. Samples are (T,), or have their channels on the shorter of two axes.
        rate: The rate of samples. Files and bytes state their own.
        start, end: Keep only this stretch, in seconds.
        channel: Keep only this channel, counted from 0, or with "mix" the channels' mean.
        aligned: Whether it runs on the sample's clock, as a clean target does. It must then last
            as long as the sample, and changes speed with it. A voice prompt is not aligned.
    """

    source: Any
    _: KW_ONLY
    rate: int | None = None
    start: float | None = None
    end: float | None = None
    channel: int | str | None = None
    aligned: bool = True

    def __post_init__(self) -> None:
        check_positive(rate=self.rate)
        check_channel(self.channel)
        if isinstance(self.source, (str, os.PathLike, *_ENCODED)):
            if self.rate is not None:
                raise ValueError(
                    "a file states its own rate, so Audio takes rate= with samples only; "
                    "to resample, pass sample_rate= to convert"
                )
        elif self.rate is None or self.rate % 1:
            raise ValueError(
                "Audio takes a path, bytes, or samples with their rate= as a whole number; "
                f"got {type(self.source).__name__} with rate={self.rate!r}"
            )


@dataclass(frozen=True, eq=False, repr=False)
class Array(PrintsAsCall):
    """A field of numbers, in a sample for `convert`. Its dtype and values are kept exactly.

    >>> {"id": "a", "codes": Array(codes, rate=75), "voice": Array("voices/a.npy")}

    Args:
        values: An array with time on its first axis, or the path or URL of a .npy file. The dtype
            and the other axes must be the same in all samples.
        rate: Steps in a second, if the array runs on the sample's clock, as codec tokens do. Text
            tokens and embeddings have none.
    """

    values: Any
    _: KW_ONLY
    rate: float | None = None

    def __post_init__(self) -> None:
        check_positive(rate=self.rate)


def read_iterable(samples: Iterable[Any], options: ReadOptions) -> Iterator[Record]:
    """Each sample is serialised as it arrives, so the program may reuse its buffers."""
    paths = Paths(Location(os.getcwd()), options.audio_root)
    for number, sample in enumerate(samples):
        where = f"sample {number} of the iterable"
        if not isinstance(sample, Mapping):
            raise DataError(
                f"{where} is {sample!r:.60}; convert takes one corpus, a list of tars, "
                'or dicts such as {"id": "a", "audio": "a.wav", "text": "hello"}'
            )
        record = record_of_dict(sample, str(number), where, paths)
        files = {key for key in record.meta if names_a_file(record.meta[key])}
        options.notes.unnamed |= files - {_AUDIO_PATH}
        yield record


def record_of_dict(sample: Mapping[str, Any], default_id: str, where: str, paths: Paths) -> Record:
    record = Record(default_id if sample.get("id") is None else str(sample["id"]), where)
    try:
        for key, value in sample.items():
            _add(record, key, value, paths)
    except DataError as error:
        return unusable(record.id, where, error)
    return record


def _add(record: Record, key: str, value: Any, paths: Paths) -> None:
    if key == AUDIO:
        if value is not None:
            _set_audio(record, value, paths)
    elif isinstance(value, Audio | Array):
        check_field_name(key)
        if key == FEATURES and isinstance(value, Audio):
            raise DataError("'features' holds an Array; give this audio another name")
        describe = _audio if isinstance(value, Audio) else _array
        record.fields[key] = describe(key, value, paths)
    elif key == "text":
        if not isinstance(value, str | None):
            raise DataError(f"the text is {value!r:.60}, not a string")
        record.text = str(value or "")
    elif key != "id":
        add_labels(record, {key: value})


def add_labels(record: Record, labels: Mapping[str, Any]) -> None:
    for key, value in labels.items():
        if key == "turns":
            record.turns = None if value is None else _turns(value)
        elif key == "meta" and isinstance(value, Mapping):
            for inner, label in value.items():
                _add_label(record, inner, label)
        else:
            _add_label(record, key, value)


def _add_label(record: Record, key: str, value: Any) -> None:
    def plain(value: Any) -> Any:
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if getattr(value, "ndim", None) == 0:  # numpy's and torch's numbers
            return value.item()
        raise TypeError

    try:
        if isinstance(value, _ENCODED) or not isinstance(key, str):
            raise TypeError
        label = msgspec.to_builtins(value, str_keys=True, enc_hook=plain)
    except TypeError:
        raise DataError(
            f"{key!r} is {value!r:.40}, but meta holds plain JSON values under strings; "
            "a field is an Array(...) or Audio(...) at the top of the sample"
        ) from None
    label = None if isinstance(label, float) and not math.isfinite(label) else label  # as in JSON
    if record.meta.setdefault(key, label) != label:
        raise DataError(f"{key!r} is both in the sample and in its meta; keep one")


def _set_audio(record: Record, value: Any, paths: Paths) -> None:
    if found := hub_audio(value):
        value = found[0] or found[1]
        if all(found):
            _add_label(record, _AUDIO_PATH, found[1])
    if isinstance(value, str | os.PathLike):
        value = Audio(value)
    if not isinstance(value, Audio) or not value.aligned:
        raise DataError(
            f"'audio' is {value!r:.40}; "
            "it takes a path, bytes or an aligned Audio, such as Audio(samples, rate=16000)"
        )
    source = _audio(AUDIO, value, paths)
    record.audio, record.start, record.end = source.blobs, source.start, source.end
    record.channels, record.effects = source.channels, source.effects


def hub_audio(value: Any) -> tuple[Audio | None, str | None] | None:
    """The sound and the path in a value of `datasets`, decoded or not. None for other values."""
    if isinstance(value, _ENCODED):
        return Audio(value), None
    if hasattr(value, "get_all_samples"):  # torchcodec's decoder, from datasets 4.0 on
        decoded = value.get_all_samples()
        return Audio(decoded.data, rate=decoded.sample_rate), None
    if isinstance(value, Mapping):
        if value.get("array") is not None and value.get("sampling_rate"):
            return Audio(value["array"], rate=value["sampling_rate"]), value.get("path")
        if isinstance(value.get("bytes"), _ENCODED):
            return Audio(value["bytes"]), value.get("path")
        if value.keys() == {"bytes", "path"}:
            return None, value["path"]
    return None


def in_memory(name: str, audio: Any) -> Blob:
    if isinstance(audio.source, _ENCODED):
        return Inline("", data=bytes(audio.source))
    return Inline("", "samples", data=float_wav(_samples(name, audio.source), int(audio.rate)))


def _audio(name: str, audio: Any, paths: Paths) -> FieldSource:
    is_path = isinstance(audio.source, str | os.PathLike)
    blob = _file(name, audio.source, paths) if is_path else in_memory(name, audio)
    start = 0.0 if audio.start is None else parse_seconds(audio.start, f"start of {name}")
    end = None if audio.end is None else parse_seconds(audio.end, f"end of {name}")
    check_span(start, end)
    return FieldSource(
        (blob,),
        "audio",
        aligned=bool(audio.aligned),
        start=start,
        end=end,
        channels=None if audio.channel in (None, "mix") else (int(audio.channel),),
        effects=(("mix", 0.0),) if audio.channel == "mix" else (),
    )


def _samples(name: str, values: Any) -> np.ndarray:
    """As float32 of shape (frames, channels)."""
    try:
        samples = np.asarray(_on_host(values))
    except (ValueError, TypeError, RuntimeError) as error:
        raise DataError(
            f"the samples of {name} are not an array that numpy reads: {error}"
        ) from None
    if samples.ndim == 1:
        samples = samples[:, None]
    elif samples.ndim == 2 and samples.shape[0] < samples.shape[1]:
        samples = samples.T
    if not samples.size:
        raise DataError(f"{name} holds no samples; leave the field out if the sample has none")
    if samples.ndim != 2 or samples.shape[1] > _MAX_CHANNELS:
        raise DataError(f"the samples of {name} have the shape {samples.shape}, not (T,) or (C, T)")
    if samples.dtype.name in ("int16", "int32"):
        return (samples / -float(np.iinfo(samples.dtype).min)).astype(np.float32)
    if samples.dtype.kind != "f":
        raise DataError(f"the samples of {name} are {samples.dtype}; give floats, int16 or int32")
    return samples.astype(np.float32, copy=False)


def _array(name: str, array: Any, paths: Paths) -> FieldSource:
    option = FieldOption(name, name, array.rate and float(array.rate))
    if isinstance(array.values, str | os.PathLike):
        source = from_file(option, [_file(name, array.values, paths)])
        return msgspec.structs.replace(source, kind="array")
    return from_values(option, _on_host(array.values))


def _on_host(values: Any) -> Any:
    """A tensor may lie on a GPU, or carry a gradient."""
    return values.detach().cpu() if hasattr(values, "detach") else values


def _file(name: str, path: str | os.PathLike[str], paths: Paths) -> Blob:
    if not os.fspath(path):
        raise DataError(f"the path of {name} is empty; leave the field out if the sample has none")
    return Blob(paths.resolve(str(os.fspath(path))))


def _turns(turns: Sequence[Any]) -> list[Turn]:
    try:
        parsed = [(float(start), float(end), str(speaker)) for start, end, speaker in turns]
        if all(0 <= start <= end < math.inf for start, end, _ in parsed):
            return parsed
    except (TypeError, ValueError):
        pass
    raise DataError(
        f"'turns' is {turns!r:.60}, not a list of (start, end, speaker) in seconds; "
        "give other things another name"
    )
