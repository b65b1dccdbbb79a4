"""One corpus record to the samples that a shard stores."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from zlib_ng.zlib_ng import crc32

from streamload.audio.codecs.arrays import NPY_MAGIC, encode_features, load_npy, narrowed, save_npy
from streamload.audio.codecs.decode import Sound, audio_info, check_length
from streamload.audio.codecs.encode import encode_audio
from streamload.audio.features.extractor import Extractor, required_rate, stored_name
from streamload.audio.resample import resample, resampled_length, to_mono
from streamload.converting.samples.describe import Loaded, describe, duration
from streamload.converting.samples.fetch import Fetched
from streamload.converting.samples.record_loader import RecordLoader
from streamload.converting.samples.unused_labels import UnusedLabelCheck
from streamload.corpora.record import FieldSource, Record
from streamload.errors import CorpusError, DataError, NoRangeError
from streamload.hashing import digest
from streamload.shards.format.fields import AUDIO, FEATURES, AudioField, StoredField
from streamload.shards.format.file_table import Place
from streamload.shards.format.index import Entry, Payload
from streamload.shards.format.labels import Label, encode_label
from streamload.shards.format.manifest import FeatureInfo
from streamload.shards.format.seek_tables import SeekTable, make_table
from streamload.shards.writer import Encoded
from streamload.storage.location import Location

PART_SECONDS = 30  # recordings with speaker turns are stored in parts of about this length


@dataclasses.dataclass(frozen=True, repr=False)
class Recipe:
    """Everything but the records that decides a shard's bytes. A rerun compares its `repr`."""

    audio: str = "copy"
    fbank: Extractor | None = None
    feature_codec: str = "lilcom"
    sample_rate: int | None = None
    channel: int | str | None = None
    seed: int | None = None  # None: keep the corpus's order
    whole_recordings: bool = False
    group_by: str | None = None
    in_place: bool = False  # the whole recordings stay where they are

    @property
    def copies_recordings(self) -> bool:
        return self.whole_recordings and not self.in_place

    def copies_whole(self, source: FieldSource) -> bool:
        """Whether a field's recording is stored. A prompt has no use for what lies around it."""
        return self.copies_recordings and source.aligned

    def __repr__(self) -> str:
        """What follows `seed` shows only where it is set, as earlier releases did not have it."""
        fields = dataclasses.fields(self)
        shown = [*fields[:6], *(field for field in fields[6:] if getattr(self, field.name))]
        texts = {field.name: repr(getattr(self, field.name)) for field in shown}
        texts["fbank"] = stored_name(self.fbank)
        return f"Recipe({', '.join(f'{name}={text}' for name, text in texts.items())})"


class StoredMember(NamedTuple):
    field: StoredField
    payload: Payload
    # (suffix, bytes). Audio that is not stored still has a length.
    stored: tuple[str, bytes] | None
    # If it can be read where the corpus has it:
    place: Place | None = None
    seek_table: SeekTable | None = None


class Waiting(NamedTuple):
    """A member that was made ahead of its shard. Any bytes of it lie in a temporary file."""

    member: StoredMember
    path: str
    offset: int
    size: int

    def read(self) -> StoredMember:
        if not self.member.stored:
            return self.member
        data = Location(self.path).read(self.offset, self.size)
        return self.member._replace(stored=(self.member.stored[0], data))


WaitingFields = dict[tuple[str, FieldSource], Waiting]


def prepare(
    record: Record,
    loader: RecordLoader,
    recipe: Recipe,
    check: UnusedLabelCheck,
    waiting: WaitingFields,
) -> tuple[list[Encoded], FeatureInfo | None]:
    """The record's samples (several for a long recording with turns), and their features."""
    takes_features = record.features and not recipe.fbank
    if record.features and recipe.fbank and not record.audio:
        raise DataError(
            "there is no audio to compute features from; without --features, stored ones are kept"
        )
    has_more_than_audio = recipe.fbank or record.features or record.fields
    if record.audio and recipe.audio == "none" and not has_more_than_audio:
        raise DataError("--audio none leaves nothing to store; add --features fbank")
    if FEATURES in record.fields and (recipe.fbank or record.features):
        raise DataError("the field 'features' would replace computed or stored features; rename it")

    sound = None
    if record.audio and not (takes_features and recipe.audio == "none"):
        sound = loader.sound(record.audio_source())
        if unused := check.find(record, sound):
            raise CorpusError(f"{record.where}: {unused.cause}; {unused.remedy}")
        sound = _with_rate_and_channel(sound, recipe)
    further = list(further_members(record, loader, recipe, waiting))
    samples, info, done = [], None, 0
    for number, (label, part) in enumerate(_parts(record, sound)):
        members, audio = [], Loaded(AudioField(name=AUDIO), part) if part else None
        if audio and recipe.whole_recordings and not record.tracks:
            members.append(_stretch_member(audio, record.audio_source(), loader, recipe, done))
            done += audio.payload.frames
        elif part:
            members.append(_audio_member(AudioField(name=AUDIO), part, recipe.audio))
        if takes_features and (stored := record.features):
            features, lilcom = loader.features(stored)
            info = FeatureInfo(features.shape[1], stored.frame_shift, stored.settings)
            is_own_float16 = stored.codec == "own" and not lilcom  # which stays exact
            codec = "float16" if is_own_float16 else recipe.feature_codec
            member = _features_member(features, lilcom, info, codec)
            members.append(_with_place(member, features, loader.last_features))
        elif recipe.fbank and part:
            rng = np.random.default_rng(digest("dither", recipe.seed or 0, label.id))
            features, info = _extract(recipe.fbank, part, rng)
            members.append(_features_member(features, None, info, recipe.feature_codec))
        samples.append(_encode(label, members, further, follows=number > 0))
    return samples, info


def further_members(
    record: Record, loader: RecordLoader, recipe: Recipe, waiting: WaitingFields | None = None
) -> Iterator[StoredMember]:
    for name, source in sorted(record.fields.items()):
        if waiting and source.kind != "array" and (name, source) in waiting:
            yield waiting[name, source].read()
            continue
        try:
            loaded: Loaded | None = describe(name, source, loader.for_field(name).load(source))
            is_stretch = recipe.in_place or recipe.copies_whole(source)
            if loaded and isinstance(loaded.value, Sound) and is_stretch:
                yield _stretch_member(loaded, source, loader.for_field(name), recipe)
            elif loaded and isinstance(loaded.value, Sound):
                codec = "copy" if recipe.audio == "none" else recipe.audio
                yield _audio_member(
                    loaded.field, _with_rate_and_channel(loaded.value, recipe), codec
                )
            elif loaded and isinstance(loaded.value, np.ndarray):
                data = save_npy(narrowed(loaded.value))
                member = StoredMember(loaded.field, loaded.payload, ("npy", data))
                yield _with_place(member, loaded.value, loader.for_field(name).last_array)
        except NoRangeError:
            raise
        except DataError as error:
            raise DataError(f"the field {name!r}: {error}") from None


def _extract(
    extractor: Extractor, sound: Sound, rng: np.random.Generator
) -> tuple[np.ndarray, FeatureInfo]:
    rate = required_rate(extractor) or sound.rate
    samples = resample(to_mono(sound.samples, None), sound.rate, rate)
    settings = {"type": None, "sample_rate": rate} | extractor.settings()  # in the stored order
    return extractor(samples, rate, rng), FeatureInfo(*extractor.frame_format(rate), settings)


def _with_rate_and_channel(sound: Sound, recipe: Recipe) -> Sound:
    if recipe.channel is not None and sound.samples.shape[1] > 1:
        sound = Sound(to_mono(sound.samples, recipe.channel)[:, None], sound.rate, sound.bits)
    if (rate := recipe.sample_rate) and rate != sound.rate:
        frames, channels = sound.samples.shape
        check_length(resampled_length(frames, sound.rate, rate), rate, channels)
        sound = Sound(resample(sound.samples, sound.rate, rate), rate, sound.bits)
    return sound


def _parts(record: Record, sound: Sound | None) -> list[tuple[Label, Sound | None]]:
    """A named recording that has nothing but audio and turns is cut up, so chunks read little."""
    label = record.label()
    is_part = record.offset is not None
    if record.turns is None or not record.recording or is_part or not sound or record.fields:
        return [(label, sound)]
    frames = len(sound.samples)
    count = max(1, round(frames / sound.rate / PART_SECONDS))
    edges = itertools.pairwise(frames * n // count for n in range(count + 1))
    parts: list[tuple[Label, Sound | None]] = []
    for number, (first, last) in enumerate(edges):
        begin, end = record.start + first / sound.rate, record.start + last / sound.rate
        turns = [turn for turn in record.turns if turn[0] < end and turn[1] > begin]
        name = f"{label.id}#{number}" if count > 1 else label.id
        part = Sound(sound.samples[first:last], sound.rate, sound.bits) if count > 1 else sound
        parts.append((replace(label, id=name, offset=begin, turns=turns), part))
    return parts


def _audio_member(field: StoredField, sound: Sound, codec: str) -> StoredMember:
    payload = Loaded(field, sound).payload
    if codec == "none":
        return StoredMember(field, payload, None)
    suffix, data = stored = encode_audio(sound, codec)
    if suffix == "opus" and stored != sound.original:
        payload = replace(payload, frames=audio_info(data)[0])
    return StoredMember(field, payload, stored)


def _stretch_member(
    loaded: Loaded, source: FieldSource, loader: RecordLoader, recipe: Recipe, skip: int = 0
) -> StoredMember:
    """Audio as a stretch of its whole recording, from `skip` frames after the source's start."""
    recording = loader.whole(source)
    whole = recording.sound
    first, _ = source.frame_range(len(whole.samples), whole.rate)
    payload = replace(loaded.payload, start=first + skip)
    is_stretch = payload.frames < len(whole.samples)
    if recipe.in_place:
        payload = replace(recording.payload, start=payload.start, frames=payload.frames)
        table = recording.seek_table(is_stretch)
        return StoredMember(loaded.field, payload, None, recording.file.place, table)
    if is_stretch:
        return StoredMember(loaded.field, payload, recording.member)
    return _audio_member(loaded.field, whole, "copy")


def _with_place(member: StoredMember, values: np.ndarray, fetched: Fetched) -> StoredMember:
    """An array with its place, if the bytes that it was loaded from hold it and nothing else."""
    data, place = fetched
    if not place:
        return member
    is_whole = data.startswith(NPY_MAGIC) and np.array_equal(load_npy(data), values, equal_nan=True)
    if not is_whole and member.stored != ("llc", data):
        return member
    payload = replace(member.payload, size=len(data), crc=crc32(data))
    return member._replace(payload=payload, place=place, seek_table=make_table(data, payload))


def _features_member(
    features: np.ndarray, lilcom: bytes | None, info: FeatureInfo, codec: str
) -> StoredMember:
    """`lilcom` is what the corpus stored, if that holds exactly these features."""
    if not len(features):
        raise DataError("the sample is too short for one frame of features")
    if not np.isfinite(features).all():
        raise DataError("the features hold NaN or infinite values")
    stored = ("llc", lilcom) if lilcom and codec == "lilcom" else encode_features(features, codec)
    return StoredMember(info.field(), Payload(frames=len(features)), stored)


def _encode(
    label: Label, core: list[StoredMember], further: list[StoredMember], follows: bool
) -> Encoded:
    # Features that came with audio are not held to its length: corpora round them in many ways.
    micros = duration((member.field, member.payload) for member in core[:1] + further)
    payloads = {member.field.name: member.payload for member in core + further}
    members = {member.field.name: member.stored for member in core + further if member.stored}
    described = [member.field for member in further] if further or not core else None
    entry = Entry(micros, len(label.text), payloads, follows)
    places = {member.field.name: member.place for member in core + further if member.place}
    tables = [member.seek_table for member in core + further if member.seek_table]
    sample = Encoded(label.id, encode_label(label), members, entry, fields=described)
    return sample._replace(places=places, seek_tables=tables) if places else sample
