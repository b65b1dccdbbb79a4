"""How fast a workload could be if loading cost nothing but its arithmetic, done by streamload's own routines.

Two processes decode up to 200 payloads from memory into one buffer. Nothing is read, checked, planned, padded or sent.
"""

import itertools
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from msgspec.structs import replace

from benchmarks import corpus, with_streamload, workloads
from streamload.shards.reader import SetReader
from streamload.storage.location import Location

SECONDS = 1.0


def measure(shards, workload, banks):
    """The multiple of real time for decoding, with any resampling, augmentation and features."""
    with ProcessPoolExecutor(2) as pool:
        halves = [pool.submit(_on_one_core, shards, workload, banks) for _ in range(2)]
        return {"speed": sum(half.result() for half in halves)}


def _on_one_core(shards, workload, banks):
    reader = SetReader(Location.of(shards))
    shard, (field,) = reader.shard(0), reader.fields.values()
    if field.name == "audio":
        field = replace(field, rate=corpus.RATE, channel="mix")
    stored = [shard.index.payload(field.name, row) for row in range(min(200, len(shard.index.rows)))]
    clips = [(shard.read(field.name, payload), payload) for payload in stored]
    seconds = (shard.index.rows["micros"] / 1e6).tolist()
    out = np.empty(field.shape_of(2 * max(payload.frames for payload in stored), 1), field.dtype)
    options, rng = with_streamload.options(workload, banks), np.random.default_rng(0)

    def compute(data, payload):
        speed = rng.choice(workloads.SPEEDS) if workload.augmented else 1
        stretch = field.whole(0, payload.frames, payload.rate * speed, payload.channels)
        field.decode_into([data], stretch, out[: stretch.length])
        if workload.features:
            sample = {"audio": out[: stretch.length], "sample_rate": corpus.RATE}
            for transform in filter(callable, options.get("transforms", ())):
                sample = transform(sample, rng)
            options["features"](sample["audio"], corpus.RATE)

    np.empty(30 << 20, np.uint8)  # as in any process that has run a while, malloc now keeps the blocks that it frees
    return _speed(compute, clips, seconds)


def _speed(step, clips, seconds):
    for clip in clips[:4]:  # the first calls build filters and plans
        step(*clip)
    began, done = time.perf_counter(), 0.0
    for clip, duration in itertools.cycle(zip(clips, seconds)):
        step(*clip)
        done += duration
        if (spent := time.perf_counter() - began) > SECONDS:
            return done / spent
