"""Very large shard sets that take little room: many indexes over one tar."""

import json
import os
import shutil

import msgspec
import numpy as np

import streamload
from benchmarks import corpus
from streamload.shards import manifest
from streamload.shards.index import pack_index
from streamload.shards.shardset import ShardSet
from streamload.storage.files import Storage

_SHARD_HOURS = 8  # about 500 MB of FLAC, as `convert` makes for a large corpus
_DISTINCT = 400  # indexes; larger sets name them again


def scaled(args, hours):
    """A set of about `hours`, in whole shards. Each index draws its rows from the samples of one real tar."""
    folder = corpus.build(args)
    base, out = folder / "one-tar", folder / f"scaled-{hours}"
    if not (base / "entries.json").exists():
        streamload.convert(folder / "manifest.jsonl", base, shard_size=1e6)
        (base / "entries.json").write_bytes(msgspec.json.encode(list(_draw_indexes(base))))
    entries = [manifest.Shard(**entry) for entry in json.loads((base / "entries.json").read_text())]
    shards = [entries[at % len(entries)] for at in range(round(hours / _SHARD_HOURS))]
    Storage().write(str(out / manifest.NAME), manifest.encode_manifest(shards, None))
    return out


def _draw_indexes(base):
    source, rng = ShardSet(base, Storage()), np.random.default_rng(0)
    rows = source.rows(0)
    labels = [msgspec.json.encode(label) + b"\n" for label in source.labels(0, rows)]
    count = round(_SHARD_HOURS * 3600e6 / rows["micros"].mean())
    for number in range(_DISTINCT):
        chosen = np.sort(rng.choice(len(rows), count, replace=count > len(rows)))
        packed, path = pack_index(rows[chosen], [labels[at] for at in chosen]), base / f"drawn-{number}.idx"
        path.write_bytes(packed.data)
        yield manifest.describe(source.shard(0).tar, str(path), packed, None, None)


def repeated(source, times):
    """A set that holds each shard of `source` several times, as hard links under new names."""
    shards, out, entries = ShardSet(source, Storage()), source.with_name(f"{source.name}-x{times}"), []
    shutil.rmtree(out, ignore_errors=True)
    out.mkdir()
    for number in range(times * len(shards)):
        entry = shards.shard(number % len(shards))
        for name in ("tar", "index"):
            os.link(getattr(entry, name), out / f"{number}.{name}")
            setattr(entry, name, f"{number}.{name}")
        entries.append(entry)
    (out / manifest.NAME).write_bytes(manifest.encode_manifest(entries, None))
    return out
