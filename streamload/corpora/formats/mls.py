"""A split of Multilingual LibriSpeech: transcripts.txt, and audio/SPEAKER/BOOK/ID.*."""

import re
from collections.abc import Iterator
from itertools import islice

from streamload.corpora.formats.kaldi import entries
from streamload.corpora.options import USE_AN_ITERABLE, ReadOptions
from streamload.corpora.parsing.rows import unusable
from streamload.corpora.record import Blob, Record
from streamload.storage.location import Location

TRANSCRIPTS = "transcripts.txt"
_ID = re.compile(r"[^\W_]+_[^\W_]+_[^\W_]+")


def is_mls(transcripts: Location) -> bool:
    """Other corpora use the same names of files, but not such ids."""
    return any(_ID.fullmatch(id) for id, _, _ in islice(entries(transcripts), 20))


def read_mls(source: Location, options: ReadOptions) -> Iterator[Record]:
    path = source / TRANSCRIPTS if source.is_folder() else source
    root = source.at(options.audio_root) if options.audio_root else path.parent / "audio"
    suffix = ""
    for id, number, text in entries(path):
        where, parts = f"{path}:{number}", id.split("_")
        if "\t" in text:
            yield unusable(id, where, "the line has a third column; keep only the id and its text")
            continue
        if not _ID.fullmatch(id):
            yield unusable(id, where, f"the id is not MLS's SPEAKER_BOOK_NUMBER; {USE_AN_ITERABLE}")
            continue
        stem = f"{parts[0]}/{parts[1]}/{id}"
        present = (codec for codec in ("flac", "opus") if (root / f"{stem}.{codec}").exists())
        suffix = suffix or next(present, "")
        audio = Blob((root / f"{stem}.{suffix or 'flac'}").url)
        yield Record(id, where, (audio,), text, meta={"speaker": parts[0], "book": parts[1]})
