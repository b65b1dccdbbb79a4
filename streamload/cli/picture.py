"""The picture of `streamload inspect`."""

import textwrap
import warnings
from typing import Any

import numpy as np

from streamload.audio.features.fbank import Fbank
from streamload.errors import require
from streamload.hashing import mix
from streamload.sampling.batching.batchers import DurationBatcher
from streamload.sampling.batching.budget import Budget
from streamload.sampling.batching.ordering import Ordering
from streamload.sampling.layout import WINDOW_BATCHES
from streamload.sampling.order.items import IDENTITY, KEY, LENGTH, NO_ITEMS
from streamload.shards.format.fields import FEATURES, AudioField
from streamload.shards.reader import spread
from streamload.shards.survey import Sample
from streamload.units import MICROS

_BLUE, _ORANGE = "#3b6ea5", "#e8a33d"


def draw(durations: np.ndarray, samples: list[Sample], max_duration: float, path: str) -> None:
    if not durations.any():
        raise ValueError("the samples have no duration, so there is nothing to draw")
    size = 11, 3.2 + 2.1 * len(samples)
    figure = require("matplotlib.figure", "plot").Figure(figsize=size, layout="constrained")
    grid = figure.add_gridspec(1 + len(samples), 2, height_ratios=[1.6] + [1] * len(samples))
    axes = figure.add_subplot(grid[0, 0], title="Durations", xlabel="seconds", ylabel="samples")
    axes.hist(durations, 40, color=_BLUE)
    axes = figure.add_subplot(grid[0, 1], xlabel="seconds", ylabel="item")
    _draw_batch(axes, durations, max_duration)
    for at, sample in enumerate(samples, 1):
        _draw_sample(figure.add_subplot(grid[at, :], ylabel="mel bin"), sample)
    figure.axes[-1].set_xlabel("seconds")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(path, dpi=110)


def _draw_batch(axes: Any, durations: np.ndarray, max_duration: float) -> None:
    """The middle batch of a window like those that the loader plans."""
    window = spread(durations, max(int(WINDOW_BATCHES * max_duration / durations.mean()), 1))
    items = np.zeros((len(window), NO_ITEMS.shape[1]), np.int64)
    items[:, LENGTH], items[:, KEY] = window * MICROS, mix(np.arange(len(window))) >> np.uint64(32)
    items[:, IDENTITY] = np.arange(len(window))
    batches = DurationBatcher(items, Budget(max_duration), Ordering(shuffle=True)).batches()
    seconds = np.sort(batches[len(batches) // 2][:, LENGTH]) / MICROS
    rows, longest = range(len(seconds)), seconds[-1]
    axes.barh(rows, seconds, 1, color=_BLUE, label="audio")
    axes.barh(rows, longest - seconds, 1, left=seconds, color=_ORANGE, label="padding")
    padding = 1 - seconds.mean() / longest
    axes.set_title(f"A batch of up to {max_duration:g} s: {padding:.1%} padding")
    axes.legend(loc="lower left")


def _draw_sample(axes: Any, sample: Sample) -> None:
    # Features if there are any, else the first field that has a rate.
    found = sample.fields()
    drawable = [name for name in (FEATURES, *found) if name in found and found[name]["rate"]]
    features = np.zeros((1, 1))
    if drawable and isinstance(sample.shard.fields[name := drawable[0]], AudioField):
        features = Fbank()(sample.load(name).mean(axis=1), found[name]["rate"])
    elif drawable:
        features = sample.load(name).reshape(found[name]["shape"][0], -1)
    extent = (0, max(sample.micros / MICROS, 0.01), 0, features.shape[1])
    image = features.T.astype(np.float32)
    axes.imshow(image, origin="lower", aspect="auto", extent=extent, cmap="magma")
    title = " ".join(f"{sample.label.id}: {sample.label.text}".split())
    axes.set_title(textwrap.fill(title, 115, max_lines=2), loc="left", fontsize=9, parse_math=False)
