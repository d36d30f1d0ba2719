"""What each user was shown: `impression` events, and lists of placements that have `rotation`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from sqlalchemy import Connection, delete, update

from pgcn import times
from pgcn.model.arrays import concatenate_ranges
from pgcn.model.data.vocabulary import hash_ids
from pgcn.model.ranking.cursors import ITEM_HASH, shorten_hashes
from pgcn.model.ranking.exposure import (
    MAX_IMPRESSIONS,
    ROTATION_WINDOW,
    UNKNOWN_POSITION,
    Impressions,
)
from pgcn.store.dialects import get_dialect
from pgcn.store.events import tombstones
from pgcn.store.histories import IS_NOT_IMPRESSION
from pgcn.store.query import Query
from pgcn.store.schema import user_lists
from pgcn.validation import Event

_MAX_LISTS, _MAX_ITEMS = 20, 50  # read for each user, and stored for each list
# A list counts once every worker has flushed it, so that all pages of a later list agree on it.
_FLUSH_DELAY = times.SECOND
_MAX_PAGING_DURATION = 1800 * times.SECOND

_READ = Query(f"""
    SELECT CAST({{collect}}({{array}}({{json}}((
        SELECT {{collect}}({{array}}(item_id, timestamp))
        FROM (SELECT item_id, timestamp FROM events AS e
              WHERE user_id = viewer AND timestamp > :since AND timestamp <= cutoff
                AND NOT {IS_NOT_IMPRESSION}
              ORDER BY timestamp DESC LIMIT {MAX_IMPRESSIONS}) AS impressions
    )), {{json}}((
        SELECT {{collect}}({{array}}(item_hashes, timestamp, page_start))
        FROM (SELECT item_hashes, timestamp, page_start FROM user_lists
              WHERE user_id = viewer AND timestamp > :since AND timestamp <= cutoff - {_FLUSH_DELAY}
              ORDER BY timestamp DESC LIMIT {_MAX_LISTS}) AS lists
    )))) AS TEXT)
    FROM (SELECT given.value AS viewer, CASE WHEN :placement = '' THEN :until ELSE (
              SELECT coalesce(max(timestamp), :until) FROM user_lists
              WHERE user_id = given.value AND placement = :placement AND page_start = 0
                AND timestamp > :paging_since AND timestamp <= :until
          ) END AS cutoff
          FROM {{texts}} AS given) AS viewers
""")


class UserList(NamedTuple):
    user_id: str
    timestamp: int
    placement: str
    page_start: int  # how many items earlier pages had
    item_ids: Sequence[str]


def append_lists(connection: Connection, lists: Sequence[UserList]) -> None:
    """Store `lists`. Their users may have been erased or merged since they were served."""
    # A tombstone's timestamp is rounded down to a second.
    probes = [Event(each.user_id, "", "", each.timestamp - times.SECOND) for each in lists]
    owners = tombstones.resolve_owners(connection, probes)
    rows = [
        (owner, *each[1:-1], shorten_hashes(hash_ids(each.item_ids[:_MAX_ITEMS])).tobytes().hex())
        for each, probe in zip(lists, probes, strict=True)
        if (owner := owners.get(probe, each.user_id))
    ]
    target = "user_lists (user_id, timestamp, placement, page_start, item_hashes)"
    if rows:
        get_dialect(connection).insert_rows(connection, target, rows)


def read_impressions(
    connection: Connection, user_ids: Sequence[str], timestamp: int, paged_placement: str | None
) -> Impressions:
    """Read what the users were shown in the ROTATION_WINDOW before `timestamp`.

    Args:
        paged_placement: For a later page, its placement. Whatever was shown since that
            placement's last first page is left out, so that the pages join into one list.
    """
    now = times.now()
    by_user = _READ.fetch_json(
        connection,
        user_ids,
        since=timestamp - ROTATION_WINDOW,
        until=min(timestamp, now),
        placement=paged_placement or "",
        paging_since=now - _MAX_PAGING_DURATION,
    )
    # Each run has a query, a timestamp, a first position and a length.
    runs: list[tuple[int, int, int, int]] = []
    hashes = bytearray()
    for query, (events, lists) in enumerate(by_user):
        if events:
            hashes += shorten_hashes(hash_ids([item_id for item_id, _ in events])).data
            runs += [(query, time, UNKNOWN_POSITION, 1) for _, time in events]
        for text, time, page_start in lists or ():
            hashes += bytes.fromhex(text)
            runs.append((query, time, page_start + 1, len(text) // (2 * ITEM_HASH.itemsize)))
    *columns, lengths = np.array(runs, np.int64).reshape(-1, 4).T
    queries, timestamps = (column.repeat(lengths) for column in columns[:2])
    item_hashes = np.frombuffer(hashes, ITEM_HASH).astype(np.int64)
    return Impressions(queries, item_hashes, timestamps, concatenate_ranges(columns[2], lengths))


def move_lists(connection: Connection, source: str, target: str) -> None:
    """Give the lists of the user `source` to `target`."""
    is_source = user_lists.c.user_id == source
    connection.execute(update(user_lists).where(is_source).values(user_id=target))


def delete_lists(connection: Connection, user_id: str) -> None:
    """Delete all lists of `user_id`."""
    connection.execute(delete(user_lists).where(user_lists.c.user_id == user_id))
