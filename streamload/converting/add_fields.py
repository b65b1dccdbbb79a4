"""`add_fields`: more fields or labels for a set, computed by the user's function."""

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from streamload.checks import check_positive
from streamload.converting.batches import batches_of
from streamload.converting.output.folder import (
    check_part,
    complete,
    is_same_folder,
    locked,
    shards_of_part,
    take_for_indexes,
)
from streamload.converting.output.receipts import Receipt, Summary, receipt_name, with_warnings
from streamload.converting.output.settings import (
    Settings,
    check_settings,
    read_settings,
    write_settings,
)
from streamload.converting.parallel import run_jobs
from streamload.converting.samples.describe import duration
from streamload.converting.samples.prepare import Recipe, StoredMember, further_members
from streamload.converting.samples.record_loader import RecordLoader
from streamload.corpora.formats.iterable import record_of_dict
from streamload.corpora.parsing.paths import Paths
from streamload.errors import DataError
from streamload.hashing import digest
from streamload.shards.field_choice import FieldOptions, choose_fields
from streamload.shards.format.fields import AUDIO, AudioField, Field, StoredField, add_field
from streamload.shards.format.index import Index
from streamload.shards.format.labels import Label, encode_label
from streamload.shards.format.manifest import AddedTar
from streamload.shards.reader import SetReader, ShardReader
from streamload.shards.writer import Encoded, TarWriter
from streamload.storage.location import Location, PathLike

Compute = Callable[[dict[str, Any]], Any]

_AS_GIVEN = Recipe()


def add_fields(
    shards: PathLike,
    out: PathLike,
    compute: Compute,
    *,
    max_duration: float = 200.0,
    load: str | Sequence[str] | None = None,
    sample_rate: int | Mapping[str, int] | None = None,
    channel: int | str | Mapping[str, int | str] | None = None,
    part: tuple[int, int] | None = None,
    finish: bool = False,
    overwrite: bool = False,
    storage_options: dict[str, Any] | None = None,
    progress: bool = False,
) -> Summary:
    """Write a set that shares the tars of `shards`, with what `compute` adds to each sample.

    >>> def tokenise(batch):
    ...     codes, lens = codec(batch["audio"].cuda(), batch["audio_lens"])
    ...     return {"codes": [Array(c[:n], rate=75) for c, n in zip(codes, lens)]}
    >>> add_fields("shards/train", "shards/tokens", tokenise, sample_rate=24000)

    After a kill, the same call goes on with the shards that are missing. A rerun or a part with
    another `load`, `sample_rate` or `channel` is refused. Returns a summary, as `convert` does.

    Args:
        shards: The set's folder or URL. It stays as it is, and the new set needs its tars.
        out: The folder for the new indexes, and for tars with the new fields.
        compute: Gets a batch with `id`, `text`, `meta`, and each field padded, with its `_lens`.
            It returns a dict of lists or a list of dicts, with one entry for each sample. An
            `Array` or `Audio` is a new field, `text` replaces the transcript, and other plain
            values go to `meta`. It runs in this process.
        max_duration: Seconds of padded audio in a batch. A longer sample comes alone.
        load, sample_rate, channel: What the batches hold, as in `ShardDataset`.
        part: (I, N) makes only the Ith of N shares of the shards, such as one for each GPU.
        finish: Complete the set once every part has run. `compute` is not called.
        overwrite: Replace what `out` holds, and take over nothing from an earlier run. Pass it
            when `compute` has changed, and then to every part.
        storage_options: For remote storage: `timeout`, `retries`, `headers`, and fsspec's options.
        progress: Show a progress bar.
    """
    check_positive(max_duration=max_duration)
    source = SetReader(Location.of(shards, storage_options))
    folder = Location.of(out, storage_options)
    names = load if load is None or isinstance(load, str) else tuple(load)
    request = FieldOptions(load=names, sample_rate=sample_rate, channel=channel)
    check_part(part, finish)
    numbers = shards_of_part(part, len(source))
    _check_keeps_its_input(source, folder)
    has_options = (load, sample_rate, channel) != (None, None, None)
    fields = request.check(choose_fields([source], request)) if has_options or not finish else ()
    with locked(folder, shared=bool(part)):
        take_for_indexes(folder, overwrite and not finish, [source.location])
        settings = read_settings(folder) if finish else write_settings(folder, fields, overwrite)
        if finish and has_options:
            check_settings(folder, settings, fields)
        if overwrite and not finish:
            for number in numbers:  # all at once, or a rerun after a failure would reuse the rest
                (folder / receipt_name(number)).remove()
        adder = _Adder(source, folder, compute, fields, max_duration, settings=settings)
        done = {number: receipt for number in numbers if (receipt := adder.find(number))}
        missing = [number for number in numbers if number not in done]
        if finish and missing:
            raise DataError(
                f"{folder} cannot be finished: {len(missing)} of {len(source)} shards are missing "
                f"or older than an overwrite, such as number {missing[0]}; "
                "run every part, or call add_fields without part and finish"
            )
        made = run_jobs(
            adder.make,
            missing,
            len(missing),
            seconds=lambda receipt: receipt.seconds,
            jobs=1,
            progress=progress,
            one_thread=False,
        )
        receipts = [receipt for _, receipt in sorted((done | dict(zip(missing, made))).items())]
        if not part:
            complete(folder, receipts, [], owns_tars=False, group_by=source.group_by)
    return with_warnings(Summary.of(receipts, 0, reused=len(done)), receipts, issued=())


def _check_keeps_its_input(source: SetReader, out: Location) -> None:
    if not any(name.startswith("added-") for name in out.names()):
        return
    for shard in source.shards():
        listed = () if shard.tar else range(len(shard.index.files or ()))
        for file, _ in (*shard.added, *map(shard.listed_file, listed)):
            if file.name.startswith("added-") and is_same_folder(file.parent, out):
                raise DataError(f"{file} would be both read and replaced; choose another folder")


@dataclass(frozen=True)
class _Adder:
    source: SetReader
    out: Location
    compute: Compute
    loaded: Sequence[Field]
    max_duration: float
    settings: Settings | None  # None when finishing parts of version 0.1, which kept none

    def find(self, number: int) -> Receipt | None:
        """An earlier run's receipt, if its shard and settings match and its files are there."""
        file, receipt = self.out / receipt_name(number), None
        with file.if_present(), contextlib.suppress(msgspec.DecodeError):
            receipt = msgspec.json.decode(file.read(), type=Receipt)
        if not (receipt and receipt.shard) or receipt.inputs != self._inputs(number):
            return None
        sizes = {tar.tar: tar.size for tar in receipt.shard.added}
        sizes[receipt.shard.index] = receipt.index_size
        is_in_place = all((self.out / name).size() == size for name, size in sizes.items())
        return receipt if is_in_place else None

    def make(self, number: int) -> Receipt:
        shard = self.source.shard(number)
        receipt_file = self.out / receipt_name(number)
        receipt_file.remove()
        labels, fields = shard.whole_labels(), dict[str, StoredField]()
        by_row: dict[int, Encoded] = {}
        for rows, batch in batches_of(shard, labels, self.loaded, self.max_duration):
            for row, values in zip(rows, _per_sample(self.compute(batch), len(rows))):
                try:
                    members = self._take(values, labels[row])
                    by_row[row] = _encode(shard, row, labels[row], members, fields)
                except DataError as error:
                    where = shard.name_sample(row)
                    raise DataError(f"{where}: compute gave something unusable: {error}") from None
        samples = [by_row[row] for row in range(len(labels))]
        entries, added = [sample.entry for sample in samples], []
        tables = shard.stored_seek_tables()
        if fields:
            tar = self.out / f"added-{number:06d}.tar"
            writer = _write_tar(tar, samples)
            entries, tables = writer.entries, tables | writer.seek_tables
            added.append(AddedTar(tar.name, writer.size, writer.crc, sorted(fields)))
        index = Index.of(entries)
        if any(isinstance(field, AudioField) for field in fields.values()):
            index.part_rows()  # a chunk runs on into the next part in `audio` alone
        receipt = Receipt(self._inputs(number), features=self.source.features)
        receipt.fields = [*self.source.listed_fields, *fields.values()]
        for sample in samples:
            receipt.findings.add_arrays(sample.fields or (), sample.entry.payloads)
        encoded = [sample.label for sample in samples]
        receipt.write_derived_index(self.out, number, shard, index, encoded, tables, added)
        receipt_file.write(msgspec.json.encode(receipt))
        return receipt

    def _inputs(self, number: int) -> str:
        shard = self.source.shard(number)
        settings = msgspec.structs.astuple(self.settings) if self.settings else ()
        return f"{digest(shard.entry.index_crc, shard.location.url, *settings):016x}"

    def _take(self, values: Mapping[str, Any], label: Label) -> list[StoredMember]:
        """Put one sample's new labels into `label`, and encode its new fields."""
        values = {key: value for key, value in values.items() if value is not None}
        record = record_of_dict(values, label.id, "", Paths(Location(os.getcwd()), None))
        if record.problem:
            raise DataError(record.problem)
        if record.id != label.id:
            raise DataError(f"the id {record.id!r} is another sample's; keep the batch's order")
        if taken := values.keys() & {AUDIO, *self.source.fields}:
            raise DataError(
                f"{min(taken)!r} is taken, and no field is replaced; choose another name"
            )
        if "text" in values:
            label.text = record.text
        if record.turns is not None:
            label.turns = [(label.offset + a, label.offset + b, who) for a, b, who in record.turns]
        label.meta = label.meta | record.meta
        with contextlib.closing(RecordLoader(self.out.remote)) as loader:
            return list(further_members(record, loader, _AS_GIVEN))


def _write_tar(tar: Location, samples: list[Encoded]) -> TarWriter:
    with tar.create() as file:
        writer = TarWriter(file)
        for sample in samples:
            writer.add(sample)
        writer.finish()
    return writer


def _per_sample(result: Any, count: int) -> list[Mapping[str, Any]]:
    """A dict of lists, or a list of dicts, as a dict for each sample."""
    with contextlib.suppress(TypeError):
        if isinstance(result, Mapping):
            columns = result.values()
            if all(len(column) == count and not isinstance(column, str) for column in columns):
                return [{key: column[at] for key, column in result.items()} for at in range(count)]
        elif len(samples := list(result)) == count and all(isinstance(s, Mapping) for s in samples):
            return samples
    raise DataError(
        f"compute gave {result!r:.80} for a batch of {count}; it returns a dict of lists or a list "
        "of dicts, with one entry for each sample"
    )


def _encode(
    shard: ShardReader,
    row: int,
    label: Label,
    members: list[StoredMember],
    known: dict[str, StoredField],
) -> Encoded:
    """A row with its new fields, which must agree with its length and with those `known`."""
    old = shard.index.entry(row)
    clocks = [
        (shard.fields[name], payload) for name, payload in old.payloads.items() if payload.size
    ]
    if old.payloads[AUDIO].rate:  # which is the clock even if only its features are stored
        clocks = [(AudioField(name=AUDIO), old.payloads[AUDIO])]
    micros = duration([*clocks, *((member.field, member.payload) for member in members)])
    for member in members:
        add_field(known, member.field)
    payloads = old.payloads | {member.field.name: member.payload for member in members}
    stored = {member.field.name: member.stored for member in members if member.stored}
    entry = old._replace(micros=micros, characters=len(label.text), payloads=payloads)
    fields = [member.field for member in members]
    return Encoded(label.id, encode_label(label), stored, entry, fields=fields)
