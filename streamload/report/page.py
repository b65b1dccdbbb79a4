"""`show`: gathers what a page says of a set or a dataset, and fills the template with it."""

import functools
import html
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
import numpy as np

from streamload.hashing import permutation
from streamload.limits import MAX_CHARACTERS_PER_SECOND
from streamload.pipeline.sources.mix import Mix
from streamload.report.cards import SHOWN_SECONDS
from streamload.report.outliers import find_outliers
from streamload.report.scan import NO_LIMITS, Limits, Scan, in_time
from streamload.shards.reader import SetReader
from streamload.shards.survey import describe_field, sizes
from streamload.storage.location import Location, PathLike

if TYPE_CHECKING:
    from streamload.loading.dataset import ShardDataset

_MOST_BYTES = 19_000_000
_MOST_CHARACTERS = 800  # of any one label
_RANDOM_CARDS, _CARDS_OF_A_CHECK = 8, 2
_BINS = 30


@dataclass(frozen=True, repr=False)
class Page:
    """What `show` returns. It shows itself in a notebook.

    Attributes:
        html: The page, which needs no other file and no network.
        findings: What the page says, as values that JSON can hold. For a set, `flagged` lists each
            outlier's `id`, `set`, `check` and `detail`, and `checks` says how many were judged.
    """

    html: str
    findings: dict[str, Any]

    def save(self, path: PathLike) -> None:
        """Write the page to a file."""
        Path(path).expanduser().write_text(self.html, encoding="utf-8")

    def __repr__(self) -> str:
        return f"<Page of {len(self.html) / 1e6:.1f} MB; write it with .save('page.html')>"

    def _repr_html_(self) -> str:
        """A frame keeps the page's style and the notebook's apart."""
        style = "width:100%;height:80vh;min-height:600px;border:0"
        return f'<iframe sandbox style="{style}" srcdoc="{html.escape(self.html)}"></iframe>'


def show(
    source: "PathLike | Mix | ShardDataset",
    against: PathLike | Mix | None = None,
    *,
    check_all: bool = False,
    storage_options: dict[str, Any] | None = None,
) -> Page:
    """A page on which to see and hear a set, or the batches of a dataset.

    >>> show("shards/train", against="shards/test").save("train.html")

    Args:
        source: A set or a `Mix` gives totals, plots, random samples and outliers. A `ShardDataset`
            gives its first batches, with the audio that their features were made from, and stays
            as it is.
        against: A second set. Samples whose audio or speaker is also in that set are listed.
        check_all: Judge every sample, however long that takes. Otherwise a large set is sampled, so
            that the page takes under a minute.
        storage_options: For remote storage: `timeout`, `retries`, `headers`, and fsspec's options.
    """
    if isinstance(source, str | os.PathLike | Mix):
        limits = NO_LIMITS if check_all else Limits()
        sets = _open(source, storage_options)
        other = None if against is None else Scan(_open(against, storage_options), limits)
        return _show_set(Scan(sets, limits), other)

    # Only a dataset needs torch.
    from streamload.loading.dataset import ShardDataset
    from streamload.report.batches import first_batches

    if not isinstance(source, ShardDataset):
        raise TypeError(
            f"show takes a shard set, a Mix or a ShardDataset, not a {type(source).__name__}; "
            "for a loader, pass loader.dataset"
        )
    if against is not None or check_all or storage_options:
        raise ValueError("against, check_all and storage_options are for a set, not a dataset")
    epoch = int(source.shared_epoch[0])
    batches = first_batches(source, epoch)
    cards = [batch.pop("cards") for batch in batches]
    findings = {"dataset": repr(source), "epoch": epoch, "batches": batches}
    return _fill("dataset.html", findings, cards=cards)


def _open(source: PathLike | Mix, storage_options: dict[str, Any] | None) -> list[SetReader]:
    if not isinstance(source, Mix):
        return [SetReader(Location.of(source, storage_options))]
    named = zip(source.sources, source.storage_options)
    locations = [Location.of(name, own or storage_options) for name, own in named]
    return [shards for _, shards in in_time(math.inf, SetReader, locations)]


def _show_set(scan: Scan, other: Scan | None) -> Page:
    checks, rows = find_outliers(scan, other), scan.rows
    names = [str(one.location) for one in scan.sets]
    is_timed = (rows["characters"] > 0) & (rows["seconds"] > 0)
    findings = _totals(scan) | {
        "against": other and _totals(other),
        "durations": _histogram(rows["seconds"][rows["seconds"] > 0]),
        "characters_a_second": _histogram(rows["characters"][is_timed] / rows["seconds"][is_timed]),
        "hours_by": scan.hours_by_label(),
        "shared_speakers": [
            who for who in scan.places_by_speaker if other and who in other.places_by_speaker
        ],
        "checks": {
            name: check._asdict() | {"found": len(check.found)} for name, check in checks.items()
        },
        "flagged": [
            {"id": scan.ids[at], "set": names[rows["set"][at]], "check": name, "detail": detail}
            for name, check in checks.items()
            for at, detail in check.found.items()
        ],
    }
    drawn = permutation(len(rows), "cards")[:_RANDOM_CARDS].tolist()
    examples = {name: list(check.found)[:_CARDS_OF_A_CHECK] for name, check in checks.items()}
    places = dict.fromkeys([*drawn, *(place for some in examples.values() for place in some)])
    cards = dict(in_time(scan.limits.seconds, scan.card, places))
    shown = {"cards": cards, "drawn": drawn, "examples": examples}
    return _fill("set.html", findings, found=checks, ids=scan.ids, **shown)


def _totals(scan: Scan) -> dict[str, Any]:
    sets = list(map(_describe_set, scan.sets))
    totals = {key: sum(one[key] for one in sets) for key in ("samples", "hours", "shards")}
    scanned = {"samples": len(scan.ids), "shards": len(scan.shards), "faults": scan.faults}
    return totals | {"sets": sets, "scanned": scanned, "speakers": len(scan.places_by_speaker)}


def _describe_set(shards: SetReader) -> dict[str, Any]:
    fields = {
        name: describe_field(field, shards.field_totals[name]) | {"description": str(field)}
        for name, field in shards.fields.items()
    }
    return {"location": str(shards.location), "fields": fields} | sizes(shards)


def _histogram(values: np.ndarray) -> dict[str, Any] | None:
    """Bins of a round width from 0. The last also takes the few values that lie far beyond it."""
    if not len(values):
        return None
    least, median, top, most = np.percentile(values, [0, 50, 99, 100]).tolist()
    step = _round_step(top * 1.1 / _BINS)
    bins = np.minimum(np.round(values / step, 6), _BINS - 1)  # 0.3 / 0.05 is just below 6
    counts = np.bincount(bins.astype(np.int64)).tolist()
    return {"least": least, "median": median, "most": most, "step": step, "counts": counts}


def _round_step(least: float) -> float:
    """The first of ..., 0.5, 1, 2, 5, 10, ... that is not below `least`."""
    unit = 10.0 ** math.floor(math.log10(least))
    return next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= least)


def _shortened(value: Any) -> Any:
    """Every value passes here before it is escaped. Only our own markup is left whole."""
    if hasattr(value, "__html__"):
        return value
    text = str(value)
    return text if len(text) <= _MOST_CHARACTERS else text[:_MOST_CHARACTERS] + "…"


@functools.cache
def _templates() -> jinja2.Environment:
    loader = jinja2.PackageLoader("streamload.report", "")
    templates = jinja2.Environment(
        loader=loader,
        autoescape=True,
        finalize=_shortened,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals |= {"round_step": _round_step, "densest": MAX_CHARACTERS_PER_SECOND}
    return templates


def _fill(template: str, findings: dict[str, Any], **rest: Any) -> Page:
    """If the page is too large, less of each sample is shown."""
    seconds = float(SHOWN_SECONDS)
    while True:
        text = _templates().get_template(template).render(findings, **rest, shown_seconds=seconds)
        data = text.encode(errors="replace")  # a path may hold bytes that are no UTF-8
        if len(data) <= _MOST_BYTES or seconds < 0.1:
            return Page(data.decode(), findings)
        seconds *= min(_MOST_BYTES / len(data), 0.7)
