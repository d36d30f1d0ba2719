"""Stores and servers for the benchmarks that drive real processes."""

import os
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np

from benchmarks.wrk import CLIENT_CORE, ON_SERVER_CORE
from pgcn.model.data.dataset import Dataset
from pgcn.store import catalog
from pgcn.store.database import Store
from pgcn.store.events import aggregates
from pgcn.validation import MAX_BATCH, Event
from tests.postgres import Cluster, find_binaries, find_free_port
from tests.processes import Installation

Database = Literal["sqlite", "postgresql"]
DATABASES = get_args(Database)


@contextmanager
def open_empty_store(database: Database) -> Iterator[tuple[Installation, Store]]:
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        url = f"sqlite:///{directory}/pgcn.db"
        if database == "postgresql":
            cluster = stack.enter_context(Cluster(find_binaries()))
            os.sched_setaffinity(cluster.pid, {CLIENT_CORE})
            url = cluster.reset_database()
        store = stack.enter_context(closing(Store(url)))
        store.migrate()
        yield stack.enter_context(Installation(directory, url)), store


def insert_events(store: Store, dataset: Dataset) -> None:
    """Write a log straight into the table. User n is called un."""
    events, item_ids = dataset.events, dataset.items.get_ids()
    by_user = np.argsort(events.user, kind="stable")  # The indexes then fill in order.
    for start in range(0, len(events), 200_000):
        part = events.take(by_user[start : start + 200_000])
        values = np.where(np.isnan(part.value), None, part.value)
        columns = (part.user, part.item, part.type, part.time, values)
        rows = [
            (f"u{user}", item_ids[item], events.type_names[event_type], time, value)
            for user, item, event_type, time, value in zip(
                *(column.tolist() for column in columns), strict=True
            )
        ]
        with store.write() as connection:
            store.dialect.insert_rows(connection, f"events ({', '.join(Event._fields[:5])})", rows)
    aggregates.aggregate_new_events(store)


def put_categories(store: Store, dataset: Dataset) -> None:
    """Write the categories among the dataset's item features to the catalog."""
    features, categories = dataset.features, defaultdict(list)
    for item, feature in zip(features.item.tolist(), features.feature.tolist(), strict=True):
        if (name := features.names[feature]).startswith("category:"):
            categories[dataset.items.get_id(item)].append(name.removeprefix("category:"))
    put_items(store, [{"item_id": key, "categories": names} for key, names in categories.items()])


def put_items(store: Store, items: list[dict[str, Any]]) -> None:
    for start in range(0, len(items), MAX_BATCH):
        with store.write() as connection:
            catalog.upsert_items(connection, items[start : start + MAX_BATCH])


def serve_pgcn(pgcn: Installation, **settings: object) -> Any:
    return pgcn.serve("--no-trainer", prefix=ON_SERVER_CORE, **settings)


def serve_peer(pgcn: Installation, **settings: object) -> Any:
    port = find_free_port()
    command = [*ON_SERVER_CORE, sys.executable, "-m", "uvicorn", "benchmarks.peer_server:app"]
    command += ["--app-dir", str(Path(__file__).parents[1]), "--port", str(port)]
    command += ["--no-access-log", "--no-proxy-headers", "--no-server-header"]
    return pgcn.connect(pgcn.spawn(command, **settings), port)
