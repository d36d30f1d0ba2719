"""`pgcn export recommendations` against implicit's: python -m benchmarks.exporting ITEMS..."""

import numpy as np
import typer
from implicit.cpu.als import AlternatingLeastSquares
from threadpoolctl import threadpool_limits

from benchmarks.matrices import build_seen_matrix
from benchmarks.stores import insert_events, open_empty_store
from benchmarks.timing import measure_command, measure_seconds
from benchmarks.wrk import ON_SERVER_CORE
from pgcn.model.data.synthetic import generate_shop
from pgcn.serving.snapshot_cache import SnapshotCache
from tests.processes import PGCN

EVENTS_PER_USER = 20


def compare_exports(users: int, items: int) -> None:
    log = generate_shop(users, items, users * EVENTS_PER_USER)
    with open_empty_store("sqlite") as (pgcn, store):
        insert_events(store, log)
        pgcn.run("train", epochs=1)
        _, model = SnapshotCache(store, pgcn.directory / "cache").open_serving()
        command = [*ON_SERVER_CORE, PGCN, "export", "recommendations", "top.parquet"]
        ours = measure_command(pgcn, command).seconds

    item_count, width = model.item_vectors.shape
    seen = build_seen_matrix(log.events, items)
    seen = seen[:, seen.getnnz(axis=0) > 0]
    with threadpool_limits(1):
        peer = AlternatingLeastSquares(width, num_threads=1)
        peer.item_factors = np.array(model.item_vectors)
        peer.user_factors = np.random.default_rng(0).standard_normal((users, width), np.float32)
        theirs = measure_seconds(lambda: peer.recommend(np.arange(users), seen, N=10))
    search = "shortlist index" if model.index else "exact"
    print(f"| {item_count:,} | {search} | {ours:.1f} s | {theirs:.1f} s | {theirs / ours:.2f}× |")


def main(items: list[int], users: int = 100_000) -> None:
    for count in items:
        compare_exports(users, count)


if __name__ == "__main__":
    typer.run(main)
