"""Remembers finished jobs between runs.

SQLite commits each record whole or not at all, and its lock ends with the process that holds it.
"""

from __future__ import annotations

import contextlib
import os
import sqlite3
from pathlib import Path
from typing import Any, NamedTuple

from graphwright.support.errors import InputError, OptimizationError

FORMAT_VERSION = 1
_APPLICATION_ID = int.from_bytes(b"gwbs")


class Record(NamedTuple):
    """What is remembered of a finished job."""

    cache_key: str
    output_digest: str
    report: str
    """As JSON."""


class StateFile:
    """The records by output. Paths are relative, so that a store can move with its state."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._database = sqlite3.connect(path, timeout=0, isolation_level=None)
        except (OSError, sqlite3.Error) as error:
            raise self._refusal(str(error)) from None
        try:
            self._claim()
        except BaseException:
            self.close()
            raise

    def _claim(self) -> None:
        execute = self._database.execute
        try:
            execute("PRAGMA locking_mode = EXCLUSIVE")
            execute("BEGIN EXCLUSIVE")
            if execute("SELECT 1 FROM sqlite_master").fetchone() is None:
                execute("CREATE TABLE done (output BLOB PRIMARY KEY, recipe, product, report)")
                execute(f"PRAGMA application_id = {_APPLICATION_ID}")
                execute(f"PRAGMA user_version = {FORMAT_VERSION}")
            execute("COMMIT")
            (application,) = execute("PRAGMA application_id").fetchone()
            (version,) = execute("PRAGMA user_version").fetchone()
        except sqlite3.Error as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                raise InputError(f"{self._path}: another run of this batch is using it") from None
            raise self._refusal(str(error)) from None
        if application != _APPLICATION_ID:
            raise self._refusal("it is another program's database")
        if version != FORMAT_VERSION:
            raise self._refusal(f"it has format version {version}, not {FORMAT_VERSION}")

    def _refusal(self, cause: str) -> InputError:
        return InputError(
            f"{self._path}: cannot keep the batch's state there: {cause}. "
            "Name another file with --state."
        )

    def get(self, output: Path) -> Record | None:
        """Returns the record of an output, if there is one."""
        query = "SELECT recipe, product, report FROM done WHERE output = ?"
        row = self._execute(query, output)
        return Record(*row) if row else None

    def put(self, output: Path, record: Record) -> None:
        """Stores the record of an output."""
        self._execute("REPLACE INTO done VALUES (?,?,?,?)", output, *record)

    def forget(self, output: Path) -> None:
        """Deletes the record of an output."""
        self._execute("DELETE FROM done WHERE output = ?", output)

    def close(self) -> None:
        """Closes the database, which releases its lock."""
        self._database.close()

    def _execute(self, query: str, output: Path, *values: str) -> Any:
        """Runs a query whose first parameter is an output, and returns its first row."""
        with contextlib.suppress(ValueError):  # On another drive.
            output = Path(os.path.relpath(output, self._path.parent))
        try:
            return self._database.execute(query, (os.fsencode(output), *values)).fetchone()
        except sqlite3.Error as error:
            cause = f"cannot use the batch's state: {error}"
            raise OptimizationError(f"{self._path}: {cause}") from None
