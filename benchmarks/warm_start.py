"""Warm runs against cold ones: python -m benchmarks.warm_start NAME

NAME is a data set, or `generated`. Since the starting model, 1% of the events are new: the latest
few of random users.
"""

import time
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import typer

from benchmarks.datasets import infer_feedback_config, load_dataset
from pgcn.model.arrays import Array
from pgcn.model.data.dataset import Dataset
from pgcn.model.data.sequences import Sequences
from pgcn.model.data.snapshot import Snapshot
from pgcn.model.data.synthetic import generate_shop
from pgcn.model.evaluation.pipeline_recommender import SplitRanker
from pgcn.model.evaluation.splits import Cases, leave_last_out, mask_positive_events
from pgcn.model.recipes import build_config
from pgcn.model.recipes.contract import WarmStart
from pgcn.model.training.run import train_model

NEW_SHARE = 0.01
NEW_PER_USER = 5


class TimedRun(NamedTuple):
    snapshot: Snapshot
    ranker: SplitRanker
    seconds: float

    def format_ndcg(self, cases: Cases) -> str:
        outcomes = self.ranker.rank(cases).to_outcomes(10)
        return f"{outcomes.estimate_ndcg(10, 'per_user').mean:.4f}"


def run_training(
    dataset: Dataset, selection: Array | slice, start: WarmStart | None = None
) -> TimedRun:
    dataset, started = replace(dataset, events=dataset.events.take(selection)), time.perf_counter()
    trained = train_model(dataset, build_config(), start)
    seconds = time.perf_counter() - started
    ranker = SplitRanker(trained.load_model(), dataset, infer_feedback_config(dataset))
    return TimedRun(trained.snapshot, ranker, seconds)


def compare_warm_and_cold(dataset: Dataset) -> None:
    feedback_config = infer_feedback_config(dataset)
    is_positive = mask_positive_events(dataset, feedback_config)
    split = leave_last_out(dataset.events, is_positive, max_users=25_000)
    dataset = replace(dataset, events=dataset.events.take(split.is_training))
    sequences = Sequences.from_events(dataset.events, len(dataset.items), feedback_config)
    latest = np.flatnonzero(sequences.ages() < NEW_PER_USER)
    user_order = np.random.default_rng(0).permutation(sequences.user_count)[sequences.user[latest]]
    new = latest[np.argsort(user_order, kind="stable")[: round(NEW_SHARE * len(sequences))]]
    is_new = np.zeros(len(dataset.events), bool)
    is_new[sequences.event[new]] = True
    insertion_order = np.argsort(is_new, kind="stable")

    earlier = run_training(dataset, ~is_new)
    runs = {
        "starting model": earlier,
        "warm": run_training(
            dataset, insertion_order, WarmStart(earlier.snapshot, int((~is_new).sum()))
        ),
        "cold": run_training(dataset, insertion_order),
    }
    active = split.cases.take(np.isin(split.cases.user, sequences.user[new]))
    print("| run | seconds | NDCG@10 | for users with new events |\n|---|--:|--:|--:|")
    for name, run in runs.items():
        ndcg_cells = f"{run.format_ndcg(split.cases)} | {run.format_ndcg(active)}"
        print(f"| {name} | {run.seconds:.1f} | {ndcg_cells} |")


def main(name: str) -> None:
    is_generated = name == "generated"
    compare_warm_and_cold(
        generate_shop(100_000, 10_000, 1_000_000) if is_generated else load_dataset(name)
    )


if __name__ == "__main__":
    typer.run(main)
