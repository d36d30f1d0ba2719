"""The first stage of the two-stage peer. Each retriever scores every item for one request."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import inv
from scipy.sparse import csr_matrix

from benchmarks.matrices import build_seen_matrix
from benchmarks.two_stage.counts import RunningCounts, TimedGraph
from pgcn.model.arrays import Floats, Ints, Mask
from pgcn.model.data.dataset import DAY, HOUR, Events
from pgcn.model.data.item_content import ItemFeatures

SESSION_GAP = HOUR // 2
HALF_LIVES = DAY, 30 * DAY, np.inf
MAX_TRANSITION_DISTANCE = 5
NEIGHBOR_COUNT = 300
EASE_ITEM_COUNT, EASE_REGULARIZATION = 4000, 300


class Request(NamedTuple):
    """What is known when a list is requested."""

    user: int
    timestamp: int
    context: Ints  # a hashed value for each field, or 0
    history: Events
    basket_ages: Ints  # for each event of `history`, the number of later baskets

    def weigh_items(self, decay: float) -> tuple[Ints, Floats]:
        """Return the history's distinct items, weighted by `decay` ** (baskets since the last)."""
        items, newest = np.unique(self.history.item[::-1], return_index=True)
        weights = decay ** self.basket_ages[::-1][newest]
        return items[weights > 0.01], weights[weights > 0.01].astype(np.float32)


def mask_first_events(group: Ints, item: Ints) -> Mask:
    """Mark the first event of each pair of a group, such as a user, and an item."""
    is_first = np.zeros(len(item), bool)
    is_first[np.unique(group.astype(np.int64) << 32 | item, return_index=True)[1]] = True
    return is_first


def number_sessions(events: Events) -> Ints:
    """Return a session index for each of `events`, which are sorted by user and time."""
    starts_user = np.diff(events.user, prepend=-1) != 0
    return np.cumsum(starts_user | (np.diff(events.time, prepend=0) > SESSION_GAP)) - 1


class Transitions:
    """Items that other events of the same user followed, or preceded, by a few positions."""

    def __init__(self, events: Events, item_count: int) -> None:
        earlier = [
            np.flatnonzero(events.user[:-distance] == events.user[distance:])
            for distance in range(1, MAX_TRANSITION_DISTANCE + 1)
        ]
        distance = np.arange(1, len(earlier) + 1).repeat(list(map(len, earlier)))
        first = np.concatenate(earlier)
        source, target = events.item[first], events.item[first + distance]
        options = events.time[first + distance], item_count, HALF_LIVES, 1 / distance
        self._forward = TimedGraph(source, target, *options)
        self._backward = TimedGraph(target, source, *options)

    def score(self, request: Request, user_counts: Floats) -> list[Floats]:
        """Score from the last basket and from the recent ones. A popular source counts less."""
        scores = []
        for graph, decay in ((self._forward, 0), (self._forward, 0.7), (self._backward, 0.7)):
            items, weights = request.weigh_items(decay)
            weights /= np.sqrt(user_counts[items] + 1)
            scores.append(graph.propagate(items, weights, request.timestamp))
        return scores


class Neighbors:
    """Votes of the groups of events, users or sessions, that share most items with a history."""

    def __init__(self, events: Events, group: Ints, item_count: int) -> None:
        is_first = mask_first_events(group, events.item)
        events, group, group_count = events.take(is_first), group[is_first], group.max() + 1
        self._group_user = np.zeros(group_count, int)
        self._group_user[group] = events.user
        self._lengths = RunningCounts(
            group, events.time, np.ones(len(group)), group_count, [np.inf]
        )
        self._groups = TimedGraph(events.item, group, events.time, group_count)
        self._votes = TimedGraph(
            group, events.item, events.time, item_count, (2 * DAY, *HALF_LIVES[1:])
        )

    def score(self, request: Request, decay: float, idf: Floats) -> Floats:
        items, weights = request.weigh_items(decay)
        overlap = self._groups.propagate(items, weights * idf[items], request.timestamp)[:, 0]
        overlap /= np.sqrt(self._lengths.advance_to(request.timestamp)[:, 0] + 3)
        groups = np.flatnonzero((overlap > 0) & (self._group_user != request.user))
        groups = groups[np.argsort(-overlap[groups], kind="stable")[:NEIGHBOR_COUNT]]
        similarity = (overlap[groups] / overlap[groups].max(initial=0)) ** 3
        return self._votes.propagate(groups, similarity, request.timestamp)


class ContextCounts:
    """For each field, the popularity of items among the events with the request's value."""

    def __init__(self, events: Events, values: Ints, item_count: int) -> None:
        is_first = mask_first_events(events.user, events.item)
        events = events.take(is_first)
        self._graphs = [
            TimedGraph(column, events.item, events.time, item_count, (HOUR, DAY, np.inf))
            for column in values[is_first].T
        ]

    def score(self, request: Request) -> list[Floats]:
        return [
            graph.propagate(value, value != 0, request.timestamp)
            for graph, value in zip(self._graphs, request.context[:, None], strict=True)
        ]


class Ease:
    """EASE (Steck, 2019) on the items of `events` that have the most users."""

    def __init__(self, events: Events, item_count: int) -> None:
        seen = build_seen_matrix(events, item_count)
        user_counts = np.bincount(seen.indices, minlength=item_count)
        self._items = np.argsort(-user_counts, kind="stable")[:EASE_ITEM_COUNT]
        self._rows = np.full(item_count, -1)
        self._rows[self._items] = np.arange(len(self._items))
        gram = (seen[:, self._items].T @ seen[:, self._items]).toarray()
        gram[np.diag_indices_from(gram)] += EASE_REGULARIZATION
        inverse = inv(gram, assume_a="pos")
        self._weights = np.ascontiguousarray(inverse / -inverse.diagonal())
        np.fill_diagonal(self._weights, 0)

    def score(self, request: Request, decay: float) -> Floats:
        items, weights = request.weigh_items(decay)
        rows, scores = self._rows[items], np.zeros((len(self._rows), 1), np.float32)
        scores[self._items, 0] = weights[rows >= 0] @ self._weights[rows[rows >= 0]]
        return scores


class Content:
    """The TF-IDF cosine of each item's words and categories to the history's items, summed."""

    def __init__(self, features: ItemFeatures, item_count: int) -> None:
        idf = np.log(1 + item_count / np.bincount(features.feature)[features.feature])
        norms = np.sqrt(np.bincount(features.item, idf**2))[features.item]
        entries = (idf / norms).astype(np.float32), (features.item, features.feature)
        self._vectors = csr_matrix(entries, (item_count, len(features.names)))

    def score(self, request: Request, decay: float) -> Floats:
        items, weights = request.weigh_items(decay)
        return self._vectors @ (weights @ self._vectors[items])[:, None]
