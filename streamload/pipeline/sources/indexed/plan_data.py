"""The catalogs of all of a run's sources, and their quotas under any mix."""

from collections.abc import Iterable, Sequence
from functools import cache
from urllib.parse import urlsplit

from streamload.errors import DataError, StorageError
from streamload.hashing import digest
from streamload.pipeline.options import Options
from streamload.pipeline.sources.indexed.catalog import Catalog
from streamload.pipeline.sources.known_sources import Roster, enrol
from streamload.pipeline.sources.mix import quotas_of
from streamload.sampling.layout import PlanData
from streamload.sampling.resume.history import MixSettings
from streamload.shards.reader import SetReader
from streamload.storage.location import Location, absolute

MOST_OPEN = 32  # local sources whose indexes stay in memory; others are read again when needed
_NEEDED = "but the resume must replan batches that it was in, and cannot open it"
_LIST_IT = "List it in the Mix with a weight of 0, where its manifest and indexes are now"


class Catalogs(dict[int, Catalog]):
    """By the numbers of the run's roster. A catalog is made when it is first asked for.

    Args:
        sets, own: The dataset's sets, and what they are known as.
        active: The places of those among them that have a weight.
        roster: The run's, which may have more sources and another order.
        replanning: Whether delivered batches are being replanned, so that damage cannot be skipped.
    """

    def __init__(
        self,
        sets: Sequence[SetReader],
        own: Roster,
        active: Sequence[int],
        roster: Roster,
        options: Options,
        replanning: bool,
    ) -> None:
        self._roster, numbers = enrol(roster, own)
        self._sets, self._options = dict(zip(numbers, sets)), options
        self._active = {numbers[place] for place in active}
        self.names = [known.name for known in self._roster]
        for number, known in zip(numbers, own):  # a set on its own has none, even if it once had
            self.names[number] = known.name
        self._replanning = replanning
        self._in_use: dict[Catalog, None] = {}  # the latest is last
        self.data_of = cache(self._make_data)

    def __missing__(self, number: int) -> Catalog:
        shards = self._sets[number] if number in self._sets else self._reopen(number)
        self[number] = Catalog(
            shards,
            number,
            self.names[number],
            self._options,
            self._replanning,
            number in self._active,
            self._note_use,
        )
        return self[number]

    def end_replanning(self) -> None:
        self._replanning = False
        for catalog in self.values():
            catalog.replanning = False

    def filter_hash(self, mixes: Iterable[MixSettings]) -> int | None:
        """Of what the user's functions say of the sources of these mixes."""
        if not self._options.sampling.needs_labels:
            return None
        numbers = sorted({number for mix in set(mixes) for number in mix.active})
        return digest(*(self[number].filter_crc for number in numbers)) >> 32

    def _note_use(self, catalog: Catalog) -> None:
        if not catalog.shards.location.is_remote:
            self._in_use[catalog] = self._in_use.pop(catalog, None)
        if len(self._in_use) > MOST_OPEN:
            del self._in_use[oldest := next(iter(self._in_use))]
            oldest.drop_shards()

    def _make_data(self, mix: MixSettings) -> PlanData:
        """A mix's weights are shares of audio time or, in packs, of cost."""
        sampling, catalogs = self._options.sampling, [self[number] for number in mix.active]
        weights = [int(catalog.weights.sum()) for catalog in catalogs]
        micros = [max(catalog.micros, 1) for catalog in catalogs]
        sizes = weights if sampling.budget.pack else micros
        shares = quotas_of(mix, sizes, sum(sizes) / sum(micros))
        quotas = [
            catalog.quota(max(share * weight // size, 1))
            for catalog, share, weight, size in zip(catalogs, shares, weights, sizes)
        ]
        seed = sampling.seed if sampling.shuffle else None
        is_padded = not sampling.budget.pack and not sampling.chunks
        return PlanData(quotas, seed, mix.endless, mix.by_source, may_share_windows=is_padded)

    def _reopen(self, number: int) -> SetReader:
        """A source that has left the mix. Credentials go only to a server still in it."""
        known = self._roster[number]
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
