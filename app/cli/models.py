"""`pgcn models`: list versions, and roll back."""

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from pgcn.cli.common import open_store
from pgcn.settings import load_settings
from pgcn.store import registry
from pgcn.training.quality import parse_quality
from pgcn.training.summary import summarize_registry

models = typer.Typer(help="List the models and runs, or choose which one serves.")


@models.callback(invoke_without_command=True)
def list_models(context: typer.Context) -> None:
    if context.invoked_subcommand:
        return
    settings = load_settings()
    with open_store(settings).read() as connection:
        serving_version = next((version for version, _ in registry.list_servable(connection)), None)
        summary = summarize_registry(connection, settings, serving_version)
    if summary.reason:
        print(f"No model is serving: {summary.reason}")
    if not summary.models:
        return
    status_by_version = {serving_version: "serving", summary.pinned_version: "pinned"}
    table = Table(
        "version",
        "status",
        "recipe",
        "started (UTC)",
        "NDCG@10",
        "popular",
        "cases",
        "reason",
        box=None,
    )
    for run in summary.models:
        table.add_row(
            str(run.version),
            status_by_version.get(run.version, run.status),
            run.recipe,
            f"{run.started_at:%Y-%m-%d %H:%M}",
            *parse_quality(run.metrics).format_summary(),
            Text(run.reason or ""),
        )
    Console().print(table)


@models.command()
def pin(version: int = typer.Argument(max=2**62, min=0)) -> None:
    """Serve this version until it is unpinned."""
    with open_store(load_settings()).write() as connection:
        registry.pin_version(connection, version)
    print(f"Pinned model {version}")


@models.command()
def unpin() -> None:
    """Serve the newest model again."""
    with open_store(load_settings()).write() as connection:
        registry.unpin_version(connection)
    print("The newest model serves")
