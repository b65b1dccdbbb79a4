import json
import re
import sys
from collections.abc import Iterable
from itertools import chain, islice
from typing import Annotated

from typer import Argument, Option

import streamload
from streamload.cli import common

_NOT_FOR_A_LINE = re.compile(r"[\x7f-\x9f\u2028\u2029]")


def labels(shards: common.SetArgument, storage_options: common.StorageOptions = None) -> None:
    """Print each sample's labels as a line of JSON."""
    options = common.parse_storage(storage_options)
    for sample in streamload.ShardSet(shards, storage_options=options):
        line = json.dumps(sample, ensure_ascii=sys.stdout.encoding != "utf-8")
        print(_NOT_FOR_A_LINE.sub(lambda found: f"\\u{ord(found[0]):04x}", line))


def export(
    shards: common.SetArgument,
    out: Annotated[str, Argument(help="A new folder for the files and their manifest.jsonl.")],
    id: Annotated[list[str] | None, Option(help="Only this sample; repeat it for more.")] = None,
    limit: Annotated[int | None, Option(min=1, help="At most so many samples.")] = None,
    storage_options: common.StorageOptions = None,
) -> None:
    """Write samples as ordinary audio and .npy files."""
    from streamload.converting.export import MANIFEST, export_samples
    from streamload.shards.id_lookup import Lookup
    from streamload.shards.reader import SetReader
    from streamload.shards.survey import Sample, samples_of
    from streamload.storage.location import Location

    options = common.parse_storage(storage_options)
    opened = SetReader(Location.of(shards, options))
    folder = Location.of(out, options)
    samples: Iterable[Sample] = chain.from_iterable(map(samples_of, opened.shards()))
    if id:
        samples = list(map(Lookup(opened).get, id))  # an unknown id stops the run at once
    count = export_samples(islice(samples, limit), folder)
    common.say(f"{count:,} samples, listed in {folder / MANIFEST}")
