"""PostgreSQL frozen, read-only, or closing idle connections."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psutil
import psycopg
import pytest

from pgcn.errors import Unavailable
from pgcn.store.state import read_state
from tests.health import get_health
from tests.processes import wait_until
from tests.shop import add_events, build_shop_events, get_item_ids
from tests.traffic import TrafficGenerator, read_logged_lengths

pytestmark = pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)

VIEW = {"user_id": "ann", "item_id": "tea"}


@pytest.fixture(autouse=True)
def shorten_probe_interval(monkeypatch):
    monkeypatch.setattr("pgcn.store.watched_connection._PROBE_INTERVAL_SECONDS", 0.2)


@pytest.fixture
def admin(database_url):
    with psycopg.connect(database_url, autocommit=True) as connection:
        yield connection
        connection.execute("ALTER DATABASE postgres RESET ALL")


@pytest.fixture
def traffic(api):
    api.event_hooks["response"].clear()  # The hook reads the store, which may be unavailable.
    return TrafficGenerator(api)


@contextmanager
def suspend_processes(processes):
    try:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.suspend()
        yield
    finally:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.resume()


def test_frozen_server_returns_503_and_recovers(shop, api, traffic, postgres, caplog):
    server = psutil.Process(postgres.pid)
    with traffic.running():
        traffic.wait_for_visits()
        # The children are listed once the server is stopped, so that it forks no further one.
        with (
            ThreadPoolExecutor() as threads,
            suspend_processes([server]),
            suspend_processes(server.children()),
        ):
            paths = "/readyz", "/users/a/recommendations?placement=home"
            replies = [threads.submit(api.get, path) for path in paths]
            replies.append(threads.submit(api.post, "/interactions", json=VIEW))
            assert [reply.result(20).status_code for reply in replies] == [503] * 3
        traffic.wait_for_visits()
    assert "Answering 503: the store is unavailable" in caplog.text
    traffic.assert_counted_once(shop, other_events=len(build_shop_events()))


def test_lists_are_served_during_a_failover_and_logged_after_it(store, admin, api, traffic):
    with traffic.running():
        traffic.wait_for_visits()
        admin.execute("ALTER DATABASE postgres SET default_transaction_read_only = on")
        admin.execute("""
            SELECT pg_terminate_backend(pid) FROM pg_stat_activity
            WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()
        """)
        wait_until(lambda: "read-only" in api.put("/placements/other", json={}).text)
        shown = api.get("/users/ann/recommendations?placement=home")
        assert get_item_ids(shown)
        wait_until(lambda: traffic.error_responses)
        admin.execute("ALTER DATABASE postgres RESET ALL")
        traffic.wait_for_visits()
    assert traffic.error_responses == {(503, "1")}
    traffic.assert_counted_once(store)
    assert shown.json()["recommendation_id"] in read_logged_lengths(store)


def test_frozen_backend_is_replaced(store):
    with store.read() as connection:
        backend = psutil.Process(connection.exec_driver_sql("SELECT pg_backend_pid()").scalar())
    with ThreadPoolExecutor() as threads, suspend_processes([backend]):
        assert isinstance(threads.submit(add_events, store, [VIEW]).exception(20), Unavailable)
        assert add_events(store, [VIEW]) == (1, 0)


def test_slow_statement_is_not_treated_as_a_frozen_server(store):
    with store.read() as connection:
        assert connection.exec_driver_sql("SELECT 7 FROM pg_sleep(0.8)").scalar() == 7


@pytest.mark.parametrize("first_to_notice", ["readiness", "a write"])
def test_read_only_connections_are_unready_and_are_replaced(store, admin, api, first_to_notice):
    api_store = api.app.service.store
    admin.execute("ALTER DATABASE postgres SET default_transaction_read_only = on")
    api_store.close()
    assert get_health(api) == (503, 0)
    assert api.get("/popular").status_code == 200
    with api_store.read() as connection:
        read_state(connection)  # A connection from before the failover stays in the pool.
    admin.execute("ALTER DATABASE postgres RESET ALL")
    if first_to_notice == "readiness":
        assert api.get("/readyz").status_code == 200
    else:
        api.post("/interactions", json=VIEW)
    assert api.post("/interactions", json=VIEW).status_code == 201


@pytest.mark.parametrize("setting", ["idle_session_timeout", "transaction_timeout"])
def test_a_server_timeout_does_not_release_the_training_lock(store, admin, setting):
    admin.execute(f"ALTER DATABASE postgres SET {setting} = '200ms'")
    store.close()
    with store.try_training_lock() as still_held:
        time.sleep(0.5)
        assert still_held()


def test_a_terminated_backend_loses_the_training_lock(store, admin):
    with store.try_training_lock() as is_held:
        admin.execute(
            "SELECT pg_terminate_backend(pid, 5000) FROM pg_locks WHERE locktype = 'advisory'"
        )
        assert not is_held()
    with store.try_training_lock() as is_held:
        assert is_held()


def test_the_training_lock_does_not_hold_back_vacuum(store, admin):
    query = """
        SELECT backend_xmin, backend_xid FROM pg_stat_activity JOIN pg_locks USING (pid)
        WHERE locktype = 'advisory'
    """
    with store.try_training_lock() as is_held:
        assert all(is_held() for _ in range(10))
        assert admin.execute(query).fetchall() == [(None, None)]


def test_a_storage_error_is_unready_until_a_test_write_succeeds(admin, api):
    # A hosted database reports its size quota in this way, while its disk has free space.
    admin.execute("""
        CREATE FUNCTION exceed_quota() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN RAISE disk_full; END';
        CREATE TRIGGER quota BEFORE INSERT ON events EXECUTE FUNCTION exceed_quota();
        CREATE TRIGGER quota BEFORE INSERT ON snapshot_chunks EXECUTE FUNCTION exceed_quota()
    """)
    assert api.post("/interactions", json=VIEW).status_code == 503
    assert get_health(api) == (503, 0)
    admin.execute("DROP FUNCTION exceed_quota CASCADE")
    assert get_health(api) == (200, 1)
    assert admin.execute("SELECT count(*) FROM snapshot_chunks").fetchone() == (0,)


def test_a_low_temp_file_limit_is_not_a_full_disk(admin, start_api):
    admin.execute("ALTER DATABASE postgres SET temp_file_limit = 0")
    assert get_health(start_api()) == (200, 1)


def test_a_connection_that_the_server_closed_fails_no_request(store, admin):
    with store.read() as connection:
        backend = connection.exec_driver_sql("SELECT pg_backend_pid()").scalar()
    admin.execute("SELECT pg_terminate_backend(%s, 5000)", [backend])
    assert add_events(store, [VIEW]) == (1, 0)
