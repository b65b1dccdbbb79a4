"""The saved form of a loader's place, in this version and the earlier ones.

A state of version 3 is one text with a checksum, under "stages". Its shape is owed to
`torch.distributed.checkpoint`, which loads exactly the keys that the loading process's own state
has: it drops any other, and fails if the checkpoint lacks one. So the keys do not depend on the
run, and they are those that every state of version 2 has, so that such checkpoints load too:

    {"version": 3, "epoch": 2, "step": 40, "stages": '5c0fe2a1 {"epoch":2,"stages":[...], ...}',
     "after_epoch": None, "identity": {"data": None, "seed": None}, ...}
"""

import copy
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace
from zlib_ng.zlib_ng import crc32

from streamload.errors import DataError
from streamload.loading.state.place import OpenStep
from streamload.pipeline.job import Finding
from streamload.pipeline.sources.known_sources import KnownSources
from streamload.sampling.plan import CURRENT_PLANNER, Version2Planner
from streamload.sampling.resume.history import Count, History, MixSettings, Origin, Stage
from streamload.sampling.resume.version1 import AnyPlanner, Version1Planner

VERSION = 3
_MOST_WORKERS = 1 << 20  # on all ranks together

_OPTIONS = ["shuffle", "min_sample_duration", "max_sample_duration", "keep", "count_tokens"]
_OPTIONS += ["speeds", "sample_rate", "features"]
_OLD_KEYS: dict[str, Any] = {
    "after_epoch": None,
    "identity": {"data": None, "seed": None},
    "options": dict.fromkeys(_OPTIONS),
    "verdicts": None,
}
# Old states of a `Mix` need these, and those of a single set may lack them. They are left out only
# while a single set has given no batch, which is when a checkpoint is loaded.
_OLD_MIX_KEYS: dict[str, Any] = {"sources": None, "history": {"origin": None}}


class Fingerprint(NamedTuple):
    """What a saved state is compared with when it is loaded into a dataset."""

    identity: dict[str, Any]  # must be the same, except for `data` if some sources remain
    options: dict[str, Any]  # must be the same within an epoch
    known_sources: KnownSources = ()
    mix: MixSettings = MixSettings()


class State(msgspec.Struct, kw_only=True, omit_defaults=True):
    """It is the same on every rank, so any rank's copy resumes them all."""

    epoch: Count
    stages: tuple[Stage, ...]
    after_epoch: bool
    identity: dict[str, Any]
    options: dict[str, Any]
    filter_hash: int | None = msgspec.field(name="verdicts")
    known_sources: KnownSources = msgspec.field(name="sources", default=())
    history: History = History()
    planner: AnyPlanner = CURRENT_PLANNER
    damage: tuple[Finding, ...] = ()
    open_step: OpenStep | None = None

    @property
    def step(self) -> int:
        return sum(stage.steps for stage in self.stages)


def to_json(value: Any) -> Any:
    """The value in plain lists, dicts and numbers, even where it holds numpy's."""
    return msgspec.json.decode(_encode(value))


def write_state(state: State) -> dict[str, Any]:
    is_new_single_set = state.history.origin == Origin() and not (state.stages or state.after_epoch)
    old_keys = _OLD_KEYS if is_new_single_set else _OLD_KEYS | _OLD_MIX_KEYS
    text = _with_checksum(_encode(state).decode())
    own_keys = {"version": VERSION, "epoch": state.epoch, "step": state.step, "stages": text}
    return own_keys | copy.deepcopy(old_keys)  # a checkpoint is loaded into them in place


def read_state(saved: Mapping[str, Any], dataset: Fingerprint) -> State:
    version = saved.get("version") if isinstance(saved, Mapping) else None
    if isinstance(version, int) and version > VERSION:
        raise DataError(
            f"the loader state has version {version}, and this release reads {VERSION}; "
            "upgrade streamload"
        )
    try:
        if version not in (1, 2, VERSION):
            raise msgspec.ValidationError("it has no version")
        state = _read_version_3(saved) if version == VERSION else _read_older(saved, dataset)
        if (saved.get("epoch"), saved.get("step")) != (state.epoch, state.step):
            raise msgspec.ValidationError("its epoch and step do not match the rest of it")
        _check_possible(state)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise DataError(
            f"the loader state is damaged, or is not a state from Loader.state_dict(): {error}. "
            "Load an intact copy, or leave the state out and start an epoch with set_epoch"
        ) from None
    return state


def _encode(value: Any) -> bytes:
    return msgspec.json.encode(value, enc_hook=lambda number: number.item())


def _with_checksum(text: str) -> str:
    return f"{crc32(text.encode()):08x} {text}"


def _read_version_3(saved: Mapping[str, Any]) -> State:
    text = str(saved.get("stages")).partition(" ")[2]
    if saved.get("stages") != _with_checksum(text):
        raise msgspec.ValidationError("it does not match its checksum, so it was edited or cut")
    for key, unused in (_OLD_KEYS | _OLD_MIX_KEYS).items():
        if (_OLD_MIX_KEYS | dict(saved)).get(key, "cut") != unused:
            raise msgspec.ValidationError(f"its {key!r} was edited or cut")
    return msgspec.json.decode(text, type=State)


def _read_older(saved: Mapping[str, Any], dataset: Fingerprint) -> State:
    state = msgspec.convert(saved, State)
    state = replace(state, identity=to_json(state.identity), options=to_json(state.options))
    if state.options.keys() == set(_OPTIONS):  # torch loaded it into the keys of a new state
        _warn_of_lost_history(state)
        state = replace(state, options=dataset.options | state.options)
    if not state.known_sources and state.identity == dataset.identity:
        state = replace(state, known_sources=dataset.known_sources)
    if saved["version"] == 1:
        return _from_version_1(state, len(dataset.known_sources))
    history = saved.get("history", {})
    if not history.get("began_in_version1"):
        return replace(state, planner=Version2Planner())
    first_epoch = state.history.past[0][0] if state.history.past else state.epoch
    return replace(
        state, planner=_version_1_planner(first_epoch, history.get("version1_stages", 0))
    )


def _warn_of_lost_history(state: State) -> None:
    mix = state.history.origin.mix
    if state.epoch and mix != MixSettings() and not mix.endless:
        warnings.warn(
            "this checkpoint of a Mix is from an earlier release, and torch.distributed.checkpoint "
            "hands over only a part of it. That is enough unless the mix was changed in an earlier "
            "epoch. If it was, convert the checkpoint with torch's dcp_to_torch_save, and pass the "
            "loader's entry of that file to load_state_dict",
            stacklevel=1,
        )


def _from_version_1(state: State, sources: int) -> State:
    """Version 1 has the mix among its options."""
    options, mix = dict(state.options), MixSettings()
    if saved := msgspec.convert(options.pop("mix", None), tuple[Any, Any, Any, Any, Any] | None):
        weights, *rest = saved
        mix = msgspec.convert([weights or [1.0] * sources, weights is None, *rest], MixSettings)
    return replace(
        state,
        options=options | {"endless": mix.endless},
        history=History(Origin(mix=mix)),
        # The stage that this resume may add is planned as version 1 would have planned it, too.
        planner=_version_1_planner(state.epoch, len(state.stages) + 1),
    )


def _version_1_planner(epoch: int, stages: Any) -> Version1Planner:
    return msgspec.convert({"epoch": epoch, "stages": stages}, Version1Planner)


def _check_possible(state: State) -> None:
    history, past_epochs = state.history, [epoch for epoch, _ in state.history.past]
    mixes = history.mixes(state.stages)
    layouts = [stage.layout for _, stage in history.stages_with(state.epoch, state.stages)]
    sources = len(state.known_sources)
    faults = {
        "a stage has no steps": not all(stage.steps for stage in state.stages),
        "it has too many workers": any(a.ranks * a.workers > _MOST_WORKERS for a in layouts),
        "its epochs are out of order": past_epochs != sorted(set(past_epochs) - {state.epoch})
        or max(past_epochs, default=0) > state.epoch,
        "a mix has no sources": not all(mix.active for mix in mixes),
        "a mix has unknown sources": any(len(mix.weights) > sources > 0 for mix in mixes),
    }
    for fault, is_found in faults.items():
        if is_found:
            raise msgspec.ValidationError(fault)
