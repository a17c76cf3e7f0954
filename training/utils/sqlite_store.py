"""The SQLite file under the feature cache and under the search index."""

import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from mapvl.training.utils.errors import UsageError

LOCK_TIMEOUT_SECONDS = 600
PAGE_SIZE = 32768


@dataclass(frozen=True)
class StoreFormat:
    """The tables of one kind of store.

    Attributes:
        name: what error messages call the file, such as `search index`.
        schema: `CREATE TABLE IF NOT EXISTS` statements, each ending with a semicolon.
        version: stored as SQLite's `user_version`. A file with a higher version is rejected.
    """

    name: str
    schema: str
    version: int = 1


class SqliteStore:
    """A SQLite file whose contents can be recomputed. It may be pickled, and shared by threads and processes.

    The file and its directory are created on first use, unless it is `read_only`. A killed writer leaves the file
    consistent.

    Example:
        >>> with SqliteStore(path, store_format) as store, store.transaction() as connection:
        ...     connection.executemany("INSERT INTO vectors VALUES (?, ?)", rows)
    """

    def __init__(self, path: Path, store_format: StoreFormat, read_only: bool = False) -> None:
        self.path, self.store_format, self.read_only = path, store_format, read_only
        self.connections: dict[tuple[int, int], sqlite3.Connection] = {}

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        """Yields the calling thread's connection, and commits on exit, or rolls back after an exception.

        Raises:
            UsageError: if SQLite fails, or if the file has a newer format.
        """
        try:
            # A connection must not cross a fork, and threads must not share its transaction.
            if (owner := (os.getpid(), threading.get_ident())) not in self.connections:
                self.connections[owner] = self.open_connection()
            with self.connections[owner] as connection:
                yield connection
        except sqlite3.Error as error:
            raise self.make_error(error) from None

    def open_connection(self) -> sqlite3.Connection:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        name, schema, supported_version = self.store_format.name, self.store_format.schema, self.store_format.version
        uri = f"{self.path.absolute().as_uri()}?mode={'ro' if self.read_only else 'rwc'}"
        connection = sqlite3.connect(uri, uri=True, timeout=LOCK_TIMEOUT_SECONDS, check_same_thread=False)
        try:
            if (version := connection.execute("PRAGMA user_version").fetchone()[0]) > supported_version:
                raise UsageError(f"the {name} {self.path} has format {version}, which needs a newer mapvl")
            connection.execute("PRAGMA synchronous = NORMAL")
            if not version and not self.read_only:
                connection.executescript(
                    f"PRAGMA page_size = {PAGE_SIZE}; {schema} PRAGMA user_version = {supported_version};"
                )
        except BaseException:
            connection.close()
            raise
        return connection

    def make_error(self, cause: Exception) -> UsageError:
        """Returns the error for a file that cannot be read or written."""
        return UsageError(
            f"cannot use the {self.store_format.name} {self.path}: {cause}; "
            "if it is corrupt, delete it and it will be rebuilt"
        )

    def close(self) -> None:
        """Closes this process's connections. A later transaction opens a new one."""
        for owner in [owner for owner in self.connections if owner[0] == os.getpid()]:
            self.connections.pop(owner).close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"connections": {}}
