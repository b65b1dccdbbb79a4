"""What `virtual_ranks` costs on one rank: speed, a worker's memory, and a resume on other ranks.

Batches and buffers are a fraction of their usual size, so that a small corpus has several steps of 64 batches.
"""

import itertools
import json
from argparse import Namespace

import psutil

import streamload
from benchmarks import corpus
from benchmarks.generated import repeated
from benchmarks.range_server import web_server
from benchmarks.timing import cpu_seconds, drain, interleaved, set_cached, worker_peak_mb

_BUDGET, _BUFFER_MB = corpus.BUDGET / 8, 2000 / 8
_SHARD_MB = 60
_VIRTUAL = (None, 8, 64)


def run(args):
    folder = corpus.build(Namespace(**vars(args) | {"work": args.work / "virtual", "clips": args.clips // 12}))
    streamload.convert(folder / "manifest.jsonl", small := folder / "shards", audio="flac", shard_size=_SHARD_MB)
    set_cached(small, True)
    yield from _whole_epochs(repeated(small, 4), args.repeats)
    large = repeated(small, 500)  # every virtual rank has whole windows
    yield from _large_set(large)
    yield from _resume(large, args.repeats)


def _loader(source, virtual_ranks, workers=2, **options):
    options |= {"max_duration": _BUDGET, "buffer_mb": _BUFFER_MB, "virtual_ranks": virtual_ranks}
    return streamload.Loader(streamload.ShardDataset(source, **options), workers)


def _whole_epochs(source, repeats):
    """This set fits the workers' buffers. The server runs in this process, so its processor time is not counted."""
    size = sum(path.stat().st_size for path in source.iterdir())
    with web_server(source, latency=0.02) as server:
        places, marks = {"local": source, "remote": server.url}, []

        def mark(name):
            marks.append((name, len(server.requests), server.sent))

        trials = {(place, virtual): (_epoch, places[place], virtual) for place in places for virtual in _VIRTUAL}
        results = interleaved(trials, repeats, before=mark, with_torch=True)
        mark(None)
    traffic = {
        name: (after[1] - requests, after[2] - sent) for (name, requests, sent), after in itertools.pairwise(marks)
    }
    for (place, virtual), result in results.items():
        plain, (requests, sent) = results[place, None], traffic[place, virtual]
        yield {
            "Small set": place,
            "virtual_ranks": virtual,
            "Speed per core, % of none": 100 * result["core_speed"] / plain["core_speed"],
            "Speed, % of none": 100 * result["speed"] / plain["speed"],
            "Requests": requests,
            "Bytes read / corpus": sent / size,
        }


def _epoch(source, virtual_ranks):
    def real_batches():
        return (batch for batch in _loader(source, virtual_ranks) if not batch["filler"])

    return drain(real_batches, lambda batch: (batch["audio"], batch["audio_lens"]))


def _large_set(source):
    """One worker serves all virtual ranks, whose windows do not fit its buffer together.

    Its memory is counted above that of a plain worker on local shards, which holds no buffer.
    """
    with web_server(source) as server:
        places = {"local": source, "remote": server.url}
        trials = {(place, virtual): (_midway, places[place], virtual) for place in places for virtual in _VIRTUAL}
        results = interleaved(trials, 1, with_torch=True)
    for (place, virtual), result in results.items():
        yield {
            "Large set": place,
            "virtual_ranks": virtual,
            "Speed per core, % of none": 100 * result["core_speed"] / results[place, None]["core_speed"],
            "CPU of the first 64 batches, s": result["start"],
            "Worker's memory, % of buffer_mb": 100 * (result["mb"] - results["local", None]["mb"]) / _BUFFER_MB,
        }


def _midway(source, virtual_ranks):
    """The speed is that after the first step, in which every virtual rank plans a window."""
    batches = iter(_loader(source, virtual_ranks, workers=1))
    for _ in range(64):
        next(batches)
    (worker,) = psutil.Process().children()
    start = sum(worker.cpu_times()[:2])
    samples = sum(int(batch["audio_lens"].sum()) for batch in itertools.islice(batches, 3 * 64))
    cpu = sum(worker.cpu_times()[:2]) - start
    batches.close()
    return {"core_speed": samples / cpu, "start": start, "mb": worker_peak_mb()}


def _take(loader, count):
    batches = iter(loader)
    for _ in range(count):
        next(batches)
    batches.close()


def _resume(source, repeats):
    """Each run takes one step on each number of ranks in turn, and is resumed on 64."""
    histories = {"none": [64] * 6, "6": [32, 64, 16, 64, 16, 32]}
    states = {
        (virtual, changes): _state_after(source, virtual, history)
        for virtual in (None, 64)
        for changes, history in histories.items()
    }
    trials = {name: (_first_batch, source, name[0], state) for name, state in states.items()}
    for (virtual, changes), result in interleaved(trials, repeats, with_torch=True).items():
        size = len(json.dumps(states[virtual, changes]))
        yield {"virtual_ranks": virtual, "Changes of ranks": changes, "State, bytes": size} | result


def _state_after(source, virtual_ranks, history):
    state = None
    for ranks in history:
        loader = _loader(source, virtual_ranks, workers=0, rank=0, world_size=ranks)
        if state:
            loader.load_state_dict(state)
        _take(loader, (virtual_ranks or ranks) // ranks)
        state = loader.state_dict()
    return state


def _first_batch(source, virtual_ranks, state):
    loader = _loader(source, virtual_ranks, workers=0, rank=0, world_size=64)
    began = cpu_seconds()
    loader.load_state_dict(state)
    _take(loader, 1)
    return {"CPU to the first batch, s": cpu_seconds() - began}
