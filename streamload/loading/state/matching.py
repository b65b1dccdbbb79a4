"""Whether a saved state belongs to a dataset, and how their mixes differ."""

from typing import Any

from msgspec.structs import asdict, replace

from streamload.errors import DataError
from streamload.loading.state.saved import Fingerprint, State
from streamload.pipeline.sources.known_sources import KnownSources, number_sources
from streamload.sampling.resume.history import MixSettings


def check_same_run(state: State, dataset: Fingerprint) -> None:
    identity, data, remedy = state.identity, dataset.identity["data"], ""
    known = {source.fingerprint for source in state.known_sources}
    if any(source.fingerprint in known for source in dataset.known_sources):
        identity = identity | {"data": data}
    elif not known and len(dataset.known_sources) > 1 and identity.get("data") != data:
        # Version 1 has one fingerprint for all its sources.
        remedy = (
            ". To add, remove or reorder sources, first load this state of an earlier release "
            "with the sources that it had, and save it again"
        )
    if changes := _changes(identity, dataset.identity):
        raise _of_another_run(changes, remedy)
    changes = _changes(state.options, dataset.options)
    if changes and state.stages:
        raise _of_another_run(changes)
    if changes and state.history.past:
        raise _of_another_run(
            changes,
            ". These must stay while a source has yet to give samples that a change of the mix "
            "passed over; an epoch without that source in the Mix ends this",
        )


def in_run_numbers(known: KnownSources, dataset: Fingerprint) -> tuple[KnownSources, MixSettings]:
    """A run's known sources with the dataset's among them, and its mix in their numbers."""
    if not dataset.known_sources:
        return known, dataset.mix
    known, numbers = number_sources(known, dataset.known_sources)
    weights = dict(zip(numbers, dataset.mix.weights))
    return known, replace(dataset.mix, weights=tuple(map(weights.get, range(max(numbers) + 1))))


def describe_steering(old: MixSettings, new: MixSettings, known_sources: KnownSources) -> list[str]:
    """A clause for each difference between two mixes."""

    def weight(mix: MixSettings, source: int) -> str:
        if (value := mix.weight_of(source)) is None:
            return "not in the mix"
        return "weighted by size" if mix.by_size else f"at weight {value:g}"

    weights = (
        (known.name or "the first source", weight(old, source), weight(new, source))
        for source, known in enumerate(known_sources)
    )
    settings = [asdict(mix) | {"weights": None, "by_size": None} for mix in (old, new)]
    changed = [f"{name} was {was} and is now {now}" for name, was, now in weights if was != now]
    return changed + _changes(*settings)


def _of_another_run(changes: list[str], explanation: str = "") -> DataError:
    return DataError(
        f"the loader state belongs to another run: {'; '.join(changes)}{explanation}. Restore the "
        "saved values, or leave the state out and call set_epoch to start an epoch afresh"
    )


def _changes(was: dict[str, Any], now: dict[str, Any]) -> list[str]:
    changed = [name for name in now | was if was.get(name) != now.get(name)]
    return [f"{name} was {was.get(name)!r} and is now {now.get(name)!r}" for name in changed]
