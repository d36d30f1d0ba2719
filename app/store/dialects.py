"""The differences between SQLite and PostgreSQL."""

import sqlite3
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from itertools import batched, chain
from pathlib import Path
from typing import Any, ClassVar, Protocol

from filelock import FileLock, Timeout
from sqlalchemy import Connection, Engine, Table, event
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import DisconnectionError

from pgcn.errors import UserError
from pgcn.store import sqlite_wal

LOCK_TIMEOUT_SECONDS = 5
DISK_PROBE_BYTES = 256 << 10

LockCheck = Callable[[], bool]


class Dialect(Protocol):
    drivername: ClassVar[str]
    paramstyle: ClassVar[str]  # must be a named-parameter style
    connect_args: ClassVar[dict[str, Any]]
    session_setup: ClassVar[list[str]]
    # Substitutions for the {braces} in a `Query`. `texts` and `tuples` unpack the JSON array
    # `:given`, and `field[n]` is the nth element of such a tuple.
    fragments: ClassVar[dict[str, Any]]

    def configure_engine(self, engine: Engine) -> None:
        """Configure `engine`, before its first connection."""

    def is_read_only(self, connection: Connection) -> bool:
        """Return whether writes would fail, as on the former primary after a failover."""

    def check_disk_space(self, connection: Connection) -> None:
        """Write a temporary file of `DISK_PROBE_BYTES` on the database's disk, taking no lock."""

    def is_storage_error(self, error: BaseException) -> bool:
        """Whether the driver's `error` means that the disk is full or failing."""

    def disable_timeout(self, connection: Connection) -> None:
        """Let the statements of the open transaction take any time."""

    def prepare_database(self, connection: Connection) -> None:
        """Apply database-wide settings, outside any transaction."""

    def begin_write(self, connection: Connection) -> None:
        """Wait for the store's only write lock, and open a transaction."""

    def upsert(self, table: Table) -> sqlite.Insert | postgresql.Insert:
        """Return an INSERT into `table` that supports ON CONFLICT."""

    def insert_rows(self, connection: Connection, target: str, rows: Sequence[Any]) -> None:
        """Bulk-insert tuples into `target`, written as `table (columns)`."""

    def try_training_lock(self, engine: Engine) -> AbstractContextManager[LockCheck | None]:
        """Yield None if another process holds the lock. Process exit releases it."""

    def is_training(self, connection: Connection) -> bool:
        """Whether any process holds the training lock."""

    def scrub(self, connection: Connection) -> bool:
        """Remove deleted rows from disk where possible. Returns False if it should be retried."""


class Sqlite:
    drivername: ClassVar = "sqlite+pysqlite"
    paramstyle: ClassVar = "named"
    connect_args: ClassVar[dict[str, Any]] = {"timeout": LOCK_TIMEOUT_SECONDS}
    session_setup: ClassVar = [
        "PRAGMA synchronous = FULL",
        "PRAGMA secure_delete = ON",
        "PRAGMA cache_size = -16000",
        "PRAGMA wal_autocheckpoint = 0",
        f"PRAGMA journal_size_limit = {sqlite_wal.CHECKPOINT_THRESHOLD_BYTES}",
    ]
    fragments: ClassVar = {
        "texts": "json_each(:given)",
        "tuples": "json_each(:given)",
        "field": [f"json_extract(given.value, '$[{n}]')" for n in range(8)],  # ->> needs 3.38
        "array": "json_array",
        "collect": "json_group_array",
        "json": "json",
        # Without statistics, the planner would scan all of a user's events in `events_by_time`.
        "by_item": "INDEXED BY events_by_item",
    }
    _ROWS_PER_STATEMENT = 250

    def configure_engine(self, engine: Engine) -> None:
        feature_probe = "CREATE TABLE t (x); INSERT INTO t VALUES (power(2, json('1'))) RETURNING x"
        try:
            with closing(sqlite3.connect(":memory:")) as probe_connection:
                probe_connection.executescript(feature_probe)
        except sqlite3.OperationalError:
            raise UserError(
                "pgcn needs SQLite 3.35 or newer with its JSON and math functions, which this "
                f"Python's ({sqlite3.sqlite_version}) is not: use another Python, or PostgreSQL"
            ) from None

        def configure_session(driver: sqlite3.Connection, _record: object) -> None:
            for statement in self.session_setup:
                driver.execute(statement)

        event.listen(engine, "connect", configure_session)

    def is_read_only(self, connection: Connection) -> bool:
        return False

    def check_disk_space(self, connection: Connection) -> None:
        try:
            with tempfile.TemporaryFile(
                dir=Path(str(connection.engine.url.database)).parent
            ) as file:
                file.write(bytes(DISK_PROBE_BYTES))
        except OSError as error:
            raise sqlite3.OperationalError(f"cannot write to the disk: {error.strerror}") from error

    def is_storage_error(self, error: BaseException) -> bool:
        primary_code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        return primary_code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_READONLY)

    def disable_timeout(self, connection: Connection) -> None:
        pass

    def prepare_database(self, connection: Connection) -> None:
        sqlite_wal.enable_wal(connection, LOCK_TIMEOUT_SECONDS)

    def begin_write(self, connection: Connection) -> None:
        sqlite_wal.begin_write(connection, LOCK_TIMEOUT_SECONDS)

    def upsert(self, table: Table) -> sqlite.Insert:
        return sqlite.insert(table)

    def insert_rows(self, connection: Connection, target: str, rows: Sequence[Any]) -> None:
        # executemany would release and reacquire the GIL for every row.
        driver: sqlite3.Connection = connection.connection.driver_connection  # type: ignore[assignment]
        placeholders = f"({','.join('?' * len(rows[0]))})"
        for batch in batched(rows, self._ROWS_PER_STATEMENT, strict=False):
            driver.execute(
                f"INSERT INTO {target} VALUES {','.join([placeholders] * len(batch))}",
                tuple(chain.from_iterable(batch)),
            )

    @contextmanager
    def try_training_lock(self, engine: Engine) -> Iterator[LockCheck | None]:
        lock = FileLock(f"{engine.url.database}-training.lock", blocking=False)
        with suppress(Timeout):
            lock.acquire()
        try:
            yield (lambda: True) if lock.is_locked else None
        finally:
            lock.release()

    def is_training(self, connection: Connection) -> bool:
        with self.try_training_lock(connection.engine) as lock_check:
            return not lock_check

    def scrub(self, connection: Connection) -> bool:
        return sqlite_wal.truncate_wal(connection)


class Postgresql:
    _WRITE_LOCK, _TRAINING_LOCK = 0x7067636E01, 0x7067636E02
    _DISK_FULL, _IO_ERROR = "53100", "58030"

    drivername: ClassVar = "postgresql+psycopg"
    paramstyle: ClassVar = "pyformat"
    connect_args: ClassVar[dict[str, Any]] = {
        "connect_timeout": 3,
        "keepalives_idle": 5,
        "tcp_user_timeout": 15_000,
        "client_encoding": "utf8",
    }
    session_setup: ClassVar = [
        f"SET lock_timeout = '{LOCK_TIMEOUT_SECONDS}s'",
        # A frozen or unreachable process must not keep its locks.
        "SET idle_in_transaction_session_timeout = '60s'",
        "SET tcp_keepalives_idle = 30",
        "SET tcp_keepalives_interval = 5",
        # Every query is a lookup by key, whatever the statistics of a new table suggest.
        "SET enable_seqscan = off",
        "SET enable_bitmapscan = off",
        "SET enable_hashjoin = off",
        "SET enable_mergejoin = off",
        "SET jit = off",
        # A plan cached while a table was tiny becomes quadratic after a large import.
        "SET plan_cache_mode = force_custom_plan",
    ]
    fragments: ClassVar = {
        "texts": "jsonb_array_elements_text(CAST(:given AS jsonb))",
        "tuples": "jsonb_array_elements(CAST(:given AS jsonb))",
        "field": [f"(given.value ->> {n})" for n in range(8)],
        "array": "json_build_array",
        "collect": "json_agg",
        "json": "",
        "by_item": "",
    }

    def configure_engine(self, engine: Engine) -> None:
        from pgcn.store.watched_connection import WatchedConnection  # SQLite needs no psycopg.

        def open_connection(*arguments: Any) -> WatchedConnection:
            return WatchedConnection.open(arguments[-1], self.session_setup)

        def check_out(driver: WatchedConnection, *_: object) -> None:
            if driver.has_input():
                raise DisconnectionError  # The pool replaces the connection.
            driver.check_out()

        event.listen(engine, "do_connect", open_connection)
        event.listen(engine, "checkout", check_out)

    def is_read_only(self, connection: Connection) -> bool:
        return connection.exec_driver_sql("SHOW transaction_read_only").scalar() == "on"

    def check_disk_space(self, connection: Connection) -> None:
        # A function's rows spill to a temporary file once they exceed work_mem. A low
        # temp_file_limit would fail that on any disk, so it skips the check.
        row_count = DISK_PROBE_BYTES // 1024
        spill_query = f"""
            SET LOCAL work_mem = '64kB'; SET LOCAL temp_tablespaces = '';
            SELECT count(*) FROM unnest(array_fill(repeat('x', 1024), ARRAY[{row_count}]))
            WHERE pg_size_bytes(current_setting('temp_file_limit'))
                NOT BETWEEN 0 AND {2 * DISK_PROBE_BYTES}
        """
        _get_driver(connection).fetch_value(spill_query)

    def is_storage_error(self, error: BaseException) -> bool:
        return getattr(error, "sqlstate", None) in (self._DISK_FULL, self._IO_ERROR)

    def disable_timeout(self, connection: Connection) -> None:
        _get_driver(connection).has_unverified_timeout = False

    def prepare_database(self, connection: Connection) -> None:
        pass

    def begin_write(self, connection: Connection) -> None:
        lock = f"SELECT pg_advisory_xact_lock({self._WRITE_LOCK})"
        connection.exec_driver_sql(_get_driver(connection).prefix_begin(lock))

    def upsert(self, table: Table) -> postgresql.Insert:
        return postgresql.insert(table)

    def insert_rows(self, connection: Connection, target: str, rows: Sequence[Any]) -> None:
        with (
            _get_driver(connection).cursor() as cursor,
            cursor.copy(f"COPY {target} FROM STDIN") as copy,
        ):
            for row in rows:
                copy.write_row(row)

    @contextmanager
    def try_training_lock(self, engine: Engine) -> Iterator[LockCheck | None]:
        # The lock belongs to a transaction, since a pooler may share a session among clients.
        # That transaction is idle for a whole run. Version 17 added transaction_timeout.
        acquire = f"""
            SET LOCAL idle_in_transaction_session_timeout = 0;
            SELECT set_config(name, '0', true) FROM pg_settings WHERE name = 'transaction_timeout';
            SELECT pg_try_advisory_xact_lock({self._TRAINING_LOCK})
        """
        driver_error = engine.dialect.loaded_dbapi.Error

        def is_held() -> bool:
            with suppress(driver_error):
                return bool(driver.fetch_value("SELECT true"))
            return False

        with engine.connect() as session:
            driver = _get_driver(session)
            try:
                if driver.fetch_value(driver.prefix_begin(acquire)):
                    yield is_held
                    return
            finally:
                try:
                    driver.rollback()
                except driver_error:
                    session.invalidate()
        yield None

    def is_training(self, connection: Connection) -> bool:
        holders_query = f"""
            SELECT 1 FROM pg_locks JOIN pg_database ON pg_database.oid = database
            WHERE locktype = 'advisory' AND granted AND datname = current_database()
              AND (classid::bigint << 32 | objid::bigint) = {self._TRAINING_LOCK}
        """
        return connection.exec_driver_sql(holders_query).first() is not None

    def scrub(self, connection: Connection) -> bool:
        return True  # Autovacuum removes dead rows.


def _get_driver(connection: Connection) -> Any:
    return connection.connection.driver_connection


DIALECTS: dict[str, Dialect] = {"sqlite": Sqlite(), "postgresql": Postgresql()}


def get_dialect(connection: Connection) -> Dialect:
    """Return the dialect of `connection`."""
    return DIALECTS[connection.dialect.name]
