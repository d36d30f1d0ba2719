"""Users' attributes: one flat object for each user who has any."""

from collections.abc import Collection, Mapping
from contextlib import suppress

from sqlalchemy import Connection, select

from pgcn.errors import NotFound
from pgcn.model.data.contexts import ContextValues
from pgcn.store.dialects import get_dialect
from pgcn.store.query import Query
from pgcn.store.schema import user_attributes
from pgcn.store.state import increment_counter
from pgcn.validation import parse_flat_object, serialize_flat_object, validate_flat_object

_SELECT = Query("""
    SELECT CAST({collect}({array}(user_id, attributes)) AS TEXT)
    FROM {texts} AS given CROSS JOIN user_attributes WHERE user_id = given.value
""")
_DELETE = Query(
    "DELETE FROM user_attributes WHERE user_id IN (SELECT given.value FROM {texts} AS given)"
)
# With EXISTS, PostgreSQL may scan the whole index.
_WITH_EVENTS = Query("""
    SELECT CAST({collect}(given.value) AS TEXT) FROM {texts} AS given
    WHERE (SELECT 1 FROM events WHERE user_id = given.value LIMIT 1) = 1
""")


def read_attributes(connection: Connection, user_ids: Collection[str]) -> dict[str, ContextValues]:
    """Return the attributes of those `user_ids` that have any, in one statement."""
    rows = _SELECT.fetch_json(connection, list(user_ids))
    return {user_id: parse_flat_object(text) for user_id, text in rows}


def get_attributes(connection: Connection, user_id: str) -> ContextValues:
    """Return one user's attributes. Raises `NotFound` if they have no events either."""
    if not find_known_users(connection, [user_id]):
        raise NotFound(f"there is no user {user_id!r}")
    return read_attributes(connection, [user_id]).get(user_id, {})


def find_known_users(connection: Connection, user_ids: Collection[str]) -> set[str]:
    """Return the `user_ids` that have attributes or events."""
    with_events = _WITH_EVENTS.fetch_json(connection, list(user_ids))
    return {*with_events, *read_attributes(connection, user_ids)}


def list_attributes_after(connection: Connection, after: str, limit: int) -> list[tuple[str, str]]:
    """Return up to `limit` user ids that sort after `after`, each with its attributes as JSON."""
    user_id = user_attributes.c.user_id
    query = select(user_attributes).where(user_id > after).order_by(user_id).limit(limit)
    return [(row.user_id, row.attributes) for row in connection.execute(query)]


def replace_attributes(connection: Connection, attributes: Mapping[str, ContextValues]) -> None:
    """Replace the attributes of each user id. An empty object deletes them.

    The counter `edits` moves if the attributes of a user with events change.
    """
    stored = dict(_SELECT.fetch_json(connection, list(attributes)))
    changed = {
        user_id: text
        for user_id, values in attributes.items()
        if (text := serialize_flat_object(values)) != stored.get(user_id)
    }
    if not changed:
        return
    _DELETE.execute_with_list(connection, list(changed.keys() & stored.keys()))
    if rows := [(user_id, text) for user_id, text in changed.items() if text]:
        target = "user_attributes (user_id, attributes)"
        get_dialect(connection).insert_rows(connection, target, rows)
    if _WITH_EVENTS.fetch_json(connection, list(changed)):
        increment_counter(connection, "edits")


def merge_attributes(connection: Connection, source: str, target: str) -> None:
    """Delete the attributes of `source`, and give `target` those it lacks if all of them fit."""
    stored = read_attributes(connection, [source, target])
    if source in stored:
        merged = stored.get(target, {})
        with suppress(ValueError):
            merged = validate_flat_object({**stored[source], **merged})
        replace_attributes(connection, {source: {}, target: merged})
