import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psycopg
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import text

from pgcn.errors import Unavailable, UserError
from pgcn.store import schema
from pgcn.store.database import Store
from pgcn.store.state import increment_counter, read_state
from tests.postgres import PASSWORD, find_free_port
from tests.processes import wait_until


def test_migrations_produce_the_declared_schema(store):
    with store.read() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": "pgcn_version"})
        assert compare_metadata(context, schema.metadata) == []


def test_schema_from_a_newer_release_is_rejected(store):
    with store.write() as connection:
        connection.execute(text("UPDATE pgcn_version SET version_num = '9999'"))
    with pytest.raises(UserError, match="newer release"):
        store.migrate()


def test_failed_write_rolls_back(store):
    def write_then_fail():
        with store.write() as connection:
            increment_counter(connection, "edits")
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        write_then_fail()
    with store.write() as connection:
        assert read_state(connection).edits == 0


def test_commits_are_durable(store):
    checks = {"PRAGMA synchronous": 2, "PRAGMA journal_mode": "wal"}
    with store.read() as connection:
        for query, expected in (
            checks if store.file else {"SHOW synchronous_commit": "on"}
        ).items():
            assert connection.scalar(text(query)) == expected


def test_training_lock_is_exclusive(store, database_url):
    other = Store(database_url)
    with store.try_training_lock() as is_held, other.try_training_lock() as second_lock:
        assert is_held()
        assert second_lock is None
    with other.try_training_lock() as is_held:
        assert is_held()


@pytest.mark.parametrize("url", ["mysql://x/y", "nonsense", "sqlite://", "postgres://u:p@ss@h/d"])
def test_invalid_url_error_names_the_setting(url):
    with pytest.raises(UserError, match="PGCN_DATABASE_URL"):
        Store(url)


def test_messages_omit_the_password():
    store = Store(
        f"postgres://shop:{PASSWORD}@127.0.0.1:{find_free_port()}/shop?password={PASSWORD}"
    )
    with pytest.raises(Unavailable) as raised:
        store.migrate()
    assert PASSWORD not in f"{store} {raised.value}"


def test_foreign_alembic_version_table_is_unchanged(database_url):
    with closing(Store(database_url)) as store:
        with store.write() as connection:
            connection.execute(
                text("CREATE TABLE alembic_version AS SELECT 'ae1027' AS version_num")
            )
        store.migrate()
        store.migrate()
        with store.read() as connection:
            assert read_state(connection).events == 0
            assert connection.scalar(text("SELECT version_num FROM alembic_version")) == "ae1027"


def test_conflicting_table_name_is_reported(database_url):
    with closing(Store(database_url)) as store:
        with store.write() as connection:
            connection.execute(text("CREATE TABLE items (sku TEXT)"))
        with pytest.raises(UserError, match="another application's table 'items'"):
            store.migrate()


def test_search_path_isolates_the_store_in_a_schema(postgres):
    url = postgres.reset_database()
    with psycopg.connect(url, autocommit=True) as admin:
        admin.execute("CREATE TABLE items (sku TEXT); CREATE SCHEMA isolated")
        with closing(Store(f"{url}?options=-csearch_path%3Disolated")) as store:
            store.migrate()
        assert admin.execute("SELECT events FROM isolated.state").fetchone() == (0,)
        admin.execute("DROP SCHEMA isolated CASCADE")


def test_url_accepts_several_hosts(postgres):
    url = postgres.reset_database().replace("@", f"@127.0.0.1:{find_free_port()},")
    with closing(Store(url)) as store:
        store.migrate()
        assert PASSWORD not in str(store)


def test_sqlite_without_math_functions_is_rejected_at_startup(tmp_path, monkeypatch):
    def connect_without_math(name, connect=sqlite3.connect):
        connection = connect(name)
        connection.create_function("power", 2, None)
        return connection

    monkeypatch.setattr(sqlite3, "connect", connect_without_math)
    with pytest.raises(UserError, match=r"SQLite 3\.35"):
        Store(f"sqlite:///{tmp_path}/pgcn.db")


def test_migrate_retries_after_a_lock_timeout(database_url, caplog):
    url = f"{database_url}?timeout=0.05" if database_url.startswith("sqlite") else database_url
    with closing(Store(database_url)) as first, closing(Store(url)) as second:
        with second.read() as connection:
            second.dialect.prepare_database(connection)
            if not second.file:
                connection.execute(text("SET lock_timeout = 50"))
        with ThreadPoolExecutor(1) as thread, first.write():
            migration = thread.submit(second.migrate)
            wait_until(lambda: migration.done() or "Waiting for another process" in caplog.text)
        migration.result()
        with first.read() as connection:
            assert read_state(connection).events == 0
