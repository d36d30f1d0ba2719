"""Reading users' events."""

from collections.abc import Collection, Iterator, Sequence

from sqlalchemy import Connection, select

from pgcn.model.data.event_types import EventCategory, expand_spellings, list_spellings
from pgcn.model.ranking.data_source import History
from pgcn.store.database import Store
from pgcn.store.query import Query, format_literals
from pgcn.store.schema import events
from pgcn.validation import Event

SELECT_EVENTS = select(*(events.c[name] for name in Event._fields))
# A view is the line of no order, so for most events the index has all that is read.
ORDER_ID = "CASE WHEN type <> 'view' THEN order_id END"

_IMPRESSION_TYPES = format_literals(list_spellings(EventCategory.IMPRESSION))
# The first test spares most events the lookup in the list, which is half the cost of a scan.
IS_NOT_IMPRESSION = f"(e.type = 'view' OR e.type NOT IN {_IMPRESSION_TYPES})"
# SQLite rounds numbers in JSON, which would make the very largest infinite.
VALUE = "CASE WHEN e.value > 1e30 THEN 1e30 ELSE e.value END"
RATING_TYPES = format_literals(list_spellings(EventCategory.RATING))
_RECENT = Query(f"""
    SELECT CAST({{collect}}({{json}}((
        SELECT {{collect}}({{array}}(item_id, type, timestamp, amount, basket))
        FROM (SELECT item_id, type, timestamp, {VALUE} AS amount, {ORDER_ID} AS basket
              FROM events AS e WHERE user_id = given.value AND {IS_NOT_IMPRESSION}
              ORDER BY timestamp DESC, id DESC LIMIT :limit) AS recent
    ))) AS TEXT)
    FROM {{texts}} AS given
""")
_ITEM_EVENTS = Query(f"""
    SELECT CAST({{collect}}({{array}}(item_id, type, latest, rating, NULL)) AS TEXT)
    FROM (SELECT item_id, e.type, max(timestamp) AS latest,
                 CASE WHEN e.type IN {RATING_TYPES} THEN {VALUE} END AS rating
          FROM {{texts}} AS given CROSS JOIN events AS e {{by_item}}
          WHERE user_id = :user_id AND item_id = given.value AND {IS_NOT_IMPRESSION}
          GROUP BY 1, 2, 4 ORDER BY 3 DESC) AS found
""")
_SEEN_ITEMS = Query(f"""
    SELECT CAST({{collect}}(item_id) AS TEXT)
    FROM (SELECT DISTINCT item_id FROM events AS e {{by_item}}
          WHERE user_id = :user_id AND {IS_NOT_IMPRESSION}
            AND (:any_type OR e.type IN (SELECT given.value FROM {{texts}} AS given))) AS seen
""")


def read_recent(connection: Connection, user_ids: Sequence[str], limit: int) -> list[History]:
    """The last events of each user, in one statement."""
    return [history or [] for history in _RECENT.fetch_json(connection, user_ids, limit=limit)]


def read_item_events(connection: Connection, user_id: str, item_ids: Sequence[str]) -> History:
    """The user's last event of each type with each of these items, however long ago."""
    return _ITEM_EVENTS.fetch_json(connection, item_ids, user_id=user_id)


def read_seen_items(connection: Connection, user_id: str, types: Collection[str]) -> list[str]:
    """The items on which the user has an event of these canonical types, or of any if none."""
    spellings = expand_spellings(types)
    return _SEEN_ITEMS.fetch_json(connection, spellings, user_id=user_id, any_type=not types)


def read_event_page(
    connection: Connection, user_id: str, limit: int, offset: int = 0
) -> list[Event]:
    """Whole events, newest first."""
    newest_first = events.c.timestamp.desc(), events.c.id.desc()
    query = SELECT_EVENTS.where(events.c.user_id == user_id).order_by(*newest_first)
    return [Event(*row) for row in connection.execute(query.limit(limit).offset(offset))]


def list_users(connection: Connection, after: str, limit: int) -> list[str]:
    """The next user ids, in order of their bytes."""
    user_id = events.c.user_id
    query = select(user_id).where(user_id > after).group_by(user_id).order_by(user_id)
    return list(connection.scalars(query.limit(limit)))


def iterate_user_blocks(store: Store, size: int) -> Iterator[list[str]]:
    """Every user id, with no connection held between blocks."""
    block = [""]
    while True:
        with store.read() as connection:
            block = list_users(connection, block[-1], size)
        if not block:
            return
        yield block
