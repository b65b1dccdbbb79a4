"""The `streamload` command.

Each subcommand imports what it needs when it runs, so that `--help` is quick.
"""

import io
import re
import sys
import warnings
from importlib import metadata
from typing import Annotated

import typer

from streamload.cli import (
    bench,
    convert,
    export,
    index,
    inspect,
    merge,
    plan,
    relabel,
    split,
    verify,
)
from streamload.cli.common import say

app = typer.Typer(
    help="Convert speech corpora to shards, and check, inspect and time them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    convert.convert,
    index.index,
    relabel.relabel,
    merge.merge,
    split.split,
    verify.verify,
    inspect.inspect,
    export.labels,
    export.export,
    plan.plan,
    bench.bench,
):
    app.command()(command)


# A keyword that opens a message, or that is written as in sample_rate= or channel='mix'.
_KEYWORD = re.compile(
    r"^([a-z_]+)(?= (?:must|is|takes) )|(?<= )([a-z_]+)=(?:'(\w+)'|(?=[\s,;.]|$))"
)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        say(f"streamload {metadata.version('streamload')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


def _with_flags(message: str, command: str) -> str:
    """The library's errors name its keywords. Those that the command has become its flags."""
    found = getattr(typer.main.get_command(app), "commands", {}).get(command)
    flags = {p.name: p.opts[0] for p in found.params if p.opts[0].startswith("--")} if found else {}

    def as_flag(keyword: re.Match[str]) -> str:
        flag = flags.get(keyword[1] or keyword[2])
        return " ".join(filter(None, (flag, keyword[3]))) if flag else keyword[0]

    return _KEYWORD.sub(as_flag, message)


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    if isinstance(sys.stdout, io.TextIOWrapper):  # a label may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(arguments, prog_name="streamload")
    except (ValueError, OSError, ImportError) as error:
        say(f"error: {_with_flags(str(error), arguments[0])}", error=True)
        sys.exit(1)
