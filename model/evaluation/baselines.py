"""Baselines that only count events. Scorers serve static splits, and methods serve a replay."""

from itertools import pairwise

import numpy as np

from pgcn.model.arrays import Floats, Ints
from pgcn.model.data.baskets import Baskets
from pgcn.model.data.dataset import DAY, Dataset
from pgcn.model.data.event_types import FeedbackConfig
from pgcn.model.data.graphs import build_transition_graph
from pgcn.model.data.paths import keep_heaviest_edges
from pgcn.model.data.sequences import HISTORY_EVENT_LIMIT, Sequences
from pgcn.model.data.vocabulary import UNKNOWN
from pgcn.model.evaluation.metrics import HEADLINE_K
from pgcn.model.evaluation.queries import TestQueries
from pgcn.model.evaluation.replay import LIST_KINDS, ReplayMethod, ReplayOutcomes
from pgcn.model.evaluation.splits import Cases
from pgcn.model.features.decayed_counts import HALF_LIVES, NEVER, DecayedPopularity

# The names of the two baselines in reports.
POPULARITY_BASELINE, HISTORY_BASELINE = "popular", "own, then following"
_MAX_TRANSITIONS = 50  # per item


class PopularityScorer:
    """Scores an item by its event count. An event's weight halves with each `half_life` of age."""

    def __init__(self, sequences: Sequences, half_life: float = np.inf) -> None:
        weights = 0.5 ** ((sequences.time.max(initial=0) - sequences.time) / half_life)
        self.counts = np.bincount(sequences.item, weights, sequences.item_count).astype(np.float32)

    def __call__(self, cases: Cases) -> Floats:
        return np.broadcast_to(self.counts, (len(cases), len(self.counts)))


class HistoryScorer:
    """Ranks seen items by recency, then the successors of the last item, then by popularity."""

    def __init__(self, sequences: Sequences, feedback_config: FeedbackConfig) -> None:
        self._feedback_config = feedback_config
        self._transitions = build_transition_graph(sequences)
        counts = PopularityScorer(sequences).counts
        self._tie_break = counts / (counts.max(initial=0) + 1) - 1  # below any edge's weight

    def __call__(self, cases: Cases) -> Floats:
        item_count = len(self._tie_break)
        history = Sequences.from_events(cases.get_histories(), item_count, self._feedback_config)
        ages = history.ages()
        scores = np.tile(self._tie_break, (len(cases), 1))
        successors = self._transitions[history.item[ages == 0]].tocoo()
        scores[history.user[ages == 0][successors.row], successors.col] += 1 + successors.data
        seen_scores = successors.data.max(initial=0) + 2 + history.lengths[history.user] - ages
        np.maximum.at(scores, (history.user, history.item), seen_scores)
        return scores


class PopularityMethod:
    """Ranks items by their decayed user count, with the half-life `HALF_LIVES[half_life_index]`."""

    def __init__(self, half_life_index: int) -> None:
        self._half_life_index = half_life_index

    def train(self, dataset: Dataset) -> None:
        pass

    def recommend(
        self, queries: TestQueries, popularity: DecayedPopularity, k: int
    ) -> tuple[Ints, Ints]:
        history = queries.get_histories()
        popular = self._rank_items(popularity, k + int(np.bincount(history.user).max(initial=0)))
        # Items that are not in `popular` share one extra column.
        column = np.full(len(popularity.last) + 1, len(popular))
        column[popular] = np.arange(len(popular))
        is_seen = np.zeros((len(queries), len(popular) + 1), bool)
        is_seen[history.user, column[history.item]] = True
        is_seen = is_seen[:, :-1]
        unseen = np.where(is_seen, UNKNOWN, popular)
        unseen = np.take_along_axis(unseen, is_seen.argsort(axis=1, kind="stable")[:, :k], 1)
        return unseen, np.tile(popular[:k], (len(queries), 1))

    def _rank_items(self, popularity: DecayedPopularity, count: int) -> Ints:
        """Return the `count` most popular items, padded with UNKNOWN."""
        log_decay = (popularity.last - popularity.last.max()) / HALF_LIVES[self._half_life_index]
        scores = np.log2(popularity.counts[:, self._half_life_index].clip(1e-30)) + log_decay
        rows = np.flatnonzero(popularity.last != NEVER)
        if len(rows) > count:
            rows = rows[np.argpartition(-scores[rows], count)[:count]]
        rows = rows[np.argsort(-scores[rows], kind="stable")]
        return np.append(rows, np.full(count - len(rows), UNKNOWN))


class HistoryMethod:
    """Ranks seen items by decayed frequency, then the last item's successors, then by popularity.

    An event's weight is multiplied by `decay` for each later basket of the user.
    """

    def __init__(
        self, feedback_config: FeedbackConfig, decay: float = 0.9, use_transitions: bool = True
    ) -> None:
        self._feedback_config, self._decay = feedback_config, decay
        self._max_transitions = _MAX_TRANSITIONS if use_transitions else 0
        self._fallback = PopularityMethod(HALF_LIVES.tolist().index(14 * DAY))

    def train(self, dataset: Dataset) -> None:
        sequences = Sequences.from_events(dataset.events, len(dataset.items), self._feedback_config)
        graph = build_transition_graph(sequences)
        self._transitions = keep_heaviest_edges(graph, self._max_transitions)

    def recommend(
        self, queries: TestQueries, popularity: DecayedPopularity, k: int
    ) -> tuple[Ints, Ints]:
        history = queries.get_histories(HISTORY_EVENT_LIMIT)
        baskets = Baskets.from_sequences(
            Sequences.from_events(history, len(popularity.last), self._feedback_config)
        )
        entries, weights = baskets.basket_items, self._decay ** baskets.ages[baskets.basket_index]
        unseen_lists, all_lists = self._fallback.recommend(queries, popularity, k)
        for query, (start, end) in enumerate(pairwise(entries.starts)):
            if start == end:
                continue
            items, inverse = np.unique(entries.item[start:end], return_inverse=True)
            frequent = items[np.argsort(-np.bincount(inverse, weights[start:end]), kind="stable")]
            successors = self._get_successors(entries.item[end - 1])
            seen = queries.timeline.events.item[queries.start[query] : queries.end[query]]
            unseen_successors = successors[~np.isin(successors, seen)]
            unseen_lists[query] = _merge_lists(k, unseen_successors, unseen_lists[query])
            all_lists[query] = _merge_lists(k, frequent[:k], successors, all_lists[query])
        return unseen_lists, all_lists

    def _get_successors(self, item: int) -> Ints:
        graph = self._transitions
        edges = slice(graph.indptr[item], graph.indptr[item + 1])
        successors: Ints = graph.indices[edges][np.argsort(-graph.data[edges])]
        return successors


def _merge_lists(k: int, *lists: Ints) -> list[int]:
    """Return the first `k` distinct items of the concatenated lists, padded with UNKNOWN."""
    distinct = dict.fromkeys(row for row in np.concatenate(lists).tolist() if row != UNKNOWN)
    return [*distinct, *[UNKNOWN] * k][:k]


def build_replay_baselines(feedback_config: FeedbackConfig) -> dict[str, ReplayMethod]:
    """Build both baselines, with one popularity variant per half-life for `select_half_life`."""
    variants = {
        f"{POPULARITY_BASELINE} {index}": PopularityMethod(index)
        for index in range(len(HALF_LIVES))
    }
    return {**variants, HISTORY_BASELINE: HistoryMethod(feedback_config)}


def select_half_life(outcomes: ReplayOutcomes) -> ReplayOutcomes:
    """Replace the popularity variants with the best on these queries, which favours popularity."""
    others = outcomes.copy()
    variants = [others.pop(f"{POPULARITY_BASELINE} {index}") for index in range(len(HALF_LIVES))]
    best = {
        kind: max(
            (variant[kind] for variant in variants),
            key=lambda candidate: candidate.compute_ndcg(HEADLINE_K).sum(),
        )
        for kind in LIST_KINDS
    }
    history_outcomes = others.pop(HISTORY_BASELINE)
    return {**others, POPULARITY_BASELINE: best, HISTORY_BASELINE: history_outcomes}
