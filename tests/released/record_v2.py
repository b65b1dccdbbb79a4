"""How the fixtures of version 2 were made. Once that version is released, they must never be made again:

PYTHONPATH=tests python tests/released/record_v2.py
"""

import json

import numpy as np
from scenarios import run_leg
from scenarios_v2 import ADDED, FIELDS, LONG, LONG_RATE, LONG_SECONDS, TEXT, V2, fields_of, ramp, scenarios

import streamload
from streamload import Array, Audio


def with_fields(number):
    sample = {"id": f"f{number}", "text": f"número {number}", "speaker": f"s{number % 4}"}
    for name, values in fields_of(number).items():
        if rate := {"audio": 8000, "clean": 4000, "prompt": 8000}.get(name):
            sample[name] = Audio(values, rate=rate, aligned=name != "prompt")
        else:
            sample[name] = Array(values, rate=50 if name == "codes" else None)
    return sample


def first_code(batch):
    return {"first": [Array(np.asarray(codes[0])) for codes in batch["codes"]]}


def make_sets():
    streamload.convert(map(with_fields, range(48)), FIELDS, shard_size=0.1, jobs=1)
    streamload.add_fields(FIELDS, ADDED, first_code, load=["codes"])
    manifest = ADDED / "manifest.json"  # its tars are found without the folder in which it was made
    manifest.write_text(manifest.read_text().replace(str(V2), "/elsewhere"))
    texts = ({"id": f"t{n}", "speaker": "none", "words": Array(np.arange(2 + n % 9))} for n in range(30))
    streamload.convert(texts, TEXT, jobs=1)
    long = {"id": "long", "audio": Audio(ramp(0, LONG_SECONDS * LONG_RATE), rate=LONG_RATE)}
    streamload.convert([long], LONG, jobs=1)
    for receipts in V2.glob("*/.*"):
        receipts.unlink()


def record_runs():
    lines = []
    for name, (options, legs) in scenarios().items():
        outcomes, state = [], None
        for source, leg in legs:
            outcomes.append(run_leg(source, options, leg, state))
            state = outcomes[-1][0]["state"]
        lines.append(f"{json.dumps(name)}: {json.dumps(outcomes, separators=(',', ':'))}")
    (V2 / "runs.json").write_text(("{\n" + ",\n".join(lines) + "\n}\n").replace(str(V2), "V2"))


if __name__ == "__main__":
    V2.mkdir()  # fails if they exist
    make_sets()
    record_runs()
