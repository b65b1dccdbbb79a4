"""The items of the rows that the filters keep, and whether a batch can hold them."""

import math
from collections.abc import Callable
from numbers import Real

import numpy as np
from msgspec.structs import replace

from streamload.errors import DataError
from streamload.hashing import Part
from streamload.pipeline.labels import joined_text
from streamload.pipeline.options import Options, Sampling
from streamload.pipeline.selection.filters import Selection, views_of
from streamload.pipeline.selection.joined_items import as_groups, as_rows, row_lens
from streamload.pipeline.selection.lengths import (
    clock_of,
    micros_in_batch,
    sample_lens,
    shortest_aligned,
    with_features,
    with_headroom,
)
from streamload.sampling.order.cuts import place_crops
from streamload.sampling.order.items import (
    COST,
    FIRST_MEMBER,
    LENGTH,
    MEMBERS,
    NO_ITEMS,
    ROW,
    SPEED,
    START,
    TOKENS,
    ShardItems,
    make_items,
)
from streamload.shards.reader import SetReader
from streamload.units import MICROS


def items_of(
    selection: Selection, options: Options, name_row: Callable[[int], str], *seed: Part
) -> ShardItems:
    """The items of one pass over a selection, or of several; see `make_items`."""
    index, sampling = selection.index, options.sampling
    clock = clock_of(index, sampling)
    speeds = sampling.speeds
    seed = (sampling.seed, *seed)
    kept, tokens = selection.kept, selection.tokens
    made = make_items(clock, index.weights, kept, tokens, sampling.chunks, len(speeds), *seed)
    if not len(items := made.items):
        return made
    if sampling.crop:
        rows, stored_crop = items[:, ROW], sampling.crop * np.array(speeds)[items[:, SPEED]]
        room = shortest_aligned(index, options.contents)[rows] - stored_crop
        items[:, START] = place_crops(rows, room, sampling.grid, *seed)
        cropped = np.minimum(made.weights, round(sampling.crop * MICROS))
        made = made._replace(weights=np.where(index.rows["micros"][rows], cropped, made.weights))
        items[:, LENGTH] = made.weights
    if sampling.concat:
        made = as_rows(made, selection, options)
    set_lengths_and_costs(made.items, selection, options, name_row, made.members)
    if size := sampling.budget.group_size:
        return as_groups(made, selection, size)
    return made


def check_items(items: np.ndarray, sampling: Sampling, name_row: Callable[[int], str]) -> None:
    """An item that no batch could hold is an error."""
    if not len(items):
        return
    budget = sampling.budget
    longest, wordiest, dearest = (items[items[:, of].argmax()] for of in (LENGTH, TOKENS, COST))
    if longest[LENGTH] > budget.longest_item:
        raise _too_long(name_row(int(longest[ROW])), int(longest[LENGTH]), sampling)
    if wordiest[TOKENS] > budget.most_tokens:
        raise _too_wordy(name_row(int(wordiest[ROW])), int(wordiest[TOKENS]), sampling)
    if dearest[COST] > (budget.pack or 0):
        raise DataError(
            f"{name_row(int(dearest[ROW]))} costs {dearest[COST]}, more than pack={budget.pack}; "
            "raise that, leave such samples out with keep=..., or shorten them with crop=..."
        )


def set_lengths_and_costs(
    items: np.ndarray,
    selection: Selection,
    options: Options,
    name_row: Callable[[int], str],
    members: np.ndarray = NO_ITEMS,
) -> None:
    """Fill in each item's LENGTH and COST, as they are after its speed and its cut."""
    index, cost, rows = selection.index, options.sampling.cost, items[:, ROW]
    if len(members):
        lens = row_lens(members, items[:, FIRST_MEMBER], index, options)
    else:
        lens = sample_lens(items, index, options)
    lens = with_features(with_headroom(lens, options), options.contents)
    items[:, LENGTH] = micros_in_batch(items, index, lens, options)
    if isinstance(cost, str):
        items[:, COST] = np.maximum(lens[cost], 1)
    elif cost:
        micros = np.where(index.rows["micros"][rows], items[:, LENGTH], 0)
        labels = list(selection.labels or [None] * len(index))
        for row, first, count in items[:, [ROW, FIRST_MEMBER, MEMBERS]].tolist():
            if count > 1 and (label := labels[row]):
                joined = [labels[member] for member in members[first : first + count, ROW]]
                labels[row] = replace(label, text=joined_text(joined))
        views = views_of(index, labels, rows, micros, lens, selection.source)
        costs = [cost(view) if view else 1 for view in views]
        for row, value in zip(rows.tolist(), costs):
            if not (isinstance(value, Real) and 0 <= float(value) < 1 << 53):
                raise ValueError(
                    f"cost must give a number from 0, but gave {value!r} for {name_row(row)}"
                )
        items[:, COST] = [max(math.ceil(value), 1) for value in costs]


def kept_micros(shards: SetReader, sampling: Sampling) -> np.ndarray:
    """Each shard's time within the duration limits, as its quantiles let one expect.

    It is zero only where there is surely none.
    """
    low, high = shards.totals["quantiles"][:, :-1], shards.totals["quantiles"][:, 1:] + 1
    overlap = np.minimum(high, sampling.longest + 1) - np.maximum(low, sampling.shortest)
    inside = overlap.clip(0) / (high - low)
    micros = shards.totals["micros"]
    untimed = 0 if sampling.shortest else shards.totals["weight"] - micros
    if sampling.crop:
        inside *= np.minimum(sampling.crop * MICROS / ((low + high) / 2), 1)
    return np.ceil(micros * inside.mean(axis=1)).astype(np.int64) + untimed


def check_budget(shards: SetReader, sampling: Sampling) -> None:
    """Refuse at once a set whose manifest shows a sample that no batch could hold."""
    budget, slowest = sampling.budget, sampling.slowest
    headroom = sampling.headroom * MICROS
    if sampling.chunks:
        if sampling.chunks.duration * MICROS + headroom > budget.longest_item:
            raise ValueError(f"a chunk of {sampling.chunks.duration} s exceeds {_limit(sampling)}")
        return
    if sampling.concat and sampling.concat * MICROS + headroom > budget.longest_item + 1:
        raise ValueError(f"a row of concat={sampling.concat:g} s exceeds {_limit(sampling)}")

    def name_largest(by_shard: np.ndarray, column: str) -> str:
        shard = shards.shard(int(by_shard.argmax()))
        return shard.name_sample(int(shard.index.rows[column].argmax()))

    longest, characters = shards.totals["quantiles"][:, -1], shards.totals["max_characters"]
    crop = (sampling.crop or np.inf) * MICROS
    if (
        min(min(longest.max(), sampling.longest) / slowest, crop) + headroom
        > budget.longest_item + 1
    ):
        micros = min(longest.max() / slowest, crop) + headroom
        raise _too_long(name_largest(longest, "micros"), micros, sampling)
    counts_all_characters = not sampling.filters and not sampling.count_tokens
    if counts_all_characters and characters.max() > budget.most_tokens:
        raise _too_wordy(name_largest(characters, "characters"), int(characters.max()), sampling)


def _limit(sampling: Sampling) -> str:
    budget = sampling.budget
    narrowing = {"batch_size": budget.batch_size, "pad_to": budget.pad_to}
    narrowing["headroom"] = sampling.headroom
    given = " and ".join(f"{name}={value:g}" for name, value in narrowing.items() if value)
    return f"max_duration={budget.max_duration:g}" + (f" allows with {given}" if given else "")


def _too_long(sample: str, micros: float, sampling: Sampling) -> DataError:
    room = sampling.budget.longest_item / MICROS - sampling.headroom
    fits = np.floor(room * min(sampling.slowest, 1) * 100) / 100
    return DataError(
        f"{sample} takes {micros / MICROS:.3f} s, more than {_limit(sampling)}; raise that, "
        f"leave such samples out with max_sample_duration={fits:g}, "
        "or cut them with crop=... or chunks=Chunks(...)"
    )


def _too_wordy(sample: str, tokens: int, sampling: Sampling) -> DataError:
    size = sampling.budget.batch_size
    return DataError(
        f"{sample} has {tokens} tokens, more than max_tokens={sampling.budget.max_tokens}"
        f"{f' allows with batch_size={size}' if size else ''}; "
        "raise that, or leave such samples out with keep=..."
    )


def nothing_left(where: object) -> str:
    return f"no sample of {where} is left by the duration limits, keep and chunks; loosen them"
