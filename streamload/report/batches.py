"""A dataset's first batches, made in this process from a copy of its options."""

import contextlib
import copy
import dataclasses
import operator
from time import monotonic
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace

from streamload.loading.dataset import ShardDataset
from streamload.pipeline.job import Batch
from streamload.pipeline.worker import work
from streamload.report.cards import SHOWN_SECONDS, Card, channel_tracks
from streamload.sampling.layout import Layout
from streamload.shards.format.fields import AUDIO, Field
from streamload.shards.reader import spread

_BATCHES, _ROWS = 3, 4
_SECONDS = 20  # after which no further batch is made


def first_batches(dataset: ShardDataset, epoch: int) -> list[dict[str, Any]]:
    """Each batch's ids, tensors, lengths and cards, as on one rank without workers."""
    options = dataset.pipeline.options
    sampling, contents = options.sampling, options.contents
    # A transform may count its calls, or have a generator of its own. Not all can be copied.
    with contextlib.suppress(Exception):
        contents = copy.deepcopy(contents)
    heard = [AUDIO + ending for ending in ("", "_lens", "_offsets", "_channels")]
    collated: Batch = {}

    def keep_collated(batch: Batch, rng: np.random.Generator) -> Batch:
        """The user's batch transforms must not see audio that was only kept to be heard."""
        collated.clear()
        for key, value in batch.items():
            collated[key] = value.clone() if torch.is_tensor(value) else copy.copy(value)
        if contents.extractor and not contents.keeps_audio:
            return {key: value for key, value in batch.items() if key not in heard}
        return batch

    with_audio = dataclasses.replace(
        contents, keeps_audio=True, batch_transforms=(keep_collated, *contents.batch_transforms)
    )
    pipeline = dataset.pipeline._replace(options=options._replace(contents=with_audio))
    layout = Layout(sampling.virtual_ranks or 1, 1, sampling.budget, sampling.buffer_mb)
    job = pipeline.first_job(epoch, layout, rank=0)
    job.want = "remake"  # which leaves the global random generators as they are
    shown, deadline = [], monotonic() + _SECONDS
    with contextlib.closing(work(pipeline, job, 0)) as messages:
        for message in messages:
            if message.kind == "batch":
                fields = _fields(with_audio.delivered(contents.fields), collated, message.rate)
                unchanged = heard if contents.extractor else []
                shown.append(_describe(message.value, collated, fields, unchanged))
            if len(shown) == _BATCHES or monotonic() > deadline:
                break
    return shown


def _fields(delivered: tuple[Field, ...], batch: Batch, audio_rate: int | None) -> list[Field]:
    """With the arrays that transforms have added. One that is laid out as `audio` is audio."""
    fields = {field.name: field for field in delivered}
    if AUDIO in fields:  # tars without an index tell their rate late
        fields[AUDIO] = replace(fields[AUDIO], rate=audio_rate)
    for name, values in batch.items():
        if name not in fields and torch.is_tensor(values) and f"{name}_lens" in batch:
            is_like_audio = AUDIO in fields and values.shape == batch[AUDIO].shape
            is_audio = is_like_audio and values.is_floating_point()
            fields[name] = replace(fields[AUDIO], name=name) if is_audio else Field(name=name)
    if not fields:
        raise ValueError("the dataset loads no audio or array to show; show its set instead")
    return list(fields.values())


def _describe(
    batch: Batch, collated: Batch, fields: list[Field], unchanged: list[str]
) -> dict[str, Any]:
    """Rows are shown as they were `collated` if batch transforms have rearranged them."""
    tensors = {key: value for key, value in batch.items() if torch.is_tensor(value)}
    changed = [key for key in collated if torch.is_tensor(collated[key]) and key not in unchanged]
    is_in_place = all(
        key in tensors and tensors[key].shape == collated[key].shape for key in changed
    )
    has_same_ids = np.array_equal(batch.get("id", ()), collated.get("id", ()))
    is_rearranged = not (is_in_place and has_same_ids)
    rows = collated if is_rearranged else collated | {key: tensors[key] for key in changed}
    clock = next((field for field in fields if field.aligned and field.rate), fields[0])
    lengths, width = rows[f"{clock.name}_lens"].tolist(), _width(rows, clock)
    cards = [
        _card(rows, fields, row, lengths[row] / (clock.rate or np.inf))
        for row in spread(np.arange(len(lengths)), _ROWS).tolist()
    ]
    return {
        "ids": list(map(str, rows.get("id", []))),
        "tensors": {
            key: {"shape": [*t.shape], "dtype": str(t.dtype)} for key, t in tensors.items()
        },
        "lengths": lengths,
        "width": width,
        "rate": clock.rate,
        "padding": 1 - sum(lengths) / (width * len(lengths)) if width else 0.0,
        "filler": batch["filler"],
        "rearranged": is_rearranged,
        "cards": cards,
    }


def _card(batch: Batch, fields: list[Field], row: int, seconds: float) -> Card:
    def label(key: str, kind: type) -> Any:
        """A transform may have removed it, or turned it into something else, such as tokens."""
        value = batch[key][row] if key in batch else None
        return value if isinstance(value, kind) else kind()

    card = Card(label("id", str), label("text", str), label("meta", dict), seconds)
    with contextlib.suppress(TypeError, ValueError):
        card.turns = [(float(a), float(b), str(who)) for a, b, who in label("turns", list)]
    with contextlib.suppress(TypeError, ValueError, LookupError):
        spans = map(operator.itemgetter("start", "end", "id", "text"), label("segments", list))
        card.segments = [(float(a), float(b), f"{name}: {text}") for a, b, name, text in spans]
    for field in fields:
        most = field.steps_in(SHOWN_SECONDS) if field.rate else None
        if (channels := _row(batch, field, row)[:, :most]).size:
            padded = _width(batch, field) / (field.rate or np.inf)
            card.tracks += channel_tracks(field, channels.copy(), padded)
    return card


def _width(batch: Batch, field: Field) -> int:
    """The steps that each row is padded to, or 0 in a pack."""
    return 0 if f"{field.name}_offsets" in batch else field.length_of(batch[field.name][0])


def _row(batch: Batch, field: Field, row: int) -> np.ndarray:
    """One sample's field without padding, as (channels, time, ...)."""
    name = field.name
    is_packed = f"{name}_offsets" in batch
    values = batch[name] if is_packed else batch[name][row]
    values = values if field.by_channel else values[None]
    start = int(batch[f"{name}_offsets"][row]) if is_packed else 0
    channels = int(batch[f"{name}_channels"][row]) if f"{name}_channels" in batch else None
    values = values[:channels, start : start + int(batch[f"{name}_lens"][row])]
    return (values.float() if values.is_floating_point() else values).numpy(force=True)
