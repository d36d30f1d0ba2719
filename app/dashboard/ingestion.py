"""The Overview's summary of events that were not stored, or that have an unknown type."""

from collections import Counter
from collections.abc import Container
from typing import NamedTuple

from sqlalchemy import Connection

from pgcn import times
from pgcn.store.events import ingestion_errors
from pgcn.store.events.aggregates import DailyAggregate

_REPORT_DAYS = 7


class IngestionErrorCount(NamedTuple):
    outcome: str
    reason: str
    today_count: int
    week_count: int


class UnknownType(NamedTuple):
    name: str
    event_count: int
    newest: int
    is_new: bool  # Its first event is of today or yesterday.


class IngestionSummary(NamedTuple):
    error_counts: list[IngestionErrorCount]  # by descending `today_count`
    unknown_types: list[UnknownType]

    @property
    def rejected_today_count(self) -> int:
        return sum(
            row.today_count for row in self.error_counts if row.outcome in ("refused", "skipped")
        )


def load_ingestion_summary(
    connection: Connection, aggregates: list[DailyAggregate], weighted_types: Container[str]
) -> IngestionSummary:
    """Return the error counts of the last `_REPORT_DAYS` days, and the unknown event types.

    Args:
        aggregates: Daily event counts by type, oldest first.
        weighted_types: Types with a configured weight, which do not count as unknown.
    """
    today = times.now() // times.DAY
    week_counts: Counter[tuple[str, str]] = Counter()
    today_counts: Counter[tuple[str, str]] = Counter()
    for day, outcome, reason, event_count in ingestion_errors.list_daily_counts(
        connection, today - _REPORT_DAYS + 1
    ):
        week_counts[outcome, reason] += event_count
        today_counts[outcome, reason] += event_count if day == today else 0
    error_counts = [
        IngestionErrorCount(*key, today_counts[key], event_count)
        for key, event_count in week_counts.most_common()
    ]

    first_by_type = {aggregate.type: aggregate for aggregate in reversed(aggregates)}
    last_by_type = {aggregate.type: aggregate for aggregate in aggregates}
    unknown_types = [
        UnknownType(
            name, event_count, last_by_type[name].newest, first_by_type[name].day >= today - 1
        )
        for name, event_count in ingestion_errors.count_unknown_types(
            connection, weighted_types
        ).items()
        if name in last_by_type  # A type may be newer than `aggregates`.
    ]
    return IngestionSummary(sorted(error_counts, key=lambda row: -row.today_count), unknown_types)
