"""Samples in existing tars: WebDataset's, WeNet's, NeMo's and streamload's own.

A sample is a run of members with one key. Keys may hold dots, as in `utt_sp0.9.wav`, so a member's
key ends at its last dot. `KEY.word.suffix` then belongs to the sample KEY if it has no labels of
its own and the word names a field.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import groupby, islice
from typing import Any, NamedTuple

from msgspec import ValidationError, convert

from streamload.corpora.common.fields import PICKLES, from_file
from streamload.corpora.common.label_files import may_hold_labels
from streamload.corpora.common.options import FieldOption, ReadOptions
from streamload.corpora.common.paths import AUDIO_SUFFIXES, Paths, is_audio, warn_of_splits
from streamload.corpora.common.record import Blob, Record, StoredFeatures
from streamload.corpora.common.rows import Rows, unusable
from streamload.corpora.common.tarlists import expand, is_tar
from streamload.corpora.common.text import decode_text, parse_object, without_span
from streamload.corpora.cues import cue_segments, with_cues_set_aside
from streamload.corpora.nemo import nemo_labels, nemo_samples
from streamload.corpora.own_sets import record_of
from streamload.corpora.tar_unused import UnusedMembers
from streamload.errors import DataError
from streamload.limits import MAX_LINE_BYTES
from streamload.shards import manifest
from streamload.shards.fields import AUDIO, FEATURES, ArrayField, StoredField, check_field_name
from streamload.shards.labels import Label
from streamload.shards.writing import member_suffix
from streamload.storage.location import Location
from streamload.storage.tarstream import Member, members

_LABEL_WORDS = {"text", "transcript", "transcription", "meta", "metadata", "speaker", "lang"}
_KNOWN_WORDS = {"audio", "language", *_LABEL_WORDS}  # which never belong to a key
_LABEL_SUFFIXES = ("txt", "text", "transcript", "json", "cls", "spk", "speaker", "lang")
_NOT_SAMPLES = {"readme", "license", "licence", "metadata"}
_ENDS_IN_WORD = re.compile(r"(.*[^/])\.([A-Za-z][A-Za-z0-9_]*)")
_DOT_AND_WORD = re.compile(r"\.[A-Za-z]")
_TABLE = re.compile(r"(\.trans|transcripts?|prompts)\.txt$", re.IGNORECASE)  # no sample's own text
_KEY = "__key__"
_MAX_MEMBERS = 256

Scanned = tuple[Record, dict[str, bytes]]  # with the bytes of each field that is a member


def scan(tar: Location, options: ReadOptions) -> Iterator[Scanned]:
    """Each sample with its encoded fields, in one pass."""
    return _samples(tar, options, with_data=True)


def read_tars(source: Location, options: ReadOptions) -> Iterator[Record]:
    tars = expand(source.url, source.remote, options.allow_shell)
    if not is_tar(source.url):
        warn_of_splits([tar.name for tar in tars], source, options.notes)
    for tar in tars:
        if tar.is_pipe:
            raise DataError(
                f"{tar}: converting reads a tar twice, which a pipe cannot do; give a path or URL"
            )
        yield from (record for record, _ in _samples(tar, options, with_data=False))


def _samples(tar: Location, options: ReadOptions, with_data: bool) -> Iterator[Scanned]:
    if (labels := nemo_labels(tar)) is None:
        yield from _Reader(tar, options, with_data).samples()
        return
    stored = members(tar, lambda name, size: with_data)
    yield from (
        (record, {AUDIO: data}) for record, data in nemo_samples(tar, stored, labels, options)
    )


class _Group(NamedTuple):
    key: str
    members: dict[str, Member]  # by suffix: all that follows the key, in lower case


class _Reader:
    def __init__(self, tar: Location, options: ReadOptions, with_data: bool) -> None:
        self._tar, self._with_data, self._options = tar, with_data, options
        self._fields = [option for option in options.fields if not option.source.startswith("@")]
        self._audio_suffix = (options.audio_column or "").lower()
        self._text_suffix = (options.text_column or "").lower()
        self._dotted = [f".{s}" for s in (self._audio_suffix, self._text_suffix) if "." in s]
        self._as_written = not (options.id_column or options.text_column)
        for_rows = replace(options, id_column=options.id_column or _KEY)
        self._rows = Rows(for_rows, Paths(tar.parent, tar.parent.url), segments=False)
        self._unused = UnusedMembers(tar, options)

    def samples(self) -> Iterator[Scanned]:
        found, other = False, ""
        for stem, run in groupby(self._groups(), self._stem):
            while related := list(islice(run, _MAX_MEMBERS // 4)):
                for group in self._join(stem, related):
                    if scanned := self._sample(group):
                        found = True
                        self._unused.note_sample(group.key, bool(scanned[0].text))
                        yield from ((one, scanned[1]) for one in cue_segments(scanned[0]))
                    else:
                        for member in group.members.values():
                            other = member.name
                            self._unused.note_unused(member)
        self._unused.check()
        if other and not found:
            raise DataError(
                f"{self._tar} holds no audio, only members such as {other}; "
                "name the audio's suffix "
                "with --audio-column, or an array's with --field. "
                "Pickles (.data, .pyd, .pth) are never loaded"
            )

    @cached_property
    def _features(self) -> manifest.FeatureInfo | None:
        """Of streamload's own tars. Only the manifest beside them tells what their features are."""
        if self._options.is_streaming or self._tar.is_pipe:
            return None
        return manifest.features_of(self._tar.parent / manifest.NAME)

    def _groups(self) -> Iterator[_Group]:
        for key, run in groupby(self._named_members(), key=lambda item: item[0]):
            group = _Group(key, {})
            for _, suffix, member in run:
                self._add(group, suffix, member)
            yield group

    def _named_members(self) -> Iterator[tuple[str, str, Member]]:
        for member in members(self._tar, self._wanted):
            key, suffix = self._split(member.name)
            if key:
                yield key, suffix, member
            elif "." not in member.name.rpartition("/")[2]:
                self._unused.note_unused(member)

    def _add(self, group: _Group, suffix: str, member: Member) -> None:
        if suffix in group.members or len(group.members) == _MAX_MEMBERS:
            raise DataError(
                f"{self._tar}: {member.name} is stored twice, or its sample has too many members"
            )
        group.members[suffix] = member

    def _split(self, name: str) -> tuple[str, str]:
        """(key, suffix), or empty strings for a member that belongs to no sample."""
        folder, slash, base = name.rpartition("/")
        key, _, suffix = base.rpartition(".")
        if self._dotted:  # the user's suffixes have two words, and so may any other
            named = next((s for s in self._dotted if base.lower().endswith(s)), None)
            first_word = _DOT_AND_WORD.search(base)
            at = len(base) - len(named) if named else first_word.start() if first_word else len(key)
            key, suffix = base[:at], base[at + 1 :]
        is_hidden = base[:1] == "." or (name.startswith("__") and name.split("/")[0].endswith("__"))
        if not key or not suffix or is_hidden:
            return "", ""
        stem, _, word = key.rpartition(".")
        if stem and word.lower() in _KNOWN_WORDS:
            key, suffix = stem, f"{word}.{suffix}"
        return folder + slash + key, suffix.lower()

    def _stem(self, group: _Group) -> str:
        """KEY for a group KEY.word that could be a field of that sample, else its own key."""
        found = "." in group.key and _ENDS_IN_WORD.fullmatch(group.key)
        return found[1] if found and not any(map(self._is_label, group.members)) else group.key

    def _join(self, stem: str, related: list[_Group]) -> list[_Group]:
        """The samples among neighbouring groups with one stem."""
        if len(related) == 1 and related[0].key == stem:
            return related
        joined, apart = _Group(stem, {}), []
        own = [member for group in related if group.key == stem for member in group.members.items()]
        fields = self._field_options(dict(own))
        for group in related:
            word = "" if group.key == stem else group.key[len(stem) + 1 :].lower() + "."
            suffixes = {word + suffix: member for suffix, member in group.members.items()}
            is_named = any(_is_source(option, suffix) for option in fields for suffix in suffixes)
            if word and not is_named and any(map(self._is_audio, group.members)):
                apart.append(group)
            else:
                for suffix, member in suffixes.items():
                    self._add(joined, suffix, member)
        if apart and not self._audio_suffix and not self._options.is_streaming:
            self._check_unrelated(stem, joined, apart)
        return [joined, *apart] if joined.members else apart

    def _check_unrelated(self, stem: str, joined: _Group, apart: list[_Group]) -> None:
        """`talk.part1.wav` and `talk.part2.wav` are samples, but `a.noisy.wav` may not be."""
        words = [group.key[len(stem) + 1 :] for group in apart]
        if joined.members or (len(words) > 1 and not all(word[-1].isdigit() for word in words)):
            suffixes = [f"{word}.{next(iter(g.members))}" for word, g in zip(words, apart)]
            has_audio = any(suffix in AUDIO_SUFFIXES for suffix in joined.members)
            advice = [] if has_audio else [f"--audio-column {suffixes[0]}"]
            advice += [f"--field {word}" for word in words[not has_audio :]]
            raise DataError(
                f"{self._tar}: {', '.join(f'{stem}.{suffix}' for suffix in suffixes[:4])} may "
                f"belong to the sample {stem!r}. If so, convert or index with {' '.join(advice)}; "
                "if each is a sample of its own, "
                f"with --audio-column {suffixes[0].rpartition('.')[2]}"
            )

    def _is_audio(self, suffix: str) -> bool:
        return suffix == self._audio_suffix if self._audio_suffix else _is_sound(suffix)

    def _is_label(self, suffix: str) -> bool:
        return suffix.rpartition(".")[2] in _LABEL_SUFFIXES or suffix == self._text_suffix

    def _wanted(self, name: str, size: int) -> bool:
        suffix = self._split(name)[1]
        if self._is_label(suffix) and not self._is_audio(suffix):
            return size <= MAX_LINE_BYTES
        if (
            size <= MAX_LINE_BYTES
            and not _is_data(suffix)
            and may_hold_labels(name.rpartition("/")[2])
        ):
            return True
        is_named = any(
            _is_source(option, name.lower().partition(".")[2]) for option in self._fields
        )
        return self._with_data and (self._is_audio(suffix) or _is_data(suffix) or is_named)

    def _field_options(self, stored: dict[str, Member]) -> list[FieldOption]:
        """Those that the user named, and those that one of streamload's own samples describes."""
        return [*self._fields, *(self._own_fields(stored) or ())]

    def _own_fields(self, stored: dict[str, Member]) -> list[FieldOption] | None:
        if "json" not in stored or b'"fields":' not in stored["json"].data:
            return None
        with suppress(DataError, ValidationError):
            row = parse_object(decode_text(stored["json"].data))
            convert(row, Label)
            fields = convert(row.get("fields"), list[StoredField])
            return [_option_of(f) for f in fields if all(f.name != o.name for o in self._fields)]
        return None

    def _sample(self, group: _Group) -> Scanned | None:
        """None for members that are no sample, such as a README."""
        rest, fields = dict(group.members), {}
        for option in self._field_options(group.members):
            if suffix := next(
                (s for s in rest if _is_source(option, s) and not self._is_label(s)), ""
            ):
                fields[option] = rest.pop(suffix)
        audio = rest.pop(next(filter(self._is_audio, rest), ""), None)
        names = (member.name for member in rest.values())
        is_labelled = any(map(self._is_label, rest)) and not any(map(_TABLE.search, names))
        if (
            not audio
            and not fields
            and (not is_labelled or group.key.rpartition("/")[2].lower() in _NOT_SAMPLES)
        ):
            return None
        where = f"{self._tar}:{(audio or list(group.members.values())[-1]).name}"
        try:
            record = self._record(group, where, audio, rest, bool(fields))
            for option, member in fields.items():
                record.fields[option.name] = from_file(
                    option, [Blob.in_tar(self._tar, member)], member.name
                )
        except DataError as error:
            record = unusable(group.key, where, error)
        data = {option.name: member.data for option, member in fields.items()}
        if record.features:
            data[FEATURES] = rest.pop("llc" if "llc" in rest else "npy").data
        for suffix, member in rest.items():
            if _is_data(suffix) or suffix.rpartition(".")[2] in PICKLES:
                self._options.notes.unnamed.add(suffix)
            elif not self._is_label(suffix):
                self._unused.note_unused(member, suffix)
        return record, data | ({AUDIO: audio.data} if audio else {})

    def _record(
        self,
        group: _Group,
        where: str,
        audio: Member | None,
        rest: dict[str, Member],
        has_fields: bool,
    ) -> Record:
        own_fields = self._own_fields(rest)
        is_described = any(option.name == FEATURES for option in own_fields or ())
        features = None if is_described else self._own_features(rest)
        if audio is None and not has_fields and own_fields is None and not features:
            raise DataError(
                f"the sample has {', '.join(rest)} but no audio; its members must lie side by side "
                "(pack with tar --sort=name), "
                "an unusual audio suffix is named with --audio-column, "
                "and arrays with --field"
            )
        for member in filter(lambda member: member.link, group.members.values()):
            raise DataError(
                f"{member.name} is a link; pack with tar --dereference --hard-dereference"
            )
        for option in own_fields or ():
            check_field_name(option.name)
            if not any(_is_source(option, suffix) for suffix in group.members):
                raise DataError(
                    f"the member of the field {option.name!r} is missing; copy the tar again"
                )
        row, blobs = self._labels(rest), (Blob.in_tar(self._tar, audio),) if audio else ()
        if "meta" in row and self._as_written:
            with suppress(ValidationError):
                record = record_of(convert(row, Label), where)
                record.audio, record.features = blobs, features
                return record
        if not self._options.id_column:
            row[_KEY] = group.key
        record = self._rows.record(with_cues_set_aside(row), where, blobs, group.key)
        record.features = features
        return record

    def _own_features(self, stored: dict[str, Member]) -> StoredFeatures | None:
        member = stored.get("llc") or stored.get("npy")
        if member is None or not (info := self._features):
            return None
        return StoredFeatures(
            Blob.in_tar(self._tar, member), "own", info.frame_shift, info.settings
        )

    def _labels(self, stored: dict[str, Member]) -> dict[str, Any]:
        row: dict[str, Any] = {}
        for suffix, member in stored.items():
            if not self._is_label(suffix):
                continue
            if member.size > MAX_LINE_BYTES:
                raise DataError(
                    f"{member.name} is larger than the limit of {MAX_LINE_BYTES >> 20} MB for "
                    "labels"
                )
            if suffix.endswith("json"):
                row = parse_object(decode_text(member.data)) | row
            else:
                name = suffix if suffix == self._text_suffix else suffix.removesuffix(".txt")
                row[name] = without_span(decode_text(member.data))
        return row


def _is_sound(suffix: str) -> bool:
    return suffix in AUDIO_SUFFIXES or suffix == "audio" or is_audio(suffix)


def _is_data(suffix: str) -> bool:
    return _is_sound(suffix) or suffix.rpartition(".")[2] in ("npy", "llc")


def _is_source(option: FieldOption, suffix: str) -> bool:
    """`clean`, `clean.` and `clean.wav` all name the member KEY.clean.wav."""
    word, dot, _ = suffix.rpartition(".")
    return option.source.lower() in (suffix, word, word + dot)


def _option_of(field: StoredField) -> FieldOption:
    if isinstance(field, ArrayField):
        return FieldOption(field.name, member_suffix(field.name, "npy"), field.rate, field.dtype)
    return FieldOption(field.name, f"{field.name}.", aligned=field.aligned)
