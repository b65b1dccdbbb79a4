from typing import Annotated

from typer import Argument, Option

import streamload
from streamload.cli import common


def split(
    shards: common.SetArgument,
    out: Annotated[str, Argument(help="The folder in which each value gets a folder.")],
    by: Annotated[str, Option(metavar="LABEL", help="The label, such as lang.")],
    overwrite: common.Overwrite = False,
    storage_options: common.StorageOptions = None,
) -> None:
    """Make a set for each value of a label by writing new indexes, and no audio."""
    from streamload.storage.location import Location

    options = common.parse_storage(storage_options)
    sets = streamload.split(shards, out, by=by, overwrite=overwrite, storage_options=options)
    for value, location in sets.items():
        common.say(f"{Location(location)}  {value!r:.80}")
