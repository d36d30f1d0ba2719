"""The trainer loop: waits until a run is due, and starts each run in a child process.

So memory is released between runs, and a killed run does not affect the loop.
"""

import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from secrets import token_hex

from pgcn import times
from pgcn.errors import Unavailable, UserError
from pgcn.model.errors import ModelError
from pgcn.processes import exit_on_signals, spawn_child_process
from pgcn.settings import Settings
from pgcn.store import registry, trainers
from pgcn.store.database import Store
from pgcn.store.events import aggregates
from pgcn.store.events.retention import RetentionSweeper
from pgcn.store.registry import RunStatus
from pgcn.store.state import read_state
from pgcn.training import schedule
from pgcn.training.resources import configure_training_process
from pgcn.training.summary import describe_run

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_ERROR_DELAY_SECONDS = 3
_MAX_EXPORT_BACKOFF_SECONDS = 60
_NICENESS = 15
_HANDLED_ERROR_EXIT_CODE = 3  # of a child process that has already logged its error

Task = Callable[[Store, Settings], None]


def train_forever(settings: Settings) -> None:
    """Apply retention, train when due and update the export, until the process is terminated."""
    exit_on_signals(signal.SIGTERM)  # A container's first process would ignore it otherwise.
    store = Store(settings.database_url.get_secret_value())
    logger.info(
        "Trainer started; it retrains every %g s if the data changes", settings.train_interval
    )
    retention, exporter = (
        RetentionSweeper(store, settings.retention_days),
        _VectorExporter(store, settings),
    )
    with _run_heartbeat(store, settings):
        while True:
            try:
                if deleted_count := retention.sweep():
                    logger.info("Deleted %d events past PGCN_RETENTION_DAYS", deleted_count)
                if _should_run(store, settings):
                    _run_in_child_process(_run_if_due, settings)
                exporter.export_if_stale()
            except Unavailable as error:
                logger.warning("%s", error)
                time.sleep(_ERROR_DELAY_SECONDS)
            time.sleep(_POLL_SECONDS)


@contextmanager
def _run_heartbeat(store: Store, settings: Settings) -> Iterator[None]:
    trainer = trainers.TrainerRecord(
        token_hex(8), schedule.compute_settings_digest(settings), times.now()
    )
    stop_event, was_on_standby = threading.Event(), False

    def send_heartbeat() -> None:
        nonlocal was_on_standby
        with suppress(Unavailable), store.write() as connection:
            trainers.send_heartbeat(connection, trainer)
            if (
                is_on_standby := schedule.is_superseded(connection, settings)
            ) and not was_on_standby:
                logger.warning("A newer trainer has other settings; this one is on standby")
            was_on_standby = is_on_standby

    def send_heartbeats() -> None:
        while not stop_event.wait(trainers.HEARTBEAT_INTERVAL_SECONDS):
            send_heartbeat()

    send_heartbeat()
    thread = threading.Thread(target=send_heartbeats, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()
        with suppress(Unavailable), store.write() as connection:
            trainers.deregister_trainer(connection, trainer)


class _VectorExporter:
    """Keeps `PGCN_EXPORT_DIR` up to date with the serving model and with erasures."""

    def __init__(self, store: Store, settings: Settings) -> None:
        self._store, self._settings = store, settings
        self._exported: tuple[int, int] | None = None
        self._backoff_seconds = self._next_attempt = 0.0

    def export_if_stale(self) -> None:
        if not self._settings.export_dir or time.monotonic() < self._next_attempt:
            return
        with self._store.read() as connection:
            edits, models = read_state(connection).edits, registry.list_servable(connection)
        if not models or (target := (models[0][0], edits)) == self._exported:
            return
        if _run_in_child_process(_export_vectors, self._settings):
            self._exported, self._backoff_seconds = target, 0
        else:
            self._backoff_seconds = min(2 * self._backoff_seconds + 1, _MAX_EXPORT_BACKOFF_SECONDS)
            self._next_attempt = time.monotonic() + self._backoff_seconds


def _should_run(store: Store, settings: Settings) -> bool:
    aggregates.aggregate_new_events(store)
    with store.read() as connection:
        is_marked_running = any(
            run.status == RunStatus.RUNNING for run in registry.list_runs(connection, 1)
        )
        is_due = schedule.is_due(connection, settings)
    if not (is_marked_running or is_due):
        return False
    with store.try_training_lock() as lock:
        if lock and is_marked_running:
            with store.write() as connection:
                registry.close_abandoned(connection)
        return bool(lock) and is_due


def _run_in_child_process(task: Task, settings: Settings) -> bool:
    """Run `task` in a child process, and return whether it succeeded."""
    with spawn_child_process(partial(_run_at_low_priority, task), settings) as process:
        process.join()
    if process.exitcode not in (0, _HANDLED_ERROR_EXIT_CODE):
        logger.error("The trainer's process ended with status %s", process.exitcode)
        time.sleep(_ERROR_DELAY_SECONDS)
    return process.exitcode == 0


def _run_at_low_priority(task: Task, settings: Settings) -> None:
    os.nice(_NICENESS)
    try:
        task(Store(settings.database_url.get_secret_value()), settings)
    except (ModelError, UserError, OSError) as error:
        logger.warning("Trainer: %s", error)
        raise SystemExit(_HANDLED_ERROR_EXIT_CODE) from None
    except Exception:
        logger.exception("The trainer failed")
        raise SystemExit(1) from None


def _run_if_due(store: Store, settings: Settings) -> None:
    configure_training_process()
    from pgcn.training.run import run_training  # The loop itself never needs torch.

    with store.try_training_lock() as lock:
        with store.read() as connection:
            if not (lock and schedule.is_due(connection, settings)):
                return  # Another trainer has the lock, or has just finished the run.
        logger.info("%s", describe_run(run_training(store, settings, lock)))


def _export_vectors(store: Store, settings: Settings) -> None:
    from pgcn.files.vectors import export_after_run

    export_after_run(store, settings)
