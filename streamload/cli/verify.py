from typing import Annotated

from typer import Exit, Option

import streamload
from streamload.cli import common


def verify(
    shards: common.SetArgument,
    decode: Annotated[bool, Option("--decode", help="Decode every sample too.")] = False,
    jobs: common.Jobs = None,
    storage_options: common.StorageOptions = None,
    json: common.Json = False,
) -> None:
    """Check every CRC, list the damage, and exit with 1 if there is any."""
    options = common.parse_storage(storage_options)
    faults = streamload.verify(
        shards, decode=decode, jobs=jobs, storage_options=options, progress=not json
    )
    if json:
        common.say_json({"faults": faults})
    else:
        verdict = f"Faults found: {len(faults):,}" if faults else "No damage found"
        common.say("\n".join([*faults, verdict]))
    raise Exit(1 if faults else 0)
