"""`pgcn import` against the database's own bulk load: python -m benchmarks.importing sqlite"""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import numpy as np
import pyarrow as pa
import typer
from pyarrow import csv

from benchmarks.stores import Database, open_empty_store
from benchmarks.timing import measure_command
from pgcn import times
from pgcn.model.data.synthetic import generate_shop
from pgcn.store import schema
from pgcn.store.database import Store
from tests.postgres import find_binaries
from tests.processes import PGCN, Installation

EVENTS_PER_USER = 20
ITEMS = 50_000


def write_event_files(directory: Path, rows: int, by_user: bool) -> None:
    """A shop's export, and the same events as rows of the table, which a bulk load needs."""
    events = generate_shop(rows // EVENTS_PER_USER, ITEMS, rows).events
    if by_user:
        events = events.take(np.argsort(events.user, kind="stable"))
    types = pa.DictionaryArray.from_arrays(events.type, events.type_names)
    common = {"user_id": events.user, "item_id": events.item, "type": types}
    rest = {"timestamp": events.time} | {
        name: pa.nulls(rows) for name in schema.events.c.keys()[5:]
    }
    for name, columns in {
        "events.csv": common | {"timestamp": events.time // times.SECOND},
        "stored.csv": {"id": np.arange(rows)} | common | rest,
    }.items():
        csv.write_csv(pa.table(columns), directory / name, csv.WriteOptions(quoting_style="none"))


@contextmanager
def post_events_concurrently(pgcn: Installation) -> Iterator[None]:
    """Post an event five times a second while the block runs, and print how that went."""
    api, done, latencies, is_rejected = pgcn.serve("--no-trainer"), threading.Event(), [], []

    def post() -> None:
        for number in count():
            started = time.perf_counter()
            response = api.http.post(
                "/interactions", json={"user_id": f"v{number}", "item_id": "1"}
            )
            latencies.append(time.perf_counter() - started)
            is_rejected.append(response.status_code != 201)
            if done.wait(0.2):
                return

    poster = threading.Thread(target=post)
    poster.start()
    try:
        yield
    finally:
        done.set()
        poster.join()
        api.kill_with_children()
    print(
        f"meanwhile: {len(latencies)} events posted, {sum(is_rejected)} rejected, "
        f"median wait {np.median(latencies):.2f} s, longest {max(latencies):.2f} s"
    )


def build_bulk_load_command(store: Store, url: str, rows: Path) -> list[str]:
    if not store.file:
        return [str(find_binaries() / "psql"), url, "-c", rf"\copy events FROM {rows} CSV HEADER"]
    indexes = schema.events.indexes
    partial_indexes = [i for i in indexes if i.dialect_options["sqlite"]["where"] is not None]
    return [
        "sqlite3",
        str(store.file),
        # They leave NULLs out, and `.import` has no NULL.
        *(f"DROP INDEX {index.name}" for index in partial_indexes),
        "PRAGMA journal_mode = DELETE",  # One long transaction has no use for a log.
        "PRAGMA cache_size = -16000",  # As the store's.
        f".import --csv --skip 1 {rows} events",
    ]


def main(database: Database, rows: int = 10_000_000, by_user: bool = False) -> None:
    with open_empty_store(database) as (pgcn, _):
        with ProcessPoolExecutor(1) as executor:  # A child's peak memory starts from its parent's.
            executor.submit(write_event_files, pgcn.directory, rows, by_user).result()
        with post_events_concurrently(pgcn):
            pgcn_cost = measure_command(pgcn, [PGCN, "import", "events.csv"])
        print(f"pgcn import: {pgcn_cost}", flush=True)
        with open_empty_store(database) as (other, store):
            store.close()  # SQLite changes its journal mode only when it is alone.
            peer_cost = measure_command(
                other,
                build_bulk_load_command(store, other.database_url, pgcn.directory / "stored.csv"),
            )
    print(f"bulk load: {peer_cost.seconds:.1f} s")
    print(f"share of its rate: {peer_cost.seconds / pgcn_cost.seconds:.2f}")


if __name__ == "__main__":
    typer.run(main)
