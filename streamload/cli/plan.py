from typing import Annotated

from typer import Context, Option

import streamload
from streamload.cli import common


def plan(
    context: Context,
    shards: common.SetArgument,
    max_duration: common.MaxDuration = 600,
    batch_size: Annotated[int | None, Option(help="As in ShardDataset.")] = None,
    drop_last: Annotated[bool, Option("--drop-last", help="As in ShardDataset.")] = False,
    pack: Annotated[int | None, Option(help="As in ShardDataset.")] = None,
    cost: Annotated[str | None, Option(metavar="FIELD", help="As in ShardDataset.")] = None,
    crop: Annotated[float | None, Option(help="As in ShardDataset.")] = None,
    pad_to: Annotated[float | None, Option(help="As in ShardDataset.")] = None,
    load: Annotated[
        list[str] | None, Option(metavar="FIELD", help="A field to load; repeat it for more.")
    ] = None,
    ranks: Annotated[int, Option(min=1, help="The world size.")] = 1,
    workers: Annotated[int, Option(min=1, help="Workers on each rank.")] = 1,
    max_items: Annotated[int | None, Option(help="As in ShardDataset.")] = None,
    quadratic_duration: Annotated[float | None, Option(help="As in ShardDataset.")] = None,
    min_sample_duration: Annotated[float | None, Option(help="As in ShardDataset.")] = None,
    max_sample_duration: Annotated[float | None, Option(help="As in ShardDataset.")] = None,
    buffer_mb: Annotated[float, Option(help="As in ShardDataset.")] = 2000,
    seed: Annotated[int, Option(help="As in ShardDataset.")] = 0,
    epoch: Annotated[int, Option(min=0, help="The epoch to plan.")] = 0,
    sample_rate: common.SampleRate = None,
    storage_options: common.StorageOptions = None,
    json: common.Json = False,
    bucket: Annotated[bool, Option(help="As in ShardDataset.")] = True,
    concat: Annotated[float | None, Option(help="As in ShardDataset.")] = None,
    group_by: Annotated[str | None, Option(metavar="LABEL", help="As in ShardDataset.")] = None,
    group_size: Annotated[int | None, Option(help="As in ShardDataset.")] = None,
    headroom: Annotated[float, Option(help="As in ShardDataset.")] = 0,
    virtual_ranks: Annotated[int | None, Option(help="Plan for these in place of --ranks.")] = None,
) -> None:
    """Show an epoch's steps, padding, imbalance and memory, from the indexes alone."""
    from streamload.loading.forecast import forecast

    source = context.get_parameter_source("max_duration")
    is_default = source is not None and source.name == "DEFAULT"
    dataset = streamload.ShardDataset(
        shards,
        max_duration=None if is_default and (batch_size or pack) else max_duration,
        batch_size=batch_size,
        drop_last=drop_last,
        pack=pack,
        cost=cost,
        crop=crop,
        pad_to=pad_to,
        load=load or None,
        max_items=max_items,
        quadratic_duration=quadratic_duration,
        min_sample_duration=min_sample_duration,
        max_sample_duration=max_sample_duration,
        buffer_mb=buffer_mb,
        seed=seed,
        sample_rate=sample_rate,
        bucket=bucket,
        concat=concat,
        group_by=group_by,
        group_size=group_size,
        headroom=headroom,
        virtual_ranks=virtual_ranks,
        channel="mix",
        storage_options=common.parse_storage(storage_options),
    )
    facts = forecast(dataset, ranks, workers, epoch)
    if json:
        common.say_json(facts)
        return
    fewest, most = min(facts["steps"]), max(facts["steps"])
    size = f"{facts['samples']:,} samples, {common.hours(facts['hours'])}"
    steps = f"{most:,} on every rank" if fewest == most else f"{fewest:,} to {most:,} on a rank"
    use = {"Packs": f"{facts['fill']:.1%} full"} if pack else {"Padding": f"{facts['padding']:.1%}"}
    lines = {
        "Epoch": f"{size}, {ranks} ranks x {workers} workers",
        "Steps": steps,
        **use,
        "Imbalance": f"the fullest rank has {facts['audio_imbalance']:.2%} more audio "
        "than the mean",
        "Useful share": f"{facts['useful_share']:.3f} of step time, "
        "after padding and waiting for the slowest rank",
        "Window": f"{common.hours(facts['window_hours'])}, {facts['window_mb']:,.0f} MB for each "
        "worker (page cache for local shards, and up to so much memory for remote ones)",
        "Batch memory": f"about {facts['batch_buffers_mb']:,.0f} MB for each worker",
    }
    common.say_fields(lines)
