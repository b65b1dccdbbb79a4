from typing import Annotated, Any

from typer import Argument, Option

import streamload
from streamload.cli import common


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
) -> None:
    """Fix transcripts or cut a subset by writing new indexes, and no audio."""
    from streamload.corpora.annotations.transcript_list import read_transcripts
    from streamload.corpora.parsing.text import lines
    from streamload.storage.location import Location

    if not text and not keep:
        raise ValueError("pass --text, --keep or both")
    options = common.parse_storage(storage_options)
    texts = read_transcripts(Location.of(text, options)) if text else {}
    kept = {line for _, line in lines(Location.of(keep, options))} if keep else None
    unseen = {*texts, *(kept or ())}

    def edit(label: dict[str, Any]) -> dict[str, Any] | None:
        unseen.discard(label["id"])
        if kept is not None and label["id"] not in kept:
            return None
        return {"text": texts.get(label["id"], label["text"])}

    summary = streamload.relabel(shards, out, edit, overwrite=overwrite, storage_options=options)
    common.say_summary(summary, out)
    if unseen:
        warning = f"{len(unseen):,} listed ids are not in the set, such as {min(unseen)!r}"
        common.say(f"warning: {warning}", error=True)
