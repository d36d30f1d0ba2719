"""The purchases attributed to placements, from which reports count orders and rank items."""

from collections.abc import Collection
from typing import NamedTuple

from sqlalchemy import Connection, func, select
from xxhash import xxh3_64_intdigest

from pgcn import times
from pgcn.store.analytics import conversions
from pgcn.store.analytics.report_keys import ReportScope
from pgcn.store.database import Store
from pgcn.store.dialects import get_dialect
from pgcn.store.query import Query
from pgcn.store.schema import clicks, events, placement_sales, state
from pgcn.store.state import set_state

_BACKFILL_BATCH_SIZE = 500


class AttributedSale(NamedTuple):
    event: int
    placement: str
    day: int
    item_id: str
    order_hash: int
    revenue: float


_DELETE = Query("""
    DELETE FROM placement_sales
    WHERE event IN (SELECT CAST(given.value AS BIGINT) FROM {texts} AS given)
""")
_RETAINED_DAYS = Query("""
    SELECT placement, day FROM {tuples} AS given CROSS JOIN placement_days
    WHERE placement = {field[0]} AND day = CAST({field[1]} AS INTEGER)
""")
_ORDER_COUNT = func.count(placement_sales.c.order_hash.distinct())
_TARGET = f"placement_sales ({', '.join(AttributedSale._fields)})"


def build_sale(click: conversions.ConversionEvent, sale: conversions.Sale) -> AttributedSale:
    """Return the row of `sale`. With no `order_id`, its order is the user and the second."""
    purchase = sale.purchase
    order = (purchase.user_id, purchase.order_id or purchase.timestamp // times.SECOND)
    return AttributedSale(
        purchase.event,
        str(click.placement),
        click.day,
        purchase.item_id,
        xxh3_64_intdigest(repr(order).encode()) >> 1,
        float(sale.revenue),
    )


def replace_sales(
    connection: Connection, before: Collection[AttributedSale], after: Collection[AttributedSale]
) -> None:
    """Delete `before`, and store those of `after` whose day has not expired."""
    if before:
        _DELETE.execute_with_list(connection, [sale.event for sale in before])
    if after:
        days = list({(sale.placement, sale.day) for sale in after})
        retained = set(_RETAINED_DAYS.fetch_rows(connection, days))
        if rows := [sale for sale in after if (sale.placement, sale.day) in retained]:
            get_dialect(connection).insert_rows(connection, _TARGET, rows)


def backfill_sales(store: Store, max_steps: int) -> None:
    """Store the sales of the clicks up to `sales_backfill_through`, newest first."""
    get_watermark = select(state.c.sales_backfill_through)
    for _ in range(max_steps):
        with store.read() as connection:
            if connection.scalar(get_watermark) is None:
                return
        with store.write() as connection:
            rows = connection.execute(
                select(clicks.c.event, events.c.user_id, events.c.item_id)
                .join(events, events.c.id == clicks.c.event)
                .where(clicks.c.event <= get_watermark.scalar_subquery())
                .order_by(clicks.c.event.desc())
                .limit(_BACKFILL_BATCH_SIZE)
            ).all()
            pairs = [(user_id, item_id) for _, user_id, item_id in rows]
            sales = [
                build_sale(click, sale)
                for pair_events in conversions.load_for_pairs(connection, pairs)
                for click, sale in conversions.attribute_sales(pair_events)
            ]
            replace_sales(connection, sales, sales)
            set_state(connection, sales_backfill_through=rows[-1].event - 1 if rows else None)


def count_orders(connection: Connection, scope: ReportScope) -> int:
    """Count the distinct orders with an attributed purchase."""
    query = select(_ORDER_COUNT).where(*scope.build_conditions(placement_sales.c.day))
    return connection.scalars(query).one()


def count_orders_by_day(connection: Connection, scope: ReportScope) -> dict[int, int]:
    """Like `count_orders`, for each day."""
    day = placement_sales.c.day
    query = select(day, _ORDER_COUNT).where(*scope.build_conditions(day)).group_by(day)
    return dict(connection.execute(query).all())


def list_top_items(
    connection: Connection, scope: ReportScope, limit: int
) -> list[tuple[str, int, float]]:
    """Return (item_id, purchases, revenue) of the `limit` items with the most revenue."""
    columns = placement_sales.c
    purchases, revenue = func.count(), func.sum(columns.revenue)
    query = (
        select(columns.item_id, purchases, revenue)
        .where(*scope.build_conditions(columns.day))
        .group_by(columns.item_id)
        .order_by(revenue.desc(), purchases.desc(), columns.item_id)
        .limit(limit)
    )
    return list(connection.execute(query))
