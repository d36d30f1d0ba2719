"""Bounded reads of what was purchased, for the detection of fees."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from sqlalchemy import BigInteger, ColumnElement, Connection, case, cast, func, select

from pgcn.model.data.event_types import get_canonical_type
from pgcn.store.schema import daily_aggregates, events, item_aggregates


class ItemCounts(NamedTuple):
    item_id: str
    purchase_count: int
    view_count: int  # with clicks


def list_best_sellers(connection: Connection, limit: int) -> list[ItemCounts]:
    """Return the `limit` items with most purchases, in descending order."""

    def sum_events(*canonical_types: str) -> ColumnElement[int]:
        has_type = item_aggregates.c.type.in_(_list_spellings(connection, canonical_types))
        return cast(func.sum(case((has_type, item_aggregates.c.events), else_=0)), BigInteger)

    purchase_count, item_id = sum_events("purchase"), item_aggregates.c.item_id
    query = (
        select(item_id, purchase_count, sum_events("view", "click"))
        .group_by(item_id)
        .having(purchase_count > 0)
        .order_by(purchase_count.desc(), item_id)
    )
    return [ItemCounts(*row) for row in connection.execute(query.limit(limit))]


def iterate_purchases(
    connection: Connection, after_event_id: int
) -> Iterable[tuple[str, str | None, int, str]]:
    """Yield the user id, order id, timestamp and item id of each purchase, oldest first."""
    query = select(events.c.user_id, events.c.order_id, events.c.timestamp, events.c.item_id).where(
        events.c.id > after_event_id, events.c.type.in_(_list_spellings(connection, ["purchase"]))
    )
    return connection.execute(query.order_by(events.c.timestamp))


def _list_spellings(connection: Connection, canonical_types: Sequence[str]) -> list[str]:
    names = connection.scalars(select(daily_aggregates.c.type).distinct())
    return [name for name in names if get_canonical_type(name) in canonical_types]
