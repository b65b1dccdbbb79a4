"""What the user tells a reader, and what the reader tells back about the corpus."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from streamload.corpora.record import Record
from streamload.storage.location import suffix_of

NO_COLUMN = "none"  # as the value of a column option: the corpus has no such column
TIME_UNITS = ("s", "ms", "samples")
USE_AN_ITERABLE = (
    "a corpus in any other layout converts from Python, as streamload.convert(dicts, out) with "
    'dicts such as {"id": ..., "audio": path, "text": ...}'
)


class FieldOption(NamedTuple):
    """One value of `--field`."""

    name: str
    source: str  # a column, tar suffix, Kaldi file or custom field; with @, a file of frame labels
    rate: float | None = None
    dtype: str | None = None
    aligned: bool = True


@dataclass
class Notes:
    """How a reader understood a corpus, and all of it that went unused."""

    format: str = ""
    roles: dict[str, str] = field(default_factory=dict)  # which column became the text, and so on
    unnamed: set[str] = field(default_factory=set)  # what looks like a field, but was not named
    unused: Counter[str] = field(default_factory=Counter)  # such as "rows marked _skipme"
    warnings: set[str] = field(default_factory=set)
    unused_label: str = ""  # the first whose sample may mean only a part of its audio
    # Is told of segments that are passed over, since they leave speech between their neighbours.
    on_left_out: Callable[[Record], None] | None = None

    def add(self, other: "Notes") -> None:
        self.unnamed |= other.unnamed
        self.unused += other.unused
        self.warnings |= other.warnings
        self.unused_label = self.unused_label or other.unused_label

    def leave_out(self, segment: Record) -> None:
        if self.on_left_out:
            self.on_left_out(segment)

    def count_unused_file(self, name: str, kind: str) -> None:
        """`kind` is "files", or "members" of a tar."""
        suffix = suffix_of(name)
        self.unused[f".{suffix} {kind}" if suffix else f"{kind} without a suffix"] += 1

    def left_out(self) -> tuple[str, ...]:
        counted = (f"{what} ({count:,})" for what, count in sorted(self.unused.items()))
        return *sorted(self.unnamed), *counted


class NamedColumns(NamedTuple):
    """The columns that the user named."""

    audio: str | None = None
    text: str | None = None
    id: str | None = None
    speaker: str | None = None
    start: str | None = None
    end: str | None = None
    channel: str | None = None


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    format: str | None = None  # None: detect it
    audio_column: str | None = None
    text_column: str | None = None
    id_column: str | None = None
    speaker_column: str | None = None
    start_column: str | None = None
    end_column: str | None = None
    channel_column: str | None = None
    time_unit: str | None = None
    columns: tuple[str, ...] = ()  # of a table without a header
    subset: str | None = None
    fields: tuple[FieldOption, ...] = ()
    audio_root: str | None = None  # where relative paths start, and where recordings are sought
    rttm: str | None = None
    uem: str | None = None
    # The rest describe the run and not the corpus.
    allow_shell: bool = False
    needs_audio: bool = True  # False if only stored features are kept
    in_place: bool = False  # the audio is to be indexed, so it must be readable by range
    is_preview: bool = False  # only the first records are wanted, and soon
    is_streaming: bool = False  # a loader is reading, whose user has none of these options
    notes: Notes = field(default_factory=Notes)

    @property
    def named(self) -> NamedColumns:
        return NamedColumns(*(getattr(self, f"{role}_column") for role in NamedColumns._fields))

    def given(self) -> list[str]:
        """The options on the corpus that have a value, apart from the format."""
        names = [f"{role}_column" for role in NamedColumns._fields]
        names += ["time_unit", "columns", "subset", "fields", "audio_root", "rttm", "uem"]
        return [name for name in names if getattr(self, name)]
