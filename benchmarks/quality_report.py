"""The replay's tables, with pgcn's paired differences from its peers."""

from collections.abc import Iterator
from dataclasses import asdict
from itertools import product
from statistics import fmean

import numpy as np

from benchmarks.comparison import MISSING, format_comparison, format_metric, format_table
from benchmarks.replay_peers import LIST_LABELS
from benchmarks.tasks import Result
from pgcn.model.evaluation.metrics import estimate_mean

DATASETS = ("deskdrop", "online-retail", "movietweetings-100k", "journey", "ml-100k", "trivago")
LABELS = {
    "popular": "recent popularity",
    "own": "own items",
    "als": "ALS",
    "ease": "EASE",
    "sasrec": "SASRec",
    "two-stage": "two-stage",
    "pgcn": "pgcn",
}

Row = dict[str, Result]
"""The figures of one data set and kind of list, by method."""


def summarize_results(results: dict[str, Result]) -> dict[str, Result]:
    """Drop the per-case outcomes, and give pgcn its paired difference from each peer."""
    summaries = {
        job: {kind: _drop_cases(figures) for kind, figures in result.items()}
        for job, result in results.items()
    }
    for (dataset_name, kind), row in _group_rows(results).items():
        if ours := row.pop("pgcn", None):
            summaries[f"{dataset_name}-pgcn"][kind]["differences"] = {
                peer: _estimate_difference(ours["cases"], theirs["cases"], f"{dataset_name}-{peer}")
                for peer, theirs in row.items()
            }
    return summaries


def _drop_cases(figures: Result) -> Result:
    return {name: value for name, value in figures.items() if name != "cases"}


def _estimate_difference(ours: Result, theirs: Result, job: str) -> Result:
    if ours["user"] != theirs["user"]:
        raise SystemExit(f"{job} and pgcn have different cases. Rerun the older with --again.")
    differences = np.subtract(ours["ndcg@10"], theirs["ndcg@10"])
    estimate = estimate_mean(differences, np.array(ours["user"]), "per_case")
    return {name: round(value, 5) for name, value in asdict(estimate).items()}


def _group_rows(results: dict[str, Result]) -> dict[tuple[str, str], Row]:
    return {
        (dataset_name, kind): {
            method: results[job][kind]
            for method in LABELS
            if (job := f"{dataset_name}-{method}") in results
        }
        for dataset_name, kind in product(DATASETS, LIST_LABELS.values())
    }


def format_sections(figures: dict[str, Result]) -> dict[str, str]:
    """Format the results of `summarize_results` as the sections of docs/benchmarks/quality.md."""
    rows = {", ".join(key): row for key, row in _group_rows(figures).items()}
    table = format_table(
        ["NDCG@10", *LABELS.values(), "pgcn − best peer"],
        (
            [name, *format_comparison(list(map(row.get, LABELS))), _format_best_difference(row)]
            for name, row in rows.items()
        ),
    )
    return {
        "replay": f"{table}\n\n{_describe_mean_lead(figures)}",
        "losses": "\n".join(_list_losses(rows))
        or "None of the peers that were run is ahead in any row.",
    }


def _get_differences(row: Row) -> dict[str, Result]:
    return row.get("pgcn", {}).get("differences", {})


def _format_best_difference(row: Row) -> str:
    differences = _get_differences(row).values()
    if not differences:
        return MISSING
    return _format_difference(min(differences, key=lambda difference: difference["mean"]))


def _format_difference(difference: Result) -> str:
    sign = "−" if difference["mean"] < 0 else "+"
    mean, margin = (format_metric(abs(difference[name]), 4) for name in ("mean", "margin"))
    return f"{sign}{mean} ±{margin}"


def _describe_mean_lead(figures: dict[str, Result]) -> str:
    leads: dict[str, list[float]] = {}
    for (_, kind), row in _group_rows(figures).items():
        if difference := _get_differences(row).get("two-stage"):
            leads.setdefault(kind, []).append(difference["mean"] / row["two-stage"]["ndcg@10"])
    if not leads:
        return "pgcn has not been run beside the two-stage peer."
    means = " and ".join(f"{fmean(values):+.1%} on **{kind}**" for kind, values in leads.items())
    return (
        f"Averaged over {len(leads['new'])} logs, pgcn's lead over the two-stage peer is {means}."
    )


def _list_losses(rows: dict[str, Row]) -> Iterator[str]:
    for name, row in rows.items():
        if not _get_differences(row):
            yield f"- {name}: pgcn has not been run beside a peer."
        for peer, difference in _get_differences(row).items():
            if difference["mean"] < 0:
                is_significant = -difference["mean"] > difference["margin"]
                verdict = "significant" if is_significant else "not significant"
                interval = _format_difference(difference)
                yield f"- {name}: pgcn − {LABELS[peer]} is {interval}, {verdict}."
