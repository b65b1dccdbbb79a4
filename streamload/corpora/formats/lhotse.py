"""Lhotse's cut manifests, and its recordings with supervisions, read as JSON without Lhotse."""

import math
from collections.abc import Iterator
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from streamload.corpora.formats import lhotse_cuts
from streamload.corpora.formats.lhotse_cuts import Cut, Features, Recording, Supervision, parse
from streamload.corpora.options import FieldOption, ReadOptions
from streamload.corpora.parsing.disk_table import DiskTable
from streamload.corpora.parsing.further_fields import from_values
from streamload.corpora.parsing.json_rows import objects
from streamload.corpora.parsing.paths import Paths, visible_names
from streamload.corpora.parsing.rows import unusable
from streamload.corpora.parsing.text import check_span
from streamload.corpora.record import Blob, Effects, FieldSource, Record, StoredFeatures, Track
from streamload.errors import CorpusError, DataError
from streamload.storage.location import Location

_CHUNK_FRAMES = 500
_CODECS = {"lilcom_files": "lilcom", "lilcom_url": "lilcom", "numpy_files": "npy"}  # of whole files
_EFFECTS: dict[str, tuple[Literal["speed", "resample", "volume"], str]] = {
    "Speed": ("speed", "factor"),
    "Resample": ("resample", "target_sampling_rate"),
    "Volume": ("volume", "factor"),
}


def kind_of(row: dict[str, Any]) -> str | None:
    """Which of Lhotse's manifests a row belongs to, if any."""
    if str(row.get("type")).endswith("Cut"):
        return "cuts"
    if "storage_type" in row and "num_frames" in row:
        return "features"
    if "sources" in row and "sampling_rate" in row:
        return "recordings"
    is_supervision = {"recording_id", "start", "duration", "channel"} <= row.keys()
    return "supervisions" if is_supervision else None


def read_lhotse(source: Location, options: ReadOptions) -> Iterator[Record]:
    if source.is_folder():
        names = [name for name in visible_names(source) if ".json" in name]
        found = [n for n in names if "cuts" in n] or [n for n in names if "recordings" in n]
        if len(found) != 1:
            raise DataError(
                f"{source} holds {len(found)} cut or recording manifests; name the one to read"
            )
        source = source / found[0]
    kind = next((kind_of(row) for _, row in objects(source) if isinstance(row, dict)), None)
    if kind == "features":
        raise DataError(
            f"{source} is Lhotse's feature manifest, which has no labels; convert the cuts instead"
        )
    recordings = None
    if kind in ("recordings", "supervisions"):
        other = "supervisions" if kind == "recordings" else "recordings"
        partner = source.parent / other.join(source.name.rsplit(kind, 1))
        if partner != source and partner.exists():
            if kind == "recordings":
                source, partner = partner, source
            recordings = DiskTable(_by_id(partner), lazy=options.is_preview)
        elif kind == "supervisions":
            raise DataError(
                f"{source} holds supervisions; put their recordings beside it, "
                "under the same name with 'recordings' for 'supervisions'"
            )
    reader = _CutReader(source.parent, options)
    for where, row in objects(source):
        if isinstance(row, Record):
            yield row
            continue
        try:
            if recordings is not None:
                record = reader.record(_supervised(parse(row, Supervision), recordings), where)
            elif kind == "recordings":
                record = reader.record(_whole(parse(row, Recording)), where)
            elif row.get("type") == "MixedCut":
                record = reader.mixture(parse(row, lhotse_cuts.MixedCut), where)
            else:
                record = reader.record(lhotse_cuts.parse_cut(row), where)
        except DataError as error:
            record = unusable(str(row.get("id", "")), where, error)
        if not lhotse_cuts.leave_out_if_marked(row, record, options.notes):
            yield record


class _CutReader:
    def __init__(self, folder: Location, options: ReadOptions) -> None:
        self._options = options
        self._audio_paths = Paths(folder, options.audio_root)
        self._feature_paths = Paths(folder, None, also=options.audio_root)

    def record(self, cut: Cut, where: str) -> Record:
        record = lhotse_cuts.labelled(cut, where)
        check_span(cut.start, cut.start + cut.duration)
        if cut.features:
            record.features = self._features(cut, cut.features)
        values = lhotse_cuts.custom_values(cut)
        for option in self._options.fields:
            if values.get(option.source) is not None:
                record.fields[option.name] = self._field(cut, option, values)
        lhotse_cuts.use_custom(record, cut, self._options)
        if cut.recording:
            audio = self._audio(cut.recording, cut.channel)
            record.start, record.end = cut.start, cut.start + cut.duration
            record.audio = audio.blobs
            record.channels = audio.channels
            record.effects = audio.effects
        elif record.features:
            record.features.check_supported()
        elif not record.fields:
            raise DataError("the cut has neither a recording nor features; remove it")
        return record

    def mixture(self, mixed: lhotse_cuts.MixedCut, where: str) -> Record:
        audible = [track for track in mixed.tracks if not track.mute]
        ends = [track.offset + parse(track.cut.get("duration"), float) for track in audible]
        sounding = [
            (t, lhotse_cuts.parse_cut(t.cut | {"type": t.type}))
            for t in audible
            if t.type != "PaddingCut"
        ]
        is_plain = not mixed.transforms and not self._options.fields
        if not sounding or not is_plain or not all(cut.recording for _, cut in sounding):
            raise DataError(
                "a MixedCut is read only with recordings, and without transforms or --field; "
                "write its audio out first, with CutSet.save_audios"
            )
        marked = [track for track in mixed.tracks if track.is_snr_reference]
        reference = next(iter(marked + [track for track, _ in sounding if track.snr is None]), None)
        needs_reference = any(track.snr is not None for track, _ in sounding)
        if needs_reference and (not reference or reference.mute):
            raise DataError(
                "no audible track sets the level for the others; use CutSet.save_audios"
            )
        spoken = [
            replace(s, start=s.start + t.offset) for t, cut in sounding for s in cut.supervisions
        ]
        whole = Cut(mixed.id, 0.0, max(ends), supervisions=spoken, custom=sounding[0][1].custom)
        record = lhotse_cuts.labelled(whole, where)
        lhotse_cuts.use_custom(record, whole, self._options)
        for track, cut in sounding:
            assert cut.recording
            check_span(track.offset, track.offset + cut.duration)
            source = _within(self._audio(cut.recording, cut.channel), cut)
            record.tracks += (Track(source, track.offset, track.snr, track is reference),)
        record.audio, record.end = record.tracks[0].source.blobs, whole.duration
        return record

    def _field(self, cut: Cut, option: FieldOption, values: dict[str, Any]) -> FieldSource:
        """A custom field, cut as Lhotse's `load_custom` cuts it."""
        value = values[option.source]
        if not lhotse_cuts.is_pointer(value):
            return from_values(option, value)
        if "sources" in value:
            channels = values.get(f"{option.source}_channel_selector")
            audio = self._audio(parse(value, Recording), channels)
            aligned = lhotse_cuts.is_aligned(cut, option)
            audio = replace(audio, aligned=aligned, rate=option.rate, dtype=option.dtype)
            return _within(audio, cut) if aligned else audio
        if "temporal_dim" not in value:
            return lhotse_cuts.array_source(
                option, self._stored(parse(value, lhotse_cuts.Array), 0, None), None
            )
        timed = parse(value, lhotse_cuts.TemporalArray)
        if timed.frame_shift <= 0 or cut.start < timed.start - 1e-3:
            raise DataError(
                f"{option.source} lacks a frame shift or starts after the cut; mend the manifest"
            )
        times = max(0.0, cut.start - timed.start), cut.duration
        first, rows = (math.floor(round(time / timed.frame_shift, 8) + 0.5) for time in times)
        return lhotse_cuts.array_source(option, self._stored(timed.array, first, rows), timed)

    def _audio(self, recording: Recording, channels: Any) -> FieldSource:
        """Some channels of a recording, or with None all."""
        wanted = _all_channels(recording) if channels is None else parse(channels, int | list[int])
        wanted = [wanted] if isinstance(wanted, int) else wanted
        sources = [source for source in recording.sources if set(source.channels) & set(wanted)]
        present = [channel for source in sources for channel in source.channels]
        if not wanted or not set(wanted) <= set(present):
            raise DataError(
                f"recording {recording.id!r} does not have the channels {wanted}; mend the manifest"
            )
        effects: Effects = tuple(map(_effect, recording.transforms or ()))
        is_opus = str(sources[0].source).lower().endswith(".opus")  # may decode at a higher rate
        if is_opus and recording.sampling_rate and "resample" not in dict(effects):
            effects = (("limit", recording.sampling_rate), *effects)
        blobs, places = tuple(map(self._blob, sources)), tuple(map(present.index, wanted))
        return FieldSource(blobs, "audio", channels=places, effects=effects)

    def _blob(self, source: lhotse_cuts.AudioSource) -> Blob:
        has_name = source.source and isinstance(source.source, str)
        if source.type not in ("file", "url", "command") or not has_name:
            is_shar = "shar" in source.type
            remedy = "give the whole Shar folder" if is_shar else "write the audio to files first"
            raise DataError(
                f"an audio source of type {source.type!r} is not supported here; {remedy}"
            )
        if source.type != "command":
            return Blob(self._audio_paths.resolve(source.source))
        if not self._options.allow_shell:
            raise CorpusError(
                "the audio comes from a shell command; "
                "if you trust the corpus, let it run with --allow-shell"
            )
        return Blob(source.source, "command")

    def _features(self, cut: Cut, features: Features) -> StoredFeatures:
        kind = features.storage_type
        if kind != "lilcom_chunky" and kind not in _CODECS:  # refused only if they are asked for
            return lhotse_cuts.described(StoredFeatures(Blob(""), kind, 0.0), features)
        hop = round(features.frame_shift * features.sampling_rate)
        if hop <= 0 or cut.start < features.start - 1e-3:
            raise DataError(
                "the features lack a frame shift, or start after the cut; mend the manifest"
            )
        first, rows = (
            (round(time * features.sampling_rate) + hop // 2) // hop
            for time in (max(0.0, cut.start - features.start), cut.duration)
        )
        return lhotse_cuts.described(self._stored(features, first, rows), features)

    def _stored(
        self, array: lhotse_cuts.Array | Features, first: int, rows: int | None
    ) -> StoredFeatures:
        """Where some rows of an array lie. With None for `rows`, that is all of them."""
        kind, path, key = array.storage_type, array.storage_path, str(array.storage_key)
        if kind != "lilcom_chunky" and kind not in _CODECS:
            return StoredFeatures(Blob(""), kind, 0.0)
        if not path or not isinstance(path, str):
            raise DataError("stored features or arrays lack a path; mend the manifest")
        if kind in _CODECS:
            blob = Blob(self._feature_paths.resolve(f"{path.rstrip('/')}/{key.lstrip('/')}"))
            return StoredFeatures(blob, _CODECS[kind], 0.0, first_row=first, rows=rows)
        if not all(map(str.isdecimal, key.split(","))):
            raise DataError(
                f"the storage key {key!r:.40} is not a list of numbers; mend the manifest"
            )
        offset, *sizes = map(int, key.split(","))
        skipped, first = divmod(first, _CHUNK_FRAMES)
        chunks = None if rows is None else math.ceil((first + rows) / _CHUNK_FRAMES)
        needed, offset = sizes[skipped:][:chunks], offset + sum(sizes[:skipped])
        blob = Blob(self._feature_paths.resolve(path), offset=offset, size=sum(needed))
        key = ",".join(map(str, needed))
        return StoredFeatures(blob, kind, 0.0, key=key, first_row=first, rows=rows)


def _within(audio: FieldSource, cut: Cut) -> FieldSource:
    return replace(audio, start=cut.start, end=cut.start + cut.duration)


def _effect(
    transform: lhotse_cuts.Transform,
) -> tuple[Literal["speed", "resample", "volume"], float]:
    if transform.name not in _EFFECTS:
        raise DataError(
            f"the transform {transform.name} is not supported, only {', '.join(_EFFECTS)}; "
            "write the audio out first, with CutSet.save_audios"
        )
    name, argument = _EFFECTS[transform.name]
    value = parse(transform.kwargs.get(argument), float)
    lowest = {"speed": 0.01, "resample": 1, "volume": -math.inf}[name]
    if not math.isfinite(value) or value < lowest:
        raise DataError(f"the {argument} of {transform.name} is {value!r}; mend the manifest")
    return name, value


def _by_id(path: Location) -> Iterator[tuple[str, int, str]]:
    for where, row in objects(path):
        if isinstance(row, Record):
            raise DataError(f"{where}: {row.problem}")
        yield str(row.get("id")), 0, msgspec.json.encode(row).decode()


def _all_channels(recording: Recording) -> list[int]:
    return sorted(channel for source in recording.sources for channel in source.channels)


def _whole(recording: Recording) -> Cut:
    return Cut(recording.id, 0.0, recording.duration, _all_channels(recording), recording=recording)


def _supervised(supervision: Supervision, recordings: DiskTable) -> Cut:
    found = recordings.get(supervision.recording_id)
    if len(found) != 1:
        raise DataError(
            f"{len(found)} recordings have the id {supervision.recording_id!r}; "
            "run lhotse fix on the pair"
        )
    recording = parse(msgspec.json.decode(found[0][1]), Recording)
    cut = Cut(supervision.id, supervision.start, supervision.duration, supervision.channel)
    return replace(cut, supervisions=[replace(supervision, start=0.0)], recording=recording)
