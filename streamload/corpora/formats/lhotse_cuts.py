"""Lhotse's cuts and their labels, as its manifests and its Shar folders both hold them."""

import math
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from streamload.corpora.options import NO_COLUMN, FieldOption, Notes, ReadOptions
from streamload.corpora.parsing.columns import no_column
from streamload.corpora.record import FieldSource, Record, StoredFeatures
from streamload.errors import DataError

_SLACK = 0.05  # seconds by which a supervision may miss the edges of its cut


class AudioSource(Struct):
    type: str
    channels: list[int]
    source: Any


class Transform(Struct):
    name: str
    kwargs: dict[str, Any] = {}


class Recording(Struct):
    id: str
    sources: list[AudioSource]
    duration: float
    sampling_rate: int = 0
    transforms: list[Transform] | None = None


class Supervision(Struct, omit_defaults=True):
    id: str
    start: float
    duration: float
    recording_id: str = ""
    channel: int | list[int] = 0
    text: str | None = None
    speaker: Any = None
    language: Any = None
    gender: Any = None
    alignment: Any = None
    custom: dict[str, Any] | None = None


class Features(Struct):
    type: str
    num_features: int
    frame_shift: float
    sampling_rate: int
    start: float
    storage_type: str
    storage_path: Any = ""
    storage_key: Any = ""


class Array(Struct):
    storage_type: str
    storage_path: Any = ""
    storage_key: Any = ""


class TemporalArray(Struct):
    array: Array
    temporal_dim: int
    frame_shift: float
    start: float


class Cut(Struct):
    id: str
    start: float
    duration: float
    channel: int | list[int] = 0
    supervisions: list[Supervision] = []
    recording: Recording | None = None
    features: Features | None = None
    custom: dict[str, Any] | None = None


class MixTrack(Struct):
    cut: dict[str, Any]
    type: str = "MonoCut"
    offset: float = 0.0
    snr: float | None = None
    is_snr_reference: bool = False
    mute: bool = False


class MixedCut(Struct):
    """Padded cuts are mixtures too, with a track of silence."""

    id: str
    tracks: list[MixTrack]
    transforms: list[Any] | None = None


def parse(row: Any, kind: Any) -> Any:
    try:
        return msgspec.convert(row, kind, strict=False)
    except msgspec.ValidationError as error:
        raise DataError(f"this does not fit Lhotse's format: {error}; mend or remove it") from None


def parse_cut(row: dict[str, Any]) -> Cut:
    if row.get("type", "Cut") not in ("MonoCut", "MultiCut", "Cut"):
        raise DataError(
            f"a {row['type']} is not supported; write its audio out first, with CutSet.save_audios"
        )
    return parse(row, Cut)


def labelled(cut: Cut, where: str) -> Record:
    """A record with the cut's labels, but no audio yet."""
    record = Record(cut.id, where, stated_duration=cut.duration)
    spoken = sorted(cut.supervisions, key=lambda one: one.start)
    inside = [
        one
        for one in spoken
        if one.start >= -_SLACK and one.start + one.duration <= cut.duration + _SLACK
    ]
    own = spoken if len(spoken) == 1 else inside
    record.text = " ".join(one.text for one in own if one.text)
    for label in ("speaker", "language", "gender"):
        values = [getattr(one, label) for one in own]
        if values and values[0] is not None and values.count(values[0]) == len(values):
            record.meta[label] = values[0]
    if len(spoken) == 1:
        record.meta |= _plain(spoken[0].custom)
        if spoken[0].alignment:
            record.meta["alignment"] = spoken[0].alignment
    misses = (max(abs(one.start), abs(one.duration - cut.duration)) for one in spoken)
    if len(spoken) > 1 or max(misses, default=0) > _SLACK:
        record.meta["supervisions"] = msgspec.to_builtins(spoken)
    record.meta |= _plain(cut.custom)
    if spoken and not inside and record.text and _overrun(spoken[0], cut) > 0.5:
        raise DataError(
            "the transcript reaches beyond the cut; "
            "cut at the supervisions, with trim_to_supervisions"
        )
    return record


def custom_values(cut: Cut) -> dict[str, Any]:
    """The cut's custom fields, and those of its supervision if it has just one."""
    of_supervision = cut.supervisions[0].custom if len(cut.supervisions) == 1 else None
    return (of_supervision or {}) | (cut.custom or {})


def use_custom(record: Record, cut: Cut, options: ReadOptions) -> None:
    """Named fields leave `meta`, and the transcript may come from a custom field."""
    values, named = custom_values(cut), {option.source for option in options.fields}
    record.meta = {name: value for name, value in record.meta.items() if name not in named}
    options.notes.unnamed |= {name for name in values if is_pointer(values[name])} - named
    values |= record.meta
    column = options.text_column or ("texts" if not record.text and "texts" in values else "text")
    if column == NO_COLUMN:
        record.text = ""
    elif column != "text":
        if column not in values:
            raise DataError(no_column("text", column, ["text", *values]))
        text = values[column]
        if isinstance(text, list):  # LibriHeavy has the book's own words, and then a recogniser's
            text = text[0] if text else ""
        if not isinstance(text, str):
            raise DataError(f"the custom field {column!r} is {text!r:.40}, not a transcript")
        record.text, options.notes.roles["text"] = text, f"custom.{column}"


def leave_out_if_marked(row: dict[str, Any], record: Record, notes: Notes) -> bool:
    """Whether NeMo's `_skipme` is set. A faulty cut has no `meta`, so its row is asked too."""
    custom = row.get("custom")
    if not record.meta.get("_skipme") and not (type(custom) is dict and custom.get("_skipme")):
        return False
    notes.unused["rows marked _skipme"] += 1
    notes.leave_out(record)
    return True


def is_aligned(cut: Cut, option: FieldOption) -> bool:
    return option.aligned and not custom_values(cut).get(f"{option.source}_unaligned")


def array_source(
    option: FieldOption, stored: StoredFeatures, timed: TemporalArray | None
) -> FieldSource:
    stored.check_supported()
    if timed and not 0 < timed.frame_shift < math.inf:
        raise DataError(
            f"the frame shift of {option.source} is {timed.frame_shift}; mend the manifest"
        )
    return FieldSource(
        (stored.blob,),
        "array",
        aligned=option.aligned,
        rate=option.rate or (round(1 / timed.frame_shift, 9) if timed else None),
        dtype=option.dtype,
        stored=stored,
        time_axis=timed.temporal_dim if timed else 0,
    )


def described(stored: StoredFeatures, features: Features) -> StoredFeatures:
    """With what the manifest says of how the features were made."""
    settings = {
        "type": features.type,
        "num_features": features.num_features,
        "sampling_rate": features.sampling_rate,
    }
    return replace(stored, frame_shift=features.frame_shift, settings=settings)


def _overrun(supervision: Supervision, cut: Cut) -> float:
    return max(-supervision.start, supervision.start + supervision.duration - cut.duration)


def is_pointer(value: Any) -> bool:
    """Whether a custom field points to further audio or an array."""
    return type(value) is dict and bool({"sources", "storage_type", "temporal_dim"} & value.keys())


def _plain(custom: dict[str, Any] | None) -> dict[str, Any]:
    return {name: value for name, value in (custom or {}).items() if not is_pointer(value)}
