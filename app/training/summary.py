"""Summaries of the runs and the serving model, for the API, the dashboard and the CLI."""

from datetime import datetime
from typing import Any

from pydantic import BaseModel, Field
from sqlalchemy import Connection

from pgcn import times
from pgcn.settings import Settings
from pgcn.store import registry, trainers
from pgcn.store.dialects import get_dialect
from pgcn.store.registry import RunRecord, RunStatus
from pgcn.store.state import read_state
from pgcn.training import schedule
from pgcn.training.quality import parse_quality


class RunSummary(BaseModel):
    version: int
    status: RunStatus
    recipe: str
    started_at: datetime
    finished_at: datetime | None
    progress: float = Field(description="From 0 to 1.")
    reason: str | None = Field(description="Why the run published nothing.")
    metrics: dict[str, Any] | None = Field(description="Measured on held-out events.")


class RegistrySummary(BaseModel):
    serving_version: int | None
    pinned_version: int | None
    reason: str | None = Field(description="Why no model is serving.")
    next_run_at: datetime | None = Field(description="Null during a run, or with nothing new.")
    trainers: int = Field(description="How many are alive. With none, only `pgcn train` trains.")
    models: list[RunSummary] = Field(description="Newest first.")


def summarize_registry(
    connection: Connection, settings: Settings, serving_version: int | None
) -> RegistrySummary:
    """Return the runs, the live trainer count and the next run time."""
    runs = _list_runs_with_live_status(connection)
    state = read_state(connection)
    due_at = schedule.get_next_run_time(connection, settings)
    return RegistrySummary(
        serving_version=serving_version,
        pinned_version=state.pinned_version,
        reason=None if serving_version else _explain_missing_model(runs, state.last_event > 0),
        next_run_at=None if due_at is None else times.to_datetime(max(due_at, times.now())),
        trainers=len(trainers.list_live_trainers(connection)),
        models=[RunSummary.model_validate(_convert_timestamps(run)) for run in runs],
    )


def describe_run(run: RunRecord) -> str:
    """Return a one-line description of a published run."""
    metrics = run.metrics or {}
    seconds = ((run.finished_at or 0) - run.started_at) / times.SECOND
    line = (
        f"Published model {run.version} ({run.recipe}, {'warm' if metrics['warm'] else 'cold'}): "
        f"{metrics['events']:,} events in {seconds:.1f} s"
    )
    model_ndcg, popularity_ndcg, cases = parse_quality(metrics).format_summary()
    return (
        f"{line}; NDCG@10 {model_ndcg}, popularity {popularity_ndcg}, on {cases} cases"
        if cases
        else line
    )


def _list_runs_with_live_status(connection: Connection) -> list[RunRecord]:
    """List the runs, showing a running one as interrupted if no process holds the training lock."""
    runs = registry.list_runs(connection)
    if not runs or runs[0].status != RunStatus.RUNNING:
        return runs
    if get_dialect(connection).is_training(connection):
        return runs
    # Read again: it may have finished normally since the first read.
    abandoned = runs[0].version, RunStatus.RUNNING
    return [
        run._replace(status=RunStatus.INTERRUPTED, reason=registry.ABANDONED_REASON)
        if (run.version, run.status) == abandoned
        else run
        for run in registry.list_runs(connection)
    ]


def _convert_timestamps(run: RunRecord) -> dict[str, Any]:
    timestamps = {"started_at": run.started_at, "finished_at": run.finished_at}
    return run._asdict() | {
        name: timestamp and times.to_datetime(timestamp) for name, timestamp in timestamps.items()
    }


def _explain_missing_model(runs: list[RunRecord], has_events: bool) -> str:
    if not runs:
        return "no trainer has run yet" if has_events else "there are no events yet"
    if runs[0].status == RunStatus.RUNNING:
        return "the first model is training"
    return runs[0].reason or "the published model is still loading, or cannot be read"
