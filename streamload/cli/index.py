import inspect
from typing import Annotated, Any

from typer import Argument

import streamload
from streamload.cli import convert

_ON_STORING = ("audio", "features", "feature_codec", "sample_rate", "channel", "whole_recordings")


def index(
    tars: Annotated[
        list[str],
        Argument(metavar="SOURCE...", help="Any corpus that convert takes, or several tars."),
    ],
    out: Annotated[str, Argument(help="The folder or object-store URL for the indexes.")],
    **options: Any,
) -> None:
    """Make a shard set of a corpus where it lies, without copying its audio."""
    convert.run(streamload.index, [*(tars or ()), *filter(None, [out])], options)


def _with_options_of_convert() -> inspect.Signature:
    """Neither path is required by the parser, since a dry run takes only one."""
    tars, out, _ = inspect.signature(index).parameters.values()
    options = inspect.signature(convert.convert).parameters.values()
    shared = [one for one in options if one.name not in ("source", "out", *_ON_STORING)]
    return inspect.Signature([tars.replace(default=None), out.replace(default=None), *shared])


index.__signature__ = _with_options_of_convert()  # type: ignore[attr-defined]
