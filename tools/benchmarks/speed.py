"""Throughput beside the peers, and as a share of the limit that the workload's arithmetic sets."""

import importlib
import math

from benchmarks import corpus
from benchmarks.timing import drain, interleaved, isolated, set_cached
from benchmarks.workloads import LOADERS, WORKLOADS


def run(args):
    for name in args.only or WORKLOADS:
        if not (args.manifest and name == "short"):
            yield from _compare(name, args)


def _compare(name, args):
    workload = WORKLOADS[name]
    folder, banks = corpus.build(args, workload.corpus), corpus.build_banks(args.work)
    sets = {"streamload": corpus.shards(folder, workload.stored)}
    sets |= {peer: isolated(_peer_shards, peer, folder, workload.stored, with_torch=True) for peer in workload.peers}
    if not args.repeats:
        return
    trials = {loader: (_epoch, loader, shards, workload, banks) for loader, shards in sets.items()}
    sets["limits"], trials["limits"] = sets["streamload"], (_limits, sets["streamload"], workload, banks)
    results = interleaved(trials, args.repeats, lambda trial: set_cached(sets[trial], workload.warm), with_torch=True)
    limits = results.pop("limits")
    check_equal_work(name, results, corpus.rows(folder))
    for loader, result in results.items():
        faster_peer = max((results[peer]["speed"] for peer in workload.peers), default=None)
        yield {
            "Workload": workload.title,
            "Loader": LOADERS[loader],
            "x real time": result["speed"],
            "x real time a core": result["core_speed"],
            "x the faster peer": result["speed"] / faster_peer if faster_peer and loader == "streamload" else None,
            "% of limit": 100 * result["speed"] / limits["speed"],
            "First batch, s": result["first"],
            "Padding, %": 100 * result["padding"],
            "Worker peak, MB": result["mb"],
        }


def check_equal_work(name, results, rows):
    """Each loader must give the whole corpus. Its hours may differ a little, by rounding and by the speeds drawn."""
    hours = sum(row["duration"] for row in rows) / 3600
    for loader, result in results.items():
        if result["samples"] != len(rows) or not math.isclose(result["hours"], hours, rel_tol=0.05):
            raise SystemExit(
                f"{name}: {loader} gave {result['samples']} samples and {result['hours']:.2f} h, but the corpus has "
                f"{len(rows)} and {hours:.2f} h; use an empty work folder"
            )


# These run in processes of their own, and each imports only the library that it measures.


def _peer_shards(peer, folder, stored):
    return importlib.import_module("benchmarks.peers").shards(peer, folder, stored)


def _epoch(loader, shards, workload, banks):
    return drain(*importlib.import_module(f"benchmarks.with_{loader}").pipeline(shards, workload, banks))


def _limits(shards, workload, banks):
    return importlib.import_module("benchmarks.limits").measure(shards, workload, banks)
