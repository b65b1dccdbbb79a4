"""The limits on one batch, and the weight by which items are shared out under them.

Ranks get equal weight, so that they take equally many steps. What an item weighs therefore follows
from what fills a batch. A clip of 4 s with a cost of 300 weighs:

    max_duration=600     4,000,000     its microseconds
    batch_size=32        1,000,000     as every other item does
    pack=8192              300,000     a thousand times its cost
"""

from typing import Annotated, Any

import msgspec
import numpy as np

from streamload.sampling.order.items import COST, MEMBERS
from streamload.units import MICROS

ITEM_WEIGHT, _COST_WEIGHT = MICROS, 1000

_Seconds = Annotated[float, msgspec.Meta(ge=1 / MICROS, le=1e300)]
_Count = Annotated[int, msgspec.Meta(gt=0, le=1 << 62)]


class Budget(msgspec.Struct, frozen=True, array_like=True):
    """States save these as an array, so they keep their order."""

    max_duration: _Seconds | None
    max_items: _Count | None = None
    max_tokens: _Count | None = None
    quadratic_duration: _Seconds | None = None
    batch_size: _Count | None = None
    pack: _Count | None = None
    drop_last: bool = False
    pad_to: _Seconds | None = None
    bucket: bool = True
    group_size: _Count | None = None  # items are then groups of so many samples

    def __post_init__(self) -> None:
        if not (self.max_duration or self.batch_size or self.pack):
            raise ValueError("a batch needs a limit: pass max_duration, batch_size or pack")

    @property
    def micros(self) -> int:
        """`max_duration`, or a number that no batch reaches."""
        return int(min((self.max_duration or np.inf) * MICROS + 1e-3, 1 << 62))

    @property
    def filled_by(self) -> str:
        return "pack" if self.pack else "batch_size" if self.batch_size else "max_duration"

    @property
    def weight(self) -> int:
        """The weight of a full batch."""
        if self.pack:
            return self.pack * _COST_WEIGHT
        return self.batch_size * ITEM_WEIGHT if self.batch_size else self.micros

    def weigh(self, items: np.ndarray, micros: np.ndarray) -> np.ndarray:
        """The weights of items that last so long."""
        if self.pack:
            return items[:, COST] * _COST_WEIGHT
        if self.group_size:  # a group that is not full is dropped
            return np.where(items[:, MEMBERS] == self.group_size, self.group_size * ITEM_WEIGHT, 0)
        return np.full(len(items), ITEM_WEIGHT) if self.batch_size else micros

    def width(self, length: Any) -> Any:
        """The microseconds that a batch is padded to, if its longest item has this length."""
        if not self.pad_to:
            return length
        step = self.pad_to * MICROS
        # Lengths are rounded up to a microsecond, which must not cost a whole step.
        return np.maximum(np.ceil((length - 0.999) / step), 1) * step

    def padded(self, lengths: np.ndarray) -> np.ndarray:
        """The microseconds that each item of a batch takes, with its padding."""
        if self.pack:
            return lengths
        return np.full(len(lengths), self.width(lengths.max(initial=0)))

    def filler_size(self, length: float) -> int:
        """The copies of an item in a filler: `batch_size`, or two for batch norms if they fit."""
        if self.batch_size or self.pack:
            return self.batch_size or 1
        fits_twice = 0 < 2 * self.width(length) / MICROS <= (self.max_duration or 0)
        return 2 if fits_twice and self.max_items != 1 and not self.max_tokens else 1

    @property
    def longest_item(self) -> int:
        """The most microseconds that an item may last, if a batch is to hold it."""
        room = self.micros // (self.batch_size or 1)
        if not self.pad_to or not self.max_duration:
            return room
        return int(np.ceil((room + 1) // (self.pad_to * MICROS) * self.pad_to * MICROS - 1e-3))

    @property
    def most_tokens(self) -> float:
        """The most tokens that an item may have."""
        return self.max_tokens // (self.batch_size or 1) if self.max_tokens else np.inf

    def capacity(self, length: np.ndarray) -> np.ndarray:
        """How many items a padded batch may hold when its longest has this length. Not rounded."""
        if self.batch_size:
            return np.full(len(length), self.batch_size)
        cost = self.width(length)
        if self.quadratic_duration:
            cost = cost * (1 + cost / (self.quadratic_duration * MICROS))
        # One more lets 3 x 0.1 s fit into 0.3 s, despite rounding.
        room = self.micros + 1 if self.pad_to else self.micros
        return np.minimum(room / np.maximum(cost, 1), self.max_items or np.inf)
