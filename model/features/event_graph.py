"""The newest events as a graph of users, items and context values, for paths that are read live."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pgcn.model.arrays import Ints, Mask, argsort_stable, make_readonly, pack_pairs
from pgcn.model.data.baskets import Baskets
from pgcn.model.data.contexts import ContextTable
from pgcn.model.data.dataset import DAY, Events
from pgcn.model.data.event_types import FeedbackConfig
from pgcn.model.data.sequences import Sequences

MAX_GRAPH_EVENTS = 200_000
END_OF_TIME = np.iinfo(np.int64).max
_MAX_DAILY_CONTEXT_EDGES = 50  # per user, so that a crawler cannot fill a context value's edges


class EventGraph(NamedTuple):
    """An edge is a user's first positive event of a day on an item, in order of user and time."""

    user_keys: Ints  # ascending; see `DataSource.get_user_keys`
    user_offsets: Ints  # user `u` has the edges `user_offsets[u]:user_offsets[u + 1]`
    user: Ints  # (edge_count,)
    item: Ints
    time: Ints
    next_time: Ints  # of the same user's next edge to the same item, or END_OF_TIME
    item_offsets: Ints  # (item_count + 1,), into `item_edges`
    item_edges: Ints  # by item, and then by time
    context_values: Ints  # (field_count, n): each field's hashed values, ascending
    context_edges: Ints  # the edge of each of those; equal values are in order of time
    sorted_times: Ints
    user_count: int  # of those who have edges
    is_replay: bool  # If true, a query reads only the edges before its own timestamp.


def build_event_graph(
    events: Events,
    user_keys: Ints,
    feedback_config: FeedbackConfig,
    contexts: ContextTable,
    fields: Sequence[str],
    is_replay: bool = False,
) -> EventGraph:
    """Index `events`, which are in order of arrival.

    Args:
        user_keys: The key of each of the events' users, ascending.
        contexts: The table that `events.context` refers to.
        fields: The context fields to index.
        is_replay: See `EventGraph.is_replay`.
    """
    item_count = int(events.item.max(initial=0)) + 1
    sequences = Sequences.from_events(events, item_count, feedback_config)
    positive = Baskets.from_sequences(sequences).basket_items
    earlier, later = _find_repeats(positive)
    is_kept = np.ones(len(positive), bool)
    is_kept[later] = positive.time[later] // DAY > positive.time[earlier] // DAY
    positive = positive.take(is_kept)

    earlier, later = _find_repeats(positive)
    next_time = np.full(len(positive), END_OF_TIME)
    next_time[earlier] = positive.time[later]
    by_time = argsort_stable(positive.event)  # Ties in time keep the order of arrival.
    by_time = by_time[positive.time[by_time].argsort(kind="stable")]

    counted = by_time[_limit_daily_edges(positive)[by_time]] if fields else by_time[:0]
    rows = (
        np.zeros_like(counted)
        if events.context is None
        else events.context[positive.event[counted]]
    )
    values = contexts.get_values(rows, fields).T
    by_value = np.array(list(map(argsort_stable, values)), np.int64).reshape(values.shape)
    arrays = (
        user_keys.astype(np.int64),
        positive.starts,
        positive.user,
        positive.item.astype(np.int32, copy=False),
        positive.time,
        next_time,
        np.append(0, positive.count_item_events().cumsum()),
        by_time[argsort_stable(positive.item[by_time])].astype(np.int32),
        np.take_along_axis(values, by_value, 1),
        counted[by_value].astype(np.int32),
        positive.time[by_time],
    )
    user_count = int(np.count_nonzero(positive.lengths))
    return EventGraph._make((*map(make_readonly, arrays), user_count, is_replay))


def select_newest_events(events: Events, cutoff: int = END_OF_TIME) -> Events:
    """Keep the newest MAX_GRAPH_EVENTS events before the timestamp `cutoff`, and all later ones."""
    order = events.time.argsort(kind="stable")
    start = max(0, np.count_nonzero(events.time < cutoff) - MAX_GRAPH_EVENTS)
    return events.take(np.sort(order[start:]))


def _find_repeats(edges: Sequences) -> tuple[Ints, Ints]:
    """Return the indices of each pair of successive edges between one user and one item."""
    order = argsort_stable(edges.item)
    is_repeat = np.diff(pack_pairs(edges.user, edges.item)[order]) == 0
    return order[:-1][is_repeat], order[1:][is_repeat]


def _limit_daily_edges(edges: Sequences) -> Mask:
    """Select each user's first _MAX_DAILY_CONTEXT_EDGES edges of each day."""
    days = pack_pairs(edges.user, edges.time // DAY)
    is_selected: Mask = np.arange(len(days)) - days.searchsorted(days) < _MAX_DAILY_CONTEXT_EDGES
    return is_selected
