"""Event ingestion throughput: `python -m benchmarks.writing`."""

import json
import random
import sqlite3
import time
from contextlib import closing
from statistics import median

import psycopg

from benchmarks.stores import DATABASES, open_empty_store, serve_peer, serve_pgcn
from benchmarks.wrk import compare_targets, run_load_and_drain
from pgcn import times
from pgcn.store.database import Store

USERS, ITEMS, BATCH = 100_000, 10_000, 1000
rng = random.Random(0)


def generate_event() -> dict[str, str]:
    return {"user_id": f"u{rng.randrange(USERS)}", "item_id": f"i{rng.randrange(ITEMS)}"}


def measure_single_events(database: str) -> None:
    requests = [f"/interactions\t{json.dumps(generate_event())}" for _ in range(100_000)]
    with open_empty_store(database) as (pgcn, _), open_empty_store(database) as (other, _):
        servers = serve_pgcn(pgcn), serve_peer(other)
        ours, peer = compare_targets([(server.url, requests) for server in servers])
    print(f"| single events, {database} | {ours} | {peer} | {ours.rate / peer.rate:.2f}× |")


def measure_batches(database: str) -> None:
    """Every event has a timestamp of its own, so each is checked for being a duplicate."""
    bodies = [[generate_event() | {"timestamp": "@"} for _ in range(BATCH)] for _ in range(100)]
    requests = ["/interactions\t" + json.dumps(body).replace('"@"', "@") for body in bodies]
    with open_empty_store(database) as (pgcn, _), open_empty_store(database) as (_, bare_store):
        server = serve_pgcn(pgcn)
        ours, bare = [], []
        for _ in range(3):
            load = run_load_and_drain(server.url, requests, seconds=3, connections=4)
            assert not load.failures
            ours.append(load.rate * BATCH)
            # As many rows, so that the two tables stay the same size.
            bare.append(measure_driver_rate(bare_store, round(load.rate * 3)))
    rates = f"{median(ours):,.0f} events/s | {median(bare):,.0f} events/s"
    print(f"| batches of 1,000, {database} | {rates} | {median(ours) / median(bare):.2f}× |")


def measure_driver_rate(store: Store, batch_count: int) -> float:
    """With executemany and one commit a batch, under the same settings as ours."""
    rows = [
        [(*generate_event().values(), "view", times.now()) for _ in range(BATCH)]
        for _ in range(batch_count)
    ]
    placeholders = ", ".join(["?" if store.file else "%s"] * 4)
    insert = f"INSERT INTO events (user_id, item_id, type, timestamp) VALUES ({placeholders})"
    url = store.url.set(drivername="postgresql").render_as_string(hide_password=False)
    with closing(sqlite3.connect(store.file) if store.file else psycopg.connect(url)) as driver:
        for statement in store.dialect.session_setup:
            driver.execute(statement)
        if store.file:  # pgcn runs its own checkpoints.
            driver.execute("PRAGMA wal_autocheckpoint = 10000")
        started = time.perf_counter()
        for batch in rows:
            driver.cursor().executemany(insert, batch)
            driver.commit()
        return batch_count * BATCH / (time.perf_counter() - started)


if __name__ == "__main__":
    print("| case | pgcn | peer | ratio |\n|---|---|---|--:|")
    for case in (measure_single_events, measure_batches):
        for name in DATABASES:
            case(name)
