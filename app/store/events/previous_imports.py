"""Queries on previously imported events, for an import that may contain the same rows."""

from collections.abc import Iterator, Sequence
from typing import Any

from sqlalchemy import ColumnElement, Connection, func, select

from pgcn.store.query import Query
from pgcn.store.schema import events

# An untimed row's `event_id` is this prefix, its series name, a slash and its row name.
SERIES_PREFIX = "file:"

_SELECT_BY_KEYS = Query("""
    SELECT e.id, e.user_id, e.item_id, e.type, e.timestamp, e.value
    FROM {tuples} AS given CROSS JOIN events AS e
    WHERE e.user_id = {field[0]} AND e.item_id = {field[1]}
      AND e.type = {field[2]} AND e.timestamp = CAST({field[3]} AS BIGINT)
""")


def iterate_series(connection: Connection) -> Iterator[str]:
    """Yield each series name, including `SERIES_PREFIX`, with one index seek per series."""
    after = SERIES_PREFIX
    while first := connection.scalar(
        select(events.c.event_id)
        .where(_build_range_condition(after, "file;"))
        .order_by("event_id")
        .limit(1)
    ):
        name, slash, _ = first.partition("/")
        if slash:
            yield name
        after = f"{name}0" if slash else f"{name} "


def list_series_events(connection: Connection, name: str, limit: int) -> Sequence[Any]:
    """Return the first `limit` events of the series `name`, ordered by `event_id`."""
    columns = events.c
    query = select(
        columns.id, columns.event_id, columns.user_id, columns.item_id, columns.type, columns.value
    ).where(_build_range_condition(f"{name}/", f"{name}0"))
    return connection.execute(query.order_by(columns.event_id).limit(limit)).all()


def count_event_ids(connection: Connection, event_ids: Sequence[str]) -> int:
    """Count the `event_ids` that are stored."""
    return connection.scalar(select(func.count()).where(events.c.event_id.in_(event_ids))) or 0


def find_events_by_keys(connection: Connection, keys: Sequence[tuple[Any, ...]]) -> Sequence[Any]:
    """Return the events that match (user_id, item_id, type, timestamp) `keys`."""
    return _SELECT_BY_KEYS.execute_with_list(connection, keys).all()


def _build_range_condition(start: str, end: str) -> ColumnElement[bool]:
    return (events.c.event_id >= start) & (events.c.event_id < end)
