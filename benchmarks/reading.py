"""Serving lists: `python -m benchmarks.reading beauty 100000 1000000`."""

import shutil
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import typer
from implicit.cpu.als import AlternatingLeastSquares
from threadpoolctl import threadpool_limits

from benchmarks import datasets
from benchmarks.matrices import build_count_matrix
from benchmarks.stores import (
    Database,
    insert_events,
    open_empty_store,
    put_categories,
    put_items,
    serve_peer,
    serve_pgcn,
)
from benchmarks.wrk import LoadResult, compare_targets, run_load
from pgcn.model.data.dataset import Dataset
from pgcn.model.data.synthetic import generate_shop
from pgcn.model.ranking.requests import RecommendationRequest
from pgcn.serving.recommender import Recommender
from pgcn.settings import Settings
from pgcn.store.database import Store
from pgcn.validation import MAX_BATCH
from tests.processes import Installation, wait_until

FEW_CONNECTIONS = 8
PEER_MODEL = "peer.npz"


def print_row(case: str, result: object) -> None:
    print(f"| {case} | {result} |", flush=True)


def sample_paths(dataset: Dataset, query: str = "k=10") -> list[str]:
    users = np.random.default_rng(0).choice(np.unique(dataset.events.user), 50_000)
    return [f"/users/u{user}/recommendations?{query}" for user in users]


def fit_peer(dataset: Dataset, path: Path) -> None:
    """With 64 factors. Its speed in serving does not depend on how long it trained."""
    with threadpool_limits(1, "blas"):
        model = AlternatingLeastSquares(factors=64, iterations=2, random_state=0)
        model.fit(build_count_matrix(dataset.events, len(dataset.items)), show_progress=False)
    np.savez(path, factors=model.item_factors, ids=np.array(dataset.items.get_ids()))


@contextmanager
def open_trained_store(
    database: Database, dataset: Dataset, saved: Path | None
) -> Iterator[tuple[Installation, Store]]:
    """Train both servers' models, or copy them from `saved`. Large shops train for two epochs."""
    with open_empty_store(database) as (pgcn, store):
        if saved and saved.exists():
            store.close()
            shutil.copytree(saved, pgcn.directory, dirs_exist_ok=True)
            store.migrate()
        else:
            insert_events(store, dataset)
            put_categories(store, dataset)
            pgcn.run("train", **({"epochs": 2} if len(dataset.events) >= 10**6 else {}))
            fit_peer(dataset, pgcn.directory / PEER_MODEL)
            if saved:
                store.close()
                shutil.copytree(pgcn.directory, saved)
        yield pgcn, store


def compare_with_peer(name: str, pgcn: Installation, server: Any, dataset: Dataset) -> None:
    peer_server = serve_peer(pgcn, peer_model=pgcn.directory / PEER_MODEL)
    paths = sample_paths(dataset)
    for connections in (1, 16, 64):
        ours, peer = compare_targets([(server.url, paths), (peer_server.url, paths)], connections)
        print_row(
            f"{name}, {connections} connections",
            f"{ours}; peer {peer}; {ours.rate / peer.rate:.2f}×",
        )
    peer_server.kill_with_children()


def measure_narrow_filter(server: Any, store: Store, dataset: Dataset) -> None:
    item_ids = dataset.items.get_ids()[::100]
    put_items(store, [{"item_id": item_id, "categories": ["rare"]} for item_id in item_ids])
    wait_until(lambda: server.http.get("/popular?category=rare").json()["items"])
    filtered = sample_paths(dataset, "k=10&category=rare")
    assert all(len(server.http.get(path).json()["items"]) == 10 for path in filtered[:100])
    plain, narrow = compare_targets([(server.url, sample_paths(dataset)), (server.url, filtered)])
    print_row("a filter that leaves 1%", f"{narrow}; {plain.rate / narrow.rate:.2f}× the time")


def measure_recall(server: Any, store: Store, pgcn: Installation, dataset: Dataset) -> None:
    """Compare the server's lists with those of the same pipeline without an index."""
    exact = Recommender(store, Settings(cache_dir=pgcn.directory / "cache"), is_serving=False)
    exact.refresh()
    index, exact.ranker.model.ann_index = exact.ranker.model.ann_index, None
    paths, recalls = sample_paths(dataset)[:1000], []
    requests = [RecommendationRequest(user_id=path.split("/")[2]) for path in paths]
    for path, best in zip(paths, exact.ranker.rank(requests), strict=True):
        listed = {item["item_id"] for item in server.http.get(path).json()["items"]}
        recalls.append(np.mean([item["item_id"] in listed for item in best["items"]]))
    search = f"shortlists of {index.size}" if index else "exact search"
    print_row("recall@10", f"{np.mean(recalls):.4f} over {len(recalls)} users, by {search}")


def measure_memory(server: Any) -> None:
    regions = server.memory_maps()
    shared = sum(region.rss for region in regions if ".safetensors" in region.path)
    private = sum(region.rss for region in regions) - shared
    print_row(
        "a worker's memory", f"{private >> 20} MiB, and {shared >> 20} MiB of shared snapshot"
    )


def measure_long_history(server: Any, dataset: Dataset) -> None:
    rows = np.random.default_rng(0).integers(len(dataset.items), size=(10, MAX_BATCH))
    for batch in rows:
        events = [{"user_id": "crawler", "item_id": dataset.items.get_id(row)} for row in batch]
        server.http.post("/interactions", json=events).raise_for_status()
    time.sleep(2)
    paths, crawler_paths = sample_paths(dataset), ["/users/crawler/recommendations"]
    alone = run_load(server.url, crawler_paths, 3, 1)
    print_row("a user with 100,000 events", f"{alone}, median {alone.p50:.1f} ms")
    idle = run_load(server.url, paths, 5, FEW_CONNECTIONS)
    with ThreadPoolExecutor(1) as executor:
        executor.submit(run_load, server.url, crawler_paths, 5, 1)
        others = run_load(server.url, paths, 5, FEW_CONNECTIONS)
    print_row("other users beside that user", f"{others}; without {idle}")
    server.http.delete("/users/crawler").raise_for_status()


def measure_explanations(server: Any, dataset: Dataset) -> None:
    rows = np.random.default_rng(0).choice(dataset.events.item, 1000)
    events = [{"user_id": "regular", "item_id": dataset.items.get_id(row)} for row in rows]
    server.http.post("/interactions", json=events).raise_for_status()
    paths = [f"/users/regular/recommendations?explain={value}" for value in ("false", "true")]
    plain, explained = compare_targets([(server.url, [path]) for path in paths], connections=1)
    print_row(
        "explain, for a user with 1,000 events",
        f"{explained}; plain {plain}; {plain.rate / explained.rate:.2f}× the time",
    )


def measure_during_training(pgcn: Installation, server: Any, dataset: Dataset) -> None:
    paths = sample_paths(dataset)
    idle = LoadResult.median([run_load(server.url, paths) for _ in range(3)])
    version = server.http.get("/readyz").json()["model_version"]
    server.http.post("/models")
    trainer = pgcn.start("trainer", cold_interval=0)
    loads = []
    while len(loads) < 200 and server.http.get("/readyz").json()["model_version"] == version:
        loads.append(run_load(server.url, paths))
    trainer.kill_with_children()
    assert len(loads) < 200, "no new model was published"
    worst = max(load.p99 for load in loads)
    print_row(
        "while training, through the swap",
        f"{LoadResult.median(loads)}, worst p99 in any 3 s {worst:.1f} ms; idle {idle}",
    )


def main(
    shops: list[str], database: Database = "sqlite", cache_directory: Path | None = None
) -> None:
    """A shop is a dataset's name, or the item count of a generated one.

    `cache_directory` keeps the trained SQLite stores for later runs.
    """
    for name in shops:
        if name.isdigit():
            dataset = generate_shop(100_000, int(name), 1_000_000 + int(name), seed=0)
        else:
            dataset = datasets.load_dataset(name)
        saved = cache_directory / name if cache_directory and database == "sqlite" else None
        with open_trained_store(database, dataset, saved) as (pgcn, store):
            server = serve_pgcn(pgcn)
            compare_with_peer(f"{name}, {database}", pgcn, server, dataset)
            if database == "sqlite":
                measure_memory(server)
                measure_recall(server, store, pgcn, dataset)
                measure_narrow_filter(server, store, dataset)
            if database == "sqlite" and not name.isdigit():
                measure_explanations(server, dataset)
                measure_long_history(server, dataset)
                measure_during_training(pgcn, server, dataset)


if __name__ == "__main__":
    typer.run(main)
