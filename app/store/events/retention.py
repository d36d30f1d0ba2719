"""Deleting the events that are older than `PGCN_RETENTION_DAYS`."""

from pgcn import times
from pgcn.store import schema
from pgcn.store.analytics import assignments, placement_metrics
from pgcn.store.database import Store
from pgcn.store.events import event_log
from pgcn.store.state import read_state

_FULL_SWEEP_INTERVAL = 3600 * times.SECOND


class RetentionSweeper:
    """Deletes expired events. Timestamps have no index, so most sweeps read only new events."""

    def __init__(self, store: Store, days: int | None) -> None:
        self._store, self._days = store, days
        self._swept_through = self._next_full_sweep = 0

    def sweep(self) -> int:
        """Delete the expired events and analytics, and return the deleted event count."""
        if self._days is None:
            return 0
        if (now := times.now()) >= self._next_full_sweep:
            self._swept_through, self._next_full_sweep = 0, now + _FULL_SWEEP_INTERVAL
        with self._store.read() as connection:
            through = read_state(connection).last_event
        cutoff = now - self._days * times.DAY
        # Analytics go first: a list or a user whose purchases are deleted would count as not
        # converting.
        assignments.delete_expired(self._store, cutoff)
        placement_metrics.delete_expired_days(self._store, cutoff)
        is_expired = schema.events.c.timestamp < cutoff
        deleted_count = 0
        for ids in event_log.iterate_id_batches(
            self._store, is_expired, self._swept_through, through
        ):
            with self._store.write() as connection:
                deleted_count += event_log.delete_events(connection, ids)
        self._swept_through = through
        return deleted_count
