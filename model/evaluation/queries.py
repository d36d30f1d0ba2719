"""Baskets to predict from the events before them, and item popularity at those times."""

from copy import copy
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from pgcn.model.arrays import Array, Ints, Mask, concatenate_ranges
from pgcn.model.data.dataset import Dataset, Events
from pgcn.model.data.event_types import FeedbackConfig
from pgcn.model.data.feedback import compute_feedback
from pgcn.model.data.sequences import Sequences
from pgcn.model.evaluation.splits import MAX_CASES_PER_USER, Cases
from pgcn.model.features.decayed_counts import CountUpdates, DecayedPopularity
from pgcn.model.ranking.memory_source import UserHistories


@dataclass(frozen=True)
class TestQueries:
    """Each query has a history, and a target basket: a user's events with one timestamp.

    `start`, `end` and `target_end` have one index into `timeline.events` per query.
    """

    timeline: UserHistories
    is_positive: Mask  # for each event of `timeline`
    start: Ints  # the user's first event
    end: Ints  # the end of the history, and the first event of the target basket
    target_end: Ints  # the end of the target basket

    @classmethod
    def from_dataset(cls, dataset: Dataset, feedback_config: FeedbackConfig) -> Self:
        """Build a query for each basket that has a positive event, sorted by time."""
        timeline = UserHistories.from_dataset(dataset)
        events = timeline.events
        is_positive = compute_feedback(events, feedback_config).weight > 0
        starts_user = np.diff(events.user, prepend=-1) != 0
        starts_basket = starts_user | (np.diff(events.time, prepend=0) != 0)
        bounds = np.flatnonzero(np.append(starts_basket, True))
        baskets = np.flatnonzero(np.diff(np.append(0, is_positive.cumsum())[bounds]))
        baskets = baskets[np.argsort(events.time[bounds[baskets]], kind="stable")]
        end, target_end = bounds[baskets], bounds[baskets + 1]
        return cls(timeline, is_positive, timeline.starts[events.user[end]], end, target_end)

    def __len__(self) -> int:
        return len(self.end)

    @property
    def user(self) -> Ints:
        return self.timeline.events.user[self.end]

    @property
    def time(self) -> Ints:
        return self.timeline.events.time[self.end]

    def take(self, selection: Array | slice) -> Self:
        """Return the selected queries."""
        return replace(
            self,
            start=self.start[selection],
            end=self.end[selection],
            target_end=self.target_end[selection],
        )

    def get_histories(self, limit: int | None = None) -> Events:
        """Return the last `limit` events of each history, with the query's index as the user."""
        start = self.start if limit is None else np.maximum(self.start, self.end - limit)
        return self._get_events(start, self.end)

    def get_targets(self) -> Sequences:
        """Return the positive events of each target basket, with the query's index as the user."""
        is_positive = self.is_positive[concatenate_ranges(self.end, self.target_end - self.end)]
        return Sequences.from_sorted_events(
            self._get_events(self.end, self.target_end),
            len(self.timeline.items),
            is_positive.astype(np.float32),
        )

    def to_cases(self) -> Cases:
        """Return a case for each positive event among a basket's first MAX_CASES_PER_USER."""
        sizes = np.minimum(self.target_end - self.end, MAX_CASES_PER_USER)
        target = concatenate_ranges(self.end, sizes)
        start, end = self.start.repeat(sizes), self.end.repeat(sizes)
        return Cases(self.timeline.events, target, start, end, end).take(self.is_positive[target])

    def _get_events(self, start: Ints, end: Ints) -> Events:
        events = self.timeline.events.take(concatenate_ranges(start, end - start))
        return replace(events, user=np.arange(len(self)).repeat(end - start), user_count=len(self))


class PopularityReplay:
    """Item popularity at successive timestamps. It cannot go back in time."""

    def __init__(self, updates: CountUpdates, item_count: int, timestamp: int) -> None:
        self._updates, self._applied_count = updates, 0
        self.popularity = DecayedPopularity.create_empty(item_count)
        self.advance_to(timestamp)

    def copy(self) -> Self:
        """Return a replay at the same timestamp that advances independently."""
        other = copy(self)
        other.popularity = self.popularity.copy_with_size(len(self.popularity.last))
        return other

    def advance_to(self, timestamp: int) -> DecayedPopularity:
        """Apply the events before `timestamp` to `popularity` in place, and return it."""
        end = max(self._applied_count, int(self._updates.time.searchsorted(timestamp)))
        self.popularity.apply_updates(self._updates, self._applied_count, end)
        self._applied_count = end
        return self.popularity
