"""Connections, transactions and migrations."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path
from urllib.parse import unquote

from sqlalchemy import URL, Connection, create_engine, delete, exc, insert, inspect, make_url

from pgcn.errors import Unavailable, UserError
from pgcn.store.dialects import DIALECTS, DISK_PROBE_BYTES, LOCK_TIMEOUT_SECONDS, LockCheck
from pgcn.store.schema import metadata, snapshot_chunks

logger = logging.getLogger(__name__)

_READ_ONLY, _LOCK_TIMEOUT = "25006", "55P03"
_HOST_LIST = re.compile(r"(postgres[\w+]*://(?:[^@/]*@)?)([^@/?]*,[^@/?]*)([/?].*)?")


class _LockTimeout(Unavailable):
    pass


class Store:
    """A SQLite or PostgreSQL database. Its failures surface as `Unavailable`."""

    def __init__(self, database_url: str) -> None:
        self.url = _parse_url(database_url)
        self.dialect = DIALECTS[self.url.get_backend_name()]
        self.needs_scrub = True  # A previous process may have exited before scrubbing.
        self.is_embedded = self.url.get_backend_name() == "sqlite"
        self._had_storage_error = False
        self._reserved_connection: Connection | None = None
        self._engine = create_engine(
            self.url,
            isolation_level="AUTOCOMMIT",
            connect_args={
                name: value
                for name, value in self.dialect.connect_args.items()
                if name not in self.url.query
            },
            hide_parameters=True,
            paramstyle=self.dialect.paramstyle,
            max_overflow=12,  # With the default pool of 5, one per thread of an API worker.
            pool_use_lifo=True,
            pool_timeout=LOCK_TIMEOUT_SECONDS,
        )
        self.dialect.configure_engine(self._engine)

    def __str__(self) -> str:
        """Return the URL without its password, for logs."""
        url = self.url.set(drivername=self.url.get_backend_name(), query={})
        hosts = self.url.query.get("host")
        return url.render_as_string(hide_password=True) + (f"?host={hosts}" if hosts else "")

    @property
    def file(self) -> Path | None:
        """The SQLite file, or None for PostgreSQL."""
        return Path(str(self.url.database)) if self.is_embedded else None

    @contextmanager
    def read(self) -> Iterator[Connection]:
        """Yield a connection for queries only. Each statement sees all committed data."""
        with self._translate_errors(), self._engine.connect() as connection:
            try:
                yield connection
            except self._engine.dialect.loaded_dbapi.OperationalError:
                connection.invalidate()  # SQLAlchemy does this only for its own statements.
                raise

    @contextmanager
    def read_reserved(self) -> Iterator[Connection]:
        """As `read`, for one caller at a time. On SQLite it skips the pool, which is slow."""
        if not self.is_embedded:
            with self.read() as connection:
                yield connection
            return
        with self._translate_errors():
            self._reserved_connection = self._reserved_connection or self._engine.connect()
            yield self._reserved_connection

    @contextmanager
    def write(self) -> Iterator[Connection]:
        """Yield a durable transaction that holds the store's only write lock.

        With one writer at a time nothing deadlocks, a check stays true until the commit, and event
        ids commit in order. Writers get their throughput from group commits.
        """
        with self.read() as connection:
            self.dialect.begin_write(connection)
            yield connection
            connection.commit()

    def check_writable(self) -> None:
        """Raise `Unavailable` if the store is read-only, or its disk is full or failing.

        After a storage error, only a successful test write passes the check. So a process
        recovers even if it gets no traffic while it is unready.
        """
        if self._is_read_only():
            self._engine.dispose()  # After a failover, new connections find the primary.
            if self._is_read_only():
                raise Unavailable("the store is read-only")
        with self.read() as connection:
            self.dialect.check_disk_space(connection)
        if self._had_storage_error:
            # No model has version 0. Random bytes cannot be compressed.
            chunk = {"version": 0, "position": 0, "content": os.urandom(DISK_PROBE_BYTES)}
            with self.write() as connection:
                connection.execute(insert(snapshot_chunks), chunk)
                connection.execute(delete(snapshot_chunks).where(snapshot_chunks.c.version == 0))
            self._had_storage_error = False

    @contextmanager
    def try_training_lock(self) -> Iterator[LockCheck | None]:
        """Yield a check that the lock is still held, or None if another process holds it."""
        with self._translate_errors(), self.dialect.try_training_lock(self._engine) as lock:
            yield lock

    def scrub(self) -> None:
        """If erased rows may remain on disk, try to remove them."""
        if self.needs_scrub:
            self.needs_scrub = is_scrubbed = False
            try:
                with self.read() as connection:
                    is_scrubbed = self.dialect.scrub(connection)
            finally:
                if not is_scrubbed:
                    self.needs_scrub = True

    def migrate(self) -> None:
        """Create or upgrade the schema. Of several processes that start at once, one does it."""
        while True:
            try:
                return self._migrate()
            except _LockTimeout:  # Migrating a large log takes longer than the lock timeout.
                logger.warning("Waiting for another process to migrate or release the store")

    def _migrate(self) -> None:
        from alembic import command, config, migration, script  # API workers never need it.

        alembic = config.Config()
        alembic.set_main_option("script_location", str(files("pgcn.migrations")).replace("%", "%%"))
        revisions = [
            step.revision for step in script.ScriptDirectory.from_config(alembic).walk_revisions()
        ]
        with self.read() as connection:
            options = {"version_table": version_table(connection)}
            context = migration.MigrationContext.configure(connection, opts=options)
            current = context.get_current_revision()
            if current not in (None, *revisions):
                raise UserError(f"{self} has schema {current}, from a newer release: upgrade pgcn")
            self.dialect.prepare_database(connection)
        if current == revisions[0]:
            return
        with self.write() as connection:
            self.dialect.disable_timeout(connection)
            self._require_no_table_conflicts(connection)
            alembic.attributes["connection"] = connection
            command.upgrade(alembic, "head")

    def close(self) -> None:
        """Close the pooled connections. The store reconnects if it is used again."""
        if reserved := self._reserved_connection:
            self._reserved_connection = None
            reserved.close()
        self._engine.dispose()

    def _require_no_table_conflicts(self, connection: Connection) -> None:
        tables = set(inspect(connection).get_table_names())
        if version_table(connection) not in tables and (conflicts := tables & set(metadata.tables)):
            raise UserError(
                f"{self} has another application's table {min(conflicts)!r}: "
                "give pgcn a database or a schema of its own"
            )

    def _is_read_only(self) -> bool:
        with self.read() as connection:
            return self.dialect.is_read_only(connection)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        driver_error = self._engine.dialect.loaded_dbapi.Error
        try:
            yield
        except (exc.DBAPIError, exc.TimeoutError, driver_error) as error:
            cause = getattr(error, "orig", error)
            if (code := getattr(cause, "sqlstate", None)) == _READ_ONLY:
                self._engine.dispose()  # After a failover, new connections find the primary.
            if self.dialect.is_storage_error(cause):
                self._had_storage_error = True
            first_line = str(cause).partition("\n")[0]
            is_locked = code == _LOCK_TIMEOUT or first_line == "database is locked"
            error_class = _LockTimeout if is_locked else Unavailable
            raise error_class(f"the store is unavailable: {first_line}") from error


def version_table(connection: Connection) -> str:
    """Return the name of the table that stores the schema version.

    Alembic's default name may belong to another application, so only stores from 0.1.0 use it.
    """
    table_name, has_table = "pgcn_version", inspect(connection).has_table
    return (
        "alembic_version"
        if has_table("snapshot_chunks") and not has_table(table_name)
        else table_name
    )


def _parse_url(database_url: str) -> URL:
    try:
        url = _parse_host_list(database_url) or make_url(database_url)
        backend = {"postgres": "postgresql"}.get(url.get_backend_name(), url.get_backend_name())
        url = url.set(drivername=DIALECTS[backend].drivername)
    except exc.ArgumentError, KeyError, ValueError:
        raise UserError(
            "PGCN_DATABASE_URL must be sqlite:///FILE or postgresql://USER:PASSWORD@HOST/DATABASE"
        ) from None
    if backend == "postgresql":
        if "@" in (url.host or ""):  # The rest of the password would show in every error.
            raise UserError("PGCN_DATABASE_URL: write an @ in the password as %40")
        return url
    if url.database in (None, "", ":memory:"):
        raise UserError("PGCN_DATABASE_URL must name a SQLite file, which processes can share")
    file = Path(str(url.database)).expanduser().resolve()
    file.parent.mkdir(parents=True, exist_ok=True)
    return url.set(database=str(file))


def _parse_host_list(database_url: str) -> URL | None:
    """Convert libpq's `HOST:PORT,HOST:PORT` form, or return None. Defaults to the primary."""
    if not (match := _HOST_LIST.fullmatch(database_url)):
        return None
    url = make_url(match[1] + (match[3] or ""))
    servers = [make_url(f"postgresql://{server}") for server in match[2].split(",")]
    query = {
        "target_session_attrs": "read-write",
        "host": ",".join(unquote(server.host or "") for server in servers),
        "port": ",".join(str(server.port or 5432) for server in servers),
    }
    return url.set(query=query | dict(url.query))
