"""The positive events of a batch of users, in the compressed layout that kernels read."""

from typing import NamedTuple, Self

import numpy as np

from pgcn.model.arrays import Floats, Ints, Mask, sort_keys
from pgcn.model.data.dataset import Events
from pgcn.model.data.sequences import RECENT_EVENT_LIMIT
from pgcn.model.data.vocabulary import UNKNOWN
from pgcn.model.jit import kernel


class Histories(NamedTuple):
    """User `u` has the events `offsets[u]:offsets[u + 1]`, oldest first."""

    offsets: Ints  # (user_count + 1,)
    recent_starts: Ints  # (user_count,): the first of the events that determine hᵤ
    item: Ints  # (event_count,)
    time: Ints
    weight: Floats

    @classmethod
    def from_events(cls, events: Events, weight: Floats, is_basket: bool = False) -> Self:
        """Select the events that have a positive weight and a known item.

        The recent events are the baskets that lie wholly within a user's last RECENT_EVENT_LIMIT
        events, and always the last basket.

        Args:
            events: Sorted by user and then by time.
            weight: Shape (event_count,), from `compute_feedback`.
            is_basket: If true, only the events at the user's latest timestamp are recent.
        """
        return cls(*_select_positive(events.offsets, events.item, events.time, weight, is_basket))


class ItemSets(NamedTuple):
    """User `u` has the distinct item rows `item[offsets[u]:offsets[u + 1]]`, ascending."""

    offsets: Ints
    item: Ints

    @classmethod
    def from_events(cls, events: Events, selected: Mask) -> Self:
        """Collect each user's known items from the `selected` events, which are sorted by user."""
        return cls(*collect_items(events.offsets, events.item, selected))

    @property
    def user(self) -> Ints:
        """The user of each entry of `item`."""
        return np.arange(len(self.offsets) - 1).repeat(np.diff(self.offsets))


@kernel
def _select_positive(
    event_offsets: Ints, item: Ints, time: Ints, weight: Floats, is_basket: bool
) -> tuple[Ints, Ints, Ints, Ints, Floats]:
    user_count, count = len(event_offsets) - 1, 0
    offsets, recent_starts = np.zeros(user_count + 1, np.int64), np.empty(user_count, np.int64)
    items, times, weights = np.empty_like(item), np.empty_like(time), np.empty_like(weight)
    for user in range(user_count):
        start, end = event_offsets[user], event_offsets[user + 1]
        for event in range(start, end):
            if weight[event] > 0 and item[event] != UNKNOWN:
                items[count], times[count], weights[count] = item[event], time[event], weight[event]
                count += 1
        first_recent = offsets[user]
        if first_recent < count and (is_basket or end - start >= RECENT_EVENT_LIMIT):
            if is_basket:
                min_time = time[end - 1]
            else:
                min_time = min(time[end - RECENT_EVENT_LIMIT] + 1, times[count - 1])
            while first_recent < count and times[first_recent] < min_time:
                first_recent += 1
        offsets[user + 1], recent_starts[user] = count, first_recent
    return offsets, recent_starts, items[:count], times[:count], weights[:count]


@kernel
def collect_items(event_offsets: Ints, item: Ints, selected: Mask) -> tuple[Ints, Ints]:
    """Return the fields of the `ItemSets` of each user's selected, known items."""
    offsets, rows = np.zeros(len(event_offsets), np.int64), np.empty(len(item), np.int64)
    for user in range(len(event_offsets) - 1):
        start = end = offsets[user]
        for event in range(event_offsets[user], event_offsets[user + 1]):
            if selected[event] and item[event] != UNKNOWN:
                rows[end] = item[event]
                end += 1
        offsets[user + 1] = start + deduplicate_keys(rows[start:end])
    return offsets, rows[: offsets[-1]]


@kernel
def deduplicate_keys(keys: Ints) -> int:
    """Move the distinct keys to the front of `keys`, ascending, and return their count."""
    sort_keys(keys)
    count = 0
    for key in keys:
        if count == 0 or key != keys[count - 1]:
            keys[count] = key
            count += 1
    return count


@kernel
def select_recent_events(histories: Histories, user: int, has_vector: Mask) -> tuple[Ints, Floats]:
    """Return the items and weights of one user's recent events on the items in `has_vector`."""
    start, end = histories.recent_starts[user], histories.offsets[user + 1]
    item, weight, count = np.empty(end - start, np.int32), np.empty(end - start, np.float32), 0
    for event in range(start, end):
        if histories.item[event] < len(has_vector) and has_vector[histories.item[event]]:
            item[count], weight[count] = histories.item[event], histories.weight[event]
            count += 1
    return item[:count], weight[:count]
