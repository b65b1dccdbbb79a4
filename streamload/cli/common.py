"""Options and output that several subcommands share."""

import json
import re
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

if TYPE_CHECKING:
    from streamload.converting.output.receipts import Summary

SetArgument = Annotated[str, Argument(help="A folder or URL of a shard set, or its manifest.")]
Jobs = Annotated[int | None, Option(min=1, help="Processes to run. Default: one for each core.")]
OnError = Annotated[
    str, Option(metavar="stop|skip", help="With skip, bad samples are listed in OUT/skipped.jsonl.")
]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Replace a different set that OUT already holds.")
]
AudioColumn = Annotated[str | None, Option(help="The column or field with the audio.")]
TextColumn = Annotated[str | None, Option(help="The column or field with the transcript.")]
IdColumn = Annotated[str | None, Option(help="The column or field with the id.")]
Fields = Annotated[
    list[str] | None,
    Option(
        "--field",
        metavar="NAME[=SOURCE][,rate=HZ][,dtype=TYPE][,unaligned]",
        help="A further audio or array field; repeat it for more. SOURCE is a column, tar suffix, "
        "Kaldi file or Lhotse custom field, or @FILE with a line of numbers for each row.",
    ),
]
StorageOptions = Annotated[
    str | None, Option(metavar="JSON", help='For remote storage, such as {"timeout": 60}.')
]
FEATURES = "fbank, kaldi-fbank, whisper, whisper-128, vocos, hifigan or bigvgan"
Json = Annotated[bool, Option("--json", help="Print JSON.")]
MaxDuration = Annotated[float, Option(help="Seconds of padded audio in a batch.")]
SampleRate = Annotated[int | None, Option(metavar="HZ", help="Resample to this rate.")]

_WIDEST_NAME = 40  # to which others are padded, since a label may be very long
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def say(text: str, error: bool = False) -> None:
    """Print a line. Control characters from a corpus are shown, not sent to the terminal."""
    shown = _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)
    print(shown, file=sys.stderr if error else sys.stdout)


def say_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def say_fields(fields: Mapping[str, object]) -> None:
    width = min(max(map(len, fields)), _WIDEST_NAME)
    for name, value in fields.items():
        say(f"{name:{width}}  {value}")


def say_summary(summary: "Summary", out: str) -> None:
    from streamload.storage.location import Location

    reused = f" ({summary.reused} already there)" if summary.reused else ""
    size = f"{summary.samples:,} samples, {hours(summary.hours)}, {summary.bytes / 1e6:,.1f} MB"
    say(f"{size} in {summary.shards:,} shards{reused}: {Location(out)}")
    if summary.fields:
        counts = (f"{name} ({count:,} samples)" for name, count in summary.fields.items())
        say(f"Further fields: {', '.join(counts)}")
    if summary.left_out:
        say(f"Left unused: {', '.join(summary.left_out)}")
    if summary.without_text:
        say(
            f"{summary.without_text:,} samples have no transcript; "
            "if they should, name its field with --text-column"
        )
    if summary.skipped:
        say(f"{summary.skipped:,} samples skipped, listed in {Location(out) / 'skipped.jsonl'}")
    for warning in summary.warnings:
        say(f"Warning: {warning.splitlines()[0]}")  # its examples were shown when it was issued


def hours(value: float) -> str:
    return f"{value:,.2f} h" if value >= 0.1 else f"{value * 3600:,.1f} s"


def parse_storage(text: str | None) -> dict[str, Any] | None:
    try:
        options = json.loads(text or "null")
    except json.JSONDecodeError:
        options = False
    if options is not None and not isinstance(options, dict):
        raise ValueError('--storage-options takes a JSON object, such as {"timeout": 60}')
    return options
