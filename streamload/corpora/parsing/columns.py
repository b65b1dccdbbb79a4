"""Which of a row's columns plays which part."""

import re
from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import NamedTuple

from streamload.corpora.options import NO_COLUMN, USE_AN_ITERABLE, NamedColumns

# In order of preference. Case, spaces, hyphens and underscores do not count.
AUDIO_NAMES = (
    *("audiofilepath", "wav", "audio", "audiopath", "audiofile", "audiofilename", "audiobytes"),
    *("audiodata", "wavpath", "wavfile", "wavfilename", "path", "filepath", "filename", "file"),
)
TEXT_NAMES = (
    *("text", "txt", "sentence", "transcript", "transcription", "wrd", "normalizedtext"),
    *("textnormalized", "texttn", "tgttext", "textfilepath"),
)
ID_NAMES = ("id", "key", "uttid", "utt", "utteranceid", "segmentid")
SPEAKER_NAMES = ("speaker", "speakerid", "spk", "spkid", "clientid")
_START_NAMES = ("offset", "start", "starttime", "begintime")
_END_NAMES = ("end", "endtime")

# Any name made of these words, such as seg_start_ms or stopTime, is taken to hold a time.
_AROUND = "time|timestamp|ts|t|at|seg|segment|utt|utterance|audio|clip|speech|in"
_UNITS = "s|secs?|seconds?|ms|msecs?|millis|milliseconds?|samples?|frames?"


def _time_like(words: str) -> re.Pattern[str]:
    return re.compile(rf"(?:{_AROUND}|samples?)*(?:{words})(?:{_AROUND})*({_UNITS})?")


START_LIKE = _time_like("start|begin|beg|onset|offset|from|t0|tmin")
END_LIKE = _time_like("end|stop|finish|until|to|t1|tmax")
LENGTH_LIKE = _time_like("duration|dur|length|len|n(?:um)?(?=samples|frames)")
_FILLERS = re.compile(r"[\s_()\[\]-]")


class Columns(NamedTuple):
    audio: str | None
    text: str | None
    id: str | None
    speaker: str | None
    start: str | None
    end: str | None
    channel: str | None
    duration: str | None


def fold(name: str) -> str:
    return _FILLERS.sub("", name).lower()


def find(wanted: str, names: Collection[str]) -> str | None:
    """The name itself, or one that differs only in case or in what parts its words."""
    if wanted in names:
        return wanted
    return next((name for name in names if fold(name) == fold(wanted)), None)


@lru_cache(maxsize=1024)
def columns(names: tuple[str, ...], named: NamedColumns) -> Columns:
    folded = {fold(name): name for name in reversed(names) if name not in named}

    def pick(wanted: str | None, usual: Iterable[str]) -> str | None:
        if wanted:
            return find(wanted, names)
        return next((folded[name] for name in usual if name in folded), None)

    # Any column may serve as the id or speaker as well, so being named for that frees nothing.
    folded |= {fold(name): name for name in (named.id, named.speaker) if name and name in names}
    has_times = named.start != NO_COLUMN
    file_names = (name for name in folded if name.endswith("filename"))
    return Columns(
        audio=pick(named.audio, [*AUDIO_NAMES, *file_names]),
        text=pick(named.text, TEXT_NAMES),
        id=pick(named.id, ID_NAMES),
        speaker=pick(named.speaker, SPEAKER_NAMES),
        start=pick(named.start, _START_NAMES),
        end=pick(named.end, _END_NAMES if has_times else ()),
        channel=pick(named.channel, ()),
        duration=pick(None, ("duration",)),
    )


def unit_in_name(name: str) -> str | None:
    """Such as "ms" for start_ms and "samples" for end_sample. "frames" could mean anything."""
    folded = fold(name)
    found = (
        START_LIKE.fullmatch(folded) or END_LIKE.fullmatch(folded) or LENGTH_LIKE.fullmatch(folded)
    )
    if not found:
        return None
    unit = found[1] or ("samples" if "sample" in folded else "")
    kinds = {"sam": "samples", "m": "ms", "f": "frames", "s": "s"}
    return next((kind for start, kind in kinds.items() if unit.startswith(start)), None)


def is_time_like(name: str) -> bool:
    return any(pattern.fullmatch(fold(name)) for pattern in (START_LIKE, END_LIKE))


def no_column(part: str, wanted: str | None, names: Iterable[str]) -> str:
    what = f"no field {wanted!r}" if wanted else f"no field for the {part}"
    other_way = f". Or {USE_AN_ITERABLE}" if part == "audio" and not wanted else ""
    return (
        f"there is {what} among {', '.join(names):.300}; "
        f"name the right one with --{part}-column{other_way}"
    )
