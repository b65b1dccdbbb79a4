"""The JSON beside a recording that `convert` stored whole. It lists the recording's segments."""

from typing import Any

import msgspec

from streamload.corpora.formats.own_sets import record_of
from streamload.corpora.record import Record
from streamload.errors import CorpusError
from streamload.shards.format.labels import Label


class StoredStretch(msgspec.Struct):
    start: int  # in frames
    frames: int
    label: Any


class Stretches(msgspec.Struct):
    stretches: list[StoredStretch]
    audio_only: bool  # whether the segments have no other field


def stored_segments(record: Record) -> list[Record]:
    """The segments that a tar's sample lists in this way, or none."""
    if "stretches" not in record.meta:
        return []
    try:
        listing = msgspec.convert(record.meta, Stretches)
        labels = [msgspec.convert(stretch.label, Label) for stretch in listing.stretches]
    except msgspec.ValidationError:
        return []
    if not listing.audio_only:
        raise CorpusError(
            f"{record.where} is a whole recording whose segments have other fields too, which only "
            "the set's indexes join up; give the set's folder in place of its tars"
        )
    segments = [record_of(label, record.where) for label in labels]
    for segment, stretch in zip(segments, listing.stretches):
        segment.audio, segment.in_samples = record.audio, True
        segment.start, segment.end = stretch.start, stretch.start + stretch.frames
    return segments
