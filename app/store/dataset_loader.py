"""Loading the event log for the model, in short statements that block no writer."""

from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import orjson
from sqlalchemy import Connection

from pgcn.model.arrays import Array, Ints
from pgcn.model.data.contexts import ContextValues, merge_context
from pgcn.model.data.dataset import Dataset, EventColumns, build_dataset
from pgcn.model.data.vocabulary import Vocabulary
from pgcn.store import catalog, user_attributes
from pgcn.store.database import Store
from pgcn.store.histories import IS_NOT_IMPRESSION, ORDER_ID, VALUE
from pgcn.store.query import Query
from pgcn.store.state import read_state
from pgcn.validation import parse_flat_object

_PAGE_SIZE = 50_000
_FIELDS = "id", "user_id", "item_id", "type", "timestamp", "amount", "basket"
_COLUMNS = (
    f"id, user_id, item_id, type, timestamp, {VALUE} AS amount, {ORDER_ID} AS basket, context"
)
_IS_IN_RANGE = f"id > :after AND id <= :through AND timestamp >= :since AND {IS_NOT_IMPRESSION}"
_ATTRIBUTES = "(SELECT attributes FROM user_attributes WHERE user_id = e.user_id)"


def _collect_columns(*names: str) -> str:
    """One JSON array per column takes half the time of one tuple per row."""
    return ", ".join(f"CAST({{collect}}({name}) AS TEXT)" for name in names)


_PAGE = Query(f"""
    SELECT count(context) AS context_count, {_collect_columns(*_FIELDS)}
    FROM (SELECT {_COLUMNS} FROM events AS e WHERE {_IS_IN_RANGE} ORDER BY id LIMIT :limit) AS page
""")
_NEWEST_PAGE = Query(f"""
    SELECT {_collect_columns(*_FIELDS, "context", "attributes")}
    FROM (SELECT {_COLUMNS}, {_ATTRIBUTES} AS attributes FROM events AS e
          WHERE {_IS_IN_RANGE} ORDER BY id DESC LIMIT :limit) AS page
""")
_IDS = Query(f"SELECT {_collect_columns('id')} FROM events AS e WHERE {_IS_IN_RANGE}")
_CONTEXTS = Query(f"""
    SELECT CAST({{collect}}({{array}}(e.id, context, {_ATTRIBUTES})) AS TEXT)
    FROM {{texts}} AS given CROSS JOIN events AS e WHERE e.id = CAST(given.value AS BIGINT)
""")


class StoredDataset(NamedTuple):
    log: Dataset
    user_ids: Vocabulary
    event_ids: Array  # the store's id of each event, ascending


class NewestEvents(NamedTuple):
    """Recent events, in order of arrival."""

    event_ids: Array  # the store's id of each event, ascending
    columns: EventColumns
    contexts: list[ContextValues]  # results of `merge_context`; equal ones are one object


def load_dataset(store: Store, through: int | None = None, since: int = 0) -> StoredDataset:
    """Load events with id <= `through` and timestamp >= `since`, with contexts and features."""
    with store.read() as connection:
        last_event = read_state(connection).last_event if through is None else through
        has_contexts = bool(user_attributes.list_attributes_after(connection, "", 1))
    id_pages = [np.zeros(1, np.int64)]

    def iterate_pages() -> Iterator[EventColumns]:
        nonlocal has_contexts
        while True:
            with store.read() as connection:
                bounds = {"after": int(id_pages[-1][-1]), "through": last_event, "since": since}
                page = _PAGE.execute(connection, limit=_PAGE_SIZE, **bounds).one()
            ids, *columns = map(_parse_column, page[1:])
            if not ids:
                return
            has_contexts |= page.context_count > 0
            id_pages.append(np.array(ids))
            yield EventColumns(*columns)

    def read_contexts(indices: Ints) -> list[ContextValues]:
        ids, merge = event_ids[indices].tolist(), cache(_merge_stored_context)
        with store.read() as connection:
            rows = _CONTEXTS.fetch_json(connection, ids)
        by_id = {event_id: merge(context, attributes) for event_id, context, attributes in rows}
        return [by_id.get(event_id, {}) for event_id in ids]  # An event may have been deleted.

    log, user_ids = build_dataset(iterate_pages(), catalog.iterate_contents(store))
    event_ids = np.concatenate(id_pages)[1:]
    if has_contexts:
        log = log.attach_contexts(read_contexts)
    return StoredDataset(log, user_ids, event_ids)


def read_newest_events(
    connection: Connection, after: int, through: int, since: int, limit: int
) -> NewestEvents:
    """Read the last `limit` events with `after` < id <= `through` and timestamp >= `since`."""
    newest_first: list[list[Any]] = [[] for _ in range(len(_FIELDS) + 2)]
    for start in range(0, limit, _PAGE_SIZE):
        bounds = {"after": after, "through": through, "since": since}
        page = _NEWEST_PAGE.execute(
            connection, limit=min(_PAGE_SIZE, limit - start), **bounds
        ).one()
        for column, text in zip(newest_first, page, strict=True):
            column += _parse_column(text)
        if len(newest_first[0]) < start + _PAGE_SIZE:
            break
        through = newest_first[0][-1] - 1
    ids, *columns, contexts, attributes = (column[::-1] for column in newest_first)
    merged = map(cache(_merge_stored_context), contexts, attributes, strict=True)
    return NewestEvents(np.array(ids, np.int64), EventColumns(*columns), list(merged))


def read_event_ids(connection: Connection, after: int, through: int, since: int) -> Ints:
    """Read the ids of all events in the range of `read_newest_events`."""
    text = _IDS.execute(connection, after=after, through=through, since=since).scalar_one()
    return np.array(_parse_column(text), np.int64)


def _parse_column(text: str | None) -> list[Any]:
    return orjson.loads(text or "[]")  # type: ignore[no-any-return]


def _merge_stored_context(context: str | None, attributes: str | None) -> ContextValues:
    return merge_context(parse_flat_object(context), parse_flat_object(attributes))
