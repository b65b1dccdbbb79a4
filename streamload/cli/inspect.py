import math
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import streamload
from streamload.cli import common

if TYPE_CHECKING:
    from streamload.shards.survey import Sample

_BAR = 40


def inspect(
    shards: common.SetArgument,
    id: Annotated[str | None, Option(help="Show this sample's labels.")] = None,
    save_audio: Annotated[
        str | None, Option(metavar="FILE", help="With --id, write its audio to a .wav or .flac.")
    ] = None,
    field: Annotated[str, Option(help="The audio field that --save-audio writes.")] = "audio",
    by: Annotated[
        str | None, Option(metavar="LABEL", help="Show hours for each value of a label.")
    ] = None,
    picture: Annotated[
        str | None, Option(metavar="PNG", help="Draw durations, a batch and some spectrograms.")
    ] = None,
    max_duration: common.MaxDuration = 600,
    storage_options: common.StorageOptions = None,
    json: common.Json = False,
    html: Annotated[
        str | None,
        Option(metavar="PATH", help="Write a page with plots, outliers and samples to play."),
    ] = None,
    against: Annotated[
        str | None, Option(metavar="SET", help="With --html, list what this set shares with it.")
    ] = None,
    check_all: Annotated[
        bool, Option("--check-all", help="With --html, judge every sample, however long it takes.")
    ] = False,
) -> None:
    """Show what a shard set holds, or one sample of it."""
    import msgspec

    from streamload.cli.picture import draw
    from streamload.shards import survey
    from streamload.shards.format.fields import AUDIO
    from streamload.shards.id_lookup import Lookup
    from streamload.shards.reader import SetReader
    from streamload.storage.location import Location

    if save_audio and id is None:
        raise ValueError("--save-audio needs --id")
    if (against or check_all) and not html:
        raise ValueError("--against and --check-all need --html")
    options = common.parse_storage(storage_options)
    if html:
        if id is not None or by or picture:
            raise ValueError("--html excludes --id, --by and --picture")
        page = streamload.show(shards, against, check_all=check_all, storage_options=options)
        page.save(html)
        say_findings = common.say_json if json else _say_checks
        say_findings(page.findings)
        return
    opened = SetReader(Location.of(shards, options))
    if by:
        if id is not None or picture:
            raise ValueError("--by excludes --id and --picture")
        say = common.say_json if json else _say_groups
        say(survey.hours_by(opened, by))
        return
    sample = None if id is None else Lookup(opened).get(id)
    if picture or not sample:
        facts, durations = survey.survey(opened)
    if picture:
        shown = [sample] if sample else survey.samples_of(opened.shard(0))[:3]
        draw(durations, shown, max_duration, picture)
    if sample:
        audio = sample.shard.index.payload(AUDIO, sample.row)
        facts = msgspec.to_builtins(sample.label) | sample.label.view(sample.micros)
        facts |= {"sample_rate": audio.rate, "channels": audio.channels, "frames": audio.frames}
        facts |= {"shard": str(sample.shard), "row": sample.row}
        facts["fields"] = sample.fields()
        if save_audio:
            if not sample.shard.index.payload(field, sample.row).rate:
                raise ValueError(
                    f"the sample has no audio in a field {field!r}; "
                    f"choose with --field among {', '.join(facts['fields']) or 'none'}"
                )
            _save_audio(sample, field, save_audio)
    if json:
        common.say_json(facts)
    elif sample:
        common.say_fields(facts)
    else:
        _say_survey(facts)


def _save_audio(sample: "Sample", field: str, path: str) -> None:
    from streamload.audio.codecs.encode import encode_audio, float_wav
    from streamload.converting.export import sound_of
    from streamload.corpora.parsing.paths import is_audio

    samples = sample.load(field)
    rate = sample.shard.index.payload(field, sample.row).rate
    if path.lower().endswith(".flac"):
        suffix, data = encode_audio(sound_of(sample, field), "flac")
        if suffix != "flac":
            raise ValueError("FLAC holds neither audio beyond ±1 nor over 8 channels; name a .wav")
    elif is_audio(path) and not path.lower().endswith(".wav"):
        raise ValueError(f"--save-audio writes .wav or .flac, not {path}")
    else:
        data = float_wav(samples, rate)
    with open(path, "wb") as file:
        file.write(data)


def _say_checks(findings: dict[str, Any]) -> None:
    lines = {"samples": f"{findings['samples']:,}"}
    for name, check in findings["checks"].items():
        if not check["judged"]:
            continue
        lines[name] = f"{check['found']:,} of {check['judged']:,}"
        if check["unconfirmed"]:
            lines[name] += f", and {check['unconfirmed']:,} suspects were not compared"
    common.say_fields(lines)
    for totals in filter(None, [findings, findings["against"]]):
        for fault in totals["scanned"]["faults"]:
            common.say(f"Left out: {fault}")


def _say_groups(groups: dict[str, dict[str, Any]]) -> None:
    lines = {}
    for name, group in groups.items():
        lines[name] = f"{common.hours(group['hours']):>12}  {group['samples']:,} samples"
    common.say_fields(lines)


def _say_survey(facts: dict[str, Any]) -> None:
    surveyed = facts["surveyed_shards"]
    partial = f" (in {surveyed} of the shards)" if surveyed < facts["shards"] else ""
    spread = f"samples from {facts['shortest']:.2f} to {facts['longest']:.2f} s"
    common.say_fields(
        {
            "Samples": f"{facts['samples']:,} in {facts['shards']:,} shards",
            "Duration": f"{common.hours(facts['hours'])}; {spread}",
            "Speakers": f"{facts['speakers']:,}{partial}" if facts["speakers"] else "not labelled",
        }
    )
    common.say("\nFields")
    fields = {name: _describe(field) for name, field in facts["fields"].items()}
    common.say_fields(fields or {"none": ""})
    common.say(f"\nSamples by duration{partial}")
    most = max(bar["samples"] for bar in facts["histogram"])
    for bar in facts["histogram"]:
        blocks = "#" * math.ceil(_BAR * bar["samples"] / most)
        common.say(f"{bar['from']:7.1f} -{bar['to']:6.1f} s  {blocks:{_BAR}}  {bar['samples']:,}")


def _describe(field: dict[str, Any]) -> str:
    if field["kind"] == "audio":
        rates = " or ".join(map(str, field["sample_rates"]))
        channels = " or ".join(map(str, field["channels"]))
        name = "audio" if field["aligned"] else "unaligned audio"
        kind = f"{name} at {rates} Hz, channels: {channels}"
    else:
        shape = ", ".join(map(str, ("T", *field["shape"])))
        rate = f" at {field['rate']:g} Hz" if field["rate"] else ""
        kind = f"{field['dtype']} ({shape}){rate}"
    share = "" if field["share"] == 1 else f", in {field['share']:.0%} of the samples"
    return f"{kind}, {field['bytes'] / 1e6:,.1f} MB{share}"
