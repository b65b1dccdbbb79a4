"""All the sets that a run has drawn from, and their quotas under any mix."""

from collections.abc import Iterable, Sequence
from functools import cache
from urllib.parse import urlsplit

from streamload.errors import DataError, StorageError
from streamload.hashing import digest
from streamload.pipeline.job import Job
from streamload.pipeline.options import Options
from streamload.pipeline.sources.indexed.index_damage import IndexReader
from streamload.pipeline.sources.indexed.set_items import InUse, SetItems
from streamload.pipeline.sources.known_sources import KnownSources, number_sources
from streamload.pipeline.sources.mix import quotas_of
from streamload.sampling.layout import PlanData
from streamload.sampling.resume.history import MixSettings
from streamload.shards.index_cache import IndexCache
from streamload.shards.reader import SetReader
from streamload.storage.location import Location, absolute

MOST_OPEN = 32  # local sources whose indexes stay in memory; others are read again when needed
_NEEDED = "but the resume must replan batches that it was in, and cannot open it"
_LIST_IT = "List it in the Mix with a weight of 0, where its manifest and indexes are now"


class RunSources(dict[int, SetItems]):
    """By the numbers that they have in the run. A set is weighed when it is first asked for.

    Args:
        sets, own: The dataset's sets, and what they are known as.
        active: The places of those among them that have a weight.
        job: Its run may know more sources, and in another order.
    """

    def __init__(
        self,
        sets: Sequence[SetReader],
        own: KnownSources,
        active: Sequence[int],
        options: Options,
        job: Job,
    ) -> None:
        self._known_sources, numbers = number_sources(job.known_sources, own)
        self._sets, self._options = dict(zip(numbers, sets)), options
        self._active = {numbers[place] for place in active}
        self.names = [known.name for known in self._known_sources]
        for number, known in zip(numbers, own):  # a set on its own has none, even if it once had
            self.names[number] = known.name
        self._has_old_ordering = job.planner.has_old_ordering
        self._in_use = IndexCache[InUse](MOST_OPEN)
        self.indexes = IndexReader(job, skips=options.reading.max_skips is not None)
        self.data_of = cache(self._make_data)

    def __missing__(self, number: int) -> SetItems:
        shards = self._sets[number] if number in self._sets else self._reopen(number)
        self[number] = SetItems(
            shards,
            self._options,
            number=number,
            name=self.names[number],
            is_drawn_from=number in self._active,
            has_old_ordering=self._has_old_ordering,
            indexes=self.indexes,
            in_use=self._in_use,
        )
        return self[number]

    def filter_hash(self, mixes: Iterable[MixSettings]) -> int | None:
        """Of what the user's functions say of the sources of these mixes."""
        if not self._options.sampling.needs_labels:
            return None
        numbers = sorted({number for mix in set(mixes) for number in mix.active})
        return digest(*(self[number].filter_crc for number in numbers)) >> 32

    def _make_data(self, mix: MixSettings) -> PlanData:
        """A mix's weights are shares of audio time or, in packs, of cost."""
        sampling, sources = self._options.sampling, [self[number] for number in mix.active]
        weights = [int(source.weights.sum()) for source in sources]
        micros = [max(source.micros, 1) for source in sources]
        sizes = weights if sampling.cost else micros
        shares = quotas_of(mix, sizes, sum(sizes) / sum(micros))
        quotas = [
            source.quota(max(share * weight // size, 1))
            for source, share, weight, size in zip(sources, shares, weights, sizes)
        ]
        seed = sampling.seed if sampling.shuffle else None
        is_padded = not sampling.cost and not sampling.chunks
        # Workers that share a window read its samples singly, and so fetch many blocks twice.
        has_remote_runs = any(self[quota.number].shards.has_remote_runs for quota in quotas)
        may_share = is_padded and not has_remote_runs
        return PlanData(quotas, seed, mix.endless, mix.by_source, may_share_windows=may_share)

    def _reopen(self, number: int) -> SetReader:
        """A source that has left the mix. Credentials go only to a server still in it."""
        known = self._known_sources[number]
        if not known.location:
            raise DataError(f"the first source has left the mix, {_NEEDED}. {_LIST_IT}")
        location = Location(absolute(known.location))
        for shards in self._sets.values():
            if urlsplit(str(shards.location))[:2] == urlsplit(location.url)[:2]:
                location = shards.location.at(location.url)
        try:
            if (shards := SetReader(location)).fingerprint() == known.fingerprint:
                return shards
            cause = "it now holds other data"
        except (DataError, StorageError, OSError) as error:
            cause = str(error)
        raise DataError(f"{location} has left the mix, {_NEEDED} ({cause}). {_LIST_IT}")
