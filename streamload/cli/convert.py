import os
import re
import time
from collections.abc import Callable
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

import streamload
from streamload.cli import common


def convert(
    source: Annotated[
        str, Argument(help="A manifest, table, Kaldi directory, folder of audio, shard set or tar.")
    ],
    out: Annotated[
        list[str] | None,
        Argument(
            metavar="[TAR]... OUT",
            help="Any more tars, then the folder or object-store URL for the shards.",
        ),
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Show how the corpus is understood. OUT may be left out.")
    ] = False,
    audio: Annotated[
        str,
        Option(
            metavar="copy|flac|wav|opus|none",
            help="copy keeps sound files as they are, and makes FLAC of the rest.",
        ),
    ] = "copy",
    features: Annotated[
        str | None, Option(metavar="NAME", help=f"Compute and store {common.FEATURES}.")
    ] = None,
    feature_codec: Annotated[
        str, Option(metavar="lilcom|float16", help="How features are stored.")
    ] = "lilcom",
    sample_rate: common.SampleRate = None,
    channel: Annotated[
        str | None,
        Option(metavar="mix|N", help="Make audio mono: the channels' mean, or channel N."),
    ] = None,
    whole_recordings: Annotated[
        bool,
        Option("--whole-recordings", help="Store recordings as they are; segments are stretches."),
    ] = False,
    group_by: Annotated[
        str | None,
        Option(metavar="LABEL", help="Keep samples with one value of this label together."),
    ] = None,
    shard_size: Annotated[
        float | None,
        Option(metavar="MB", help="About this size. Default: 32 to 512, by the corpus's size."),
    ] = None,
    shuffle: Annotated[
        bool, Option(help="Shuffle the corpus, keeping each recording in one shard.")
    ] = True,
    seed: Annotated[int, Option(help="Of the shuffle.")] = 0,
    on_error: common.OnError = "stop",
    overwrite: common.Overwrite = False,
    format: Annotated[str | None, Option(help="The source's format. Default: detect it.")] = None,
    audio_column: common.AudioColumn = None,
    text_column: common.TextColumn = None,
    id_column: common.IdColumn = None,
    speaker_column: Annotated[str | None, Option(help="The column with the speaker.")] = None,
    start_column: Annotated[
        str | None,
        Option(help="The column with a segment's start; none if files are not to be cut."),
    ] = None,
    end_column: Annotated[
        str | None, Option(help="The column with a segment's end or length.")
    ] = None,
    time_unit: Annotated[
        str | None, Option(metavar="s|ms|samples", help="Of the start and end.")
    ] = None,
    channel_column: Annotated[
        str | None, Option(help="The column with each row's channel, from 0.")
    ] = None,
    columns: Annotated[
        str | None,
        Option(metavar="audio,speaker,text", help="The columns of a table without a header."),
    ] = None,
    subset: Annotated[str | None, Option(help="Of GigaSpeech or WenetSpeech, such as XL.")] = None,
    fields: common.Fields = None,
    audio_root: Annotated[
        str | None, Option(help="The folder where relative audio paths start.")
    ] = None,
    rttm: Annotated[str | None, Option(help="Speaker turns for the recordings.")] = None,
    uem: Annotated[str | None, Option(help="The recordings' annotated regions.")] = None,
    allow_shell: Annotated[
        bool, Option("--allow-shell", help="Run the shell commands that the corpus holds.")
    ] = False,
    jobs: common.Jobs = None,
    part: Annotated[
        str | None, Option(metavar="I/N", help="Make only this share of the shards; then --finish.")
    ] = None,
    finish: Annotated[
        bool, Option("--finish", help="Complete the set once every --part has run.")
    ] = False,
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run on this Dask cluster.")
    ] = None,
    storage_options: common.StorageOptions = None,
) -> None:
    """Convert a corpus to shards. Run again, it makes only what is missing."""
    arguments = dict(locals())
    paths = [arguments.pop("source"), *(arguments.pop("out") or ())]
    if len(sources := _sources_and_out(paths, dry_run)[0]) > 1 and not all(map(_is_tar, sources)):
        raise BadParameter("only tars can be listed; convert each corpus alone, and merge the sets")
    run(streamload.convert, paths, arguments)


def run(function: Callable[..., Any], paths: list[str], arguments: dict[str, Any]) -> None:
    """Call `convert` or `index` with a command's paths and options, and report."""
    dry_run, part, channel = arguments["dry_run"], arguments["part"], arguments.get("channel")
    sources, out = _sources_and_out(paths, dry_run)
    arguments["columns"] = arguments["columns"] or ()
    numbers = re.fullmatch(r"(\d+)/(\d+)", part or "")
    if part and not numbers:
        raise ValueError(f"--part takes I/N, such as 0/8, not {part!r}")
    arguments["part"] = (int(numbers[1]), int(numbers[2])) if numbers else None
    arguments["fields"] = arguments["fields"] or ()
    if channel and channel.isdecimal():
        arguments["channel"] = int(channel)
    arguments["storage_options"] = common.parse_storage(arguments["storage_options"])
    began = time.perf_counter()
    summary = function(sources, out, **arguments, progress=True)
    if dry_run:
        common.say(summary.preview)
        return
    common.say_summary(summary, out)
    then = "; when all parts are done, run the command with --finish in place of --part"
    common.say(f"Took {time.perf_counter() - began:,.1f} s{then if part else ''}")


def _is_tar(name: str) -> bool:
    from streamload.corpora.tars.patterns import is_tar

    return is_tar(name)


def _sources_and_out(paths: list[str], dry_run: bool) -> tuple[list[str], str]:
    *sources, out = paths or [""]
    if not sources or (_is_tar(out) and os.path.isfile(out)):
        if not dry_run or not paths:
            raise BadParameter("name the corpus, and last the folder for the shards")
        sources, out = paths, "shards"
    return sources, out
