"""Samples in existing tars: WebDataset's, WeNet's, NeMo's and streamload's own."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from typing import Any

from msgspec import ValidationError, convert, structs

from streamload.corpora.common.paths import AUDIO_SUFFIXES, Paths, is_audio
from streamload.corpora.common.record import Blob, ReadOptions, Record
from streamload.corpora.common.rows import Rows, unusable
from streamload.corpora.common.tarlists import expand
from streamload.corpora.common.text import decode_text, parse_object
from streamload.corpora.nemo import nemo_labels, nemo_samples
from streamload.errors import DataError
from streamload.limits import MAX_LINE_BYTES
from streamload.shards.labels import Label
from streamload.storage.location import Location
from streamload.storage.tarstream import Member, members

_FIELD_WORDS = {"audio", "text", "transcript", "transcription", "meta", "metadata", "speaker", "lang", "language"}
_LABEL_SUFFIXES = ("txt", "text", "transcript", "json", "cls", "spk", "speaker", "lang")
_NOT_SAMPLES = {"readme", "license", "licence", "metadata"}
_KEY = "__key__"
_MAX_FIELDS = 256


def scan(tar: Location, options: ReadOptions) -> Iterator[tuple[Record, bytes]]:
    """Each sample with its encoded audio, in one pass."""
    return _samples(tar, options, with_audio=True)


def read_tars(source: Location, options: ReadOptions) -> Iterator[Record]:
    for tar in expand(source.url, source.remote, options.allow_shell):
        if tar.is_pipe:
            raise DataError(f"{tar}: converting reads a tar twice, which a pipe cannot do; give a path or URL")
        for record, _ in _samples(tar, options, with_audio=False):
            yield record


def _samples(tar: Location, options: ReadOptions, with_audio: bool) -> Iterator[tuple[Record, bytes]]:
    labels = nemo_labels(tar)
    if labels is not None:
        yield from nemo_samples(tar, members(tar, lambda name, size: with_audio), labels, options)
    else:
        yield from _Grouper(tar, options, with_audio).samples()


class _Grouper:
    """A sample is a run of members with one key."""

    def __init__(self, tar: Location, options: ReadOptions, with_audio: bool) -> None:
        self._tar, self._with_audio = tar, with_audio
        self._audio_field = (options.audio_column or "").lower()
        self._text_field = (options.text_column or "").lower()
        self._first_dot = "." in self._audio_field + self._text_field
        self._named_id = options.id_column
        self._as_written = not (options.id_column or options.text_column)
        options = structs.replace(options, id_column=options.id_column or _KEY)
        self._rows = Rows(options, Paths(Location("/"), "/"), segments=False)

    def samples(self) -> Iterator[tuple[Record, bytes]]:
        split = ((*self._split(member.name), member) for member in members(self._tar, self._wanted))
        found, other = False, ""
        for key, run in groupby((item for item in split if item[0]), key=lambda item: item[0]):
            fields: dict[str, Member] = {}
            for _, field, member in run:
                if field in fields or len(fields) == _MAX_FIELDS:
                    raise DataError(f"{self._tar}: {member.name} is stored twice, or its sample has too many members")
                fields[field] = member
            audio = next((member for field, member in fields.items() if self._is_audio(field)), None)
            labelled = any(map(self._is_label, fields)) and key.rpartition("/")[2].lower() not in _NOT_SAMPLES
            if audio is None and not labelled:
                other = member.name
                continue
            found, where = True, f"{self._tar}:{(audio or member).name}"
            try:
                record = self._record(key, where, audio, fields)
            except DataError as error:
                record = unusable(key, where, error)
            yield record, audio.data if audio else b""
        if other and not found:
            raise DataError(
                f"{self._tar} holds no audio, only members such as {other}; name the audio's suffix with "
                "--audio-column. Pickles (.data, .pyd, .pth) are never loaded"
            )

    def _split(self, name: str) -> tuple[str, str]:
        """(key, field). The key ends at the last dot, so that `utt_sp0.9.wav` is `utt_sp0.9`."""
        folder, slash, base = name.rpartition("/")
        key, _, field = base.partition(".") if self._first_dot else base.rpartition(".")
        if not key or not field or base[0] == "." or (name.startswith("__") and name.split("/")[0].endswith("__")):
            return "", ""
        stem, _, word = key.rpartition(".")
        if stem and word.lower() in _FIELD_WORDS:
            key, field = stem, f"{word}.{field}"
        return folder + slash + key, field.lower()

    def _is_audio(self, field: str) -> bool:
        if self._audio_field:
            return field == self._audio_field
        return field in AUDIO_SUFFIXES or field == "audio" or is_audio(field)

    def _is_label(self, field: str) -> bool:
        return field.rpartition(".")[2] in _LABEL_SUFFIXES or field == self._text_field

    def _wanted(self, name: str, size: int) -> bool:
        field = self._split(name)[1]
        return self._with_audio if self._is_audio(field) else size <= MAX_LINE_BYTES and self._is_label(field)

    def _record(self, key: str, where: str, audio: Member | None, fields: dict[str, Member]) -> Record:
        if audio is None:
            raise DataError(
                f"the sample has {', '.join(fields)} but no audio; its members must lie side by side "
                "(pack with tar --sort=name), and an unusual audio suffix is named with --audio-column"
            )
        row: dict[str, Any] = {}
        for field, member in fields.items():
            if member.link:
                raise DataError(f"{member.name} is a link; pack with tar --dereference --hard-dereference")
            if member is audio or not self._is_label(field):
                continue
            if member.size > MAX_LINE_BYTES:
                raise DataError(f"{member.name} is larger than the limit of {MAX_LINE_BYTES >> 20} MB for labels")
            if field.endswith("json"):
                row = parse_object(decode_text(member.data)) | row
            else:
                row[field if field == self._text_field else field.removesuffix(".txt")] = decode_text(member.data)
        blobs = (Blob.in_tar(self._tar, audio),)
        if "meta" in row and self._as_written:
            with suppress(ValidationError):
                own = convert(row, Label)
                return Record(own.id, where, blobs, own.text, own.meta, turns=own.turns, recording=own.recording)
        if not self._named_id:
            row[_KEY] = key
        return self._rows.record(row, where, blobs, key)
