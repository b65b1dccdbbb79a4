"""Settling which fields a dataset loads, and at what rate, from its options and the manifests.

What cannot work is refused here, before any worker starts.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from streamload.checks import check_channel, check_sample_rate
from streamload.errors import DataError
from streamload.shards.format.fields import (
    AUDIO,
    CORE_FIELDS,
    FEATURES,
    ArrayField,
    AudioField,
    Field,
    add_field,
)
from streamload.shards.reader import SetReader


@dataclass(frozen=True, kw_only=True)
class FieldOptions:
    """The options that bear on fields, as the user gave them."""

    load: str | tuple[str, ...] | None
    sample_rate: int | Mapping[str, int] | None  # for all audio fields, or by name
    channel: int | str | Mapping[str, int | str] | None
    computes_features: bool = False
    feature_rate: int | None = None  # the only rate of `audio` that they can be computed at
    cuts_recordings: bool = False
    needs_audio: bool = False  # whether an option works on the field `audio` itself
    changes_speed: bool = False  # these two work on any aligned audio
    changes_level: bool = False

    def __post_init__(self) -> None:
        for rate in _values(self.sample_rate):
            if rate is not None:
                check_sample_rate(rate)
        for channel in _values(self.channel):
            check_channel(channel, ("all", "mix"))
        if self.load == FEATURES and self.works_on_sound:
            raise ValueError(
                "features= and transforms of audio work on audio, so they exclude load='features'"
            )
        if self.feature_rate and _for_field(self.sample_rate, AUDIO) not in (
            None,
            self.feature_rate,
        ):
            raise ValueError(
                f"these features are computed from audio at {self.feature_rate} Hz, which "
                f"sample_rate={self.sample_rate} contradicts; leave it out, or use a dict by field"
            )

    @property
    def works_on_sound(self) -> bool:
        return self.needs_audio or self.changes_speed or self.changes_level

    def check(self, fields: tuple[Field, ...]) -> tuple[Field, ...]:
        """The fields that a source chose, if the other options can work with them."""
        sounds = {field.name: field for field in fields if isinstance(field, AudioField)}
        for option, value in (("sample_rate", self.sample_rate), ("channel", self.channel)):
            unknown = value.keys() - sounds if isinstance(value, Mapping) else None
            if unknown:
                raise ValueError(
                    f"{option} names {min(unknown)!r}, which is not a loaded audio field"
                )
        has_aligned_sound = any(field.aligned for field in sounds.values())
        has_what_they_need = AUDIO in sounds if self.needs_audio else has_aligned_sound
        if self.works_on_sound and not has_what_they_need:
            raise ValueError("transforms of audio work on audio; add 'audio' to load=")
        arrays = [f.name for f in fields if isinstance(f, ArrayField) and f.aligned]
        if arrays and self.changes_speed:
            others = [field.name for field in fields if field.name not in arrays]
            raise ValueError(
                f"SpeedPerturb would part the audio from the aligned arrays {', '.join(arrays)}; "
                f"leave them out with load={others}"
            )
        return fields


def choose_fields(sets: Sequence[SetReader], request: FieldOptions) -> tuple[Field, ...]:
    where = ", ".join(str(shards.location) for shards in sets)
    names = _names_to_load(sets, request)
    if FEATURES in names and any(s.features for s in sets):
        _check_stored_features(sets, request, where, names)
    fields: dict[str, Field] = {}
    for name in names:
        holders = [shards for shards in sets if name in shards.fields]
        for shards in sets:
            if name == AUDIO and AUDIO not in shards.fields and shards.features:
                raise DataError(
                    f"{shards.location} stores features only, and these options need audio"
                )
        if not holders:
            stored = ", ".join(dict.fromkeys(n for shards in sets for n in shards.fields)) or "none"
            remedy = "; compute them with features=Fbank()" if name == FEATURES else ""
            raise DataError(f"{where}: there is no field {name!r} to load, only {stored}{remedy}")
        for shards in holders:
            try:
                add_field(fields, shards.fields[name])
            except DataError as error:
                raise DataError(f"{shards.location}: {error}, or leave it out of load=") from None
    return tuple(_fit(field, sets, request, where) for field in fields.values())


def _names_to_load(sets: Sequence[SetReader], request: FieldOptions) -> list[str]:
    """With computed features, `audio` is loaded in the place of `features`."""
    if request.load is None:
        stored = list(dict.fromkeys(name for shards in sets for name in shards.fields))
        with_speech = [s.fields for s in sets if AUDIO in s.fields or FEATURES in s.fields]
        names = [name for name in stored if name not in CORE_FIELDS]
        if with_speech or request.needs_audio:
            has_features = all(FEATURES in fields for fields in with_speech)
            has_audio = all(AUDIO in fields for fields in with_speech)
            prefers_audio = request.works_on_sound or (request.cuts_recordings and has_audio)
            names.insert(0, FEATURES if has_features and not prefers_audio else AUDIO)
    else:
        names = [request.load] if isinstance(request.load, str) else list(request.load)
    if request.computes_features:
        names = [AUDIO, *(name for name in names if name != FEATURES)]
    return list(dict.fromkeys(names))


def _check_stored_features(
    sets: Sequence[SetReader], request: FieldOptions, where: str, names: list[str]
) -> None:
    with_speech = [s for s in sets if AUDIO in s.fields or FEATURES in s.fields]
    info = with_speech[0].features
    if info is None or any(shards.features != info for shards in with_speech):
        found = "; ".join(f"{s.location} stores {s.features or 'no features'}" for s in with_speech)
        raise DataError(
            f"the stored features are missing or not alike ({found}); "
            "compute them with features=Fbank()"
        )
    rate = _for_field(request.sample_rate, FEATURES)
    made_at = info.settings.get("sample_rate", info.settings.get("sampling_rate"))  # as in Lhotse
    if AUDIO not in names and rate not in (None, made_at):
        raise DataError(
            f"{where}: stored features cannot be resampled; drop sample_rate=, or pass load='audio'"
        )


def _fit(field: Field, sets: Sequence[SetReader], request: FieldOptions, where: str) -> Field:
    """An audio field with its rate and channels settled."""
    if not isinstance(field, AudioField):
        return field
    totals = [shards.field_totals[field.name] for shards in sets if field.name in shards.fields]
    rates = {rate for total in totals for rate in total.rates}
    counts = {count for total in totals for count in total.channels}
    field = audio_field(field, request)
    if len(rates) > 1 and not field.rate:
        raise mixed_rates(where, rates, field.name)
    check_channels(where, counts, field.channel, field.name)
    return replace(field, rate=field.rate or max(rates), channel_counts=tuple(sorted(counts)))


def audio_field(field: AudioField, request: FieldOptions) -> AudioField:
    """The field with the rate and channel that the user asked for, if any."""
    rate, channel = (
        _for_field(value, field.name) for value in (request.sample_rate, request.channel)
    )
    if field.name == AUDIO:
        rate = request.feature_rate or rate
    return replace(field, rate=rate and int(rate), channel=check_channel(channel, ("all", "mix")))


def _for_field(option: Any, name: str) -> Any:
    return option.get(name) if isinstance(option, Mapping) else option


def _values(option: Any) -> list[Any]:
    return list(option.values()) if isinstance(option, Mapping) else [option]


def _name_audio(name: str) -> str:
    return "the audio" if name == AUDIO else f"the audio of {name!r}"


def mixed_rates(where: str, rates: set[float] | set[int], name: str = AUDIO) -> DataError:
    return DataError(
        f"{where}: {_name_audio(name)} has several sample rates {sorted(rates)}; "
        "pass sample_rate= to resample it"
    )


def check_channels(
    where: str, counts: set[int], channel: int | str | None, name: str = AUDIO
) -> None:
    """Mono audio passes under any `channel`."""
    several = counts - {1}
    if several and (channel is None or (isinstance(channel, int) and channel >= min(several))):
        raise DataError(
            f"{where}: {_name_audio(name)} has {' or '.join(map(str, sorted(counts)))} channels; "
            "pass channel='mix' for their mean, a channel's number, or channel='all'"
        )
