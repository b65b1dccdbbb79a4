from typing import Annotated

from typer import Argument

import streamload
from streamload.cli import common


def merge(
    sets: Annotated[list[str], Argument(help="The shard sets to join.")],
    out: Annotated[str, Argument(help="The folder for the new indexes.")],
    overwrite: common.Overwrite = False,
    storage_options: common.StorageOptions = None,
) -> None:
    """Join shard sets by writing new indexes, and no audio."""
    options = common.parse_storage(storage_options)
    summary = streamload.merge(sets, out, overwrite=overwrite, storage_options=options)
    common.say_summary(summary, out)
