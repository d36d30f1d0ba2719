"""A temporal replay: retrain periodically, and request lists before each basket."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Literal, Protocol, Self, get_args

import numpy as np

from pgcn.model.arrays import Ints, pack_pairs
from pgcn.model.data.dataset import Dataset
from pgcn.model.data.event_types import FeedbackConfig
from pgcn.model.errors import NotEnoughData
from pgcn.model.evaluation.metrics import Outcomes
from pgcn.model.evaluation.queries import PopularityReplay, TestQueries
from pgcn.model.features.decayed_counts import CountUpdates, DecayedPopularity

TEST_SHARE = 0.1  # of the events
ROUND_COUNT = 5  # Each round starts with training.
BATCH_COUNT = 200  # over all rounds
MAX_QUERIES = 3000
MAX_BATCH_SIZE = 64  # queries; a batch holds a copy of each query's history

ListKind = Literal["unseen", "all"]
"""`unseen` excludes the user's seen items from the list and the targets. `all` keeps them."""

LIST_KINDS: tuple[ListKind, ...] = get_args(ListKind)

ReplayOutcomes = dict[str, dict[ListKind, Outcomes]]
"""By the method's name, then by the kind of list."""


class ReplayMethod(Protocol):
    """A recommender that a replay can evaluate."""

    def train(self, dataset: Dataset) -> None:
        """Train on the events before a round. Item and user rows are the same in every round."""

    def recommend(
        self, queries: TestQueries, popularity: DecayedPopularity, k: int
    ) -> tuple[Ints, Ints]:
        """Recommend for each query, from its history and no later event.

        Returns:
            The `unseen` and the `all` lists, each of shape (query_count, k): item rows, best
            first, padded with UNKNOWN.
        """


@dataclass(frozen=True)
class Replay:
    dataset: Dataset
    feedback_config: FeedbackConfig
    queries: TestQueries
    round_starts: Ints  # timestamps

    @classmethod
    def from_dataset(
        cls, dataset: Dataset, feedback_config: FeedbackConfig, validation: bool = False
    ) -> Self:
        """Replay the newest TEST_SHARE of the events or, with `validation`, the share before it.

        Raises:
            NotEnoughData: None of those events is positive.
        """
        events = dataset.events.take(np.argsort(dataset.events.time, kind="stable"))
        times = events.time
        first_quantile = 1 - TEST_SHARE * (1 + validation)
        quantiles = first_quantile + TEST_SHARE * np.arange(ROUND_COUNT + 1) / ROUND_COUNT
        indices = (quantiles * len(times) + 1e-6).astype(int)
        bounds = np.append(times, times.max(initial=0) + 1)[indices]
        dataset = replace(dataset, events=events.take(times < bounds[-1]))
        queries = TestQueries.from_dataset(dataset, feedback_config)
        queries = queries.take(queries.time >= bounds[0])
        if not len(queries):
            raise NotEnoughData("there is nothing to replay: no recent event is positive")
        queries = queries.take(slice(None, None, math.ceil(len(queries) / MAX_QUERIES)))
        return cls(dataset, feedback_config, queries, np.unique(bounds[:-1]))

    @classmethod
    def from_cutoff(cls, dataset: Dataset, feedback_config: FeedbackConfig, cutoff: int) -> Self:
        """Replay every basket at or after the timestamp `cutoff`, in one round.

        Raises:
            NotEnoughData: None of those events is positive.
        """
        queries = TestQueries.from_dataset(dataset, feedback_config)
        queries = queries.take(queries.time >= cutoff)
        if not len(queries):
            raise NotEnoughData("test: none of its events is positive, so there is no target")
        return cls(dataset, feedback_config, queries, np.array([cutoff]))

    def run(
        self, methods: Mapping[str, ReplayMethod], k: int = 10, max_batch_size: int = MAX_BATCH_SIZE
    ) -> ReplayOutcomes:
        """Train each method before each round, and compare its lists of `k` with the targets.

        Popularity advances before each batch, so a `max_batch_size` of 1 makes it exact.
        """
        events, item_count = self.dataset.events, len(self.dataset.items)
        popularity = PopularityReplay(CountUpdates(events, self.feedback_config), item_count, 0)
        bounds = [*self.queries.time.searchsorted(self.round_starts), len(self.queries)]
        min_batch_count = BATCH_COUNT // len(self.round_starts)
        rounds = []
        for cutoff, start, end in zip(self.round_starts, bounds, bounds[1:], strict=False):
            if start < end:
                for method in methods.values():
                    method.train(replace(self.dataset, events=events.take(events.time < cutoff)))
                queries = self.queries.take(slice(start, end))
                batch_count = max(min_batch_count, math.ceil(len(queries) / max_batch_size))
                rounds.append(run_queries(queries, popularity.advance_to, methods, k, batch_count))
        return _concatenate_outcomes(rounds)


def run_queries(
    queries: TestQueries,
    get_popularity: Callable[[int], DecayedPopularity],
    methods: Mapping[str, ReplayMethod],
    k: int,
    batch_count: int,
) -> ReplayOutcomes:
    """Compare each trained method's lists of `k` with the targets of `queries`.

    Every query has its own history. The queries of a batch share the popularity that
    `get_popularity` returns for the timestamp of the batch's first query.
    """
    batch_outcomes: list[ReplayOutcomes] = []
    for indices in np.array_split(np.arange(len(queries)), min(batch_count, len(queries))):
        batch = queries.take(indices)
        popularity = get_popularity(batch.time[0])
        targets, history = batch.get_targets(), batch.get_histories()
        all_targets = np.unique(pack_pairs(targets.user, targets.item))
        unseen_targets = np.setdiff1d(all_targets, pack_pairs(history.user, history.item))
        outcomes: ReplayOutcomes = {}
        for name, method in methods.items():
            unseen_lists, all_lists = method.recommend(batch, popularity, k)
            outcomes[name] = {
                "unseen": Outcomes.from_lists(batch.user, unseen_lists, unseen_targets),
                "all": Outcomes.from_lists(batch.user, all_lists, all_targets),
            }
        batch_outcomes.append(outcomes)
    return _concatenate_outcomes(batch_outcomes)


def _concatenate_outcomes(parts: list[ReplayOutcomes]) -> ReplayOutcomes:
    return {
        name: {
            kind: Outcomes.concatenate([part[name][kind] for part in parts]) for kind in LIST_KINDS
        }
        for name in parts[0]
    }
