"""`pgcn evaluate`."""

import json
from typing import TYPE_CHECKING, Annotated

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from pgcn.cli.common import open_store
from pgcn.cli.train import RecipeOption
from pgcn.model.evaluation.splits import SplitName
from pgcn.progress import show_progress
from pgcn.settings import load_settings
from pgcn.training.resources import configure_training_process

if TYPE_CHECKING:
    from pgcn.model.evaluation.metrics import Metrics
    from pgcn.model.evaluation.report import EvaluationReport, Group

SPLIT_HELP = (
    "Replay the newest tenth of the log in order of time (the default). Or hide each user's last "
    "event (the default with --negatives), their last basket, or the newest tenth all at once."
)
TITLES: dict[Group, str] = {
    "unseen": "Seen items removed",
    "all": "Seen items allowed: all hidden events",
    "repeat": "Seen items allowed: repeats alone",
    "new": "Seen items allowed: new items alone",
}


def evaluate(
    recipe: RecipeOption = None,
    split: Annotated[SplitName | None, typer.Option(help=SPLIT_HELP)] = None,
    negatives: Annotated[
        int | None,
        typer.Option(min=1, help="Rank among this many sampled unseen items, not the catalogue."),
    ] = None,
    k: Annotated[
        list[int] | None,
        typer.Option("--k", "-k", min=1, help="A list length; repeatable. 5, 10 and 20 if unset."),
    ] = None,
    repeats: Annotated[
        bool, typer.Option("--repeats", help="Allow seen items in the headline figures.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Train on part of the store, and report how well the rest is predicted. Publishes nothing."""
    settings = load_settings(recipe=recipe)
    configure_training_process()
    from pgcn.model.evaluation.report import DEFAULT_KS
    from pgcn.model.training.offline_evaluation import evaluate_recipe
    from pgcn.training.window import load_training_dataset

    dataset = load_training_dataset(open_store(settings), settings).log
    with show_progress("Evaluating") as progress_bar:
        report = evaluate_recipe(
            dataset,
            settings.build_training_config(),
            split=split,
            negatives=negatives,
            ks=k or DEFAULT_KS,
            repeats=repeats,
            on_progress=progress_bar.set_completed,
        )
    if as_json:
        print(json.dumps(report.as_json(), indent=2))
    else:
        _print_tables(report)


def _print_tables(report: EvaluationReport) -> None:
    groups = report.methods[report.recipe]
    displayed_groups = (
        list(groups) if "repeat" in groups or report.split == "replay" else [report.headline_group]
    )
    console = Console(highlight=False)
    for group in sorted(displayed_groups, key=lambda group: group != report.headline_group):
        counts = f"{groups[group].case_count:,} cases of {groups[group].user_count:,} users"
        console.print(f"{TITLES[group]} ({counts})", style="bold")
        console.print(
            _build_table({name: by_group[group] for name, by_group in report.methods.items()})
        )
    console.print(f"Δ is {report.recipe} minus that column, paired by case.")
    console.print("± is a 95% confidence interval over users.")


def _build_table(columns: dict[str, Metrics]) -> Table:
    table = Table("", *columns, box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False)
    method_metrics = list(columns.values())
    for metric, by_method in (
        ("HR", [metrics.hit_rate for metrics in method_metrics]),
        ("NDCG", [metrics.ndcg for metrics in method_metrics]),
    ):
        for k in by_method[0]:
            cells = (f"{by_k[k].mean:.4f} ±{by_k[k].margin:.4f}" for by_k in by_method)
            table.add_row(f"{metric}@{k}", *cells)
    if method_metrics[0].coverage is not None:
        table.add_row("coverage", *(f"{metrics.coverage:.1%}" for metrics in method_metrics))
    table.add_section()
    baseline_differences = [metrics.differences for metrics in method_metrics[1:]]
    for name in baseline_differences[0]:
        estimates = (differences[name] for differences in baseline_differences)
        cells = (f"{estimate.mean:+.4f} ±{estimate.margin:.4f}" for estimate in estimates)
        table.add_row(f"Δ {name.upper()}", "", *cells)
    return table
