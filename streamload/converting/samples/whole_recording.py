"""A recording that is kept whole, so that its segments are stretches of one payload."""

import dataclasses
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from msgspec.structs import replace
from zlib_ng.zlib_ng import crc32

from streamload.audio.codecs.decode import Sound
from streamload.audio.codecs.encode import encode_audio
from streamload.audio.codecs.seeking import seek_points
from streamload.converting.samples.fetch import Fetched
from streamload.errors import NoRangeError
from streamload.shards.format.index import Payload
from streamload.shards.format.seek_tables import LONG_MEMBER, SeekTable, make_table


class SharedMember(NamedTuple):
    suffix: str
    data: bytes


class Recording:
    def __init__(self, sound: Sound, file: Fetched) -> None:
        self.sound, self.file = sound, file
        self._tables: dict[bool, SeekTable | None] = {}

    @cached_property
    def payload(self) -> Payload:
        """Of the corpus's file."""
        (frames, channels), data = self.sound.samples.shape, self.file.data
        shape = Payload(frames=frames, rate=self.sound.rate, channels=channels)
        return replace(shape, size=len(data), crc=crc32(data))

    def seek_table(self, is_stretch: bool) -> SeekTable | None:
        """Of the corpus's file. A stretch of a long one cannot do without."""
        if is_stretch not in self._tables:
            self._tables[is_stretch] = make_table(self.file.data, self.payload, is_stretch)
        table = self._tables[is_stretch]
        if is_stretch and not table and self.payload.size >= LONG_MEMBER:
            raise NoRangeError(
                "the recording is long and decodes only from its start, so each segment would "
                "cost all of it. Plain WAV, FLAC, Opus, and MP3 with a Xing or Info tag do not"
            )
        return table

    @cached_property
    def member(self) -> SharedMember:
        """The file as it is, or FLAC if each segment would cost a decoding from the start."""
        sound = self.sound
        if sound.original and not _serves_stretches(sound.original[1], sound.rate):
            sound = dataclasses.replace(sound, original=None)
        return SharedMember(*encode_audio(sound, "copy"))


def _serves_stretches(data: bytes, rate: int) -> bool:
    """Whether a file is short, or has points from which it decodes."""
    if len(data) < LONG_MEMBER:
        return True
    found = seek_points(data, rate, 1)
    return found is not None and len(list(islice(found.points, 2))) == 2
