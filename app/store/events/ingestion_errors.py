"""Counts of events that were not stored or have an unknown type, to diagnose a broken tracker."""

import threading
from collections import Counter
from collections.abc import Container, Iterable
from typing import Literal, NamedTuple

from sqlalchemy import BigInteger, Connection, cast, func, select

from pgcn import times
from pgcn.errors import Unavailable
from pgcn.model.data.event_types import is_known_type
from pgcn.store.database import Store
from pgcn.store.events import aggregates
from pgcn.store.schema import ingestion_errors

# "ignored" is not an error: a page view, for example.
Outcome = Literal["refused", "skipped", "ignored"]

_MAX_UNKNOWN_TYPES = 20


class IngestionErrorCount(NamedTuple):
    day: int  # since 1970, in UTC
    outcome: Outcome
    reason: str
    events: int


class IngestionErrorCounter:
    """Counts in memory, so that many bad requests cost the store one write per `flush`."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._lock = threading.Lock()
        self._pending: Counter[tuple[int, Outcome, str]] = Counter()

    def record(self, outcome: Outcome, reasons: Iterable[str], count_per_reason: int = 1) -> None:
        """Count `reasons`. Each becomes a metric label, so it must contain no client input."""
        today = times.now() // times.DAY
        with self._lock:
            for reason in reasons:
                self._pending[today, outcome, reason] += count_per_reason

    def flush(self) -> None:
        """Write the pending counts. If the store is unavailable, they stay pending."""
        with self._lock:
            counts, self._pending = +self._pending, Counter()
        if not counts:
            return
        insert = self._store.dialect.upsert(ingestion_errors)
        upsert = insert.on_conflict_do_update(
            index_elements=ingestion_errors.primary_key.columns,
            set_={"events": ingestion_errors.c.events + insert.excluded.events},
        )
        try:
            with self._store.write() as connection:
                connection.execute(
                    upsert,
                    [IngestionErrorCount(*key, count)._asdict() for key, count in counts.items()],
                )
        except Unavailable:
            with self._lock:
                self._pending += counts
            raise


def list_daily_counts(connection: Connection, first_day: int = 0) -> list[IngestionErrorCount]:
    """Return the counts from `first_day`: the newest day first, then by descending count."""
    query = select(ingestion_errors).where(ingestion_errors.c.day >= first_day)
    rows = connection.execute(
        query.order_by(ingestion_errors.c.day.desc(), ingestion_errors.c.events.desc())
    )
    return [IngestionErrorCount(*row) for row in rows]


def get_total_counts(connection: Connection) -> dict[tuple[Outcome, str], int]:
    """Return the all-time event count for each (outcome, reason)."""
    keys = ingestion_errors.c.outcome, ingestion_errors.c.reason
    query = select(*keys, cast(func.sum(ingestion_errors.c.events), BigInteger)).group_by(*keys)
    return {(outcome, reason): events for outcome, reason, events in connection.execute(query)}


def count_unknown_types(
    connection: Connection, weighted_types: Container[str] = ()
) -> dict[str, int]:
    """Count stored events by type, for types that are neither built in nor in `weighted_types`.

    Only the most recently seen types are returned, since a broken tracker can send any number.
    """
    counts: Counter[str] = Counter()
    for aggregate in reversed(aggregates.list_daily_aggregates(connection)):
        is_within_limit = aggregate.type in counts or len(counts) < _MAX_UNKNOWN_TYPES
        if (
            is_within_limit
            and not is_known_type(aggregate.type)
            and aggregate.type not in weighted_types
        ):
            counts[aggregate.type] += aggregate.events
    return dict(counts.most_common())
