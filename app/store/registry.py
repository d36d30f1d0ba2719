"""The model registry: training runs, and which of their models is served."""

from enum import StrEnum
from typing import Any, NamedTuple

from sqlalchemy import Connection, delete, insert, select, update

from pgcn import times
from pgcn.errors import Conflict, NotFound
from pgcn.store.schema import runs, state
from pgcn.store.state import increment_counter, read_state, set_state

MAX_RUN_RECORDS = 100
ABANDONED_REASON = "the training process was killed or lost its lock"


class RunStatus(StrEnum):
    RUNNING = "running"
    WAITING = "waiting"  # not enough events to train on
    PUBLISHED = "published"
    RETIRED = "retired"  # once published; its snapshot has been pruned
    REJECTED = "rejected"  # by validation on held-out events
    FAILED = "failed"
    INTERRUPTED = "interrupted"  # its process died, or lost the lock


class RunRecord(NamedTuple):
    version: int
    status: str
    recipe: str
    inputs: str  # equal for two runs only if their data and settings were
    last_event: int
    events: int
    started_at: int
    finished_at: int | None
    cold_at: int | None  # when the cold run that this one descends from finished
    progress: float
    reason: str | None
    metrics: dict[str, Any] | None
    digest: str | None  # SHA-256 of the snapshot
    window_end: int | None  # the day from which its training window was counted back
    outdated: bool  # it was trained on an import that has since been undone


_SERVABLE = (
    select(runs.c.version, runs.c.digest)
    .where(runs.c.status == RunStatus.PUBLISHED)
    .order_by(
        runs.c.version.is_distinct_from(select(state.c.pinned_version).scalar_subquery()),
        runs.c.version.desc(),
    )
)


def list_runs(connection: Connection, limit: int | None = None) -> list[RunRecord]:
    """Return up to `limit` runs, newest first."""
    query = select(runs).order_by(runs.c.version.desc()).limit(limit)
    return [RunRecord(*row) for row in connection.execute(query)]


def get_last_published(connection: Connection) -> RunRecord | None:
    """Return the newest published run, if any."""
    query = select(runs).where(runs.c.status == RunStatus.PUBLISHED).order_by(runs.c.version.desc())
    row = connection.execute(query.limit(1)).first()
    return RunRecord(*row) if row else None


def list_servable(connection: Connection) -> list[tuple[int, str]]:
    """Return (version, digest) of each published model: the pinned one first, then the newest."""
    return [(version, digest) for version, digest in connection.execute(_SERVABLE)]


def begin_run(
    connection: Connection, recipe: str, inputs: str, last_event: int, events: int
) -> int:
    """Record a new run and return its version.

    The caller must hold the training lock, so any other running run is marked as interrupted.
    """
    close_abandoned(connection)
    set_state(connection, run_requested=False)
    fields = {
        "status": RunStatus.RUNNING,
        "recipe": recipe,
        "inputs": inputs,
        "last_event": last_event,
        "events": events,
        "started_at": times.now(),
        "finished_at": None,
        "progress": 0,
        "reason": None,
        "outdated": False,
    }
    # Reuse the version of a waiting run, so that the first model is version 1.
    resume = update(runs).where(runs.c.status == RunStatus.WAITING).values(fields)
    if version := connection.scalar(resume.returning(runs.c.version)):
        return int(version)
    create = insert(runs).values(fields)
    return int(connection.execute(create.returning(runs.c.version)).scalar_one())


def close_abandoned(connection: Connection) -> None:
    """Mark all running runs as interrupted. The caller must hold the training lock."""
    running = select(runs.c.version).where(runs.c.status == RunStatus.RUNNING)
    for version in connection.scalars(running).all():
        finish_run(connection, version, RunStatus.INTERRUPTED, reason=ABANDONED_REASON)


def update_run(connection: Connection, version: int, **fields: object) -> bool:
    """Compare and swap: set `fields` if the run is still running, and return whether it was."""
    still_running = (runs.c.version == version) & (runs.c.status == RunStatus.RUNNING)
    return connection.execute(update(runs).where(still_running).values(fields)).rowcount == 1


def finish_run(connection: Connection, version: int, status: RunStatus, **fields: object) -> bool:
    """Like `update_run`, with a final `status`. Failures increment `failed_runs`."""
    finished = update_run(connection, version, status=status, finished_at=times.now(), **fields)
    if finished and status not in (RunStatus.PUBLISHED, RunStatus.WAITING):
        increment_counter(connection, "failed_runs")
    return finished


def mark_outdated(connection: Connection, after_event: int) -> None:
    """Mark the runs that read any event with an id above `after_event`."""
    connection.execute(update(runs).where(runs.c.last_event > after_event).values(outdated=True))


def retire_outdated(connection: Connection) -> None:
    """Retire the outdated models, except a pinned one. For when no replacement can be trained."""
    unpinned = runs.c.version != (read_state(connection).pinned_version or 0)
    outdated = update(runs).where(runs.c.status == RunStatus.PUBLISHED, runs.c.outdated, unpinned)
    connection.execute(outdated.values(status=RunStatus.RETIRED))


def request_run(connection: Connection) -> None:
    """Make the next run due immediately."""
    set_state(connection, run_requested=True)


def pin_version(connection: Connection, version: int) -> None:
    """Serve `version` instead of the newest model. It must be published."""
    status = connection.scalar(select(runs.c.status).where(runs.c.version == version))
    if status is None:
        raise NotFound(f"there is no model version {version}")
    if status != RunStatus.PUBLISHED:
        raise Conflict(f"version {version} is {status}: only a published model can be pinned")
    set_state(connection, pinned_version=version)


def unpin_version(connection: Connection, version: int | None = None) -> None:
    """Serve the newest model again. Raises `Conflict` if `version` is not the pinned one."""
    pinned = read_state(connection).pinned_version
    if None not in (version, pinned) and version != pinned:
        raise Conflict(f"the pinned version is {pinned}, not {version}")
    set_state(connection, pinned_version=None)


def retire_old(connection: Connection, keep_models: int) -> None:
    """Retire all but the newest `keep_models` and the pinned model, and delete old run records."""
    pinned = read_state(connection).pinned_version
    published = sorted((version for version, _ in list_servable(connection)), reverse=True)
    old = [version for version in published[keep_models:] if version != pinned]
    connection.execute(update(runs).where(runs.c.version.in_(old)).values(status=RunStatus.RETIRED))
    recent = select(runs.c.version).order_by(runs.c.version.desc()).limit(MAX_RUN_RECORDS)
    connection.execute(
        delete(runs).where(runs.c.version.not_in(recent), runs.c.status != RunStatus.PUBLISHED)
    )
