"""Interaction sequences and their subsequences (Definitions 1 and 2)."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from pgcn.model.arrays import Array, Floats, Ints, Mask, argsort_stable, pack_pairs
from pgcn.model.data.dataset import Events
from pgcn.model.data.event_types import FeedbackConfig
from pgcn.model.data.feedback import compute_feedback
from pgcn.model.data.vocabulary import UNKNOWN
from pgcn.model.jit import kernel

NO_SUBSEQUENCE = -1
# How many of a user's last events give hᵤ, and how many give the repeat features.
# The second also bounds training, so that a crawler cannot outweigh all other users.
RECENT_EVENT_LIMIT, HISTORY_EVENT_LIMIT = 256, 2500


@dataclass(frozen=True)
class Sequences:
    """Every user's positive events, oldest first, concatenated."""

    user: Ints  # ascending
    item: Ints
    time: Ints
    weight: Floats  # of the edge that the event makes; above zero
    event: Ints  # its index in the `Events` that it came from
    user_count: int
    item_count: int

    @classmethod
    def from_events(cls, events: Events, item_count: int, feedback_config: FeedbackConfig) -> Self:
        """Select the positive events on known items, from events in any order."""
        order = events.argsort_by_user()
        events = events.take(order)
        return cls.from_sorted_events(
            events, item_count, compute_feedback(events, feedback_config).weight, order
        )

    @classmethod
    def from_sorted_events(
        cls, events: Events, item_count: int, weight: Floats, order: Ints | None = None
    ) -> Self:
        """Select from events that are sorted by user and time, given their feedback `weight`."""
        kept = ((weight > 0) & (events.item != UNKNOWN)).nonzero()[0]
        return cls(
            events.user[kept],
            events.item[kept],
            events.time[kept],
            weight[kept],
            kept if order is None else order[kept],
            events.user_count,
            item_count,
        )

    def __len__(self) -> int:
        return len(self.item)

    def take(self, selection: Array) -> Self:
        """The sequences with only these events, which must stay in order."""
        user, item, time = self.user[selection], self.item[selection], self.time[selection]
        weight, event = self.weight[selection], self.event[selection]
        return type(self)(user, item, time, weight, event, self.user_count, self.item_count)

    @cached_property
    def lengths(self) -> Ints:
        return np.bincount(self.user, minlength=self.user_count)

    @cached_property
    def starts(self) -> Ints:
        """User u has the events from starts[u] up to starts[u + 1]."""
        return np.concatenate(([0], self.lengths.cumsum()))

    def ages(self) -> Ints:
        """How many of the same user's events follow each event."""
        return self.starts[1:][self.user] - np.arange(1, len(self) + 1)

    def count_item_events(self) -> Ints:
        return np.bincount(self.item, minlength=self.item_count)

    def count_item_users(self) -> Ints:
        """Return how many distinct users each item has."""
        return np.bincount(self.item[~self.is_repeat], minlength=self.item_count)

    @cached_property
    def is_repeat(self) -> Mask:
        """Whether the same user had each event's item before."""
        pairs, order = pack_pairs(self.user, self.item), argsort_stable(self.item)
        repeats = np.zeros(len(self), bool)
        repeats[order[1:]] = np.diff(pairs[order]) == 0
        return repeats

    def subsequences(self, n: int = 2) -> Ints:
        """A key for the n-item subsequence that ends at each event, or NO_SUBSEQUENCE."""
        keys = np.full(len(self), NO_SUBSEQUENCE, np.int64)
        count = len(self) - n + 1
        if count > 0:
            items = [self.item[offset : offset + count] for offset in range(n)]
            is_one_user = self.user[:count] == self.user[n - 1 :]
            np.copyto(
                keys[n - 1 :], compute_subsequence_keys(items, self.item_count), where=is_one_user
            )
        return keys


def compute_subsequence_keys(items: list[Ints], item_count: int) -> Ints:
    """Encode the items as the digits of one key. Past 63 bits it wraps, and acts as a hash."""
    keys = items[0].astype(np.int64)
    for digit in items[1:]:
        keys = keys * get_key_base(item_count) + digit
    return keys & (1 << 63) - 1


@kernel
def get_key_base(item_count: int) -> int:
    """Return the radix of subsequence keys. It is odd, so that wrapping loses no digit."""
    return item_count | 1


def has_transitions(sequences: Sequences) -> bool:
    """Return whether some user has events on two different items, which training requires."""
    return bool(((np.diff(sequences.user) == 0) & (np.diff(sequences.item) != 0)).any())
