"""Bring the progress that version 0.1.0 kept into today's journal."""

import os
import sqlite3
from contextlib import suppress

import msgspec

from vitforge.errors import VitforgeError
from vitforge.redaction import redact
from vitforge.service.offline.entries import Disk
from vitforge.service.offline.listing import entry_of
from vitforge.service.offline.rows import Row


def migrate(db: sqlite3.Connection) -> None:
    """Only finished rows are taken: an unfinished one may hold the answer for an older file."""
    if not db.execute("SELECT 1 FROM sqlite_master WHERE name = 'images'").fetchone():
        return
    disk = Disk()
    db.execute("PRAGMA secure_delete = ON")  # that table holds URLs with their secrets
    with db:
        db.execute("BEGIN")
        query = "SELECT path, location, version, row FROM images WHERE settled ORDER BY id"
        for path, location, version, text in db.execute(query):
            identity = redact(os.fsdecode(location))
            with suppress(VitforgeError):  # its storage's package is no longer installed
                identity = entry_of(os.fsdecode(location), disk).identity
            row = msgspec.json.decode(text, type=Row)
            row.path, row.error = "", row.error and redact(row.error)
            db.execute(
                "INSERT OR IGNORE INTO inputs (identity, path, version, answer, error_kind) "
                "VALUES (?, ?, ?, ?, ?)",
                (
                    *map(os.fsencode, (identity, redact(os.fsdecode(path)), version)),
                    *(msgspec.json.encode(row), row.error_kind),
                ),
            )
        db.execute("DROP TABLE images")
    db.execute("PRAGMA secure_delete = FAST")
