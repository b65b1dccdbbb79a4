"""Applying a dataset's options to an index: which rows are kept, and how long their items are."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from streamload.errors import DataError
from streamload.pipeline.contents import Contents
from streamload.pipeline.options import Options, Sampling
from streamload.sampling.items import LENGTH, ROW, SPEED, TOKENS, ShardItems, make_items
from streamload.shards.fields import AUDIO, ArrayField
from streamload.shards.index import Index
from streamload.shards.labels import Label
from streamload.shards.reading import SetReader
from streamload.units import MICROS


class Selection(NamedTuple):
    """An index with the verdicts of the filters, which are the same in every epoch."""

    rows: Index
    kept: np.ndarray
    tokens: np.ndarray


def select(index: Index, labels: Sequence[Label | None], sampling: Sampling) -> Selection:
    """Run the filters. Damaged labels stay in, to be reported when they are read."""
    micros, tokens = index.rows["micros"], index.rows["characters"]
    kept = (micros >= sampling.shortest) & (micros <= sampling.longest)
    if sampling.chunks:
        kept &= index.rows["frames"] > 0  # chunks are cut by `audio`
    if labels and (keep := sampling.keep):
        pairs = zip(labels, micros.tolist())
        kept &= [label is None or bool(keep(label.view(length))) for label, length in pairs]
    if labels and (count := sampling.count_tokens):
        tokens = np.array([count(label.text) if label else 0 for label in labels])
    return Selection(index, kept, tokens)


def items_of(
    selection: Selection, options: Options, name_row: Callable[[int], str], *seed: int
) -> ShardItems:
    """The items of one pass over a selection. One that no batch could hold is an error."""
    (index, kept, tokens), sampling = selection, options.sampling
    speeds, seed = len(sampling.speeds), (sampling.seed, *seed)
    made = make_items(index.rows, index.weights, kept, tokens, sampling.chunks, speeds, *seed)
    if len(items := made.items):
        items[:, LENGTH] = lengths_in_batch(items, index, sampling, options.contents)
        longest, wordiest = items[items[:, LENGTH].argmax()], items[items[:, TOKENS].argmax()]
        if longest[LENGTH] > sampling.budget.micros:
            raise _too_long(name_row(int(longest[ROW])), int(longest[LENGTH]), sampling)
        if wordiest[TOKENS] > (sampling.budget.max_tokens or np.inf):
            raise _too_wordy(name_row(int(wordiest[ROW])), int(wordiest[TOKENS]), sampling)
    return made


def lengths_in_batch(
    items: np.ndarray, index: Index, sampling: Sampling, contents: Contents
) -> np.ndarray:
    """Microseconds of each item's longest aligned field, after speed, resampling and extraction.

    An item that brings no aligned field takes its weight.
    """
    rows, speeds = items[:, ROW], np.array(sampling.speeds)[items[:, SPEED]]
    stored, lengths = index.rows["micros"][rows], np.zeros(len(items), np.int64)
    for field in contents.fields:
        if not field.aligned or not field.rate:
            continue
        payloads = index.payloads(field.name)
        if sampling.chunks:  # every chunk takes a full row, even one from a short region
            steps = max(round(sampling.chunks.duration * field.rate), 1)
        else:
            played = np.maximum(payloads["rate"][rows], 1) * speeds
            steps = field.length(payloads["frames"][rows].astype(np.int64), played)
        micros = field.micros(steps)
        if isinstance(field, ArrayField):  # its frames may cover a little less than the audio did
            micros = np.maximum(micros, stored)
        elif field.name == AUDIO and contents.fbank and contents.extracted:
            frames = contents.fbank.num_frames(steps, int(field.rate))
            micros = np.maximum(micros, contents.extracted.micros(frames))
        lengths = np.maximum(lengths, micros * (payloads["size"][rows] > 0))
    # A weight that is not a true duration is no reason to refuse a sample.
    weights = np.where(
        stored, items[:, LENGTH], np.minimum(items[:, LENGTH], sampling.budget.micros)
    )
    return np.where(lengths, lengths, weights)


def kept_micros(shards: SetReader, sampling: Sampling) -> np.ndarray:
    """Each shard's time within the duration limits, as its quantiles let one expect.

    It is zero only where there is surely none.
    """
    low, high = shards.totals["quantiles"][:, :-1], shards.totals["quantiles"][:, 1:] + 1
    overlap = np.minimum(high, sampling.longest + 1) - np.maximum(low, sampling.shortest)
    inside = overlap.clip(0) / (high - low)
    micros = shards.totals["micros"]
    untimed = 0 if sampling.shortest else shards.totals["weight"] - micros
    return np.ceil(micros * inside.mean(axis=1)).astype(np.int64) + untimed


def check_budget(shards: SetReader, sampling: Sampling) -> None:
    """Refuse at once a set whose manifest shows a sample that no batch could hold."""
    budget, slowest = sampling.budget, min(sampling.speeds)
    if sampling.chunks:
        if sampling.chunks.duration * MICROS > budget.micros:
            raise ValueError(
                f"a chunk of {sampling.chunks.duration} s exceeds "
                f"max_duration={budget.max_duration:g}"
            )
        return

    def name_largest(by_shard: np.ndarray, column: str) -> str:
        shard = shards.shard(int(by_shard.argmax()))
        return shard.name_sample(int(shard.index.rows[column].argmax()))

    longest, characters = shards.totals["quantiles"][:, -1], shards.totals["max_characters"]
    if min(longest.max(), sampling.longest) / slowest > budget.micros + 1:
        raise _too_long(name_largest(longest, "micros"), longest.max() / slowest, sampling)
    counts_all_characters = not sampling.filters and not sampling.count_tokens
    if counts_all_characters and characters.max() > (budget.max_tokens or np.inf):
        raise _too_wordy(name_largest(characters, "characters"), int(characters.max()), sampling)


def _too_long(sample: str, micros: float, sampling: Sampling) -> DataError:
    limit = sampling.budget.max_duration
    fits = np.floor(limit * min(*sampling.speeds, 1) * 100) / 100
    return DataError(
        f"{sample} takes {micros / MICROS:.3f} s, more than max_duration={limit:g}; raise that, "
        f"leave such samples out with max_sample_duration={fits:g}, "
        "or cut them up with chunks=Chunks(...)"
    )


def _too_wordy(sample: str, tokens: int, sampling: Sampling) -> DataError:
    return DataError(
        f"{sample} has {tokens} tokens, more than max_tokens={sampling.budget.max_tokens}; "
        "raise that, or leave such samples out with keep=..."
    )


def nothing_left(where: object) -> str:
    return f"no sample of {where} is left by the duration limits, keep and chunks; loosen them"
