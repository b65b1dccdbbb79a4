"""One shard as a task for a job, which makes it or finds that an earlier run already did."""

import contextlib
import os
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import msgspec

from streamload.converting.output.folder import check_still_claimed
from streamload.converting.output.receipts import Receipt, receipt_name, shard_name
from streamload.corpora.options import Notes
from streamload.errors import DataError
from streamload.shards.format import manifest
from streamload.storage.location import Location
from streamload.storage.remote.pin import Pin


class Made(NamedTuple):
    receipt: Receipt
    is_fresh: bool = True  # False if an earlier run made it
    notes: Notes | None = None  # if the job itself read the corpus


class Slot(NamedTuple):
    """A shard's place in a run."""

    out: Location
    number: int
    layout: str  # the digest with which the folder was claimed
    earlier: Receipt | None  # from the last finished run into this folder
    skip: bool
    overwrite: bool

    def file(self, suffix: str) -> Location:
        return self.out / shard_name(self.number, suffix)

    def begin_replacing(self) -> None:
        """Until the new receipt follows, nothing may vouch for the shard's old or new files."""
        check_still_claimed(self.out, self.layout)
        (self.out / manifest.NAME).remove()
        (self.out / receipt_name(self.number)).write(b"null")


@dataclass(frozen=True)
class Task:
    slot: Slot

    def hash_inputs(self) -> str:
        """All that decides the shard."""
        raise NotImplementedError

    def write(self, receipt: Receipt) -> Notes | None:
        """Write the shard's files, and fill in the receipt."""
        raise NotImplementedError

    @cached_property
    def _inputs(self) -> str:
        return self.hash_inputs()

    def find(self) -> Made | None:
        """The shard, if it is there and was made from the same input in the same way."""
        slot, receipt = self.slot, self.slot.earlier
        with (file := slot.out / receipt_name(slot.number)).if_present():
            receipt = msgspec.json.decode(file.read(), type=Receipt | None)
        if receipt is None or not _has_its_files(receipt, slot.out):
            return None
        if receipt.inputs == self._inputs:
            return None if receipt.skips and not slot.skip else Made(receipt, is_fresh=False)
        if receipt is slot.earlier and not slot.overwrite:  # the shard may be the only copy left
            has_tar = receipt.shard and receipt.shard.tar_size
            raise DataError(
                f"source files of {slot.file('tar' if has_tar else 'idx')} have changed or gone "
                "since the set was finished; pass --overwrite to make such shards again from what "
                "is there now"
            )
        return None

    def make(self) -> Made:
        if found := self.find():
            return found
        receipt = Receipt(self._inputs)
        notes = self.write(receipt)
        (self.slot.out / receipt_name(self.slot.number)).write(msgspec.json.encode(receipt))
        return Made(receipt, notes=notes)


def _has_its_files(receipt: Receipt, out: Location) -> bool:
    if not (shard := receipt.shard):
        return True
    sizes = {shard.index: receipt.index_size} | {tar.tar: tar.size for tar in shard.added}
    if shard.tar_size:  # which only a tar of the set's own has
        sizes[shard.tar] = shard.tar_size
    return all((out / name).size() == size for name, size in sizes.items())


def version_of(file: Location) -> str:
    """What changes when a file does, or nothing for one that is not there."""
    if file.is_remote:
        with contextlib.suppress(FileNotFoundError):
            file.remote.read(file.url, 0, 1, pin=(pin := Pin()))
            return f"{file} {pin.size or file.size()} {pin.etag or pin.last_modified}"
    else:
        with contextlib.suppress(OSError, ValueError):
            status = os.stat(file.url)
            return f"{file.url} {status.st_size} {status.st_mtime_ns}"
    return ""
