import random
import socket
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import psutil
import pytest
from sqlalchemy import func, select

from pgcn.store import registry, schema
from pgcn.store.database import Store
from tests.health import get_health
from tests.postgres import Cluster, find_free_port
from tests.processes import Installation, build_python_prefix, wait_until, wait_until_ready
from tests.shop import build_shop_events, get_item_ids
from tests.traffic import TrafficGenerator, read_logged_lengths

sqlite_only = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
postgresql_only = pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)

KILLED_AFTER_THE_SECOND_CALL = """
import itertools, os, pkgutil
owner, name = pkgutil.resolve_name("pgcn.{0}"), "{1}"
real, calls = getattr(owner, name), itertools.count(1)

def call_and_kill(*arguments):
    result = real(*arguments)
    return os.kill(os.getpid(), 9) if next(calls) == 2 else result

setattr(owner, name, call_and_kill)
"""
CRASH_POINTS = [
    # Just before the commit:
    ("store.analytics.attribution", "attribute_pending_clicks"),
    ("store.analytics.attribution", "_attribute_batch"),
    ("store.events.tracking", "apply_batch"),
    # After the commit, before it is acknowledged:
    ("analytics.serving_log_buffer.ServingLogBuffer", "_write"),
    ("api.service.Service", "_commit_events"),
    ("api.service.Service", "_commit_tracking_batches"),
]


def get_run_statuses(store):
    with store.read() as connection:
        return [run.status for run in registry.list_runs(connection)]


def test_twenty_kills_under_traffic_lose_and_duplicate_no_events(store, pgcn):
    port, rng = find_free_port(), random.Random(0)
    server = pgcn.serve("--no-trainer", port=port)
    with TrafficGenerator(server.http).running() as traffic:
        for kill_index in range(20 - len(CRASH_POINTS)):
            traffic.wait_for_visits(rng.randrange(2, 15))
            server.kill_with_children()
            for crash_point in CRASH_POINTS[kill_index : kill_index + 1]:
                crash_prefix = build_python_prefix(
                    KILLED_AFTER_THE_SECOND_CALL.format(*crash_point)
                )
                assert (
                    pgcn.serve("--no-trainer", port=port, wait=False, prefix=crash_prefix).wait(60)
                    == -9
                )
            server = pgcn.serve("--no-trainer", port=port)
    assert not traffic.error_responses
    traffic.assert_counted_once(store, may_lose_lists=True)


@sqlite_only
def test_sigterm_lets_a_request_finish_and_logs_every_list(shop, pgcn):
    port = find_free_port()
    server = pgcn.serve("--no-trainer", port=port)
    with TrafficGenerator(server.http).running() as traffic, ThreadPoolExecutor(1) as executor:
        traffic.wait_for_visits()
        with shop.write():
            view = {"user_id": "ann", "item_id": "tea-1"}
            response = executor.submit(server.http.post, "/interactions", json=view)
            time.sleep(1)
            last = server.http.get("/users/the-last/recommendations?placement=home").json()
            server.terminate()
            wait_until(lambda: "Shutting down" in server.log.read_text())
        assert response.result().json()["accepted"] == 1
        assert server.wait(30) == 0
        assert last["recommendation_id"] in read_logged_lengths(shop)
        pgcn.serve("--no-trainer", port=port)
    traffic.assert_counted_once(shop, other_events=len(build_shop_events()) + 1)


def test_a_restart_of_postgresql_gives_quick_503s_and_then_recovery(postgres, tmp_path):
    with (
        Cluster(postgres.binaries) as cluster,
        Installation(tmp_path, cluster.reset_database()) as pgcn,
    ):
        server = pgcn.serve("--no-trainer")
        with TrafficGenerator(server.http).running() as traffic:
            traffic.wait_for_visits()
            cluster.stop()
            for path in ("/readyz", "/users/ann/recommendations?placement=home"):
                response = server.http.get(path)
                assert (response.status_code, response.elapsed.total_seconds() < 3) == (503, True)
            assert server.http.get("/healthz").status_code == 200
            assert "pgcn_store_up 0" in server.http.get("/metrics").text
            wait_until(lambda: traffic.error_responses)
            cluster.start()
            traffic.wait_for_visits()
        assert traffic.error_responses == {(503, "1")}
        with closing(Store(pgcn.database_url)) as store:
            traffic.assert_counted_once(store)


@sqlite_only
def test_full_disk_returns_503_and_loses_no_events(store, pgcn):
    server = pgcn.serve("--no-trainer")
    with TrafficGenerator(server.http).running() as traffic:
        traffic.wait_for_visits()
        server.rlimit(psutil.RLIMIT_FSIZE, (100_000, psutil.RLIM_INFINITY))
        response = server.http.post("/interactions", json=build_shop_events(1000))
        assert response.status_code == 503
        assert "disk" in response.json()["detail"]
        list_response = server.http.get("/users/ann/recommendations?placement=home")
        assert get_item_ids(list_response)
        assert get_health(server.http) == (503, 0)
        server.rlimit(psutil.RLIMIT_FSIZE, (psutil.RLIM_INFINITY, psutil.RLIM_INFINITY))
        traffic.wait_for_visits()
    traffic.assert_counted_once(store)
    assert list_response.json()["recommendation_id"] in read_logged_lengths(store)


@sqlite_only
def test_a_full_disk_is_unready_and_recovers_without_traffic(store, pgcn):
    server = pgcn.serve("--no-trainer")

    def limit_file_size(byte_count):
        server.rlimit(psutil.RLIMIT_FSIZE, (byte_count, psutil.RLIM_INFINITY))

    limit_file_size(100_000)
    assert get_health(server.http) == (503, 0)
    limit_file_size(psutil.RLIM_INFINITY)
    assert get_health(server.http) == (200, 1)

    # Now a new file can be written, but the write-ahead log cannot grow.
    assert server.http.post("/interactions", json=build_shop_events(1000)).is_success
    limit_file_size(store.file.with_name("pgcn.db-wal").stat().st_size)
    assert server.http.post("/interactions", json={"user_id": "a", "item_id": "b"}).is_server_error
    assert get_health(server.http) == (503, 0)
    limit_file_size(psutil.RLIM_INFINITY)
    assert get_health(server.http) == (200, 1)


@sqlite_only
def test_locked_database_fails_writes_and_serves_reads(shop, shop_api):
    with closing(sqlite3.connect(shop.file, isolation_level=None)) as other_connection:
        other_connection.execute("BEGIN IMMEDIATE")
        response = shop_api.post("/interactions", json={"user_id": "ann", "item_id": "tea-1"})
        assert len(get_item_ids(shop_api.get("/users/user-0/recommendations"))) == 10
    assert response.status_code == 503
    assert "locked" in response.json()["detail"]
    assert shop_api.post("/interactions", json={"user_id": "ann", "item_id": "tea-1"}).is_success


@sqlite_only
def test_oversized_body_is_rejected_before_it_is_read(pgcn):
    server = pgcn.serve("--no-trainer")
    before = server.memory_info().rss
    oversized_body = (b" " * (1 << 20) for _ in range(200))
    assert server.http.post("/interactions", content=oversized_body).status_code == 413
    assert server.memory_info().rss - before < 64 << 20
    with socket.create_connection(("127.0.0.1", server.http.base_url.port), timeout=5) as client:
        client.sendall(
            b"PUT /items HTTP/1.1\r\nHost: localhost\r\nContent-Length: 999999999\r\n\r\n"
        )
        assert client.recv(100).startswith(b"HTTP/1.1 413")


KILLED_WHILE_PUBLISHING = """
import os
from pgcn.store import snapshots

def upload_half(store, version, file, upload=snapshots.upload_snapshot):
    file.seek(1000)
    upload(store, version, file)
    os.kill(os.getpid(), 9)

snapshots.upload_snapshot = upload_half
"""


def test_trainer_killed_while_publishing_leaves_no_partial_snapshot(shop, shop_api, pgcn):
    killed = pgcn.start("train", prefix=build_python_prefix(KILLED_WHILE_PUBLISHING))
    assert killed.wait(120) == -9
    assert shop_api.get("/models").json()["serving_version"] == 1
    pgcn.run("train")
    assert get_run_statuses(shop) == ["published", "interrupted", "published"]
    assert shop_api.get("/models").json()["serving_version"] == 3
    with shop.read() as connection:
        orphans = select(func.count()).where(schema.snapshot_chunks.c.version == 2)
        assert connection.scalar(orphans) == 0


@postgresql_only
def test_two_replicas_and_two_trainers_share_one_database(pgcn):
    trainers = [pgcn.start("trainer") for _ in range(2)]
    first, second = (pgcn.serve("--no-trainer", wait=False) for _ in range(2))
    for replica in (first, second):
        wait_until_ready(replica)
    first.http.post("/interactions", json=build_shop_events(users=1600))

    with closing(Store(pgcn.database_url)) as store:
        wait_until(lambda: get_run_statuses(store) == ["running"])
        holder = find_lock_holder(store, trainers)
        holder.kill_with_children()
        wait_until(lambda: get_run_statuses(store) == ["published", "interrupted"], timeout=120)

    wait_until(lambda: second.http.get("/readyz").json()["model_version"] == 2, timeout=5)
    first.http.post("/interactions", json={"user_id": "ann", "item_id": "tea-3"})
    assert "tea-4" in get_item_ids(second.http.get("/users/ann/recommendations?k=3"))
    assert all("Traceback" not in p.log.read_text() for p in (*trainers, first, second))


def find_lock_holder(store, trainers):
    """The trainer whose process has the connection with the training lock."""
    query = """
        SELECT client_port FROM pg_stat_activity JOIN pg_locks USING (pid)
        WHERE locktype = 'advisory' AND state = 'idle in transaction'
          AND objid = x'67636E02'::int AND datname = current_database()
    """
    with store.read() as connection:
        port = connection.exec_driver_sql(query).scalar_one()
    for trainer in trainers:
        for child in trainer.children():
            with suppress(psutil.NoSuchProcess):
                if any(
                    tcp_connection.laddr.port == port
                    for tcp_connection in child.net_connections("tcp")
                ):
                    return trainer
    return pytest.fail("no trainer holds the lock")
