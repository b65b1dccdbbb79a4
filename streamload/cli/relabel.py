import json
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import streamload
from streamload.cli import common

if TYPE_CHECKING:
    from streamload.storage.location import Location


def relabel(
    shards: common.SetArgument,
    out: Annotated[str, Argument(help="The folder for the new indexes.")],
    text: Annotated[
        str | None,
        Option(metavar="FILE", help="New transcripts: an id, then its text, on each line."),
    ] = None,
    keep: Annotated[
        str | None, Option(metavar="FILE", help="Keep only these ids, one on each line.")
    ] = None,
    overwrite: common.Overwrite = False,
    storage_options: common.StorageOptions = None,
    drop: Annotated[
        str | None,
        Option(metavar="FILE", help="Drop these ids, or those in a .json from `inspect --html`."),
    ] = None,
) -> None:
    """Fix transcripts or cut a subset by writing new indexes, and no audio."""
    from streamload.corpora.annotations.transcript_list import numbered_transcripts
    from streamload.storage.location import Location

    if not (text or keep or drop):
        raise ValueError("pass --text, --keep or --drop")
    options = common.parse_storage(storage_options)
    listed = numbered_transcripts(Location.of(text, options)) if text else {}
    texts = {id: new for id, (_, new) in listed.items()}
    kept = _read_ids(Location.of(keep, options)) if keep else None
    dropped = _read_ids(Location.of(drop, options)) if drop else set()
    unseen = {*texts, *(kept or ()), *dropped}

    def edit(label: dict[str, Any]) -> dict[str, Any] | None:
        unseen.discard(label["id"])
        if label["id"] in dropped or (kept is not None and label["id"] not in kept):
            return None
        return {"text": texts.get(label["id"], label["text"])}

    summary = streamload.relabel(shards, out, edit, overwrite=overwrite, storage_options=options)
    common.say_summary(summary, out)
    if unseen:
        warning = f"{len(unseen):,} listed ids are not in the set, such as {min(unseen)!r}"
        common.say(f"warning: {warning}", error=True)


def _read_ids(file: "Location") -> set[str]:
    from streamload.corpora.parsing.text import lines

    listed = [line for _, line in lines(file)]
    if file.suffix != "json":
        return set(listed)
    try:
        return {one["id"] for one in json.loads("".join(listed))["flagged"]}
    except (ValueError, KeyError, TypeError):
        raise ValueError(
            f"{file} is not what `streamload inspect --html PATH --json` prints; "
            "list plain ids, one on each line, in a .txt"
        ) from None
