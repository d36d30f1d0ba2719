"""Merging and erasing a user."""

from collections.abc import Collection

from sqlalchemy import Connection, delete, exists, select, update

from pgcn.model.data.event_types import PURCHASES, RETURNS
from pgcn.store import snapshots, user_attributes
from pgcn.store.analytics import assignments, attribution, user_lists
from pgcn.store.database import Store
from pgcn.store.events import aggregates, identities, tombstones
from pgcn.store.query import Query, format_literals
from pgcn.store.schema import events
from pgcn.store.state import increment_counter
from pgcn.validation import Event

# Of two events that differ only in their user, one without an `event_id` is a duplicate.
# For an EXISTS, PostgreSQL may compare every pair.
_DELETE_DUPLICATES = Query(f"""
    DELETE FROM events WHERE user_id = :user_id AND event_id IS NULL AND 1 = (
        SELECT 1 FROM events AS duplicate
        WHERE duplicate.user_id = :other_user_id AND duplicate.item_id = events.item_id
          AND duplicate.type = events.type AND duplicate.timestamp = events.timestamp
          AND coalesce(duplicate.value, -1) = coalesce(events.value, -1)
          AND coalesce(duplicate.price, -1) = coalesce(events.price, -1)
          AND coalesce(duplicate.order_id, '') = coalesce(events.order_id, '')
          AND (events.recommendation_id IS NULL
               OR duplicate.recommendation_id = events.recommendation_id
               OR events.type IN {format_literals(PURCHASES + RETURNS)})
        LIMIT 1)
""")
# Both users may have reported the same order or return, with different timestamps.
_DELETE_SHARED_ORDERS = [
    Query(f"""
        DELETE FROM events
        WHERE user_id = :user_id AND order_id IS NOT NULL AND type || '' IN {types} AND 1 = (
            SELECT 1 FROM events AS duplicate {{by_item}}
            WHERE duplicate.user_id = :other_user_id AND duplicate.item_id = events.item_id
              AND duplicate.order_id = events.order_id AND duplicate.type || '' IN {types}
            LIMIT 1)
    """)
    for types in map(format_literals, (PURCHASES, RETURNS))
]


def merge_users(store: Store, source: str, target: str) -> int:
    """Move the events of `source` to `target`, dropping duplicates. Returns the moved count."""
    with store.write() as connection:
        _retain_account_role(connection, source)
        return merge_in_transaction(connection, source, target)


def merge_in_transaction(
    connection: Connection,
    source: str,
    target: str,
    timestamp: int | None = None,
    is_anonymous: bool = False,
) -> int:
    """Like `merge_users`, in the caller's transaction.

    Args:
        timestamp: Events of `source` that arrive later are redirected if dated before it.
        is_anonymous: Redirect only anonymous events. `source` must not be an account.
    """
    if source == target:
        return 0
    tombstones.record_tombstone(connection, source, target, timestamp, is_anonymous)
    assignments.merge_assignments(connection, source, target)
    user_lists.move_lists(connection, source, target)
    user_attributes.merge_attributes(connection, source, target)
    if not connection.scalar(select(exists().where(events.c.user_id == source))):
        return 0
    user_ids = [source, target]
    with (
        aggregates.recompute_for_users(connection, user_ids),
        attribution.recompute_for_users(connection, user_ids),
    ):
        dropped = _DELETE_DUPLICATES.execute(
            connection, user_id=source, other_user_id=target
        ).rowcount
        replaced = _DELETE_DUPLICATES.execute(
            connection, user_id=target, other_user_id=source
        ).rowcount
        for query in _DELETE_SHARED_ORDERS:
            dropped += query.execute(connection, user_id=source, other_user_id=target).rowcount
        move = update(events).where(events.c.user_id == source)
        moved = connection.execute(move.values(user_id=target, is_anonymous=None)).rowcount
        snapshots.delete_orphaned_vectors(connection, [source])
        increment_counter(connection, "edits", moved + dropped)
    return max(0, moved - replaced)


def move_anonymous_events(connection: Connection, source: str, target: str) -> None:
    """Change the `user_id` of the anonymous events of `source` to `target`."""
    is_movable = (events.c.user_id == source) & events.c.is_anonymous.is_not(None)
    if not connection.scalar(select(events.c.id).where(is_movable).limit(1)):
        return
    user_ids = [source, target]
    with (
        aggregates.recompute_for_users(connection, user_ids),
        attribution.recompute_for_users(connection, user_ids),
    ):
        moved = connection.execute(update(events).where(is_movable).values(user_id=target)).rowcount
        snapshots.delete_orphaned_vectors(connection, [source])
        increment_counter(connection, "edits", moved)


def erase_user(store: Store, user_id: str) -> int:
    """Delete a user's id, events, attributes, vectors and assignments. Returns the event count."""
    with store.write() as connection:
        _retain_account_role(connection, user_id)
        # The surrogate's events were sent with this id, and their retries will be too.
        surrogate_id = identities.derive_surrogate_id(connection, user_id)
        move_anonymous_events(connection, surrogate_id, user_id)
        tombstones.record_tombstone(connection, user_id, merged_into=None)
        assignments.erase_assignments(connection, user_id)
        user_lists.delete_lists(connection, user_id)
        user_attributes.replace_attributes(connection, {user_id: {}})
        with (
            aggregates.recompute_for_users(connection, [user_id]),
            attribution.recompute_for_users(connection, [user_id]),
        ):
            erased = connection.execute(delete(events).where(events.c.user_id == user_id)).rowcount
        snapshots.delete_orphaned_vectors(connection, [user_id])
        increment_counter(connection, "edits", erased)
    store.needs_scrub = True
    store.scrub()
    return erased


def find_erased_users(connection: Connection, user_ids: Collection[str]) -> set[str]:
    """Return the `user_ids` that were erased, and have had no events or attributes since."""
    oldest_events = [Event(user_id, "", "", timestamp=0) for user_id in user_ids]
    owners = tombstones.resolve_owners(connection, oldest_events, anonymous_ids=())
    erased = {event.user_id for event, owner in owners.items() if owner is None}
    return erased - user_attributes.find_known_users(connection, erased)


def _retain_account_role(connection: Connection, user_id: str) -> None:
    """Keep an account's id reserved after its events are moved or deleted."""
    accounts = identities.find_accounts(connection, [user_id])
    identities.record_roles(connection, [("account", account) for account in accounts])
