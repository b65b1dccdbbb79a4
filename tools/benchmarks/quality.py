"""Padding, balance and shuffling at 600 s on 8 ranks, beside Lhotse's sampler. No audio is involved."""

import itertools
import warnings

import numpy as np

from benchmarks.corpus import BUDGET, RATE, durations
from streamload.loading.forecast import plan_epoch
from streamload.sampling import quality
from streamload.sampling.batching.budget import Budget
from streamload.sampling.order.items import ROW, SHARD
from streamload.shards.format import manifest
from streamload.shards.format.index import Entry, Index, Payload
from streamload.units import to_micros

_SAMPLES, _RANKS, _SPEAKER_RUN, _SHARD = 240_000, 8, 120, 1000  # 552 h; about 2.3 h or 150 MB a shard
_FEW_SAMPLES = 44_000  # 101 h


def run(args):
    yield from _large(args)
    yield from _small(args)


def _small(args):
    frames = (durations(_FEW_SAMPLES, "long", np.random.default_rng(0)) * RATE).astype(int)
    seconds, order = frames / RATE, np.random.default_rng(1).permutation(_FEW_SAMPLES)
    for workers in (1, 4, 8):
        epochs = _ours(args.work / "quality", frames, order, workers, 1.09)
        yield {"Sampler at 100 h": f"streamload, FLAC, {workers} x 8 workers"} | _measure(epochs, seconds)
    yield {"Sampler at 100 h": "Lhotse, shuffled manifest"} | _measure(_lhotse(seconds, order), seconds)


def _large(args):
    frames = (durations(_SAMPLES, "long", np.random.default_rng(0)) * RATE).astype(int)
    seconds, ordered = frames / RATE, np.arange(_SAMPLES)
    shuffled = np.random.default_rng(1).permutation(_SAMPLES)
    for name, order, workers, size in (
        ("streamload, FLAC, 1 worker", shuffled, 1, 1.09),
        ("streamload, FLAC, 4 workers", shuffled, 4, 1.09),
        ("streamload, WAV, 4 workers", shuffled, 4, 2),
        ("streamload, FLAC, 4 workers, shards in speaker order", ordered, 4, 1.09),
    ):
        yield {"Sampler": name} | _measure(_ours(args.work / "quality", frames, order, workers, size), seconds)
    for name, order in (("Lhotse, shuffled manifest", shuffled), ("Lhotse, manifest in speaker order", ordered)):
        yield {"Sampler": name} | _measure(_lhotse(seconds, order), seconds)
    sizes = [len(batch) for rank in _ours(args.work / "quality", frames, shuffled, 4, 1.09)[0] for batch in rank]
    full = [np.split(np.random.default_rng(epoch).permutation(_SAMPLES), np.cumsum(sizes)[:-1]) for epoch in (2, 3)]
    epochs = [[batches[rank::_RANKS] for rank in range(_RANKS)] for batches in full]
    yield {"Sampler": "A full shuffle, with the same batch sizes"} | _measure(epochs, seconds)


def _ours(folder, frames, order, workers, bytes_per_frame):
    """Two epochs, each a list of ranks, each a list of batches of sample numbers."""
    from streamload import ShardDataset

    folder.mkdir(exist_ok=True)
    shards = []
    for number, members in enumerate(order.reshape(-1, _SHARD)):
        audio = [Payload(at, int(n * bytes_per_frame), 0, n, 0, RATE, 1) for at, n in enumerate(frames[members])]
        index = Index.of([Entry(to_micros(one.frames, RATE), 0, {"audio": one}) for one in audio])
        data, crc = index.encode([b""] * _SHARD)
        (folder / f"{number}.idx").write_bytes(data)
        shards.append(manifest.describe("none.tar", f"{number}.idx", index, crc))
    (folder / manifest.NAME).write_bytes(manifest.encode_manifest(shards, None))
    dataset = ShardDataset(folder, max_duration=BUDGET)
    plans = [plan_epoch(dataset, _RANKS, workers, epoch) for epoch in (0, 1)]
    return [
        [
            [order[items[:, SHARD] * _SHARD + items[:, ROW]] for _, items in plan.all_steps(rank)]
            for rank in range(_RANKS)
        ]
        for plan in plans
    ]


def _lhotse(seconds, order):
    """30 synced buckets and a buffer of 20,000 cuts. Each rank reads its own shards, as with Shar."""
    import lhotse

    from benchmarks.peers import duration_bins

    warnings.simplefilter("ignore")
    bins, epochs = duration_bins(seconds), []
    for epoch in (0, 1):
        shards = np.random.default_rng(epoch).permutation(order.reshape(-1, _SHARD))
        epochs.append(ranks := [])
        for rank in range(_RANKS):
            cuts = [lhotse.MonoCut(str(n), 0, seconds[n], 0) for n in shards[rank::_RANKS].flatten()]
            sampler = lhotse.dataset.DynamicBucketingSampler(
                lhotse.CutSet(cuts),
                max_duration=BUDGET,
                shuffle=True,
                duration_bins=bins,
                buffer_size=20_000,
                sync_buckets=True,
                rank=0,
                world_size=1,
            )
            sampler.set_epoch(epoch)
            ranks.append([np.array([int(cut.id) for cut in batch]) for batch in sampler])
    return epochs


def _measure(epochs, seconds):
    facts = quality.epoch_quality(([seconds[batch] for batch in rank] for rank in epochs[0]), Budget(BUDGET))
    batches, steps = list(itertools.chain(*epochs[0])), facts["steps"]
    later = np.zeros(len(seconds), int)
    for number, batch in enumerate(itertools.chain(*epochs[1])):
        later[batch] = number
    again = sum((n * (n - 1)).sum() for n in (np.unique(later[batch], return_counts=True)[1] for batch in batches))
    return {
        "Padding, %": 100 * facts["padding"],
        "Useful share": facts["useful_share"],
        "Steps, most - fewest, %": 100 * np.ptp(steps) / np.mean(steps),
        "Speakers a batch": float(np.mean([len(set(batch // _SPEAKER_RUN)) for batch in batches])),
        "Pairs met again, %": 100 * again / sum(len(batch) * (len(batch) - 1) for batch in batches),
    }
