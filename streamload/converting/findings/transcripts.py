"""Text that is likely to be something other than what was said."""

import re

from streamload.limits import MAX_CHARACTERS_PER_SECOND

_DIGIT = re.compile(r"\d")
_TIMES = re.compile(
    r"""
    \d\ ?-->\ ?\d                                  # subtitles
    | [\[(<]\d\d?(:\d\d){1,2}([.,]\d+)?[\])>]      # [01:20.5]
    | (?<![\d:])0\d?:\d\d[:.]\d\d | ^0?0:\d\d\ .*\ \d\d?:\d\d\b  # but no time of day
    | ^(?![1-9]\d*\.\d-\d)\W?\d+\.\d+s?[\s,>-]+\d+\.\d+s?\W  # two times, but not "2.5-3.5 million"
    | <\|\d+\.\d+\|>                               # Whisper's tokens
    | (?<!\S)(?P<edge>\d{4,})\s[a-zA-Z]\S*\s(?P=edge)\s\d  # one label ends where the next starts
    """,
    re.VERBOSE,
)
_SECONDS = re.compile(r"(?<![^\s\[(])\d+\.\d+(?![^\s\])])")
_MEASUREMENTS = re.compile(r"(?=[\d\s,-]*\.\d)[\d\s.,e+-]{40,}")  # such as the pitch of each frame
_ARPABET = (
    "aa|ae|ah|ao|aw|ax|ax-h|axr|ay|ch|dh|dx|eh|el|em|en|eng|epi|er|ey|hh|hv|ih|ix|iy|jh|ng|nx|ow|"
    "oy|sh|th|uh|uw|ux|zh|[bdgkpt]cl|[bdfgklmnpqrstvwyz]"
)
_SILENCE = r"(?:sil|pau|spn?|h#)"
_PHONES = re.compile(
    # English phones, of which one is neither a word nor a letter.
    rf"(?=.*\b(?:dh|hh|ih|iy|ae|uw|jh|[aeiou][a-z][012])\b)"
    rf"\W*(?:(?:{_ARPABET}|{_SILENCE})[012]?(?:_[bies])?(?:[\s|}}]+|$)){{4,}}$"
    # Phones of any language between two silences, or HTS's labels with their contexts.
    rf"|{_SILENCE}(?:\s+\S{{1,4}}){{2,}}\s+{_SILENCE}$|[\d\s]{{0,40}}\w{{1,9}}\^\w+-\w+\+\w+=",
    re.IGNORECASE,
)
_FEW_SHORT_WORDS = re.compile(r"(?:\S{1,6}\s+){3}|.{1,50}\^")  # quicker than `_PHONES`
_STM_LABEL = re.compile(r"<(?:male|female|f[0-9x]|\w*(?:,\w*)+)>", re.IGNORECASE)
_TAG_OR_SPACE = re.compile(r"<[^<>\s]*>|\s+")
_CJK = re.compile("[\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]")
_LETTERS_OF_CJK = 2.5  # that take as long to say as one of its characters


def find_fault(text: str, seconds: float) -> str | None:
    """What is odd about the text of a sample, whose `seconds` are 0 if they are not known."""
    if _DIGIT.search(text) and (_TIMES.search(text) or _lists_seconds(text, seconds)):
        return "times in their text"
    if _MEASUREMENTS.fullmatch(text):
        return "only numbers as their text"
    if _FEW_SHORT_WORDS.match(text) and _PHONES.match(text):
        return "phone labels as their text"
    if _STM_LABEL.match(text):
        return "a label of STM's at the start of their text"
    if seconds and _is_too_dense(text, max(seconds, 1.0)):
        return "far more text than can be said in their time"
    return None


def _lists_seconds(text: str, seconds: float) -> bool:
    """Whether every few words is a decimal that could be a time in the sample, as in CTM."""
    numbers = [float(number) for number in _SECONDS.findall(text)]
    if len(numbers) < max(3, len(text.split()) / 5):
        return False
    return min(numbers) < 1 and (not seconds or max(numbers) <= seconds + 1)


def _is_too_dense(text: str, seconds: float) -> bool:
    """Spaces and tags such as <COMMA> take no time."""
    limit = MAX_CHARACTERS_PER_SECOND * seconds
    if len(text) * (1 if text.isascii() else _LETTERS_OF_CJK) <= limit:
        return False
    spoken = _TAG_OR_SPACE.sub("", text)
    others = len(_CJK.sub("", spoken))
    return others + (len(spoken) - others) * _LETTERS_OF_CJK > limit
