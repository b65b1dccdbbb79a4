"""The settings that the parts and reruns of one `add_fields` share, kept until it is finished."""

import contextlib
from collections.abc import Sequence

import msgspec

from streamload.errors import DataError
from streamload.shards.format.fields import AudioField, Field
from streamload.storage.location import Location

_NAME = ".settings"


class Settings(msgspec.Struct, frozen=True):
    """A shard's receipt counts only if it was written under the settings that the folder has now.

    So the first part that overwrites also retires the shards of the other parts. Later ones cannot
    do that again, since they could not tell old shards from those of the first.
    """

    inputs: str  # what the function is given
    is_overwriting: bool


def read_settings(out: Location) -> Settings | None:
    with (file := out / _NAME).if_present(), contextlib.suppress(msgspec.DecodeError):
        return msgspec.json.decode(file.read(), type=Settings)
    return None


def check_settings(out: Location, earlier: Settings | None, fields: Sequence[Field]) -> None:
    """Refuse other settings than those with which some shards were made."""
    inputs = _describe(fields)
    if earlier and earlier.inputs != inputs and any(n.endswith(".receipt") for n in out.names()):
        raise DataError(
            f"{out} was begun with ({earlier.inputs}), but this call loads ({inputs}); pass the "
            "same load, sample_rate and channel, or overwrite=True to compute every shard again"
        )


def write_settings(out: Location, fields: Sequence[Field], overwrite: bool) -> Settings:
    earlier = read_settings(out)
    if not overwrite:
        check_settings(out, earlier, fields)
    settings = Settings(_describe(fields), overwrite or bool(earlier and earlier.is_overwriting))
    if settings != earlier:
        (out / _NAME).write(msgspec.json.encode(settings))
    return settings


def _describe(fields: Sequence[Field]) -> str:
    described = []
    for field in fields:
        rate = f" at {field.rate:.0f} Hz" if isinstance(field, AudioField) else ""
        channel = "" if field.channel is None else f", channel {field.channel}"
        described.append(field.name + rate + channel)
    return "; ".join(sorted(described))
