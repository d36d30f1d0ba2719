"""Reproduces the paper's experiments, and writes the tables and plot of docs/benchmarks/paper.md.

Each measurement is kept under benchmarks/results/paper, and only missing ones are run.
"""

from functools import cache, partial
from typing import Any

import typer

from benchmarks import methods
from benchmarks.comparison import Jobs, load_results, run_missing_jobs, run_peer
from benchmarks.datasets import load_task
from benchmarks.paper_design import (
    DATASETS,
    PUBLISHED,
    PUBLISHED_EPOCHS,
    RECIPES,
    SEEDS,
    VARIANTS,
    format_job_name,
)
from benchmarks.paper_report import write_report
from benchmarks.tasks import Result, Task
from benchmarks.timing import measure_step_seconds
from benchmarks.tuning import Fit, measure_method, tune_method
from pgcn.model.recipes import build_config
from pgcn.model.recipes.paper.hyperparameters import NEGATIVES_PER_EDGE

TIMED_STEPS = 5


def build_jobs() -> Jobs:
    jobs: Jobs = {}
    for seed in SEEDS:
        for dataset in DATASETS:
            fixed, tuned = partial(_run_fixed, dataset), partial(_run_tuned, dataset, seed)
            runs: Jobs = {
                "popular": partial(fixed, methods.fit_popularity),
                "als": partial(tuned, methods.fit_als, methods.ALS_GRID),
                "bpr": partial(tuned, methods.fit_bpr, methods.BPR_GRID),
                "live": partial(fixed, methods.fit_pgcn, seed=seed),
            }
            for name in ("fism", "nais"):
                runs[name] = partial(_run_recbole, dataset, name, seed)
            jobs |= {format_job_name(dataset, method, seed): run for method, run in runs.items()}
            for recipe in RECIPES:
                for changes in VARIANTS:
                    run = partial(fixed, methods.fit_pgcn, recipe=recipe, seed=seed, **changes)
                    jobs.setdefault(format_job_name(dataset, recipe, seed, changes), run)
    jobs["published-step-pgcn-a"] = partial(_time_published_step, "pgcn-a")
    jobs["published-pgcn-c"] = partial(
        _run_fixed,
        "ml-100k",
        methods.fit_pgcn,
        recipe="pgcn-c",
        epochs=PUBLISHED_EPOCHS,
        **PUBLISHED,
    )
    return jobs


def _time_published_step(recipe: str) -> Result:
    """For a run that would take hours: the time of a few steps, and how many make an epoch."""
    dataset = _load_task("ml-100k").training_set
    return {
        "seconds": measure_step_seconds(
            dataset, build_config(recipe=recipe, **PUBLISHED), TIMED_STEPS
        ),
        "steps_per_epoch": (1 + NEGATIVES_PER_EDGE)
        * len(dataset.events)
        // PUBLISHED["batch_size"],
    }


@cache
def _load_task(dataset: str) -> Task:
    return load_task(dataset, "sampled")


def _run_fixed(dataset: str, fit: Fit, **settings: Any) -> Result:
    return measure_method(_load_task(dataset), fit, **settings)


def _run_tuned(dataset: str, seed: int, fit: Fit, grid: list[Result]) -> Result:
    return tune_method(_load_task(dataset), fit, [settings | {"seed": seed} for settings in grid])


def _run_recbole(dataset: str, name: str, seed: int) -> Result:
    return run_peer("recbole", "item_similarity", _load_task(dataset), name, seed)


def main(only: str = "") -> None:
    """Run the missing jobs whose name matches the pattern ONLY."""
    run_missing_jobs("paper", build_jobs(), only)
    write_report(load_results("paper"))


if __name__ == "__main__":
    typer.run(main)
