"""FLAC to fbank from a corpus where it lies, beside the converted set and the peers, and the time to index it."""

import importlib
import shutil
import sys
import time

import streamload
from benchmarks import corpus, timing
from benchmarks.speed import check_equal_work
from benchmarks.timing import drain, interleaved, set_cached
from benchmarks.workloads import WORKLOADS

_OPEN_SECONDS = 0.005
_PEERS = ("Lhotse, loose files", "datasets, mapped", "datasets, streaming")


def run(args):
    folder = corpus.build(args)
    cuts, arrow, parquet = timing.isolated(_peers_files, folder, with_torch=True)
    sources = {"loose files": folder / "manifest.jsonl", "Snappy parquet": parquet, "Arrow": arrow}
    sets = {name: folder / f"index-{source.stem}" for name, source in sources.items()}
    for name, out in sets.items():
        if not (out / "manifest.json").exists():
            streamload.index(sources[name], out)
    converted = corpus.shards(folder, "flac")
    if not args.repeats:
        return
    for files in (folder / "audio", arrow, parquet, converted):
        set_cached(files, True)

    trials = {
        "streamload, converted": (_epoch, "streamload", "pipeline", converted, None),
        **{f"streamload, {name}": (_epoch, "streamload", "pipeline", out, None) for name, out in sets.items()},
        "streamload, loose files, 5 ms an open": (_slow_epoch, sets["loose files"], folder),
        _PEERS[0]: (_epoch, "lhotse", "loose_files", cuts),
        _PEERS[1]: (_epoch, "datasets", "mapped", arrow),
        _PEERS[2]: (_epoch, "datasets", "streaming", parquet),
    }
    results = interleaved(trials, args.repeats, with_torch=True)
    check_equal_work("in_place", results, corpus.rows(folder))
    fastest_peer = max(results[peer]["speed"] for peer in _PEERS)
    for name, result in results.items():
        yield {
            "Loader": name,
            "x real time": result["speed"],
            "x real time a core": result["core_speed"],
            "% of converted": 100 * result["speed"] / results["streamload, converted"]["speed"],
            "x fastest peer": result["speed"] / fastest_peer,
            "First batch, s": result["first"],
            "Padding, %": 100 * result["padding"],
            "Worker peak, MB": result["mb"],
        }
    yield from _compare_writing(sources, folder / "scratch", args.repeats)


def _compare_writing(sources, out, repeats):
    for name, source in sources.items():
        trials = {command: (_write, command, source, out) for command in ("index", "convert")}
        results = interleaved(trials, repeats, lambda _: shutil.rmtree(out, ignore_errors=True))
        index, convert = (result["seconds"] for result in results.values())
        yield {"Corpus": name, "index, s": index, "convert, s": convert, "index / convert": index / convert}
    shutil.rmtree(out)


# These run in processes of their own, and each imports only the library that it measures.


def _peers_files(folder):
    from benchmarks import peers, with_datasets

    return peers.loose_cuts(folder), *with_datasets.write(folder)


def _epoch(library, pipeline, source, *banks):
    make = getattr(importlib.import_module(f"benchmarks.with_{library}"), pipeline)
    return drain(*make(source, WORKLOADS["fbank"], *banks))


def _slow_epoch(shards, folder):
    """Each open of one of the corpus's files waits, as on a network file system. Forked workers inherit the hook."""
    slow = {row["audio_filepath"] for row in corpus.rows(folder)}
    sys.addaudithook(lambda event, details: event == "open" and details[0] in slow and time.sleep(_OPEN_SECONDS))
    figures = _epoch("streamload", "pipeline", shards, None)
    slow.clear()  # since a hook cannot be removed
    return figures


def _write(command, source, out):
    write, began = getattr(streamload, command), time.perf_counter()
    write(source, out, jobs=2)
    return {"seconds": time.perf_counter() - began}
