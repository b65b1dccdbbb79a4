"""Lhotse's cut manifests, and its recordings with supervisions. They are read as JSON, without Lhotse."""

import math
from collections.abc import Iterator
from typing import Any, Literal

import msgspec
from msgspec import Struct

from streamload.corpora.common.lookup import Lookup
from streamload.corpora.common.paths import Paths, visible_names
from streamload.corpora.common.record import Blob, ReadOptions, Record, StoredFeatures
from streamload.corpora.common.rows import unusable
from streamload.corpora.common.text import check_span
from streamload.corpora.jsonl import objects
from streamload.errors import DataError
from streamload.storage.location import Location

_CHUNK_FRAMES = 500
_SLACK = 0.05  # seconds by which a supervision may miss the edges of its cut
_CODECS = {"lilcom_files": "lilcom", "lilcom_url": "lilcom", "numpy_files": "npy"}
_EFFECTS: dict[str, tuple[Literal["speed", "resample", "volume"], str]] = {
    "Speed": ("speed", "factor"),
    "Resample": ("resample", "target_sampling_rate"),
    "Volume": ("volume", "factor"),
}


class Source(Struct):
    type: str
    channels: list[int]
    source: Any


class Transform(Struct):
    name: str
    kwargs: dict[str, Any] = {}


class Recording(Struct):
    id: str
    sources: list[Source]
    duration: float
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


class Cut(Struct):
    id: str
    start: float
    duration: float
    channel: int | list[int] = 0
    supervisions: list[Supervision] = []
    recording: Recording | None = None
    features: Features | None = None
    custom: dict[str, Any] | None = None


class _NeedsShell(Exception):
    pass


def kind_of(row: dict[str, Any]) -> str | None:
    """Which of Lhotse's manifests a row belongs to, if any."""
    if str(row.get("type")).endswith("Cut"):
        return "cuts"
    if "sources" in row and "sampling_rate" in row:
        return "recordings"
    return "supervisions" if {"recording_id", "start", "duration", "channel"} <= row.keys() else None


def read_lhotse(source: Location, options: ReadOptions) -> Iterator[Record]:
    if source.is_folder():
        names = [name for name in visible_names(source) if ".json" in name]
        found = next(filter(None, ([n for n in names if kind in n] for kind in ("cuts", "recordings"))), [])
        if len(found) != 1:
            raise DataError(f"{source} holds {len(found)} cut or recording manifests; name the one to read")
        source = source / found[0]
    kind = next((kind_of(row) for _, row in objects(source) if isinstance(row, dict)), None)
    recordings = None
    if kind in ("recordings", "supervisions"):
        other = "supervisions" if kind == "recordings" else "recordings"
        partner = source.parent / other.join(source.name.rsplit(kind, 1))
        if partner != source and partner.exists():
            recording_file, source = (source, partner) if kind == "recordings" else (partner, source)
            recordings = Lookup(_by_id(recording_file))
        elif kind == "supervisions":
            raise DataError(
                f"{source} holds supervisions; put their recordings beside it, "
                "under the same name with 'recordings' for 'supervisions'"
            )
    reader = _Reader(source.parent, options)
    for where, row in objects(source):
        if isinstance(row, Record):
            yield row
            continue
        try:
            if recordings is not None:
                cut = _supervised(parse(row, Supervision), recordings)
            else:
                cut = _whole(parse(row, Recording)) if kind == "recordings" else parse_cut(row)
            record = reader.record(cut, where)
        except DataError as error:
            record = unusable(str(row.get("id", "")), where, error)
        except _NeedsShell:
            raise DataError(
                f"{where}: the audio comes from a shell command; if you trust the corpus, let it run with --allow-shell"
            ) from None
        yield record


def parse(row: Any, kind: Any) -> Any:
    try:
        return msgspec.convert(row, kind, strict=False)
    except msgspec.ValidationError as error:
        raise DataError(f"this does not fit Lhotse's format: {error}; mend or remove it") from None


def parse_cut(row: dict[str, Any]) -> Cut:
    if row.get("type", "Cut") not in ("MonoCut", "MultiCut", "Cut"):
        raise DataError(f"a {row['type']} is not supported; write its audio out first, with CutSet.save_audios")
    return parse(row, Cut)


def labelled(cut: Cut, where: str) -> Record:
    """A record with the cut's labels, but no audio yet."""
    record = Record(cut.id, where, claimed=cut.duration)
    spoken = sorted(cut.supervisions, key=lambda one: one.start)
    inside = [one for one in spoken if one.start >= -_SLACK and one.start + one.duration <= cut.duration + _SLACK]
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
    if len(spoken) > 1 or (spoken and max(abs(spoken[0].start), abs(spoken[0].duration - cut.duration)) > _SLACK):
        record.meta["supervisions"] = msgspec.to_builtins(spoken)
    record.meta |= _plain(cut.custom)
    if spoken and not inside and record.text and _overrun(spoken[0], cut) > 0.5:
        raise DataError("the transcript reaches beyond the cut; cut at the supervisions, with trim_to_supervisions")
    return record


def stored_features(features: Features, blob: Blob, codec: str, **part: Any) -> StoredFeatures:
    settings = {"type": features.type, "num_features": features.num_features, "sampling_rate": features.sampling_rate}
    return StoredFeatures(blob, codec, features.frame_shift, settings, **part)


class _Reader:
    def __init__(self, folder: Location, options: ReadOptions) -> None:
        self._allow_shell = options.allow_shell
        self._audio_paths = Paths(folder, options.audio_root)
        self._feature_paths = Paths(folder, None, [options.audio_root] if options.audio_root else [])

    def record(self, cut: Cut, where: str) -> Record:
        record = labelled(cut, where)
        check_span(cut.start, cut.start + cut.duration)
        if cut.features:
            record.features = self._features(cut, cut.features)
        if cut.recording:
            record.start, record.end = cut.start, cut.start + cut.duration
            self._audio(record, cut.recording, [cut.channel] if isinstance(cut.channel, int) else cut.channel)
        elif record.features is None:
            raise DataError("the cut has neither a recording nor features; remove it")
        else:
            record.features.check_supported()
        return record

    def _audio(self, record: Record, recording: Recording, wanted: list[int]) -> None:
        sources = [source for source in recording.sources if set(source.channels) & set(wanted)]
        present = [channel for source in sources for channel in source.channels]
        if not wanted or not set(wanted) <= set(present):
            raise DataError(f"recording {recording.id!r} does not have the channels {wanted}; mend the manifest")
        record.audio = tuple(map(self._blob, sources))
        record.channels = tuple(map(present.index, wanted))
        record.effects = tuple(map(_effect, recording.transforms or ()))

    def _blob(self, source: Source) -> Blob:
        if source.type not in ("file", "url", "command") or not source.source or not isinstance(source.source, str):
            remedy = "give the whole Shar folder" if "shar" in source.type else "write the audio to files first"
            raise DataError(f"an audio source of type {source.type!r} is not supported here; {remedy}")
        if source.type != "command":
            return Blob(self._audio_paths.resolve(source.source))
        if not self._allow_shell:
            raise _NeedsShell
        return Blob(source.source, "command")

    def _features(self, cut: Cut, features: Features) -> StoredFeatures:
        kind, path, key = features.storage_type, features.storage_path, str(features.storage_key)
        if kind != "lilcom_chunky" and kind not in _CODECS:  # refused only if the features are asked for
            return stored_features(features, Blob(""), kind)
        hop = round(features.frame_shift * features.sampling_rate)
        if hop <= 0 or not path or not isinstance(path, str) or cut.start < features.start - 1e-3:
            raise DataError("the features lack a path or a frame shift, or start after the cut; mend the manifest")
        first, rows = (
            (round(time * features.sampling_rate) + hop // 2) // hop
            for time in (max(0.0, cut.start - features.start), cut.duration)
        )
        if kind in _CODECS:
            blob = Blob(self._feature_paths.resolve(f"{path.rstrip('/')}/{key.lstrip('/')}"))
            return stored_features(features, blob, _CODECS[kind], first_row=first, rows=rows)
        if not all(map(str.isdecimal, key.split(","))):
            raise DataError(f"the storage key {key!r:.40} is not a list of numbers; mend the manifest")
        offset, *sizes = map(int, key.split(","))
        skipped, first = divmod(first, _CHUNK_FRAMES)
        needed = sizes[skipped : skipped + math.ceil((first + rows) / _CHUNK_FRAMES)]
        blob = Blob(self._feature_paths.resolve(path), "file", offset + sum(sizes[:skipped]), sum(needed))
        return stored_features(features, blob, kind, key=",".join(map(str, needed)), first_row=first, rows=rows)


def _effect(transform: Transform) -> tuple[Literal["speed", "resample", "volume"], float]:
    if transform.name not in _EFFECTS:
        raise DataError(
            f"the transform {transform.name} is not supported, only {', '.join(_EFFECTS)}; "
            "write the audio out first, with CutSet.save_audios"
        )
    name, argument = _EFFECTS[transform.name]
    value = parse(transform.kwargs.get(argument), float)
    if not math.isfinite(value) or value < {"speed": 0.01, "resample": 1, "volume": -math.inf}[name]:
        raise DataError(f"the {argument} of {transform.name} is {value!r}; mend the manifest")
    return name, value


def _overrun(supervision: Supervision, cut: Cut) -> float:
    return max(-supervision.start, supervision.start + supervision.duration - cut.duration)


def _plain(custom: dict[str, Any] | None) -> dict[str, Any]:
    """Custom fields, without those that point to further audio or arrays."""
    pointers = {"sources", "storage_type", "temporal_dim"}
    return {
        name: value for name, value in (custom or {}).items() if not (type(value) is dict and pointers & set(value))
    }


def _by_id(path: Location) -> Iterator[tuple[str, int, str]]:
    for where, row in objects(path):
        if isinstance(row, Record):
            raise DataError(f"{where}: {row.problem}")
        yield str(row.get("id")), int(where.rpartition(":")[2]), msgspec.json.encode(row).decode()


def _whole(recording: Recording) -> Cut:
    channels = sorted(channel for source in recording.sources for channel in source.channels)
    return Cut(recording.id, 0.0, recording.duration, channels, recording=recording)


def _supervised(supervision: Supervision, recordings: Lookup) -> Cut:
    found = recordings.get(supervision.recording_id)
    if len(found) != 1:
        raise DataError(f"{len(found)} recordings have the id {supervision.recording_id!r}; run lhotse fix on the pair")
    recording = parse(msgspec.json.decode(found[0][1]), Recording)
    inside = msgspec.structs.replace(supervision, start=0.0)
    return Cut(supervision.id, supervision.start, supervision.duration, supervision.channel, [inside], recording)
