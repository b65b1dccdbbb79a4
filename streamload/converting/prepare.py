"""One corpus record to the samples that a shard stores."""

import dataclasses
import itertools
from dataclasses import dataclass

import numpy as np

from streamload.audio.arrays import encode_features
from streamload.audio.decode import Sound, check_length, measure
from streamload.audio.encode import encode_audio
from streamload.audio.fbank import Fbank
from streamload.audio.resample import resample, resampled_length, to_mono
from streamload.converting.opener import Opener
from streamload.corpora.common.record import Record
from streamload.errors import DataError
from streamload.shards.fields import AUDIO, FEATURES
from streamload.shards.index import Entry, Payload
from streamload.shards.labels import Label, encode_label
from streamload.shards.manifest import FeatureInfo
from streamload.shards.writing import Encoded
from streamload.units import to_micros

PART_SECONDS = 30  # recordings with speaker turns are stored in parts of about this length


@dataclass(frozen=True)
class Recipe:
    """Everything but the records that decides a shard's bytes."""

    audio: str
    fbank: Fbank | None
    feature_codec: str
    sample_rate: int | None
    channel: int | str | None
    seed: int | None  # None: keep the corpus's order


def prepare(record: Record, opener: Opener, recipe: Recipe) -> tuple[list[Encoded], FeatureInfo | None]:
    """The record's samples (several for a long recording with turns), and what their features are."""
    label = Label(record.id, record.text, record.meta)
    stores_audio = recipe.audio != "none" and bool(record.audio)
    if record.features and not recipe.fbank:
        sound = _conform(opener.sound(record), recipe) if stores_audio else None
        features, blob = opener.features(record)
        info = FeatureInfo(features.shape[1], record.features.frame_shift, record.features.settings)
        return [_encode(label, sound, features, blob, info, recipe)], info
    if not record.audio:
        raise DataError("there is no audio to store or compute features from; without --features, stored ones are kept")
    if not stores_audio and not recipe.fbank:
        raise DataError("--audio none leaves nothing to store; add --features fbank")

    sound = _conform(opener.sound(record), recipe)
    samples, made = [], None
    for number, (part_label, part) in enumerate(_parts(record, label, sound)):
        computed = None
        if recipe.fbank:
            computed = recipe.fbank(to_mono(part.samples, None), part.rate)
            settings = {"type": "fbank", "sample_rate": part.rate, **dataclasses.asdict(recipe.fbank)}
            made = FeatureInfo(recipe.fbank.num_mel_bins, recipe.fbank.frame_shift, settings)
        sample = _encode(part_label, part, computed, None, made, recipe)
        samples.append(sample._replace(entry=sample.entry._replace(follows=number > 0)))
    return samples, made


def _conform(sound: Sound, recipe: Recipe) -> Sound:
    if recipe.channel is not None and sound.samples.shape[1] > 1:
        sound = Sound(to_mono(sound.samples, recipe.channel)[:, None], sound.rate, sound.bits)
    if recipe.sample_rate and recipe.sample_rate != sound.rate:
        frames, channels = sound.samples.shape
        check_length(resampled_length(frames, sound.rate, recipe.sample_rate), recipe.sample_rate, channels)
        sound = Sound(resample(sound.samples, sound.rate, recipe.sample_rate), recipe.sample_rate, sound.bits)
    return sound


def _parts(record: Record, label: Label, sound: Sound) -> list[tuple[Label, Sound]]:
    if record.turns is None:
        return [(label, sound)]
    frames = len(sound.samples)
    count = max(1, round(frames / sound.rate / PART_SECONDS))
    parts = []
    for number, (first, last) in enumerate(itertools.pairwise(frames * n // count for n in range(count + 1))):
        begin, end = record.start + first / sound.rate, record.start + last / sound.rate
        turns = [turn for turn in record.turns if turn[0] < end and turn[1] > begin]
        name = f"{label.id}#{number}" if count > 1 else label.id
        part = Sound(sound.samples[first:last], sound.rate, sound.bits) if count > 1 else sound
        parts.append((Label(name, label.text, label.meta, record.recording or record.id, begin, turns), part))
    return parts


def _encode(
    label: Label,
    sound: Sound | None,
    features: np.ndarray | None,
    lilcom: bytes | None,
    info: FeatureInfo | None,
    recipe: Recipe,
) -> Encoded:
    members, payloads, micros = {}, {}, 0
    if features is not None and info:
        if not len(features):
            raise DataError("the sample is too short for one frame of features")
        if not np.isfinite(features).all():
            raise DataError("the features hold NaN or infinite values")
        reusable = lilcom if recipe.feature_codec == "lilcom" else None
        members[FEATURES] = ("llc", reusable) if reusable else encode_features(features, recipe.feature_codec)
        payloads[FEATURES], micros = Payload(frames=len(features)), int(info.field().micros(len(features)))
    if sound:
        frames, channels = sound.samples.shape
        if recipe.audio != "none":
            suffix, data = members[AUDIO] = encode_audio(sound, recipe.audio)
            if suffix == "opus" and (suffix, data) != sound.original:
                frames = measure(data)[0]
        payloads[AUDIO] = Payload(frames=frames, rate=sound.rate, channels=channels)
        micros = to_micros(frames, sound.rate)
    entry = Entry(micros, len(label.text), payloads)
    return Encoded(label.id, encode_label(label), dict(sorted(members.items())), entry)
