"""Which members of a tar form a sample.

A sample is a run of members with one key. Keys may hold dots, as in `utt_sp0.9.wav`, so a member's
key ends at its last dot. `KEY.word.suffix` then belongs to the sample KEY if it has no labels of
its own and the word names a field.

    a.wav  a.txt  a.clean.wav     with --field clean, one sample with the key a
    b.1.wav  b.2.wav              two samples, with the keys b.1 and b.2
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby, islice
from typing import NamedTuple

from msgspec import ValidationError, convert

from streamload.corpora.options import FieldOption, ReadOptions
from streamload.corpora.parsing.paths import AUDIO_SUFFIXES, is_audio
from streamload.corpora.parsing.stray_labels import may_hold_labels
from streamload.corpora.parsing.text import decode_text, parse_object
from streamload.corpora.tars.unused_members import UnusedMembers
from streamload.errors import DataError
from streamload.limits import MAX_LINE_BYTES
from streamload.shards.format.fields import ArrayField, StoredField
from streamload.shards.format.labels import Label
from streamload.shards.writer import member_suffix
from streamload.storage.location import Location
from streamload.storage.tar import Member, members

_LABEL_WORDS = {"text", "transcript", "transcription", "meta", "metadata", "speaker", "lang"}
_KNOWN_WORDS = {"audio", "language", *_LABEL_WORDS}  # which never belong to a key
_LABEL_SUFFIXES = ("txt", "text", "transcript", "json", "cls", "spk", "speaker", "lang")
_ENDS_IN_WORD = re.compile(r"(.*[^/])\.([A-Za-z][A-Za-z0-9_]*)")
_DOT_AND_WORD = re.compile(r"\.[A-Za-z]")
_MAX_MEMBERS = 256


class Group(NamedTuple):
    key: str
    members: dict[str, Member]  # by suffix: all that follows the key, in lower case


class Grouper:
    """Reads a tar once. Labels come with their bytes, and with `with_data` fields do too."""

    def __init__(
        self, tar: Location, options: ReadOptions, with_data: bool, unused: UnusedMembers
    ) -> None:
        self._tar, self._options, self._with_data, self._unused = tar, options, with_data, unused
        self._fields = [option for option in options.fields if not option.source.startswith("@")]
        self._audio_suffix = (options.audio_column or "").lower()
        self.text_suffix = (options.text_column or "").lower()
        self._dotted = [f".{s}" for s in (self._audio_suffix, self.text_suffix) if "." in s]

    def __iter__(self) -> Iterator[Group]:
        for stem, run in groupby(self._groups(), self._stem):
            while related := list(islice(run, _MAX_MEMBERS // 4)):
                yield from self._join(stem, related)

    def _groups(self) -> Iterator[Group]:
        for key, run in groupby(self._named_members(), key=lambda item: item[0]):
            group = Group(key, {})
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

    def _add(self, group: Group, suffix: str, member: Member) -> None:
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
            if named:
                key = base[: -len(named)]
            elif first_word := _DOT_AND_WORD.search(base):
                key = base[: first_word.start()]
            suffix = base[len(key) + 1 :]
        is_hidden = base[:1] == "." or (name.startswith("__") and name.split("/")[0].endswith("__"))
        if not key or not suffix or is_hidden:
            return "", ""
        stem, _, word = key.rpartition(".")
        if stem and word.lower() in _KNOWN_WORDS:
            key, suffix = stem, f"{word}.{suffix}"
        return folder + slash + key, suffix.lower()

    def _stem(self, group: Group) -> str:
        """KEY for a group KEY.word that could be a field of that sample, else its own key."""
        found = "." in group.key and _ENDS_IN_WORD.fullmatch(group.key)
        return found[1] if found and not any(map(self.is_label, group.members)) else group.key

    def _join(self, stem: str, related: list[Group]) -> list[Group]:
        """The samples among neighbouring groups with one stem."""
        if len(related) == 1 and related[0].key == stem:
            return related
        joined, apart = Group(stem, {}), []
        own = [member for group in related if group.key == stem for member in group.members.items()]
        fields = self.field_options(dict(own))
        for group in related:
            word = "" if group.key == stem else group.key[len(stem) + 1 :].lower() + "."
            suffixes = {word + suffix: member for suffix, member in group.members.items()}
            is_named = any(is_source(option, suffix) for option in fields for suffix in suffixes)
            if word and not is_named and any(map(self.is_audio, group.members)):
                apart.append(group)
            else:
                for suffix, member in suffixes.items():
                    self._add(joined, suffix, member)
        if apart and not self._audio_suffix and not self._options.is_streaming:
            self._check_unrelated(stem, joined, apart)
        return [joined, *apart] if joined.members else apart

    def _check_unrelated(self, stem: str, joined: Group, apart: list[Group]) -> None:
        """`talk.part1.wav` and `talk.part2.wav` are samples, but `a.noisy.wav` may not be."""
        words = [group.key[len(stem) + 1 :] for group in apart]
        if joined.members or (len(words) > 1 and not all(word[-1].isdigit() for word in words)):
            suffixes = [f"{word}.{next(iter(g.members))}" for word, g in zip(words, apart)]
            has_audio = any(suffix in AUDIO_SUFFIXES for suffix in joined.members)
            advice = [] if has_audio else [f"--audio-column {suffixes[0]}"]
            advice += [f"--field {word}" for word in (words if has_audio else words[1:])]
            raise DataError(
                f"{self._tar}: {', '.join(f'{stem}.{suffix}' for suffix in suffixes[:4])} may "
                f"belong to the sample {stem!r}. If so, convert or index with {' '.join(advice)}; "
                "if each is a sample of its own, "
                f"with --audio-column {suffixes[0].rpartition('.')[2]}"
            )

    def is_audio(self, suffix: str) -> bool:
        return suffix == self._audio_suffix if self._audio_suffix else _is_sound(suffix)

    def is_label(self, suffix: str) -> bool:
        return suffix.rpartition(".")[2] in _LABEL_SUFFIXES or suffix == self.text_suffix

    def _wanted(self, name: str, size: int) -> bool:
        suffix = self._split(name)[1]
        if self.is_label(suffix) and not self.is_audio(suffix):
            return size <= MAX_LINE_BYTES
        is_small_text = size <= MAX_LINE_BYTES and not is_data(suffix)
        if is_small_text and may_hold_labels(name.rpartition("/")[2]):
            return True
        is_named = any(is_source(option, name.lower().partition(".")[2]) for option in self._fields)
        return self._with_data and (self.is_audio(suffix) or is_data(suffix) or is_named)

    def field_options(self, stored: dict[str, Member]) -> list[FieldOption]:
        """Those that the user named, and those that one of streamload's own samples describes."""
        return [*self._fields, *(self.own_fields(stored) or ())]

    def own_fields(self, stored: dict[str, Member]) -> list[FieldOption] | None:
        if "json" not in stored or b'"fields":' not in stored["json"].data:
            return None
        with suppress(DataError, ValidationError):
            row = parse_object(decode_text(stored["json"].data))
            convert(row, Label)
            fields = convert(row.get("fields"), list[StoredField])
            return [_option_of(f) for f in fields if all(f.name != o.name for o in self._fields)]
        return None


def _is_sound(suffix: str) -> bool:
    return suffix in AUDIO_SUFFIXES or suffix == "audio" or is_audio(suffix)


def is_data(suffix: str) -> bool:
    return _is_sound(suffix) or suffix.rpartition(".")[2] in ("npy", "llc")


def is_source(option: FieldOption, suffix: str) -> bool:
    """`clean`, `clean.` and `clean.wav` all name the member KEY.clean.wav."""
    word, dot, _ = suffix.rpartition(".")
    return option.source.lower() in (suffix, word, word + dot)


def _option_of(field: StoredField) -> FieldOption:
    if isinstance(field, ArrayField):
        return FieldOption(field.name, member_suffix(field.name, "npy"), field.rate, field.dtype)
    return FieldOption(field.name, f"{field.name}.", aligned=field.aligned)
