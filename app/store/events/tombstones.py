"""Tombstones of erased and merged users, so that resent events cannot undo the operation.

A tombstone is keyed by a salted digest of the user id, and covers every event dated before it. An
event that a retry could send with no timestamp, or with a later one, gets its own tombstone.
"""

from collections.abc import Callable, Container, Sequence
from hashlib import blake2b

from sqlalchemy import Connection, case, func, insert, select, update

from pgcn import times
from pgcn.store.dialects import get_dialect
from pgcn.store.events.previous_imports import SERIES_PREFIX
from pgcn.store.query import Query
from pgcn.store.schema import events, state, tombstones
from pgcn.validation import Event

_SELECT_BY_DIGESTS = Query("""
    SELECT CAST({collect}({array}(d.id, digest, covers_before, merged_into, is_anonymous)) AS TEXT)
    FROM {texts} AS given CROSS JOIN departures AS d WHERE digest = given.value
""")

# covers_before, merged_into and is_anonymous, oldest first
_TombstoneRows = list[tuple[int | None, str | None, bool]]


def record_tombstone(
    connection: Connection,
    user_id: str,
    merged_into: str | None,
    timestamp: int | None = None,
    is_anonymous: bool = False,
) -> None:
    """Record an erasure or a merge. Call it before the user's events are moved or deleted.

    Args:
        merged_into: The merge target, or None for an erasure.
        timestamp: When the merge happened, if it is reported late.
        is_anonymous: Cover only the events that are sent anonymously.
    """
    target = {"merged_into": merged_into, "is_anonymous": is_anonymous or None}
    digest = get_digest_function(connection)
    # Most clients send whole seconds, so an event from later in this second must count as new.
    cutoff = times.now() // times.SECOND * times.SECOND
    if timestamp is not None:
        cutoff = min(timestamp, times.now())
    redirect = update(tombstones).values(merged_into=merged_into)
    connection.execute(redirect.where(tombstones.c.merged_into == user_id))

    matches_user = tombstones.c.digest == digest(user_id)
    latest = select(func.max(tombstones.c.id)).where(matches_user).scalar_subquery()
    has_same_target = [
        tombstones.c[name].is_not_distinct_from(value) for name, value in target.items()
    ]
    covers_before = tombstones.c.covers_before
    extend = update(tombstones).values(
        covers_before=case((covers_before > cutoff, covers_before), else_=cutoff)
    )
    if not connection.execute(extend.where(tombstones.c.id == latest, *has_same_target)).rowcount:
        row = {"digest": digest(user_id), "covers_before": cutoff, **target}
        connection.execute(insert(tombstones), row)

    if keys := _find_uncovered_keys(connection, user_id, cutoff):
        rows = [(digest(key), *target.values()) for key in keys]
        table = f"departures (digest, {', '.join(target)})"
        get_dialect(connection).insert_rows(connection, table, rows)


def resolve_owners(
    connection: Connection, incoming: Sequence[Event], anonymous_ids: Container[str] | None = None
) -> dict[Event, str | None]:
    """Map each `incoming` event that a tombstone covers to its current user id, or None if erased.

    Args:
        anonymous_ids: The users to whom anonymous tombstones apply. None applies them to all, for
            served lists, whose requests do not say whether the user is anonymous.
    """
    retriable = [event for event in incoming if event.timestamp is not None or event.event_id]
    if not (
        user_tombstones := _load_tombstones(connection, {event.user_id for event in retriable})
    ):
        return {}
    keys = {
        event: _build_event_key(event.user_id, event.item_id, event.timestamp, event.event_id)
        for event in retriable
        if event.user_id in user_tombstones
    }
    event_tombstones = _load_tombstones(connection, set(keys.values()))
    owners = {}
    for event, key in keys.items():
        timestamp = event.timestamp
        is_anonymous = anonymous_ids is None or event.user_id in anonymous_ids
        rows = event_tombstones.get(key, []) + [
            row
            for row in user_tombstones[event.user_id]
            if timestamp is not None and timestamp < (row[0] or 0)
        ]
        targets = [
            target for _, target, anonymous_only in rows if is_anonymous or not anonymous_only
        ]
        if targets:
            owners[event] = targets[0]
    return owners


def _find_uncovered_keys(connection: Connection, user_id: str, cutoff: int) -> set[str]:
    columns = events.c
    is_uncovered = (
        columns.event_id.is_not(None)
        | (columns.timestamp >= cutoff)
        | (columns.sent_timestamp >= cutoff)
    )
    query = select(columns.item_id, columns.event_id, columns.timestamp, columns.sent_timestamp)
    rows = connection.execute(query.where(columns.user_id == user_id, is_uncovered))
    return {
        _build_event_key(user_id, item_id, timestamp, event_id)
        for item_id, event_id, *timestamps in rows
        for timestamp in timestamps
        if timestamp is not None
    }


def _build_event_key(
    user_id: str, item_id: str, timestamp: int | None, event_id: str | None
) -> str:
    # Ids cannot contain a newline, so it is a safe separator.
    if event_id and event_id.startswith(SERIES_PREFIX):
        # An untimed row's generated `event_id` changes with its file or its event type.
        return f"{user_id}\n{item_id}\n{SERIES_PREFIX}"
    return f"{user_id}\n{event_id}" if event_id else f"{user_id}\n{item_id}\n{timestamp}"


def _load_tombstones(connection: Connection, keys: set[str]) -> dict[str, _TombstoneRows]:
    rows_by_key: dict[str, _TombstoneRows] = {}
    if keys:
        by_digest = dict(zip(map(get_digest_function(connection), keys), keys, strict=True))
        rows = sorted(_SELECT_BY_DIGESTS.fetch_json(connection, list(by_digest)))
        for _, digest, before, target, is_anonymous in rows:
            rows_by_key.setdefault(by_digest[digest], []).append(
                (before, target, bool(is_anonymous))
            )
    return rows_by_key


def get_digest_function(connection: Connection) -> Callable[[str], str]:
    """Return a function that hashes a key with the store's salt."""
    if "salt" not in connection.info:
        connection.info["salt"] = bytes.fromhex(connection.scalars(select(state.c.salt)).one())
    salt = connection.info["salt"]
    return lambda key: blake2b(key.encode(), digest_size=12, salt=salt).hexdigest()
