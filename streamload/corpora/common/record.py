"""What every reader yields: one sample's labels, and where its fields lie. Nothing is loaded yet.

A rerun of `convert` knows its own output by the records' encoding, so their attributes keep their
order, and `Record.encode` leaves out the later ones where they are empty.
"""

import math
from typing import Any, Literal

import msgspec
from msgspec import Struct

from streamload.errors import DataError
from streamload.shards.labels import Turn
from streamload.storage.location import Location
from streamload.storage.tarstream import Member

MAX_OVERSHOOT = 0.5  # seconds by which a segment may pass the end of its recording
FEATURE_STORAGE = ("lilcom", "lilcom_chunky", "npy", "kaldi")  # the kinds that can be read


class Blob(Struct, frozen=True, array_like=True, omit_defaults=True):
    """Where some encoded bytes lie. "samples" is a WAV that is only a vehicle, and never copied."""

    path: str  # an absolute path, a URL, the shell command, or "" for the conversion's spool
    kind: Literal["file", "ark", "gzip", "parquet", "command", "samples"] = "file"
    offset: int = (
        0  # in the file; in the decompressed stream for gzip; the row in its group for parquet
    )
    size: int | None = None  # None: up to the end
    column: str = ""  # of a parquet file; in the spool, a hash of the bytes
    block: int = 0  # parquet only: the row group, whose blobs are converted together

    @classmethod
    def in_tar(cls, tar: Location, member: Member) -> "Blob":
        return cls(tar.url, "gzip" if member.zipped else "file", member.offset, member.size)


class Inline(Blob, frozen=True):
    """Bytes that a reader holds in memory. They move to the spool before the record is encoded."""

    data: bytes = b""


Effects = tuple[tuple[Literal["speed", "resample", "volume", "mix"], float], ...]


class StoredFeatures(Struct, frozen=True, array_like=True):
    """Features that a corpus already holds."""

    blob: Blob
    codec: (
        str  # "lilcom", "lilcom_chunky", "npy", "kaldi", or the name of a kind that cannot be read
    )
    frame_shift: float
    settings: dict[
        str, Any
    ] = {}  # what the corpus says of how they were made; the same for all its samples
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

    def frame_range(self, frames: int, rate: int) -> tuple[int, int]:
        """The first frame and the one after the last, in a recording of `frames` frames."""
        start, end, length = self.start, self.end, frames / rate
        if end is not None and end > length + MAX_OVERSHOOT + 1e-6:
            raise DataError(
                f"the segment ends at {end:g} s, but the audio lasts {length:g} s; mend the times"
            )
        first = _round(min(start, length) * rate)
        stop = frames if end is None else min(frames, first + _round((end - start) * rate))
        if stop <= first:
            raise DataError(
                f"the segment from {start:g} s holds nothing of the {length:g} s of audio; "
                "mend the times"
            )
        return first, stop


class Record(Struct, array_like=True):
    id: str
    where: str  # the file and line or member that describes the sample, for messages
    audio: tuple[Blob, ...] = ()  # several blobs are the channels of one recording, in order
    text: str = ""
    meta: dict[str, Any] = {}  # a speaker goes under "speaker"
    start: float = 0.0  # seconds, after the effects
    end: float | None = None  # None: to the end of the recording
    claimed: float | None = None  # the corpus's word on the duration. It only helps to size shards.
    channels: tuple[int, ...] | None = None  # None: all
    effects: Effects = ()
    features: StoredFeatures | None = None
    turns: list[Turn] | None = None  # in seconds of the recording
    recording: str | None = None  # with turns: the recording's name, where it differs from the id
    problem: str | None = (
        None  # why this row cannot be used. It stops the run, or is skipped and listed.
    )
    fields: dict[str, FieldSource] = {}  # the further ones
    left_out: tuple[str, ...] = ()  # columns or members that look like fields, but were not named

    def audio_source(self) -> FieldSource:
        return FieldSource(
            self.audio,
            "audio",
            start=self.start,
            end=self.end,
            channels=self.channels,
            effects=self.effects,
        )

    def blobs(self) -> tuple[Blob, ...]:
        """All that is read for this record."""
        features = (self.features.blob,) if self.features else ()
        return *self.audio, *features, *(b for source in self.fields.values() for b in source.blobs)

    def encode(self) -> bytes:
        """A line of JSON, without `left_out`, and without `fields` if there are none."""
        return _encode(msgspec.structs.astuple(self)[: -1 if self.fields else -2]) + b"\n"


_encode = msgspec.json.Encoder().encode
decode_record = msgspec.json.Decoder(Record).decode


def _round(value: float) -> int:
    """Halves go up, as in Lhotse, whatever error the value carries."""
    return math.floor(value + 0.5 + 1e-6)


class FieldOption(Struct, frozen=True):
    """One value of `--field`."""

    name: str
    source: str  # a column, tar suffix, Kaldi file or custom field; with @, a file of frame labels
    rate: float | None = None
    dtype: str | None = None
    aligned: bool = True


class ReadOptions(Struct, frozen=True, kw_only=True):
    format: str | None = None  # None: detect it
    audio_column: str | None = None
    text_column: str | None = None
    id_column: str | None = None
    audio_root: str | None = (
        None  # where relative paths start, and where RTTM recordings are sought
    )
    rttm: str | None = None
    uem: str | None = None
    allow_shell: bool = False
    fields: tuple[FieldOption, ...] = ()
