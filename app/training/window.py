"""The training window: the range of days that a run or an evaluation trains on."""

from typing import NamedTuple

import numpy as np
from sqlalchemy import Connection

from pgcn import times
from pgcn.model.errors import ModelRejected
from pgcn.model.training.run import estimate_peak_memory
from pgcn.settings import Settings
from pgcn.store import catalog, registry
from pgcn.store.database import Store
from pgcn.store.dataset_loader import StoredDataset, load_dataset
from pgcn.store.events import aggregates
from pgcn.training.resources import require_memory

_SUFFICIENT_EVENT_COUNT = 1000
_MIN_EVENT_FRACTION = 0.05


class TrainingWindow(NamedTuple):
    first_day: int
    end: int | None  # the last day of the reference window for the next run
    events: int


def load_training_dataset(
    store: Store, settings: Settings, through: int | None = None
) -> StoredDataset:
    """Load the window's events up to the id `through`, if there is memory to train on them."""
    aggregates.aggregate_new_events(store)
    with store.read() as connection:
        window, item_count = select_window(connection, settings), aggregates.count_items(connection)
        catalog_size, feature_count = catalog.estimate_size(connection)
    event_count, item_count = window.events, max(catalog_size, min(item_count, window.events))
    require_memory(
        estimate_peak_memory(
            event_count, item_count, feature_count, settings.build_training_config()
        ),
        event_count,
    )
    return load_dataset(store, through, since=window.first_day * times.DAY)


def select_window(connection: Connection, settings: Settings) -> TrainingWindow:
    """Select the configured number of days up to the newest event, extended if they are sparse.

    After a gap in the log, or just after midnight, a few events would otherwise move the window
    past all the others. Sparse means under half the event count of the last model's window.
    """
    if not (daily_aggregates := aggregates.list_daily_aggregates(connection)):
        return TrainingWindow(0, None, 0)
    daily_counts = np.bincount(
        [aggregate.day for aggregate in daily_aggregates],
        [aggregate.events for aggregate in daily_aggregates],
    )
    newest_day, length = len(daily_counts) - 1, settings.training_window_days or len(daily_counts)
    suffix_counts = daily_counts[::-1].cumsum()[::-1].astype(int)
    first_days = np.maximum(0, np.arange(len(daily_counts)) - length + 1)
    window_counts = suffix_counts[first_days] - np.append(suffix_counts[1:], 0)

    first_day, end = first_days[newest_day], newest_day
    last_run = registry.get_last_published(connection)
    last_end = min(newest_day, last_run.window_end or newest_day) if last_run else newest_day
    if 2 * window_counts[newest_day] < window_counts[last_end]:
        first_day, end = np.flatnonzero(suffix_counts >= window_counts[last_end])[-1], last_end
        # The event count was reached after the reference window, so the lower rate is the new
        # reference.
        if first_day > last_end:
            end = first_day + window_counts[first_day:].argmax()
    return TrainingWindow(int(first_day), int(end), int(suffix_counts[first_day]))


def require_coverage(
    connection: Connection, window: TrainingWindow, stored_event_count: int
) -> None:
    """Raise `ModelRejected` if `window` has very few of the events that the last model had."""
    last_run = registry.get_last_published(connection)
    trained_event_count = (
        (last_run.metrics or {}).get("events", 0) if last_run and not last_run.outdated else 0
    )
    if window.events < min(
        _SUFFICIENT_EVENT_COUNT, _MIN_EVENT_FRACTION * min(trained_event_count, stored_event_count)
    ):
        raise ModelRejected(
            f"the training window holds only {window.events:,} events, and the last model learned "
            f"from {trained_event_count:,}: raise PGCN_TRAINING_WINDOW_DAYS"
        )
