"""Incremental aggregates of the event log by item and by day, so that no request scans it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, groupby, islice
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from sqlalchemy import BigInteger, Connection, cast, func, select

from pgcn import times
from pgcn.model.data.event_types import EventCategory, FeedbackConfig, get_category
from pgcn.model.data.vocabulary import LabelEncoder
from pgcn.model.features.count_entries import (
    UNKNOWN_TYPE_GRADE,
    CountEntries,
    compute_count_weights,
)
from pgcn.model.features.decayed_counts import NEVER, DecayedCounts, DecayedPopularity
from pgcn.model.ranking.item_store import ItemStatistics
from pgcn.store.database import Store
from pgcn.store.dialects import get_dialect
from pgcn.store.events import count_inputs, rating_scale
from pgcn.store.query import Query
from pgcn.store.schema import daily_aggregates, imports, item_aggregates
from pgcn.store.state import increment_counter, read_state, set_state

# A step holds the write lock. Writing twice this many items takes under half the lock timeout.
_EVENTS_PER_READ = 60_000
_READS_PER_STEP = 8
_IMPORT_IDLE_TIMEOUT = 15 * times.SECOND
_ITEM_BATCH_SIZE = 5000
_COLUMNS = "item_id, type, grade, events, first_at, last_at, masses"

_ADD_TO_DAYS = Query("""
    INSERT INTO daily_tallies (day, type, grade, events, newest)
    SELECT CAST({field[0]} AS INTEGER), {field[1]}, CAST({field[2]} AS INTEGER),
           :sign * sum(CAST({field[3]} AS BIGINT)), max(CAST({field[4]} AS BIGINT))
    FROM {tuples} AS given GROUP BY 1, 2, 3
    ON CONFLICT (day, type, grade) DO UPDATE SET
        events = daily_tallies.events + excluded.events,
        newest = CASE WHEN daily_tallies.events > 0 AND daily_tallies.newest > excluded.newest
            THEN daily_tallies.newest ELSE excluded.newest END
""")
_POP_ITEMS = Query(f"""
    DELETE FROM item_tallies WHERE item_id IN (SELECT value FROM {{texts}} AS given)
    RETURNING {_COLUMNS}
""")
_CHANGED_ITEMS = Query(f"""
    SELECT {_COLUMNS} FROM item_tallies
    WHERE item_id IN (SELECT item_id FROM item_tallies WHERE revision > :since) ORDER BY item_id
""")


class DailyAggregate(NamedTuple):
    day: int  # since 1970, in UTC
    type: str
    events: int
    newest: int  # the timestamp of the day's last event, which may since have been erased


def update_unless_importing(store: Store) -> None:
    """Call `aggregate_new_events`, unless an import is running: its larger steps cost less."""
    is_alive = imports.c.updated_at > times.now() - _IMPORT_IDLE_TIMEOUT
    newest = select(imports.c.status, is_alive).order_by(imports.c.number.desc()).limit(1)
    with store.read() as connection:
        state = read_state(connection)
        is_behind = state.aggregated_through < state.last_event
        is_due = is_behind and connection.execute(newest).first() != ("running", True)
    if is_due:
        aggregate_new_events(store)


def aggregate_new_events(store: Store) -> None:
    """Aggregate all events stored so far, in short transactions. Any process may call it."""
    with store.read() as connection:
        state = read_state(connection)
    last_event = state.last_event
    while state.aggregated_through < last_event:
        with store.read() as connection:  # Most of the work, done without the write lock.
            deltas, through = _read_step(
                connection, state.aggregated_through, last_event, _READS_PER_STEP
            )
        with store.write() as connection:
            before, state = state, read_state(connection)
            if (after := state.aggregated_through) != before.aggregated_through:
                continue
            if state.edits != before.edits:
                deltas, through = _read_step(connection, after, last_event, max_reads=1)
            deltas.write(connection, 1)
            rating_scale.raise_max_grades(connection, deltas.max_grades)
            set_state(
                connection, aggregated_through=through, users=state.users + deltas.new_user_count
            )
            state = state._replace(aggregated_through=through)


def _read_step(
    connection: Connection, after: int, last_event: int, max_reads: int
) -> tuple[_AggregateDeltas, int]:
    """Return the deltas of the events after the id `after`, and the last id that they cover.

    A step writes each of its items once, so a larger `max_reads` costs less per event.
    """
    deltas = _AggregateDeltas()
    for _ in range(max_reads):
        through = min(last_event, after + _EVENTS_PER_READ)
        deltas.add_events(count_inputs.read_range(connection, after, through))
        after = through
        if through == last_event or len(deltas.keys) >= _EVENTS_PER_READ:
            break
    return deltas, after


@contextmanager
def recompute_for_users(
    connection: Connection,
    user_ids: Sequence[str],
    pairs: Sequence[tuple[str, ...]] | None = None,
) -> Iterator[None]:
    """Keep the aggregates correct while the `with` block moves or deletes events of `user_ids`.

    Args:
        pairs: Limits the work to these (user_id, item_id) pairs.
    """
    users, through = list(set(user_ids)), read_state(connection).aggregated_through
    raters: set[str] = set()

    def apply_deltas(sign: int) -> None:
        deltas = _AggregateDeltas()
        deltas.add_events(
            count_inputs.read_users(connection, users, through)
            if pairs is None
            else count_inputs.read_pairs(connection, list(set(pairs)), through)
        )
        deltas.write(connection, sign)
        raters.update(deltas.max_grades)
        present = count_inputs.find_existing_users(connection, users, through)
        increment_counter(connection, "users", sign * len(present))

    apply_deltas(-1)
    yield
    apply_deltas(1)
    rating_scale.recompute_max_grades(connection, list(raters), through)


class _AggregateDeltas:
    """Increments to the aggregates, for each (item, type, grade).

    A key packs the indices of those three into 32, 24 and 8 bits.
    """

    def __init__(self) -> None:
        self._items, self._types, self.new_user_count = LabelEncoder(), LabelEncoder(), 0
        self.keys = self._event_counts = self._first_timestamps = np.empty(0, np.int64)
        self._decayed_counts = DecayedCounts.from_weights(self._first_timestamps, np.empty(0))
        self.max_grades: dict[str, int] = {}  # of each user's highest rating among the events
        self._event_count = 0
        self._days: list[tuple[Any, ...]] = []

    def add_events(self, inputs: count_inputs.CountInputs) -> None:
        """Add the new events of `inputs`, and remove the counts that they replace or undo."""
        events = inputs.events
        if not len(events):
            return
        entries = CountEntries.from_events(events)
        is_new = inputs.is_new[entries.event]
        increments = entries.compute_counted_mask().astype(np.float32)
        increments[~is_new] -= entries.take(~is_new).compute_counted_mask()
        is_changed = is_new | (increments != 0)
        entries, is_new = entries.take(is_changed), is_new[is_changed]

        keys = _pack_keys(
            self._items.number(inputs.item_ids)[events.item[entries.event]],
            self._types.number(events.type_names)[events.type[entries.event]],
            entries.grade,
        )
        timestamps = events.time[entries.event]
        decayed_counts = DecayedCounts.from_weights(timestamps, increments[is_changed])
        self._accumulate(keys, is_new, timestamps, decayed_counts)
        is_event = is_new & (entries.grade != UNKNOWN_TYPE_GRADE)
        self._count_days(keys[is_event], timestamps[is_event])
        self._event_count += int(is_event.sum())
        self.new_user_count += inputs.new_user_count
        for user_id, grade in rating_scale.find_max_grades(inputs).items():
            self.max_grades[user_id] = max(grade, self.max_grades.get(user_id, 0))

    def write(self, connection: Connection, sign: int) -> None:
        """Add the deltas to the stored aggregates (`sign` 1), or subtract them (-1)."""
        if not self._items:
            return
        _ADD_TO_DAYS.execute_with_list(connection, self._days, sign=sign)
        self._event_counts *= sign
        self._decayed_counts.counts[:] *= sign
        increment_counter(connection, "events", sign * self._event_count)
        if stored := _POP_ITEMS.execute_with_list(connection, list(self._items)).cursor.fetchall():
            item_ids, types, grades, *_ = zip(*stored, strict=True)
            keys = _pack_keys(
                self._items.number(item_ids), self._types.number(types), np.array(grades)
            )
            self._accumulate(keys, *_decode_rows(stored))

        (last, count_matrix), is_empty = self._decayed_counts, self._event_counts == 0
        count_matrix[is_empty], self._first_timestamps[is_empty], last[is_empty] = 0, NEVER, NEVER
        columns = (
            np.array(list(self._items), object)[self.keys >> 32],
            np.array(list(self._types), object)[(self.keys & 0xFFFFFFFF) >> 8],
            *(self.keys & 0xFF, self._event_counts, self._first_timestamps, last),
            np.ascontiguousarray(count_matrix, "<f8").view(f"V{8 * count_matrix.shape[1]}").ravel(),
            np.full(len(last), increment_counter(connection, "revision")),
        )
        rows = sorted(zip(*(column.tolist() for column in columns), strict=True))
        get_dialect(connection).insert_rows(
            connection, f"item_tallies ({_COLUMNS}, revision)", rows
        )

    def _count_days(self, keys: Any, timestamps: Any) -> None:
        type_names = list(self._types)
        days = timestamps // times.DAY << 32 | keys & 0xFFFFFFFF
        days, group, counts = np.unique(days, return_inverse=True, return_counts=True)
        np.maximum.at(newest := np.zeros_like(days), group, timestamps)
        columns = days >> 32, (days & 0xFFFFFFFF) >> 8, days & 0xFF, counts, newest
        for day, type_index, *totals in zip(*(column.tolist() for column in columns), strict=True):
            self._days.append((day, type_names[type_index], *totals))

    def _accumulate(
        self, keys: Any, events: Any, first: Any, decayed_counts: DecayedCounts
    ) -> None:
        self.keys, group = np.unique(np.append(self.keys, keys), return_inverse=True)
        self._event_counts = np.bincount(group, np.append(self._event_counts, events)).astype(
            np.int64
        )
        self._first_timestamps = _compute_group_minimum(
            np.append(self._first_timestamps, first), group, len(self.keys)
        )
        self._decayed_counts = self._decayed_counts.concatenate(decayed_counts).sum_by_group(
            group, len(self.keys)
        )


def _pack_keys(items: Any, types: Any, grades: Any) -> Any:
    return items.astype(np.int64) << 32 | types.astype(np.int64) << 8 | grades


def _decode_rows(rows: Sequence[Any]) -> tuple[Any, Any, DecayedCounts]:
    *_, events, first, last, decayed_counts = zip(*rows, strict=True)
    count_matrix = np.frombuffer(b"".join(decayed_counts), "<f8").reshape(len(rows), -1)
    return np.array(events), np.array(first), DecayedCounts(np.array(last), count_matrix)


def _compute_group_minimum(timestamps: Any, group: Any, group_count: int) -> Any:
    """Return the minimum timestamp per group. As an unsigned number, NEVER is the maximum."""
    earliest = np.full(group_count, NEVER)
    np.minimum.at(earliest.view(np.uint64), group, timestamps.view(np.uint64))
    return earliest


def iterate_changed_statistics(
    connection: Connection, since: int, feedback_config: FeedbackConfig
) -> Iterator[ItemStatistics]:
    """Yield batches of statistics for the items whose events changed after the revision `since`."""
    rows = chain.from_iterable(_CHANGED_ITEMS.execute(connection, since=since).partitions(5000))
    by_item = (list(item_rows) for _, item_rows in groupby(rows, itemgetter(0)))
    while batch := list(chain.from_iterable(islice(by_item, _ITEM_BATCH_SIZE))):
        item_ids, types, grades, *_ = zip(*batch, strict=True)
        items, type_names = LabelEncoder(), LabelEncoder()
        group, type_indices = items.number(item_ids), type_names.number(types)
        weights = compute_count_weights(
            feedback_config, list(type_names), type_indices, np.array(grades)
        )
        events, first, decayed_counts = _decode_rows(batch)
        first[weights == 0] = decayed_counts.time[weights == 0] = NEVER
        last, count_matrix = decayed_counts.scale(weights).sum_by_group(group, len(items))
        is_single_user = np.rint(decayed_counts.counts[:, -1]) == 1
        single_user = decayed_counts.scale(weights * is_single_user).sum_by_group(group, len(items))
        popularity = DecayedPopularity(
            _compute_group_minimum(first, group, len(items)), last, count_matrix, single_user.counts
        )
        is_impression = np.array([get_category(n) == EventCategory.IMPRESSION for n in type_names])
        viewers = np.bincount(group, decayed_counts.counts[:, -1] * is_impression[type_indices])
        has_events = np.bincount(group, events) > 0
        yield ItemStatistics(list(items), has_events, popularity, viewers.astype(np.float32))


def list_daily_aggregates(connection: Connection) -> list[DailyAggregate]:
    """Return the event count for each day and type, oldest day first."""
    day, type_, events, newest = (daily_aggregates.c[name] for name in DailyAggregate._fields)
    totals = select(day, type_, cast(func.sum(events), BigInteger), func.max(newest))
    query = totals.where(events > 0).group_by(day, type_).order_by(day)
    return [DailyAggregate(*row) for row in connection.execute(query)]


def count_items(connection: Connection) -> int:
    """Count the items that have events."""
    query = select(func.count(item_aggregates.c.item_id.distinct())).where(
        item_aggregates.c.events > 0
    )
    return connection.execute(query).scalar_one()
