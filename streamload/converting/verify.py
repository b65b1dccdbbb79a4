"""`verify`: checking every shard of a set, on all cores."""

from functools import partial
from typing import Any

from streamload.converting.parallel import run_jobs
from streamload.shards.damage import find_faults, unlisted_shards
from streamload.shards.reader import SetReader, ShardReader
from streamload.storage.location import Location, PathLike
from streamload.units import MICROS


def verify(
    shards: PathLike,
    *,
    decode: bool = False,
    jobs: int | None = None,
    storage_options: dict[str, Any] | None = None,
    progress: bool = False,
) -> list[str]:
    """Read a whole shard set and check every CRC. Returns a line for each fault, so [] is good.

    Args:
        shards: The set's folder or URL.
        decode: Also decode every field of every sample.
        jobs: Processes to run. The default is one for each core.
        storage_options: For remote storage: `timeout`, `retries`, `headers`, and fsspec's options.
        progress: Show a progress bar.
    """
    source = SetReader(Location.of(shards, storage_options))
    results = run_jobs(
        partial(_check, decode),
        source.shards(),
        len(source),
        seconds=lambda result: result[1],
        jobs=jobs,
        progress=progress,
    )
    return unlisted_shards(source) + [fault for faults, _ in results for fault in faults]


def _check(decode: bool, shard: ShardReader) -> tuple[list[str], float]:
    return find_faults(shard, decode), shard.entry.micros / MICROS
