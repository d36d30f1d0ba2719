"""The events that a training run holds out, to fit its scorer and to validate its model."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from pgcn.model.arrays import Floats, Ints, Mask, argsort_stable
from pgcn.model.data.baskets import has_real_dates
from pgcn.model.data.dataset import Dataset
from pgcn.model.data.event_types import FeedbackConfig
from pgcn.model.data.sequences import Sequences, has_transitions
from pgcn.model.evaluation.queries import PopularityReplay, TestQueries
from pgcn.model.features.decayed_counts import CountUpdates

MAX_QUERIES, MAX_QUERIES_PER_USER = 3000, 200
MAX_QUERY_SHARE_PER_USER = (
    0.03  # or as many queries as a quarter of the users have, if that is more
)
MIN_BASKET_SHARE, MAX_BASKET_SHARE = 0.01, 0.1  # held out by a temporal split
MAX_USER_SHARE = 0.2  # held out by a last-basket split
_ACTIVE_USER_QUANTILE = 0.95  # No user has more weight in the cutoff than the one at this quantile.
_MAX_SCORE_COUNT = 1 << 30  # queries × items, so a large catalog gets fewer queries


@dataclass(frozen=True)
class ValidationSplit:
    dataset: Dataset
    feedback_config: FeedbackConfig
    is_held_out: Mask  # for each event of `dataset`
    training_sequences: Sequences  # the positive events that are not held out
    queries: TestQueries  # a sample of the held-out baskets
    is_temporal: bool  # whether all events from some timestamp on are held out

    @classmethod
    def from_newest_events(
        cls,
        dataset: Dataset,
        feedback_config: FeedbackConfig,
        sequences: Sequences,
        seed: int,
        known_event_count: int | None = None,
    ) -> Self:
        """Hold out all events after a cutoff, or use `from_last_baskets` if no cutoff is usable.

        Args:
            dataset: All events.
            feedback_config: Decides which events are positive.
            sequences: The positive events of `dataset` that the run learns from.
            seed: The seed for sampling queries.
            known_event_count: In a warm run, how many leading events the previous model was
                trained on. At most the newer half of the later baskets is then held out.
        """
        events = dataset.events
        if has_real_dates(events.user, events.time):
            queries = TestQueries.from_dataset(dataset, feedback_config)
            known_times = None if known_event_count is None else events.time[:known_event_count]
            if (cutoff := _choose_cutoff(queries, known_times)) is not None:
                is_held_out = events.time >= cutoff
                training_sequences = sequences.take(~is_held_out[sequences.event])
                queries = queries.take(queries.time >= cutoff)
                queries = queries.take(
                    _sample_queries(queries.user, _get_query_limit(dataset), seed)
                )
                if has_transitions(training_sequences):
                    return cls(
                        dataset, feedback_config, is_held_out, training_sequences, queries, True
                    )
        return cls.from_last_baskets(dataset, feedback_config, sequences, seed, known_event_count)

    @classmethod
    def from_last_baskets(
        cls,
        dataset: Dataset,
        feedback_config: FeedbackConfig,
        sequences: Sequences,
        seed: int,
        known_event_count: int | None = None,
    ) -> Self:
        """Hold out the last basket of a sample of users, or nothing if too little would remain.

        The arguments are those of `from_newest_events`.
        """
        events, known = dataset.events, slice(known_event_count or 0)
        queries = TestQueries.from_dataset(dataset, feedback_config)
        basket_counts = np.bincount(queries.user, minlength=events.user_count)
        last_query, last_known_time = np.full((2, events.user_count), -1)
        last_query[queries.user] = np.arange(len(queries))
        np.maximum.at(last_known_time, events.user[known], events.time[known])
        eligible = last_query[(basket_counts > 1) & (queries.time[last_query] > last_known_time)]
        count = min(_get_query_limit(dataset) * 2 // 3, int(MAX_USER_SHARE * len(eligible)))
        queries = queries.take(np.random.default_rng(seed).choice(eligible, count, replace=False))

        user_cutoffs = np.full(events.user_count, np.iinfo(np.int64).max)
        user_cutoffs[queries.user] = queries.time
        is_held_out = events.time >= user_cutoffs[events.user]
        training_sequences = sequences.take(~is_held_out[sequences.event])
        if not has_transitions(training_sequences):
            is_held_out, training_sequences = np.zeros(len(events), bool), sequences
            queries = queries.take(slice(0))
        return cls(dataset, feedback_config, is_held_out, training_sequences, queries, False)

    @property
    def training_set(self) -> Dataset:
        """A copy of `dataset` without the held-out events."""
        return replace(self.dataset, events=self.dataset.events.take(~self.is_held_out))

    @property
    def queries_per_update(self) -> int:
        """How many queries may share one popularity, which is computed for all items at once."""
        return 4 + len(self.dataset.items) // 1000 if self.is_temporal else len(self.queries)

    def replay_popularity(self) -> PopularityReplay:
        """Start a replay at the first query if `is_temporal`, else after all training events."""
        return self._initial_popularity.copy()

    @cached_property
    def _initial_popularity(self) -> PopularityReplay:
        if self.is_temporal:
            events, timestamp = self.dataset.events, self.queries.time[0]
        else:
            events, timestamp = self.dataset.events.take(~self.is_held_out), np.iinfo(np.int64).max
        updates = CountUpdates(events, self.feedback_config)
        return PopularityReplay(updates, len(self.dataset.items), timestamp)


def _choose_cutoff(queries: TestQueries, known_times: Ints | None) -> int | None:
    """Return the first held-out timestamp, or None if no query would be at or after it."""
    user, time = queries.user, queries.time
    weights = _compute_query_weights(user)
    query_count = np.bincount(user).clip(max=MAX_QUERIES_PER_USER).sum()
    share = np.clip(MAX_QUERIES / query_count, MIN_BASKET_SHARE, MAX_BASKET_SHARE)
    cutoff = _find_quantile(time, weights, 1 - share)
    # If timestamps are whole days, the day at the cutoff can hold most of the events.
    if np.average(time >= cutoff, weights=weights) > 2 * MAX_BASKET_SHARE:
        cutoff += 1
    if cutoff > time[-1]:
        return None
    if known_times is None:
        return cutoff
    cutoff = max(cutoff, int(known_times.max(initial=0)) + 1)
    if not (is_later := time >= cutoff).any():
        return cutoff
    return _find_quantile(time[is_later], _compute_query_weights(user[is_later]), 0.5)


def _compute_query_weights(user: Ints) -> Floats:
    """Weigh each query by at most 1, so that a crawler's total is that of an active user."""
    counts = np.bincount(user)
    limit = np.quantile(counts[counts > 0], _ACTIVE_USER_QUANTILE, method="lower")
    weights: Floats = np.minimum(min(limit, MAX_QUERIES_PER_USER) / counts[user], 1)
    return weights


def _find_quantile(time: Ints, weights: Floats, quantile: float) -> int:
    """Return the first of the ascending `time` at which the cumulative weight exceeds the share."""
    totals = weights.cumsum()
    return int(time[totals.searchsorted(quantile * totals[-1], side="right")])


def _sample_queries(user: Ints, count: int, seed: int) -> Ints:
    """Return up to `count` ascending indices, with at most MAX_QUERY_SHARE_PER_USER per user."""
    if not len(user):
        return np.zeros(0, np.int64)
    shuffled = np.random.default_rng(seed).permutation(len(user))
    order = argsort_stable(user[shuffled])
    sorted_user, index_in_user = user[shuffled[order]], np.empty(len(user), np.int64)
    index_in_user[order] = np.arange(len(user)) - sorted_user.searchsorted(sorted_user)
    # By the limit per user, from 1: how many users reach it, and how many queries it leaves.
    user_counts = np.bincount(index_in_user)[:MAX_QUERIES_PER_USER]
    limits, query_counts = np.arange(len(user_counts)) + 1, user_counts.cumsum()
    is_allowed = limits <= MAX_QUERY_SHARE_PER_USER * query_counts
    is_allowed |= user_counts > max(1, user_counts[0] / 4)
    return np.sort(shuffled[index_in_user < limits[is_allowed].max(initial=1)][:count])


def _get_query_limit(dataset: Dataset) -> int:
    return min(MAX_QUERIES, max(500, _MAX_SCORE_COUNT // len(dataset.items)))
