"""Damage to what batches are planned on: an index, or labels that the user's functions need.

Such damage is skipped by planning on stand-ins, which changes the batches of healthy samples too.
So whoever plans those batches, now or after a resume, must use the same stand-ins. On one rank that
holds: each worker tells what it finds, and the loader compares that and saves it in its state. On
several ranks, the state of one cannot know what the others found, so the damage is an error.
"""

from collections.abc import Container, Sequence
from typing import NamedTuple

from streamload.errors import DataError
from streamload.pipeline.job import WHOLE_INDEX, Finding, Job
from streamload.shards.format.fields import AUDIO
from streamload.shards.format.index import Entry, Index, Payload
from streamload.shards.format.labels import Label
from streamload.shards.reader import REPAIR, ShardReader
from streamload.units import MICROS


class ReadShard(NamedTuple):
    reader: ShardReader
    rows: Index
    labels: Sequence[Label | None] = ()
    skipped: Container[int] = ()  # rows that are planned, and then counted as damaged


class IndexReader:
    """Reads indexes for one job, and gives each shard the same rows every time."""

    def __init__(self, job: Job, skips: bool) -> None:
        self._skips, self._keeps_damaged_labels = skips, job.planner.keeps_damaged_labels
        self._is_compared = job.ranks == 1 and (
            job.compares_findings or job.stages[-1].layout.workers == 1
        )
        self._known = {(found.source, found.shard): found.rows for found in job.damage}
        self.is_replanning = job.is_resume  # batches that were delivered, with what was found then
        self.findings: list[Finding] = []  # since the worker's last message

    def read(
        self, reader: ShardReader, source: int, shard: int, needs_labels: bool, is_probed: bool
    ) -> ReadShard:
        known = self._known.get((source, shard))
        if known == WHOLE_INDEX:
            return _stand_ins(reader)
        try:
            index = reader.index
        except DataError as error:
            self._note(Finding(source, shard, WHOLE_INDEX), str(error))
            return _stand_ins(reader)
        labels = reader.labels() if needs_labels else []
        damaged = tuple(row for row, label in enumerate(labels) if label is None)
        # In a probed shard, the filters' hash shows a difference to a resume.
        if damaged and self._keeps_damaged_labels and (is_probed or not self.is_replanning):
            return ReadShard(reader, index, labels)
        if new := [row for row in damaged if row not in (known or ())]:
            fault = f"{reader.name_sample(new[0])}: its labels are damaged; {REPAIR}"
            self._note(Finding(source, shard, damaged), fault)
        elif known is None and self._skips and self._is_compared:
            self._note(Finding(source, shard, ()))
        skipped = set(self._known.get((source, shard), ()))
        labels = [None if row in skipped else label for row, label in enumerate(labels)]
        return ReadShard(reader, index, labels, skipped)

    def _note(self, found: Finding, fault: str = "") -> None:
        key = found.source, found.shard
        if fault and not self._skips:
            raise DataError(fault)
        if fault and self.is_replanning:
            raise DataError(
                f"{fault}. A resume cannot skip it, as it must replan what was delivered"
            )
        if fault and key in self._known:
            raise DataError(f"{fault}. It cannot be skipped, as it was whole earlier in this epoch")
        if fault and not self._is_compared:
            raise DataError(
                f"{fault}. on_error='skip' passes over this only in a Loader on one rank, since "
                "processes that read it differently would lose or repeat healthy samples"
            )
        self._known[key] = found.rows
        self.findings.append(found)


def _stand_ins(shard: ShardReader) -> ReadShard:
    """Rows for a lost index. They are short and long, so that no batch is made of them alone."""
    entry, rows = shard.entry, []
    rate, mean = max(entry.rates, default=1), entry.weight // entry.samples
    for row in range(entry.samples):
        micros = entry.quantiles[row * len(entry.quantiles) // entry.samples] or mean
        audio = Payload(frames=max(micros * rate // MICROS, 1), rate=rate)
        rows.append(Entry(micros, 0, {AUDIO: audio}))
    return ReadShard(shard, Index.of(rows), skipped=range(entry.samples))
