"""Reading the events that a change to the aggregates depends on."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import orjson
from sqlalchemy import Connection

from pgcn.model.arrays import Mask
from pgcn.model.data.dataset import Events, encode_values
from pgcn.model.data.vocabulary import LabelEncoder
from pgcn.model.features.count_entries import UNDO_WINDOW
from pgcn.store.histories import VALUE
from pgcn.store.query import Query

# One JSON array per column is much faster than rows.
_COLUMNS = ", ".join(
    f"CAST({{collect}}({column}) AS TEXT)"
    for column in ("e.id", "e.user_id", "e.item_id", "e.type", "e.timestamp", VALUE)
)
_BY_RANGE = Query(f"SELECT {_COLUMNS} FROM events AS e WHERE e.id > :after AND e.id <= :through")
# Each "+ 0" keeps the planner on the user's index.
_BY_USERS = Query(f"""
    SELECT {_COLUMNS} FROM {{texts}} AS given CROSS JOIN events AS e
    WHERE user_id = given.value AND e.id + 0 <= :through
""")
_BY_PAIRS = Query(f"""
    SELECT {_COLUMNS} FROM {{tuples}} AS given CROSS JOIN events AS e {{by_item}}
    WHERE user_id = {{field[0]}} AND item_id = {{field[1]}} AND e.id + 0 <= :through
""")
# `pair_types` skips through the index from type to type, so a long history is never scanned.
_LATEST_BY_PAIRS = Query(f"""
    WITH RECURSIVE pair_types (user_id, item_id, type) AS (
        SELECT {{field[0]}}, {{field[1]}}, (
            SELECT type FROM events {{by_item}}
            WHERE user_id = {{field[0]}} AND item_id = {{field[1]}} AND id + 0 <= :through
            ORDER BY type LIMIT 1)
        FROM {{tuples}} AS given
        UNION ALL
        SELECT t.user_id, t.item_id, (
            SELECT type FROM events {{by_item}}
            WHERE user_id = t.user_id AND item_id = t.item_id AND type > t.type
            ORDER BY type LIMIT 1)
        FROM pair_types AS t WHERE t.type IS NOT NULL
    )
    SELECT {_COLUMNS} FROM pair_types AS t CROSS JOIN events AS e {{by_item}}
    WHERE t.type IS NOT NULL AND e.user_id = t.user_id AND e.item_id = t.item_id
      AND e.type = t.type AND e.id + 0 <= :through
      AND e.timestamp >= coalesce((
          SELECT timestamp FROM events {{by_item}}
          WHERE user_id = t.user_id AND item_id = t.item_id AND type = t.type
            AND id + 0 <= :through
          ORDER BY timestamp DESC LIMIT 1 OFFSET {UNDO_WINDOW - 1}), 0)
""")
_EXISTING_USERS = Query("""
    SELECT CAST({collect}(given.value) AS TEXT) FROM {texts} AS given
    WHERE EXISTS (SELECT 1 FROM events WHERE user_id = given.value AND id + 0 <= :after)
""")


class CountInputs(NamedTuple):
    events: Events  # in order of id
    is_new: Mask  # false for an event that the aggregates already include
    user_ids: list[str]  # by `events.user`
    item_ids: list[str]  # by `events.item`
    new_user_count: int


def read_range(connection: Connection, after: int, through: int) -> CountInputs:
    """Read the events with ids in (`after`, `through`], and earlier ones that they may replace."""
    columns = _fetch_columns(connection, _BY_RANGE, [], after=after, through=through)
    user_ids, item_ids = columns[1:3]
    existing = set(find_existing_users(connection, list(set(user_ids)), after) if after else ())
    if existing:
        # Sorted lookups read each page of the index once.
        pairs = sorted({p for p in zip(user_ids, item_ids, strict=True) if p[0] in existing})
        earlier = _fetch_columns(connection, _LATEST_BY_PAIRS, pairs, through=after)
        columns = [old + new for old, new in zip(earlier, columns, strict=True)]
    return _encode_columns(columns, after, len(existing))


def read_users(connection: Connection, user_ids: Sequence[str], through: int) -> CountInputs:
    """Read all events of `user_ids` with ids up to `through`."""
    return _encode_columns(_fetch_columns(connection, _BY_USERS, user_ids, through=through))


def read_pairs(
    connection: Connection, pairs: Sequence[tuple[str, ...]], through: int
) -> CountInputs:
    """Read all events of the (user_id, item_id) `pairs` with ids up to `through`."""
    return _encode_columns(_fetch_columns(connection, _BY_PAIRS, pairs, through=through))


def find_existing_users(connection: Connection, user_ids: Sequence[str], through: int) -> list[str]:
    """Return the `user_ids` that have an event with an id up to `through`."""
    return _EXISTING_USERS.fetch_json(connection, user_ids, after=through)


def _fetch_columns(
    connection: Connection, query: Query, given: Sequence[Any], **bounds: int
) -> list[list[Any]]:
    [row] = query.fetch_rows(connection, given, **bounds)
    return [orjson.loads(text or "[]") for text in row]


def _encode_columns(
    columns: list[list[Any]], after: int = 0, existing_user_count: int = 0
) -> CountInputs:
    ids, user_ids, item_ids, types, timestamps, values = columns
    users, items, type_names = LabelEncoder(), LabelEncoder(), LabelEncoder()
    events = Events(
        users.number(user_ids),
        items.number(item_ids),
        np.array(timestamps, np.int64),
        type_names.number(types),
        encode_values(values),
        list(type_names),
        len(users),
    )
    id_array = np.array(ids, np.int64)
    order = id_array.argsort(kind="stable")
    new_user_count = len(users) - existing_user_count
    return CountInputs(
        events.take(order), id_array[order] > after, list(users), list(items), new_user_count
    )
