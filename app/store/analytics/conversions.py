"""Loading clicks, purchases and returns, netting the returns, and last-click attribution."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from sqlalchemy import Connection, select

from pgcn import times
from pgcn.model.data.event_types import EventCategory, get_undone_type, list_spellings
from pgcn.store.query import Query, format_literals
from pgcn.store.schema import state

WINDOW_DAYS = 7  # from a click to the last purchase that counts for its list
# Money is stored as integer multiples of 1 / MONEY_SCALE, so sums are exact.
MONEY_SCALE = 10_000

_MAX_LINE_AMOUNT = 1e15
_PURCHASES = list_spellings(EventCategory.PURCHASE)
_RETURNS = [
    name for name in list_spellings(EventCategory.UNDO) if get_undone_type(name) == "purchase"
]
MONEY_TYPES = format_literals(_PURCHASES + _RETURNS)


class ConversionEvent(NamedTuple):
    """A click, a purchase or a return. The last four fields apply only to a click."""

    user_id: str
    item_id: str
    timestamp: int
    event: int
    type: str
    quantity: float
    price: float | None
    order_id: str | None
    recommendation_id: str | None
    experiment: int | None
    placement: str | None
    day: int
    position: int


@dataclass(slots=True)
class Sale:
    purchase: ConversionEvent
    net_quantity: float  # the quantity that has not been returned
    revenue: int  # net of returns
    returned: int = 0


def _clamp_for_json(column: str) -> str:
    """Clamp `column`, since SQLite's JSON rounds the largest doubles up to infinity."""
    return f"CASE WHEN {column} > 1e30 THEN 1e30 ELSE {column} END"


def _build_query(given: str, events_table: str, condition: str) -> Query:
    return Query(f"""
        SELECT CAST({{collect}}({{array}}(
            e.user_id, e.item_id, e.timestamp, e.id, e.type,
            coalesce({_clamp_for_json("e.value")}, 1), {_clamp_for_json("e.price")},
            e.order_id, e.recommendation_id, c.experiment, c.placement, c.day, c.position)) AS TEXT)
        FROM {given} AS given CROSS JOIN {events_table} LEFT JOIN clicks AS c ON c.event = e.id
        WHERE {condition} AND e.id + 0 <= (SELECT attributed_through FROM state)
          AND (c.event IS NOT NULL OR e.type IN {MONEY_TYPES})
    """)


_SELECT_BY_USERS = _build_query("{texts}", "events AS e", "e.user_id = given.value")
_SELECT_BY_PAIRS = _build_query(
    "{tuples}", "events AS e {by_item}", "e.user_id = {field[0]} AND e.item_id = {field[1]}"
)


def get_attributed_through(connection: Connection) -> int | None:
    """Return the id of the last attributed event, or None if no placement was ever saved."""
    through: int | None = connection.scalar(select(state.c.attributed_through))
    return through


def load_for_users(connection: Connection, user_ids: Sequence[str]) -> list[list[ConversionEvent]]:
    """Return the events of `user_ids`, grouped by (user, item) and ordered by timestamp."""
    return _load_grouped(connection, _SELECT_BY_USERS, user_ids)


def load_for_pairs(
    connection: Connection, pairs: Sequence[tuple[str, str]]
) -> list[list[ConversionEvent]]:
    """Like `load_for_users`, for (user_id, item_id) `pairs`."""
    return _load_grouped(connection, _SELECT_BY_PAIRS, pairs)


def _load_grouped(
    connection: Connection, query: Query, given: Sequence[object]
) -> list[list[ConversionEvent]]:
    rows = query.fetch_json(connection, list(set(given))) if given else []
    events = map(ConversionEvent._make, sorted(rows))
    return [list(group) for _, group in groupby(events, attrgetter("user_id", "item_id"))]


def get_timestamp_upper_bound(timestamp: int) -> int:
    """Return the end of the second if `timestamp` is a whole second, as most clients send."""
    return timestamp + times.SECOND - 1 if timestamp % times.SECOND == 0 else timestamp


def deduplicate_clicks(clicks: Sequence[ConversionEvent]) -> list[ConversionEvent]:
    """Keep one click per recommendation id. `clicks` are those of one (user, item) pair."""
    return list({click.recommendation_id: click for click in clicks}.values())


def compute_net_sales(events: Sequence[ConversionEvent]) -> list[Sale]:
    """Return the sales of one (user, item) pair, net of returns.

    A return is deducted from its own order, or else from the latest purchases before it.
    """
    sales: list[Sale] = []
    returnable: list[Sale] = []
    by_order: dict[str, list[Sale]] = {}
    for event in sorted(events, key=_get_netting_order):
        if event.type in _PURCHASES:
            sales.append(
                sale := Sale(event, event.quantity, _compute_amount(event.price, event.quantity))
            )
            returnable.append(sale)
            if event.order_id:
                by_order.setdefault(event.order_id, []).append(sale)
        elif event.type in _RETURNS:
            _apply_return(event, by_order.get(event.order_id or "", returnable))
    return sales


def attribute_sales(events: Sequence[ConversionEvent]) -> Iterator[tuple[ConversionEvent, Sale]]:
    """Yield (last click, sale) for each sale within `WINDOW_DAYS` after a click on its item."""
    clicks = [event for event in events if event.placement]
    for sale in compute_net_sales(events) if clicks else ():
        purchase = sale.purchase
        earlier_click_count = bisect_right(
            clicks, get_timestamp_upper_bound(purchase.timestamp), key=attrgetter("timestamp")
        )
        if purchase.placement:
            yield purchase, sale
        elif (
            earlier_click_count
            and purchase.timestamp - clicks[earlier_click_count - 1].timestamp
            <= WINDOW_DAYS * times.DAY
        ):
            yield clicks[earlier_click_count - 1], sale


def _get_netting_order(event: ConversionEvent) -> tuple[int, bool]:
    is_return = event.type in _RETURNS
    return get_timestamp_upper_bound(event.timestamp) if is_return else event.timestamp, is_return


def _apply_return(return_event: ConversionEvent, sales: list[Sale]) -> None:
    remaining = return_event.quantity
    while remaining and sales:
        sale = sales[-1]
        quantity = min(remaining, sale.net_quantity)
        price = sale.purchase.price if return_event.price is None else return_event.price
        refund = min(sale.revenue, _compute_amount(price, quantity))
        sale.net_quantity, remaining = sale.net_quantity - quantity, remaining - quantity
        sale.revenue, sale.returned = sale.revenue - refund, sale.returned + refund
        if not sale.net_quantity:
            sales.pop()


def _compute_amount(price: float | None, quantity: float) -> int:
    return round(min((price or 0) * quantity, _MAX_LINE_AMOUNT) * MONEY_SCALE)
