"""The chart of the speed suite."""

from matplotlib.figure import Figure

_TITLES = {
    "flac": "FLAC",
    "wav": "WAV",
    "lilcom": "lilcom features",
    "fbank": "FLAC to fbank",
    "short": "FLAC, 0.5-3 s",
}
_LOADERS = {"lhotse": "Lhotse", "webdataset": "WebDataset", "streamload": "streamload"}


def draw(rows, path):
    speeds = {(row["Workload"], row["Loader"]): row["x real time"] for row in rows}
    names = [name for name in _TITLES if (name, "streamload") in speeds]
    if not names:
        return
    figure = Figure(figsize=(10, 2), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(names), sharey=True, squeeze=False)[0], names):
        values = [speeds[name, loader] for loader in _LOADERS]
        bars = axes.barh(list(_LOADERS.values()), values, color=["#b9bec6", "#b9bec6", "#3b6ea5"])
        axes.bar_label(bars, [f"{value:,.0f}" for value in values], padding=3, fontsize=9)
        axes.set(xlim=(0, 1.5 * max(values)), xticks=[])
        axes.set_title(_TITLES[name], loc="left", fontsize=10)
        axes.tick_params(length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel("Multiples of real time with two workers. Each panel has its own scale.", fontsize=9)
    figure.savefig(path, dpi=120)
