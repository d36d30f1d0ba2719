"""SQLite's write-ahead log: enabling it, queueing its writers, and checkpointing it.

Before 3.51.3, a checkpoint that overlaps another connection's commit can corrupt the database
(https://sqlite.org/wal.html#walresetbug). So automatic checkpoints, which run after a commit has
released its lock, are off, and `_run_checkpoint` excludes all writers. SQLite's checkpoint on close
is safe: it runs only under an exclusive lock, which any other open connection denies.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from sqlalchemy import Connection
from sqlalchemy.exc import OperationalError

# Also the `journal_size_limit`, to which SQLite truncates the file when it resets the log.
CHECKPOINT_THRESHOLD_BYTES = 40 << 20
_TRUNCATE_TIMEOUT_SECONDS = 0.05  # Writers wait meanwhile, and a backup may read for minutes.


def enable_wal(connection: Connection, timeout_seconds: float) -> None:
    """Switch the database to WAL mode. A new file and a copy by `VACUUM INTO` both lack it."""
    if connection.exec_driver_sql("PRAGMA journal_mode").scalar() != "wal":
        # Changing the journal mode does not wait for a lock as other statements do.
        with _hold_queue_lock(connection, timeout_seconds):
            connection.exec_driver_sql("PRAGMA journal_mode = WAL").close()


def begin_write(connection: Connection, timeout_seconds: float) -> None:
    """Open a write transaction, after a checkpoint if the log is past its threshold."""
    with _hold_queue_lock(connection, timeout_seconds):
        connection.exec_driver_sql("BEGIN IMMEDIATE")
        if _get_wal_size(connection) > CHECKPOINT_THRESHOLD_BYTES:
            _run_checkpoint(connection, "PASSIVE")
            connection.exec_driver_sql("BEGIN IMMEDIATE")


def truncate_wal(connection: Connection) -> bool:
    """Checkpoint and empty the log. Returns False if a reader, a writer or an error prevents it."""
    busy_timeout = connection.exec_driver_sql("PRAGMA busy_timeout").scalar()
    connection.exec_driver_sql(
        f"PRAGMA busy_timeout = {1000 * _TRUNCATE_TIMEOUT_SECONDS:g}"
    ).close()
    try:
        with _hold_queue_lock(connection, _TRUNCATE_TIMEOUT_SECONDS):
            connection.exec_driver_sql("BEGIN IMMEDIATE")
            return _run_checkpoint(connection, "TRUNCATE")
    except OperationalError, sqlite3.OperationalError:
        return False
    finally:
        connection.exec_driver_sql(f"PRAGMA busy_timeout = {busy_timeout}").close()


def _run_checkpoint(connection: Connection, mode: str) -> bool:
    """End the caller's empty write transaction, checkpoint, and return whether that completed.

    The transaction proves that the last writer has committed. The caller's queue lock blocks the
    next one.
    """
    connection.exec_driver_sql("ROLLBACK")
    return not connection.exec_driver_sql(f"PRAGMA wal_checkpoint({mode})").scalar()


def _get_wal_size(connection: Connection) -> int:
    with suppress(FileNotFoundError):
        return Path(f"{connection.engine.url.database}-wal").stat().st_size
    return 0


@contextmanager
def _hold_queue_lock(connection: Connection, timeout_seconds: float) -> Iterator[None]:
    """The next writer holds this lock while it waits for SQLite's.

    SQLite keeps no queue, so a loop of transactions would otherwise starve all other writers.
    """
    lock = FileLock(f"{connection.engine.url.database}-write.lock")
    try:
        with lock.acquire(timeout_seconds, poll_interval=0.002):
            yield
    except Timeout:
        raise sqlite3.OperationalError("database is locked") from None
    except OSError as error:  # A full disk may have no inode for the lock file.
        raise sqlite3.OperationalError(f"cannot lock the database: {error}") from error
