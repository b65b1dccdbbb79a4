from typing import Annotated

from typer import Argument

import streamload
from streamload.cli import common


def index(
    tars: Annotated[
        list[str], Argument(help="Tars, a brace pattern, a folder of tars or a WeNet shard list.")
    ],
    out: Annotated[str, Argument(help="The folder for the indexes.")],
    on_error: common.OnError = "stop",
    overwrite: common.Overwrite = False,
    audio_column: common.AudioColumn = None,
    text_column: common.TextColumn = None,
    id_column: common.IdColumn = None,
    fields: common.Fields = None,
    jobs: common.Jobs = None,
    storage_options: common.StorageOptions = None,
) -> None:
    """Index WebDataset, WeNet or NeMo tars where they lie."""
    arguments = dict(locals())
    arguments["storage_options"] = common.parse_storage(storage_options)
    arguments["fields"] = fields or ()
    common.say_summary(streamload.index(**arguments, progress=True), out)
