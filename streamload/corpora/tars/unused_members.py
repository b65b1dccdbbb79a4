"""The members of a tar that no sample uses. A corpus as published keeps its transcripts in such."""

from collections import deque

from streamload.corpora.options import NO_COLUMN, ReadOptions
from streamload.corpora.parsing.stray_labels import ANNOTATIONS, may_hold_labels, says_something_of
from streamload.errors import CorpusError
from streamload.limits import MAX_LINE_BYTES
from streamload.storage.location import Location, suffix_of
from streamload.storage.tar import Member

_KEPT_STEMS, _KEPT_TABLES, _KEPT_BYTES = 100_000, 20, 16_000


class UnusedMembers:
    def __init__(self, tar: Location, options: ReadOptions) -> None:
        self._tar, self._options = tar, options
        self._stems: set[str] = set()
        self._has_text, self._beside, self._last_key = False, "", ""
        self._tables: deque[Member] = deque(maxlen=_KEPT_TABLES)

    def note_sample(self, key: str, has_text: bool) -> None:
        """mix.s1.wav and mix.s2.wav are two samples, though they may be meant as one."""
        self._has_text |= has_text
        if not self._has_text and len(self._stems) < _KEPT_STEMS:
            self._stems.add(key.rpartition("/")[2])
        stem, _, word = key.rpartition(".")
        before = self._last_key
        self._last_key = key
        is_related = stem and word[:1].isalpha() and stem in (before, before.rpartition(".")[0])
        if is_related and not self._options.audio_column:
            self._options.notes.warnings.add(
                "neighbouring members whose keys differ only in a last word are taken as "
                "separate samples; if they are one sample's fields, convert or index with "
                "--audio-column WORD.SUFFIX and --field WORD"
            )

    def note_unused(self, member: Member, suffix_in_sample: str = "") -> None:
        name = member.name.rpartition("/")[2]
        self._options.notes.count_unused_file(name, "members")
        if suffix_in_sample and suffix_of(name) in ANNOTATIONS:
            self._beside = suffix_in_sample
        elif not suffix_in_sample and may_hold_labels(name):
            self._tables.append(member._replace(data=member.data[:_KEPT_BYTES]))

    def check(self) -> None:
        """At the tar's end: samples without any text must not have had their labels at hand."""
        if self._has_text or not self._stems or self._options.text_column == NO_COLUMN:
            return
        if table := next(filter(self._labels_the_samples, self._tables), None):
            what, remedy = table.name, "unpack the archive first and convert its folder"
        elif self._beside:
            what = f".{self._beside} members"
            remedy = f"if they are plain text pass --text-column {self._beside}"
        else:
            return
        problem = (
            f"{self._tar} holds {what}, whose labels would go unused; {remedy}, "
            "or take the audio alone with --text-column none"
        )
        if not self._options.is_streaming:
            raise CorpusError(problem)
        self._options.notes.warnings.add(problem)

    def _labels_the_samples(self, table: Member) -> bool:
        is_named_after = table.name.rpartition("/")[2].partition(".")[0] in self._stems
        if table.size > MAX_LINE_BYTES or (is_named_after and suffix_of(table.name) in ANNOTATIONS):
            return True
        return says_something_of(table.data.decode(errors="replace").splitlines(), self._stems)
