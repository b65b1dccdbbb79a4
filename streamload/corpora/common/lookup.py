"""A table on disk, for joining files that are too large for memory and in no known order."""

import sqlite3
from collections.abc import Iterable, Iterator


class Lookup:
    """Keeps (key, line, value) rows in a temporary file, which goes when the object does."""

    def __init__(self, rows: Iterable[tuple[str, int, str]]) -> None:
        self._db = sqlite3.connect("", check_same_thread=False)
        self._db.executescript(
            "PRAGMA journal_mode = OFF; PRAGMA temp_store = FILE; PRAGMA cache_size = -32000;"
            "CREATE TABLE rows (key TEXT, line INTEGER, value TEXT)"
        )
        self.count = self._db.executemany("INSERT INTO rows VALUES (?, ?, ?)", rows).rowcount
        self._db.executescript(
            "CREATE INDEX keys ON rows (key); BEGIN"
        )  # one transaction spares each read a lock

    def __del__(self) -> None:
        self._db.close()

    def get(self, key: str) -> list[tuple[int, str]]:
        """The (line, value) of each row with this key, in the order given."""
        return self._db.execute(
            "SELECT line, value FROM rows WHERE key = ? ORDER BY rowid", (key,)
        ).fetchall()

    def __iter__(self) -> Iterator[str]:
        """The distinct keys, sorted."""
        return (key for (key,) in self._db.execute("SELECT DISTINCT key FROM rows ORDER BY key"))
