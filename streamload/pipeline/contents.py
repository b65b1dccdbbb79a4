"""What a batch holds: which fields are loaded, at what rate, and what is made of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from msgspec.structs import replace

from streamload.audio.fbank import Fbank
from streamload.errors import DataError
from streamload.pipeline.transforms import Transform
from streamload.shards.fields import AUDIO, FEATURES, ArrayField, AudioField, Field
from streamload.shards.reading import SetReader

_HIGH_RATE = 48000  # stands in for the rate of tars that have not been opened yet


class Request(NamedTuple):
    """The options that choose and shape fields, as the user gave them."""

    load: str | None
    sample_rate: int | None
    channel: int | str | None
    feature_padding: float
    needs_audio: bool  # whether other options work on audio


@dataclass(frozen=True, kw_only=True)
class Contents:
    fields: tuple[Field, ...]  # those that are read and decoded
    fbank: Fbank | None
    feature_padding: float
    transforms: tuple[Transform, ...]
    batch_transforms: tuple[Transform, ...]

    @cached_property
    def extracted(self) -> Field | None:
        """The features that are computed from `audio`, if any."""
        if not self.fbank:
            return None
        shape, rate = (self.fbank.num_mel_bins,), 1 / self.fbank.frame_shift
        return ArrayField(name=FEATURES, shape=shape, rate=rate, padding=self.feature_padding)

    def delivered(self, fields: tuple[Field, ...]) -> tuple[Field, ...]:
        """The fields of a batch for which `fields` were decoded."""
        return (self.extracted,) if self.extracted else fields

    def batch_bytes(self, seconds: float) -> int:
        """The size of a full batch."""
        fields = self.delivered(self.fields)
        return int(seconds * sum(field.step_bytes * (field.rate or _HIGH_RATE) for field in fields))


def choose_fields(sets: Sequence[SetReader], request: Request) -> tuple[Field, ...]:
    """Settle from the manifests what is loaded, and refuse what cannot work."""
    has_features = all(FEATURES in shards.fields for shards in sets)
    if request.load == FEATURES or (not request.load and has_features and not request.needs_audio):
        return (_stored_features(sets, request),)
    return (_audio(sets, request),)


def _stored_features(sets: Sequence[SetReader], request: Request) -> Field:
    info = sets[0].features
    if info is None or any(shards.features != info for shards in sets):
        found = "; ".join(f"{s.location} stores {s.features or 'no features'}" for s in sets)
        raise DataError(f"the stored features are missing or not alike ({found}); compute them with features=Fbank()")
    if request.sample_rate not in (None, info.settings.get("sample_rate")):
        raise DataError(f"{_name(sets)}: stored features cannot be resampled; drop sample_rate=, or pass load='audio'")
    return replace(info.field(), padding=request.feature_padding)


def _audio(sets: Sequence[SetReader], request: Request) -> Field:
    for shards in sets:
        if AUDIO not in shards.fields:
            raise DataError(f"{shards.location} stores features only, and these options need audio")
    rates = {rate for shards in sets for rate in shards.field_totals[AUDIO].rates}
    channels = {count for shards in sets for count in shards.field_totals[AUDIO].channels}
    if len(rates) > 1 and not request.sample_rate:
        raise mixed_rates(_name(sets), rates)
    check_channels(_name(sets), channels, request.channel)
    return AudioField(name=AUDIO, rate=request.sample_rate or max(rates), channel=request.channel)


def _name(sets: Sequence[SetReader]) -> str:
    return ", ".join(str(shards.location) for shards in sets)


def mixed_rates(where: str, rates: set[float] | set[int]) -> DataError:
    return DataError(f"{where}: the audio has several sample rates {sorted(rates)}; pass sample_rate= to resample it")


def check_channels(where: str, counts: set[int], channel: int | str | None) -> None:
    """Mono audio passes under any `channel`."""
    several = counts - {1}
    if several and (channel is None or (isinstance(channel, int) and channel >= min(several))):
        raise DataError(
            f"{where}: the audio has {' or '.join(map(str, sorted(counts)))} channels and batches "
            "hold one; pass channel='mix' for their mean, or a channel's number"
        )
