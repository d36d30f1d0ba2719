"""The event log: appending, paging and deleting events."""

from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, select

from pgcn import times
from pgcn.store import snapshots
from pgcn.store.analytics import attribution
from pgcn.store.database import Store
from pgcn.store.dialects import get_dialect
from pgcn.store.events import aggregates, tombstones
from pgcn.store.events.deduplication import DuplicateDetector, EventIdConflict, get_content
from pgcn.store.query import Query
from pgcn.store.schema import events
from pgcn.store.state import increment_counter, read_state
from pgcn.validation import Event

_IDS_PER_READ = 200_000
_DELETE_BATCH_SIZE = 2000

_PAGE = Query(f"""
    SELECT id, {", ".join(Event._fields)} FROM events
    WHERE id > :after AND id <= :through ORDER BY id LIMIT 20000
""")
_ID_IS_GIVEN = "id IN (SELECT CAST(given.value AS BIGINT) FROM {texts} AS given)"
_EVENT_PAIRS = Query(f"SELECT user_id, item_id FROM events WHERE {_ID_IS_GIVEN}")
_DELETE = Query(f"DELETE FROM events WHERE {_ID_IS_GIVEN}")


class AppendCounts(NamedTuple):
    accepted: int
    duplicates: int  # includes resent events of erased users


class AppendResult(NamedTuple):
    receipt: AppendCounts
    conflicts: list[EventIdConflict]


def append_batches(
    connection: Connection,
    batches: Sequence[Sequence[Event]],
    skip_conflicts_in: Container[int] = (),
    import_number: int | None = None,
    anonymous_ids: Container[str] = (),
) -> list[AppendResult]:
    """Store the new events of each batch, and return one result per batch.

    A batch with an `event_id` conflict stores nothing, and does not affect the other batches.

    Args:
        skip_conflicts_in: Indices of the batches that drop only their conflicting events.
        import_number: The import that the events belong to, if any.
        anonymous_ids: The users whose events were sent anonymously.
    """
    detector, resolved = _prepare_batches(
        connection, batches, import_number is not None, anonymous_ids
    )
    new_events: list[Event] = []
    results = []
    for index, batch in enumerate(resolved):
        conflicts, counts = list(detector.find_conflicts(batch)), AppendCounts(0, 0)
        if not conflicts or index in skip_conflicts_in:
            new_events += (accepted := detector.accept_new_events(batch))
            counts = AppendCounts(len(accepted), len(batch) - len(accepted) - len(conflicts))
        results.append(AppendResult(counts, conflicts))
    if new_events:
        columns = dict(zip(Event._fields, zip(*new_events, strict=True), strict=True))
        columns |= assign_timestamps(new_events, columns["timestamp"], detector.stored_timestamps)
        if anonymous_ids:
            columns["is_anonymous"] = tuple(
                event.user_id in anonymous_ids or None for event in new_events
            )
        _insert_columns(connection, columns | {"import_number": (import_number,) * len(new_events)})
    return results


def find_conflicts(connection: Connection, batch: Sequence[Event]) -> list[EventIdConflict]:
    """Return the conflicts that `append_batches` would report, without storing anything."""
    detector, (resolved,) = _prepare_batches(connection, [batch])
    return list(detector.find_conflicts(resolved))


def iterate_pages(store: Store) -> Iterator[list[Event]]:
    """Yield pages of events in id order, up to the last event that existed at the start."""
    with store.read() as connection:
        after, through = 0, read_state(connection).last_event
    while True:
        with store.read() as connection:
            rows = _PAGE.execute(connection, after=after, through=through).cursor.fetchall()
        if not rows:
            return
        yield [Event._make(row[1:]) for row in rows]
        after = rows[-1][0]


def iterate_id_batches(
    store: Store, where: ColumnElement[bool], after: int, through: int
) -> Iterator[list[int]]:
    """Yield batches of the ids in (`after`, `through`] that match `where`, for `delete_events`.

    The indexes are ordered by user, so a batch covers few users and rewrites few pages.
    """
    for first in range(after + 1, through + 1, _IDS_PER_READ):
        in_range = events.c.id.between(first, min(through, first + _IDS_PER_READ - 1))
        with store.read() as connection:
            rows = connection.execute(select(events.c.user_id, events.c.id).where(in_range, where))
            ids = [event for _, event in sorted(map(tuple, rows))]
        for start in range(0, len(ids), _DELETE_BATCH_SIZE):
            yield ids[start : start + _DELETE_BATCH_SIZE]


def delete_events(connection: Connection, ids: Sequence[int]) -> int:
    """Delete the events with these row `ids`, update derived data, and return the deleted count."""
    pairs = _EVENT_PAIRS.fetch_rows(connection, ids)
    user_ids = list({user_id for user_id, _ in pairs})
    with (
        aggregates.recompute_for_users(connection, user_ids, pairs),
        attribution.recompute_for_users(connection, user_ids),
    ):
        deleted_count = _DELETE.execute_with_list(connection, ids).rowcount
    snapshots.delete_orphaned_vectors(connection, user_ids)
    increment_counter(connection, "edits", deleted_count)
    return deleted_count


def _prepare_batches(
    connection: Connection,
    batches: Sequence[Sequence[Event]],
    is_imported: bool = False,
    anonymous_ids: Container[str] = (),
) -> tuple[DuplicateDetector, Sequence[Sequence[Event | None]]]:
    """Return a detector, and `batches` with tombstones applied. An erased event becomes None."""
    incoming = [event for batch in batches for event in batch]
    if not (owners := tombstones.resolve_owners(connection, incoming, anonymous_ids)):
        return DuplicateDetector(connection, incoming, is_imported), batches
    moved = {
        event: event._replace(user_id=owner) if owner else None for event, owner in owners.items()
    }
    resolved = [[moved.get(event, event) for event in batch] for batch in batches]
    incoming = [event for batch in resolved for event in batch if event]
    return DuplicateDetector(connection, incoming, is_imported), resolved


def assign_timestamps(
    new_events: list[Event],
    sent: Sequence[Any],
    stored_timestamps: Mapping[tuple[str, int | None], int],
) -> dict[str, tuple[Any, ...]]:
    """Return the timestamp columns, or {} if `sent` needs no change.

    An event with a missing or future timestamp gets the current time.

    Args:
        sent: The timestamp that each of `new_events` was sent with.
        stored_timestamps: As in `DuplicateDetector`.
    """
    now = times.now()
    if not stored_timestamps and None not in sent and max(sent) <= now:
        return {}
    # One microsecond apart, so that two identical views stay distinct after an export and import.
    # Storing a row takes longer than that, so the next write's timestamps are later.
    clock = count(now)
    future_timestamps = {
        timestamp: next(clock)
        for timestamp in sorted({sent_at for sent_at in sent if sent_at and sent_at > now})
    }
    order_timestamps: dict[tuple[Any, ...], int] = {}
    line_counts: Counter[tuple[Any, ...]] = Counter()

    def assign_timestamp(event: Event) -> int:
        if (timestamp := event.timestamp) is not None:
            return stored_timestamps.get((event.user_id, timestamp)) or future_timestamps.get(
                timestamp, timestamp
            )
        if not event.order_id:
            return next(clock)
        # An order's lines share a timestamp, except for exact repeats of a line.
        line_counts[line := get_content(event)] += 1
        return order_timestamps.setdefault(
            (event.user_id, event.order_id, line_counts[line]), next(clock)
        )

    stored = tuple(map(assign_timestamp, new_events))
    changed = (
        None if sent_at == stored_at else sent_at
        for sent_at, stored_at in zip(sent, stored, strict=True)
    )
    return {"timestamp": stored, "sent_timestamp": tuple(changed)}


def _insert_columns(connection: Connection, columns: dict[str, tuple[Any, ...]]) -> None:
    """Insert the rows, omitting all-null `columns`, since even a null takes time to send."""
    used = {
        name: column
        for name, column in columns.items()
        if column[0] is not None or column.count(None) < len(column)
    }
    rows = list(zip(*used.values(), strict=True))
    get_dialect(connection).insert_rows(connection, f"events ({', '.join(used)})", rows)
