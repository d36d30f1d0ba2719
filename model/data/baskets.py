"""Baskets: a user's simultaneous events. A basket has no order, and a click is a basket of one."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from pgcn.model.arrays import Floats, Ints, sort_keys
from pgcn.model.data.dataset import DAY
from pgcn.model.data.sequences import NO_SUBSEQUENCE, Sequences, get_key_base
from pgcn.model.jit import kernel

_MIN_REAL_TIMESTAMP = 10 * 365 * DAY
_MAX_COUNTED_BASKETS_PER_USER = 10


class UserBaskets(NamedTuple):
    """One user's baskets, oldest first. Basket `b` has the entries `starts[b]:starts[b + 1]`."""

    starts: Ints  # (basket_count + 1,)
    time: Ints  # (basket_count,)
    item: Ints  # (entry_count,): distinct and ascending within a basket
    weight: Floats  # the highest weight of the item's events in the basket
    event: Ints  # the index of the first of those events


@kernel
def group_baskets(item: Ints, time: Ints, weight: Floats) -> UserBaskets:
    """Group one user's events, which are sorted by time, into baskets."""
    starts, times = np.zeros(len(item) + 1, np.int64), np.empty(len(item), np.int64)
    items, weights = np.empty(len(item), np.int32), np.empty(len(item), np.float32)
    events, keys = np.empty(len(item), np.int64), np.empty(len(item), np.int64)
    baskets = entries = start = 0
    for end in range(1, len(item) + 1):
        keys[end - 1] = np.int64(item[end - 1]) << 32 | end - 1
        if end < len(item) and time[end] == time[start]:
            continue
        if end - start > 1:
            sort_keys(keys[start:end])
        for index in range(start, end):
            event = keys[index] & 0xFFFFFFFF
            if index > start and item[event] == items[entries - 1]:
                weights[entries - 1] = max(weights[entries - 1], weight[event])
            else:
                items[entries], weights[entries], events[entries] = (
                    item[event],
                    weight[event],
                    event,
                )
                entries += 1
        times[baskets], starts[baskets + 1] = time[start], entries
        baskets, start = baskets + 1, end
    return UserBaskets(
        starts[: baskets + 1], times[:baskets], items[:entries], weights[:entries], events[:entries]
    )


@kernel
def get_subsequence_key(starts: Ints, item: Ints, basket: int, item_count: int) -> int:
    """Return the key of the two clicks that end at `basket`, which is not the user's first."""
    first = starts[basket - 1]
    if starts[basket + 1] - first != 2 or max(item[first], item[first + 1]) >= item_count:
        return NO_SUBSEQUENCE
    return int(np.int64(item[first]) * get_key_base(item_count) + item[first + 1])


@dataclass(frozen=True)
class Baskets:
    """The baskets of all users, by user and oldest first."""

    basket_items: Sequences  # by basket, and within one by item, each item once
    basket_index: Ints  # the basket of each entry of `basket_items`
    starts: Ints  # basket b has the entries starts[b]:starts[b + 1]
    user: Ints  # (basket_count,)
    time: Ints
    sizes: Ints
    ages: Ints  # how many of the same user's baskets follow each basket
    lengths: Ints  # (user_count,): each user's basket count
    last: Ints  # (user_count,): each user's last basket, if they have any

    @classmethod
    def from_sequences(cls, sequences: Sequences) -> Self:
        columns = sequences.item.astype(np.int32, copy=False), sequences.time, sequences.weight
        events, weight, starts = _group_all_baskets(sequences.starts, *columns)
        entries, sizes = replace(sequences.take(events), weight=weight), np.diff(starts)
        basket_index = np.arange(len(sizes), dtype=np.int32).repeat(sizes)
        user, time = entries.user[starts[:-1]], entries.time[starts[:-1]]
        lengths = np.bincount(user, minlength=sequences.user_count)
        last = lengths.cumsum() - 1
        ages = last[user] - np.arange(len(user))
        return cls(entries, basket_index, starts, user, time, sizes, ages, lengths, last)

    def __len__(self) -> int:
        return len(self.user)

    def count_multi_item_baskets(self) -> int:
        """Count the baskets with several items, up to _MAX_COUNTED_BASKETS_PER_USER per user."""
        counts = np.bincount(self.user[self.sizes > 1])
        return int(counts.clip(max=_MAX_COUNTED_BASKETS_PER_USER).sum())

    def subsequences(self, item_count: int) -> Ints:
        """Return the key of the two clicks that end at each basket, or NO_SUBSEQUENCE."""
        return _compute_subsequence_keys(self.starts, self.basket_items.item, self.ages, item_count)


@kernel
def _group_all_baskets(
    offsets: Ints, item: Ints, time: Ints, weight: Floats
) -> tuple[Ints, Floats, Ints]:
    events, weights = np.empty(len(item), np.int64), np.empty(len(item), np.float32)
    starts, basket_count = np.zeros(len(item) + 1, np.int64), 0
    for user in range(len(offsets) - 1):
        start, end, first_entry = offsets[user], offsets[user + 1], starts[basket_count]
        baskets = group_baskets(item[start:end], time[start:end], weight[start:end])
        for entry in range(len(baskets.item)):
            events[first_entry + entry] = start + baskets.event[entry]
            weights[first_entry + entry] = baskets.weight[entry]
        for basket_end in baskets.starts[1:]:
            basket_count += 1
            starts[basket_count] = first_entry + basket_end
    entry_count = starts[basket_count]
    return events[:entry_count], weights[:entry_count], starts[: basket_count + 1]


@kernel
def _compute_subsequence_keys(starts: Ints, item: Ints, ages: Ints, item_count: int) -> Ints:
    keys = np.full(len(ages), NO_SUBSEQUENCE)
    for basket in range(1, len(ages)):
        if ages[basket - 1] > 0:
            keys[basket] = get_subsequence_key(starts, item, basket, item_count)
    return keys


def has_real_dates(user: Ints, time: Ints) -> bool:
    """Return false if the timestamps only number the events, or are those of one import.

    Only each user's first and last timestamp count, so that one user's events cannot decide.
    """
    counts = np.bincount(user)
    first, last = np.full(len(counts), time.max()), np.full(len(counts), time.min())
    np.minimum.at(first, user, time)
    np.maximum.at(last, user, time)
    early, median, late = np.quantile((first[counts > 0], last[counts > 0]), (0.05, 0.5, 0.95))
    return bool(median > _MIN_REAL_TIMESTAMP and late - early > DAY)
