"""`convert`: a corpus to a shard set."""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import msgspec

from streamload.audio.features.extractor import Extractor, as_extractor
from streamload.audio.features.fbank import Fbank
from streamload.audio.features.mel import Mel
from streamload.checks import check_channel, check_choice, check_positive, check_sample_rate
from streamload.converting.jobs import run_jobs
from streamload.converting.output.folder import (
    check_part,
    check_still_claimed,
    claim_folder,
    complete,
    guard_inputs,
    locked,
    read_claim,
    shards_of_part,
)
from streamload.converting.output.layout import ShardLayout
from streamload.converting.output.make_shard import (
    ShardTask,
    check_shards_alike,
    find_shard,
    make_shard,
)
from streamload.converting.output.receipts import (
    CLAIM,
    Claim,
    Receipt,
    Skip,
    Summary,
    check_notes,
    receipt_name,
    reject,
    skips_errors,
)
from streamload.converting.preview import preview
from streamload.converting.samples.describe import usual_fields
from streamload.converting.samples.prepare import Recipe
from streamload.converting.samples.record_loader import RecordLoader
from streamload.converting.samples.spool import Spool
from streamload.converting.samples.unused_labels import UnusedLabelCheck
from streamload.corpora.columnar.hf_dataset import is_dataset, read_dataset
from streamload.corpora.formats.iterable import read_iterable
from streamload.corpora.options import TIME_UNITS, ReadOptions
from streamload.corpora.parsing.further_fields import parse_field_options
from streamload.corpora.record import Record, decode_record
from streamload.corpora.registry import read_corpus
from streamload.corpora.tars.patterns import is_tar
from streamload.errors import DataError
from streamload.storage.location import Location, PathLike, absolute, naming_a_full_disk

AUDIO_CODECS = ("copy", "flac", "wav", "opus", "none")
FEATURE_CODECS = ("lilcom", "float16")
FEATURE_PRESETS: dict[str, Extractor] = {
    "fbank": Fbank(),
    "kaldi-fbank": Fbank.kaldi(),
    "whisper": Mel.whisper(),
    "whisper-128": Mel.whisper(128),
    "vocos": Mel.vocos(),
    "hifigan": Mel.hifigan(),
    "bigvgan": Mel.bigvgan(),
}

Corpus = PathLike | Sequence[PathLike] | Iterable[Mapping[str, Any]]


def convert(
    source: Corpus,
    out: PathLike,
    *,
    audio: str = "copy",
    features: Fbank | Mel | str | Any | None = None,
    feature_codec: str = "lilcom",
    sample_rate: int | None = None,
    channel: int | str | None = None,
    whole_recordings: bool = False,
    group_by: str | None = None,
    shard_size: float | None = None,
    shuffle: bool = True,
    seed: int = 0,
    on_error: str = "stop",
    overwrite: bool = False,
    format: str | None = None,
    audio_column: str | None = None,
    text_column: str | None = None,
    id_column: str | None = None,
    speaker_column: str | None = None,
    start_column: str | None = None,
    end_column: str | None = None,
    channel_column: str | None = None,
    time_unit: str | None = None,
    columns: str | Sequence[str] = (),
    subset: str | None = None,
    fields: Sequence[str] = (),
    audio_root: PathLike | None = None,
    rttm: PathLike | None = None,
    uem: PathLike | None = None,
    allow_shell: bool = False,
    dry_run: bool = False,
    jobs: int | None = None,
    part: tuple[int, int] | None = None,
    finish: bool = False,
    scheduler: str | None = None,
    storage_options: dict[str, Any] | None = None,
    progress: bool = False,
) -> Summary:
    """Convert a corpus to a shard set. Run again, it makes only the shards that are missing.

    >>> convert("data/train/manifest.jsonl", "shards/train", sample_rate=16000)
    >>> samples = ({"id": p.stem, "audio": p, "codes": Array(encode(p), rate=75)} for p in paths)
    >>> convert(samples, "shards/tokens")

    Args:
        source: A manifest, table, Kaldi directory, folder of audio, shard set, or tars. Or an
            iterable of dicts with `id`, `text`, `audio` (a path, bytes or an `Audio`) and further
            `Audio` and `Array` fields. Any may be left out, and other plain values go to `meta`.
        out: The folder or object-store URL for the shards.
        audio: How audio is stored: "flac", "wav", "opus" or "none". "copy" keeps sound files as
            they are, and makes FLAC of the rest.
        features: Compute and store features: what `ShardDataset` takes, or one of "fbank",
            "kaldi-fbank", "whisper", "whisper-128", "vocos", "hifigan" and "bigvgan".
        feature_codec: How features are stored: "lilcom" or "float16".
        sample_rate: Resample all audio fields to this. Without it, each keeps its own rate.
        channel: Make all audio fields mono: "mix" for the channels' mean, or a channel from 0.
        whole_recordings: Store each recording once, as it is, with its segments as stretches of
            it. One that cannot be read in stretches, such as m4a or long Ogg Vorbis, becomes FLAC.
        group_by: A label in `meta`, such as "speaker". Samples with one value of it lie together,
            in shuffled runs of at most 128.
        shard_size: About so many MB in a shard. The default is 32 to 512, by the corpus's size.
        shuffle, seed: Shuffle the corpus, keeping each recording in one shard.
        on_error: "stop" at a bad sample, or "skip" it and list it in `out`/skipped.jsonl.
        overwrite: Replace a different set that `out` already holds. Its shards are kept only where
            they are known to match, so not with remote files, commands or your own extractor.
        format: The source's format, such as "jsonl", "kaldi" or "lhotse". The default detects it.
        audio_column, text_column, id_column: The source's names for these, if they are unusual.
        speaker_column, start_column, end_column, channel_column: Likewise. For any column option,
            "none" says that the corpus has no such column.
        time_unit: Of the start and end: "s", "ms" or "samples".
        columns: The columns of a table without a header, such as "audio,speaker,text".
        subset: Of GigaSpeech or WenetSpeech, such as "XL" or "DEV".
        fields: Further fields of a corpus on disk, each as NAME[=SOURCE][,rate=HZ][,dtype=TYPE]
            [,unaligned]. SOURCE is a column, a tar suffix, a Kaldi file or a custom field of
            Lhotse's, or @FILE for a file with a line of numbers for each row.
        audio_root: The folder where relative paths start.
        rttm, uem: Files or folders with speaker turns, and with annotated regions.
        allow_shell: Run the shell commands that the corpus holds.
        dry_run: Write nothing. The summary's `preview` shows how the first rows are understood.
        jobs: Processes to run. The default is one for each core.
        part: (I, N) makes only the Ith of N shares of the shards, for a cluster's job array.
        finish: Complete the set once every part has run.
        scheduler: The address of a Dask cluster to run on.
        storage_options: For remote storage: `timeout`, `retries`, `headers`, and fsspec's options.
        progress: Show a progress bar.

    Returns:
        A summary with `samples`, `hours`, `shards`, `bytes`, `skipped`, `without_text`, `reused`
        (shards that an earlier run had made), `fields` (the samples that have each further field)
        and `left_out` (all of the corpus that went unused).
    """
    check_choice("audio", audio, AUDIO_CODECS)
    check_choice("feature_codec", feature_codec, FEATURE_CODECS)
    check_positive(sample_rate=sample_rate, shard_size=shard_size)
    if isinstance(features, str):
        features = FEATURE_PRESETS[check_choice("features", features, FEATURE_PRESETS)]
    elif features is not None:
        features = as_extractor(features)
    if sample_rate is not None:
        check_sample_rate(sample_rate)
    if time_unit is not None:
        check_choice("time_unit", time_unit, TIME_UNITS)
    check_part(part, finish)
    if whole_recordings:
        _check_nothing_changes_audio(audio, sample_rate, channel)
    skipping = skips_errors(on_error)
    recipe = Recipe(
        audio=audio,
        fbank=features,
        feature_codec=feature_codec,
        sample_rate=None if sample_rate is None else int(sample_rate),
        channel=check_channel(channel),
        seed=int(seed) if shuffle else None,
        whole_recordings=bool(whole_recordings),
        group_by=group_by,
    )
    column_names = re.split("[,|]", columns) if isinstance(columns, str) else columns
    options = ReadOptions(
        format=format,
        audio_column=audio_column,
        text_column=text_column,
        id_column=id_column,
        speaker_column=speaker_column,
        start_column=start_column,
        end_column=end_column,
        channel_column=channel_column,
        time_unit=time_unit,
        columns=tuple(map(str.strip, column_names)),
        subset=subset,
        needs_audio=audio != "none" or features is not None,
        is_preview=dry_run,
        audio_root=absolute(audio_root) if audio_root else None,
        rttm=absolute(rttm) if rttm else None,
        uem=absolute(uem) if uem else None,
        allow_shell=allow_shell,
        fields=parse_field_options(fields),
    )
    folder = Location.of(out, storage_options)
    records = _read(source, options, folder)
    if dry_run:
        return preview(records, options.notes)
    run = _Run(folder, recipe, options, skipping, overwrite=overwrite, part=part, finish=finish)
    with (
        locked(folder, shared=bool(part)),
        contextlib.closing(Spool(folder, part)) as spool,
        naming_a_full_disk(tempfile.gettempdir()),
        tempfile.TemporaryFile(buffering=1 << 20) as lines,
    ):
        shard_bytes = shard_size and float(shard_size) * 1e6
        records = guard_inputs(records, folder)
        layout = ShardLayout(records, recipe, shard_bytes, lines, spool, run.reject, options)
        check_notes(options, layout.examples)
        return run.make_shards(layout, spool, jobs=jobs, scheduler=scheduler, progress=progress)


def _check_nothing_changes_audio(audio: str, sample_rate: object, channel: object) -> None:
    reason = "whole_recordings stores each recording as it is"
    if audio != "copy":
        raise ValueError(f"{reason}, so it cannot go with audio={audio!r}; leave one of them out")
    for name, value in {"sample_rate": sample_rate, "channel": channel}.items():
        if value is not None:
            raise ValueError(f"{reason}, so it cannot go with {name}=; give that when loading")


@dataclass(frozen=True)
class _Run:
    out: Location
    recipe: Recipe
    options: ReadOptions
    skipping: bool
    overwrite: bool
    part: tuple[int, int] | None
    finish: bool
    skips: list[Skip] = field(default_factory=list)

    def reject(self, record: Record, reason: str) -> None:
        reject(self.skips, self.skipping, Skip(record.id, record.where, reason))

    def make_shards(self, layout: ShardLayout, spool: Spool, **pool: Any) -> Summary:
        with contextlib.closing(RecordLoader(self.out.remote, spool.path)) as loader:
            usual = usual_fields(layout.examples, loader)
        claim = Claim(layout.digest, self.part[1] if self.part else 1)
        if self.finish:
            claim = read_claim(self.out) or claim
        else:
            claim = claim_folder(self.out, claim, self.overwrite)
        numbers = shards_of_part(self.part, len(layout))
        if self.overwrite and not self.finish:
            self._drop_unverifiable_receipts(claim, layout, numbers)
        earlier = dict(enumerate(claim.receipts))
        task = partial(
            ShardTask,
            recipe=self.recipe,
            fields=usual,
            spool=spool.path,
            out=self.out,
            skip=self.skipping,
            overwrite=self.overwrite,
            layout=layout.digest,
            label_check=UnusedLabelCheck.of(self.options),
        )
        tasks = (
            task(
                n, layout.lines(n), earlier=earlier.get(n), after_left_out=layout.after_left_out(n)
            )
            for n in numbers
        )
        if self.finish:
            found = run_jobs(find_shard, tasks, len(numbers), seconds=lambda _: 0.0, **pool)
            results = [(receipt, False) for receipt in _all_present(found, claim.parts, self.out)]
        else:
            results = run_jobs(make_shard, tasks, len(numbers), seconds=_fresh_seconds, **pool)
            check_still_claimed(self.out, layout.digest)
        receipts = [receipt for receipt, _ in results]
        self.skips.extend(skip for receipt in receipts for skip in receipt.skips)
        if not self.part:
            self._complete(layout, receipts)
        reused = sum(not is_fresh for _, is_fresh in results)
        return Summary.of(receipts, len(self.skips), reused, self.options.notes.left_out())

    def _drop_unverifiable_receipts(self, claim: Claim, layout: ShardLayout, own: range) -> None:
        """A receipt shows a change of options or of local files, but of nothing else."""
        runs_users_code = not isinstance(self.recipe.fbank, Fbank | Mel | None)
        if runs_users_code:
            for number in own:
                (self.out / receipt_name(number)).remove()
        if claim.receipts and (runs_users_code or _reads_unverifiable_data(layout)):
            claim.receipts = []
            (self.out / CLAIM).write(msgspec.json.encode(claim))

    def _complete(self, layout: ShardLayout, receipts: list[Receipt]) -> None:
        check_shards_alike(receipts)
        (self.out / CLAIM).write(msgspec.json.encode(Claim(layout.digest, 1, receipts)))
        complete(self.out, receipts, self.skips, owns_tars=True, group_by=self.recipe.group_by)


def _reads_unverifiable_data(layout: ShardLayout) -> bool:
    lines = (line for shard in range(len(layout)) for line in layout.lines(shard).splitlines())
    blobs = (blob for line in lines for blob in decode_record(line).blobs())
    return any(blob.kind == "command" or Location(blob.path).is_remote for blob in blobs)


def _fresh_seconds(result: tuple[Receipt, bool]) -> float:
    receipt, is_fresh = result
    return receipt.seconds if is_fresh else 0.0


def _read(source: Corpus, options: ReadOptions, out: Location) -> Iterator[Record]:
    if isinstance(source, Sequence) and not isinstance(source, str) and source:
        names = [os.fspath(name) for name in source if isinstance(name, str | os.PathLike)]
        if len(names) == len(source) and (len(names) == 1 or all(map(is_tar, names))):
            source = "::".join(names)  # as WebDataset joins patterns
    if isinstance(source, str | os.PathLike):
        return read_corpus(os.fspath(source), options, out.remote)
    if is_dataset(source):
        return read_dataset(source, options)
    if options.format or options.allow_shell or set(options.given()) - {"audio_root"}:
        raise ValueError(
            "format, the column options, fields, rttm, uem and allow_shell describe a corpus on "
            "disk; an iterable's dicts name their own fields"
        )
    return read_iterable(source, options)


def _all_present(found: list[Receipt | None], parts: int, folder: Location) -> list[Receipt]:
    missing = [number for number, receipt in enumerate(found) if receipt is None]
    if missing:
        unfinished = sorted({number % parts for number in missing})
        names = ", ".join(f"{part}/{parts}" for part in unfinished[:20])
        raise DataError(
            f"{folder} cannot be finished: {len(missing)} of {len(found)} shards are missing or "
            f"were made with other options; run --part {names} with the same source and options"
        )
    return [receipt for receipt in found if receipt]
