"""The cost and the error rates of analytics: `python -m benchmarks.measuring COMMAND`."""

import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from statistics import median
from typing import Any
from unittest.mock import patch

import numpy as np
import psutil
import typer
from scipy.stats import binomtest

from benchmarks.stores import Database, insert_events, open_empty_store, put_items, serve_pgcn
from benchmarks.timing import measure_seconds
from benchmarks.wrk import LoadResult, run_load, run_load_and_drain
from pgcn import times
from pgcn.analytics.placement_cache import PlacementCache
from pgcn.analytics.serving_log_buffer import ServingLogBuffer
from pgcn.model.data.synthetic import generate_shop
from pgcn.store.analytics import experiments, placements, serving_log
from tests.app.analytics.simulation import (
    AccrualScenario,
    Scenario,
    count_hourly_winners,
    simulate_scenario,
)

USERS = 20_000
VARIANTS = [experiments.VariantConfig(name, 1, {}) for name in "ab"]
QUERIES = {"no placement": "", "logged": "?placement=home", "in an experiment": "?placement=tested"}

app = typer.Typer()


@contextmanager
def open_store_with_placements(database: Database, items: int) -> Iterator[tuple[Any, Any]]:
    with open_empty_store(database) as (pgcn, store):
        put_items(store, [{"item_id": f"item-{row}"} for row in range(items)])
        with store.write() as connection:
            for name in ("home", "tested"):
                placements.upsert_placement(connection, name, {})
            experiments.start_experiment(connection, "test", "tested", VARIANTS)
        yield pgcn, store


@app.command("logging")
def measure_logging(database: Database = "sqlite", seconds: int = 5, rounds: int = 3) -> None:
    """Lists at full load, and then single events during it. Half of the users are unknown."""
    with (
        open_store_with_placements(database, items=2000) as (pgcn, store),
        ThreadPoolExecutor(1) as thread,
    ):
        insert_events(store, generate_shop(USERS // 2, 2000, 30_000))
        pgcn.run("train")
        server = serve_pgcn(pgcn)
        event = [f"/interactions\t{json.dumps({'user_id': 'new-@', 'item_id': 'item-1'})}"]
        paths = {
            name: [f"/users/u{user}/recommendations{query}" for user in range(USERS)]
            for name, query in QUERIES.items()
        }

        def measure_load_and_cpu(requests: list[str]) -> tuple[LoadResult, float]:
            before = sum(server.cpu_times()[:2])
            load = run_load_and_drain(server.url, requests, seconds, 64)
            return load, (sum(server.cpu_times()[:2]) - before) / (load.rate * seconds)

        def measure_event_latency(requests: list[str]) -> LoadResult:
            lists = thread.submit(run_load_and_drain, server.url, requests, seconds, 16)
            sent = run_load(server.url, event, seconds, 1)
            lists.result()
            return sent

        measure_load_and_cpu(paths["no placement"])
        round_results = [list(map(measure_load_and_cpu, paths.values())) for _ in range(rounds)]
        events = [list(map(measure_event_latency, paths.values())) for _ in range(rounds)]
        print("| list | load | CPU for each | events meanwhile | their p50 |")
        print("|---|---|--:|---|--:|")
        for index, name in enumerate(paths):
            loads, costs = zip(*(results[index] for results in round_results), strict=True)
            sent = LoadResult.median([results[index] for results in events])
            cells = (
                LoadResult.median(loads),
                f"{1e6 * median(costs):.0f} µs",
                sent,
                f"{sent.p50:.1f} ms",
            )
            print(f"| {name} |", *(f"{cell} |" for cell in cells))


@app.command("report")
def measure_reports(database: Database = "sqlite", lists: int = 10_000_000, days: int = 30) -> None:
    """Logs lists of 10 from 100,000 items, day after day, then times the reports."""
    random, start = np.random.default_rng(0), times.now() - (days - 1) * times.DAY
    item_ids = np.array([f"item-{row}" for row in range(100_000)], object)
    with open_store_with_placements(database, len(item_ids)) as (pgcn, store):
        log_buffer, placement_cache = ServingLogBuffer(store), PlacementCache(store)
        placement_cache.refresh()
        print("| day | memory | SQLite's file |\n|--:|--:|--:|")
        for day in range(days):
            timestamp = start + day * times.DAY
            for _ in range(lists // days // 5000 + 1):
                rows = (len(item_ids) * random.random((5000, 10)) ** 3).astype(int)
                users = random.integers(1_000_000, size=len(rows)).tolist()
                for user, shown in zip(users, item_ids[rows].tolist(), strict=True):
                    log_buffer.add(
                        placement_cache.select_variant("tested", f"u{user}"),
                        f"u{user}",
                        timestamp,
                        0,
                        shown,
                    )
                log_buffer.flush()
            with patch.object(times, "now", return_value=timestamp):
                serving_log.delete_expired_blocks(store)
            sizes = psutil.Process().memory_info().rss, store.file and store.file.stat().st_size
            print(f"| {day + 1} |", *(f"{(size or 0) >> 20} MiB |" for size in sizes), flush=True)
        http = serve_pgcn(pgcn).http
        print(f"{http.get('/placements/tested/report').json()['lists']:,} lists")
        for path in ("/placements/tested/report", "/experiments/test", "/metrics", "/"):
            print(f"| {path} | {1000 * measure_seconds(partial(http.get, path), 11):.1f} ms |")


@app.command("verdicts")
def simulate_experiments() -> None:
    """Seeded experiments, read on each of 28 days, and then hourly for a year."""
    print_daily_verdicts()
    print()
    print_hourly_verdicts()


def print_daily_verdicts() -> None:
    revenue = Scenario(metric="revenue_per_user")
    scenarios = {
        "conversion": Scenario(),
        "conversion, 50 users a day": Scenario(users_per_day=50),
        "conversion, four variants": Scenario(weights=(1, 1, 1, 1)),
        "revenue, lognormal": revenue,
        "revenue, Pareto": revenue._replace(order_values="pareto"),
        "revenue, Pareto, split 10:90": revenue._replace(order_values="pareto", weights=(1, 9)),
    }
    print("| metric | equal: a winner | +30%: always within the interval | +30%: a winner |")
    print("|---|--:|--:|--:|")
    for name, scenario in scenarios.items():
        equal, with_lift = (
            simulate_scenario(scenario),
            simulate_scenario(scenario._replace(lift=0.3)),
        )
        shares = equal.winner_rate, 1 - with_lift.miscoverage_rate, with_lift.winner_rate
        print(f"| {name} |", *(f"{share:.1%} |" for share in shares), flush=True)


def print_hourly_verdicts(equal_count: int = 2000, lifted_count: int = 500) -> None:
    revenue = AccrualScenario(metric="revenue_per_user")
    scenarios = {
        "conversion": AccrualScenario(),
        "conversion, users keep joining": AccrualScenario(is_fixed_population=False),
        "revenue": revenue,
        "revenue, unequal users": revenue._replace(rate_shape=0.5),
    }
    print("| metric | equal: a winner | 95% interval | +10%: a winner |")
    print("|---|--:|--:|--:|")
    for name, scenario in scenarios.items():
        equal = binomtest(count_hourly_winners(scenario, equal_count), equal_count)
        low, high = equal.proportion_ci()
        power = count_hourly_winners(scenario._replace(lift=0.1), lifted_count) / lifted_count
        print(
            f"| {name} | {equal.statistic:.1%} | {low:.1%} to {high:.1%} | {power:.1%} |",
            flush=True,
        )


if __name__ == "__main__":
    app()
