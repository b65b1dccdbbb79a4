"""`convert`: a corpus to a shard set."""

from collections.abc import Sequence
from typing import Any

from streamload.audio.features.extractor import Extractor, as_extractor
from streamload.audio.features.fbank import Fbank
from streamload.audio.features.mel import Mel
from streamload.checks import check_channel, check_choice, check_positive, check_sample_rate
from streamload.converting.output.receipts import Summary
from streamload.converting.preview import preview
from streamload.converting.run import Run
from streamload.converting.samples.prepare import Recipe
from streamload.corpora.source import Corpus, read_options
from streamload.storage.location import PathLike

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
        (shards that an earlier run had made), `fields` (the samples that have each further field),
        `left_out` (all of the corpus that went unused) and `warnings` (signs that it was misread).
    """
    arguments = dict(locals())
    check_choice("audio", audio, AUDIO_CODECS)
    check_choice("feature_codec", feature_codec, FEATURE_CODECS)
    check_positive(sample_rate=sample_rate, shard_size=shard_size)
    if isinstance(features, str):
        features = FEATURE_PRESETS[check_choice("features", features, FEATURE_PRESETS)]
    elif features is not None:
        features = as_extractor(features)
    if sample_rate is not None:
        check_sample_rate(sample_rate)
    if whole_recordings:
        _check_nothing_changes_audio(audio, sample_rate, channel)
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
    options = read_options(arguments, needs_audio=audio != "none" or features is not None)
    run = Run.of(arguments, options)
    records = run.read(source, options)
    if dry_run:
        return preview(records, options.notes)
    return run.write_records(records, recipe, shard_size)


def _check_nothing_changes_audio(audio: str, sample_rate: object, channel: object) -> None:
    reason = "whole_recordings stores each recording as it is"
    if audio != "copy":
        raise ValueError(f"{reason}, so it cannot go with audio={audio!r}; leave one of them out")
    for name, value in {"sample_rate": sample_rate, "channel": channel}.items():
        if value is not None:
            raise ValueError(f"{reason}, so it cannot go with {name}=; give that when loading")
