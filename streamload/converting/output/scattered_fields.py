"""Audio fields, such as voice prompts, that are cut from a recording that many samples draw on.

A shard's job keeps only its latest recording decoded, so it would decode a long one again for
nearly every sample. Before the shards are made, each such recording is therefore decoded once, and
its stretches wait in a temporary file, encoded as the shards will store them.
"""

import contextlib
import os
import shutil
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from streamload.converting.parallel import run_jobs
from streamload.converting.samples.prepare import Recipe, Waiting, WaitingFields, further_members
from streamload.converting.samples.record_loader import RecordLoader
from streamload.corpora.record import Blob, FieldSource, Record, decode_record
from streamload.errors import DataError
from streamload.storage.location import Location, naming_a_full_disk
from streamload.storage.remote.client import Remote

_FEW_DECODINGS = 2  # of one recording, which are not worth a temporary file

_Stretch = tuple[str, FieldSource]  # with its field's name
Scattered = list[dict[_Stretch, list[int]]]  # of each recording, the stretches with their shards


def find_scattered(
    lines: Callable[[int], bytes], shards: Sequence[int], recipe: Recipe
) -> Scattered:
    """The recordings that these shards' jobs would decode often. `lines` gives their records."""
    decodings = Counter[int]()  # by a hash of the recording
    for shard in shards:
        latest: dict[str, tuple[Blob, ...]] = {}
        for name, source in _stretches(lines(shard), recipe):
            if latest.get(name) != source.blobs:
                latest[name] = source.blobs
                decodings[hash(source.blobs)] += 1
    found: dict[tuple[Blob, ...], dict[_Stretch, list[int]]] = defaultdict(dict)
    if max(decodings.values(), default=0) > _FEW_DECODINGS:
        for shard in shards:
            for name, source in _stretches(lines(shard), recipe):
                if decodings[hash(source.blobs)] > _FEW_DECODINGS:
                    found[source.blobs].setdefault((name, source), []).append(shard)
    return list(found.values())


def _stretches(lines: bytes, recipe: Recipe) -> Iterator[_Stretch]:
    for record in map(decode_record, lines.splitlines()):
        for name, source in record.fields.items():
            is_stretch = source.kind != "array" and (source.start or source.end)
            if is_stretch and not recipe.copies_whole(source):
                yield name, source


@contextlib.contextmanager
def temporary_folder(out: Location, part: tuple[int, int] | None) -> Iterator[str]:
    """Like the spool, it has a fixed name in a local set, so a rerun removes a killed run's."""
    name = f".stretches-{part[0]}" if part else ".stretches"
    path = tempfile.mkdtemp(name) if out.is_remote else (out / name).url
    try:
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)


@dataclass(frozen=True)
class Cutter:
    folder: str
    recipe: Recipe
    remote: Remote
    spool: str

    def cut_all(self, recordings: Scattered, pool: dict[str, Any]) -> dict[int, WaitingFields]:
        """Encode the stretches on all cores, and return those of each shard."""
        os.makedirs(self.folder, exist_ok=True)
        tasks, count = enumerate(map(list, recordings)), len(recordings)
        done = run_jobs(self._cut, tasks, count, seconds=_seconds, unit="recordings", **pool)
        by_shard: dict[int, WaitingFields] = defaultdict(dict)
        for shards_of, waiting in zip(recordings, done):
            for stretch, member in waiting.items():
                for shard in shards_of[stretch]:
                    by_shard[shard][stretch] = member
        return by_shard

    def _cut(self, task: tuple[int, list[_Stretch]]) -> WaitingFields:
        """A faulty stretch is left to its shard's job, which reports it with its sample."""
        (number, stretches), waiting = task, {}
        path = os.path.join(self.folder, str(number))
        loader = RecordLoader(self.remote, self.spool, locates=self.recipe.in_place)
        with contextlib.closing(loader), naming_a_full_disk(path), open(path, "wb") as file:
            for name, source in sorted(stretches, key=lambda stretch: stretch[1].effects):
                record = Record("", "", fields={name: source})
                with contextlib.suppress(DataError):
                    for member in further_members(record, loader, self.recipe):
                        suffix, data = member.stored or ("", b"")
                        bare = member._replace(stored=member.stored and (suffix, b""))
                        waiting[name, source] = Waiting(bare, path, file.tell(), len(data))
                        file.write(data)
        return waiting


def _seconds(waiting: WaitingFields) -> float:
    payloads = (one.member.payload for one in waiting.values())
    return sum(payload.frames / payload.rate for payload in payloads if payload.rate)
