"""Deduplication of purchases and returns that several origins report with different timestamps.

An origin is the API, all imports, or one tracker message. Within one origin the default duplicate
rule applies, since an order may have several lines for one item.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from sqlalchemy import Connection

from pgcn.model.data.event_types import PURCHASES, RETURNS, VOID_ORDER, get_canonical_type
from pgcn.store.histories import VALUE
from pgcn.store.query import Query, format_literals
from pgcn.validation import Event

# A tracker event's `event_id` is this prefix, its message id, a slash and an index.
TRACKER_PREFIX = "segment:"
TYPES = frozenset((*PURCHASES, *RETURNS))

# A purchase with no order id, as all are from release 0.1.0, is matched by timestamp. The || keeps
# the planner from probing the index once for each spelling.
_STORED_LINES = Query(f"""
    SELECT CAST({{collect}}({{array}}(
        e.id, e.import_number, e.user_id, e.item_id, e.type, e.timestamp,
        {VALUE}, e.event_id, NULL, e.order_id)) AS TEXT)
    FROM {{tuples}} AS given CROSS JOIN events AS e {{by_item}}
    WHERE e.user_id = {{field[0]}} AND e.item_id = {{field[1]}}
      AND e.type || '' IN {format_literals([*PURCHASES, *RETURNS, VOID_ORDER])}
      AND (e.order_id = {{field[2]}}
           OR e.order_id IS NULL AND e.timestamp = CAST({{field[3]}} AS BIGINT))
""")


@dataclass(slots=True)
class _OrderLine:
    """One user's item in one order."""

    net_quantity: float = 0  # purchased minus returned
    purchased_at: int = 0
    origins: set[tuple[str, str]] = field(default_factory=set)  # (event type, origin)

    def has_type(self, event_type: str) -> bool:
        return any(reported_type == event_type for reported_type, _ in self.origins)


class OrderDeduplicator:
    """Tracks the stored order lines that incoming events refer to, and those accepted since."""

    def __init__(self) -> None:
        self._lines: dict[tuple[str, str, str | int | None], _OrderLine] = defaultdict(_OrderLine)

    def load_lines(self, connection: Connection, incoming: Sequence[Event]) -> None:
        """Load the stored lines of the orders in `incoming`."""
        keys = {
            (*event[:2], event.order_id, event.timestamp if event.type == VOID_ORDER else None)
            for event in incoming
        }
        rows = (
            {row[0]: row for row in _STORED_LINES.fetch_json(connection, list(keys))}
            if keys
            else {}
        )
        for _, import_number, *fields in rows.values():
            self._add_event(Event(*fields), import_number is not None)

    def accept_event(self, event: Event, is_imported: bool) -> Event | None:
        """Return the event to store for `event`, or None if another origin already reported it.

        A void of a purchased line becomes a return.
        """
        line = self._lines[_get_line_key(event)]
        if event.type == VOID_ORDER:
            line_by_timestamp = self._lines.get((*event[:2], event.timestamp))
            if not line.origins and line_by_timestamp and line_by_timestamp.has_type("purchase"):
                event, line = event._replace(order_id=None), line_by_timestamp
            if line.has_type("purchase") and not line.has_type(VOID_ORDER):
                if line.net_quantity <= 0:
                    return None
                event = _convert_to_return(event, line)
        elif line.origins:
            event_type, _ = origin = _get_origin(event, is_imported)
            is_reported = line.has_type(event_type) and (
                event_type == "purchase" or line.net_quantity <= 0
            )
            if is_reported and origin not in line.origins:
                return None
        self._add_event(event, is_imported)
        return event

    def _add_event(self, event: Event, is_imported: bool) -> None:
        line, quantity = (
            self._lines[_get_line_key(event)],
            1 if event.value is None else event.value,
        )
        line.origins.add(origin := _get_origin(event, is_imported))
        if origin[0] == "purchase":
            line.net_quantity += quantity
            line.purchased_at = max(line.purchased_at, event.timestamp or 0)
        elif origin[0] == "return":
            line.net_quantity -= quantity


def is_order_event(event: Event) -> bool:
    """Return whether `event` is a void, or a purchase or return with an order id."""
    return event.type == VOID_ORDER or (event.order_id is not None and event.type in TYPES)


def _get_line_key(event: Event) -> tuple[str, str, str | int | None]:
    return event.user_id, event.item_id, event.order_id or event.timestamp


def _get_origin(event: Event, is_imported: bool) -> tuple[str, str]:
    if event.event_id and event.event_id.startswith(TRACKER_PREFIX):
        return get_canonical_type(event.type), event.event_id.rpartition("/")[0]
    return get_canonical_type(event.type), "import" if is_imported else "api"


def _convert_to_return(void: Event, line: _OrderLine) -> Event:
    """Return an event that returns the line's net quantity, dated no earlier than its purchase."""
    timestamp = void.timestamp and max(void.timestamp, line.purchased_at)
    return Event(*void[:2], "return", timestamp, line.net_quantity, order_id=void.order_id)
