"""The database that says which paths checks have changed, and where the old files are.

All checks of one user share it, so that one never takes another's output for the user's file.
"""

import contextlib
import dataclasses
import json
import os
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from amp_zoo.check.runner.files.versions import Entry, Stamp

_PATIENCE = 3600  # seconds to wait for another check, which may be copying a large file
_TABLES = """
    PRAGMA synchronous = OFF;
    PRAGMA journal_mode = PERSIST;
    CREATE TABLE IF NOT EXISTS checks (name PRIMARY KEY, working_folder, message);
    CREATE TABLE IF NOT EXISTS entries (path PRIMARY KEY, entry);
    CREATE TABLE IF NOT EXISTS owners (path, name, PRIMARY KEY (path, name));
    CREATE TABLE IF NOT EXISTS changes (ticket, name, path, is_tree, is_open);
    CREATE INDEX IF NOT EXISTS changes_by_path ON changes (path);
    CREATE INDEX IF NOT EXISTS changes_by_ticket ON changes (ticket);
"""


class RunningChange(NamedTuple):
    """A change that has begun and not ended. With `is_open`, only an open file is left of it."""

    ticket: str
    path: Path
    is_tree: bool
    is_open: bool


class Log:
    """The undo log, as the check called `name` sees it. Use it inside `transaction` only."""

    def __init__(self, home: Path, name: str) -> None:
        self.home, self.name = home, name
        self._database = sqlite3.connect(home / "undo.log", _PATIENCE, isolation_level=None)
        self._database.executescript(_TABLES)
        self._run = self._database.execute

    def close(self) -> None:
        self._database.close()

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """Keep other checks out. What is recorded stays after an error, as the files do."""
        self._run("BEGIN IMMEDIATE")
        try:
            yield
        finally:
            self._database.commit()

    def add_check(self, working_folder: Path) -> None:
        row = self.name, bytes(working_folder)
        self._run("INSERT OR IGNORE INTO checks VALUES (?, ?, NULL)", row)

    def unfinished_checks(self) -> dict[str, Path]:
        """Return the working folder of each check whose files are not back yet."""
        rows = self._run("SELECT name, working_folder FROM checks WHERE message IS NULL")
        return {name: _path(folder) for name, folder in rows}

    def finish_check(self, message: str | None) -> None:
        """Forget this check, but for a message to the next one in its working folder."""
        self._run("DELETE FROM owners WHERE name = ?", (self.name,))
        if message:
            row = os.fsencode(message), self.name
            self._run("UPDATE checks SET message = ? WHERE name = ?", row)
        else:
            self._run("DELETE FROM checks WHERE name = ?", (self.name,))

    def take_messages(self, working_folder: Path) -> list[str]:
        which = "FROM checks WHERE working_folder = ? AND message IS NOT NULL"
        rows = self._run(f"SELECT message {which}", (bytes(working_folder),)).fetchall()
        self._run(f"DELETE {which}", (bytes(working_folder),))
        return [os.fsdecode(x) for (x,) in rows]

    def entry(self, path: Path) -> Entry | None:
        rows = self._entries("WHERE path = ?", bytes(path))
        return rows[0] if rows else None

    def entries_below(self, path: Path) -> list[Entry]:
        # "0" is the character after "/".
        return self._entries("WHERE path > ? AND path < ?", bytes(path) + b"/", bytes(path) + b"0")

    def own_entries(self) -> list[Entry]:
        """Return this check's entries, each folder before its content."""
        return self._entries("JOIN owners USING (path) WHERE name = ? ORDER BY path", self.name)

    def is_shared(self, path: Path) -> bool:
        query = "SELECT 1 FROM owners WHERE path = ? AND name != ?"
        return bool(self._run(query, (bytes(path), self.name)).fetchone())

    def put(self, entry: Entry, owner: str | None = None) -> None:
        """Store an entry, and make this check, or `owner`, one of those that have changed it."""
        values = {x.name: getattr(entry, x.name) for x in dataclasses.fields(entry)}
        path = bytes(entry.path)
        self._run("REPLACE INTO entries VALUES (?, ?)", (path, json.dumps(values, default=str)))
        self._run("INSERT OR IGNORE INTO owners VALUES (?, ?)", (path, owner or self.name))

    def remove(self, path: Path) -> None:
        self._run("DELETE FROM entries WHERE path = ?", (bytes(path),))
        self._run("DELETE FROM owners WHERE path = ?", (bytes(path),))

    def add_change(self, change: RunningChange) -> None:
        row = change.ticket, self.name, bytes(change.path), change.is_tree, change.is_open
        self._run("INSERT INTO changes VALUES (?, ?, ?, ?, ?)", row)

    def take_changes(self, ticket: str | None = None) -> list[RunningChange]:
        """Remove and return the changes of a ticket, or all of this check."""
        which, value = ("ticket = ?", ticket) if ticket else ("name = ?", self.name)
        changes = self._changes(which, value)
        self._run(f"DELETE FROM changes WHERE {which}", (value,))
        return changes

    def changes_to(self, path: Path) -> list[RunningChange]:
        """Return the running changes, of any check, to a path or to a tree that it is in."""
        paths = [bytes(x) for x in (path, *path.parents)]
        found = self._changes(f"path IN ({', '.join('?' * len(paths))})", *paths)
        return [x for x in found if x.is_tree or x.path == path]

    def _changes(self, condition: str, *values: object) -> list[RunningChange]:
        query = f"SELECT ticket, path, is_tree, is_open FROM changes WHERE {condition}"
        return [RunningChange(x, _path(path), *rest) for x, path, *rest in self._run(query, values)]

    def _entries(self, condition: str, *values: object) -> list[Entry]:
        entries = []
        for (text,) in self._run(f"SELECT entry FROM entries {condition}", values):
            fields = json.loads(text)
            for name, kind in (("path", Path), ("saved", Path), ("old", Stamp._make)):
                fields[name] = fields[name] and kind(fields[name])
            fields["left"] = fields["left"] and Stamp._make(fields["left"])
            entries.append(Entry(**fields))
        return entries


def _path(name: bytes) -> Path:
    return Path(os.fsdecode(name))
