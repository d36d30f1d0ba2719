"""Each user's last event, as papers test: `python -m benchmarks.last_event [--only PATTERN]`.

Rewrites that table of docs/benchmarks/quality.md.
"""

from functools import partial

import typer

from benchmarks import methods
from benchmarks.comparison import (
    Jobs,
    format_comparison,
    format_table,
    publish_results,
    replace_doc_sections,
    run_missing_jobs,
    run_peer,
)
from benchmarks.datasets import load_task
from benchmarks.tasks import Result, get_views
from benchmarks.tuning import Fit, measure_method, tune_method

TASKS = {
    "ml-100k": "last",
    "ml-1m": "last",
    "beauty": "live",
    "retailrocket": "last",
    "online-retail": "last",
    "movietweetings-100k": "last",
    "lastfm": "last",
}
LABELS = {
    "popular": "popular",
    "own": "own, then following",
    "als": "ALS",
    "bpr": "BPR",
    "ease": "EASE",
    "sasrec": "SASRec",
    "pgcn": "pgcn",
}
SASREC_SETS, SASREC_SECONDS = ("ml-100k", "beauty"), 900


def build_jobs() -> Jobs:
    jobs: Jobs = {}
    for dataset, split in TASKS.items():
        fixed, tuned = partial(_run_fixed, dataset, split), partial(_run_tuned, dataset, split)
        runs: Jobs = {
            "popular": partial(fixed, methods.fit_popularity),
            "own": partial(fixed, methods.fit_history_baseline),
            "als": partial(tuned, methods.fit_als, methods.ALS_GRID),
            "bpr": partial(tuned, methods.fit_bpr, methods.BPR_GRID),
            "ease": partial(_run_rectools, dataset, split, "ease"),
            "pgcn": partial(fixed, methods.fit_pgcn),
        }
        if dataset in SASREC_SETS:
            runs["sasrec"] = partial(_run_rectools, dataset, split, "sasrec", SASREC_SECONDS)
        jobs |= {f"{dataset}-{method}": run for method, run in runs.items()}
    return jobs


def _run_fixed(dataset: str, split: str, fit: Fit) -> Result:
    return measure_method(load_task(dataset, split), fit)


def _run_tuned(dataset: str, split: str, fit: Fit, grid: list[Result]) -> Result:
    return tune_method(load_task(dataset, split), fit, grid)


def _run_rectools(dataset: str, split: str, script: str, *arguments: object) -> Result:
    return run_peer("rectools", script, load_task(dataset, split), *arguments)


def write_table(results: dict[str, Result]) -> None:
    rows = []
    for dataset, split in TASKS.items():
        for view in get_views(dataset, split):
            note = "fresh event" if split == "live" else view
            row_results = [results.get(f"{dataset}-{method}", {}).get(view) for method in LABELS]
            rows.append(
                [
                    dataset if note == "new" else f"{dataset}, {note}",
                    *format_comparison(row_results),
                ]
            )
    replace_doc_sections(
        "quality.md", {"last event": format_table(["NDCG@10", *LABELS.values()], rows)}
    )


def main(only: str = "", again: bool = False) -> None:
    """Run the jobs whose name matches the pattern ONLY, except those already run here."""
    run_missing_jobs("last_event", build_jobs(), only, again)
    write_table(publish_results("last_event"))


if __name__ == "__main__":
    typer.run(main)
