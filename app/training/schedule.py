"""When the next run is due."""

import hashlib

from sqlalchemy import Connection

from pgcn import times
from pgcn.settings import Settings
from pgcn.store import registry, trainers
from pgcn.store.registry import RunRecord, RunStatus
from pgcn.store.state import StoreState, read_state

# Growth by this fraction starts a run early, since a new store changes quickly.
_URGENT_GROWTH_FRACTION = 0.1
_MIN_RUN_GAP = 2 * times.SECOND
_MANUAL_RUN_MARKER = "by hand"  # stored in `runs.inputs` in place of the settings digest


def compute_settings_digest(settings: Settings) -> str:
    """Return a digest of the settings that affect training."""
    serialized = (
        f"{settings.build_training_config().model_dump_json()} {settings.training_window_days}"
    )
    return hashlib.sha256(serialized.encode()).hexdigest()[:16]


def compute_fingerprint(state: StoreState, settings: Settings, is_manual: bool = False) -> str:
    """Return a string that changes whenever a run would read different data or settings.

    Ids commit in order and are never reused, and `edits` counts every other change. A manual run's
    settings are omitted, so that the trainer does not replace its model before the data changes.
    """
    digest = _MANUAL_RUN_MARKER if is_manual else compute_settings_digest(settings)
    return f"{state.last_event}/{state.edits}/{digest}"


def get_next_run_time(connection: Connection, settings: Settings) -> int | None:
    """Return when the next run is due, or None during a run or if its inputs are unchanged."""
    state = read_state(connection)
    last, before_last, *_ = [*registry.list_runs(connection, 2), None, None]
    if last and last.status == RunStatus.RUNNING:
        return None
    if state.run_requested:
        return 0
    if last is None:
        return 0 if state.last_event else None

    ended_at = last.finished_at or last.started_at
    after_interval = ended_at + round(settings.train_interval * times.SECOND)
    early_run_at = min(after_interval, ended_at + max(_MIN_RUN_GAP, ended_at - last.started_at))
    if _has_failed(last):
        # Retry once quickly. After two failures, wait the full interval to avoid a crash loop.
        return (
            after_interval
            if _has_failed(before_last)
            else min(early_run_at, ended_at + _MIN_RUN_GAP)
        )
    last_data, _, last_digest = last.inputs.rpartition("/")
    has_new_settings = last_digest not in (
        _MANUAL_RUN_MARKER,
        _get_effective_digest(connection, settings),
    )
    if not has_new_settings and compute_fingerprint(state, settings).startswith(f"{last_data}/"):
        return None
    has_grown = state.events >= last.events * (1 + _URGENT_GROWTH_FRACTION)
    is_urgent = has_grown or has_new_settings or not registry.list_servable(connection)
    return early_run_at if is_urgent else after_interval


def is_due(connection: Connection, settings: Settings) -> bool:
    """Return whether a trainer with `settings` should start a run now."""
    due_at = get_next_run_time(connection, settings)
    return due_at is not None and due_at <= times.now() and not is_superseded(connection, settings)


def is_superseded(connection: Connection, settings: Settings) -> bool:
    """Return whether a newer live trainer has different settings.

    Otherwise the two would replace each other's models indefinitely.
    """
    return _get_effective_digest(connection, settings) != compute_settings_digest(settings)


def _get_effective_digest(connection: Connection, settings: Settings) -> str:
    live_trainers = trainers.list_live_trainers(connection)
    return live_trainers[0].settings if live_trainers else compute_settings_digest(settings)


def _has_failed(run: RunRecord | None) -> bool:
    return run is not None and run.status in (RunStatus.FAILED, RunStatus.INTERRUPTED)
