"""No checkpoint overlaps a write, which corrupts a database on SQLite before 3.51.3."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from sqlalchemy import event

from pgcn.store import sqlite_wal
from pgcn.store.database import Store
from pgcn.store.state import increment_counter, read_state

pytestmark = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)


def write_bytes(store, byte_count):
    with store.write() as connection:
        connection.exec_driver_sql(
            f"INSERT INTO snapshot_chunks VALUES (0, 0, zeroblob({byte_count}))"
        )
        connection.exec_driver_sql("DELETE FROM snapshot_chunks")


def test_neither_a_commit_nor_a_close_checkpoints_beside_another_connection(store, database_url):
    store.scrub()
    modified_at = store.file.stat().st_mtime_ns
    with closing(Store(database_url)) as other:
        write_bytes(other, sqlite_wal.CHECKPOINT_THRESHOLD_BYTES)
    assert store.file.stat().st_mtime_ns == modified_at

    write_bytes(store, 1)
    assert store.file.stat().st_mtime_ns > modified_at
    wal_size = store.file.with_name("pgcn.db-wal").stat().st_size
    assert wal_size <= sqlite_wal.CHECKPOINT_THRESHOLD_BYTES


def test_a_scrub_does_not_checkpoint_during_a_write(store, database_url):
    write_bytes(store, 1 << 20)
    database_size = store.file.stat().st_size
    with closing(Store(database_url)) as other:
        with store.write():
            other.scrub()
        assert (store.file.stat().st_size, other.needs_scrub) == (database_size, True)
        other.scrub()
        assert store.file.stat().st_size > database_size


def test_no_write_is_open_during_a_checkpoint(store, monkeypatch):
    monkeypatch.setattr(sqlite_wal, "CHECKPOINT_THRESHOLD_BYTES", 0)
    open_writes, observations = set(), []

    def observe_checkpoint(_connection, _cursor, statement, *_):
        if "wal_checkpoint" in statement:
            time.sleep(0.005)  # Time for another writer to start, if it could.
            observations.append((statement, len(open_writes)))

    def write_and_scrub(index):
        with store.write() as connection:
            open_writes.add(index)
            increment_counter(connection, "edits")
            time.sleep(0.005)
            open_writes.remove(index)
        store.needs_scrub = True
        store.scrub()

    event.listen(store._engine, "before_cursor_execute", observe_checkpoint)
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(write_and_scrub, range(30)))
    assert set(observations) == {
        ("PRAGMA wal_checkpoint(PASSIVE)", 0),
        ("PRAGMA wal_checkpoint(TRUNCATE)", 0),
    }
    with store.read() as connection:
        assert read_state(connection).edits == 30
