"""`convert --dry-run`: how a corpus is understood, from its first rows alone."""

import os
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from streamload.converting.findings.tally import Findings, warnings_of
from streamload.converting.output.receipts import Summary
from streamload.corpora.options import Notes
from streamload.corpora.record import Record
from streamload.storage.location import Location

_READ, _SHOWN = 200, 5


def preview(records: Iterator[Record], notes: Notes) -> Summary:
    first = list(islice(records, _READ))
    faulty = [record for record in first if record.problem]
    usable = [record for record in first if not record.problem]
    findings = Findings()
    for record in usable:
        findings.add(record, seconds=0)
    warnings = (*sorted(notes.warnings), *warnings_of([findings]))
    facts = {
        "Format": notes.format or "an iterable",
        "Columns": ", ".join(f"{role} from {name!r}" for role, name in notes.roles.items()),
        "Fields": ", ".join(dict.fromkeys(name for record in usable for name in record.fields)),
        "Kept in meta": ", ".join(dict.fromkeys(key for record in usable for key in record.meta)),
        "Unused": ", ".join(notes.left_out()) or "nothing",
        "Warnings": "\n".join(warnings).replace("\n", "\n" + " " * 14),
    }
    lines = [f"{name:14}{value}" for name, value in facts.items() if value]
    lines.append(
        f"\nOf the first {len(first)} rows, {len(faulty)} are faulty. "
        "No audio was decoded, and nothing was written."
    )
    for record in usable[:_SHOWN]:
        lines += ["", record.id, f"  audio  {_stretch(record)}", f"  text   {record.text!r:.200}"]
        if record.turns is not None:
            lines.append(f"  turns  {len(record.turns)}")
    for record in faulty[:_SHOWN]:
        lines += ["", f"{record.where}: {record.problem}"]
    summary = Summary.of([], skipped=0, unused=notes.left_out())
    return replace(summary, preview="\n".join(lines), warnings=warnings)


def _stretch(record: Record) -> str:
    if not record.audio:
        return "none"
    blob, unit = record.audio[0], "samples" if record.in_samples else "s"
    file = Location(blob.path)
    name = str(file) if blob.kind == "file" and blob.size is None else record.where
    end = "the end" if record.end is None else f"{record.end:.10g} {unit}"
    span = f"{record.start:.10g} to {end}" if record.start or record.end else "whole"
    channels = f", channel {', '.join(map(str, record.channels))}" if record.channels else ""
    is_missing = blob.kind == "file" and os.path.isabs(blob.path) and not file.exists()
    return f"{name}, {span}{channels}" + (" (the file does not exist)" if is_missing else "")
