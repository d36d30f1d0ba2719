"""One training run: load, fit, validate, publish."""

import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pgcn import times
from pgcn.errors import Unavailable, UserError
from pgcn.model.errors import ModelError, ModelRejected, NotEnoughData
from pgcn.model.recipes.contract import WarmStart
from pgcn.model.training.run import train_model
from pgcn.serving.snapshot_cache import SnapshotCache, hash_file
from pgcn.settings import Settings
from pgcn.store import registry, snapshots
from pgcn.store.database import Store
from pgcn.store.dataset_loader import StoredDataset
from pgcn.store.dialects import LockCheck
from pgcn.store.events import aggregates
from pgcn.store.registry import RunRecord, RunStatus
from pgcn.store.state import read_state
from pgcn.training import schedule, window
from pgcn.training.indexing import save_with_index
from pgcn.training.torchrun import broadcast_training_input

ProgressCallback = Callable[[float], None]

_STATUS_BY_ERROR: dict[type, RunStatus] = {
    NotEnoughData: RunStatus.WAITING,
    ModelRejected: RunStatus.REJECTED,
}


class TrainingLockLost(UserError):
    def __init__(self) -> None:
        super().__init__("this run lost the training lock to another, and was not published")


def run_training(
    store: Store,
    settings: Settings,
    holds_lock: LockCheck,
    *,
    cold: bool = False,
    is_manual: bool = False,
    on_progress: ProgressCallback = lambda _fraction: None,
) -> RunRecord:
    """Train and publish a model, and return the run's record. Errors are recorded and re-raised.

    Args:
        holds_lock: Checks that the caller still holds the training lock.
        cold: Do not warm-start from the serving model.
        is_manual: A user started the run, rather than the trainer loop.
        on_progress: Called with the completed fraction.
    """
    aggregates.aggregate_new_events(store)
    with store.write() as connection:
        state = read_state(connection)
        inputs = schedule.compute_fingerprint(state, settings, is_manual)
        version = registry.begin_run(
            connection, settings.recipe, inputs, state.last_event, state.events
        )

    with _record_failure(store, version, settings):
        with store.write() as connection:
            training_window = window.select_window(connection, settings)
            window.require_coverage(connection, training_window, state.events)
            registry.update_run(connection, version, window_end=training_window.end)
        stored = window.load_training_dataset(store, settings, state.last_event)
        parent, warm_start = (None, None) if cold else _load_warm_start(store, settings, stored)
        config = settings.build_training_config()
        broadcast_training_input(stored.log, config, warm_start)
        trained = train_model(
            stored.log, config, warm_start, _create_progress_recorder(store, version, on_progress)
        )
        snapshot = trained.snapshot
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory) / "snapshot"
            save_with_index(trained, stored, config.build_feedback_config(stored.log.events), path)
            with path.open("rb") as file:
                snapshots.upload_snapshot(store, version, file)
            digest = hash_file(path)
        if trained.user_vectors is not None:
            snapshots.save_user_vectors(
                store, version, stored.user_ids, trained.user_vectors, state.last_event
            )
        cold_at = parent.cold_at if parent and snapshot.metrics["warm"] else times.now()
        result_fields = {
            "digest": digest,
            "metrics": snapshot.metrics,
            "cold_at": cold_at,
            "progress": 1,
        }
        with store.write() as connection:
            if not (
                holds_lock()
                and registry.finish_run(connection, version, RunStatus.PUBLISHED, **result_fields)
            ):
                raise TrainingLockLost
            return registry.list_runs(connection, 1)[0]


@contextmanager
def _record_failure(store: Store, version: int, settings: Settings) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        is_expected_error = isinstance(error, ModelError | UserError)
        reason = str(error) if is_expected_error else f"{type(error).__name__}: {error}"
        # If the store itself failed, the next run marks this one as interrupted.
        with suppress(Unavailable), store.write() as connection:
            registry.finish_run(
                connection,
                version,
                _STATUS_BY_ERROR.get(type(error), RunStatus.FAILED),
                reason=reason,
            )
            if type(error) in _STATUS_BY_ERROR:
                registry.retire_outdated(connection)
        raise
    finally:
        with suppress(Unavailable):
            with store.write() as connection:
                registry.retire_old(connection, settings.keep_models)
            snapshots.remove_unused(store)


def _load_warm_start(
    store: Store, settings: Settings, stored: StoredDataset
) -> tuple[RunRecord, WarmStart] | tuple[None, None]:
    """Return the serving model's run and warm start, or (None, None) if a cold run is due."""
    with store.read() as connection:
        runs = {run.version: run for run in registry.list_runs(connection)}
    if opened := SnapshotCache(store, settings.cache_dir).open_serving():
        version, snapshot = opened
        parent = runs[version]
        age = times.now() - (parent.cold_at or 0)
        if not parent.outdated and age < settings.cold_interval * times.SECOND:
            known_event_count = int(stored.event_ids.searchsorted(parent.last_event, side="right"))
            return parent, WarmStart(snapshot, known_event_count)
    return None, None


def _create_progress_recorder(
    store: Store, version: int, on_progress: ProgressCallback
) -> ProgressCallback:
    next_record = time.monotonic() + 1

    def record_progress(fraction: float) -> None:
        nonlocal next_record
        on_progress(fraction)
        if time.monotonic() >= next_record:
            with suppress(Unavailable), store.write() as connection:
                if not registry.update_run(connection, version, progress=fraction):
                    raise TrainingLockLost
            next_record = time.monotonic() + 1

    return record_progress
