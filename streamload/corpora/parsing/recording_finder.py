"""Finding the recordings that RTTM and STM files name."""

from collections import defaultdict

from streamload.corpora.formats.kaldi import scp_blob, scp_entries
from streamload.corpora.options import ReadOptions
from streamload.corpora.parsing.paths import Paths, files_below, is_audio
from streamload.corpora.record import Blob
from streamload.errors import DataError
from streamload.storage.location import Location


class RecordingFinder:
    """Finds a recording by its name: in wav.scp, or among the files below a folder."""

    def __init__(self, source: Location, options: ReadOptions) -> None:
        self._exact: dict[str, list[str]] = defaultdict(list)
        self._loose: dict[str, list[str]] = defaultdict(list)  # ES2004a for ES2004a.Mix-Headset.wav
        self._spaced: list[str] = []  # the names with spaces
        self._paths = Paths(source, options.audio_root)
        self._place = scp = source / "wav.scp"
        if is_audio(source.name):
            self._place = source
            self._add(source, source.name)
        elif source.exists() and not source.is_folder():
            raise DataError(
                f"{source} is neither audio nor a folder. With --rttm, give the folder of audio or "
                "a Kaldi directory; a manifest names its own with a column rttm_filepath"
            )
        elif scp.exists():
            for key, _, entry in scp_entries(scp, options):
                self._exact[key].append(entry)
        else:
            self._place = source.at(options.audio_root) if options.audio_root else source
            for file in files_below(self._place):
                if is_audio(file.name):
                    self._add(file, file.url[len(self._place.url) :].lstrip("/"))
        self._found: set[str] = set()
        self._listed = self._place == scp

    def _add(self, path: Location, relative: str) -> None:
        name = path.name
        for key in {name, name.rpartition(".")[0], relative.rpartition(".")[0]}:
            self._exact[key].append(path.url)
        self._loose[name.partition(".")[0]].append(path.url)
        if " " in name:
            self._spaced.append(name.rpartition(".")[0])
            self._loose[self._spaced[-1].replace(" ", "_")].append(path.url)

    def find(self, uri: str) -> Blob:
        found = self._exact.get(uri) or self._loose.get(uri, [])
        if not found:
            if spaced := next((name for name in self._spaced if name.startswith(f"{uri} ")), None):
                raise DataError(
                    f"{uri!r} seems to be the start of {spaced!r}, but a space ends a name here; "
                    "write _ for each space in that name"
                )
            raise DataError(
                f"{self._place} has no audio named {uri!r}; say where it lies with --audio-root"
            )
        if len(found) > 1:
            one, other = map(Location, found[:2])
            raise DataError(f"{uri!r} could be {one} or {other}; narrow it with --audio-root")
        self._found.add(found[0])
        return scp_blob(found[0], self._paths) if self._listed else Blob(found[0])

    def count_unused(self) -> int:
        """The recordings that nobody has asked for."""
        return len({path for paths in self._exact.values() for path in paths} - self._found)
