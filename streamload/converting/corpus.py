"""`convert`: a corpus to a shard set."""

import contextlib
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import msgspec

from streamload.audio.fbank import Fbank
from streamload.checks import check_channel, check_choice, check_positive
from streamload.converting import output
from streamload.converting.fields import usual_fields
from streamload.converting.jobs import run_jobs
from streamload.converting.layout import Layout
from streamload.converting.opener import Opener
from streamload.converting.output import Ledger, Receipt, Skip, Summary
from streamload.converting.prepare import Recipe
from streamload.converting.shard import ShardTask, check_alike, find_shard, make_shard
from streamload.converting.spool import Spool
from streamload.corpora.common.fields import parse_field_options
from streamload.corpora.common.record import ReadOptions, Record
from streamload.corpora.detect import read_corpus
from streamload.corpora.iterable import read_iterable
from streamload.errors import DataError
from streamload.storage.location import Location, PathLike, absolute

AUDIO_CODECS = ("copy", "flac", "wav", "opus", "none")
FEATURE_CODECS = ("lilcom", "float16")
FEATURE_PRESETS = {"fbank": Fbank(), "kaldi-fbank": Fbank.kaldi()}


def convert(
    source: PathLike | Iterable[Mapping[str, Any]],
    out: PathLike,
    *,
    audio: str = "copy",
    features: Fbank | str | None = None,
    feature_codec: str = "lilcom",
    sample_rate: int | None = None,
    channel: int | str | None = None,
    shard_size: float | None = None,
    shuffle: bool = True,
    seed: int = 0,
    on_error: str = "stop",
    overwrite: bool = False,
    format: str | None = None,
    audio_column: str | None = None,
    text_column: str | None = None,
    id_column: str | None = None,
    fields: Sequence[str] = (),
    audio_root: PathLike | None = None,
    rttm: PathLike | None = None,
    uem: PathLike | None = None,
    allow_shell: bool = False,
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
        source: A manifest, table, Kaldi directory, folder of audio, or tars. Or any iterable of
            dicts with `id`, `text`, `audio` (a path, bytes or an `Audio`) and further `Audio` and
            `Array` fields. All of these may be left out, and other plain values go to `meta`.
        out: The folder or object-store URL for the shards.
        audio: How audio is stored: "flac", "wav", "opus" or "none". "copy" keeps sound files as
            they are, and makes FLAC of the rest.
        features: Compute and store features: an `Fbank`, "fbank" or "kaldi-fbank".
        feature_codec: How features are stored: "lilcom" or "float16".
        sample_rate: Resample all audio fields to this. Without it, each keeps its own rate.
        channel: Make all audio fields mono: "mix" for the channels' mean, or a channel from 0.
        shard_size: About so many MB in a shard. The default is 32 to 512, by the corpus's size.
        shuffle, seed: Shuffle the corpus, keeping each recording in one shard.
        on_error: "stop" at a bad sample, or "skip" it and list it in `out`/skipped.jsonl.
        overwrite: Replace a different set that `out` already holds.
        format: The source's format, such as "jsonl", "kaldi" or "lhotse". The default detects it.
        audio_column, text_column, id_column: The source's names for these, if they are unusual.
        fields: Further fields of a corpus on disk, each as NAME[=SOURCE][,rate=HZ][,dtype=TYPE]
            [,unaligned]. SOURCE is a column, a tar suffix, a Kaldi file or a custom field of
            Lhotse's, or @FILE for a file with a line of numbers for each row.
        audio_root: The folder where relative paths start.
        rttm, uem: Files or folders with speaker turns, and with annotated regions.
        allow_shell: Run the shell commands that the corpus holds.
        jobs: Processes to run. The default is one for each core.
        part: (I, N) makes only the Ith of N shares of the shards, for a cluster's job array.
        finish: Complete the set once every part has run.
        scheduler: The address of a Dask cluster to run on.
        storage_options: For remote storage: `timeout`, `retries`, `headers`, and fsspec's options.
        progress: Show a progress bar.

    Returns:
        A summary with `samples`, `hours`, `shards`, `bytes`, `skipped`, `without_text`, `reused`
        (shards that an earlier run had made), `fields` (the samples that have each further field)
        and `left_out` (what looked like a field, but was not named).
    """
    check_choice("audio", audio, AUDIO_CODECS)
    check_choice("feature_codec", feature_codec, FEATURE_CODECS)
    check_positive(sample_rate=sample_rate, shard_size=shard_size)
    if isinstance(features, str):
        features = FEATURE_PRESETS[check_choice("features", features, FEATURE_PRESETS)]
    if part and (finish or not 0 <= part[0] <= part[1] or not part[1]):
        raise ValueError(
            f"part must be I/N with I from 0 to N-1 or 1 to N, and without finish; got {part}"
        )
    rate = None if sample_rate is None else int(sample_rate)
    skipping = output.skips_errors(on_error)
    recipe = Recipe(
        audio, features, feature_codec, rate, check_channel(channel), int(seed) if shuffle else None
    )
    options = ReadOptions(
        format=format,
        audio_column=audio_column,
        text_column=text_column,
        id_column=id_column,
        audio_root=absolute(audio_root) if audio_root else None,
        rttm=absolute(rttm) if rttm else None,
        uem=absolute(uem) if uem else None,
        allow_shell=allow_shell,
        fields=parse_field_options(fields),
    )
    folder = Location.of(out, storage_options)
    skips: list[Skip] = []

    def reject(record: Record, reason: str) -> None:
        output.reject(skips, skipping, Skip(record.id, record.where, reason))

    with (
        tempfile.TemporaryFile(buffering=1 << 20) as lines,
        contextlib.closing(Spool(folder, part)) as spool,
    ):
        records = output.guard_inputs(_read(source, options, folder), folder)
        layout = Layout(
            records, recipe, shard_size and float(shard_size) * 1e6, lines, spool, reject
        )
        output.check_named_fields(options.fields, layout.examples, layout.left_out)
        with contextlib.closing(Opener(folder.remote, spool.path)) as opener:
            usual = usual_fields(layout.examples, opener)
        if finish:
            ledger = output.read_ledger(folder) or Ledger(layout.digest)
        else:
            ledger = output.claim(folder, Ledger(layout.digest, part[1] if part else 1), overwrite)
        earlier = dict(enumerate(ledger.receipts))
        numbers = range(part[0] % part[1], len(layout), part[1]) if part else range(len(layout))
        tasks = (
            ShardTask(
                n,
                layout.lines(n),
                recipe,
                usual,
                spool.path,
                folder,
                skipping,
                overwrite,
                earlier.get(n),
            )
            for n in numbers
        )
        where: dict[str, Any] = {"jobs": jobs, "scheduler": scheduler, "progress": progress}
        if finish:
            found = run_jobs(find_shard, tasks, len(numbers), seconds=lambda _: 0.0, **where)
            results = [(receipt, False) for receipt in _all_present(found, ledger.parts, folder)]
        else:
            results = run_jobs(
                make_shard,
                tasks,
                len(numbers),
                seconds=lambda r: output.seconds(r[0]) * r[1],
                **where,
            )

    receipts = [receipt for receipt, _ in results]
    skips += [skip for receipt in receipts for skip in receipt.skips]
    if not part:
        made = [
            (r.features, r.shard.tar)
            for r in receipts
            if r.shard and (r.features or r.shard.audio_bytes)
        ]
        for info, tar in made:
            check_alike(made[0][0], info, tar)
        (folder / output.LEDGER).write(msgspec.json.encode(Ledger(layout.digest, 1, receipts)))
        output.complete(folder, receipts, skips, owns_tars=True)
    return Summary.of(receipts, len(skips), sum(not fresh for _, fresh in results), layout.left_out)


def _read(
    source: PathLike | Iterable[Mapping[str, Any]], options: ReadOptions, out: Location
) -> Iterator[Record]:
    if isinstance(source, str | os.PathLike):
        return read_corpus(os.fspath(source), options, out.remote)
    if options != ReadOptions(audio_root=options.audio_root):
        raise ValueError(
            "format, the column options, fields, rttm, uem and allow_shell describe a corpus on "
            "disk; an iterable's dicts name their own fields"
        )
    return read_iterable(source, options.audio_root)


def _all_present(found: list[Receipt | None], parts: int, folder: Location) -> list[Receipt]:
    missing = [number for number, receipt in enumerate(found) if receipt is None]
    if missing:
        names = ", ".join(
            f"{n}/{parts}" for n in sorted({number % parts for number in missing})[:20]
        )
        raise DataError(
            f"{folder} cannot be finished: "
            f"{len(missing)} of {len(found)} shards are missing or were made "
            f"with other options; run --part {names} with the same source and options"
        )
    return [receipt for receipt in found if receipt]
