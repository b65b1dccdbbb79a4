"""Counting the samples that are likely to be faulty, and wording the warnings.

Each shard's receipt keeps its `Findings`, so a run tells of the shards that others made too.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

import msgspec

from streamload.converting.findings import splits, transcripts
from streamload.corpora.record import Record
from streamload.shards.format.fields import ArrayField, StoredField
from streamload.shards.format.index import Payload

_EXAMPLES = 3
_DURATION_SLACK = 0.25  # seconds, which the padding of MP3 stays below
# What a stated duration may count in a second: seconds, milliseconds, or samples at some rate.
_UNITS = (1, 1000, 8000, 11025, 16000, 22050, 24000, 32000, 44100, 48000, 88200, 96000)
_MOST_CODEBOOKS, _MOST_BINS = 32, 128

_NO_AUDIO = "no audio, though others have it"
_STRAY_AUDIO = "a file that may be incomplete, or hold more than decodes"
_OTHER_DURATION = "a stated duration that is not that of their audio"
_REMEDIES = {
    _NO_AUDIO: "fill in their paths, or remove the rows, unless that is meant",
    _STRAY_AUDIO: "listen to its end, and see that the text fits",
    _OTHER_DURATION: "all the audio is stored. Check the paths, or to cut each file to its "
    "duration as NeMo does, give each row an offset of 0",
}
_MEND_TEXT = "unless that is meant, check --text-column, or mend it with `streamload relabel`"


class _Finding(msgspec.Struct):
    count: int = 0
    examples: list[str] = []


class Findings(msgspec.Struct, omit_defaults=True):
    """What was noticed in some samples, such as those of a shard."""

    samples: int = 0
    faults: dict[str, _Finding] = {}  # by what the samples have
    splits: dict[str, dict[str, int]] = {}  # samples by what names a split, and by that split
    shapes: dict[str, dict[str, int]] = {}  # samples by array, and by any shape that seems turned

    def add(self, record: Record, seconds: float, about_file: str = "") -> None:
        """Look at a sample. `seconds` is 0 if it has no length, or none is known."""
        self.samples += 1
        if not (record.audio or record.features or record.tracks):
            self._note(_NO_AUDIO, record, "")
        elif about_file and record.audio:
            self._note(_STRAY_AUDIO, record, about_file)
        if seconds and _states_another_duration(record, seconds):
            detail = f"{record.stated_duration:g} stated, {seconds:g} s decoded"
            self._note(_OTHER_DURATION, record, detail)
        is_part = record.offset is not None  # whose text is that of its whole recording
        if fault := transcripts.find_fault(record.text, 0 if is_part else seconds):
            length = f"{len(record.text):,} characters in {seconds:g} s, " if seconds else ""
            self._note(fault, record, f"{length}{record.text[:60]!r}")
        for sign, split in splits.signs_of(record):
            _count(self.splits, sign, split)

    def add_arrays(self, fields: Iterable[StoredField], payloads: Mapping[str, Payload]) -> None:
        """Look at a sample's arrays, unless audio gives the length to which they are held."""
        if any(payload.rate for payload in payloads.values()):
            return
        for field in fields:
            if isinstance(field, ArrayField) and field.rate and field.shape:
                shape = payloads[field.name].frames, *field.shape
                _count(self.shapes, field.name, str(shape) if _seems_turned(shape, field) else "")

    def _note(self, fault: str, record: Record, detail: str) -> None:
        finding = self.faults.setdefault(fault, _Finding())
        finding.count += 1
        if len(finding.examples) < _EXAMPLES:
            example = f"{record.where} ({record.id!r:.80})" + (f": {detail}" if detail else "")
            finding.examples.append(example.encode(errors="backslashreplace").decode())


def warnings_of(parts: Iterable[Findings]) -> list[str]:
    """The warnings on all these samples together. Lines after a warning's first are examples."""
    samples, faults = 0, defaultdict[str, _Finding](_Finding)
    signs, shapes = defaultdict[str, Counter[str]](Counter), defaultdict[str, Counter[str]](Counter)
    for part in parts:
        samples += part.samples
        for fault, finding in part.faults.items():
            faults[fault].count += finding.count
            faults[fault].examples = (faults[fault].examples + finding.examples)[:_EXAMPLES]
        for totals, own in ((signs, part.splits), (shapes, part.shapes)):
            for name, counts in own.items():
                totals[name].update(counts)
    if faults[_NO_AUDIO].count in (0, samples):
        del faults[_NO_AUDIO]
    found = []
    for fault, finding in sorted(faults.items()):
        remedy = _REMEDIES.get(fault, _MEND_TEXT)
        headline = f"{finding.count:,} of {samples:,} samples have {fault}; {remedy}"
        found.append("\n  ".join([headline, *finding.examples]))
    for name, counts in sorted(shapes.items()):
        if len(counts) == 1 and (shape := min(counts)):
            found.append(
                f"the array {name!r} has the shape {shape} in every sample, and its first axis is "
                "taken for time; if time is another axis, transpose the arrays"
            )
    if several := splits.describe_splits(signs, samples):
        found.append(several)
    return found


def _count(counts: dict[str, dict[str, int]], name: str, value: str) -> None:
    by_value = counts.setdefault(name, {})
    by_value[value] = by_value.get(value, 0) + 1


def _states_another_duration(record: Record, seconds: float) -> bool:
    """Whether the duration that is stated for a whole file is far from its own in every unit."""
    stated = record.stated_duration
    if not stated or stated < 0 or not record.audio or record.start or record.end is not None:
        return False
    slack = 2 * _DURATION_SLACK if stated % 1 == 0 else _DURATION_SLACK  # it may be rounded
    if abs(stated - seconds) < slack:
        return False
    stated /= min(_UNITS, key=lambda unit: abs(math.log(stated / unit / seconds)))
    return abs(stated - seconds) >= _DURATION_SLACK


def _seems_turned(shape: tuple[int, ...], field: ArrayField) -> bool:
    """Whether a shape looks like (codebooks, T) or (bins, T).

    Vectors of floats usually have 16 n values, and spectra one more.
    """
    first, last = shape[0], shape[-1]
    if last <= max(first, 16):
        return False
    if first == 1 or "int" in field.dtype:
        return first <= _MOST_CODEBOOKS
    return first <= _MOST_BINS and last % 16 > 1
