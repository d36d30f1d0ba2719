"""Each placement's totals, keyed by the day on which its lists were served."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from sqlalchemy import BigInteger, Connection, cast, delete, exists, func, select

from pgcn import times
from pgcn.store.analytics import conversions, report_keys
from pgcn.store.analytics.placement_sales import AttributedSale, build_sale, replace_sales
from pgcn.store.analytics.report_keys import ReportScope
from pgcn.store.database import Store
from pgcn.store.query import Query
from pgcn.store.schema import placement_days, placement_items, placement_positions, placement_sales

MAX_TRACKED_POSITION = 100  # Later positions count in the totals, but have no per-position row.

_ALL_DAYS = range(2**31 - 1)

PlacementDay = tuple[str, int]


class PlacementTotals(NamedTuple):
    """A placement's totals. Money is multiplied by `conversions.MONEY_SCALE`."""

    lists: int = 0
    items: int = 0  # distinct items; meaningful only for a single day
    clicks: int = 0
    purchases: int = 0
    revenue: float = 0
    returned: float = 0


_SUMS = [
    cast(func.sum(column), column.type) for column in placement_days.c[PlacementTotals._fields]
]
_MATCHES_DAY = "placement = :placement AND day = :day"
_ADD_LISTS = Query("""
    INSERT INTO placement_days VALUES (:placement, :day, :lists, :items, 0, 0, 0, 0)
    ON CONFLICT (placement, day) DO UPDATE SET
        lists = placement_days.lists + excluded.lists, items = placement_days.items + excluded.items
""")
_ADD_SHOWN = Query("""
    INSERT INTO placement_positions
    SELECT :placement, :day, CAST({field[0]} AS INTEGER), CAST({field[1]} AS BIGINT), 0
    FROM {tuples} AS given WHERE true
    ON CONFLICT (placement, day, position)
    DO UPDATE SET shown = placement_positions.shown + excluded.shown
""")
_KNOWN_ITEMS = Query("""
    SELECT CAST({collect}(given.value) AS TEXT) FROM {texts} AS given WHERE coalesce(
        (SELECT 1 FROM items WHERE item_id = given.value),
        (SELECT 1 FROM item_tallies WHERE item_id = given.value LIMIT 1)) = 1
""")
_ADD_ITEMS = Query("""
    INSERT INTO placement_items
    SELECT :placement, given.value, :day FROM {texts} AS given WHERE true
    ON CONFLICT (placement, item_id)
    DO UPDATE SET last_day = excluded.last_day WHERE placement_items.last_day < excluded.last_day
""")
# These never insert, so an expired day is not recreated.
_ADD_SALES = Query(f"""
    UPDATE placement_days SET clicks = clicks + :clicks, purchases = purchases + :purchases,
        revenue = revenue + :revenue, returned = returned + :returned WHERE {_MATCHES_DAY}
""")
_ADD_CLICKS = Query(f"""
    UPDATE placement_positions SET clicks = clicks + :clicks
    WHERE {_MATCHES_DAY} AND position = :position
""")


class MetricDeltas:
    """Pending increments to the placement totals."""

    def __init__(self) -> None:
        self._days: dict[PlacementDay, Counter[str]] = defaultdict(Counter)
        self._positions: Counter[tuple[str, int, int]] = Counter()
        self._sales: Counter[AttributedSale] = Counter()

    def add_contributions(
        self, sign: int, events_by_pair: Iterable[list[conversions.ConversionEvent]]
    ) -> None:
        """Add (`sign` 1) or subtract (-1) the clicks and sales of each (user, item) pair."""
        for events in events_by_pair:
            for click in conversions.deduplicate_clicks(
                [event for event in events if event.placement]
            ):
                self._days[str(click.placement), click.day]["clicks"] += sign
                self._positions[str(click.placement), click.day, click.position] += sign
            for click, sale in conversions.attribute_sales(events):
                self._days[str(click.placement), click.day].update(
                    purchases=sign, revenue=sign * sale.revenue, returned=sign * sale.returned
                )
                self._sales[build_sale(click, sale)] += sign

    def apply(self, connection: Connection) -> None:
        """Write the increments to the store."""
        for (placement, day), delta in self._days.items():
            if any(delta.values()):
                counts = {name: delta[name] for name in ("clicks", "purchases")}
                money = {name: float(delta[name]) for name in ("revenue", "returned")}
                _ADD_SALES.execute(connection, placement=placement, day=day, **counts, **money)
        for (placement, day, position), clicks in self._positions.items():
            if clicks and position <= MAX_TRACKED_POSITION:
                _ADD_CLICKS.execute(
                    connection, placement=placement, day=day, position=position, clicks=clicks
                )
        replace_sales(connection, -self._sales, +self._sales)


def find_known_items(connection: Connection, item_ids: Collection[str]) -> set[str]:
    """Return the `item_ids` that are in the catalog or have events.

    This excludes ids that appear only in a request's `candidates`, whose number is unbounded.
    """
    return set(_KNOWN_ITEMS.fetch_json(connection, list(item_ids))) if item_ids else set()


def add_lists(
    connection: Connection,
    placement_day: PlacementDay,
    spans: Mapping[tuple[int, int], int],
    item_ids: Collection[str],
) -> None:
    """Add served lists to the totals of `placement_day`.

    Args:
        spans: The number of lists for each (offset, length).
        item_ids: The items that those lists showed.
    """
    key = dict(zip(("placement", "day"), placement_day, strict=True))
    new_item_count = (
        _ADD_ITEMS.execute_with_list(connection, sorted(item_ids), **key).rowcount
        if item_ids
        else 0
    )
    _ADD_LISTS.execute(connection, lists=sum(spans.values()), items=new_item_count, **key)
    shown: Counter[int] = Counter()
    for (offset, length), lists in spans.items():
        shown.update(
            dict.fromkeys(range(offset + 1, min(offset + length, MAX_TRACKED_POSITION) + 1), lists)
        )
    _ADD_SHOWN.execute_with_list(connection, list(shown.items()), **key)


def sum_by_day(connection: Connection, scope: ReportScope) -> dict[int, PlacementTotals]:
    """Return the totals of each day that had a list."""
    day = placement_days.c.day
    rows = connection.execute(select(day, *_SUMS).where(*scope.build_conditions(day)).group_by(day))
    return {day: PlacementTotals(*sums) for day, *sums in rows}


def sum_by_placement(
    connection: Connection, days: range = _ALL_DAYS
) -> dict[tuple[str, bool], list[PlacementTotals]]:
    """Return the totals by (name, is_deleted). A name has one entry for each of its deletions."""
    columns, keys = placement_days.c, report_keys.get_report_keys(connection)
    query = select(columns.placement, *_SUMS).where(
        *ReportScope(days).build_conditions(columns.day)
    )
    totals = defaultdict(list)
    for key, *sums in connection.execute(query.group_by(columns.placement)):
        name = report_keys.get_placement_name(key)
        totals[name, key != keys.get(name, name)].append(PlacementTotals(*sums))
    return dict(totals)


def sum_by_position(connection: Connection, scope: ReportScope) -> list[tuple[int, int, int]]:
    """Return (position, times shown, clicks) for each position."""
    columns = placement_positions.c
    sums = (cast(func.sum(column), BigInteger) for column in (columns.shown, columns.clicks))
    query = select(columns.position, *sums).where(*scope.build_conditions(columns.day))
    rows = connection.execute(query.group_by(columns.position).order_by(columns.position))
    return [(position, shown, clicks) for position, shown, clicks in rows]


def count_items_shown(connection: Connection, scope: ReportScope) -> int | None:
    """Count the distinct items that were listed.

    Returns:
        None if a list was served after `scope.days`, since only an item's last day is stored.
    """
    later = scope._replace(days=range(scope.days.stop, _ALL_DAYS.stop))
    if connection.scalar(select(exists().where(*later.build_conditions(placement_days.c.day)))):
        return None
    columns = placement_items.c
    count = func.count() if scope.report_key else func.count(columns.item_id.distinct())
    return connection.scalars(select(count).where(*scope.build_conditions(columns.last_day))).one()


def delete_expired_days(store: Store, cutoff: int) -> None:
    """Delete the totals of days that began before the timestamp `cutoff`."""
    first_retained_day = -(-cutoff // times.DAY)
    with store.read() as connection:
        expired = select(placement_days.c.placement).where(
            placement_days.c.day < first_retained_day
        )
        names = set(connection.scalars(expired))
    for name in names:
        with store.write() as connection:
            for day in (
                placement_days.c.day,
                placement_positions.c.day,
                placement_items.c.last_day,
                placement_sales.c.day,
            ):
                is_expired = day.table.c.placement == name, day < first_retained_day
                connection.execute(delete(day.table).where(*is_expired))
