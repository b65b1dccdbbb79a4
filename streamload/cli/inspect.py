from typing import Annotated, Any

from typer import Option

from streamload.cli import common

_BAR = 40


def inspect(
    shards: common.Shards,
    id: Annotated[str | None, Option(help="Show this sample's labels.")] = None,
    save_audio: Annotated[str | None, Option(metavar="WAV", help="With --id, write the sample's audio here.")] = None,
    picture: Annotated[str | None, Option(metavar="PNG", help="Draw durations, a batch and some spectrograms.")] = None,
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
        facts |= {"shard": str(sample.shard.tar.location), "row": sample.row}
        if save_audio:
            samples = sample.load(AUDIO)
            with open(save_audio, "wb") as file:
                soundfile.write(file, samples, audio.rate, "FLOAT", format="WAV")
    (common.say_json if json else common.say_fields if sample else _say_survey)(facts)


def _say_survey(facts: dict[str, Any]) -> None:
    features, rates = facts["features"], ", ".join(map(str, facts["sample_rates"]))
    audio = f"{facts['audio_bytes'] / 1e6:,.1f} MB, {rates} Hz, channels: {', '.join(map(str, facts['channels']))}"
    partial = f" (in {facts['surveyed_shards']} of the shards)" if facts["surveyed_shards"] < facts["shards"] else ""
    spread = f"samples from {facts['shortest']:.2f} to {facts['longest']:.2f} s"
    stored = features and f"{features['dim']} values every {features['frame_shift']:g} s"
    common.say_fields(
        {
            "Samples": f"{facts['samples']:,} in {facts['shards']:,} shards",
            "Duration": f"{common.hours(facts['hours'])}; {spread}",
            "Audio": audio if facts["audio_bytes"] else "none",
            "Features": f"{facts['features_bytes'] / 1e6:,.1f} MB, {stored}" if features else "none",
            "Speakers": f"{facts['speakers']:,}{partial}" if facts["speakers"] else "not labelled",
        }
    )
    common.say(f"\nSamples by duration{partial}")
    most = max(bar["samples"] for bar in facts["histogram"])
    for bar in facts["histogram"]:
        blocks = "#" * -(-_BAR * bar["samples"] // most)
        common.say(f"{bar['from']:7.1f} -{bar['to']:6.1f} s  {blocks:{_BAR}}  {bar['samples']:,}")
