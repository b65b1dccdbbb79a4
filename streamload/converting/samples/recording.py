"""A recording that is kept whole, so that its segments are stretches of one payload."""

import dataclasses
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from streamload.audio.codecs.decode import Sound
from streamload.audio.codecs.encode import encode_audio
from streamload.audio.codecs.seeking import seek_points
from streamload.shards.format.seek_tables import LONG_MEMBER


class SharedMember(NamedTuple):
    suffix: str
    data: bytes


class Recording:
    def __init__(self, sound: Sound) -> None:
        self.sound = sound

    @cached_property
    def member(self) -> SharedMember:
        """The file as it is, or FLAC if each segment would cost a decoding from the start."""
        sound = self.sound
        if sound.original and not serves_stretches(sound.original[1], sound.rate):
            sound = dataclasses.replace(sound, original=None)
        return SharedMember(*encode_audio(sound, "copy"))


def serves_stretches(data: bytes, rate: int) -> bool:
    """Whether a file is short, or has points from which it decodes."""
    if len(data) < LONG_MEMBER:
        return True
    found = seek_points(data, rate, 1)
    return found is not None and len(list(islice(found.points, 2))) == 2
