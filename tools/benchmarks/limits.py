"""How fast a workload could be if loading cost nothing but its arithmetic, done by streamload's own routines.

Two processes decode up to 200 payloads from memory into one buffer. Nothing is read, checked, planned, padded or sent.
"""

import itertools
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np

from benchmarks import corpus, with_streamload, workloads
from streamload.audio.codecs.arrays import decode_array_into
from streamload.audio.codecs.decode import decode_into
from streamload.audio.resample import resample
from streamload.shards.reader import SetReader
from streamload.storage.location import Location

SECONDS = 1.0  # for each of the two figures
_ARRAYS = {"features": (80, np.float32), "codes": (corpus.CODEBOOKS, np.int64)}


def measure(shards, workload, banks):
    """Multiples of real time: `decoding` alone, and `arithmetic` with any resampling, augmentation and features."""
    with ProcessPoolExecutor(2) as pool:
        halves = [pool.submit(_on_one_core, shards, workload, banks) for _ in range(2)]
        decoding, arithmetic = np.sum([half.result() for half in halves], axis=0)
    return {"decoding": decoding, "arithmetic": arithmetic}


def _on_one_core(shards, workload, banks):
    reader = SetReader(Location.of(shards))
    shard, (name,) = reader.shard(0), reader.fields
    stored = [shard.index.payload(name, row) for row in range(min(200, len(shard.index.rows)))]
    clips = [(shard.read(name, payload), payload) for payload in stored]
    seconds = (shard.index.rows["micros"] / 1e6).tolist()
    longest = max(payload.frames for payload in stored)
    out = np.empty((longest, _ARRAYS[name][0]), _ARRAYS[name][1]) if name in _ARRAYS else np.empty(longest, np.float32)
    options, rng = with_streamload.options(workload, banks), np.random.default_rng(0)

    def decode(data, payload):
        if name in _ARRAYS:
            decode_array_into(data, out[: payload.frames])
        else:
            decode_into(data, 0, out[: payload.frames])

    def compute(data, payload):
        decode(data, payload)
        speed = rng.choice(workloads.SPEEDS) if workload.augmented else 1
        audio = resample(out[: payload.frames], round(payload.rate * speed), corpus.RATE)
        sample = {"audio": audio, "sample_rate": corpus.RATE}
        for transform in filter(callable, options.get("transforms", ())):
            sample = transform(sample, rng)
        options["features"](sample["audio"], corpus.RATE)

    np.empty(30 << 20, np.uint8)  # as in any process that has run a while, malloc now keeps the blocks that it frees
    decoding = _speed(decode, clips, seconds)
    return decoding, _speed(compute, clips, seconds) if workload.features else decoding


def _speed(step, clips, seconds):
    for clip in clips[:4]:  # the first calls build filters and plans
        step(*clip)
    began, done = time.perf_counter(), 0.0
    for clip, duration in itertools.cycle(zip(clips, seconds)):
        step(*clip)
        done += duration
        if (spent := time.perf_counter() - began) > SECONDS:
            return done / spent
