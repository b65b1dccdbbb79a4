"""Runs whose batches and saved states were recorded with a released version, and how a run is described.

A scenario is a source, dataset options, and one or more legs. Each leg loads the state that the leg before it saved,
runs every rank of its layout for some steps, and saves a state. `record.py` wrote the outcomes.
"""

import itertools
import json
import struct
import zlib
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest

import streamload
from streamload import Chunks, Mix
from support.sets import ROOT

V1 = ROOT / "tests/fixtures/v1"
CLIPS, SECOND, MEETINGS = V1 / "shards", V1 / "second", V1 / "meetings"


class Leg(NamedTuple):
    ranks: int
    workers: int
    steps: int | None  # None: to the end of the epoch
    limits: dict | None = None


def note_seed(value, rng):
    return value | {"batch_seed" if "filler" in value else "seed": rng.bit_generator.seed_seq.entropy}


def not_speaker_1(sample):
    return sample["meta"]["speaker"] != "s1"


def count_words(text):
    return len(text.split())


SEEDS = {"transforms": [note_seed], "batch_transforms": [note_seed]}
SPEED = {"transforms": [streamload.SpeedPerturb(), note_seed]}
CUT_AND_FINISH = [Leg(2, 0, 2), Leg(2, 0, None)]
CHANGE_LAYOUT = [Leg(2, 2, 2), Leg(3, 0, None)]
SIX_TARS = f"{V1}/tars/{{0..5}}.tar"


def on(source, *legs):
    return [(source, leg) for leg in legs]


def scenarios(scratch, labels_in_order=False):
    """By name: a function that gives the options, and each leg with its source. Large sets are written to `scratch`."""

    def with_one_source(make):
        source, options, legs = make()
        return options, on(source, *legs)

    return {
        name: partial(with_one_source, make)
        for name, make in _of_one_source(partial(large_set, scratch, labels_in_order=labels_in_order)).items()
    }


def _of_one_source(large):
    limits = {"min_sample_duration": 0.04, "max_sample_duration": 0.13}
    filters = {"keep": not_speaker_1, "count_tokens": count_words, "max_tokens": 8, **limits}
    chain = [
        Leg(2, 2, 1),
        Leg(3, 0, 1, {"max_items": 2}),
        Leg(1, 3, 2, {"quadratic_duration": 1}),
        Leg(2, 0, None, {"buffer_mb": 0.02}),
    ]
    augment = [streamload.Reverb(SECOND), streamload.AddNoise(SECOND), streamload.Gain((0, 20))]
    fbank = {"features": streamload.Fbank.kaldi(23), "batch_transforms": [streamload.SpecAugment(freq_width=5)]}
    weights, probed = {CLIPS: 1, SECOND: 3}, [Leg(2, 0, 2), Leg(3, 0, 2)]
    return {
        "stored features": lambda: (CLIPS, SEEDS, CUT_AND_FINISH),
        "no shuffle": lambda: (CLIPS, {"shuffle": False, "load": "audio"}, CHANGE_LAYOUT),
        "several workers": lambda: (SECOND, SEEDS, [Leg(2, 3, 4), Leg(2, 3, None)]),
        "a chain of layouts": lambda: (SECOND, SEEDS, chain),
        "filters": lambda: (SECOND, filters, CHANGE_LAYOUT),
        "speed": lambda: (CLIPS, SPEED, CHANGE_LAYOUT),
        "resampled fbank": lambda: (CLIPS, {"sample_rate": 8000, **fbank, **SPEED}, CUT_AND_FINISH),
        "augmentation": lambda: (CLIPS, {"transforms": augment}, CUT_AND_FINISH),
        "random chunks": lambda: (MEETINGS, {"chunks": Chunks(7), "max_duration": 21, **SEEDS}, CHANGE_LAYOUT),
        "sliding chunks": lambda: (MEETINGS, {"chunks": Chunks(9, 8), "max_duration": 27}, CUT_AND_FINISH),
        "resampled chunks": lambda: (CLIPS, {"chunks": Chunks(0.0501), "sample_rate": 11025}, CUT_AND_FINISH),
        "turns with speed": lambda: (MEETINGS, {"max_duration": 50, **SPEED}, [Leg(1, 0, 2), Leg(1, 0, None)]),
        "mix by size": lambda: (Mix([CLIPS, SECOND]), SEEDS, CHANGE_LAYOUT),
        "mix by temperature": lambda: (Mix([CLIPS, SECOND], temperature=3), {}, CHANGE_LAYOUT),
        "mix by weight and hours": lambda: (Mix(weights, hours=0.003), filters, CHANGE_LAYOUT),
        "endless mix": lambda: (Mix(weights, endless=True), {}, [Leg(2, 2, 20), Leg(3, 0, 12), Leg(3, 0, 4)]),
        "one source a batch": lambda: (Mix(weights, one_source_per_batch=True), SEEDS, chain),
        "endless, one source a batch": lambda: (
            Mix(weights, endless=True, one_source_per_batch=True),
            {},
            [Leg(2, 2, 20), Leg(3, 0, 12)],
        ),
        "no index": lambda: (SIX_TARS, {**SEEDS, **SPEED, **limits}, [Leg(1, 0, 5), Leg(1, 0, None)]),
        "no index, several workers": lambda: (SIX_TARS, SEEDS, [Leg(2, 2, 3), Leg(2, 2, None)]),
        # The number of shards that a filter is tried on has a floor, a ceiling, and a rule in between.
        "fewest probes": lambda: (large(40, 7000), {"keep": not_speaker_1}, probed),
        "probes by size": lambda: (large(80, 3000), limits, probed),
        "most probes": lambda: (large(300, 100), filters, probed),
    }


def make_loader(source, options, workers=0):
    return streamload.Loader(streamload.ShardDataset(source, **{"max_duration": 0.3, "seed": 11} | options), workers)


def first_state(source, options):
    """That of a run which is about to begin. A later release that loads it must plan as the released one did."""
    loader = make_loader(source, options)
    loader.set_epoch(3)
    return loader.state_dict()


def run_leg(source, options, leg, state):
    """What each rank delivers and counts, and the state that it saves. Without a state, it starts at epoch 3."""
    ranks = []
    for rank in range(leg.ranks):
        place = {"rank": rank, "world_size": leg.ranks}
        loader = make_loader(source, options | (leg.limits or {}) | place, leg.workers)
        loader.load_state_dict(state) if state else loader.set_epoch(3)
        batches = [describe(batch) for batch in itertools.islice(loader, leg.steps)]
        counts = {name: loader.stats()[name] for name in ("batches", "samples", "filtered", "fillers")}
        ranks.append({"batches": batches, "counts": counts, "state": loader.state_dict()})
    return json.loads(json.dumps(ranks))


def read_recorded(file):
    """The recordings name sets by a stand-in for the checkout's path."""
    return json.loads(file.read_text().replace('"FIXTURES/', f'"{V1.parent}/').replace('"V2/', f'"{V1.parent}/v2/'))


def recorded_runs(folder):
    """By scenario, each leg's outcome on each rank. The signed sums of the batches lie in a file of their own."""
    runs = {}
    for file in sorted(folder.glob("*runs.json")):
        runs |= read_recorded(file)
    for name, sums in read_recorded(folder / "signed_sums.json").items():
        for batch, signed in zip(batches_of(runs[name]), sums, strict=True):
            batch["signed"] = signed
    return runs


def batches_of(legs):
    return [batch for ranks in legs for rank in ranks for batch in rank["batches"]]


def assert_as_recorded(ranks, recorded):
    assert any(rank["batches"] for rank in recorded)
    for got, expected in zip(ranks, recorded, strict=True):
        assert (got["batches"], got["counts"]) == (list(map(with_tolerance, expected["batches"])), expected["counts"])
        assert all(got["state"][key] == expected["state"][key] for key in ("epoch", "step"))


def with_tolerance(batch):
    """A signed sum may be near zero, so its tolerance follows the level too."""
    signed = [pytest.approx(total, abs=1e-4 * level) for total, level in zip(batch["signed"], batch["levels"])]
    return batch | {"levels": pytest.approx(batch["levels"], rel=1e-4), "signed": signed}


def describe(batch):
    """A batch as JSON. A tensor of floats is its shape, and two weighted sums: of its magnitudes and of its values."""
    plain, levels, signed = {}, [], []
    for key, value in batch.items():
        if key in ("audio", "features", "clean", "prompt"):
            plain[key] = list(value.shape)
            values = value.numpy().astype(np.float64).ravel()
            weights = 1 + np.arange(len(values)) % 7
            levels.append(float(f"{np.abs(values) @ weights:.7g}"))
            signed.append(float(f"{values @ weights:.7g}"))
        elif key == "meta":
            labels = json.dumps(value).replace(str(V1), "").replace(str(V1.parent), "")
            plain[key] = zlib.crc32(labels.encode())
        else:
            plain[key] = value.tolist() if hasattr(value, "tolist") else value
    return plain | {"levels": levels, "signed": signed}


def large_set(folder, shards, rows, labels_in_order=True):
    """A set of format 1 with many rows, each of which is one of the samples of `SECOND`'s first tar.

    It is written by hand from the format's description, so that it stays the same whatever the package writes.
    Without `labels_in_order`, rows share their labels, and the filters find about half of those damaged.
    """
    manifest = json.loads((SECOND / "manifest.json").read_text())
    model = manifest["shards"][0]
    index = (SECOND / model["index"]).read_bytes()
    stored = np.frombuffer(index, np.uint8, 80 * model["samples"], 16).reshape(-1, 80)
    labels_at, entries = 16 + stored.size, []
    for number in range(shards):
        chosen = stored[np.arange(rows + number) ** 2 // 3 % (3 + number * 7 % (len(stored) - 2))]
        wide = chosen.view("<i8")  # columns 0 and 3 are the duration and the labels' offset
        labels, label_sizes = index[labels_at:], chosen.view("<u4")[:, 10]
        if labels_in_order:
            labels = b"".join(index[at : at + size] for at, size in zip(wide[:, 3], label_sizes))
            wide[:, 3] = labels_at + np.cumsum(label_sizes) - label_sizes
        wide[:, 3] += 16 + chosen.size - labels_at
        head = struct.pack("<4sIQ", b"SLIX", 1, len(chosen)) + chosen.tobytes()
        (folder / f"{number}.idx").write_bytes(head + labels)
        micros = np.sort(wide[:, 0])
        entries.append(
            model
            | {"tar": str(SECOND / model["tar"]), "index": f"{number}.idx", "index_crc": zlib.crc32(head)}
            | {"samples": len(chosen), "micros": int(micros.sum()), "audio_bytes": int(micros.sum()) // 100}
            | {"quantiles": micros[np.arange(17) * (len(micros) - 1) // 16].tolist()}
        )
    (folder / "manifest.json").write_text(json.dumps(manifest | {"shards": entries}))
    return folder
