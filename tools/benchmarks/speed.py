"""Throughput beside the peers, and beside decoding alone."""

import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np

from benchmarks import corpus
from benchmarks.timing import interleaved, isolated, load_streamload, set_cached

# name: corpus, what is stored, features on the fly, warm page cache
WORKLOADS = {
    "flac": ("long", "flac", False, True),
    "wav": ("long", "wav", False, True),
    "lilcom": ("long", "lilcom", False, True),
    "fbank": ("long", "flac", True, True),
    "short": ("short", "flac", False, True),
    "float16": ("long", "float16", False, True),
    "flac-cold": ("long", "flac", False, False),
}


def run(args):
    from benchmarks import peers

    for name in args.only or [name for name in WORKLOADS if not (args.manifest and name == "short")]:
        profile, stored, fbank, warm = WORKLOADS[name]
        folder = corpus.build(args, profile)
        sets = {"streamload": corpus.shards(folder, stored)}
        trials = {"streamload": (load_streamload, sets["streamload"], fbank)}
        if stored != "float16":  # its peers are those of lilcom
            for peer, load in (("lhotse", peers.load_lhotse), ("webdataset", peers.load_webdataset)):
                sets[peer] = isolated(peers.shards, peer, folder, stored)
                trials[peer] = (load, sets[peer], stored, fbank)
        sets["limit"], trials["limit"] = sets["streamload"], (decoding_alone, sets["streamload"], fbank)
        results = interleaved(trials, args.repeats, lambda name, sets=sets, warm=warm: set_cached(sets[name], warm))
        limit = results.pop("limit")["speed"]
        best = max((result["speed"] for loader, result in results.items() if loader != "streamload"), default=None)
        for loader, result in results.items():
            yield {
                "Workload": name,
                "Loader": loader,
                "x real time": result["speed"],
                "x faster peer": best and result["speed"] / best,
                "% of decoding alone": 100 * result["speed"] / limit,
                "First batch, s": result["first"],
                "Padding, %": 100 * result["padding"],
                "Worker peak, MB": result["mb"],
                "Samples": int(result["samples"]),
            }


def decoding_alone(source, fbank):
    with ProcessPoolExecutor(2) as pool:
        return {"speed": sum(pool.map(_decode_for_two_seconds, [source] * 2, [fbank] * 2))}


def _decode_for_two_seconds(source, fbank):
    """The bytes are in memory, and the output buffer stays in the processor's cache."""
    from streamload import Fbank
    from streamload.audio.arrays import decode_array_into
    from streamload.audio.decode import decode_into
    from streamload.shards.reading import SetReader
    from streamload.storage.location import Location

    shards = SetReader(Location.of(source))
    shard, name = shards.shard(0), "features" if shards.features else "audio"
    rows = shard.index.rows[:200]
    payloads = [shard.read(name, shard.index.payload(name, row)) for row in range(len(rows))]
    sizes = shard.index.payloads(name)["frames"][:200].tolist()
    out, extract = np.empty((max(sizes), 80) if shards.features else max(sizes), np.float32), Fbank()
    features = np.empty((max(sizes) // 160 + 1, 80), np.float32)
    np.empty(30 << 20, np.uint8)  # as in any process that has run a while, malloc now keeps the blocks that it frees
    began, seconds = time.perf_counter(), 0.0
    while time.perf_counter() - began < 2:
        for payload, size in zip(payloads, sizes):
            if shards.features:
                decode_array_into(payload, out[:size])
            else:
                decode_into(payload, 0, out[:size])
            if fbank:
                extract.compute_into(features[: extract.num_frames(size, corpus.RATE)], out[:size], corpus.RATE)
        seconds += rows["micros"].sum() / 1e6
    return seconds / (time.perf_counter() - began)
