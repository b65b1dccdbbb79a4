"""From the bytes that were read for a row of a batch to the sample that transforms see."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from streamload.errors import DataError
from streamload.pipeline.labels import joined_labels, labels_of
from streamload.pipeline.options import Sampling
from streamload.pipeline.selection.joined_items import first_step
from streamload.pipeline.spec import SampleSpec
from streamload.shards.fetcher import StoredSample
from streamload.shards.format.fields import ABSENT, ArrayField, Field, Stretch

Read = StoredSample | DataError
_MOST_ROUNDING = 2  # steps by which an array may fall short of the next sample's in a row


def decode_row(
    planned: SampleSpec,
    reads: Iterator[Read],
    fields: Sequence[Field],
    sampling: Sampling,
    room_for: Callable[[Field, Stretch], np.ndarray],
) -> tuple[dict[str, Any], StoredSample]:
    """The sample, and its first stored one. It takes the answers to its requests from `reads`."""
    if planned.members:
        return _decode_joined(planned, reads, fields, sampling, room_for)
    if isinstance(stored := next(reads), DataError):
        raise stored
    sample = labels_of(stored.label, planned, sampling)
    for field in fields:
        stretch = planned.stretches.get(field.name, ABSENT)
        sample[field.name] = out = room_for(field, stretch)
        if stretch is not ABSENT:
            _decode_into(field, stretch, stored, out)
    return sample, stored


def _decode_joined(
    planned: SampleSpec,
    reads: Iterator[Read],
    fields: Sequence[Field],
    sampling: Sampling,
    room_for: Callable[[Field, Stretch], np.ndarray],
) -> tuple[dict[str, Any], StoredSample]:
    own, before = ([next(reads) for _ in part] for part in (planned.members, planned.before))
    stored = [_whole(read) for read in own]
    labels_before = [read.label if isinstance(read, StoredSample) else None for read in before]
    sample = joined_labels([one.label for one in stored], labels_before, planned, sampling)
    for field in fields:
        stretch = planned.stretches.get(field.name, ABSENT)
        sample[field.name] = out = room_for(field, stretch)
        _join_into(field, planned.members, stored, out, is_end_to_end=bool(sampling.group_by))
    return sample, stored[0]


def _whole(read: Read) -> StoredSample:
    if isinstance(read, DataError):
        raise read
    return read


def _decode_into(field: Field, stretch: Stretch, stored: StoredSample, out: np.ndarray) -> None:
    try:
        field.decode_into(stored.payloads[field.name], stretch, out)
    except DataError as error:
        raise DataError(
            f"{stored}: its {field.name}: {error}; "
            "mend or convert it again, or pass on_error='skip'"
        ) from None


def _join_into(
    field: Field,
    members: Sequence[SampleSpec],
    stored: Sequence[StoredSample],
    out: np.ndarray,
    is_end_to_end: bool,
) -> None:
    """Each member lands at its time or, if the field is not aligned, behind the one before."""
    out[...] = field.padding if isinstance(field, ArrayField) else 0
    by_time, end = out.T if field.by_channel else out, 0
    for member, read in zip(members, stored):
        if not (stretch := member.stretches.get(field.name)):
            continue
        values = np.empty(field.shape_of(stretch.length, stretch.channels), field.dtype)
        _decode_into(field, stretch, read, values)
        start = int(first_step(member.offset, field.rate)) if field.aligned else end
        if (
            is_end_to_end
            and isinstance(field, ArrayField)
            and 0 < end < start <= end + _MOST_ROUNDING
        ):
            by_time[end:start] = by_time[end - 1 : end]  # so that no padding lies among tokens
        end = min(start + stretch.length, len(by_time))
        if field.by_channel:
            by_time[start:end, : len(values)] = values.T[: max(end - start, 0)]
        else:
            by_time[start:end] = values[: max(end - start, 0)]
