"""Describing the fields that were loaded from a corpus, and checking that their lengths agree."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from streamload.audio.codecs.arrays import as_dtype
from streamload.audio.codecs.decode import Sound
from streamload.converting.samples.record_loader import RecordLoader
from streamload.corpora.record import FieldSource
from streamload.errors import DataError
from streamload.limits import MAX_MEMBER_BYTES
from streamload.shards.format.fields import AUDIO, ArrayField, AudioField, Field, StoredField
from streamload.shards.format.index import Payload
from streamload.units import MICROS, to_micros

# Aligned fields may differ in length by so many seconds, or by two frames of an array if that is
# more. Codecs pad to whole frames, and convolutions drop a few at the edges.
TOLERANCE = 0.1


class Loaded(NamedTuple):
    field: StoredField
    value: Sound | np.ndarray

    @property
    def payload(self) -> Payload:
        """Its shape. Where it lies is not known yet."""
        if isinstance(self.value, Sound):
            frames, channels = self.value.samples.shape
            return Payload(frames=frames, rate=self.value.rate, channels=channels)
        return Payload(frames=len(self.value))


def describe(name: str, source: FieldSource, value: Sound | np.ndarray) -> Loaded | None:
    """A loaded value with the field that it belongs to, or None for an empty array."""
    if isinstance(value, Sound):
        if source.rate or source.dtype:
            raise DataError(f"{name} is audio, and rate= and dtype= are for arrays; drop them")
        return Loaded(AudioField(name=name, aligned=source.aligned), value)
    if not value.ndim:
        raise DataError(f"{name} is a single number; save it with the shape (1,)")
    if not value.size:
        return None
    if value.nbytes > MAX_MEMBER_BYTES - 4096:
        raise DataError(f"{name} is larger than the limit of {MAX_MEMBER_BYTES:,} bytes; split it")
    value = as_dtype(value, source.dtype)
    rate = source.rate if source.aligned else None
    dtype, shape = value.dtype.name, value.shape[1:]
    field = ArrayField(name=name, aligned=bool(rate), dtype=dtype, shape=shape, rate=rate)
    return Loaded(field, value)


def usual_fields(
    examples: Mapping[str, Iterable[FieldSource]], loader: RecordLoader
) -> list[StoredField]:
    """What each field is in most of its first samples. A sample that differs is then faulty."""
    usual = []
    for name, sources in examples.items():
        seen = Counter[StoredField]()
        for source in sources:
            try:
                if source.kind == "audio":  # which would be slow to decode, and tell nothing more
                    seen[AudioField(name=name, aligned=source.aligned)] += 1
                elif loaded := describe(name, source, loader.load(source)):
                    seen[loaded.field] += 1
            except DataError:
                continue  # the shard's job reports it
        usual += [field for field, _ in seen.most_common(1)]
    return usual


def duration(fields: Iterable[tuple[Field, Payload]]) -> int:
    """A sample's microseconds: those of `audio`, or else of its longest aligned field, or 0."""
    micros, slack, shapes = {}, {}, {}
    for field, payload in fields:
        if field.aligned:
            if isinstance(field, AudioField):
                micros[field.name] = to_micros(payload.frames, payload.rate)
            else:
                micros[field.name] = int(field.micros(payload.frames))
                shapes[field.name] = payload.frames, *field.shape
            slack[field.name] = max(TOLERANCE, 2 / (payload.rate or field.rate or 1))
    if not micros:
        return 0
    clock = AUDIO if AUDIO in micros else max(micros, key=micros.__getitem__)
    for name, length in micros.items():
        allowed = max(slack[name], slack[clock])
        if abs(length - micros[clock]) > allowed * MICROS + 1:
            for array, other in ((name, clock), (clock, name)):
                _check_time_is_first(array, shapes.get(array, ()), micros[array], micros[other])
            raise DataError(
                f"{name} lasts {length / MICROS:g} s and {clock} {micros[clock] / MICROS:g} s, but "
                f"aligned fields must agree within {allowed:g} s; check that they belong together, "
                "and any array's rate. A field with a length of its own is "
                "Audio(..., aligned=False), an Array without a rate, or --field NAME,unaligned"
            )
    return micros[clock]


def _check_time_is_first(name: str, shape: tuple[int, ...], micros: int, wanted: int) -> None:
    """Name the cause if another axis has about the length that the first should have."""
    for steps in shape[1:]:
        step = micros / shape[0]
        if abs(steps * step - wanted) <= max(TOLERANCE * MICROS, 2 * step):
            raise DataError(
                f"{name} has the shape {shape}, and the sample's {wanted / MICROS:g} s fit its "
                f"{steps} and not its {shape[0]}; time must be the first axis, so transpose it"
            )
