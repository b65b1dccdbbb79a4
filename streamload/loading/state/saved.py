"""The saved form of a loader's place, and the checks on reading it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import asdict, replace

from streamload.errors import DataError
from streamload.pipeline.sources.known_sources import Roster, enrol
from streamload.sampling.resume.history import Count, History, MixSettings, Origin, Stage

VERSION = 2
_MOST_WORKERS = 1 << 20  # on all ranks together


class Fingerprint(NamedTuple):
    """What a saved state is compared with when it is loaded into a dataset."""

    identity: dict[str, Any]  # must be the same, except for `data` if some sources remain
    options: dict[str, Any]  # must be the same within an epoch
    roster: Roster = ()
    mix: MixSettings = MixSettings()


class State(msgspec.Struct, kw_only=True):
    """It is the same on every rank, so any rank's copy resumes them all."""

    version: int = VERSION
    epoch: Count
    step: int  # the sum of the stages' steps, for the user's benefit
    stages: tuple[Stage, ...]
    after_epoch: bool
    identity: dict[str, Any]
    options: dict[str, Any]
    filter_hash: int | None = msgspec.field(name="verdicts")
    # Version 1 lacks these two.
    roster: Roster = msgspec.field(name="sources", default=())
    history: History = History()


def to_json(value: Any) -> Any:
    """The value in plain lists, dicts and numbers, even where it holds numpy's."""
    return msgspec.json.decode(msgspec.json.encode(value, enc_hook=lambda number: number.item()))


def read_state(saved: Mapping[str, Any], dataset: Fingerprint) -> tuple[State, MixSettings]:
    """The state with the dataset's sources enrolled, and the dataset's mix in their numbers."""
    try:
        state = _parse(saved)
        if state.version == 1:
            state = _from_version_1(state, dataset)
        _check_possible(state)
        _check_same_run(state, dataset)
    except (msgspec.ValidationError, RecursionError) as error:
        raise DataError(
            f"the loader state is damaged, or is not a state from Loader.state_dict(): {error}"
        ) from None
    if not dataset.roster:
        return state, dataset.mix
    roster, numbers = enrol(state.roster, dataset.roster)
    weights = dict(zip(numbers, dataset.mix.weights))
    mix = replace(dataset.mix, weights=tuple(map(weights.get, range(max(numbers) + 1))))
    return replace(state, roster=roster), mix


def describe_steering(old: MixSettings, new: MixSettings, roster: Roster) -> list[str]:
    """A clause for each difference between two mixes."""

    def weight(mix: MixSettings, source: int) -> str:
        if (value := mix.weight_of(source)) is None:
            return "not in the mix"
        return "weighted by size" if mix.by_size else f"at weight {value:g}"

    weights = (
        (known.name or "the first source", weight(old, source), weight(new, source))
        for source, known in enumerate(roster)
    )
    settings = [asdict(mix) | {"weights": None, "by_size": None} for mix in (old, new)]
    changed = [f"{name} was {was} and is now {now}" for name, was, now in weights if was != now]
    return changed + _changes(*settings)


def _parse(saved: Mapping[str, Any]) -> State:
    version = saved.get("version") if isinstance(saved, Mapping) else None
    if isinstance(version, int) and version > VERSION:
        raise DataError(
            f"the loader state has version {version}, and this release reads {VERSION}; "
            "upgrade streamload"
        )
    if version not in (1, VERSION):
        raise msgspec.ValidationError("it has no version")
    return msgspec.convert(saved, State)


def _from_version_1(state: State, dataset: Fingerprint) -> State:
    """Version 1 has one fingerprint for all its sources, so they must still be the same."""
    if changes := _changes(state.identity, dataset.identity):
        remedy = ""
        if state.identity.get("data") != dataset.identity["data"] and len(dataset.roster) > 1:
            remedy = (
                ". To add, remove or reorder sources, first load this state of an earlier release "
                "with the sources that it had, and save it again"
            )
        raise _of_another_run(changes, remedy)
    options, mix = dict(state.options), MixSettings()
    if saved := msgspec.convert(options.pop("mix", None), tuple[Any, Any, Any, Any, Any] | None):
        weights, *rest = saved
        by_size = [1.0] * len(dataset.roster)
        mix = msgspec.convert([weights or by_size, weights is None, *rest], MixSettings)
    # The stage that this resume may add is planned as version 1 would have planned it, too.
    history = {"origin": Origin(mix=mix), "version1_stages": len(state.stages) + 1}
    history["began_in_version1"] = True
    return replace(
        state,
        options=options | {"endless": mix.endless},
        roster=dataset.roster,
        history=msgspec.convert(to_json(history), History),
    )


def _check_possible(state: State) -> None:
    history, past_epochs = state.history, [epoch for epoch, _ in state.history.past]
    mixes = history.mixes(state.stages)
    layouts = [stage.layout for _, stage in history.stages_with(state.epoch, state.stages)]
    faults = {
        "a stage has no steps": not all(stage.steps for stage in state.stages),
        "it has too many workers": any(a.ranks * a.workers > _MOST_WORKERS for a in layouts),
        "its epochs are out of order": past_epochs != sorted(set(past_epochs) - {state.epoch})
        or max(past_epochs, default=0) > state.epoch,
        "a mix has no sources": not all(mix.active for mix in mixes),
        "a mix has unknown sources": any(len(m.weights) > max(len(state.roster), 1) for m in mixes),
    }
    for fault in filter(faults.__getitem__, faults):
        raise msgspec.ValidationError(fault)


def _check_same_run(state: State, dataset: Fingerprint) -> None:
    identity = state.identity
    known = {source.fingerprint for source in state.roster}
    if any(source.fingerprint in known for source in dataset.roster):
        identity = identity | {"data": dataset.identity["data"]}
    if changes := _changes(identity, dataset.identity):
        raise _of_another_run(changes)
    if (state.stages or state.history.past) and (
        changes := _changes(state.options, dataset.options)
    ):
        owing = (
            ". These must stay while a source has yet to give samples that a change of the mix "
            "passed over; an epoch without that source in the Mix ends this"
        )
        raise _of_another_run(changes, "" if state.stages else owing)


def _of_another_run(changes: list[str], explanation: str = "") -> DataError:
    return DataError(
        f"the loader state belongs to another run: {'; '.join(changes)}{explanation}. Restore the "
        "saved values, or leave the state out and call set_epoch to start an epoch afresh"
    )


def _changes(was: dict[str, Any], now: dict[str, Any]) -> list[str]:
    changed = [name for name in now | was if was.get(name) != now.get(name)]
    return [f"{name} was {was.get(name)!r} and is now {now.get(name)!r}" for name in changed]
