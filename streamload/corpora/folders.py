"""Folders of audio, with LibriSpeech's transcript lists, a transcript beside each file, or none."""

from collections import Counter
from collections.abc import Iterator

from streamload.corpora.common.paths import is_audio, walk
from streamload.corpora.common.record import Blob, ReadOptions, Record
from streamload.corpora.common.rows import unusable
from streamload.corpora.common.text import lines
from streamload.corpora.kaldi import entries
from streamload.errors import DataError
from streamload.storage.location import Location

METADATA_NAMES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_BESIDE = (".txt", ".normalized.txt", ".lab")
_LIST = ".trans.txt"


def read_folder(source: Location, options: ReadOptions) -> Iterator[Record]:
    if not source.is_folder():
        raise DataError(f"{source} is not a folder")
    transcribed = any(_has_transcripts(names) for _, names in walk(source))
    for folder, names in walk(source):
        if options.format is None and (
            metadata := [name for name in names if name in METADATA_NAMES]
        ):
            raise DataError(
                f"{folder / metadata[0]} describes a part of this folder; "
                "convert one such part at a time, or pass over its labels with --format folder"
            )
        prefix = f"{folder.url}/"[len(source.url.rstrip("/")) :].lstrip("/")
        yield from _read_one(folder, names, prefix, transcribed)


def _read_one(
    folder: Location, names: list[str], prefix: str, transcribed: bool
) -> Iterator[Record]:
    audio = {name: name.rpartition(".")[0] for name in names if is_audio(name)}
    stems, texts = Counter(audio.values()), _text_files(names)
    listed: dict[str, Record] = {}
    for name in names:
        if name.lower().endswith(_LIST):
            path = folder / name
            for key, number, text in entries(path):
                where = f"{path}:{number}"
                if key not in stems:
                    yield unusable(
                        key,
                        where,
                        f"there is no audio file for {key!r}; restore it, or remove the line",
                    )
                elif key in listed:
                    yield unusable(
                        key,
                        where,
                        f"{key!r} also has a transcript at {listed[key].where}; keep one",
                    )
                else:
                    listed[key] = Record(
                        key, where, text=text, meta={"speaker": key.partition("-")[0]}
                    )
    for name, stem in audio.items():
        path, own = (folder / name), stem if stems[stem] == 1 else name
        if (legible := str(path).encode(errors="backslashreplace").decode()) != str(path):
            yield unusable(
                "", legible, "the file's name is not UTF-8; rename it, for example with convmv"
            )
            continue
        if line := listed.get(stem):
            yield Record(own, line.where, (Blob(path.url),), line.text, dict(line.meta))
            continue
        record = Record(prefix + own, str(path), (Blob(path.url),))
        if beside := _beside(name, texts):
            try:
                record.text = " ".join(text for _, text in lines(folder / beside))
            except DataError as error:
                record.problem = str(error)
        elif transcribed:
            record.problem = (
                "other files have transcripts, but this one has none; "
                f"add {stem}.txt, which may be empty"
            )
        yield record


def _has_transcripts(names: list[str]) -> bool:
    texts = _text_files(names)
    return any(
        name.lower().endswith(_LIST) or (is_audio(name) and _beside(name, texts)) for name in names
    )


def _text_files(names: list[str]) -> dict[str, str]:
    """The possible transcripts, by their names with the last suffix in lower case."""
    return {name[:-4] + name[-4:].lower(): name for name in names if name.lower().endswith(_BESIDE)}


def _beside(name: str, texts: dict[str, str]) -> str | None:
    stem = name.rpartition(".")[0]
    return next(
        (texts[own] for own in (f"{name}.txt", *(stem + end for end in _BESIDE)) if own in texts),
        None,
    )
