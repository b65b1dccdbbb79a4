"""Opening what the user named as a source, and checking the options against it, from manifests alone."""

import dataclasses
import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from streamload.corpora.tars import expand
from streamload.errors import DataError
from streamload.hashing import digest
from streamload.loading.mix import Mix
from streamload.loading.options import Options, many_channels, mixed_rates
from streamload.loading.transforms import AudioTransform
from streamload.shards import manifest
from streamload.shards.index import MICROS
from streamload.shards.shardset import ShardSet, name_sample
from streamload.storage.files import Storage
from streamload.storage.urls import redact

SourceLike = str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | Mix
_TAR_SIGNS = (".tar", ".tgz", ".tar.gz", ".list")


@dataclass(frozen=True)
class Sources:
    sets: list[ShardSet]
    mix: Mix | None
    tars: list[str]  # without an index; there are either these or sets

    @property
    def endless(self) -> bool:
        return bool(self.mix and self.mix._endless)

    def fingerprint(self) -> str:
        """Local tars are known by name and size, so they may move. Others are known by where they are."""
        names = [shards.fingerprint() for shards in self.sets]
        names += [f"{os.path.basename(t)} {os.path.getsize(t)}" if os.path.isfile(t) else redact(t) for t in self.tars]
        samples = sum(int(shards.totals["samples"].sum()) for shards in self.sets)
        return f"{samples} samples, {digest(*names):016x}" if self.sets else f"{len(names)} tars, {digest(*names):016x}"


def open_sources(source: SourceLike, storage: Storage) -> Sources:
    if isinstance(source, Mix):
        for name in filter(_names_tars, source._locations):
            raise DataError(f"Mix needs indexed shards; run `streamload index` on {redact(name)} first")
        return Sources([ShardSet(location, storage) for location in source._locations], source, [])
    if not isinstance(source, str | os.PathLike):
        names = [os.fspath(name) for name in source]
        if not names or not all(map(_names_tars, names)):
            raise DataError("a list as the source names tars; to read several shard sets together, pass Mix([...])")
        return Sources([], None, expand(names, storage))
    if _names_tars(name := os.fspath(source)):
        return Sources([], None, expand(name, storage))
    folder, file = os.path.split(name)
    return Sources([ShardSet(folder or "." if file == manifest.NAME else name, storage)], None, [])


def _names_tars(name: str) -> bool:
    return not os.path.isdir(name) and (name.startswith("pipe:") or "{" in name or redact(name).endswith(_TAR_SIGNS))


def fit_to_data(options: Options, sources: Sources, load: str | None) -> Options:
    """Settle what is loaded and at which rate, and refuse what cannot work before any worker starts."""
    shaping, sets = options.shaping, sources.sets
    if sources.tars and (shaping.chunks or load == "features"):
        raise DataError("chunks and stored features need an index; run `streamload index` or `streamload convert`")
    where = ", ".join(redact(shards.location) for shards in sets)
    changes_audio = any(isinstance(transform, AudioTransform) for transform in options.transforms)
    needs_audio = bool(shaping.fbank or shaping.chunks or shaping.speeds != (1.0,) or changes_audio)
    if load == "features" and needs_audio:
        raise ValueError("features=, chunks= and transforms of audio work on audio, so they exclude load='features'")
    if load is None:
        load = "features" if sets and all(shards.features for shards in sets) and not needs_audio else "audio"

    if load == "features":
        info = sets[0].features
        if info is None or any(shards.features != info for shards in sets):
            found = "; ".join(f"{redact(shards.location)} stores {shards.features or 'no features'}" for shards in sets)
            raise DataError(
                f"the stored features are missing or not alike ({found}); compute them with features=Fbank()"
            )
        if shaping.rate not in (None, info.settings.get("sample_rate")):
            raise DataError(f"{where}: stored features cannot be resampled; drop sample_rate=, or pass load='audio'")
        shaping = dataclasses.replace(shaping, rate=None, frame_shift=info.frame_shift)
        options = dataclasses.replace(options, shaping=shaping, feature_dim=info.dim)
    elif sets:
        for shards in sets:
            if not shards.has_audio:
                raise DataError(f"{redact(shards.location)} stores features only, and these options need audio")
        rates, channels = set().union(*(s.rates for s in sets)), set().union(*(s.channels for s in sets))
        if len(rates) > 1 and not shaping.rate:
            raise mixed_rates(where, rates)
        if (several := channels - {1}) and options.channel != "mix" and not _has_channel(options.channel, several):
            raise many_channels(where, channels)
        options = dataclasses.replace(options, shaping=dataclasses.replace(shaping, rate=shaping.rate or max(rates)))
    _check_budget(options, sets)
    return options


def _has_channel(channel: int | str | None, counts: set[int]) -> bool:
    return isinstance(channel, int) and channel < min(counts)


def _check_budget(options: Options, sets: list[ShardSet]) -> None:
    shaping, budget = options.shaping, options.budget
    if shaping.chunks:
        if shaping.chunks.duration * MICROS > budget.micros:
            raise ValueError(f"a chunk of {shaping.chunks.duration} s exceeds max_duration={budget.max_duration:g}")
        return
    slowest = min(shaping.speeds)
    for shards in sets:
        longest = shards.totals["quantiles"][:, -1]
        if min(longest.max(), shaping.longest) / slowest > budget.micros + 1:
            raise options.too_long(_name_largest(shards, longest, "micros"), longest.max() / slowest)
        characters = shards.totals["max_characters"]
        if not options.filters and not options.count_tokens and characters.max() > (budget.max_tokens or np.inf):
            raise options.too_wordy(_name_largest(shards, characters, "characters"), int(characters.max()))


def _name_largest(shards: ShardSet, by_shard: np.ndarray, column: str) -> str:
    number = int(by_shard.argmax())
    rows = shards.rows(number)
    row = int(rows[column].argmax())
    return name_sample(shards.shard(number).tar, row, shards.labels(number, rows[row : row + 1])[0])
