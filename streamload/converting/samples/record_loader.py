"""Loading what a record points to: its audio, its stored features and its further fields."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np

from streamload.audio.codecs.arrays import NPY_MAGIC, load_lilcom, load_npy
from streamload.audio.codecs.decode import Sound, check_length
from streamload.audio.codecs.ffmpeg import decode_any, decode_natively
from streamload.audio.codecs.undecoded import check_all_decodes
from streamload.audio.resample import resample, to_mono
from streamload.converting.samples.fetch import Fetched, Fetcher
from streamload.converting.samples.whole_recording import Recording
from streamload.corpora.formats.kaldi_ark import ark_array, ark_audio, is_array
from streamload.corpora.record import MAX_OVERSHOOT, Blob, FieldSource, StoredFeatures
from streamload.errors import CorpusError, DataError, NoRangeError
from streamload.storage.location import Location
from streamload.storage.remote.client import Remote, redact


class RecordLoader:
    """Loads records in one process. Consecutive segments of a recording share one decoding."""

    def __init__(self, remote: Remote, spool: str = "", locates: bool = False) -> None:
        """One that `locates` also tells where in which file the bytes lie."""
        self._remote, self._spool, self._locates = remote, spool, locates
        self._audio_bytes = Fetcher(remote, spool, locates)
        self._feature_bytes = Fetcher(remote, spool, locates)
        self._others: dict[str, RecordLoader] = {}
        self._blobs: tuple[Blob, ...] = ()
        self._decoded: Sound | str = ""  # or why it failed, which is not worth finding out twice
        self._changed: tuple[object, Sound] | None = None
        self._file = Fetched(b"")  # of the decoded recording
        self._whole: tuple[FieldSource, Recording] | None = None
        self.about_file = ""  # why the decoded recording may lack audio

    def close(self) -> None:
        self._forget()
        self._audio_bytes.close()
        self._feature_bytes.close()
        for other in self._others.values():
            other.close()

    def for_field(self, name: str) -> "RecordLoader":
        """Each field has a loader of its own, so that its recording stays decoded too."""
        if name not in self._others:
            self._others[name] = RecordLoader(self._remote, self._spool, self._locates)
        return self._others[name]

    def load(self, source: FieldSource) -> Sound | np.ndarray:
        blob, is_sound = source.blobs[0], source.kind == "audio"
        with _naming(blob):
            if source.kind is None:
                head = self._audio_bytes.read_part(blob, 0, 8)
                is_sound = not is_array(head) and not head.startswith(NPY_MAGIC)
            if not is_sound:
                return self._array(source)
        return self.sound(source)

    def sound(self, source: FieldSource) -> Sound:
        """The samples may be shared with the cache, so do not write to them."""
        if source.tracks:
            return self._mixture(source)
        sound = self._recording(source.blobs)
        with _naming(source.blobs[0]):
            if source.effects:
                if self._changed is None or self._changed[0] != source.effects:
                    self._changed = source.effects, _apply(sound, source)
                sound = self._changed[1]
            return _cut(sound, source)

    def whole(self, source: FieldSource) -> Recording:
        """All that a source is cut from. Consecutive segments get the same object."""
        uncut = FieldSource(source.blobs, "audio", channels=source.channels, effects=source.effects)
        if self._whole is None or self._whole[0] != uncut:
            sound = self.sound(uncut)
            if self._locates:
                self._check_is_the_file(sound, source.blobs)
            self._whole = uncut, Recording(sound, self._file)
        return self._whole[1]

    def _check_is_the_file(self, sound: Sound, blobs: tuple[Blob, ...]) -> None:
        if len(blobs) > 1 or not self._file.place:
            raise NoRangeError("its audio does not lie in one file")
        if isinstance(file := self._decoded, Sound) and sound is not file:
            change = "only some channels" if sound.rate == file.rate else "a resampled form"
            raise NoRangeError(f"it takes {change} of {_name(blobs[0])}")

    @property
    def last_array(self) -> Fetched:
        return self._audio_bytes.last

    @property
    def last_features(self) -> Fetched:
        return self._feature_bytes.last

    def features(self, stored: StoredFeatures) -> tuple[np.ndarray, bytes | None]:
        """The features, and their bytes if they are exactly one lilcom blob."""
        fetcher = self._feature_bytes
        stored.check_supported()
        with _naming(stored.blob):
            if stored.blob.kind == "ark":
                return _select(ark_array(partial(fetcher.read_part, stored.blob)), stored), None
            data = fetcher.read(stored.blob)
            if stored.codec == "kaldi":
                return _select(ark_array(lambda at, size: data[at : at + size]), stored), None
            is_npy = stored.codec == "npy" or (stored.codec == "own" and data.startswith(NPY_MAGIC))
            matrix = load_npy(data) if is_npy else load_lilcom(data, stored.key)
            part = _select(matrix, stored)
        one_blob = not is_npy and "," not in stored.key
        is_whole = not stored.first_row and part.shape == matrix.shape
        return part, data if one_blob and is_whole else None

    def _mixture(self, source: FieldSource) -> Sound:
        """The sum of the tracks, with the gains that Lhotse gives them."""
        tracks = source.tracks
        sounds = [self.for_field(str(n)).sound(track.source) for n, track in enumerate(tracks)]
        rate, channels = sounds[0].rate, max(sound.samples.shape[1] for sound in sounds)
        if any(s.rate != rate or s.samples.shape[1] not in (1, channels) for s in sounds):
            raise DataError(
                "the tracks of this mixed cut differ in rate or channels; resample the cuts"
            )
        frames = round((source.end or 0) * rate)
        check_length(frames, rate, channels)
        energies = [float(np.mean(sound.samples**2)) for sound in sounds]
        reference = next((e for e, track in zip(energies, tracks) if track.is_reference), 0.0)
        mixed = np.zeros((frames, channels), np.float32)
        for track, sound, energy in zip(tracks, sounds, energies):
            gain = 1.0
            if track.snr is not None and reference and energy:
                gain = (reference * 10 ** (-track.snr / 10) / energy) ** 0.5
            room = mixed[round(track.offset * rate) :][: len(sound.samples)]
            room += np.float32(gain) * sound.samples[: len(room)]
        return Sound(mixed, rate, 32 if np.abs(mixed).max() > 1 else max(s.bits for s in sounds))

    def _array(self, source: FieldSource) -> np.ndarray:
        blob, stored = source.blobs[0], source.stored
        if len(source.blobs) > 1:
            raise DataError("an array lies in one file, but this is a list of several")
        if blob.kind == "ark":
            return ark_array(partial(self._audio_bytes.read_part, blob))
        data = self._audio_bytes.read(blob)
        if stored is None:
            return load_npy(data)
        values = load_npy(data) if stored.codec == "npy" else load_lilcom(data, stored.key)
        if not -values.ndim <= source.time_axis < values.ndim:
            raise DataError(f"an array of shape {values.shape} has no axis {source.time_axis}")
        return np.moveaxis(values, source.time_axis, 0)[stored.first_row :][: stored.rows]

    def _forget(self) -> None:
        self._blobs, self._decoded, self._changed, self._whole = (), "", None, None
        self.about_file = ""

    def _recording(self, blobs: tuple[Blob, ...]) -> Sound:
        if blobs != self._blobs:
            self._forget()
            try:
                self._decoded = _stack([self._decode(blob) for blob in blobs], blobs)
            except CorpusError:
                raise
            except DataError as error:
                self._decoded = str(error)
            self._blobs = blobs
        if isinstance(self._decoded, str):
            raise DataError(self._decoded)
        return self._decoded

    def _decode(self, blob: Blob) -> Sound:
        with _naming(blob):
            if blob.kind == "ark":
                data, exact = ark_audio(partial(self._audio_bytes.read_part, blob))
            else:
                data, exact = self._audio_bytes.read(blob), blob.kind != "samples"
            self._file = Fetched(data, self._audio_bytes.last.place)
            self.about_file = check_all_decodes(data) or self.about_file
            sound = decode_natively(data) if self._locates else decode_any(data)
            return sound if exact else dataclasses.replace(sound, original=None)


def _select(matrix: np.ndarray, stored: StoredFeatures) -> np.ndarray:
    """The rows and columns that belong to the sample, as float32."""
    if matrix.ndim != 2:
        raise DataError(
            f"the features have the shape {matrix.shape}, where (frames, values) was expected"
        )
    part, is_kaldi = matrix[stored.first_row :][: stored.rows], stored.codec == "kaldi"
    if is_kaldi and stored.key:
        first, last = map(int, stored.key.split(":"))
        if last >= (width := matrix.shape[1]):
            raise DataError(f"columns {stored.key} are asked for, but the features have {width}")
        part = part[:, first : last + 1]
    missing = 0 if stored.rows is None else stored.rows - len(part)
    if not part.size or not 0 <= missing <= (3 if is_kaldi else 1):  # rounding explains a few
        raise DataError(
            f"{stored.rows or 'all'} frames from frame {stored.first_row} are asked for, "
            f"but the features have {len(matrix)}"
        )
    if missing and not is_kaldi:  # Lhotse repeats the last frame; Kaldi goes without
        part = np.concatenate([part, part[-1:]])
    return np.array(part, np.float32, order="C")


def _cut(sound: Sound, source: FieldSource) -> Sound:
    """The source's channels and span of `sound`."""
    frames, count = sound.samples.shape
    first, stop = source.frame_range(frames, sound.rate)
    channels = source.channels or tuple(range(count))
    if max(channels) >= count:
        raise DataError(
            f"channel {max(channels)} is asked for, but the audio has {count}, counted from 0"
        )
    if stop - first == frames and channels == tuple(range(count)):
        return sound
    return Sound(sound.samples[first:stop].take(channels, axis=1), sound.rate, sound.bits)


def _stack(sounds: list[Sound], blobs: tuple[Blob, ...]) -> Sound:
    if len(sounds) == 1:
        return sounds[0]
    rate, lengths = sounds[0].rate, [len(sound.samples) for sound in sounds]
    longest, has_one_rate = max(lengths), all(sound.rate == rate for sound in sounds)
    if not has_one_rate or longest - min(lengths) > MAX_OVERSHOOT * rate:
        files = ", ".join(
            f"{_name(b)} ({len(s.samples)} frames at {s.rate} Hz)" for b, s in zip(blobs, sounds)
        )
        raise DataError(f"the channels of one recording differ in rate or length: {files}")
    check_length(longest, rate, sum(sound.samples.shape[1] for sound in sounds))
    padded = [np.pad(one.samples, [(0, longest - len(one.samples)), (0, 0)]) for one in sounds]
    return Sound(np.hstack(padded), rate, max(sound.bits for sound in sounds))


def _apply(sound: Sound, field: FieldSource) -> Sound:
    samples, rate, bits = sound.samples, sound.rate, sound.bits
    effects = [(name, value) for name, value in field.effects if name != "limit" or value < rate]
    if not effects:
        return sound
    for name, value in effects:
        if name == "mix":
            samples = to_mono(samples, "mix")[:, None]
        elif name == "volume":
            samples = samples * np.float32(value)
            # Only floats hold that without clipping.
            bits = 32 if np.abs(samples).max() > 1 else bits
        else:
            played_at = max(1, round(rate * value)) if name == "speed" else rate
            rate = rate if name == "speed" else round(value)
            check_length(len(samples) * rate // played_at, rate, samples.shape[1])
            samples = resample(samples, played_at, rate)
    return Sound(samples, rate, bits)


def _name(blob: Blob) -> str:
    if not blob.path:
        return "the data given in memory"
    if blob.kind == "command":
        return f"`{Location(blob.path)}`"
    return str(Location(blob.path)) + (f":{blob.offset}" if blob.kind == "ark" else "")


@contextmanager
def _naming(blob: Blob) -> Iterator[None]:
    try:
        yield
    except DataError as error:  # it may quote a command's output
        kind = type(error) if isinstance(error, CorpusError) else DataError
        cause, name = redact(str(error)), _name(blob)
        raise kind(cause if cause.startswith(f"{name}: ") else f"{name}: {cause}") from None
