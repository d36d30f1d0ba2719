"""PostgreSQL behind a real PgBouncer, in both pool modes."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import psutil
import psycopg
import pytest

from pgcn.errors import Unavailable
from pgcn.store import watched_connection
from pgcn.store.database import Store
from pgcn.store.startup_options import parse_options
from pgcn.store.state import read_state
from tests.app.store.test_outages import VIEW, suspend_processes
from tests.health import get_health
from tests.pgbouncer import run_pgbouncer
from tests.processes import build_python_prefix, wait_until
from tests.shop import add_events, build_shop_events, get_item_ids

single_backend = pytest.mark.parametrize("pool_size", [1])


@pytest.fixture
def pool_size():
    return 20


@pytest.fixture(params=["session", "transaction"])
def database_url(request, postgres, pool_size):
    postgres.reset_database()
    with run_pgbouncer(postgres, request.param, pool_size) as url:
        yield url


@pytest.fixture
def short_timeouts(store, monkeypatch):
    monkeypatch.setattr(watched_connection, "_PROBE_INTERVAL_SECONDS", 0.1)
    monkeypatch.setattr(watched_connection, "_RESPONSE_TIMEOUT_SECONDS", 0.4)


def get_backend(connection):
    return psutil.Process(connection.exec_driver_sql("SELECT pg_backend_pid()").scalar())


def test_the_api_writes_and_serves_a_published_model(shop, shop_api):
    def record_and_recommend(index):
        event = {"user_id": f"new-{index}", "item_id": "tea-1"}
        assert shop_api.post("/interactions", json=event).status_code == 201
        return len(get_item_ids(shop_api.get(f"/users/new-{index}/recommendations")))

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(record_and_recommend, range(16))) == [10] * 16
    assert shop_api.delete("/users/new-0").json() == {"erased": 1}
    assert get_health(shop_api) == (200, 1)
    assert f"pgcn_stored_events {len(build_shop_events()) + 15}.0" in shop_api.get("/metrics").text


def test_training_lock_is_exclusive(store, database_url):
    with closing(Store(database_url)) as other:
        with store.try_training_lock() as is_held, other.try_training_lock() as second_lock:
            assert is_held()
            assert second_lock is None
            with other.read() as connection:
                assert other.dialect.is_training(connection)
        with other.try_training_lock() as is_held:
            assert is_held()


def test_a_killed_trainer_releases_the_training_lock(store, pgcn):
    kill_with_lock = """
import os
from pgcn.store.database import Store

with Store(os.environ["PGCN_DATABASE_URL"]).try_training_lock() as is_held:
    assert is_held()
    os.kill(os.getpid(), 9)
"""
    assert pgcn.start("train", prefix=build_python_prefix(kill_with_lock)).wait(60) == -9

    def can_lock():
        with store.try_training_lock() as is_held:
            return is_held is not None

    wait_until(can_lock, timeout=5)


@single_backend
def test_no_session_state_reaches_another_client(database_url, postgres):
    query = """
        SELECT current_setting('enable_seqscan'), current_schema(),
            (SELECT count(*) FROM pg_settings WHERE source = 'session'
                AND name NOT IN ('application_name', 'client_encoding')),
            (SELECT count(*) FROM pg_prepared_statements),
            (SELECT count(*) FROM pg_locks WHERE locktype = 'advisory')
    """
    with psycopg.connect(postgres.reset_database(), autocommit=True) as admin, ExitStack() as stack:
        admin.execute("CREATE SCHEMA isolated")
        stack.callback(admin.execute, "DROP SCHEMA isolated CASCADE")
        with closing(Store(f"{database_url}?options=-csearch_path%3Disolated")) as store:
            store.migrate()
            for _ in range(10):
                add_events(store, [VIEW | {"timestamp": 1_700_000_000}])
                store.check_writable()
            with store.try_training_lock() as is_held:
                assert is_held()
            with store.read() as connection:
                assert connection.exec_driver_sql(query).one()[:2] == ("off", "isolated")
        assert admin.execute("SELECT max(user_id) FROM isolated.events").fetchone() == ("ann",)
    with psycopg.connect(database_url) as other_client:
        assert other_client.execute(query).fetchone() == ("on", "public", 0, 0, 0)


@single_backend
def test_a_slow_statement_finishes_in_a_full_pool(store, short_timeouts):
    with store.read() as connection:
        assert connection.exec_driver_sql("SELECT 7 FROM pg_sleep(1.5)").scalar() == 7


@single_backend
def test_waiting_for_a_full_pool_times_out_and_recovers(store, database_url, short_timeouts):
    with closing(Store(database_url)) as other:
        with store.read(), pytest.raises(Unavailable, match="no free connection"):
            add_events(other, [VIEW])
        store.close()
        assert add_events(other, [VIEW]) == (1, 0)


def test_a_backend_frozen_between_transactions_is_replaced(store, short_timeouts):
    with store.read() as connection:
        backend = get_backend(connection)
    with ThreadPoolExecutor() as threads, suspend_processes([backend]):
        assert isinstance(threads.submit(add_events, store, [VIEW]).exception(10), Unavailable)
        assert add_events(store, [VIEW]) == (1, 0)


@pytest.mark.parametrize(("pool_size", "unverified_timeout"), [(20, 60), (1, 1)])
def test_a_backend_frozen_within_a_transaction_is_replaced(
    store, short_timeouts, monkeypatch, unverified_timeout
):
    monkeypatch.setattr(watched_connection, "_UNVERIFIED_TIMEOUT_SECONDS", unverified_timeout)

    def freeze_and_read():
        with store.read() as connection:
            stack.enter_context(suspend_processes([get_backend(connection)]))
            read_state(connection)

    with ThreadPoolExecutor() as threads, ExitStack() as stack:
        assert isinstance(threads.submit(freeze_and_read).exception(10), Unavailable)
        assert add_events(store, [VIEW]) == (1, 0)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("", ({}, "")),
        (r"-c search_path=a,\ b --work-mem=8MB", ({"search_path": "a, b", "work_mem": "8MB"}, "")),
        ("endpoint=shop-cx=1 -crole=pgcn -e", ({"role": "pgcn"}, "endpoint=shop-cx=1 -e")),
    ],
)
def test_options_are_split_into_settings_and_startup_arguments(options, expected):
    assert parse_options(options) == expected
