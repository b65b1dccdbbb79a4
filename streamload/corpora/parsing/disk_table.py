"""A table on disk, for joining files that are too large for memory and in no known order."""

import itertools
import sqlite3
import tempfile
from collections.abc import Iterable, Iterator

_LAZY_ROWS = 10_000


class DiskTable:
    """Keeps (key, line, value) rows in a temporary file, which goes when the object does.

    A `lazy` one reads only until it meets the key that is asked for, so it may miss repeats.
    """

    def __init__(self, rows: Iterable[tuple[str, int, str]], lazy: bool = False) -> None:
        self._db = sqlite3.connect("", check_same_thread=False)
        self._db.executescript(
            "PRAGMA journal_mode = OFF; PRAGMA temp_store = FILE; PRAGMA cache_size = -32000;"
            "CREATE TABLE rows (key TEXT, line INTEGER, value TEXT)"
        )
        self._unread, self.count = iter(rows), 0
        self._insert(itertools.islice(self._unread, _LAZY_ROWS) if lazy else self._unread)
        self._db.executescript("CREATE INDEX keys ON rows (key); BEGIN")  # one lock for all reads

    def __del__(self) -> None:
        self._db.close()

    def get(self, key: str) -> list[tuple[int, str]]:
        """The (line, value) of each row with this key, in the order given."""
        query = "SELECT line, value FROM rows WHERE key = ? ORDER BY rowid"
        while not (found := self._db.execute(query, (key,)).fetchall()):
            if not self._insert(itertools.islice(self._unread, _LAZY_ROWS)):
                break
        return found

    def _insert(self, rows: Iterable[tuple[str, int, str]]) -> int:
        try:
            count = max(self._db.executemany("INSERT INTO rows VALUES (?, ?, ?)", rows).rowcount, 0)
        except sqlite3.OperationalError as error:
            raise OSError(
                f"{tempfile.gettempdir()}: {error}; make room there, or set TMPDIR"
            ) from None
        self.count += count
        return count

    def __iter__(self) -> Iterator[str]:
        """The distinct keys, sorted."""
        return (key for (key,) in self._db.execute("SELECT DISTINCT key FROM rows ORDER BY key"))
