"""The sets and runs that pin shard format 2 and loader state 2. `record.py` wrote them."""

import shutil

import numpy as np

import streamload
from streamload import Chunks, Mix
from support.released import scenarios_v1 as version_1
from support.released.scenarios_v1 import SEEDS, SPEED, Leg, large_set, not_speaker_1, on
from support.sets import ROOT

V2 = ROOT / "tests/fixtures/v2"
FIELDS, ADDED, TEXT, LONG = V2 / "fields", V2 / "added", V2 / "text", V2 / "long"
LONG_SECONDS, LONG_RATE = 200, 1000


def ramp(number, frames):
    return (((np.arange(frames) * (40 + number) % 30000) - 15000) / 32768).astype(np.float32)


def fields_of(number):
    """Every fifth sample lacks `audio`, and every third its prompt."""
    frames = 2 + number * 7 % 9
    fields = {
        "audio": ramp(number, 160 * frames),
        "clean": ramp(100 + number, 80 * frames),
        "prompt": ramp(200 + number, 50),
        "codes": (np.arange(2 * frames).reshape(-1, 2) * 300 + number),
        "voice": np.full(3, number / 4, np.float16),
    }
    absent = ["audio"] * (number % 5 == 0) + ["prompt"] * (number % 3 == 0)
    return {name: values for name, values in fields.items() if name not in absent}


def length_of_both(sample):
    return sample["lens"]["codes"] + sample["lens"]["words"]


def scenarios(scratch):
    """Those of version 1, which version 2 may plan differently, and those of its own options."""
    small = {name: lambda scenario=scenario: scenario for name, scenario in _small_scenarios().items()}
    return version_1.scenarios(scratch, labels_in_order=True) | small | _large_scenarios(scratch)


def _small_scenarios():
    def mix(added, text, **how):
        return Mix({ADDED: added, TEXT: text}, **how)

    no_duration, tokens = {"max_duration": None}, {"load": ["codes", "words"]}
    chain = Leg(10, 1, 1), Leg(2, 2, 1), Leg(2, 2, 1), Leg(3, 0, None)
    steered = [
        (mix(3, 1), Leg(2, 0, 2)),
        (mix(1, 5), Leg(1, 2, None)),
        (mix(1, 1), Leg(2, 0, 2)),
        (mix(1, 0), Leg(1, 0, None)),
    ]
    endless = [(mix(3, 1, endless=True), Leg(2, 2, 9)), (mix(3, 1, endless=True), Leg(3, 0, 4))]
    endless += on(mix(1, 2, endless=True, one_source_per_batch=True), Leg(2, 0, 9), Leg(2, 0, 9))
    return {
        "shared windows and a chain of layouts": (SEEDS, on(ADDED, *chain)),
        "crops of a fixed size": (no_duration | {"batch_size": 3, "crop": 0.08, "pad_to": 0.04}, on(FIELDS, *chain)),
        "packs": (no_duration | tokens | {"pack": 30, "cost": length_of_both}, on(mix(2, 1), *chain)),
        "chunks": ({"max_duration": 21, "chunks": Chunks(7)}, on(LONG, Leg(2, 0, 2), Leg(1, 0, None))),
        "mel": ({"features": streamload.Mel.whisper(), "load": ["features"]}, on(FIELDS, Leg(1, 0, 2), Leg(1, 0, 3))),
        "steered": (tokens | {"keep": not_speaker_1}, steered),
        "endless and steered": (tokens, endless),
    }


def _large_scenarios(scratch):
    """Sets that are large enough for several windows, many stripes, and more old ranks than are replanned together."""

    def large(shards=24, rows=150, name="large"):
        (scratch / name).mkdir(exist_ok=True)
        return large_set(scratch / name, shards, rows)

    def steered(**how):
        first, second = large(name="first"), large(9, 200, "second")
        weights_and_legs = [(3, Leg(10, 1, 8)), (1, Leg(3, 2, 12)), (0.2, Leg(9, 0, 4)), (0.2, Leg(2, 0, 12))]
        return [(Mix({first: weight, second: 1}, **how), leg) for weight, leg in weights_and_legs]

    small_buffer = {"buffer_mb": 0.005}  # a window is then about twenty batches
    chain = Leg(2, 0, 30), Leg(10, 0, 3), Leg(3, 2, 5), Leg(3, 2, 5)
    sized = {"max_duration": None, "batch_size": 3, "crop": 0.05, "drop_last": True}
    packed = {"max_duration": None, "pack": 5000}
    cuts = Leg(1, 0, 1), Leg(2, 0, None)
    lossless = {"keep": is_lossless, "load": ["audio", "codes"]}
    return {
        "several windows": lambda: (small_buffer | SPEED, on(large(), *chain)),
        "several windows of crops": lambda: (small_buffer | sized, on(large(), *chain)),
        "several windows of packs": lambda: (small_buffer | packed, on(large(), *chain)),
        "several shared windows": lambda: ({"max_duration": 0.5}, on(large(4, 100), Leg(2, 3, 9), Leg(2, 3, None))),
        "steered on many ranks": lambda: (small_buffer, steered()),
        "steered by source": lambda: (small_buffer, steered(one_source_per_batch=True)),
        "steered without end": lambda: (small_buffer, steered(endless=True, hours=0.002)),
        "crops by seek table": lambda: (lossless | {"max_duration": 1, "crop": 1}, on(seekable(scratch), *cuts)),
        "chunks by seek table": lambda: (
            lossless | {"max_duration": 4, "chunks": Chunks(2, 9)},
            on(seekable(scratch), *cuts),
        ),
    }


def is_lossless(sample):
    return sample["id"] in ("wav", "flac")


def seekable(scratch):
    """A set whose members are long enough for seek tables. They repeat themselves, so the archive is small."""
    if not (scratch / "seekable").exists():
        shutil.unpack_archive(V2 / "seekable.tar.xz", scratch / "seekable", filter="data")
    return scratch / "seekable"
