"""The events of a tracker's refund that names an order and no products."""

from math import isclose
from typing import NamedTuple

from sqlalchemy import Connection, select

from pgcn.model.data.event_types import PURCHASES, RETURNS
from pgcn.store.schema import events
from pgcn.validation import Event


class OrderRefund(NamedTuple):
    position: int
    template: Event  # Each line's event is this one, with the line's item, value and price.
    total: float | None  # the refunded amount; None for the whole order


def build_refund_events(connection: Connection, refund: OrderRefund) -> list[Event]:
    """Return one event for each purchased line, or none if the user has no such order.

    A partial refund returns the same fraction of every line, so the amounts add up to `total`.
    """
    template, row = refund.template, events.c
    query = select(
        row.user_id, row.item_id, row.type, row.timestamp, row.value, row.event_id, row.price
    )
    of_order = row.user_id == template.user_id, row.order_id == template.order_id
    lines = [Event(*line) for line in connection.execute(query.where(*of_order).order_by(row.id))]
    purchases = [line for line in lines if line.type in PURCHASES]
    returns = [line for line in lines if line.type in RETURNS]
    fraction = _compute_fraction(refund.total, purchases, returns)
    return [
        template._replace(
            item_id=line.item_id,
            value=line.value if fraction == 1 else _get_quantity(line) * fraction,
            price=line.price,
            event_id=f"{template.event_id}/{index}",
        )
        for index, line in enumerate(purchases)
    ]


def _compute_fraction(total: float | None, purchases: list[Event], returns: list[Event]) -> float:
    """Return `total` as a fraction of the order's amount, or 1 if it covers the balance."""
    if total is None:
        return 1
    prices = {line.item_id: line.price or 0 for line in purchases}

    def sum_amounts(lines: list[Event]) -> float:
        return sum(
            _get_quantity(line)
            * (prices.get(line.item_id, 0) if line.price is None else line.price)
            for line in lines
        )

    order_amount, refunded_amount = sum_amounts(purchases), total + sum_amounts(returns)
    if refunded_amount > order_amount or isclose(refunded_amount, order_amount):
        return 1
    return total / order_amount


def _get_quantity(line: Event) -> float:
    return 1 if line.value is None else line.value
