"""The tables and the plot of docs/benchmarks/paper.md, from whichever measurements there are."""

from collections.abc import Iterable
from itertools import product

import numpy as np
from matplotlib.figure import Figure

from benchmarks.comparison import DOCS, MISSING, format_metric, format_table, replace_doc_sections
from benchmarks.paper_design import (
    DATASETS,
    FILTER_SIZES,
    GRAPHS,
    LAYERS,
    RECIPES,
    SEEDS,
    Changes,
    format_job_name,
)
from benchmarks.tasks import Result

LABELS = {
    "popular": "popular",
    "bpr": "BPR",
    "als": "ALS",
    "fism": "FISM",
    "nais": "NAIS",
    "pgcn-c": "PGCN-C",
    "pgcn-a": "PGCN-A",
    "live": "`live`",
}
METRICS = ("hr@10", "ndcg@10")


class SeedResults:
    def __init__(self, results: dict[str, Result]) -> None:
        self.results = results

    def get_values(
        self, dataset: str, method: str, key: str, changes: Changes | None = None, view: str = "all"
    ) -> list[float]:
        """One per seed that has been run."""
        names = (format_job_name(dataset, method, seed, changes) for seed in SEEDS)
        return [self.results[name][view][key] for name in names if name in self.results]


def write_report(results: dict[str, Result]) -> None:
    runs = SeedResults(results)
    depths = {f"layers: {count}": changes for count, changes in LAYERS.items()}
    sizes = {f"filter size: {size}": changes for size, changes in FILTER_SIZES.items()}
    sections = {
        "methods": "\n\n".join(_format_methods(runs, dataset) for dataset in DATASETS),
        "graphs": _format_variants(runs, GRAPHS),
        "shapes": _format_variants(runs, depths | sizes),
        "published": _format_published(runs),
    }
    replace_doc_sections("paper.md", sections)
    _write_plot(runs)


def _format_methods(runs: SeedResults, dataset: str) -> str:
    with_repeats = dataset != "ml-100k"
    rows = []
    for method, label in LABELS.items():
        cells = [
            _format_mean_and_std(runs.get_values(dataset, method, metric)) for metric in METRICS
        ]
        if with_repeats:
            cells.append(
                _format_mean_and_std(runs.get_values(dataset, method, "hr@10", view="new"))
            )
        seconds = runs.get_values(dataset, method, "cpu_seconds")
        rows.append([label, *cells, f"{np.mean(seconds):.1f}" if seconds else MISSING])
    extra_header = ["HR@10, new items alone"] if with_repeats else []
    return format_table([dataset, "HR@10", "NDCG@10", *extra_header, "Seconds"], rows)


def _format_variants(runs: SeedResults, variants: dict[str, Changes]) -> str:
    columns = list(product(DATASETS, RECIPES))

    def format_cell(dataset: str, recipe: str, changes: Changes) -> str:
        hit_rates, ndcgs = (runs.get_values(dataset, recipe, key, changes) for key in METRICS)
        return (
            f"{_format_mean_and_std(hit_rates)} / {format_metric(float(np.mean(ndcgs)))}"
            if ndcgs
            else MISSING
        )

    return format_table(
        ["HR@10 / NDCG@10", *(f"{dataset}, {LABELS[recipe]}" for dataset, recipe in columns)],
        (
            [name, *(format_cell(*column, changes) for column in columns)]
            for name, changes in variants.items()
        ),
    )


def _format_published(runs: SeedResults) -> str:
    def format_run(metrics: Result) -> str:
        return f"HR@10 {format_metric(metrics['hr@10'])} after {metrics['cpu_seconds']:.0f} s"

    published = dict.fromkeys(RECIPES, MISSING)
    if full_run := runs.results.get("published-pgcn-c"):
        published["pgcn-c"] = f"{format_run(full_run['all'])}, stopped there"
    if step := runs.results.get("published-step-pgcn-a"):
        epoch = step["seconds"] * step["steps_per_epoch"]
        published["pgcn-a"] = f"{step['seconds']:.1f} s a step, so {epoch:.0f} s an epoch"
    rows = []
    for recipe in RECIPES:
        defaults = runs.results.get(format_job_name("ml-100k", recipe, seed=0))
        rows.append(
            [
                LABELS[recipe],
                format_run(defaults["all"]) if defaults else MISSING,
                published[recipe],
            ]
        )
    return format_table(["ml-100k, one seed", "Defaults", "As published"], rows)


def _format_mean_and_std(values: list[float]) -> str:
    """The mean and the standard deviation over seeds; a count where seeds are missing."""
    if not values:
        return MISSING
    text = format_metric(float(np.mean(values)))
    if len(values) > 1:
        text += f" ±{format_metric(float(np.std(values, ddof=1)))}"
    return text if len(values) == len(SEEDS) else f"{text} ({len(values)} of {len(SEEDS)} seeds)"


def _write_plot(runs: SeedResults) -> None:
    figure = Figure(figsize=(11, 5.5), layout="constrained")
    questions = {
        "graphs": {changes.get("graphs", "RIU"): changes for changes in GRAPHS.values()},
        "layers": LAYERS,
        "filter size": FILTER_SIZES,
    }
    panels = figure.subplots(len(DATASETS), len(questions), sharey="row")
    for dataset, row in zip(DATASETS, panels, strict=True):
        for (question, variants), axes in zip(questions.items(), row, strict=True):
            for recipe in RECIPES:
                seeds = [
                    runs.get_values(dataset, recipe, "hr@10", each) for each in variants.values()
                ]
                means, deviations = _compute_means_and_deviations(seeds)
                names = [str(name) for name in variants]
                axes.errorbar(names, means, deviations, fmt="o-", capsize=3, label=LABELS[recipe])
            axes.set_xlabel(question)
            axes.build_grid(alpha=0.3)
        row[0].set_ylabel(f"HR@10, {dataset}")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=2)
    figure.savefig(DOCS / "paper.png", dpi=90)


def _compute_means_and_deviations(groups: Iterable[list[float]]) -> np.ndarray:
    return np.transpose(
        [(np.mean(each or np.nan), np.std(each, ddof=1) if each[1:] else 0) for each in groups]
    )
