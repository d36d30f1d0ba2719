"""Lists in an experiment, clicks, Segment's orders and retraining: `python -m benchmarks.soak`."""

from concurrent.futures import ThreadPoolExecutor, wait
from random import Random
from typing import Any

import typer
from sqlalchemy import func, select

from benchmarks.stores import insert_events, open_empty_store
from benchmarks.wrk import run_load
from pgcn.model.data.synthetic import generate_shop
from pgcn.store.database import Store
from pgcn.store.schema import serving_log, snapshot_chunks
from tests.app.analytics.helpers import ShopClient, parse_success
from tests.processes import Installation, build_python_prefix
from tests.traffic import build_order_message

USERS, ITEMS, EVENTS = 2000, 1000, 20_000
CLICKS_PER_SECOND, CLICKS_PER_ORDER = 15, 3

# A run is far shorter than the days for which lists are kept.
KEEP_LISTS_FOR_20_SECONDS = """
from fractions import Fraction
from pgcn.analytics import serving_log_buffer
from pgcn.store.analytics import serving_log
serving_log.RETENTION_DAYS = Fraction(20, 86_400)
serving_log_buffer._PRUNING_INTERVAL_SECONDS = 5
"""


def main(minutes: int = 10) -> None:
    """Clicks and orders are since the start: those in the report, of those that were sent."""
    reads = [f"/users/u{user}/recommendations?placement=home" for user in range(USERS)]
    random, clicks, orders = Random(0), 0, 0
    size_headers = "API | trainer | list log | snapshots | all files"
    print(f"| minute | lists | clicks | orders | model | {size_headers} |\n|--:|---|{'--:|' * 8}")
    with open_empty_store("sqlite") as (pgcn, store), ThreadPoolExecutor(1) as thread:
        insert_events(store, generate_shop(USERS, ITEMS, EVENTS, seed=0))
        prefix = build_python_prefix(KEEP_LISTS_FOR_20_SECONDS)
        server = pgcn.serve(prefix=prefix, train_interval=5, keep_models=3)
        shop = ShopClient(server.http)
        parse_success(server.http.put("/placements/home", json={}))
        parse_success(shop.start_experiment())
        for minute in range(1, minutes + 1):
            load = thread.submit(run_load, server.url, reads, 60, 4)
            while not load.done():
                user_id, clicks = f"u{random.randrange(USERS)}", clicks + 1
                item_id = shop.send_click(user_id, shop.get_list(user_id), random.randint(1, 10))
                if clicks % CLICKS_PER_ORDER == 0:
                    order = build_order_message(user_id, item_id, 10, f"order-{clicks}")
                    orders += parse_success(server.http.post("/v1/batch", json={"batch": [order]}))[
                        "accepted"
                    ]
                wait([load], 1 / CLICKS_PER_SECOND)
            sizes = [f"{size / 2**20:.1f} MiB" for size in measure_sizes(pgcn, store, server)]
            report, version = (
                shop.get_report(),
                parse_success(server.http.get("/readyz"))["model_version"],
            )
            counts = f"{report['clicks']:,} of {clicks:,}", f"{report['purchases']:,} of {orders:,}"
            cells = minute, load.result(), *counts, version, *sizes
            print("|", *(f"{cell} |" for cell in cells), flush=True)


def measure_sizes(pgcn: Installation, store: Store, server: Any) -> list[int]:
    with store.read() as connection:
        stored = [
            connection.scalar(select(func.sum(func.length(column)))) or 0
            for column in (serving_log.c.lists, snapshot_chunks.c.content)
        ]
    trainer = max(child.memory_info().rss for child in server.children())
    files = sum(path.stat().st_size for path in pgcn.directory.rglob("*"))
    return [server.memory_info().rss, trainer, *stored, files]


if __name__ == "__main__":
    typer.run(main)
