import time
import warnings
from typing import Annotated, Any

from typer import Option

import streamload
from streamload.cli import common

_GOOD_ENOUGH = 0.9  # of the best throughput
_REBUILD = "To build that, install a C compiler and Python's headers, then reinstall streamload"
_IMPLEMENTATIONS = {
    "avx2": "the compiled kernel, with AVX2",
    "baseline": "the compiled kernel, without AVX2",
    "numpy": f"numpy, which is several times slower than the compiled kernel. {_REBUILD}",
    "miniaudio": f"miniaudio, which takes twice as long as the compiled kernel. {_REBUILD}",
    "libopus": "libopus",
    "libsndfile": "libsndfile, which is several times slower than libopus. To get that, run "
    "`pip install av`",
}


def bench(
    shards: common.SetArgument,
    max_duration: common.MaxDuration = 600,
    workers: Annotated[
        str | None, Option(metavar="N,N,...", help="Default: 1, 2, 4, ... up to the cores.")
    ] = None,
    seconds: Annotated[float, Option(min=0.1, help="How long to run each count at most.")] = 10,
    features: Annotated[
        str | None, Option(metavar="NAME", help=f"Compute features: {common.FEATURES}.")
    ] = None,
    sample_rate: common.SampleRate = None,
    storage_options: common.StorageOptions = None,
    json: common.Json = False,
) -> None:
    """Time the loader on your data and storage for each number of workers."""
    from streamload.audio.codecs import decode, libopus
    from streamload.audio.features.filterbank import IMPLEMENTATION
    from streamload.checks import check_choice
    from streamload.converting.convert import FEATURE_PRESETS
    from streamload.converting.parallel import usable_cores
    from streamload.loading.stats import bottleneck

    cores = usable_cores()
    counts = [1 << power for power in range(min(cores, 32).bit_length())]
    if workers:
        counts = sorted(int(text) if text.strip().isdecimal() else 0 for text in workers.split(","))
    if 0 in counts:
        raise ValueError(
            f"--workers takes positive numbers with commas between them, not {workers!r}"
        )
    if features:
        check_choice("--features", features, FEATURE_PRESETS)
    dataset = streamload.ShardDataset(
        shards,
        max_duration=max_duration,
        features=FEATURE_PRESETS[features] if features else None,
        sample_rate=sample_rate,
        channel="mix",
        storage_options=common.parse_storage(storage_options),
    )
    runs: list[dict[str, Any]] = []
    if not json:
        common.say("Workers  x real time  Batches/s  First batch  Bottleneck")
    # Each count has its own epoch, so few reads come from the one before.
    for epoch, count in enumerate(counts):
        run = _time(dataset, count, epoch, seconds)
        runs.append(run | {"bottleneck": bottleneck(run["stats"])[0]})
        if not json:
            speed = f"{run['x_realtime']:11,.0f}  {run['batches_per_second']:9.1f}"
            first_batch = run["stats"]["first_batch_seconds"]
            common.say(f"{count:7}  {speed}  {first_batch:9.2f} s  {runs[-1]['bottleneck']}")
    best = max(run["x_realtime"] for run in runs)
    choice = next(run for run in runs if run["x_realtime"] >= _GOOD_ENOUGH * best)
    stage, advice = bottleneck(choice["stats"])
    recommendation = (
        f"Use num_workers={choice['workers']}: "
        f"it feeds steps of {1 / choice['batches_per_second']:.3f} s or longer, "
        f"and this machine has {cores} cores for all its ranks. To go faster: {advice}."
    )
    decoders = {
        "FLAC": decode.FLAC_DECODER,
        "Opus": "libopus" if libopus.library() else "libsndfile",
    }
    if json:
        facts = {
            "runs": runs,
            "workers": choice["workers"],
            "bottleneck": stage,
            "decoders": decoders,
        }
        common.say_json(facts | {"advice": recommendation, "mel_implementation": IMPLEMENTATION})
    else:
        common.say(f"\n{recommendation}")
        common.say(f"Fbank and Mel use {_IMPLEMENTATIONS[IMPLEMENTATION]}.")
        for codec, decoder in decoders.items():
            common.say(f"{codec} is decoded by {_IMPLEMENTATIONS[decoder]}.")


def _time(dataset: Any, workers: int, epoch: int, seconds: float) -> dict[str, Any]:
    loader = streamload.Loader(dataset, workers)
    loader.set_epoch(epoch)
    began = time.perf_counter()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the training loop waits|This DataLoader will create")
        for _ in loader:
            elapsed = time.perf_counter() - began
            if elapsed > seconds:
                break
    stats = loader.stats()
    if not stats["batches"]:
        raise ValueError("the shards gave no batch to time")
    speeds = {
        "x_realtime": stats["audio_seconds"] / elapsed,
        "batches_per_second": stats["batches"] / elapsed,
    }
    return {"workers": workers, **speeds, "stats": stats}
