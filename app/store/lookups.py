"""Lookups of events, users and items for the dashboard. None scans the event log."""

import json
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import chain, compress

from sqlalchemy import (
    BigInteger,
    Column,
    ColumnElement,
    Connection,
    ScalarSelect,
    Text,
    cast,
    exists,
    func,
    select,
)

from pgcn.model.features.count_entries import UNKNOWN_TYPE_GRADE
from pgcn.store.folding import fold
from pgcn.store.histories import SELECT_EVENTS
from pgcn.store.schema import events, item_aggregates, items, user_attributes
from pgcn.validation import Event

# The ids of one column that a search for a part of an id reads.
MAX_SCANNED_IDS = 500_000

_SCAN_BATCH_SIZE = 20_000
_MAX_SEARCH_WORDS = 8
_RECENT_EVENT_COUNT = 500
_HAS_EVENTS = item_aggregates.c.events > 0

# An indexed column of ids, and the conditions on its rows.
_IdSource = tuple[Column[str], Sequence[ColumnElement[bool]]]


def list_latest_events(connection: Connection, limit: int) -> list[Event]:
    """Return the last `limit` events to be stored, newest first."""
    query = SELECT_EVENTS.order_by(events.c.id.desc())
    return [Event(*row) for row in connection.execute(query.limit(limit))]


def count_events_by_type(connection: Connection, item_id: str) -> dict[str, int]:
    """Return the event count of `item_id` for each type, in descending order."""
    total = cast(func.sum(item_aggregates.c.events), BigInteger).label("events")
    query = (
        select(item_aggregates.c.type, total)
        .where(item_aggregates.c.item_id == item_id, _HAS_EVENTS)
        .where(
            item_aggregates.c.grade != UNKNOWN_TYPE_GRADE
        )  # Those rows repeat other rows' events.
        .group_by(item_aggregates.c.type)
    )
    return {row.type: row.events for row in connection.execute(query.order_by(total.desc()))}


def find_items_with_events(connection: Connection, item_ids: Collection[str]) -> set[str]:
    """Return the `item_ids` that have at least one event."""
    item_id = item_aggregates.c.item_id
    return set(connection.scalars(select(item_id).where(item_id.in_(item_ids), _HAS_EVENTS)))


def find_users(connection: Connection, text: str, limit: int) -> list[str]:
    """Return user ids that contain `text`, or those of the latest events if it is empty."""
    if not text:
        latest = select(events.c.user_id).order_by(events.c.id.desc()).limit(_RECENT_EVENT_COUNT)
        return list(dict.fromkeys(connection.scalars(latest)))[:limit]
    return _find_ids(
        connection, [(events.c.user_id, ()), (user_attributes.c.user_id, ())], text, limit
    )


def find_items(connection: Connection, text: str, limit: int) -> list[str]:
    """Return ids of items whose id contains `text` or whose title contains all of its words.

    If there are more than `limit`, each kind of match gets half. Deleted items are excluded.
    """
    by_id = _find_items_by_id(connection, text, limit)
    by_title = _find_items_by_title(connection, text, limit)
    first = by_id[: limit // 2]
    return list(dict.fromkeys([*first, *by_title, *by_id]))[:limit]


def find_categories(connection: Connection, text: str, limit: int) -> list[tuple[str, int]]:
    """Return the categories that contain `text`, with their item counts: exact, then largest."""
    categories = cast(items.c.categories, Text)
    query = select(categories, func.count()).where(~items.c.deleted).group_by(categories)
    counts: Counter[str] = Counter()
    for json_text, item_count in connection.execute(query):
        counts.update(dict.fromkeys(json.loads(json_text), item_count))
    folded_text = fold(text).strip()
    matches = [entry for entry in counts.most_common() if folded_text in fold(entry[0])]
    return sorted(matches, key=lambda entry: fold(entry[0]) != folded_text)[:limit]


def _find_items_by_id(connection: Connection, text: str, limit: int) -> list[str]:
    catalog_id, aggregate_id = items.c.item_id, item_aggregates.c.item_id
    is_deleted = exists().where(catalog_id == aggregate_id, items.c.deleted)
    sources = [(catalog_id, [~items.c.deleted]), (aggregate_id, [_HAS_EVENTS, ~is_deleted])]
    return _find_ids(connection, sources, text, limit)


def _find_items_by_title(connection: Connection, text: str, limit: int) -> list[str]:
    if not (words := fold(text).split()[:_MAX_SEARCH_WORDS]):
        return []
    conditions = [items.c.folded_title.contains(word, autoescape=True) for word in words]
    # Without ORDER BY, the scan stops after `limit` matches.
    query = select(items.c.item_id).where(*conditions, ~items.c.deleted).limit(limit)
    return list(connection.scalars(query))


def _find_ids(
    connection: Connection, sources: Sequence[_IdSource], text: str, limit: int
) -> list[str]:
    """Return ids that start with `text`, and then those that contain it in any case."""
    # Surrounding spaces may be pasted, or be part of the id.
    stripped = text.strip() or text
    prefixes = dict.fromkeys([text, stripped, stripped.lower(), stripped.upper()])
    by_prefix = (
        sorted(chain(*(_find_by_prefix(connection, source, prefix, limit) for source in sources)))
        for prefix in prefixes
    )
    by_part = (ids for source in sources for ids in _scan_for_part(connection, source, stripped))
    matches: dict[str, None] = {}
    for ids in chain(by_prefix, by_part):
        matches |= dict.fromkeys(ids)
        if len(matches) >= limit:
            break
    return list(matches)[:limit]


def _find_by_prefix(
    connection: Connection, source: _IdSource, prefix: str, limit: int
) -> list[str]:
    ids = _read_distinct_ids(connection, source, source[0] >= prefix, limit)
    return [value for value in ids if value.startswith(prefix)]


def _scan_for_part(connection: Connection, source: _IdSource, text: str) -> Iterator[list[str]]:
    """Yield the matches of each batch of ids. SQL cannot fold case beyond ASCII portably."""
    folded_text, last_id = fold(text).strip(), ""
    for _ in range(MAX_SCANNED_IDS // _SCAN_BATCH_SIZE if folded_text else 0):
        ids = _read_distinct_ids(connection, source, source[0] > last_id, _SCAN_BATCH_SIZE)
        folded_ids = fold("\n".join(ids)).split("\n")
        yield list(compress(ids, (folded_text in value for value in folded_ids)))
        if len(ids) < _SCAN_BATCH_SIZE:
            return
        last_id = ids[-1]


def _read_distinct_ids(
    connection: Connection, source: _IdSource, lower_bound: ColumnElement[bool], limit: int
) -> list[str]:
    """Return the first `limit` distinct ids from `lower_bound`, with one index seek per id."""
    column, conditions = source

    def select_first(bound: ColumnElement[bool]) -> ScalarSelect[str]:
        return select(column).where(bound, *conditions).order_by(column).limit(1).scalar_subquery()

    ids = select(select_first(lower_bound).label("id")).cte(recursive=True)
    ids = ids.union_all(select(select_first(column > ids.c.id)).where(ids.c.id.is_not(None)))
    batch = select(ids.c.id).limit(limit).subquery()
    # One row instead of many, each of which would reacquire the GIL. No id has a line break.
    joined = connection.scalar(select(func.aggregate_strings(batch.c.id, "\n")))
    return sorted(joined.split("\n")) if joined else []
