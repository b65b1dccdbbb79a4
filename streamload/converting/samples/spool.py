"""A temporary file for the audio and arrays that a corpus hands over in memory.

Shards are laid out only when the whole corpus has been seen, and their jobs run in other processes.
Until then such bytes wait here, and their records point to them.
"""

import contextlib
import hashlib
import os
import tempfile
from typing import IO

from msgspec.structs import replace

from streamload.corpora.record import Blob, Inline, Record
from streamload.storage.location import Location, naming_a_full_disk


class Spool:
    """It lies in a local output folder, which has room for the corpus and which clusters share.

    There it has a fixed name, so a rerun replaces what a killed run left.
    """

    def __init__(self, out: Location, part: tuple[int, int] | None) -> None:
        self._out, self._name = out, f".spool-{part[0]}" if part else ".spool"
        self._file: IO[bytes] | None = None
        self.path = ""

    def take_in(self, record: Record) -> None:
        """Move a record's inline bytes to the file."""
        if record.audio and isinstance(record.audio[0], Inline):
            record.audio = (self._write(record.audio[0]),)
        for name, source in record.fields.items():
            if isinstance(source.blobs[0], Inline):
                record.fields[name] = replace(source, blobs=(self._write(source.blobs[0]),))

    def close(self) -> None:
        if self._file:
            with contextlib.suppress(OSError):  # a write that failed fails again
                self._file.close()
            with contextlib.suppress(FileNotFoundError):
                os.remove(self.path)

    def _write(self, inline: Inline) -> Blob:
        file = self._file or self._open()
        offset = file.tell()
        with naming_a_full_disk(self.path):
            file.write(inline.data)
            file.flush()
        # With the hash in its record, a rerun notices when the bytes have changed.
        content = hashlib.blake2b(inline.data, digest_size=12).hexdigest()
        return Blob("", inline.kind, offset=offset, size=len(inline.data), column=content)

    def _open(self) -> IO[bytes]:
        if self._out.is_remote:
            descriptor, self.path = tempfile.mkstemp(self._name)
            self._file = os.fdopen(descriptor, "wb")
        else:
            os.makedirs(self._out.url, exist_ok=True)
            self.path = (self._out / self._name).url
            self._file = open(self.path, "wb")  # noqa: SIM115
        return self._file
