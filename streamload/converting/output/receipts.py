"""What a run produces: its file names, the receipts that let it resume, and its summary."""

import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import msgspec

from streamload.checks import check_choice
from streamload.converting.findings.tally import Findings, warnings_of
from streamload.corpora.options import ReadOptions
from streamload.errors import DataError
from streamload.shards.format import manifest
from streamload.shards.format.fields import AUDIO, CORE_FIELDS, StoredField
from streamload.shards.format.file_table import Place
from streamload.shards.format.index import Index
from streamload.shards.format.seek_tables import (
    SeekTables,
    bytes_to_read,
    encode_tables,
    needed_parts,
)
from streamload.shards.format.tar_paths import folder_name_from, name_from
from streamload.shards.reader import ShardReader
from streamload.storage.location import Location
from streamload.units import MICROS

CLAIM = ".receipts"
SKIPPED = "skipped.jsonl"


class Skip(msgspec.Struct):
    id: str
    where: str
    reason: str


class Receipt(msgspec.Struct):
    """What one shard was made from, and what came of it."""

    inputs: str = ""
    shard: manifest.Shard | None = None  # None if all its samples were skipped
    index_size: int = 0
    features: manifest.FeatureInfo | None = None
    skips: list[Skip] = []
    without_text: int = 0
    fields: list[StoredField] = []
    findings: Findings = msgspec.field(default_factory=Findings)

    @property
    def seconds(self) -> float:
        return self.shard.micros / MICROS if self.shard else 0.0

    def write_index(
        self,
        file: Location,
        index: Index,
        labels: Sequence[bytes],
        seek_tables: SeekTables,
        tar: str,
        tar_size: int | None = None,
        tar_crc: int | None = None,
    ) -> None:
        """Write the shard's index, and note the shard for the manifest."""
        data, crc = index.encode(labels)
        data += encode_tables(seek_tables)
        file.write(data)
        self.shard = manifest.describe(tar, file.name, index, crc, tar_size, tar_crc)
        self.index_size = len(data)
        self.without_text = int((index.rows["characters"] == 0).sum())

    def write_index_in_place(
        self,
        file: Location,
        index: Index,
        labels: Sequence[bytes],
        places: Sequence[Mapping[str, Place]],
        seek_tables: SeekTables,
    ) -> None:
        """The same for a shard without a tar. `places` says where each row's fields lie."""
        index, folders = index.in_place(places)
        tables = needed_parts(seek_tables, index)
        self.write_index(file, index, labels, tables, tar="")
        assert self.shard
        self.shard.folders = [folder_name_from(file.parent, folder) for folder in folders]
        is_remote = any(file.at(folder).is_remote for folder in folders)
        self.shard.remote_runs = is_remote and index.lies_in_runs
        if tables:  # windows are sized by this, and a few segments may lie in long recordings
            self.shard.audio_bytes = bytes_to_read(tables, index, AUDIO)

    def write_derived_index(
        self,
        out: Location,
        number: int,
        parent: ShardReader,
        index: Index,
        labels: Sequence[bytes],
        tables: SeekTables,
        added: Sequence[manifest.AddedTar] = (),
    ) -> None:
        """The same for a shard whose files are those of `parent`, and any tars that are `added`."""
        entry = parent.entry
        file = out / shard_name(number, "idx")
        if parent.tar:
            tar = name_from(out, parent.tar.location)
            self.write_index(file, index, labels, tables, tar, entry.tar_size, entry.tar_crc)
        else:
            names = [n for n in (*CORE_FIELDS, *parent.index.further) if not parent.file_of(n)]
            places = [parent.places(index, row, names) for row in range(len(index))]
            self.write_index_in_place(file, index, labels, places, tables)
        assert self.shard
        self.shard.added = [
            msgspec.structs.replace(earlier, tar=name_from(out, file.location))
            for earlier, file in zip(entry.added, parent.added)
        ] + list(added)


class Claim(msgspec.Struct):
    """Marks a folder as a conversion's own. Once that has finished, it holds all the receipts."""

    layout: str
    parts: int = 1
    receipts: list[Receipt] = []
    in_place: bool = False  # the run is one of `index`, which owns no tars


@dataclass(frozen=True)
class Summary:
    """What a run of `convert` or its like produced. It counts samples, unless noted."""

    samples: int
    hours: float
    shards: int
    bytes: int
    skipped: int
    without_text: int
    reused: int  # shards that an earlier run had finished
    # The number of samples that have each further field.
    fields: dict[str, int] = field(default_factory=dict, hash=False)
    left_out: tuple[str, ...] = ()  # all of the corpus that went unused
    preview: str = ""  # of a dry run: how the corpus was understood
    warnings: tuple[str, ...] = ()  # signs that the corpus was misread, each with any examples

    @classmethod
    def of(
        cls, receipts: Sequence[Receipt], skipped: int, reused: int = 0, unused: Iterable[str] = ()
    ) -> "Summary":
        shards = [receipt.shard for receipt in receipts if receipt.shard]
        fields = Counter[str]()
        for shard in shards:
            fields.update({name: totals.samples for name, totals in shard.fields.items()})
        return cls(
            samples=sum(shard.samples for shard in shards),
            hours=sum(receipt.seconds for receipt in receipts) / 3600,
            shards=len(shards),
            bytes=sum(shard.tar_size or shard.payload_bytes for shard in shards),
            skipped=skipped,
            without_text=sum(receipt.without_text for receipt in receipts),
            reused=reused,
            fields=dict(+fields),
            left_out=tuple(unused),
        )


def with_warnings(summary: Summary, receipts: Iterable[Receipt], issued: Iterable[str]) -> Summary:
    """Warn of what was found in the shards. The summary repeats that, and those `issued` before."""
    found = warnings_of(receipt.findings for receipt in receipts)
    for warning in found:
        warnings.warn(warning, stacklevel=5)
    return replace(summary, warnings=(*sorted(issued), *found))


def check_notes(options: ReadOptions, found: Collection[str]) -> None:
    """A named field must be among those `found`. The reader's warnings are issued."""
    for warning in sorted(options.notes.warnings):
        warnings.warn(warning, stacklevel=4)
    left_out = options.notes.unnamed
    unnamed = ", ".join(sorted(left_out))
    for option in options.fields:
        if option.name not in found:
            raise DataError(
                f"--field {option.name}: no sample has anything under {option.source!r}; "
                + (f"what was not named is {unnamed}" if unnamed else "check the name")
            )
    if left_out:
        warnings.warn(
            f"the audio or arrays under {unnamed} are not stored; to keep them, name each with "
            f"--field NAME={min(left_out)}, or in an iterable wrap it in Audio() or Array()",
            stacklevel=4,
        )


def shard_name(number: int, suffix: str) -> str:
    return f"shard-{number:06d}.{suffix}"


def receipt_name(number: int) -> str:
    return "." + shard_name(number, "receipt")


def skips_errors(on_error: str) -> bool:
    return check_choice("on_error", on_error, ("stop", "skip")) == "skip"


def reject(skips: list[Skip], skipping: bool, skip: Skip) -> None:
    """List a bad sample, or stop the run over it."""
    texts = msgspec.structs.astuple(skip)
    skip = Skip(*(text.encode(errors="backslashreplace").decode() for text in texts))
    if not skipping:
        raise DataError(
            f"{skip.where} ({skip.id!r}): {skip.reason}. To go on without it, pass --on-error skip"
        )
    skips.append(skip)
