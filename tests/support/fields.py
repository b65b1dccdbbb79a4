"""A corpus with every kind of field, each of whose values can be made again from its sample's id."""

import numpy as np

from streamload import Array, Audio
from support.sets import lengths, signal

SECONDS = {f"u{n:03d}": seconds for n, seconds in enumerate(lengths(90, 0.3, 1.0))}
RATES = {"audio": 16000, "clean": 16000, "other": 24000, "prompt": 8000}


def expected(name):
    """Every third sample has no prompt, and every fifth neither `audio` nor `clean`."""
    number, seconds, rng = int(name[1:]), SECONDS[name], np.random.default_rng(list(name.encode()))
    fields = {
        "audio": signal(name, seconds),
        "clean": signal(f"clean {name}", seconds),
        "other": signal(f"other {name}", seconds, 24000),
        "prompt": signal(f"prompt {name}", 0.1 + number % 4 / 2, 8000),
        "codes": rng.integers(0, 1024, (round(seconds * 75), 8)),
        "f0": rng.normal(size=round(seconds * 100)).astype(np.float16),
        "voice": rng.normal(size=12).astype(np.float32),
    }
    absent = ["prompt"] * (number % 3 == 0) + ["audio", "clean"] * (number % 5 == 0)
    return {field: values for field, values in fields.items() if field not in absent}


def samples():
    for name in SECONDS:
        sample = {"id": name, "text": f"text of {name}", "lang": "en"}
        for field, values in expected(name).items():
            if field in RATES:
                sample[field] = Audio(values, rate=RATES[field], aligned=field != "prompt")
            else:
                sample[field] = Array(values, rate={"codes": 75, "f0": 100}.get(field))
        yield sample


def unpadded(batches):
    """By id, each sample's fields without their padding. Absent ones are left out."""
    found = {}
    for batch in batches:
        for row, name in enumerate(batch["id"]):
            lens = {key[:-5]: int(value[row]) for key, value in batch.items() if key.endswith("_lens")}
            assert name not in found
            found[name] = {field: batch[field][row, :n].numpy() for field, n in lens.items() if n}
    return found


def assert_same(got, wanted):
    assert got.keys() == wanted.keys()
    for key, value in wanted.items():
        if isinstance(value, dict):
            assert_same(got[key], value)
        else:
            assert got[key].dtype == value.dtype and np.array_equal(got[key], value, equal_nan=True), key


def assert_is_the_corpus(batches, fields=None):
    wanted = {n: {f: v for f, v in expected(n).items() if fields is None or f in fields} for n in SECONDS}
    assert_same(unpadded(batches), wanted)
