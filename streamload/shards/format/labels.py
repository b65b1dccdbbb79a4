"""A sample's labels: all of it that is not a field. They are one line of JSON."""

from typing import Any

import msgspec

from streamload.errors import DataError
from streamload.limits import MAX_LINE_BYTES
from streamload.units import MICROS

Turn = tuple[float, float, str]  # start and end in seconds, and the speaker


class Label(msgspec.Struct, omit_defaults=True, gc=False):
    id: str
    text: str
    meta: dict[str, Any]
    # These three describe a part of a recording with speaker turns.
    recording: str | None = None
    offset: float = 0.0  # where the part starts in the recording
    turns: list[Turn] | None = None  # those that touch the part, in seconds of the recording

    def view(self, micros: int) -> dict[str, Any]:
        """What a user's filter or edit sees."""
        return {"id": self.id, "text": self.text, "meta": self.meta, "duration": micros / MICROS}


decode_label = msgspec.json.Decoder(Label).decode


def encode_label(label: Label) -> bytes:
    try:
        data = msgspec.json.encode(label) + b"\n"
    except (TypeError, UnicodeError) as error:
        raise DataError(f"the labels cannot be stored as JSON: {error}") from None
    if len(data) > MAX_LINE_BYTES:
        raise DataError(f"the labels take more than the limit of {MAX_LINE_BYTES >> 20} MB")
    return data
