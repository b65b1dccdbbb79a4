"""Where a pass's time went, and what it delivered."""

import warnings
from collections.abc import Iterable, Mapping

from streamload.pipeline.job import Counters

STAGES = ("plan", "read", "decode", "features", "transforms")
_COUNTS = ("batches", "fillers", "samples", "filtered", "skipped", "dropped", "left_over")
_CAUSES = {
    "plan": "planning; raise num_workers. A slow `keep` or `count_tokens` runs on every index, "
    "and `streamload relabel` filters once",
    "read": "reading; raise num_workers or buffer_mb, set cache_dir, "
    "or move the shards to a faster disk",
    "decode": "decoding; raise num_workers, or convert with --audio wav or --feature-codec float16",
    "features": "computing features; raise num_workers, "
    "or store them with `convert --features fbank`",
    "transforms": "in transforms; raise num_workers, or move the heavy ones to the GPU",
}


def report(counters: Counters, sources: Iterable[str] = ()) -> dict[str, float]:
    padded, elapsed = counters["padded_seconds"], counters["elapsed_seconds"]
    return {
        **{name: int(counters[name]) for name in _COUNTS},
        "audio_seconds": float(counters["audio_seconds"]),
        **{key: float(counters[key]) for key in (f"audio_seconds/{name}" for name in sources)},
        "padding": 1 - counters["audio_seconds"] / padded if padded else 0.0,
        "first_batch_seconds": float(counters["first_batch_seconds"]),
        "wait_seconds": float(counters["wait_seconds"]),
        "wait_share": counters["wait_seconds"] / elapsed if elapsed else 0.0,
        **{f"{stage}_seconds": float(counters[f"{stage}_seconds"]) for stage in STAGES},
    }


def bottleneck(stats: Mapping[str, float]) -> tuple[str, str]:
    """The stage that takes most of the workers' time, and a sentence on what to do about it."""
    seconds = {stage: stats[f"{stage}_seconds"] for stage in STAGES}
    stage = max(seconds, key=seconds.__getitem__)
    share = seconds[stage] / (sum(seconds.values()) or 1)
    return stage, f"the workers spend {share:.0%} of their time {_CAUSES[stage]}"


class StarvationWarning:
    """Warns once if the training loop spends much of its time waiting for batches."""

    _has_warned = False

    def check(self, counters: Counters) -> None:
        tolerable = max(2.0, 0.2 * counters["elapsed_seconds"])
        if self._has_warned or counters["batches"] < 20 or counters["wait_seconds"] <= tolerable:
            return
        self._has_warned, stats = True, report(counters)
        warnings.warn(
            f"the training loop waits for data {stats['wait_share']:.0%} of its time: "
            f"{bottleneck(stats)[1]}",
            stacklevel=4,
        )
