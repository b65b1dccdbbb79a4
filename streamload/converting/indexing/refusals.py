"""What no byte range serves, as far as records tell, and the `convert` command that would do."""

import contextlib
import inspect
import shlex
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from streamload.audio.codecs.ffmpeg import ONLY_FFMPEG
from streamload.converting.convert import convert
from streamload.corpora.options import Notes
from streamload.corpora.record import Blob, FieldSource, Inline, Record
from streamload.errors import DataError, NoRangeError
from streamload.shards.format.file_table import check_storable
from streamload.storage.location import Location, absolute
from streamload.storage.remote.client import Remote
from streamload.storage.urls import redact

_COMMAND = "it comes from a shell command"
_NOT_FLAGS = ("tars", "source", "out", "dry_run", "progress", "storage_options")
_CONTAINERS = (".m4a", ".m4b", ".mp4", ".mov", ".3gp", ".webm", ".mkv", ".mka")


def refusing_what_has_no_range(
    records: Iterable[Record], notes: Notes, remote: Remote
) -> Iterator[Record]:
    """No record passes that would run a command. What only decoding shows, a job finds."""
    for record in records:
        if not record.problem and (cause := _obstacle(record, remote)):
            raise NoRangeError(f"{record.where}: the sample cannot be indexed: {cause}")
        if record.features and record.features.codec in ("kaldi", "lilcom_chunky"):
            notes.warnings.add(
                "the corpus's stored features are copied into the set's folder wherever no range "
                "of a file holds a sample's own"
            )
        yield record


def _obstacle(record: Record, remote: Remote) -> str | None:
    for blob in record.blobs():
        if blob.kind == "command":
            return _COMMAND
        if blob.kind == "gzip":
            return f"{Location(blob.path)} is compressed"
        if "?" in blob.path:
            try:
                check_storable(blob.path)
            except DataError as error:
                return str(error).partition(";")[0]
    sources = (record.audio_source(), *record.fields.values())
    causes = (_audio_obstacle(source, remote) for source in sources if source.kind == "audio")
    return next(filter(None, causes), None)


def _audio_obstacle(source: FieldSource, remote: Remote) -> str | None:
    if not source.blobs:
        return None
    if source.tracks:
        return "its audio is a mixture of several tracks"
    if isinstance(source.blobs[0], Inline):
        return "its audio is in memory, and not in a file"
    if len(source.blobs) > 1:
        return "its channels lie in several files"
    if effects := [name for name, _ in source.effects if name != "limit"]:
        return f"its audio has the effect {effects[0]!r}"
    if source.channels and source.channels != tuple(range(len(source.channels))):
        return "it takes only some channels of its file, or changes their order"
    return ONLY_FFMPEG if _is_mp4_or_matroska(source.blobs[0], remote) else None


def _is_mp4_or_matroska(blob: Blob, remote: Remote) -> bool:
    """Only files with such a name are opened, since that takes time."""
    if blob.kind == "file" and blob.path.lower().endswith(_CONTAINERS):
        with contextlib.suppress(OSError):  # which the shard's job reports
            head = Location(blob.path, remote).read(blob.offset, 8)
            return head[4:] == b"ftyp" or head[:4] == b"\x1a\x45\xdf\xa3"
    return False


def with_advice(error: NoRangeError, paths: list[str], arguments: Mapping[str, Any]) -> DataError:
    """The refusal with the way to convert the corpus. A command has the last line to itself."""
    if not paths:
        return DataError(
            f"{error}. Index the files that the samples come from, or copy the audio: give the "
            "same arguments to streamload.convert, with a new iterator if this one is used up"
        )
    runs_commands = str(error).endswith(_COMMAND)
    words = [*map(absolute, [*paths, arguments["out"]])]
    words += _flags({**arguments, "allow_shell": arguments["allow_shell"] or runs_commands})
    shown = [redact(word) if "://" in word else word for word in words]
    advice = "If you trust its commands, convert" if runs_commands else "Convert"
    lacks_secrets = arguments["storage_options"] or shown != words
    secrets = " (add the credentials or --storage-options that you gave)" if lacks_secrets else ""
    command = shlex.join(["streamload", "convert", *shown])
    return DataError(f"{error}. {advice} the corpus, which copies its audio{secrets}:\n{command}")


def _flags(arguments: Mapping[str, Any]) -> Iterator[str]:
    parameters = inspect.signature(convert).parameters
    for name, value in arguments.items():
        if name in _NOT_FLAGS or value == parameters[name].default or value == []:
            continue
        flag = "--" + name.replace("_", "-")
        if name == "fields":
            yield from (f"--field={one}" for one in ([value] if isinstance(value, str) else value))
        elif name == "columns":
            yield f"{flag}={value if isinstance(value, str) else ','.join(value)}"
        elif name == "part":
            yield f"{flag}={value[0]}/{value[1]}"
        elif isinstance(value, bool):
            yield flag if value else f"--no-{name}"
        else:
            yield f"{flag}={value}"
