"""Implicit feedback: the weight of each event, after dislikes and returns are applied."""

from typing import NamedTuple

import numpy as np

from pgcn.model.arrays import Array, Floats, Ints, Mask, sort_keys
from pgcn.model.data.dataset import Events
from pgcn.model.data.event_types import (
    UNDOABLE_TYPES,
    EventCategory,
    FeedbackConfig,
    get_canonical_type,
    get_category,
    get_undone_type,
)
from pgcn.model.jit import kernel

MAX_EVENT_VALUE = 100.0

_NONE = -1
_TYPE_CODES: dict[str | None, int] = {name: code for code, name in enumerate(UNDOABLE_TYPES)}
_TYPE_CODE_COUNT, _PURCHASE_CODE = len(_TYPE_CODES), _TYPE_CODES["purchase"]
# `code` and `undone_code` are indices into UNDOABLE_TYPES, or _NONE.
_TYPE_RECORD = np.dtype(
    [
        ("weight", "f4"),
        ("category", "i1"),
        ("code", "i1"),
        ("undone_code", "i1"),
        ("cancels_dislike", "?"),
    ]
)
_INDEX_BITS = 31
_DISLIKE_CANCELING_TYPES = "purchase", "rating", "like", "cart", "wishlist"


class ImplicitFeedback(NamedTuple):
    """Arrays of shape (event_count,)."""

    category: Ints  # an EventCategory
    weight: Floats  # of the event's edge in the graphs; 0 if the event is not positive
    disliked: Mask  # whether the event's user currently dislikes its item
    is_explicit_dislike: Mask  # `disliked` by a `dislike` event, and not by a low rating


def compute_feedback(events: Events, config: FeedbackConfig) -> ImplicitFeedback:
    """Weigh each event by its type's weight × log₃(2 + value), or 0 if it was canceled.

    Args:
        events: Sorted by user and then by time.
        config: The weights of the types, and the rating scale.
    """
    records = [
        (
            config.get_weight(name),
            get_category(name),
            _TYPE_CODES.get(get_canonical_type(name), _NONE),
            _TYPE_CODES.get(get_undone_type(name), _NONE),
            get_canonical_type(name) in _DISLIKE_CANCELING_TYPES,
        )
        for name in events.type_names
    ]
    types = np.array(records, _TYPE_RECORD)
    columns = events.item, events.time, events.type, events.value
    return ImplicitFeedback(
        *_weigh_events(events.offsets, *columns, types, config.low_rating_limit)
    )


@kernel
def _weigh_events(
    offsets: Ints,
    item: Ints,
    time: Ints,
    event_type: Ints,
    value: Floats,
    types: Array,
    low_rating_limit: float,
) -> tuple[Ints, Floats, Mask, Mask]:
    category, weight = np.empty(len(item), np.int8), np.empty(len(item), np.float32)
    is_negative, disliked = np.zeros(len(item), np.bool_), np.zeros(len(item), np.bool_)
    is_explicit = np.zeros(len(item), np.bool_)
    for user in range(len(offsets) - 1):
        has_cancellations = False
        for event in range(offsets[user], offsets[user + 1]):
            record = types[event_type[event]]
            category[event], weight[event] = record.category, record.weight
            if not np.isnan(value[event]):
                weight[event] *= np.log(2 + min(value[event], MAX_EVENT_VALUE)) / np.log(3)
            is_negative[event] = category[event] == EventCategory.DISLIKE or (
                category[event] == EventCategory.RATING and value[event] < low_rating_limit
            )
            has_cancellations |= is_negative[event] or category[event] == EventCategory.UNDO
        if has_cancellations:
            order = _group_by_item(item, time, category, offsets[user], offsets[user + 1])
            start = 0
            for end in range(1, len(order) + 1):
                if end == len(order) or item[order[end]] != item[order[start]]:
                    events = order[start:end]
                    dislike = _find_active_dislike(events, time, event_type, types, is_negative)
                    for event in events:
                        if dislike != _NONE:
                            disliked[event] = True
                            is_explicit[event] = category[dislike] == EventCategory.DISLIKE
                        if disliked[event] or is_negative[event]:
                            weight[event] = 0
                    _apply_undos(events, event_type, value, types, weight)
                    start = end
    return category, weight, disliked, is_explicit


@kernel
def _group_by_item(item: Ints, time: Ints, category: Ints, start: int, end: int) -> Ints:
    """Order one user's events by item and time. Of simultaneous events, an undo comes last."""
    order = np.empty(end - start, np.int64)
    for event in range(start, end):
        order[event - start] = np.int64(item[event]) << _INDEX_BITS | event - start
    sort_keys(order)
    for index in range(len(order)):
        event = start + (order[index] & (1 << _INDEX_BITS) - 1)
        target = index
        while target and category[event] != EventCategory.UNDO:
            previous = order[target - 1]
            is_simultaneous = item[previous] == item[event] and time[previous] == time[event]
            if not (is_simultaneous and category[previous] == EventCategory.UNDO):
                break
            order[target] = previous
            target -= 1
        order[target] = event
    return order


@kernel
def _find_active_dislike(
    events: Ints, time: Ints, event_type: Ints, types: Array, is_negative: Mask
) -> int:
    """For one user and item: return the `dislike` or low rating that holds, or _NONE.

    It holds until a strictly later event of `_DISLIKE_CANCELING_TYPES`. A `dislike` takes
    precedence over a simultaneous low rating.
    """
    active_dislike = _NONE
    for event in events:
        record = types[event_type[event]]
        is_later = active_dislike == _NONE or time[event] > time[active_dislike]
        if is_negative[event]:
            if is_later or record.category == EventCategory.DISLIKE:
                active_dislike = event
        elif is_later and record.cancels_dislike:
            active_dislike = _NONE
    return active_dislike


@kernel
def _apply_undos(
    events: Ints, event_type: Ints, value: Floats, types: Array, weight: Floats
) -> None:
    """For one user and item: an undo cancels the latest event of its type, or reduces its quantity.

    When no purchase remains, a return also cancels the events that led to the purchase.
    """
    # A stack of uncanceled events for each type code, linked through `below`.
    top, below = np.full(_TYPE_CODE_COUNT, _NONE), np.empty(len(events), np.int64)
    quantity, first_uncanceled = np.empty(len(events), np.float64), 0
    for index, event in enumerate(events):
        record = types[event_type[event]]
        code, undone_code = record.code, record.undone_code
        if code != _NONE:
            below[index], top[code] = top[code], index
            quantity[index] = 1 if np.isnan(value[event]) else value[event]
        if undone_code == _NONE:
            continue
        latest = top[undone_code]
        if latest != _NONE:
            if value[event] < quantity[latest]:
                quantity[latest] -= value[event]
                continue
            weight[events[latest]], top[undone_code] = 0, below[latest]
        if undone_code == _PURCHASE_CODE and top[undone_code] == _NONE:
            for earlier in range(first_uncanceled, index):
                weight[events[earlier]] = 0
            top.fill(_NONE)
            first_uncanceled = index
