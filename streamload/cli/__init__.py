"""The `streamload` command.

Each subcommand imports what it needs when it runs, so that `--help` is quick.
"""

import sys
import warnings

import typer

from streamload.cli import bench, convert, index, inspect, plan, relabel, verify
from streamload.cli.common import say

app = typer.Typer(
    help="Convert speech corpora to shards, and check, inspect and time them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    convert.convert,
    index.index,
    relabel.relabel,
    verify.verify,
    inspect.inspect,
    plan.plan,
    bench.bench,
):
    app.command()(command)


def main(arguments: list[str] | None = None) -> None:
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        app(arguments, prog_name="streamload")
    except (ValueError, OSError, ImportError) as error:
        say(f"error: {error}", error=True)
        sys.exit(1)
