"""What passes from a feed, which plans and reads, to the collator, which decodes."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol

import numpy as np

from streamload.errors import DataError
from streamload.shards.index import Label


class Part(NamedTuple):
    data: bytes
    start: int
    frames: int


class Clip(NamedTuple):
    """One item, read and checked but not decoded."""

    label: Label
    parts: list[Part]
    frames: int  # of stored audio, or of stored features
    rate: int
    channels: int
    speed: float
    start: int  # frames into the first part's sample at which a chunk starts
    key: tuple[int, ...]  # what the sample's random generator is made from
    source: str | None  # its set in a Mix
    tar: str
    row: int


class Order(NamedTuple):
    """A batch to be made."""

    lengths: np.ndarray  # of each clip once decoded: samples at `rate`, or frames of stored features
    rate: int  # 0 for stored features
    clips: Iterable[Clip | DataError]  # read as they are asked for, while their bytes are in the processor's cache
    track: int = 0
    number: tuple[int, ...] = ()  # what the batch's random generator is made from


class Feed(Protocol):
    def orders(self) -> Iterator[Order | None]:
        """One worker's batches. None stands for one that was delivered before a resume."""

    def spares(self, track: int) -> Iterator[Order]:
        """Batches of one clip, any of which can serve as a filler."""

    def close(self) -> None: ...
