from collections.abc import Iterator
from itertools import islice
from typing import Annotated

from typer import Argument, Option

import streamload
from streamload.cli import common


def labels(shards: common.SetArgument, storage_options: common.StorageOptions = None) -> None:
    """Print each sample's labels as a line of JSON."""
    for sample in streamload.ShardSet(
        shards, storage_options=common.parse_storage(storage_options)
    ):
        common.say_json_line(sample)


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
    samples: Iterator[Sample] = (
        sample for shard in opened.shards() for sample in samples_of(shard)
    )
    if id:
        samples = iter(list(map(Lookup(opened).get, id)))  # an unknown id stops the run at once
    count = export_samples(islice(samples, limit), folder)
    common.say(f"{count:,} samples, listed in {folder / MANIFEST}")
