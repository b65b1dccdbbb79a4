"""One run of `convert` or `index`: it claims the folder, has its shards made, and completes it."""

import contextlib
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec

from streamload.audio.features.fbank import Fbank
from streamload.audio.features.mel import Mel
from streamload.converting.findings.splits import watching_lists
from streamload.converting.output import folder
from streamload.converting.output.layout import ShardLayout
from streamload.converting.output.make_shard import ShardTask, check_shards_alike
from streamload.converting.output.receipts import (
    CLAIM,
    Claim,
    Skip,
    Summary,
    check_notes,
    receipt_name,
    reject,
    skips_errors,
    with_warnings,
)
from streamload.converting.output.scattered_fields import (
    Cutter,
    Scattered,
    find_scattered,
    temporary_folder,
)
from streamload.converting.output.tasks import Made, Slot, Task
from streamload.converting.parallel import run_jobs
from streamload.converting.samples.describe import usual_fields
from streamload.converting.samples.prepare import Recipe, WaitingFields
from streamload.converting.samples.record_loader import RecordLoader
from streamload.converting.samples.spool import Spool
from streamload.converting.samples.unused_labels import UnusedLabelCheck
from streamload.corpora.options import ReadOptions
from streamload.corpora.record import Record, decode_record
from streamload.corpora.source import Corpus, paths_of, read_source
from streamload.errors import DataError
from streamload.storage.location import Location, absolute, naming_a_full_disk, options_of


@dataclass(frozen=True)
class Run:
    out: Location
    options: ReadOptions
    skipping: bool
    overwrite: bool
    part: tuple[int, int] | None
    finish: bool
    pool: dict[str, Any]  # the options of `run_jobs`
    skips: list[Skip] = field(default_factory=list)

    @classmethod
    def of(cls, arguments: Mapping[str, Any], options: ReadOptions) -> "Run":
        """From the arguments that `convert` and `index` share."""
        folder.check_part(arguments["part"], arguments["finish"])
        out = Location.of(arguments["out"], arguments["storage_options"])
        # One client serves both ends, and a `ShardSet`'s credentials are not for another store.
        if not out.is_remote and (of_source := options_of(arguments["source"])):
            out = Location.of(out.url, of_source)
        return cls(
            out=out,
            options=options,
            skipping=skips_errors(arguments["on_error"]),
            overwrite=arguments["overwrite"],
            part=arguments["part"],
            finish=arguments["finish"],
            pool={name: arguments[name] for name in ("jobs", "scheduler", "progress")},
        )

    def read(self, source: Corpus, options: ReadOptions) -> Iterator[Record]:
        records, paths = read_source(source, options, self.out.remote), paths_of(source)
        if len(paths) != 1:
            return records
        return watching_lists(records, self.out.at(absolute(paths[0])), options.notes)

    def write_records(
        self, records: Iterable[Record], recipe: Recipe, shard_size: float | None
    ) -> Summary:
        """Lay a corpus out in shards, and make them."""
        with (
            folder.locked(self.out, shared=bool(self.part)),
            contextlib.closing(Spool(self.out, self.part)) as spool,
            naming_a_full_disk(tempfile.gettempdir()),
            tempfile.TemporaryFile(buffering=1 << 20) as lines,
        ):
            options, shard_bytes = self.options, shard_size and float(shard_size) * 1e6
            if not recipe.in_place:
                records = folder.guard_inputs(records, self.out)
            layout = ShardLayout(records, recipe, shard_bytes, lines, spool, self._reject, options)
            check_notes(options, layout.examples)
            with contextlib.closing(RecordLoader(self.out.remote, spool.path)) as loader:
                usual = usual_fields(layout.examples, loader)
            claim = self.claim(layout.digest)
            if self.overwrite and not self.finish:
                self._drop_unverifiable_receipts(claim, layout, recipe)
            waiting: dict[int, WaitingFields] = {}

            def task(slot: Slot) -> ShardTask:
                return ShardTask(
                    slot,
                    lines=layout.lines(slot.number),
                    after_left_out=layout.after_left_out(slot.number),
                    recipe=recipe,
                    fields=usual,
                    spool=spool.path,
                    label_check=UnusedLabelCheck.of(options),
                    waiting=waiting.pop(slot.number, {}),
                )

            with temporary_folder(self.out, self.part) as temporary:
                if scattered := self._scattered_fields(task, layout, claim, recipe):
                    cutter = Cutter(temporary, recipe, self.out.remote, spool.path)
                    waiting.update(cutter.cut_all(scattered, self.pool))
                made = self.make(task, len(layout), layout.digest, claim)
            return self.complete(made, layout.digest, recipe.group_by)

    def claim(self, layout: str) -> Claim:
        claim = Claim(layout, self.part[1] if self.part else 1, in_place=self.options.in_place)
        if self.finish:
            return folder.read_claim(self.out) or claim
        return folder.claim_folder(self.out, claim, self.overwrite)

    def make(
        self, task: Callable[[Slot], Task], count: int, layout: str, claim: Claim
    ) -> list[Made]:
        """This run's share of `count` shards. With `finish`, all must be there already."""
        numbers = folder.shards_of_part(self.part, count)
        tasks = map(task, self._slots(numbers, layout, claim))
        if self.finish:
            found = run_jobs(Task.find, tasks, len(numbers), seconds=lambda _: 0.0, **self.pool)
            return _all_present(found, claim.parts, self.out)
        made = run_jobs(Task.make, tasks, len(numbers), seconds=_fresh_seconds, **self.pool)
        folder.check_still_claimed(self.out, layout)
        return made

    def complete(self, made: list[Made], layout: str, group_by: str | None = None) -> Summary:
        """Write the manifest, unless this run is only a part."""
        receipts, in_place = [one.receipt for one in made], self.options.in_place
        self.skips.extend(skip for receipt in receipts for skip in receipt.skips)
        if not self.part:
            check_shards_alike(receipts)
            self._write_claim(Claim(layout, 1, receipts, in_place))
            folder.complete(
                self.out,
                receipts,
                self.skips,
                owns_tars=not in_place,
                owns_arrays=not in_place or self.options.notes.format != "streamload",
                group_by=group_by,
            )
        reused = sum(not one.is_fresh for one in made)
        summary = Summary.of(receipts, len(self.skips), reused, self.options.notes.left_out())
        return with_warnings(summary, receipts, self.options.notes.warnings)

    def forget_finished_shards(self, claim: Claim) -> None:
        claim.receipts = []
        self._write_claim(claim)

    def _slots(self, numbers: Iterable[int], layout: str, claim: Claim) -> Iterator[Slot]:
        earlier = dict(enumerate(claim.receipts))
        for n in numbers:
            yield Slot(self.out, n, layout, earlier.get(n), self.skipping, self.overwrite)

    def _scattered_fields(
        self, task: Callable[[Slot], Task], layout: ShardLayout, claim: Claim, recipe: Recipe
    ) -> Scattered:
        """Those of the shards that this run has yet to make."""
        has_audio_fields = any(first.kind != "array" for first, *_ in layout.examples.values())
        shares_no_folder = self.pool["scheduler"] and self.out.is_remote
        if not has_audio_fields or self.finish or shares_no_folder:
            return []
        numbers = folder.shards_of_part(self.part, len(layout))
        if not find_scattered(layout.lines, numbers, recipe):
            return []
        tasks = map(task, self._slots(numbers, layout.digest, claim))
        quietly: dict[str, Any] = self.pool | {"progress": False}
        found = run_jobs(Task.find, tasks, len(numbers), seconds=lambda _: 0.0, **quietly)
        missing = [number for number, made in zip(numbers, found) if not made]
        return find_scattered(layout.lines, missing, recipe)

    def _write_claim(self, claim: Claim) -> None:
        (self.out / CLAIM).write(msgspec.json.encode(claim))

    def _reject(self, record: Record, reason: str) -> None:
        reject(self.skips, self.skipping, Skip(record.id, record.where, reason))

    def _drop_unverifiable_receipts(
        self, claim: Claim, layout: ShardLayout, recipe: Recipe
    ) -> None:
        """A receipt shows a change of options, or of a local file's size or time, and no other."""
        runs_users_code = not isinstance(recipe.fbank, Fbank | Mel | None)
        if runs_users_code:
            for number in folder.shards_of_part(self.part, len(layout)):
                (self.out / receipt_name(number)).remove()
        starts_afresh = runs_users_code or recipe.in_place  # a stale index does not load
        if claim.receipts and (starts_afresh or _reads_unverifiable_data(layout)):
            self.forget_finished_shards(claim)


def _reads_unverifiable_data(layout: ShardLayout) -> bool:
    lines = (line for shard in range(len(layout)) for line in layout.lines(shard).splitlines())
    blobs = (blob for line in lines for blob in decode_record(line).blobs())
    return any(blob.kind == "command" or Location(blob.path).is_remote for blob in blobs)


def _fresh_seconds(made: Made) -> float:
    return made.receipt.seconds if made.is_fresh else 0.0


def _all_present(found: list[Made | None], parts: int, out: Location) -> list[Made]:
    missing = [number for number, made in enumerate(found) if made is None]
    if missing:
        unfinished = sorted({number % parts for number in missing})
        names = ", ".join(f"{part}/{parts}" for part in unfinished[:20])
        raise DataError(
            f"{out} cannot be finished: {len(missing)} of {len(found)} shards are missing or "
            f"were made with other options; run --part {names} with the same source and options"
        )
    return [made for made in found if made]
