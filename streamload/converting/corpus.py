"""`convert`: a corpus to a shard set."""

import os
import tempfile
from typing import Any

import msgspec

from streamload.audio.fbank import Fbank
from streamload.checks import check_channel, check_choice, check_positive
from streamload.converting import output
from streamload.converting.layout import Layout
from streamload.converting.output import Ledger, Receipt, Skip, Summary
from streamload.converting.prepare import Recipe
from streamload.converting.shard import ShardTask, check_alike, find_shard, make_shard
from streamload.corpora.detect import read_corpus
from streamload.corpora.record import ReadOptions, Record
from streamload.errors import DataError
from streamload.shards.jobs import run_jobs
from streamload.storage.files import Storage
from streamload.storage.urls import absolute, join, redact

AUDIO_CODECS = ("copy", "flac", "wav", "opus", "none")
FEATURE_CODECS = ("lilcom", "float16")
FEATURE_PRESETS = {"fbank": Fbank(), "kaldi-fbank": Fbank.kaldi()}

PathLike = str | os.PathLike[str]


def convert(
    source: PathLike,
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
    """Convert a corpus to shards in the folder `out`. Run again, it makes only the shards that are missing.

    The arguments are the options of `streamload convert`, with `part` as (I, N).
    """
    check_choice("audio", audio, AUDIO_CODECS)
    check_choice("feature_codec", feature_codec, FEATURE_CODECS)
    check_positive(sample_rate=sample_rate, shard_size=shard_size)
    if isinstance(features, str):
        features = FEATURE_PRESETS[check_choice("features", features, FEATURE_PRESETS)]
    if part and (finish or not 0 <= part[0] <= part[1] or not part[1]):
        raise ValueError(f"part must be I/N with I from 0 to N-1 or 1 to N, and without finish; got {part}")
    rate = None if sample_rate is None else int(sample_rate)
    skipping = output.skips_errors(on_error)
    recipe = Recipe(audio, features, feature_codec, rate, check_channel(channel), int(seed) if shuffle else None)
    options = ReadOptions(
        format=format,
        audio_column=audio_column,
        text_column=text_column,
        id_column=id_column,
        audio_root=absolute(audio_root) if audio_root else None,
        rttm=absolute(rttm) if rttm else None,
        uem=absolute(uem) if uem else None,
        allow_shell=allow_shell,
    )
    folder, storage = absolute(out), Storage(storage_options)
    skips: list[Skip] = []

    def reject(record: Record, reason: str) -> None:
        output.reject(skips, skipping, Skip(record.id, record.where, reason))

    with tempfile.TemporaryFile(buffering=1 << 20) as spool:
        records = output.guard_inputs(read_corpus(os.fspath(source), options, storage), folder)
        layout = Layout(records, recipe, shard_size and float(shard_size) * 1e6, spool, storage, reject)
        if finish:
            ledger = output.read_ledger(folder, storage) or Ledger(layout.digest)
        else:
            ledger = output.claim(folder, storage, Ledger(layout.digest, part[1] if part else 1), overwrite)
        earlier = dict(enumerate(ledger.receipts))
        numbers = range(part[0] % part[1], len(layout), part[1]) if part else range(len(layout))
        tasks = (
            ShardTask(n, layout.lines(n), recipe, folder, storage, skipping, overwrite, earlier.get(n)) for n in numbers
        )
        where: dict[str, Any] = {"jobs": jobs, "scheduler": scheduler, "progress": progress}
        if finish:
            found = run_jobs(find_shard, tasks, len(numbers), seconds=lambda _: 0.0, **where)
            results = [(receipt, False) for receipt in _all_present(found, ledger.parts, folder)]
        else:
            results = run_jobs(make_shard, tasks, len(numbers), seconds=lambda r: output.seconds(r[0]) * r[1], **where)

    receipts = [receipt for receipt, _ in results]
    skips += [skip for receipt in receipts for skip in receipt.skips]
    if not part:
        made = [(receipt.features, receipt.shard.tar) for receipt in receipts if receipt.shard]
        for info, tar in made:
            check_alike(made[0][0], info, tar)
        storage.write(join(folder, output.LEDGER), msgspec.json.encode(Ledger(layout.digest, 1, receipts)))
        output.complete(folder, storage, receipts, skips, owns_tars=True)
    return Summary.of(receipts, len(skips), reused=sum(not fresh for _, fresh in results))


def _all_present(found: list[Receipt | None], parts: int, folder: str) -> list[Receipt]:
    missing = [number for number, receipt in enumerate(found) if receipt is None]
    if missing:
        names = ", ".join(f"{n}/{parts}" for n in sorted({number % parts for number in missing})[:20])
        raise DataError(
            f"{redact(folder)} cannot be finished: {len(missing)} of {len(found)} shards are missing or were made "
            f"with other options; run --part {names} with the same source and options"
        )
    return [receipt for receipt in found if receipt]
