"""Very large shard sets that take little room: many indexes over one tar."""

import os
import shutil

import msgspec
import numpy as np

import streamload
from benchmarks import corpus
from streamload.loading.state.progress import Progress
from streamload.sampling.layout import Layout
from streamload.sampling.resume.history import Stage
from streamload.shards.format import manifest
from streamload.shards.reader import SetReader
from streamload.storage.location import Location

_SHARD_HOURS = 8  # about 500 MB of FLAC, as `convert` makes for a large corpus
_DISTINCT = 400  # indexes; larger sets name them again


def scaled(args, hours):
    """A set of about `hours`, in whole shards. Each index draws its rows from the samples of one real tar."""
    entries, out = _entries(args), corpus.build(args) / f"scaled-{hours}"
    shards = [entries[at % len(entries)] for at in range(round(hours / _SHARD_HOURS))]
    Location.of(out / manifest.NAME).write(manifest.encode_manifest(shards, None))
    return out


def many_sets(args, count):
    """Sets of three shards, or 24 h, of which no two are the same."""
    entries, rng = _entries(args), np.random.default_rng(0)
    folders = [corpus.build(args) / "many" / str(number) for number in range(count)]
    for folder in folders:
        shards = [entries[at] for at in rng.choice(len(entries), 3, replace=False)]
        Location.of(folder / manifest.NAME).write(manifest.encode_manifest(shards, None))
    return folders


def _entries(args):
    folder = corpus.build(args)
    base = folder / "one-tar"
    if not (base / "entries.json").exists():
        streamload.convert(folder / "manifest.jsonl", base, shard_size=1e6)
        (base / "entries.json").write_bytes(msgspec.json.encode(list(_draw_indexes(base))))
    return msgspec.json.decode((base / "entries.json").read_bytes(), type=list[manifest.Shard])


def _draw_indexes(base):
    shard, rng = SetReader(Location.of(base)).shard(0), np.random.default_rng(0)
    rows = shard.index.rows
    labels = [msgspec.json.encode(label) + b"\n" for label in shard.labels()]
    count = round(_SHARD_HOURS * 3600e6 / rows["micros"].mean())
    for number in range(_DISTINCT):
        # Equal neighbours would pass for segments of one recording.
        passes = -(-count // len(rows))
        chosen = np.sort(rng.choice(passes * len(rows), count, replace=False)) % len(rows)
        index, path = shard.index.select(chosen), base / f"drawn-{number}.idx"
        data, crc = index.encode([labels[at] for at in chosen])
        path.write_bytes(data)
        yield manifest.describe(shard.tar.location.url, str(path), index, crc)


def repeated(source, times):
    """A set that holds each shard of `source` several times, as hard links under new names."""
    shards, out, entries = SetReader(Location.of(source)), source.with_name(f"{source.name}-x{times}"), []
    shutil.rmtree(out, ignore_errors=True)
    out.mkdir()
    for number in range(times * len(shards)):
        entry = shards.shard(number % len(shards)).entry
        for name in ("tar", "index"):
            os.link(source / getattr(entry, name), out / f"{number}.{name}")
            setattr(entry, name, f"{number}.{name}")
        entries.append(entry)
    (out / manifest.NAME).write_bytes(manifest.encode_manifest(entries, None))
    return out


def state_after(loader, legs):
    """The state of a run that took each leg's steps on its ranks and workers, without running it."""
    dataset = loader.dataset.state_fingerprint()
    progress, sampling = Progress.from_state(loader.state_dict(), dataset), loader.dataset.pipeline.options.sampling
    stages = [
        Stage(Layout(ranks, workers, sampling.budget, sampling.buffer_mb), steps) for ranks, workers, steps in legs
    ]
    progress.place = msgspec.structs.replace(progress.place, stages=tuple(stages))
    return progress.to_state(dataset)
