"""Finding the samples of a scan that deserve a look."""

import contextlib
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from streamload.errors import DataError
from streamload.hashing import permutation
from streamload.limits import MAX_CHARACTERS_PER_SECOND
from streamload.report.cards import SHOWN_SECONDS, Stored, TooSlow
from streamload.report.scan import Scan, in_time
from streamload.shards.format.seek_tables import LONG_MEMBER

_SPARSE_SHARE, _SPARSE_FROM_SECONDS = 1 / 8, 2  # of the median bytes of text a second
_SILENT_PEAK = 0.001  # -60 dB of full scale
_FULL_SCALE, _CLIPPED_SHARE = 0.99, 0.001
_COMPARED_SECONDS = 5


class Check(NamedTuple):
    judged: int  # samples
    found: dict[int, str]  # what is wrong, by the sample's place in the scan
    unconfirmed: int = 0  # suspects that there was no time to read


def find_outliers(scan: Scan, other: Scan | None) -> dict[str, Check]:
    """The checks by name. One that has judged no sample does not apply to this set."""
    checks = _check_labels(scan) | _check_sound(scan)
    checks["duplicate"] = _find_duplicates(scan, [at for c in checks.values() for at in c.found])
    if other:
        checks["shared_audio"] = _find_shared_audio(scan, other)
        checks["shared_speaker"] = _find_shared_speakers(scan, other)
    return checks


def _check_labels(scan: Scan) -> dict[str, Check]:
    """Text or audio is only missed in a set that has some."""
    sets, characters, seconds = scan.rows["set"], scan.rows["characters"], scan.rows["seconds"]
    has_text, has_audio = characters > 0, scan.rows["has_audio"]
    is_timed = has_text & (seconds > 0)
    density = characters / np.where(is_timed, seconds, 1)
    # Chinese has a fifth of the characters a second that English has, but each takes three bytes.
    byte_rate = scan.rows["text_bytes"] / np.where(is_timed, seconds, 1)
    usual = np.median(byte_rate[is_timed]) if is_timed.any() else 0
    is_sparse = (byte_rate < usual * _SPARSE_SHARE) & (seconds >= _SPARSE_FROM_SECONDS)

    def check(is_judged: np.ndarray, is_wrong: np.ndarray, worst_first: np.ndarray) -> Check:
        places = np.flatnonzero(is_judged & is_wrong)
        places = places[np.argsort(worst_first[places], kind="stable")]
        found = {
            at: f"{characters[at]:,} characters in {seconds[at]:,.2f} s" for at in places.tolist()
        }
        return Check(int(is_judged.sum()), found)

    return {
        "empty_text": check(np.isin(sets, sets[has_text]), ~has_text, -seconds),
        "dense_text": check(is_timed, density > MAX_CHARACTERS_PER_SECOND, -density),
        "sparse_text": check(is_timed, is_sparse, density),
        "no_audio": check(np.isin(sets, sets[has_audio]), ~has_audio, -seconds),
    }


def _check_sound(scan: Scan) -> dict[str, Check]:
    found: dict[str, dict[int, str]] = {"silent": {}, "clipped": {}, "unreadable": {}}
    judged = dict.fromkeys(found, 0)
    places = np.flatnonzero(scan.rows["file"])
    drawn = places[permutation(len(places), "decoded")][: scan.limits.decoded].tolist()
    for place, verdicts in in_time(scan.limits.seconds, lambda at: _judge(scan.stored(at)), drawn):
        for name, fault in verdicts.items():
            judged[name] += 1
            if fault:
                found[name][place] = fault
    return {name: Check(judged[name], found[name]) for name in found}


def _judge(stored: Stored) -> dict[str, str]:
    """What each check that applies has found, if anything. A long sample gives three stretches."""
    seconds = stored.payload.frames / (stored.payload.rate or np.inf)
    starts, length, where = [0.0], float(SHOWN_SECONDS), ""
    if seconds > SHOWN_SECONDS:
        starts, length = [seconds / 6, seconds / 2, seconds * 5 / 6], SHOWN_SECONDS / 3
        where = f" in three stretches of {length:g} s"
    try:
        values = np.concatenate([stored.excerpt(start, length) for start in starts], axis=1)
    except TooSlow:
        return {}
    except DataError as error:
        return {"unreadable": str(error)}
    if not stored.payload.rate:  # an array
        return {"unreadable": ""}
    swing, level = np.ptp(values, axis=1).max() / 2, np.abs(values)
    # Audio that was made quieter after it had clipped still has flat tops.
    at_peak = level == level.max()
    flat_tops = np.count_nonzero(at_peak[:, 2:] & at_peak[:, 1:-1] & at_peak[:, :-2])
    clipped = max(flat_tops, np.count_nonzero(level >= _FULL_SCALE)) / level.size
    verdicts = {"unreadable": "", "silent": "", "clipped": ""}
    if swing < _SILENT_PEAK:
        verdicts["silent"] = f"its peak is {swing:.2g} of full scale{where}"
    elif clipped > _CLIPPED_SHARE:
        verdicts["clipped"] = f"{clipped:.1%} of its values are clipped{where}"
    return verdicts


def _find_duplicates(scan: Scan, flagged: list[int]) -> Check:
    """Of samples with the same audio, one is not listed: if possible, one with no other finding."""
    rows = scan.rows
    is_flagged = np.isin(np.arange(len(rows)), flagged)
    order = np.lexsort((is_flagged, rows["end"], rows["start"], rows["file"]))
    stretches = rows[["file", "start", "end"]][order]
    is_repeat = np.r_[False, stretches[1:] == stretches[:-1]]
    first_of = np.empty_like(order)
    first_of[order] = order[~is_repeat][np.cumsum(~is_repeat) - 1]
    suspects = order[is_repeat & (stretches["file"] > 0)]
    return _confirm(scan, scan, suspects, lambda place: [first_of[place]])


def _find_shared_audio(scan: Scan, other: Scan) -> Check:
    """Two stretches of one file count if they overlap by more than half of the shorter."""
    order = np.argsort(other.rows["file"], kind="stable")
    files = other.rows["file"][order]

    def overlapping(place: int) -> np.ndarray:
        own = scan.rows[place]
        places = order[files.searchsorted(own["file"]) : files.searchsorted(own["file"], "right")]
        starts, ends = other.rows["start"][places], other.rows["end"][places]
        overlap = np.minimum(ends, own["end"]) - np.maximum(starts, own["start"])
        return places[2 * overlap > np.minimum(ends - starts, own["end"] - own["start"])][:3]

    suspects = np.flatnonzero(np.isin(scan.rows["file"], files[files > 0]))
    return _confirm(scan, other, suspects, overlapping)


def _confirm(
    scan: Scan, other: Scan, suspects: np.ndarray, twins_of: Callable[[int], Iterable[int]]
) -> Check:
    """Sizes and CRCs agree by chance about 100 times among a million WAVs of one length."""

    def verdict(place: int) -> str | None:
        """None if the audio cannot be read."""
        with contextlib.suppress(DataError, TooSlow):
            twins = (at for at in twins_of(place) if _is_same(scan.stored(place), other.stored(at)))
            return next((f"the same as {other.ids[at]}" for at in twins), "")
        return None

    chosen = suspects[: scan.limits.compared].tolist()
    verdicts = dict(in_time(scan.limits.seconds, verdict, chosen))
    found = {place: fault for place, fault in verdicts.items() if fault}
    compared = sum(fault is not None for fault in verdicts.values())
    return Check(int(np.count_nonzero(scan.rows["file"])), found, len(suspects) - compared)


def _is_same(one: Stored, other: Stored) -> bool:
    """Short files are compared whole. Of long ones, a stretch that both samples hold is decoded."""
    if one.shard.place(one.name, one.payload) == other.shard.place(other.name, other.payload):
        return True
    if one.payload.size < LONG_MEMBER or not one.payload.rate:
        return one.shard.read(one.name, one.payload) == other.shard.read(other.name, other.payload)
    first = max(one.payload.start, other.payload.start)
    end = min(each.payload.start + each.payload.frames for each in (one, other))
    rate = one.payload.rate
    seconds = min((end - first) / rate, _COMPARED_SECONDS)
    ours = one.excerpt((first - one.payload.start) / rate, seconds)
    return np.array_equal(ours, other.excerpt((first - other.payload.start) / rate, seconds))


def _find_shared_speakers(scan: Scan, other: Scan) -> Check:
    ours, theirs = scan.places_by_speaker, other.places_by_speaker
    found = {at: f"the speaker {who}" for who in ours if who in theirs for at in ours[who]}
    return Check(len(scan.ids) if ours and theirs else 0, found)
