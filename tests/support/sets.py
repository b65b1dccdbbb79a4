"""Generated corpora and shard sets, and loaders over them."""

import hashlib
import json
from pathlib import Path

import numpy as np
import soundfile
import torch

import streamload

ROOT = Path(__file__).resolve().parents[2]
RATE = 16000


def signal(name, seconds, rate=RATE):
    """The audio of a generated sample: noise on the 16-bit grid that only this id has."""
    rng = np.random.default_rng(list(name.encode()))
    return (rng.integers(-3000, 3000, round(seconds * rate)) / 32768).astype(np.float32)


def write_manifest(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def make_corpus(folder, durations, prefix="utt", suffix="wav", rate=RATE):
    """Audio files `<prefix><n>` of `signal`, and their manifest."""
    folder.mkdir(parents=True, exist_ok=True)
    rows = []
    for number, seconds in enumerate(durations):
        name = f"{prefix}{number:04d}"
        soundfile.write(folder / f"{name}.{suffix}", signal(name, seconds, rate), rate, "PCM_16")
        text = " ".join(["word"] * (1 + number % 7))
        rows.append({"id": name, "audio_filepath": f"{name}.{suffix}", "text": text, "speaker": f"s{number % 5}"})
    return write_manifest(folder / "manifest.jsonl", rows)


def make_shards(folder, durations, prefix="utt", suffix="wav", rate=RATE, **options):
    manifest = make_corpus(folder / "corpus", durations, prefix, suffix, rate)
    streamload.convert(manifest, folder / "shards", **{"shard_size": 0.5, "jobs": 1, **options})
    return folder / "shards"


def lengths(count, low=0.1, high=1.0, seed=0):
    return np.random.default_rng(seed).uniform(low, high, count).round(3).tolist()


def ids(batches):
    return [name for batch in batches if not batch["filler"] for name in batch["id"]]


def imprint(batch):
    """Equal only for batches that are equal bit for bit."""
    plain = {key: value.numpy().tobytes() if torch.is_tensor(value) else value for key, value in batch.items()}
    return batch["id"], hashlib.md5(repr(sorted(plain.items())).encode()).hexdigest()


def loader(source, workers=0, loader_options=None, **options):
    dataset = streamload.ShardDataset(source, **{"max_duration": 8, **options})
    return streamload.Loader(dataset, workers, **(loader_options or {}))
