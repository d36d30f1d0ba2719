"""Placement reports: lists served, clicks, purchases and revenue."""

from collections.abc import Iterable
from datetime import date, timedelta
from typing import Any

from pydantic import BaseModel, Field
from sqlalchemy import Connection

from pgcn import times
from pgcn.errors import UserError
from pgcn.store import catalog
from pgcn.store.analytics import placement_metrics, placement_sales, report_keys
from pgcn.store.analytics.conversions import MONEY_SCALE, WINDOW_DAYS
from pgcn.store.analytics.placement_metrics import PlacementTotals
from pgcn.store.analytics.report_keys import ReportScope

DEFAULT_DAYS, MAX_DAYS = 30, 3660
TOP_ITEM_COUNT = 20

_EPOCH, _LAST_DATE = date(1970, 1, 1), date(2999, 12, 31)


class PlacementMetrics(BaseModel):
    lists: int
    clicks: int
    click_rate: float | None = Field(description="Clicks for each list.")
    purchases: int = Field(description="Purchase events that followed a click on their item.")
    revenue: float = Field(description="Of those purchases, less returns.")
    returned: float


class CoverageMetrics(PlacementMetrics):
    orders: int = Field(description="Distinct orders among those purchases.")
    items_shown: int | None = Field(description="Null for a period that later lists follow.")
    catalogue_share: float | None = Field(description="Against the items available now.")


class DailyMetrics(CoverageMetrics):
    """The lists served on one UTC day, and all conversions attributed to them since."""

    day: date


class PositionMetrics(BaseModel):
    position: int
    shown: int
    clicks: int
    click_rate: float


class ItemMetrics(BaseModel):
    item_id: str
    title: str | None
    purchases: int
    revenue: float


class PlacementReport(CoverageMetrics):
    placement: str
    start_date: date
    end_date: date
    currency: str | None = Field(description="`PGCN_CURRENCY`. No amount is converted.")
    window_days: int = Field(description="From a click to the last purchase that counts.")
    top_items: list[ItemMetrics] = Field(description="The items with the most revenue.")
    positions: list[PositionMetrics]
    days: list[DailyMetrics] = Field(description="Oldest first. Days with no list are left out.")


def get_day_range(
    days: int | None = None, start_date: date | None = None, end_date: date | None = None
) -> range:
    """Return a period's day numbers since 1970, from at most two of the arguments.

    Both dates are included. By default the period ends today, and has `DEFAULT_DAYS` days.

    Raises:
        UserError: The arguments describe no period of 1 to `MAX_DAYS` days.
    """
    if days and start_date and end_date:
        raise UserError("give at most two of days, start_date and end_date")
    if not all(_EPOCH <= day <= _LAST_DATE for day in (start_date, end_date) if day):
        raise UserError(f"a date must be in the years {_EPOCH.year} to {_LAST_DATE.year}")
    stop = ((end_date - _EPOCH).days if end_date else times.now() // times.DAY) + 1
    start = (start_date - _EPOCH).days if start_date else stop - (days or DEFAULT_DAYS)
    day_range = range(start, start + days if days else stop)
    if not day_range:
        raise UserError("the start date must not be after the end date")
    if len(day_range) > MAX_DAYS:
        raise UserError(f"a report may cover at most {MAX_DAYS:,} days")
    return day_range


def to_date(day: int) -> date:
    """Convert a day number since 1970 to a date."""
    return _EPOCH + timedelta(day)


def sum_metrics(totals: Iterable[PlacementTotals]) -> PlacementMetrics:
    """Add up `totals`, and convert money to currency units."""
    return PlacementMetrics(
        **_compute_metric_fields(PlacementTotals(*map(sum, zip(*totals, strict=True))))
    )


def build_placement_report(
    connection: Connection,
    placement: str,
    days: range,
    catalog_size: int,
    currency: str | None,
    item_count: int = TOP_ITEM_COUNT,
) -> PlacementReport:
    """Build the report on `placement`, or on all placements if it is empty.

    Args:
        days: Day numbers since 1970.
        catalog_size: The number of available items, the denominator of `catalogue_share`.
        item_count: The maximum length of `top_items`.
    """

    def compute_coverage(shown_count: int | None) -> dict[str, Any]:
        is_known = catalog_size and shown_count is not None
        share = min(1, (shown_count or 0) / catalog_size) if is_known else None
        return {"items_shown": shown_count, "catalogue_share": share}

    scope = ReportScope(days, report_keys.get_report_keys(connection).get(placement, placement))
    by_day = placement_metrics.sum_by_day(connection, scope)
    orders_by_day = placement_sales.count_orders_by_day(connection, scope)
    return PlacementReport(
        placement=placement,
        start_date=to_date(days[0]),
        end_date=to_date(days[-1]),
        currency=currency,
        window_days=WINDOW_DAYS,
        **sum_metrics(by_day.values()).model_dump(),
        orders=placement_sales.count_orders(connection, scope),
        **compute_coverage(placement_metrics.count_items_shown(connection, scope)),
        top_items=_load_top_items(connection, scope, item_count),
        positions=[
            PositionMetrics(
                position=position, shown=shown, clicks=clicks, click_rate=clicks / shown
            )
            for position, shown, clicks in placement_metrics.sum_by_position(connection, scope)
        ],
        days=[
            DailyMetrics(
                day=to_date(day),
                orders=orders_by_day.get(day, 0),
                **_compute_metric_fields(totals),
                # The sum over placements would count an item several times.
                **compute_coverage(totals.items if placement else None),
            )
            for day, totals in sorted(by_day.items())
        ],
    )


def _load_top_items(connection: Connection, scope: ReportScope, limit: int) -> list[ItemMetrics]:
    rows = placement_sales.list_top_items(connection, scope, limit)
    items = catalog.get_items(connection, {item_id for item_id, _, _ in rows})
    return [
        ItemMetrics(
            item_id=item_id,
            title=items[item_id].title if item_id in items else None,
            purchases=purchases,
            revenue=revenue / MONEY_SCALE,
        )
        for item_id, purchases, revenue in rows
    ]


def _compute_metric_fields(totals: PlacementTotals) -> dict[str, Any]:
    return {
        "lists": totals.lists,
        "clicks": totals.clicks,
        "click_rate": totals.clicks / totals.lists if totals.lists else None,
        "purchases": totals.purchases,
        "revenue": totals.revenue / MONEY_SCALE,
        "returned": totals.returned / MONEY_SCALE,
    }
