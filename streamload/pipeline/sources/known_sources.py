"""The sources that a run has drawn from, by the numbers that they keep for good.

A source is known by its data, not by its path or its place in a `Mix`. If a run starts with A and
B, and resumes with C and A, then A is still 0, B stays 1 though it has left, and C becomes 2.
"""

from collections import defaultdict
from collections.abc import Sequence

import msgspec


class KnownSource(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True):
    """States save these as an array, so they keep their order."""

    fingerprint: str
    # A source that has left a mix is looked for here if its part of an epoch must be replanned.
    location: str | None = None  # without credentials
    name: str | None = None  # as in `meta["source"]`


KnownSources = tuple[KnownSource, ...]


def number_sources(
    known_sources: KnownSources, sources: Sequence[KnownSource]
) -> tuple[KnownSources, list[int]]:
    """The known sources followed by any new ones, and the number of each of `sources`."""
    free = defaultdict(list)  # a mix may list the same data twice
    for number, known in enumerate(known_sources):
        free[known.fingerprint].append(number)
    numbered, numbers = dict(enumerate(known_sources)), []
    for source in sources:
        same_data = free[source.fingerprint]
        same_data.sort(key=lambda number: known_sources[number].name != source.name)
        numbers.append(number := same_data.pop(0) if same_data else len(numbered))
        if source.location or number not in numbered:
            numbered[number] = source
    return tuple(numbered.values()), numbers
