"""The candidates of the two-stage peer, and the features that its ranker reads."""

from collections.abc import Iterator
from typing import NamedTuple

import numba
import numpy as np

from benchmarks.two_stage.counts import RunningCounts, TimedGraph
from benchmarks.two_stage.retrievers import (
    SESSION_GAP,
    Content,
    ContextCounts,
    Ease,
    Neighbors,
    Request,
    Transitions,
    mask_first_events,
    number_sessions,
)
from pgcn.model.arrays import Floats, Ints, Mask
from pgcn.model.data.dataset import DAY, HOUR, Dataset, Events
from pgcn.model.evaluation.queries import TestQueries
from pgcn.model.evaluation.replay import ListKind

POPULARITY_HALF_LIVES = HOUR / 6, HOUR, 6 * HOUR, DAY, 3 * DAY, 14 * DAY, 90 * DAY
REPEAT_HALF_LIVES = HOUR, DAY, 14 * DAY, 90 * DAY, np.inf
CANDIDATES_PER_SCORE = 24


class Candidates(NamedTuple):
    """The candidates of one request."""

    items: Ints
    is_seen: Mask
    scores: Floats  # (item_count, score_count), from the retrievers
    statistics: Floats  # (item_count, statistic_count), of the item and of the request

    def build_features(self, kind: ListKind) -> tuple[Ints, Floats]:
        """Return the items for a list of `kind`, and their features, with each score's share."""
        rows = ~self.is_seen | (kind == "all")
        scores = self.scores[rows]
        shares = scores / (np.abs(scores).sum(axis=0) + np.float32(1e-20))
        return self.items[rows], np.hstack((scores, shares, self.statistics[rows]))


class CandidateGenerator:
    """Generates candidates for requests in order of time, from the events before each."""

    def __init__(self, events: Events, dataset: Dataset) -> None:
        """Index `events`, which are sorted by user and time. `dataset` has their catalog."""
        item_count = len(dataset.items)

        def count_by_item(weight: Floats, *half_lives: float) -> RunningCounts:
            return RunningCounts(events.item, events.time, weight, item_count, half_lives)

        self._event_counts = count_by_item(np.ones(len(events)), *POPULARITY_HALF_LIVES, np.inf)
        is_first = mask_first_events(events.user, events.item)
        self._user_counts = count_by_item(is_first, HOUR, DAY, 14 * DAY, np.inf)
        self._value_sums = count_by_item(np.nan_to_num(events.value), np.inf)
        self._first_times = np.full(item_count, np.inf)
        np.minimum.at(self._first_times, events.item, events.time)
        self._repeats = TimedGraph(
            events.user, events.item, events.time, item_count, REPEAT_HALF_LIVES
        )
        self._transitions = Transitions(events, item_count)
        self._users = Neighbors(events, events.user, item_count)
        self._sessions = Neighbors(events, number_sessions(events), item_count)
        self._content = Content(dataset.features, item_count)
        rows = np.zeros(len(events), int) if events.context is None else events.context
        self._context_values = dataset.contexts.values[rows]
        self._contexts = ContextCounts(events, self._context_values, item_count)

    def generate_candidates(self, queries: TestQueries, ease: Ease) -> Iterator[Candidates]:
        """Yield for each query, whose timeline has the indexed events. `ease` predates them."""
        events = queries.timeline.events
        for start, end in zip(queries.start, queries.end, strict=True):
            history = events.take(slice(start, end))
            basket_times, basket = np.unique(history.time, return_inverse=True)
            basket_ages = len(basket_times) - 1 - basket
            context = self._context_values[end]
            request = Request(events.user[end], events.time[end], context, history, basket_ages)
            yield self._select_candidates(request, ease)

    def _select_candidates(self, request: Request, ease: Ease) -> Candidates:
        timestamp = request.timestamp
        event_counts = self._event_counts.advance_to(timestamp)
        recent_user_counts = self._user_counts.advance_to(timestamp)
        user_counts = recent_user_counts[:, -1]
        idf = np.log(2 * (user_counts.max() + 1) / (user_counts + 1))
        repeats = self._repeats.propagate(np.array([request.user]), np.ones(1), timestamp)
        personal_scores = [
            *self._transitions.score(request, user_counts),
            *(self._users.score(request, decay, idf) for decay in (0.9, 1)),
            self._sessions.score(request, 0.7, idf),
            *(ease.score(request, decay) for decay in (0.7, 1)),
            *(self._content.score(request, decay) for decay in (0.7, 1)),
            *self._contexts.score(request),
        ]
        scores = [event_counts, recent_user_counts, repeats, *personal_scores]
        is_seen, is_candidate = repeats[:, -1] > 0, np.zeros(len(repeats), bool)
        for block in scores:
            _mark_top_items(block, is_seen, is_candidate)
        items = np.flatnonzero(is_candidate)

        counts = event_counts[items] + 1
        age = timestamp - self._first_times[items]
        statistics = [
            np.where(age > 0, age / DAY, np.nan),  # An item's first event may be in the future.
            self._value_sums.advance_to(timestamp)[items, 0] / counts[:, -1],
            user_counts[items] / counts[:, -1],
            *(counts[:, 1:] / counts[:, :-1]).T,
            # Lift over popularity: trees approximate a ratio poorly.
            *(block[items, -1] / (user_counts[items] + 3) for block in personal_scores),
            *_describe_repeats(request, len(repeats))[items].T,
            *(np.full(len(items), value) for value in _describe_request(request)),
        ]
        return Candidates(
            items,
            is_seen[items],
            np.hstack([block[items] for block in scores]),
            np.array(statistics, np.float32).T,
        )


def _describe_repeats(request: Request, item_count: int) -> Floats:
    """Return each item's baskets and days since the user's last event on it, and decayed counts."""
    history, columns = request.history, np.full((4, item_count), np.nan, np.float32)
    # Of repeated indices, the last is assigned.
    columns[0, history.item] = request.basket_ages
    columns[1, history.item] = (request.timestamp - history.time) / DAY
    for row, decay in ((2, 0.7), (3, 0.95)):
        columns[row] = np.bincount(history.item, decay**request.basket_ages, item_count)
    return columns.T


def _describe_request(request: Request) -> list[float]:
    history = request.history
    ages = request.timestamp - history.time
    return [
        len(history),
        request.basket_ages.max(initial=-1) + 1,
        np.count_nonzero(request.basket_ages == 0),
        np.count_nonzero(ages < SESSION_GAP),
        len(np.unique(history.item)) / max(len(history), 1),
        ages[-1] / DAY if len(history) else np.nan,
        history.value[-1] if len(history) else np.nan,
    ]


@numba.njit(cache=True)
def _mark_top_items(scores: Floats, is_seen: Mask, is_candidate: Mask) -> None:
    """Mark the items with the highest positive scores in each column, seen and unseen apart."""
    for column in range(scores.shape[1]):
        top_scores = np.zeros((2, CANDIDATES_PER_SCORE), np.float32)
        top_items, lowest = np.full(top_scores.shape, -1), np.zeros(2, np.int64)
        for item in range(len(scores)):
            group = int(is_seen[item])
            if scores[item, column] > top_scores[group, lowest[group]]:
                top_scores[group, lowest[group]] = scores[item, column]
                top_items[group, lowest[group]] = item
                lowest[group] = top_scores[group].argmin()
        for item in top_items.flat:
            if item >= 0:
                is_candidate[item] = True
