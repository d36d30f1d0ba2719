"""Duplicate detection: which incoming events are new."""

from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Any

from sqlalchemy import Connection

from pgcn.errors import Conflict
from pgcn.store.events import orders
from pgcn.store.query import Query
from pgcn.validation import Event

_CONTENT_FIELDS = ("user_id", "item_id", "type", "timestamp", "value", "price", "order_id")
_LEGACY_FIELD_COUNT = 5  # Release 0.1.0 stored only this many of those fields.
get_content = itemgetter(*map(Event._fields.index, _CONTENT_FIELDS))

Content = tuple[Any, ...]

_COLUMNS = f"""{", ".join(f"e.{name}" for name in _CONTENT_FIELDS)}, e.recommendation_id,
               e.event_id, e.sent_timestamp, e.id <= (SELECT plain_through FROM state)"""
_SELECT_BY_EVENT_IDS = Query(f"""
    SELECT {_COLUMNS} FROM {{texts}} AS given CROSS JOIN events AS e
    WHERE e.event_id = given.value
""")
# The second SELECT finds future-dated events. Most stores have none, and then it costs nothing.
_SELECT_BY_KEYS = Query(f"""
    SELECT {_COLUMNS} FROM {{tuples}} AS given CROSS JOIN events AS e
    WHERE e.user_id = {{field[0]}} AND e.item_id = {{field[1]}}
      AND e.type = {{field[2]}} AND e.timestamp = CAST({{field[3]}} AS BIGINT)
    UNION ALL
    SELECT {_COLUMNS} FROM (
        SELECT DISTINCT {{field[0]}} AS user_id, CAST({{field[3]}} AS BIGINT) AS sent_at
        FROM {{tuples}} AS given
        WHERE (SELECT 1 FROM events WHERE sent_timestamp IS NOT NULL LIMIT 1) IS NOT NULL
    ) AS sent CROSS JOIN events AS e
    WHERE e.user_id = sent.user_id AND e.sent_timestamp = sent.sent_at
""")
# With EXISTS ... OR EXISTS, PostgreSQL would scan the whole index.
_ACTIVE_USERS = Query("""
    SELECT CAST({collect}(given.value) AS TEXT) FROM {texts} AS given
    WHERE coalesce(
        (SELECT 1 FROM events
         WHERE user_id = given.value AND timestamp BETWEEN :first AND :last LIMIT 1),
        (SELECT 1 FROM events
         WHERE user_id = given.value AND sent_timestamp BETWEEN :first AND :last LIMIT 1)) = 1
""")
_PREFILTER_MIN_EVENTS = 2000
_MAX_TIMESTAMP = 2**62


class EventIdConflict(Conflict):
    def __init__(self, index: int, event_id: str) -> None:
        super().__init__(f"event_id {event_id!r} already names a different event")
        self.index = index


class DuplicateDetector:
    """Checks events against the stored ones that match `incoming`, and those accepted since."""

    def __init__(
        self,
        connection: Connection | None = None,
        incoming: Sequence[Event] = (),
        is_imported: bool = False,
    ) -> None:
        self._orders = orders.OrderDeduplicator()
        self._is_imported = is_imported
        self._by_id: dict[str, list[Content]] = {}
        self._contents: set[Content] = set()
        self._has_legacy_events = False
        # Maps (user_id, sent timestamp) of future-dated events to their stored timestamp.
        self.stored_timestamps: dict[tuple[str, int | None], int] = {}
        if connection is not None:
            self._load_matches(connection, incoming)

    def _load_matches(self, connection: Connection, incoming: Sequence[Event]) -> None:
        if ids := {event.event_id for event in incoming if event.event_id}:
            for row in _SELECT_BY_EVENT_IDS.fetch_rows(connection, list(ids)):
                self._by_id[row[-3]] = self._list_possible_contents(row)

        timed = [event for event in incoming if event.timestamp is not None]
        timestamps = [event.timestamp or 0 for event in timed]
        if keys := {
            event[:4]: None for event in _filter_by_active_users(connection, timed, timestamps)
        }:
            for row in _SELECT_BY_KEYS.fetch_rows(connection, list(keys)):
                for content in self._list_possible_contents(row):
                    self._contents.update((content, (content, row[-4])))
                if (sent_timestamp := row[-2]) is not None:
                    self.stored_timestamps[row[0], sent_timestamp] = row[3]

        lines = list(filter(orders.is_order_event, incoming))
        self._orders.load_lines(
            connection, _filter_by_active_users(connection, lines, (0, _MAX_TIMESTAMP))
        )

    def find_conflicts(self, batch: Sequence[Event | None]) -> Iterator[EventIdConflict]:
        """Yield an error for each event whose `event_id` already belongs to a different event."""
        in_batch: dict[str, list[Content]] = {}
        for index, event in enumerate(batch):
            if event and (event_id := event.event_id):
                content = get_content(event)
                originals = self._by_id.get(event_id) or in_batch.setdefault(event_id, [content])
                if content != originals[0] and not any(
                    _is_retry(content, original) for original in originals
                ):
                    yield EventIdConflict(index, event_id)

    def accept_new_events(self, batch: Sequence[Event | None]) -> list[Event]:
        """Return the new events of `batch`. Only the first with a given `event_id` can be new."""
        new, contents = [], self._contents
        for event in filter(None, batch):
            content = deduplication_key = get_content(event)
            # A click is distinct per list. An order event is a duplicate whatever its list.
            if event.recommendation_id and event.type not in orders.TYPES:
                deduplication_key = content, event.recommendation_id
            if event.event_id:
                if event.event_id in self._by_id:
                    continue
                self._by_id[event.event_id] = [content]
            elif event.timestamp is not None and (
                deduplication_key in contents
                or (self._has_legacy_events and content[:_LEGACY_FIELD_COUNT] in contents)
            ):
                continue
            contents.update((content, deduplication_key))
            if not orders.is_order_event(event):
                new.append(event)
            elif line := self._orders.accept_event(event, self._is_imported):
                new.append(line)
        return new

    def _list_possible_contents(self, row: tuple[Any, ...]) -> list[Content]:
        """Return the contents that a resent copy of the stored `row` may have.

        For a row from release 0.1.0 they omit the price and order id, which a reimport may now
        supply.
        """
        sent_timestamp, is_legacy = row[-2:]
        self._has_legacy_events |= is_legacy
        content = row[: _LEGACY_FIELD_COUNT if is_legacy else len(_CONTENT_FIELDS)]
        return (
            [content]
            if sent_timestamp is None
            else [content, _replace_timestamp(content, sent_timestamp)]
        )


def _is_retry(content: Content, original: Content) -> bool:
    # A retry with no timestamp matches its original, which got one on arrival.
    return content[: len(original)] in (original, _replace_timestamp(original, None))


def _replace_timestamp(content: Content, timestamp: int | None) -> Content:
    return (*content[:3], timestamp, *content[4:])


def _filter_by_active_users(
    connection: Connection, events: list[Event], timestamps: Sequence[int]
) -> list[Event]:
    """Prefilter a large batch to users with stored events in the range of `timestamps`."""
    if len(events) < _PREFILTER_MIN_EVENTS:
        return events
    user_ids = list({event.user_id for event in events})
    active = set(
        _ACTIVE_USERS.fetch_json(connection, user_ids, first=min(timestamps), last=max(timestamps))
    )
    return [event for event in events if event.user_id in active]
