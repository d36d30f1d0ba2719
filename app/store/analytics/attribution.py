"""Incremental updates of placement and experiment totals as events change.

Each total is a sum over users of a function of that user's events. So a change to events first
subtracts those users' contributions, and adds them back afterwards.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from sqlalchemy import Connection

from pgcn.model.data.event_types import EventCategory, list_spellings
from pgcn.store.analytics import assignments, conversions, serving_log
from pgcn.store.analytics.placement_metrics import MetricDeltas
from pgcn.store.database import Store
from pgcn.store.dialects import get_dialect
from pgcn.store.query import Query, format_literals
from pgcn.store.state import read_state, set_state

# These bound how long one step holds the write lock.
_EVENTS_PER_STEP = 20_000
_CONVERSIONS_PER_STEP = 100

_NON_CLICK_TYPES = format_literals(
    list_spellings(EventCategory.IMPRESSION, EventCategory.UNDO, EventCategory.DISLIKE)
)
_IS_CLICK_CANDIDATE = f"recommendation_id IS NOT NULL AND type NOT IN {_NON_CLICK_TYPES}"
_NEW_EVENTS = Query(f"""
    SELECT CAST({{collect}}({{array}}(id, user_id, item_id, list_id)) AS TEXT) FROM (
        SELECT id, user_id, item_id,
               CASE WHEN {_IS_CLICK_CANDIDATE} THEN recommendation_id END AS list_id
        FROM events
        WHERE id > :after AND id <= :through
          AND (type IN {conversions.MONEY_TYPES} OR {_IS_CLICK_CANDIDATE})
        ORDER BY id LIMIT :limit
    ) AS new_events
""")
_PENDING_CLICKS = Query("""
    SELECT CAST({collect}({array}(event, user_id, item_id, recommendation_id)) AS TEXT)
    FROM {texts} AS given CROSS JOIN clicks CROSS JOIN events
    WHERE awaited_block = given.value AND events.id = event
""")
_IS_GIVEN = "event IN (SELECT CAST(given.value AS BIGINT) FROM {texts} AS given)"
_DELETE = Query(f"DELETE FROM clicks WHERE {_IS_GIVEN}")
_DELETE_ORPHANS = Query(f"""
    DELETE FROM clicks WHERE {_IS_GIVEN} AND NOT EXISTS (SELECT 1 FROM events WHERE id = event)
""")
_CLICKS_TARGET = "clicks (event, awaited_block, placement, day, position, experiment)"


class _NewEvent(NamedTuple):
    event: int
    user_id: str
    item_id: str
    recommendation_id: str | None


def attribute_new_events(store: Store, max_steps: int) -> None:
    """Attribute new events in at most `max_steps` short transactions. Any process may call it."""
    for _ in range(max_steps):
        with store.read() as connection:
            after = conversions.get_attributed_through(connection)
            if after is None or after >= read_state(connection).last_event:
                return
        with store.write() as connection:
            if _attribute_batch(connection):
                return


def attribute_pending_clicks(connection: Connection, blocks: Collection[str]) -> None:
    """Attribute the clicks that arrived before `blocks` were written to the serving log."""
    if pending_clicks := list(
        map(_NewEvent._make, _PENDING_CLICKS.fetch_json(connection, list(blocks)))
    ):
        with _recompute_for_events(connection, pending_clicks):
            _DELETE.execute_with_list(connection, [new_event.event for new_event in pending_clicks])


@contextmanager
def recompute_for_users(connection: Connection, user_ids: Sequence[str]) -> Iterator[None]:
    """Keep the totals correct while the `with` block moves or deletes events of `user_ids`."""
    if conversions.get_attributed_through(connection) is None:
        yield
        return
    deltas, before = MetricDeltas(), conversions.load_for_users(connection, user_ids)
    deltas.add_contributions(-1, before)
    yield
    if before:
        click_ids = [
            event.event
            for pair_events in before
            for event in pair_events
            if event.recommendation_id
        ]
        _DELETE_ORPHANS.execute_with_list(connection, click_ids)
        deltas.add_contributions(1, conversions.load_for_users(connection, user_ids))
        deltas.apply(connection)
        assignments.recompute_metrics(connection, user_ids)


def _attribute_batch(connection: Connection) -> bool:
    """Attribute the next batch of events, and return whether it was the last."""
    after, last_event = (
        conversions.get_attributed_through(connection) or 0,
        read_state(connection).last_event,
    )
    through = max(after, min(last_event, after + _EVENTS_PER_STEP))
    rows = _NEW_EVENTS.fetch_json(
        connection, (), after=after, through=through, limit=_CONVERSIONS_PER_STEP
    )
    new_events = sorted(map(_NewEvent._make, rows))
    if len(new_events) == _CONVERSIONS_PER_STEP:
        through = new_events[-1].event
    with _recompute_for_events(connection, new_events):
        set_state(connection, attributed_through=through)
    return through >= last_event


@contextmanager
def _recompute_for_events(
    connection: Connection, new_events: Sequence[_NewEvent]
) -> Iterator[None]:
    """Like `recompute_for_users`, for the (user, item) pairs of `new_events`. Adds their clicks."""
    pairs, deltas = (
        [(new_event.user_id, new_event.item_id) for new_event in new_events],
        MetricDeltas(),
    )
    deltas.add_contributions(-1, conversions.load_for_pairs(connection, pairs))
    yield
    if rows := list(_build_click_rows(connection, new_events)):
        get_dialect(connection).insert_rows(connection, _CLICKS_TARGET, rows)
    deltas.add_contributions(1, conversions.load_for_pairs(connection, pairs))
    deltas.apply(connection)
    assignments.recompute_metrics(connection, [user_id for user_id, _ in pairs])


def _build_click_rows(
    connection: Connection, new_events: Sequence[_NewEvent]
) -> Iterator[tuple[Any, ...]]:
    """Yield a row of `clicks` for each event that is, or may turn out to be, a click on a list."""
    locations = {
        new_event: location
        for new_event in new_events
        if (location := serving_log.parse_recommendation_id(new_event.recommendation_id or ""))
    }
    lists = serving_log.read_lists(connection, set(locations.values())) if locations else {}
    for (event, _, item_id, _), (block, list_index) in locations.items():
        if (block, list_index) not in lists:
            yield event, block, None, None, None, None
        elif (logged := lists[block, list_index]) and not logged.placement:
            yield event, None, None, None, None, logged.experiment
        elif logged and item_id in logged.item_ids:
            position = logged.offset + logged.item_ids.index(item_id) + 1
            yield (
                event,
                None,
                logged.placement,
                serving_log.get_block_day(block),
                position,
                logged.experiment,
            )
