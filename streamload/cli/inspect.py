from typing import Annotated, Any

from typer import Option

from streamload.cli import common

_BAR = 40


def inspect(
    shards: common.Shards,
    id: Annotated[str | None, Option(help="Show this sample's labels.")] = None,
    save_audio: Annotated[
        str | None, Option(metavar="WAV", help="With --id, write the sample's audio here.")
    ] = None,
    field: Annotated[str, Option(help="The audio field that --save-audio writes.")] = "audio",
    picture: Annotated[
        str | None, Option(metavar="PNG", help="Draw durations, a batch and some spectrograms.")
    ] = None,
    max_duration: common.MaxDuration = 600,
    storage_options: common.StorageOptions = None,
    json: common.Json = False,
) -> None:
    """Show what a shard set holds, or one sample of it."""
    import msgspec
    import soundfile

    from streamload.cli.picture import draw
    from streamload.shards import survey
    from streamload.shards.fields import AUDIO
    from streamload.shards.reading import SetReader
    from streamload.storage.location import Location

    if save_audio and id is None:
        raise ValueError("--save-audio needs --id")
    opened = SetReader(Location.of(shards, common.parse_storage(storage_options)))
    sample = None if id is None else survey.find(opened, id)
    if picture or not sample:
        facts, durations = survey.survey(opened)
    if picture:
        shown = [sample] if sample else survey.samples_of(opened.shard(0))[:3]
        draw(durations, shown, max_duration, picture)
    if sample:
        audio = sample.shard.index.payload(AUDIO, sample.row)
        facts = msgspec.to_builtins(sample.label) | sample.label.view(sample.micros)
        facts |= {"sample_rate": audio.rate, "channels": audio.channels, "frames": audio.frames}
        facts |= {
            "shard": str(sample.shard.tar.location),
            "row": sample.row,
            "fields": sample.fields(),
        }
        if save_audio:
            if not (rate := sample.shard.index.payload(field, sample.row).rate):
                raise ValueError(
                    f"the sample has no audio in a field {field!r}; "
                    f"choose with --field among {', '.join(facts['fields']) or 'none'}"
                )
            samples = sample.load(field)
            with open(save_audio, "wb") as file:
                soundfile.write(file, samples, rate, "FLOAT", format="WAV")
    (common.say_json if json else common.say_fields if sample else _say_survey)(facts)


def _say_survey(facts: dict[str, Any]) -> None:
    partial = (
        f" (in {facts['surveyed_shards']} of the shards)"
        if facts["surveyed_shards"] < facts["shards"]
        else ""
    )
    spread = f"samples from {facts['shortest']:.2f} to {facts['longest']:.2f} s"
    common.say_fields(
        {
            "Samples": f"{facts['samples']:,} in {facts['shards']:,} shards",
            "Duration": f"{common.hours(facts['hours'])}; {spread}",
            "Speakers": f"{facts['speakers']:,}{partial}" if facts["speakers"] else "not labelled",
        }
    )
    common.say("\nFields")
    common.say_fields(
        {name: _describe(field) for name, field in facts["fields"].items()} or {"none": ""}
    )
    common.say(f"\nSamples by duration{partial}")
    most = max(bar["samples"] for bar in facts["histogram"])
    for bar in facts["histogram"]:
        blocks = "#" * -(-_BAR * bar["samples"] // most)
        common.say(f"{bar['from']:7.1f} -{bar['to']:6.1f} s  {blocks:{_BAR}}  {bar['samples']:,}")


def _describe(field: dict[str, Any]) -> str:
    if field["kind"] == "audio":
        rates, channels = (
            " or ".join(map(str, field[key])) for key in ("sample_rates", "channels")
        )
        name = "audio" if field["aligned"] else "unaligned audio"
        kind = f"{name} at {rates} Hz, channels: {channels}"
    else:
        shape = ", ".join(map(str, ("T", *field["shape"])))
        kind = f"{field['dtype']} ({shape})" + (
            f" at {field['rate']:g} Hz" if field["rate"] else ""
        )
    share = "" if field["share"] == 1 else f", in {field['share']:.0%} of the samples"
    return f"{kind}, {field['bytes'] / 1e6:,.1f} MB{share}"
