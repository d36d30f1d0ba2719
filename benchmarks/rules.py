"""Rules, price changes and audiences at 100,000 items: `python -m benchmarks.rules --help`.

`build` fills and trains a store, and the other commands measure on it.
"""

import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import compress
from pathlib import Path
from statistics import median
from typing import Any
from urllib.parse import urlencode

import numpy as np
import orjson
import typer

from benchmarks.stores import insert_events, put_items, serve_pgcn
from benchmarks.wrk import LoadResult, run_load
from pgcn import times
from pgcn.model.data.synthetic import generate_shop
from pgcn.model.ranking.audience import score_users
from pgcn.serving.audiences import compute_audience
from pgcn.serving.recommender import Recommender
from pgcn.settings import Settings
from pgcn.store import histories
from pgcn.store.database import Store
from pgcn.store.state import read_state
from tests.processes import Installation

ITEM_COUNT = 100_000
CHANGES_PER_SECOND = 1000

cli = typer.Typer()
random = np.random.default_rng(0)


def generate_attributes(row: int) -> dict[str, Any]:
    return {
        "price": round(random.uniform(0, 100), 2),
        "margin": row * 7 % 50 / 100,
        "stock": {country: int(random.integers(10)) for country in ("de", "fr")},
        "brand": f"brand {row % 500}",
        "family": row % 158 + 158 * (row // 790),  # five neighbours in one category
    }


def generate_rules(prices: float, is_fixed: bool = False, factor: float = 2) -> dict[str, str]:
    """`prices` is the share of the catalogue that the range takes in."""
    low = 0 if is_fixed else random.uniform(0, 100 * (1 - prices))
    return {
        "filter": f"price >= {low:.3f} AND price < {low + 100 * prices:.3f} AND stock.de > 0",
        "boost": f'[{{"filter": "margin > 0.4", "factor": {factor}}}]',
        "max_per": "family:1",
    }


def sample_paths(
    database_url: str, count: int, options: Callable[[], dict[str, str]] = dict
) -> list[str]:
    with Store(database_url).read() as connection:
        users = random.choice(histories.list_users(connection, "", 20_000), count)
    return [f"/users/{user}/recommendations?{urlencode(options())}" for user in users]


@contextmanager
def start_server(database_url: str) -> Iterator[Any]:
    with (
        tempfile.TemporaryDirectory() as directory,
        Installation(Path(directory), database_url) as pgcn,
    ):
        yield serve_pgcn(pgcn)


@cli.command()
def build(database_url: str, users: int = 1_000_000, events: int = 5_000_000) -> None:
    """It trains for one epoch."""
    store, dataset = Store(database_url), generate_shop(users, ITEM_COUNT, events)
    store.migrate()
    insert_events(store, dataset)
    categories = [[dataset.features.names[feature]] for feature in dataset.features.feature]
    items = [
        {
            "item_id": dataset.items.get_id(row),
            "categories": names,
            "attributes": generate_attributes(row),
        }
        for row, names in enumerate(categories)
    ]
    put_items(store, items)
    with (
        tempfile.TemporaryDirectory() as directory,
        Installation(Path(directory), database_url) as pgcn,
    ):
        pgcn.run("train", epochs=1)


@cli.command()
def costs(database_url: str, requests: int = 200, rounds: int = 5) -> None:
    """The CPU time that a server spends on a request, one at a time."""
    cases: dict[str, Callable[[], dict[str, str]]] = {
        "plain": dict,
        "the same rules, half of the prices": partial(generate_rules, 0.5, is_fixed=True),
        **{
            f"a new range of {s:.0%}": partial(generate_rules, s)
            for s in (0.5, 0.2, 0.1, 0.05, 0.01)
        },
        "a new range of 50%, factor 20": partial(generate_rules, 0.5, factor=20),
    }
    getters = {name: partial(sample_paths, database_url, requests, c) for name, c in cases.items()}
    with start_server(database_url) as server:
        print_costs(server, getters, rounds)


@cli.command()
def controls(database_url: str, requests: int = 200, rounds: int = 5) -> None:
    """As `costs`, for the options that vary a list. The users have rotating lists on record."""
    every_control = {
        "novelty": 0.3,
        "diversity": 0.3,
        "rotation": 0.3,
        "explore": 2,
        "min_score": 0,
    }
    cases: dict[str, dict[str, Any]] = {
        "plain": {},
        "novelty and diversity": {"novelty": 0.3, "diversity": 0.3},
        "every control": every_control,
        "every control, in a placement": {"placement": "varied"},
    }
    with start_server(database_url) as server:
        server.http.put("/placements/varied", json=every_control).raise_for_status()
        paths = sample_paths(database_url, requests)
        getters = {
            name: partial(list, [path + urlencode(options) for path in paths])
            for name, options in cases.items()
        }
        print_costs(server, getters, rounds)


def print_costs(server: Any, cases: Mapping[str, Callable[[], list[str]]], rounds: int) -> None:
    """Time the paths that each case returns, against those of the case "plain"."""
    cpu_seconds: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(1 + rounds):
        for name, get_paths in cases.items():
            paths, before = get_paths(), sum(server.cpu_times()[:2])
            for path in paths:
                assert len(server.http.get(path).json()["items"]) == 10
            cpu_seconds[name].append((sum(server.cpu_times()[:2]) - before) / len(paths))
    for name, seconds in cpu_seconds.items():
        ratio = median(np.divide(seconds, cpu_seconds["plain"])[1:])
        print(f"| {name} | {1000 * median(seconds[1:]):.2f} ms | {ratio:.2f}× |")


@cli.command()
def changes(database_url: str, batch: int = 100, seconds: int = 10, connections: int = 8) -> None:
    """Lists while 1,000 prices change each second, so many to a request."""

    def change_prices(server: Any, stop_event: threading.Event) -> float:
        started, sent = time.monotonic(), 0
        while not stop_event.wait(started + sent / CHANGES_PER_SECOND - time.monotonic()):
            rows = random.choice(ITEM_COUNT, batch, replace=False).tolist()
            body = [
                {"item_id": f"item-{row}", "attributes": generate_attributes(row)} for row in rows
            ]
            server.http.put("/items", content=orjson.dumps(body)).raise_for_status()
            sent += batch
        return sent / (time.monotonic() - started)

    paths = sample_paths(database_url, 5000, partial(generate_rules, 0.5, is_fixed=True))
    idle, busy, rates, edits = [], [], [], count_edits(database_url)
    with start_server(database_url) as server, ThreadPoolExecutor(1) as writer:
        run_load(server.url, paths, 1, connections)
        for _ in range(3):
            idle.append(run_load(server.url, paths, seconds, connections))
            changing = writer.submit(change_prices, server, stop_event := threading.Event())
            try:
                busy.append(run_load(server.url, paths, seconds, connections))
            finally:
                stop_event.set()
            rates.append(changing.result())
            time.sleep(1)
    before, during = LoadResult.median(idle), LoadResult.median(busy)
    print(f"| idle | {before} |\n| {median(rates):,.0f} changes a second | {during} |")
    edit_count = count_edits(database_url) - edits
    print(f"p99 {during.p99 / before.p99:.2f}×; edits to train on: {edit_count}")


def count_edits(database_url: str) -> int:
    with Store(database_url).read() as connection:
        return read_state(connection).edits


@cli.command()
def audience(database_url: str, items: list[str]) -> None:
    """An audience of 1,000 for each item, alone and then beside lists."""
    paths = sample_paths(database_url, 5000)
    with start_server(database_url) as server, ThreadPoolExecutor(1) as caller:
        idle = run_load(server.url, paths, 3, 8)
        print(f"| idle | lists {idle} | {server.memory_info().rss >> 20} MiB |")
        for item in items:
            call = partial(server.http.get, f"/items/{item}/audience?k=1000")
            seconds = call().raise_for_status().elapsed.total_seconds()
            again = caller.submit(call)
            load = run_load(server.url, paths, max(1, int(seconds)), 8)
            rss = server.memory_info().rss >> 20
            again.result()
            print(f"| {item}: {seconds:.1f} s | lists {load} | {rss} MiB |")


@cli.command()
def recall(database_url: str, items: list[str], stride: int = 10) -> None:
    """Of the sampled users who score above an audience's last, the share that it has."""
    settings = Settings(_env_file=None, database_url=database_url)
    recommender = Recommender(Store(database_url), settings, is_serving=False)
    recommender.catch_up()
    ranker, at = recommender.ranker, times.now()
    for item in items:
        started = time.process_time()
        found = {
            u["user_id"]: u["score"]
            for u in compute_audience(ranker, item, 1000, True, at)["users"]
        }
        print(f"| {item} | {time.process_time() - started:.1f} s of CPU |", end=" ", flush=True)
        lowest, expected = min(found.values()), list[str]()
        for block in histories.iterate_user_blocks(ranker.store, 200 * stride):
            with ranker.open_data_source() as source:
                scores = score_users(ranker.pipeline, source, item, block[::stride], at)
            expected += compress(block[::stride], scores > 1.0001 * lowest)
        print(f"{sum(user in found for user in expected)} of {len(expected)} |", flush=True)


if __name__ == "__main__":
    cli()
