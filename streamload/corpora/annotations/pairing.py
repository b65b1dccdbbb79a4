"""Which recording a file of labels belongs to, by their names and folders."""

import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence

from streamload.corpora.options import NO_COLUMN, ReadOptions
from streamload.corpora.parsing.paths import is_audio, walk
from streamload.errors import CorpusError, DataError
from streamload.storage.location import Location, suffix_of

_MICROPHONE = re.compile(r"[_.-]mic\d+$")
_TAG = re.compile(r"\.[A-Za-z][\w-]*$")  # such as a language
_TEXT_TAG = re.compile(r"\.([a-z]{2}(-\w+)?|original|normalized|transcript\w*)$")  # but not .info
_LABEL_FOLDER = re.compile(r"(?i)te?xt|transcri|sub(s|title)|caption|srt|vtt|ctm|label|annotat")


def stem_of(path: str) -> str:
    return path.rpartition(".")[0]


def names_of_audio(file_name: str) -> set[str]:
    """What labels may call a file: p1_mic2.flac is also p1_mic2 and p1."""
    stem = stem_of(file_name)
    return {stem, _MICROPHONE.sub("", stem)}


def recording_of(file_name: str, known: Container[str]) -> str | None:
    """The recording after which a file is named: "Ep. 1" for "Ep. 1.vtt" and "Ep. 1.en.vtt"."""
    stem = stem_of(file_name.removesuffix(".gz"))
    tag = _TEXT_TAG if suffix_of(file_name) in ("txt", "lab") and not is_audio(stem) else _TAG
    return next((name for name in (stem, tag.sub("", stem)) if name in known), None)


def audio_folder(source: Location, options: ReadOptions) -> Location:
    """Where to seek the audio of a file or folder of labels."""
    if options.audio_root:
        return source.at(options.audio_root)
    if source.is_folder():
        return source
    folder = source.parent
    is_for_labels = _LABEL_FOLDER.search(folder.name) and not any(map(is_audio, folder.names()))
    return folder.parent if is_for_labels else folder


class Pairing:
    """The audio below a folder, and the labels that have claimed it. Paths are relative to it.

    Labels go to the audio of their name, first of all in their own folder. A folder in their path
    must be in the audio's too, if any audio lies in one of that name. So txt/ann/1.txt goes to
    wav/ann/1.wav, and never to wav/bob/1.wav.
    """

    def __init__(self, source: Location, options: ReadOptions) -> None:
        self.root = audio_folder(source, options)
        self._source, self._notes = source, options.notes
        self.by_name: dict[str, list[str]] = defaultdict(list)
        self.folders: set[str] = set()
        self._claims: dict[str, Location] = {}
        for folder, names in walk(self.root):
            prefix = _below(folder, self.root)
            for name in filter(is_audio, names):
                self.folders.update(prefix.split("/")[:-1])
                for key in names_of_audio(name):
                    self.by_name[key].append(prefix + name)

    def files(self, is_wanted: Callable[[str], bool], ending: str | None) -> list[Location]:
        """The source's files of labels. `ending`, such as en.vtt, chooses among them."""
        if not self._source.is_folder():
            return [self._source]
        found = []
        for folder, names in walk(self._source):
            for name in names:
                if is_wanted(name) and (ending in (None, NO_COLUMN) or self._ends(name, ending)):
                    found.append(folder / name)
                elif not is_audio(name):
                    self._notes.count_unused_file(name, "files")
        if not found and ending not in (None, NO_COLUMN):
            raise DataError(f"--text-column: {self._source} has no file RECORDING.{ending}")
        return found

    def _ends(self, name: str, ending: str | None) -> bool:
        return name.lower() == f"{recording_of(name, self.by_name)}.{ending}".lower()

    def claim(self, name: str | None, labels: Location, folders: Sequence[str] = ()) -> list[str]:
        """The audio of that name, if any: one file, or one for each microphone.

        `folders` are those that the labels put before the name.
        """
        own = _below(labels.parent, self._source).split("/") if labels != self._source else []
        found = self.by_name.get(name or "", [])
        for part in [f"/{folder}/" for folder in (*own, *folders) if folder in self.folders]:
            found = [path for path in found if part in f"/{path}"]
        found = [path for path in found if (self.root / path).parent == labels.parent] or found
        are_microphones = len({_MICROPHONE.sub("", stem_of(path)) for path in found}) == 1
        if len(found) > 1 and not (are_microphones and len(set(map(stem_of, found))) == len(found)):
            raise DataError(
                f"{name!r} could be {self.root / found[0]} or {self.root / found[1]}; "
                "keep one, or name a folder that holds only one of them with --audio-root"
            )
        for path in found:
            if (other := self._claims.setdefault(path, labels)) != labels:
                remedy = f"convert one of them, or its folder, with --audio-root {self.root}"
                if other.parent == labels.parent and labels.name.startswith(f"{name}."):
                    ending = labels.name.removeprefix(f"{name}.")
                    remedy = f"choose by their ending, as in --text-column {ending}"
                raise CorpusError(f"both {other} and {labels} label {self.root / path}; {remedy}")
        return found

    def unclaimed(self) -> Iterator[str]:
        paths = (path for paths in self.by_name.values() for path in paths)
        return (path for path in dict.fromkeys(paths) if path not in self._claims)

    def no_audio(self, name: str) -> str:
        return f"{self.root} has no audio for {name!r}; say where it lies with --audio-root"


def _below(folder: Location, root: Location) -> str:
    """The path from `root` to `folder`, which is empty or ends in a slash."""
    return f"{folder.url}/"[len(root.url.rstrip("/")) :].lstrip("/")
