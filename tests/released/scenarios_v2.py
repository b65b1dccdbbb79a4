"""The sets and runs that pin shard format 2 and loader state 2. `record_v2.py` wrote them."""

import numpy as np
from scenarios import SEEDS, Leg, not_speaker_1
from support import ROOT

import streamload
from streamload import Chunks, Mix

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


def scenarios():
    """By name: options, and legs that each come with their source."""

    def on(source, *legs):
        return [(source, leg) for leg in legs]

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
