"""Virtual ranks: how real ranks and workers take the batches of a plan that was made for others.

The plan is that of V ranks with one worker each, whose batches form V streams. Each of W real ranks
takes V / W neighbouring streams, and gives one batch of each in every step. Its workers make those
batches in turn. For a rank with the streams a, b and c, and two workers:

    step      0  0  0  1  1  1  2  2  2
    stream    a  b  c  a  b  c  a  b  c
    worker    0  1  0  1  0  1  0  1  0        worker 0 has every second batch of each stream
"""

import math
from typing import NamedTuple

import msgspec


class Turns(NamedTuple):
    """A worker's part of a stream: every `every`th of its remaining batches, from `first` on."""

    stream: int  # among those of its rank
    first: int
    every: int


class Dealing(msgspec.Struct, frozen=True):
    ranks: int  # these two are the real ones
    workers: int
    per_step: int  # the streams of each rank

    def streams_of(self, rank: int) -> range:
        return range(rank * self.per_step, (rank + 1) * self.per_step)

    def turns_of(self, worker: int) -> list[Turns]:
        period = math.lcm(self.workers, self.per_step)  # batches, after which the turns repeat
        firsts = (divmod(batch, self.per_step) for batch in range(worker, period, self.workers))
        return [Turns(stream, step, period // self.per_step) for step, stream in firsts]
