"""The chart of the speed suite: the training recipes first, then plain loading."""

import math

from matplotlib.figure import Figure

from benchmarks.workloads import LOADERS, PLAIN, RECIPES

_COLUMNS = 4


def draw(rows, path):
    speeds = {(row["Workload"], row["Loader"]): row["x real time"] for row in rows}
    groups = {
        heading: titles
        for heading, group in (("Training recipes", RECIPES), ("Loading alone", PLAIN))
        if (titles := [workload.title for workload in group.values() if (workload.title, "streamload") in speeds])
    }
    if not groups:
        return
    columns = [min(_COLUMNS, len(titles)) for titles in groups.values()]
    lines = [math.ceil(len(titles) / count) for titles, count in zip(groups.values(), columns)]
    figure = Figure(figsize=(10, 1.35 * sum(lines) + 0.9), layout="constrained")
    parts = figure.subfigures(len(groups), 1, squeeze=False, height_ratios=[count + 0.2 for count in lines])[:, 0]
    for part, (heading, titles), shape in zip(parts, groups.items(), zip(lines, columns)):
        part.suptitle(heading, x=0.005, ha="left", fontsize=11, fontweight="bold")
        panels = part.subplots(*shape, sharey=True, squeeze=False).ravel()
        for axes, title in zip(panels, titles):
            _panel(axes, title, [speeds[title, loader] for loader in LOADERS.values()])
        for axes in panels[len(titles) :]:
            axes.set_visible(False)
    figure.supxlabel("Multiples of real time with two workers. Each panel has its own scale.", fontsize=9)
    figure.savefig(path, dpi=120)


def _panel(axes, title, values):
    bars = axes.barh(list(LOADERS.values()), values, color=["#b9bec6", "#b9bec6", "#3b6ea5"])
    axes.bar_label(bars, [f"{value:,.0f}" for value in values], padding=3, fontsize=9)
    axes.set(xlim=(0, 1.4 * max(values)), xticks=[])
    axes.set_title(title, loc="left", fontsize=10)
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
