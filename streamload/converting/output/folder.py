"""The output folder: claiming it, keeping other runs out of it, and completing it."""

import contextlib
import fcntl
import os
import re
import time
from collections.abc import Iterable, Iterator, Sequence

import msgspec

from streamload.converting.output.receipts import CLAIM, SKIPPED, Claim, Receipt, Skip
from streamload.corpora.record import Record
from streamload.errors import DataError
from streamload.shards.format import manifest, tar_paths
from streamload.shards.format.fields import FEATURES, Field, add_field
from streamload.shards.format.index import MAGIC
from streamload.storage.location import UNFINISHED, Location

_OURS = re.compile(
    r"shard-\d{6,}\.(tar|idx|arrays)|\.shard-\d{6,}\.receipt|\.settings|skipped\.jsonl"
)
_LOCK_SECONDS = 1.0  # in which the jobs of a run that was killed are gone


@contextlib.contextmanager
def locked(out: Location, shared: bool = False) -> Iterator[None]:
    """Keep other runs out of a local folder. The parts of one run share it.

    The kernel frees the lock when a run dies. Where there are no locks, as in object stores,
    `check_still_claimed` stops the earlier of two conversions.
    """
    if out.is_remote:
        yield
        return
    is_new = not out.exists()
    os.makedirs(out.url, exist_ok=True)
    descriptor = os.open(out.url, os.O_RDONLY)
    try:
        _lock(descriptor, fcntl.LOCK_SH if shared else fcntl.LOCK_EX, out)
        try:
            yield
        except Exception:
            if is_new and not shared and not out.names():
                os.rmdir(out.url)
            raise
        finally:
            with contextlib.suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)  # a process forked since may live on
    finally:
        os.close(descriptor)


def _lock(descriptor: int, kind: int, out: Location) -> None:
    deadline = time.monotonic() + _LOCK_SECONDS
    while time.monotonic() < deadline:
        try:
            return fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(0.05)
        except OSError:  # this file system has no locks
            return None
    raise DataError(
        f"another run is writing to {out}; wait for it, or choose another folder. "
        "Runs share a folder only with --part"
    )


def check_still_claimed(out: Location, layout: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        if layout.encode() in (out / CLAIM).read(0, 64):
            return
    raise DataError(
        f"another conversion has taken {out} since this one began; choose another folder"
    )


def read_claim(out: Location) -> Claim | None:
    with (file := out / CLAIM).if_present(), contextlib.suppress(msgspec.DecodeError):
        return msgspec.json.decode(file.read(), type=Claim)
    return None


def guard_inputs(records: Iterable[Record], out: Location) -> Iterator[Record]:
    """Refuse a corpus that is read from the very tars that the conversion would replace."""
    checked = None
    for record in records:
        blobs = record.blobs() if record.fields or record.features else record.audio[:1]
        for blob in blobs:
            if blob.path != checked and blob.path.endswith(".tar"):
                checked, tar = blob.path, out.at(blob.path)
                if _OURS.fullmatch(tar.name) and is_same_folder(tar.parent, out):
                    raise DataError(f"{tar} would be both read and replaced; choose another folder")
        yield record


def is_same_folder(one: Location, other: Location) -> bool:
    return os.path.realpath(one.url) == os.path.realpath(other.url)


def _names(out: Location) -> list[str]:
    """What an output folder holds. Another program's manifest is never replaced."""
    names, file = out.names(), out / manifest.NAME
    if manifest.NAME in names and not manifest.is_ours(file):
        raise DataError(f"{file} is not streamload's and would be replaced; choose another folder")
    return names


def claim_folder(out: Location, claim: Claim, overwrite: bool) -> Claim:
    """Take the folder for a run, unless that would destroy something finished or foreign."""
    names = _names(out)
    earlier = read_claim(out)
    if claim.in_place:
        _check_takes_indexes(out, names)
    if earlier is None or earlier.layout != claim.layout:
        foreign = not claim.in_place and _holds_foreign_shards(names, earlier)
        if (manifest.NAME in names or foreign) and not overwrite:
            raise DataError(
                f"{out} already holds shards made from other or since changed input, or with other "
                "options; choose another folder, or pass --overwrite to replace them"
            )
        (out / manifest.NAME).remove()
    claim.receipts = earlier.receipts if earlier else []
    if claim != earlier:
        (out / CLAIM).write(msgspec.json.encode(claim))
    return claim


def _holds_foreign_shards(names: list[str], earlier: Claim | None) -> bool:
    alike = list(filter(_OURS.fullmatch, names))
    if earlier is None:
        return bool(alike)
    return earlier.in_place and any(name.endswith(".tar") for name in alike)


def _check_takes_indexes(out: Location, names: list[str]) -> None:
    indexes = (name for name in names if _OURS.fullmatch(name) and name.endswith(".idx"))
    for index in (out / name for name in indexes):
        if index.read(0, len(MAGIC)) != MAGIC:
            raise DataError(f"{index} is another program's index; choose another folder")
    is_started = CLAIM in names or manifest.NAME in names
    if SKIPPED in names and not is_started:
        raise DataError(f"{out / SKIPPED} would be replaced; move it, or choose another folder")
    if CLAIM in names and not ((claim := read_claim(out)) and claim.in_place):
        raise DataError(f"{out} holds converted shards; write the new indexes to another folder")


def take_for_indexes(out: Location, overwrite: bool, sources: Iterable[Location] = ()) -> None:
    """Take the folder for a set over tars that lie elsewhere, such as those of `sources`."""
    if any(is_same_folder(out, source) for source in sources):
        raise DataError(f"{out} is the set being read; write the new indexes to another folder")
    names = _names(out)
    _check_takes_indexes(out, names)
    if manifest.NAME in names and not overwrite:
        raise DataError(
            f"{out} already has a {manifest.NAME}; choose another folder, or pass --overwrite"
        )
    for name in (SKIPPED, manifest.NAME, CLAIM):
        (out / name).remove()


def complete(
    out: Location,
    receipts: Sequence[Receipt],
    skips: list[Skip],
    owns_tars: bool,
    group_by: str | None = None,
    owns_arrays: bool = False,
) -> None:
    """Clear away what earlier runs left, list the skipped samples, and write the manifest.

    Tars and arrays that the run does not own stay, since its own source may list them.
    """
    shards = [receipt.shard for receipt in receipts if receipt.shard]
    if not shards:
        first = f"; the first was skipped at {skips[0].where}: {skips[0].reason}" if skips else ""
        raise DataError(f"no sample is left for {out}{first}")
    features, fields = None, dict[str, Field]()
    for receipt in receipts:
        if not receipt.shard:
            continue
        features = features or receipt.features
        try:
            for stored in receipt.fields:
                add_field(fields, stored)
        except DataError as error:
            raise DataError(
                f"{out / (receipt.shard.tar or receipt.shard.index)}: {error}"
            ) from None
    if features and FEATURES in fields:
        raise DataError("some samples have a field 'features', and others computed ones; rename it")
    current = {name for shard in shards for name in (shard.tar, shard.index)}
    current |= {tar.tar for shard in shards for tar in shard.added}
    owns = {".tar": owns_tars, ".arrays": owns_arrays}
    for name in out.names():
        is_ours = _OURS.fullmatch(name) and owns.get(os.path.splitext(name)[1], True)
        if (is_ours and name not in current) or UNFINISHED.search(name):
            (out / name).remove()
    if skips:
        (out / SKIPPED).write(msgspec.json.Encoder().encode_lines(skips))
    tars = [shard.tar for shard in shards] + [tar.tar for shard in shards for tar in shard.added]
    tars += [folder for shard in shards for folder in shard.folders]
    origin = tar_paths.real(out).url if any(map(tar_paths.leads_outside, tars)) else None
    encoded = manifest.encode_manifest(shards, features, fields.values(), origin, group_by)
    (out / manifest.NAME).write(encoded)


def check_part(part: tuple[int, int] | None, finish: bool) -> None:
    if part and (finish or not 0 <= part[0] <= part[1] or not part[1]):
        raise ValueError(
            f"part must be I/N with I from 0 to N-1 or 1 to N, and without finish; got {part}"
        )


def shards_of_part(part: tuple[int, int] | None, count: int) -> range:
    """The shards of one part of a run. Parts may be numbered from 0 or from 1."""
    return range(part[0] % part[1], count, part[1]) if part else range(count)
