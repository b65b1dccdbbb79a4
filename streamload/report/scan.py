"""`Scan`: the indexes and labels of as many shards, drawn at random, as a page has time for."""

import math
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from time import monotonic
from typing import NamedTuple, TypeVar

import numpy as np

from streamload.errors import DataError
from streamload.hashing import permutation
from streamload.report.cards import Card, Stored, card_of
from streamload.shards.format.fields import AudioField
from streamload.shards.format.labels import Label
from streamload.shards.reader import REPAIR, SetReader, ShardReader
from streamload.shards.survey import Sample
from streamload.units import MICROS

_THREADS = 8
_MOST_VALUES = 100_000  # a label with more is no category, but a path or the like
_ROW = [
    (name, "<i8") for name in ("set", "shard", "row", "characters", "text_bytes", "start", "end")
]
_ROW += [("seconds", "<f8"), ("has_audio", "?")]
_ROW += [("file", "<u8")]  # the size and CRC of the main field, or 0 if that is not to be judged
T = TypeVar("T")
R = TypeVar("R")


class Limits(NamedTuple):
    scanned: int = 1_000_000  # samples whose index rows and labels are read
    decoded: int = 1000
    compared: int = 20_000
    seconds: float = 7  # for each step: two scans, decoding, two comparisons, and the cards


NO_LIMITS = Limits(sys.maxsize, sys.maxsize, sys.maxsize, seconds=math.inf)


def in_time(
    seconds: float, function: Callable[[T], R], items: Iterable[T]
) -> Iterator[tuple[T, R]]:
    """Items with their results, in order, from threads. None is started once the time is up."""
    deadline, running = monotonic() + seconds, []
    with ThreadPoolExecutor(_THREADS) as pool:
        for item in items:
            running.append((item, pool.submit(function, item)))
            if len(running) == _THREADS:
                oldest, result = running.pop(0)
                yield oldest, result.result()
            if monotonic() > deadline:
                break
        yield from ((item, result.result()) for item, result in running)


def _main_field(shard: ShardReader) -> str:
    """The field by which samples are judged and compared: audio, or else an array in time."""
    timed = [field for field in shard.fields.values() if field.aligned]
    sounds = [field for field in timed if isinstance(field, AudioField)]
    return next((field.name for field in sounds + timed), "")


class Scan:
    """A sample's `place` is its number in `rows` and `ids`."""

    def __init__(self, sets: Sequence[SetReader], limits: Limits) -> None:
        self.sets, self.limits = sets, limits
        self.ids: list[str] = []
        self.shards: list[ShardReader] = []
        self.faults: list[str] = []
        self.seconds_by: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        self.places_by_speaker: dict[str, list[int]] = defaultdict(list)
        parts = []
        for (number, shard), labels in in_time(limits.seconds, self._read, self._draw()):
            if isinstance(labels, DataError):
                self.faults.append(str(labels))
            else:
                parts.append(self._add(number, shard, labels))
        if not parts:
            raise DataError(self.faults[0])
        self.rows = np.concatenate(parts)

    def stored(self, place: int) -> Stored:
        """The sample's main field."""
        shard = self.shards[self.rows["shard"][place]]
        return Stored(shard, int(self.rows["row"][place]), _main_field(shard))

    def card(self, place: int) -> Card:
        shard, row, _ = self.stored(place)
        label = shard.labels(slice(row, row + 1))[0]
        return card_of(Sample(shard, row, label or Label(self.ids[place], "", {})))

    def _draw(self) -> Iterator[tuple[int, ShardReader]]:
        """Shards, each with the number of its set."""
        shards = [(at, number) for at, one in enumerate(self.sets) for number in range(len(one))]
        drawn = 0
        for place in permutation(len(shards), "show").tolist():
            at, number = shards[place]
            yield at, self.sets[at].shard(number)
            drawn += self.sets[at].totals["samples"][number]
            if drawn >= self.limits.scanned:
                return

    def _read(self, drawn: tuple[int, ShardReader]) -> list[Label] | DataError:
        shard = drawn[1]
        try:
            labels = shard.labels(slice(min(shard.entry.samples, self.limits.scanned)))
        except DataError as error:
            return error
        if not all(labels):
            return DataError(f"{shard}: its labels are damaged; {REPAIR}")
        return list(filter(None, labels))

    def _add(self, number: int, shard: ShardReader, labels: list[Label]) -> np.ndarray:
        rows = np.zeros(len(labels), _ROW)
        payloads = shard.index.payloads(_main_field(shard))[: len(rows)]
        rows["set"], rows["shard"], rows["row"] = number, len(self.shards), np.arange(len(rows))
        rows["seconds"] = shard.index.rows["micros"][: len(rows)] / MICROS
        rows["characters"] = [len(label.text.strip()) for label in labels]
        rows["text_bytes"] = [len(label.text.strip().encode()) for label in labels]
        rows["file"] = payloads["size"].astype(np.uint64) << np.uint64(32) | payloads["crc"]
        rows["has_audio"] = payloads["size"] > 0
        # A part of a recording in which nobody talks may well be silent, and equal to another.
        rows["file"][[label.turns == [] for label in labels]] = 0
        rows["start"] = payloads["start"]
        rows["end"] = rows["start"] + payloads["frames"]
        self.shards.append(shard)
        for label, seconds in zip(labels, rows["seconds"].tolist()):
            self._count(label, seconds)
            self.ids.append(label.id)
        return rows

    def _count(self, label: Label, seconds: float) -> None:
        """With turns, a speaker counts for the time that they talk."""
        talk: dict[str, float] = defaultdict(float)
        for begin, end, who in label.turns or ():
            talk[who] += max(min(end, label.offset + seconds) - max(begin, label.offset), 0)
        if not talk and label.meta.get("speaker") not in (None, ""):
            talk[str(label.meta["speaker"])] = seconds
        for who, talked in talk.items():
            self.seconds_by["speaker"][who] += talked
            self.places_by_speaker[who].append(len(self.ids))
        for key, value in label.meta.items():
            if key != "speaker" and isinstance(value, str | int):
                totals = self.seconds_by[key]
                if len(totals) < _MOST_VALUES:
                    totals[str(value)] += seconds

    def hours_by_label(self) -> dict[str, dict[str, float]]:
        """For speakers and each label whose values recur, with the most hours first."""
        most = min(max(len(self.ids) / 2, 10), _MOST_VALUES - 1)
        return {
            key: {value: seconds / 3600 for value, seconds in Counter(totals).most_common()}
            for key, totals in self.seconds_by.items()
            if key == "speaker" or len(totals) <= most
        }
