"""The library's speed: `python -m benchmarks.library DATASET`."""

from itertools import cycle

import typer
from threadpoolctl import threadpool_limits

import pgcn
from benchmarks.datasets import get_events_path
from benchmarks.timing import measure_seconds


def main(dataset: str) -> None:
    path = get_events_path(dataset)
    model = pgcn.fit(path, progress=False)
    user_ids = model.recommend_all(1, progress=False)["user_id"].to_pylist()
    users = cycle(user_ids)
    with threadpool_limits(1):
        single = measure_seconds(lambda: model.recommend(next(users)), times=2000)
        batch = measure_seconds(lambda: model.recommend_all(progress=False), times=3)
    print(f"| recommend | {1e3 * single:.2f} ms |")
    print(f"| recommend_all | {1e6 * batch / len(user_ids):.0f} µs a user |", flush=True)
    print(f"| evaluate | {measure_seconds(lambda: pgcn.evaluate(path, progress=False)):.0f} s |")


if __name__ == "__main__":
    typer.run(main)
