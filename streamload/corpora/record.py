"""What every reader yields: one sample's labels, and where its fields lie. Nothing is loaded yet.

A rerun of `convert` knows its own output by the records' encoding, so their attributes keep their
order, and `Record.encode` leaves out the later ones where they are empty.
"""

import math
from typing import Any, Literal

import msgspec
from msgspec import Struct

from streamload.errors import CorpusError, DataError
from streamload.shards.format.labels import Label, Turn
from streamload.storage.location import Location
from streamload.storage.tar import Member

MAX_OVERSHOOT = 0.5  # seconds by which a segment may pass the end of its recording
_SAME_LENGTH = 0.1  # seconds, which a codec may add to a clip
FEATURE_STORAGE = ("lilcom", "lilcom_chunky", "npy", "kaldi", "own")  # the kinds that can be read


class Blob(Struct, frozen=True, array_like=True, omit_defaults=True):
    """Where some encoded bytes lie. "samples" is a WAV that is only a vehicle, and never copied.

    "checked" is a payload of a shard set, whose CRC is in `block`. If it lies in Snappy blocks,
    `column` has its offset and size in what they unwrap to, and each block's size:length.
    """

    path: str  # an absolute path, a URL, the shell command, or "" for the conversion's spool
    kind: Literal["file", "ark", "gzip", "parquet", "arrow", "command", "samples", "checked"] = (
        "file"
    )
    offset: int = 0  # in the file or the decompressed stream; for parquet, the row in its group
    size: int | None = None  # None: up to the end
    column: str = ""  # of a parquet or Arrow file; in the spool, a hash of the bytes
    block: int = 0  # the row group or record batch, whose blobs are converted together

    @classmethod
    def in_tar(cls, tar: Location, member: Member) -> "Blob":
        return cls(tar.url, "gzip" if member.zipped else "file", member.offset, member.size)


class Inline(Blob, frozen=True):
    """Bytes that a reader holds in memory. They move to the spool before the record is encoded."""

    data: bytes = b""


Effects = tuple[tuple[Literal["speed", "resample", "volume", "mix", "limit"], float], ...]


class StoredFeatures(Struct, frozen=True, array_like=True):
    """Features that a corpus already holds."""

    blob: Blob
    codec: str  # one of FEATURE_STORAGE, or the name of a kind that cannot be read
    frame_shift: float
    settings: dict[str, Any] = {}  # how the corpus says that all its features were made
    key: str = ""  # lilcom_chunky: the sizes of the chunks; kaldi: a range of columns
    first_row: int = 0
    rows: int | None = None

    def check_supported(self) -> None:
        if self.codec not in FEATURE_STORAGE:
            raise DataError(
                f"features stored as {self.codec!r} are not supported; store them as "
                "lilcom_chunky, lilcom_files or numpy_files, or compute new ones from the audio"
            )


class FieldSource(Struct, frozen=True, array_like=True):
    """Where one field of one sample lies, and which part of it to take."""

    blobs: tuple[Blob, ...]  # several are the channels of one recording, in order
    kind: Literal["audio", "array"] | None  # None: only the bytes can tell
    aligned: bool = True
    # For an array:
    rate: float | None = None
    dtype: str | None = None
    stored: StoredFeatures | None = None  # how Lhotse stored it, and which of its rows to take
    time_axis: int = 0
    # For audio, as in `Record`:
    start: float = 0.0
    end: float | None = None
    channels: tuple[int, ...] | None = None
    effects: Effects = ()
    in_samples: bool = False
    tracks: "tuple[Track, ...]" = ()  # Python 3.10 resolves no quoted name inside the brackets

    def frame_range(self, frames: int, rate: int) -> tuple[int, int]:
        """The first frame and the one after the last, in a recording of `frames` frames."""
        unit, length = rate if self.in_samples else 1, frames / rate
        start, end = self.start / unit, None if self.end is None else self.end / unit
        if end is not None and end > length + MAX_OVERSHOOT + 1e-6:
            # Skipping such clips would keep those with an early start, and cut them twice.
            if abs(end - start - length) < _SAME_LENGTH:
                raise CorpusError(
                    f"the segment runs from {start:g} s to {end:g} s and the audio lasts just that "
                    "long, so the clips seem to be cut already; pass --start-column none, or in a "
                    "format without columns remove the times"
                )
            raise DataError(
                f"the segment ends at {end:g} s, but the audio lasts {length:g} s; "
                "mend the times, or if they are not seconds, give their unit with --time-unit"
            )
        first = _round(min(start, length) * rate)
        stop = frames if end is None else min(frames, first + _round((end - start) * rate))
        if stop <= first:
            raise DataError(
                f"the segment from {start:g} s holds nothing of the {length:g} s of audio; "
                "mend the times"
            )
        return first, stop


class Track(Struct, frozen=True, array_like=True):
    """One sound in a mixture."""

    source: FieldSource
    offset: float  # seconds into the mixture
    snr: float | None  # decibels below the reference track; None keeps its level
    is_reference: bool


class Record(Struct, array_like=True):
    id: str
    where: str  # the file and line or member that describes the sample, for messages
    audio: tuple[Blob, ...] = ()  # several blobs are the channels of one recording, in order
    text: str = ""
    meta: dict[str, Any] = {}  # a speaker goes under "speaker"
    start: float = 0.0  # seconds, after the effects
    end: float | None = None  # None: to the end of the recording
    stated_duration: float | None = None  # by the corpus. It only helps to size shards.
    channels: tuple[int, ...] | None = None  # None: all
    effects: Effects = ()
    features: StoredFeatures | None = None
    turns: list[Turn] | None = None  # in seconds of the recording
    recording: str | None = None  # with turns: the recording's name, where it differs from the id
    problem: str | None = None  # why the row is unusable. It stops the run, or is skipped.
    fields: dict[str, FieldSource] = {}  # the further ones
    in_samples: bool = False  # whether `start` and `end` count samples in place of seconds
    offset: float | None = None  # if the audio is already a part of `recording`: where that starts
    tracks: tuple[Track, ...] = ()  # if the audio is their mixture, which lasts until `end`

    def audio_source(self) -> FieldSource:
        return FieldSource(
            self.audio,
            "audio",
            start=self.start,
            end=self.end,
            channels=self.channels,
            effects=self.effects,
            in_samples=self.in_samples,
            tracks=self.tracks,
        )

    def label(self) -> Label:
        label = Label(self.id, self.text, self.meta, recording=self.recording, turns=self.turns)
        # Assigning even 0.0 has it encoded, and a set's fingerprint depends on its labels' bytes.
        offset = self.start if self.offset is None else self.offset
        label.offset = offset if self.recording else 0.0
        return label

    def blobs(self) -> tuple[Blob, ...]:
        """All that is read for this record."""
        features = (self.features.blob,) if self.features else ()
        others = (*self.fields.values(), *(track.source for track in self.tracks))
        return *self.audio, *features, *(blob for source in others for blob in source.blobs)

    def encode(self) -> bytes:
        """A line of JSON. It ends after `problem` if nothing that follows is set."""
        line = _encode(self)
        return line[:_UNSET_AT] + b"]\n" if line[_UNSET_AT:] == _UNSET else line + b"\n"


_UNSET = b",{},false,null,[]]"
_UNSET_AT = -len(_UNSET)
_encode = msgspec.json.Encoder().encode
decode_record = msgspec.json.Decoder(Record).decode


def _round(value: float) -> int:
    """Halves go up, as in Lhotse, whatever error the value carries."""
    return math.floor(value + 0.5 + 1e-6)
