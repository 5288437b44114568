"""A size-limited cache of feature vectors on disk.

It is one SQLite database, whose transactions make it safe under concurrent runs and crashes.
"""

import sqlite3
import time
import warnings
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

DATABASE_FILENAME = "features-1.sqlite"  # the number changes with the schema
_LOCK_TIMEOUT_SECONDS = 60
_EVICTED_ROW_COUNT = 16  # between two checks of the size
_SCHEMA = """
    PRAGMA auto_vacuum = FULL;
    CREATE TABLE IF NOT EXISTS extractors (extractor BLOB PRIMARY KEY, used_at REAL);
    CREATE TABLE IF NOT EXISTS features (
        extractor BLOB, image BLOB, checksum INTEGER, value BLOB, PRIMARY KEY (extractor, image)
    );
"""


@dataclass(frozen=True)
class FeatureCache:
    """Maps the digests of a feature extractor and of an image to that image's features.

    If the database cannot be used, the methods warn, and behave as if it were empty.

    Attributes:
        directory: The database's directory, which is created on first use.
        max_bytes: The size above which the least recently used extractor's rows are evicted.
    """

    directory: Path
    max_bytes: int

    @property
    def path(self) -> Path:
        """The database file."""
        return self.directory / DATABASE_FILENAME

    def read_values(self, extractor: bytes, images: Sequence[bytes]) -> dict[bytes, bytes]:
        """Return the intact values that `extractor` has for any of the digests `images`."""
        values = {}
        with self._warn_on_error(), self._open_connection() as database:
            database.execute("BEGIN")
            for image in images:
                rows = database.execute(
                    "SELECT checksum, value FROM features WHERE extractor = ? AND image = ?",
                    (extractor, image),
                )
                for checksum, value in rows:
                    if isinstance(value, bytes) and checksum == zlib.crc32(image + value):
                        values[image] = value
        return values

    def write_values(self, extractor: bytes, values: Mapping[bytes, bytes]) -> None:
        """Store `values` by image digest, mark `extractor` as used, and apply the size limit."""
        rows = [
            (extractor, image, zlib.crc32(image + value), value) for image, value in values.items()
        ]
        with self._warn_on_error(), self._open_connection() as database:
            database.execute("BEGIN IMMEDIATE")
            database.execute("REPLACE INTO extractors VALUES (?, ?)", (extractor, time.time()))
            database.executemany("REPLACE INTO features VALUES (?, ?, ?, ?)", rows)
            self._evict_rows(database)
            database.execute("COMMIT")

    @contextmanager
    def _open_connection(self) -> Iterator[sqlite3.Connection]:
        """Open the database. Closing it rolls back a transaction that was not committed."""
        self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        connection = sqlite3.connect(self.path, timeout=_LOCK_TIMEOUT_SECONDS, autocommit=True)
        with closing(connection) as database:
            if not database.execute("PRAGMA table_info(features)").fetchall():
                database.executescript(_SCHEMA)
            yield database

    def _evict_rows(self, database: sqlite3.Connection) -> None:
        # Rows go in the order of their digests. So an extractor that exceeds the limit by itself
        # keeps the same subset in every pass, where evicting the oldest rows would keep no hit.
        extractors = database.execute("SELECT extractor FROM extractors ORDER BY used_at")
        for (extractor,) in extractors.fetchall():
            while _count_used_bytes(database) > self.max_bytes:
                cursor = database.execute(
                    "DELETE FROM features WHERE rowid IN "
                    "(SELECT rowid FROM features WHERE extractor = ? ORDER BY image LIMIT ?)",
                    (extractor, _EVICTED_ROW_COUNT),
                )
                if not cursor.rowcount:
                    database.execute("DELETE FROM extractors WHERE extractor = ?", (extractor,))
                    break

    @contextmanager
    def _warn_on_error(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            warnings.warn(
                f"The feature cache {self.path} cannot be used ({error}), so features are "
                "recomputed. Delete that file, or give another feature_cache.",
                stacklevel=1,
            )


def _count_used_bytes(database: sqlite3.Connection) -> int:
    (byte_count,) = database.execute(
        "SELECT (page_count - freelist_count) * page_size "
        "FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
    ).fetchone()
    return byte_count
