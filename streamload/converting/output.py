"""The output folder: its file names, the receipts that let a run resume, and its completion."""

import os
import re
import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import msgspec

from streamload.checks import check_choice
from streamload.corpora.common.record import FieldOption, Record
from streamload.errors import DataError
from streamload.shards import manifest
from streamload.shards.fields import FEATURES, Field, StoredField, add_field
from streamload.shards.index import MAGIC, Index
from streamload.storage.location import UNFINISHED, Location
from streamload.units import MICROS

LEDGER = ".receipts"
SKIPPED = "skipped.jsonl"
_OURS = re.compile(r"shard-\d{6,}\.(tar|idx)|\.shard-\d{6,}\.receipt|skipped\.jsonl")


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

    def write_index(
        self,
        file: Location,
        index: Index,
        labels: Sequence[bytes],
        tar: str,
        tar_size: int | None = None,
        tar_crc: int | None = None,
    ) -> None:
        """Write the shard's index, and note the shard for the manifest."""
        data, crc = index.encode(labels)
        file.write(data)
        self.shard = manifest.describe(tar, file.name, index, crc, tar_size, tar_crc)
        self.index_size, self.without_text = len(data), int((index.rows["characters"] == 0).sum())


class Ledger(msgspec.Struct):
    """Marks a folder as a conversion's own. Once that has finished, it holds all the receipts."""

    layout: str
    parts: int = 1
    receipts: list[Receipt] = []


@dataclass(frozen=True)
class Summary:
    """What a run of `convert`, `index` or `relabel` produced. It counts samples, unless noted."""

    samples: int
    hours: float
    shards: int
    bytes: int
    skipped: int
    without_text: int
    reused: int  # shards that an earlier run had finished
    # The number of samples that have each further field.
    fields: dict[str, int] = field(default_factory=dict, hash=False)
    left_out: tuple[str, ...] = ()  # columns and members that look like fields, but were not named

    @classmethod
    def of(
        cls,
        receipts: Sequence[Receipt],
        skipped: int,
        reused: int = 0,
        left_out: Iterable[str] = (),
    ) -> "Summary":
        shards = [receipt.shard for receipt in receipts if receipt.shard]
        fields = Counter[str]()
        for shard in shards:
            fields.update({name: totals.samples for name, totals in shard.fields.items()})
        return cls(
            samples=sum(shard.samples for shard in shards),
            hours=sum(map(seconds, receipts)) / 3600,
            shards=len(shards),
            bytes=sum(shard.tar_size or shard.payload_bytes for shard in shards),
            skipped=skipped,
            without_text=sum(receipt.without_text for receipt in receipts),
            reused=reused,
            fields=dict(+fields),
            left_out=tuple(sorted(left_out)),
        )


def check_named_fields(
    named: Sequence[FieldOption], found: Collection[str], left_out: set[str]
) -> None:
    """A named field must occur. What looks like a field but was not named draws a warning."""
    unnamed = ", ".join(sorted(left_out))
    for option in named:
        if option.name not in found:
            raise DataError(
                f"--field {option.name}: no sample has anything under {option.source!r}; "
                + (f"what was not named is {unnamed}" if unnamed else "check the name")
            )
    if left_out:
        warnings.warn(
            f"the audio or arrays under {unnamed} are not stored; to keep them, name each with "
            f"--field NAME={min(left_out)}, or in an iterable wrap it in Audio() or Array()",
            stacklevel=3,
        )


def seconds(receipt: Receipt) -> float:
    return receipt.shard.micros / MICROS if receipt.shard else 0.0


def shard_name(number: int, suffix: str) -> str:
    return f"shard-{number:06d}.{suffix}"


def receipt_name(number: int) -> str:
    return "." + shard_name(number, "receipt")


def skips_errors(on_error: str) -> bool:
    return check_choice("on_error", on_error, ("stop", "skip")) == "skip"


def reject(skips: list[Skip], skipping: bool, skip: Skip) -> None:
    """List a bad sample, or stop the run over it."""
    skip = Skip(
        *(text.encode(errors="backslashreplace").decode() for text in msgspec.structs.astuple(skip))
    )
    if not skipping:
        raise DataError(
            f"{skip.where} ({skip.id!r}): {skip.reason}. To go on without it, pass --on-error skip"
        )
    skips.append(skip)


def read_ledger(out: Location) -> Ledger | None:
    try:
        return msgspec.json.decode((out / LEDGER).read(), type=Ledger)
    except (FileNotFoundError, msgspec.DecodeError):
        return None


def guard_inputs(records: Iterable[Record], out: Location) -> Iterator[Record]:
    """Refuse a corpus that is read from the very tars that the conversion would replace."""
    checked = None
    for record in records:
        for blob in record.blobs() if record.fields else record.audio[:1]:
            if blob.path != checked and blob.path.endswith(".tar"):
                checked, tar = blob.path, out.at(blob.path)
                if _OURS.fullmatch(tar.name) and is_same_folder(tar.parent, out):
                    raise DataError(f"{tar} would be both read and replaced; choose another folder")
        yield record


def is_same_folder(one: Location, other: Location) -> bool:
    return os.path.realpath(one.url) == os.path.realpath(other.url)


def _names(out: Location) -> list[str]:
    """What an output folder holds.

    A manifest that is not ours, such as the corpus's own, is never replaced.
    """
    names, file = out.names(), out / manifest.NAME
    if manifest.NAME in names and f'"{manifest.FORMAT}"'.encode() not in file.read(0, 64):
        raise DataError(f"{file} is not streamload's and would be replaced; choose another folder")
    return names


def claim(out: Location, ledger: Ledger, overwrite: bool) -> Ledger:
    """Take the folder for a conversion, unless that would destroy something finished or foreign."""
    names = _names(out)
    earlier = read_ledger(out)
    if earlier is None or earlier.layout != ledger.layout:
        foreign = earlier is None and any(map(_OURS.fullmatch, names))
        if (manifest.NAME in names or foreign) and not overwrite:
            raise DataError(
                f"{out} already holds shards made from other or since changed input, "
                "or with other options; "
                "choose another folder, or pass --overwrite to replace them"
            )
        (out / manifest.NAME).remove()
    ledger.receipts = earlier.receipts if earlier else []
    if ledger != earlier:
        (out / LEDGER).write(msgspec.json.encode(ledger))
    return ledger


def claim_for_indexes(out: Location, overwrite: bool) -> None:
    names = _names(out)
    indexes = (name for name in names if _OURS.fullmatch(name) and name.endswith(".idx"))
    if foreign := next(
        (name for name in indexes if (out / name).read(0, len(MAGIC)) != MAGIC), None
    ):
        raise DataError(f"{out / foreign} is another program's index; choose another folder")
    if LEDGER in names:
        raise DataError(f"{out} holds converted shards; write the new indexes to another folder")
    if manifest.NAME in names and not overwrite:
        raise DataError(
            f"{out} already has a {manifest.NAME}; choose another folder, or pass --overwrite"
        )
    (out / manifest.NAME).remove()


def complete(
    out: Location, receipts: Sequence[Receipt], skips: list[Skip], owns_tars: bool
) -> None:
    """Clear away what earlier runs left, list the skipped samples, and write the manifest."""
    shards = [receipt.shard for receipt in receipts if receipt.shard]
    if not shards:
        first = f"; the first was skipped at {skips[0].where}: {skips[0].reason}" if skips else ""
        raise DataError(f"no sample is left for {out}{first}")
    features, fields = None, dict[str, Field]()
    for receipt in receipts:
        features = features or (receipt.features if receipt.shard else None)
        try:
            for stored in receipt.fields if receipt.shard else ():
                add_field(fields, stored)
        except DataError as error:
            raise DataError(f"{receipt.shard and out / receipt.shard.tar}: {error}") from None
    if features and FEATURES in fields:
        raise DataError("some samples have a field 'features', and others computed ones; rename it")
    current = {name for shard in shards for name in (shard.tar, shard.index)}
    for name in out.names():
        stale = (
            _OURS.fullmatch(name)
            and name not in current
            and (owns_tars or not name.endswith(".tar"))
        )
        if stale or UNFINISHED.search(name):
            (out / name).remove()
    if skips:
        (out / SKIPPED).write(msgspec.json.Encoder().encode_lines(skips))
    (out / manifest.NAME).write(manifest.encode_manifest(shards, features, fields.values()))
