"""Static train/test splits: leave-last-out, and one global cut in time."""

from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np

from pgcn.model.arrays import Array, Ints, Mask, concatenate_ranges, pack_pairs
from pgcn.model.data.dataset import Dataset, Events
from pgcn.model.data.event_types import FeedbackConfig
from pgcn.model.data.sequences import Sequences

SplitName = Literal["replay", "last", "basket", "time"]

# A sample of a user's cases estimates their mean without bias.
MAX_CASES_PER_USER = 10


@dataclass(frozen=True)
class Cases:
    """Held-out events to predict. Each array has one index into `events` per case."""

    events: Events  # all events, sorted by user and time
    target: Ints  # the held-out event
    start: Ints  # the user's first event
    training_end: Ints  # the end of the user's training events
    end: Ints  # the end of the history that is available for the prediction

    def __len__(self) -> int:
        return len(self.target)

    @property
    def user(self) -> Ints:
        return self.events.user[self.target]

    @property
    def item(self) -> Ints:
        return self.events.item[self.target]

    def take(self, selection: Array | slice) -> Self:
        """Return the selected cases."""
        return replace(
            self,
            target=self.target[selection],
            start=self.start[selection],
            training_end=self.training_end[selection],
            end=self.end[selection],
        )

    def is_repeat(self) -> Mask:
        """Return whether each case's target item is in its history."""
        return mask_seen_items(self.events, self.user, self.item, self.end)

    def get_histories(self) -> Events:
        """Return the history of each case, with the case's index as the user."""
        lengths = self.end - self.start
        case_index = np.repeat(np.arange(len(self)), lengths)
        events = self.events.take(concatenate_ranges(self.start, lengths))
        return replace(events, user=case_index, user_count=len(self))


def mask_seen_items(events: Events, user: Ints, item: Ints, end: Ints) -> Mask:
    """Return whether each `user` has an event on its `item` before the index `end`.

    `events` is sorted by user and time, and contains each of these pairs.
    """
    pairs, first_index = np.unique(pack_pairs(events.user, events.item), return_index=True)
    is_seen: Mask = first_index[pairs.searchsorted(pack_pairs(user, item))] < end
    return is_seen


@dataclass(frozen=True)
class TrainTestSplit:
    is_training: Mask  # for each event, in the order of the input
    cases: Cases


def mask_positive_events(dataset: Dataset, feedback_config: FeedbackConfig) -> Mask:
    """Return whether each event is positive, which a target must be."""
    sequences = Sequences.from_events(dataset.events, len(dataset.items), feedback_config)
    is_positive = np.zeros(len(dataset.events), bool)
    is_positive[sequences.event] = True
    return is_positive


def leave_last_out(
    events: Events,
    is_positive: Mask | None = None,
    *,
    whole_basket: bool = False,
    history_only_count: int = 0,
    max_users: int | None = None,
    seed: int = 0,
) -> TrainTestSplit:
    """Hold out the last positive event of each user who has two earlier ones.

    Args:
        events: All events.
        is_positive: Which events can be targets. By default, all.
        whole_basket: Also hold out the user's other events with the same timestamp.
        history_only_count: How many events before the target are history but not training data.
        max_users: Test a random sample of users. The others keep all their events in training.
        seed: The seed of the sampling.
    """
    random = np.random.default_rng(seed)
    timeline = _SortedEvents(events, is_positive)
    positives = np.flatnonzero(timeline.is_positive)
    last = positives[np.diff(timeline.events.user[positives], append=-1) != 0]
    first_held_out = timeline.basket_start[last] if whole_basket else last
    user_start = timeline.user_start[last]
    earlier_count = positives.searchsorted(first_held_out) - positives.searchsorted(user_start)
    first_held_out = random.permutation(first_held_out[earlier_count >= 2])[:max_users]

    end_by_user = np.full(events.user_count, len(events) + history_only_count)
    end_by_user[timeline.events.user[first_held_out]] = first_held_out
    end = end_by_user[timeline.events.user]
    index = np.arange(len(events))
    return timeline.build_split(index < end - history_only_count, index >= end, end, random)


def split_by_time(
    events: Events,
    is_positive: Mask | None = None,
    *,
    test_share: float = 0.1,
    max_users: int | None = None,
    seed: int = 0,
) -> TrainTestSplit:
    """Hold out the newest `test_share` of the events. A history is the user's earlier baskets.

    The other arguments are those of `leave_last_out`.
    """
    random = np.random.default_rng(seed)
    timeline = _SortedEvents(events, is_positive)
    user, times = timeline.events.user, timeline.events.time[timeline.is_positive]
    cutoff = np.quantile(times, 1 - test_share, method="higher") if len(times) else 0
    is_later = timeline.events.time >= cutoff
    test_users = random.permutation(np.unique(user[is_later & timeline.is_positive]))[:max_users]
    is_test = is_later & np.isin(user, test_users)
    return timeline.build_split(~is_later, is_test, timeline.basket_start, random)


class _SortedEvents:
    """Events sorted by user and time. Equal timestamps keep their insertion order."""

    def __init__(self, events: Events, is_positive: Mask | None) -> None:
        self.order = events.argsort_by_user()
        self.events = events.take(self.order)
        self.is_positive = (
            np.ones(len(events), bool) if is_positive is None else is_positive[self.order]
        )
        starts_user = np.diff(self.events.user, prepend=-1) != 0
        starts_basket = starts_user | (np.diff(self.events.time, prepend=0) != 0)
        self.user_start = _find_run_starts(starts_user)
        self.basket_start = _find_run_starts(starts_basket)

    def build_split(
        self, is_training: Mask, is_test: Mask, history_end: Ints, random: np.random.Generator
    ) -> TrainTestSplit:
        user = self.events.user
        target = random.permutation(np.flatnonzero(is_test & self.is_positive))
        target = target[np.argsort(user[target], kind="stable")]
        index_in_user = np.arange(len(target)) - user[target].searchsorted(user[target])
        target = np.sort(target[index_in_user < MAX_CASES_PER_USER])

        start = self.user_start[target]
        training_counts = np.bincount(user[is_training], minlength=self.events.user_count)
        training_end = start + training_counts[user[target]]
        in_input_order = np.empty_like(is_training)
        in_input_order[self.order] = is_training
        cases = Cases(self.events, target, start, training_end, history_end[target])
        return TrainTestSplit(in_input_order, cases)


def _find_run_starts(starts_run: Mask) -> Ints:
    """For each index, return the nearest index at or before it where `starts_run` is true."""
    return np.maximum.accumulate(np.where(starts_run, np.arange(len(starts_run)), 0))
