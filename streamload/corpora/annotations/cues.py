"""The timed texts in one SRT, WebVTT or TextGrid file, and the joining of timed words."""

import html
import re
from itertools import pairwise
from typing import NamedTuple

from streamload.corpora.options import NO_COLUMN, ReadOptions
from streamload.corpora.parsing.text import lines
from streamload.errors import CorpusError, DataError
from streamload.limits import MAX_LINE_BYTES
from streamload.storage.location import Location

_PAUSE, _LONGEST = 0.5, 30.0  # seconds: a pause that ends a run of words, and the longest run
_NO_WORDS = ("<eps>", "<sil>", "<SIL>", "!SIL", "sp", "<b>")  # what aligners put between words
_MAX_CHARACTERS = 4 * MAX_LINE_BYTES  # the libraries hold a whole file in memory
_CLOCK = r"(\d+:)?[0-5]?\d:[0-5]?\d[.,]\d+"
_TIMES = {
    "srt": re.compile(rf"(?=\d+:\d+:){_CLOCK}\s*-->\s*(?=\d+:\d+:){_CLOCK}"),
    "vtt": re.compile(rf"(?![\d:]*,){_CLOCK}\s*-->\s*(?![\d:]*,){_CLOCK}"),
}
_MEANT_AS_TIMES = re.compile(r"\S{0,6}\d:\d\d[:.,]\d\S*\s*\S{1,3}\s*\S{0,6}\d:\d\d|[\d:.,\s]*-->")
_BLANK_IN_A_CUE = re.compile(r"\n\n+(?!NOTE|STYLE|REGION|(.*\n)?.*-->)")
_TIER_SIZE = re.compile(r'"(?:Interval|Text)Tier".*\n(?:.*\n){3}\D*(\d+)')  # after name and span
# The library would also drop what only looks like a tag, such as <unk>.
_MARKUP = re.compile(
    r"(?i)<rt>[^<]*|</?([bcisuv]|font|lang|ruby|rt)([\s.][^<>]*)?>|<\d[\d:.]*>|\{\\[^{}]*\}"
)


class Cue(NamedTuple):
    start: float
    end: float
    text: str
    speaker: str | None = None


def subtitle_cues(file: Location, options: ReadOptions) -> list[Cue]:
    import webvtt
    from webvtt.errors import MalformedCaptionError, MalformedFileError

    kind, texts = "vtt" if file.suffix == "vtt" else "srt", _lines(file)
    _check_times(texts, kind, file)
    if kind == "srt":
        body = [text.strip() for text in texts if text.strip()]
    else:  # a line of spaces ends a cue, except as its first line, where YouTube writes one
        kept = (text if "-->" in above else text.strip() for above, text in pairwise(["", *texts]))
        body = _BLANK_IN_A_CUE.sub("\n", "\n".join(kept).strip()).split("\n")
    if not any(body):
        return []
    try:
        captions = webvtt.from_buffer(body, kind).captions
    except (MalformedCaptionError, MalformedFileError):
        first = "WEBVTT" if kind == "vtt" else "a cue's number and times"
        raise DataError(f"a .{kind} file must start with {first}; mend it") from None
    shown = [_plain_lines(caption.raw_text) for caption in captions]
    cues = []
    for caption, spoken in zip(captions, _without_rolling(shown, options)):
        start, end = caption.start_time.in_milliseconds(), caption.end_time.in_milliseconds()
        speaker = caption.voice if caption.raw_text.count("<v") == 1 else None
        cues.append(Cue(start / 1000, end / 1000, " ".join(spoken), speaker))
    return cues


def _check_times(texts: list[str], kind: str, file: Location) -> None:
    """The library would pass over a faulty cue, or take it for text of the one before."""
    before = ""
    for number, text in enumerate(map(str.strip, texts), 1):
        if _MEANT_AS_TIMES.match(text):
            if not _TIMES[kind].match(text):
                form = "00:01:02.500 --> 00:01:04.000".replace(".", "," if kind == "srt" else ".")
                raise DataError(f"{file}:{number}: {text!r:.60} is not like {form}; mend it")
            if kind == "srt" and not before.isdecimal():
                raise DataError(f"{file}:{number}: the cue has no number above it; add one")
        before = text or before


def _plain_lines(text: str) -> list[str]:
    words = (line.split() for line in html.unescape(_MARKUP.sub("", text)).splitlines())
    return [" ".join(line) for line in words if line]


def _without_rolling(shown: list[list[str]], options: ReadOptions) -> list[list[str]]:
    """Rolling captions, such as YouTube's, show lines again that were spoken before.

    Then the cues (a), (a b), (b c) become (a), (b), (c).
    """
    repeats = [0] + [
        max(n for n in range(min(len(before), 4) + 1) if now[:n] == before[len(before) - n :])
        for before, now in pairwise(shown)
    ]
    rolling = [cue for cue, count in zip(shown, repeats) if 0 < count < len(cue)]
    if 5 * len(rolling) < len(shown) or sum(repeats) < 2:
        return shown
    options.notes.unused["lines that rolling captions repeat"] += sum(repeats)
    return [cue[count:] for cue, count in zip(shown, repeats)]


def textgrid_cues(file: Location, options: ReadOptions) -> list[Cue]:
    tiers = _interval_tiers(file)
    names, wanted = ", ".join(repr(name) for name, _ in tiers), options.text_column
    are_speakers = options.speaker_column == "tier"
    if wanted not in (None, NO_COLUMN):
        tiers = [(name, cues) for name, cues in tiers if name == wanted]
        if not tiers and names:
            raise DataError(f"no tier {wanted!r} has text; name one of {names} with --text-column")
    elif worded := [(name, cues) for name, cues in tiers if not _is_tier_of("phones", name)]:
        if len(worded) < len(tiers):
            options.notes.unused["tiers of phones"] += len(tiers) - len(worded)
        tiers = worded
    if len(tiers) > 1 and not are_speakers:
        raise CorpusError(
            f"{file} has the tiers {names}; name the one with the transcript with --text-column, "
            "or pass --speaker-column tier if each is a speaker"
        )
    return [
        cue._replace(speaker=name.removesuffix(" - words") if are_speakers else None)
        for name, cues in tiers
        for cue in (joined(cues) if _is_tier_of("words", name) else cues)
    ]


def _is_tier_of(unit: str, name: str) -> bool:
    """Aligners name a tier "words" or "word", or with a speaker, "Ann - words"."""
    return re.search(rf"(?<![a-z]){unit}?$", name.lower()) is not None


def _interval_tiers(file: Location) -> list[tuple[str, list[Cue]]]:
    """The name and intervals of each tier that has text."""
    from praatio.utilities.errors import PraatioException
    from praatio.utilities.textgrid_io import parseTextgridStr

    filled = [text for text in _lines(file) if text.strip()]
    whole = "\n".join([*filled[:2], "", *filled[2:], ""])
    try:
        tiers = parseTextgridStr(whole, includeEmptyIntervals=True)["tiers"]
        sizes, tier_count = _TIER_SIZE.findall(whole), int(filled[5].rpartition("=")[2])
        if len(sizes) < tier_count or (sizes and len(tiers[-1]["entries"]) < int(sizes[-1])):
            raise ValueError  # the library takes a file that is cut short for a whole one
        return [
            (tier["name"], [Cue(float(a), float(b), " ".join(text.split())) for a, b, text in rows])
            for tier in tiers
            if tier["class"] == "IntervalTier" and (rows := [r for r in tier["entries"] if r[2]])
        ]
    except (PraatioException, ValueError, LookupError, AttributeError):
        remedy = "fetch it again, or save it from Praat as a text file"
        raise DataError(f"this is no whole TextGrid; {remedy}") from None


def joined(words: list[Cue]) -> list[Cue]:
    """Each speaker's words as utterances, which end at a pause or before they grow too long."""
    utterances: list[Cue] = []
    # "sil" is a word in Turkish, but as silence it also opens or closes the recording.
    marks = (*_NO_WORDS, "sil") if "sil" in (words[0].text, words[-1].text) else _NO_WORDS
    spoken = (word for word in words if word.text not in marks)
    for word in sorted(spoken, key=lambda word: (word.speaker or "", word.start)):
        last = utterances[-1] if utterances else word
        is_near = round(word.start - last.end, 6) < _PAUSE and word.end - last.start <= _LONGEST
        if utterances and is_near and word.speaker == last.speaker:
            end, text = max(last.end, word.end), f"{last.text} {word.text}"
            utterances[-1] = last._replace(end=end, text=text)
        else:
            utterances.append(word)
    return utterances


def _lines(file: Location) -> list[str]:
    texts, size = [], 0
    for _, line in lines(file, exact=True):
        texts.append(line.rstrip("\n"))
        if (size := size + len(line)) > _MAX_CHARACTERS:
            raise DataError(f"the file is over the limit of {_MAX_CHARACTERS >> 20} MB; split it")
    return texts
