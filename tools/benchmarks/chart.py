"""The chart of the speed suite: the training recipes first, then plain loading."""

import math

from matplotlib.figure import Figure

from benchmarks.workloads import PLAIN, RECIPES

_LOADERS = {"lhotse": "Lhotse", "webdataset": "WebDataset", "streamload": "streamload"}
_COLUMNS = 3


def draw(rows, path):
    speeds = {(row["Workload"], row["Loader"]): row["x real time"] for row in rows}
    groups = {
        heading: names
        for heading, group in (("Training recipes", RECIPES), ("Loading alone", PLAIN))
        if (names := {name: workload.title for name, workload in group.items() if (name, "streamload") in speeds})
    }
    if not groups:
        return
    columns = [_COLUMNS if len(names) > _COLUMNS + 1 else len(names) for names in groups.values()]
    lines = [math.ceil(len(names) / count) for names, count in zip(groups.values(), columns)]
    figure = Figure(figsize=(10, 1.35 * sum(lines) + 0.9), layout="constrained")
    parts = figure.subfigures(len(groups), 1, squeeze=False, height_ratios=[count + 0.2 for count in lines])[:, 0]
    for part, (heading, names), shape in zip(parts, groups.items(), zip(lines, columns)):
        part.suptitle(heading, x=0.005, ha="left", fontsize=11, fontweight="bold")
        panels = part.subplots(*shape, sharey=True, squeeze=False).ravel()
        for axes, (name, title) in zip(panels, names.items()):
            _panel(axes, title, [speeds[name, loader] for loader in _LOADERS])
        for axes in panels[len(names) :]:
            axes.set_visible(False)
    figure.supxlabel("Multiples of real time with two workers. Each panel has its own scale.", fontsize=9)
    figure.savefig(path, dpi=120)


def _panel(axes, title, values):
    bars = axes.barh(list(_LOADERS.values()), values, color=["#b9bec6", "#b9bec6", "#3b6ea5"])
    axes.bar_label(bars, [f"{value:,.0f}" for value in values], padding=3, fontsize=9)
    axes.set(xlim=(0, 1.4 * max(values)), xticks=[])
    axes.set_title(title, loc="left", fontsize=10)
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
