"""Samples in existing tars: WebDataset's, WeNet's, NeMo's and streamload's own."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from msgspec import ValidationError, convert, structs

from streamload.corpora.formats.own_sets import record_of
from streamload.corpora.options import USE_AN_ITERABLE, ReadOptions
from streamload.corpora.parsing.further_fields import PICKLES, from_file
from streamload.corpora.parsing.paths import Paths, warn_of_splits
from streamload.corpora.parsing.rows import Rows, unusable
from streamload.corpora.parsing.text import decode_text, parse_object, without_span
from streamload.corpora.record import Blob, Record, StoredFeatures
from streamload.corpora.tars.groups import Group, Grouper, is_data, is_source
from streamload.corpora.tars.nemo import nemo_labels, nemo_samples
from streamload.corpora.tars.patterns import expand, is_tar
from streamload.corpora.tars.stretches import stored_segments
from streamload.corpora.tars.unused_members import UnusedMembers
from streamload.errors import CorpusError, DataError
from streamload.limits import MAX_LINE_BYTES
from streamload.shards.format import manifest
from streamload.shards.format.fields import AUDIO, FEATURES, check_field_name
from streamload.shards.format.labels import Label
from streamload.storage.location import Location
from streamload.storage.tar import Member, members

_NOT_SAMPLES = {"readme", "license", "licence", "metadata"}
_TABLE = re.compile(r"(\.trans|transcripts?|prompts)\.txt$", re.IGNORECASE)  # no sample's own text
_KEY, _CUES = "__key__", "transcript_cues"

Scanned = tuple[Record, dict[str, bytes]]  # with the bytes of each field that is a member


def scan(tar: Location, options: ReadOptions) -> Iterator[Scanned]:
    """Each sample with its encoded fields, in one pass."""
    return _samples(tar, options, with_data=True)


def read_tars(source: Location, options: ReadOptions) -> Iterator[Record]:
    tars = expand(source.url, source.remote, options.allow_shell)
    if options.is_preview and not is_tar(source.url):
        warn_of_splits([tar.name for tar in tars], source, options.notes)
    for tar in tars:
        if tar.is_pipe:
            raise DataError(
                f"{tar}: converting reads a tar twice, which a pipe cannot do; give a path or URL"
            )
        yield from (record for record, _ in _samples(tar, options, with_data=False))


def _samples(tar: Location, options: ReadOptions, with_data: bool) -> Iterator[Scanned]:
    if (labels := nemo_labels(tar)) is None:
        yield from _TarReader(tar, options, with_data).samples()
        return
    stored = members(tar, lambda name, size: with_data)
    for record, data in nemo_samples(tar, stored, labels, options):
        yield record, {AUDIO: data}


class _TarReader:
    def __init__(self, tar: Location, options: ReadOptions, with_data: bool) -> None:
        self._tar, self._options = tar, options
        self._as_written = not (options.id_column or options.text_column)
        for_rows = replace(options, id_column=options.id_column or _KEY)
        paths = Paths(tar.parent, None, usual=tar.parent.url)
        self._rows = Rows(for_rows, paths, segments=False)
        self._unused = UnusedMembers(tar, options)
        self._grouper = Grouper(tar, options, with_data, self._unused)

    def samples(self) -> Iterator[Scanned]:
        found, other = False, ""
        for group in self._grouper:
            if scanned := self._sample(group):
                found, (record, data) = True, scanned
                self._unused.note_sample(group.key, bool(record.text))
                segments = stored_segments(record) or _cue_segments(record)
                yield from ((segment, data) for segment in segments)
            else:
                for member in group.members.values():
                    other = member.name
                    self._unused.note_unused(member)
        self._unused.check()
        if other and not found:
            raise DataError(
                f"{self._tar} holds no audio, only members such as {other}; name the audio's "
                "suffix with --audio-column, or an array's with --field. Pickles (.data, .pyd, "
                ".pth) are never loaded"
            )

    @cached_property
    def _features(self) -> manifest.FeatureInfo | None:
        """Of streamload's own tars. Only the manifest beside them tells what their features are."""
        if self._options.is_streaming or self._tar.is_pipe:
            return None
        return manifest.features_of(self._tar.parent / manifest.NAME)

    def _sample(self, group: Group) -> Scanned | None:
        """None for members that are no sample, such as a README."""
        grouper, rest, fields = self._grouper, dict(group.members), {}
        for option in grouper.field_options(group.members):
            sources = (s for s in rest if is_source(option, s) and not grouper.is_label(s))
            if suffix := next(sources, ""):
                fields[option] = rest.pop(suffix)
        audio = rest.pop(next(filter(grouper.is_audio, rest), ""), None)
        if not audio and not fields and not self._are_labels_of_a_sample(group.key, rest):
            return None
        where = f"{self._tar}:{(audio or list(group.members.values())[-1]).name}"
        try:
            record = self._record(group, where, audio, rest, has_fields=bool(fields))
            for option, member in fields.items():
                blob = Blob.in_tar(self._tar, member)
                record.fields[option.name] = from_file(option, [blob], member.name)
        except DataError as error:
            record = unusable(group.key, where, error)
        data = {option.name: member.data for option, member in fields.items()}
        if record.features:
            data[FEATURES] = rest.pop("llc" if "llc" in rest else "npy").data
        for suffix, member in rest.items():
            if is_data(suffix) or suffix.rpartition(".")[2] in PICKLES:
                self._options.notes.unnamed.add(suffix)
            elif not grouper.is_label(suffix):
                self._unused.note_unused(member, suffix)
        return record, data | ({AUDIO: audio.data} if audio else {})

    def _are_labels_of_a_sample(self, key: str, stored: dict[str, Member]) -> bool:
        """Unlike a README, or a table with the transcripts of many samples."""
        is_table = any(_TABLE.search(member.name) for member in stored.values())
        is_about_the_corpus = is_table or key.rpartition("/")[2].lower() in _NOT_SAMPLES
        return any(map(self._grouper.is_label, stored)) and not is_about_the_corpus

    def _record(
        self,
        group: Group,
        where: str,
        audio: Member | None,
        rest: dict[str, Member],
        has_fields: bool,
    ) -> Record:
        own_fields = self._grouper.own_fields(rest)
        is_described = any(option.name == FEATURES for option in own_fields or ())
        features = None if is_described else self._own_features(rest)
        if audio is None and not has_fields and own_fields is None and not features:
            raise DataError(
                f"the sample has {', '.join(rest)} but no audio; its members must lie side by side "
                "(pack with tar --sort=name), an unusual audio suffix is named with "
                "--audio-column, and arrays with --field"
            )
        if links := [member.name for member in group.members.values() if member.link]:
            raise DataError(f"{links[0]} is a link; pack with tar --dereference --hard-dereference")
        for option in own_fields or ():
            check_field_name(option.name)
            if not any(is_source(option, suffix) for suffix in group.members):
                raise DataError(
                    f"the member of the field {option.name!r} is missing; copy the tar again"
                )
        row = self._labels(rest)
        blobs = (Blob.in_tar(self._tar, audio),) if audio else ()
        if "meta" in row and self._as_written:
            with suppress(ValidationError):
                record = record_of(convert(row, Label), where)
                record.audio, record.features = blobs, features
                return record
        if not self._options.id_column:
            row[_KEY] = group.key
        cues = row.get("transcript")
        if type(cues) is list and all(type(cue) is dict and "start" in cue for cue in cues):
            row[_CUES], row["transcript"] = cues, ""  # `_cue_segments` finds them in meta
        record = self._rows.record(row, where, blobs, group.key)
        record.features = features
        return record

    def _own_features(self, stored: dict[str, Member]) -> StoredFeatures | None:
        member = stored.get("llc") or stored.get("npy")
        if member is None or not (info := self._features):
            return None
        blob = Blob.in_tar(self._tar, member)
        return StoredFeatures(blob, "own", info.frame_shift, info.settings)

    def _labels(self, stored: dict[str, Member]) -> dict[str, Any]:
        row: dict[str, Any] = {}
        for suffix, member in stored.items():
            if not self._grouper.is_label(suffix):
                continue
            if member.size > MAX_LINE_BYTES:
                limit = MAX_LINE_BYTES >> 20
                raise DataError(f"{member.name} is larger than the limit of {limit} MB for labels")
            if suffix.endswith("json"):
                row = parse_object(decode_text(member.data)) | row
            else:
                is_named = suffix == self._grouper.text_suffix
                name = suffix if is_named else suffix.removesuffix(".txt")
                row[name] = without_span(decode_text(member.data))
        return row


def _cue_segments(record: Record) -> Iterator[Record]:
    """The record, or a segment for each of its subtitles, which YODAS times in milliseconds."""
    if not (cues := record.meta.pop(_CUES, None)):
        yield record
        return
    times = [cue[key] for cue in cues for key in ("start", "end", "duration") if key in cue]
    if any(type(time) is not int for time in times) or (max(times) < 1000 and any(times)):
        raise CorpusError(
            f"{record.where}: the transcript lists cues whose times are not clearly whole "
            f"milliseconds; {USE_AN_ITERABLE}"
        )
    next_starts = [*(cue["start"] for cue in cues[1:]), None]
    for number, (cue, next_start) in enumerate(zip(cues, next_starts)):
        start = cue.pop("start")
        end = start + cue.pop("duration") if "duration" in cue else cue.pop("end", next_start)
        has_length = end is None or 0 <= start < end
        yield structs.replace(
            record,
            id=f"{record.id}#{number}",
            text=str(cue.pop("text", None) or ""),
            meta=record.meta | cue,
            start=start / 1000,
            end=None if end is None else end / 1000,
            problem=None if has_length else f"cue {number} has no length; mend its times",
        )
