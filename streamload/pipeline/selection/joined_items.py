"""Applying `concat` and `group_size` to a shard's items, which become members of larger ones."""

import numpy as np

from streamload.hashing import uniform
from streamload.pipeline.options import Options
from streamload.pipeline.selection.filters import Selection
from streamload.pipeline.selection.lengths import Lens, micros_in_batch, sample_lens, with_features
from streamload.sampling.order.items import (
    FIRST_MEMBER,
    IDENTITY,
    KEY,
    LENGTH,
    MEMBERS,
    ROW,
    SPEED,
    START,
    TOKENS,
    ShardItems,
)
from streamload.sampling.order.members import (
    Joined,
    Segments,
    join_end_to_end,
    join_groups,
    join_segments,
    runs_of,
)
from streamload.shards.format.fields import AUDIO
from streamload.shards.format.index import Index
from streamload.units import MICROS, to_micros


def as_groups(samples: ShardItems, selection: Selection, size: int) -> ShardItems:
    """Items of up to `size` samples with one value. Each keeps its own crop and speed."""
    values = selection.values[samples.items[:, ROW]]
    samples.items[:, IDENTITY] = values
    joined = join_groups(list(runs_of(values, samples.items[:, KEY])), size)
    groups = _joined_items(samples, joined)
    for column in (LENGTH, TOKENS):
        groups.items[:, column] = np.maximum.reduceat(groups.members[:, column], joined.firsts)
    return groups


def as_rows(samples: ShardItems, selection: Selection, options: Options) -> ShardItems:
    """Items of `concat` seconds at most. Their LENGTH is yet to be fitted to the loaded fields."""
    sampling, index = options.sampling, selection.index
    join = _join_values if sampling.group_by else _join_neighbours
    joined = join(samples.items, selection, options)
    rows = _joined_items(samples, joined)
    members, counts = rows.members, rows.items[:, MEMBERS]
    assert joined.speeds is not None
    rows.items[:, SPEED], members[:, SPEED] = joined.speeds, np.repeat(joined.speeds, counts)
    rows.items[:, TOKENS] = np.add.reduceat(members[:, TOKENS] + 1, joined.firsts) - 1

    if sampling.group_by:
        seconds = _durations(members, index, options)
        clock = np.cumsum(seconds) - seconds
    else:
        starts, ends = (np.array(times)[members[:, ROW]] for times in _times(index))
        spans = np.maximum.reduceat(ends, joined.firsts) - starts[joined.firsts]
        rows = rows._replace(weights=np.where(counts > 1, spans, rows.weights))
        stored = index.payloads(AUDIO)[members[:, ROW]]
        played = np.maximum(stored["rate"], 1) * np.array(sampling.speeds)[members[:, SPEED]]
        clock = stored["start"] / played
    members[:, START] = np.rint((clock - np.repeat(clock[joined.firsts], counts)) * MICROS)
    rows.items[:, LENGTH] = rows.weights
    return rows


def row_lens(members: np.ndarray, firsts: np.ndarray, index: Index, options: Options) -> Lens:
    """The steps of each loaded field in the rows that start at these members."""
    assert options.sampling.concat
    lens, is_joined = sample_lens(members, index, options), np.diff(firsts, append=len(members)) > 1
    for field in options.contents.fields:
        steps = lens[field.name]
        if not field.aligned:
            lens[field.name] = np.add.reduceat(steps, firsts)
            continue
        ends = np.where(steps, first_step(members[:, START], field.rate) + steps, 0)
        ends = np.maximum.reduceat(ends, firsts)
        most = field.steps_in(options.sampling.concat)  # which rounding must not pass
        lens[field.name] = np.where(is_joined, np.minimum(ends, most), ends)
    return lens


def first_step(micros: np.ndarray | int, rate: float | None) -> np.ndarray:
    """The step of an aligned field at which a member starts in its row."""
    return np.rint(micros * ((rate or 0) / MICROS)).astype(np.int64)


def rows_before(selection: Selection, row: int, seconds: float) -> range:
    """The segments that lead up to a row's: those of so many seconds, and at least the last."""
    index, first = selection.index, row
    starts = index.rows["start"]
    earliest = starts.item(row) - seconds * index.rows["rate"].item(row)
    leads_on = index.same_recording & ~index.after_left_out
    while leads_on[first]:
        if not selection.kept[first - 1] or (first < row and starts.item(first - 1) < earliest):
            break
        first -= 1
    return range(first, row)


def _joined_items(samples: ShardItems, joined: Joined) -> ShardItems:
    members = samples.items[joined.order]
    items = members[joined.firsts]
    items[:, FIRST_MEMBER] = joined.firsts
    items[:, MEMBERS] = np.diff(joined.firsts, append=len(members))
    weights = np.add.reduceat(samples.weights[joined.order], joined.firsts)
    return ShardItems(items, weights, samples.filtered * len(items) // len(members), members)


def _join_values(items: np.ndarray, selection: Selection, options: Options) -> Joined:
    sampling, index, lengths = options.sampling, selection.index, []
    assert sampling.concat
    for speed in range(len(sampling.speeds)):
        sped = items.copy()
        sped[:, SPEED] = speed
        lens = with_features(sample_lens(sped, index, options), options.contents)
        lengths.append(micros_in_batch(sped, index, lens, options).tolist())
    keys = items[:, KEY] if sampling.shuffle else items[:, ROW]
    return join_end_to_end(
        list(runs_of(selection.values[items[:, ROW]], keys)),
        lengths,
        tokens=items[:, TOKENS].tolist(),
        room=round(sampling.concat * MICROS),
        most_tokens=sampling.budget.most_tokens,
        speeds=items[:, SPEED].tolist(),
    )


def _join_neighbours(items: np.ndarray, selection: Selection, options: Options) -> Joined:
    sampling, rows = options.sampling, items[:, ROW]
    assert sampling.concat
    starts, ends = _times(selection.index)
    segments = Segments(
        starts=[starts[row] for row in rows.tolist()],
        ends=[ends[row] for row in rows.tolist()],
        tokens=items[:, TOKENS].tolist(),
        is_cut_off=_cut_off(selection, starts, ends),
    )
    return join_segments(
        segments,
        room=[round(sampling.concat * speed * MICROS) for speed in sampling.speeds],
        most_tokens=sampling.budget.most_tokens,
        speeds=items[:, SPEED].tolist(),
        chances=uniform(items[:, KEY], "short row") if sampling.shuffle else None,
    )


def _times(index: Index) -> tuple[list[int], list[int]]:
    """Where each row starts and ends in its recording, in microseconds."""
    first, rate = index.rows["start"].astype(np.int64), np.maximum(index.rows["rate"], 1)
    return to_micros(first, rate).tolist(), to_micros(first + index.rows["frames"], rate).tolist()


def _cut_off(selection: Selection, starts: list[int], ends: list[int]) -> list[bool]:
    """For each kept row, whether the way from the one before leads through speech without text."""
    index, cut_off = selection.index, []
    is_apart = (~index.same_recording | (np.diff(starts, prepend=0) < 0)).tolist()
    is_broken, kept_reach, filtered_reach = True, 0, 0
    for row, (is_kept, is_after_gap) in enumerate(zip(selection.kept, index.after_left_out)):
        if is_apart[row]:
            is_broken, kept_reach, filtered_reach = True, 0, 0
        is_broken |= bool(is_after_gap)
        if is_kept:
            pause_has_speech = kept_reach < min(filtered_reach, starts[row]) - 1000
            cut_off.append(is_broken or pause_has_speech)
            is_broken, kept_reach = False, max(kept_reach, ends[row])
        else:
            filtered_reach = max(filtered_reach, ends[row])
    return cut_off


def _durations(members: np.ndarray, index: Index, options: Options) -> np.ndarray:
    """The seconds that each member lasts: as its `audio`, or else as its longest aligned field."""
    lens, fields = sample_lens(members, index, options), options.contents.fields
    seconds = {f.name: lens[f.name] / f.rate for f in fields if f.aligned and f.rate}
    longest = np.max(list(seconds.values()), axis=0)
    return np.where(seconds[AUDIO], seconds[AUDIO], longest) if AUDIO in seconds else longest
