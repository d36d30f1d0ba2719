"""Adapters that evaluate a trained model through the serving pipeline."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pgcn.model.arrays import Floats, Ints
from pgcn.model.data.dataset import Dataset
from pgcn.model.data.event_types import FeedbackConfig
from pgcn.model.data.vocabulary import UNKNOWN
from pgcn.model.evaluation.metrics import HEADLINE_K
from pgcn.model.evaluation.queries import TestQueries
from pgcn.model.evaluation.ranks import Ranks, sample_negatives
from pgcn.model.evaluation.splits import Cases
from pgcn.model.features.decayed_counts import NEVER, DecayedPopularity
from pgcn.model.features.schema import Popularity
from pgcn.model.ranking.item_store import ItemFeatureStore, ItemStatistics
from pgcn.model.ranking.memory_source import (
    MemoryDataSource,
    UserHistories,
    add_event_graph,
    build_item_store,
)
from pgcn.model.ranking.pipeline import Pipeline
from pgcn.model.ranking.requests import RecommendationRequest
from pgcn.model.ranking.serving_model import ServingModel

_QUERY_BATCH_SIZE = 256


class TrainedModel(NamedTuple):
    """A model to evaluate."""

    serving_model: ServingModel
    user_vectors: Floats | None = None  # (user_count, width), if the recipe learns them


def rank_ranges(
    pipeline: Pipeline,
    request: RecommendationRequest,
    source: MemoryDataSource,
    ranges: Ints,
    timestamps: Ints,
) -> Ints:
    """Return item rows of shape (len(ranges), request.k), padded with UNKNOWN.

    Args:
        ranges: The users to rank for, as indices of `MemoryDataSource.from_ranges`.
        timestamps: The time of each list.
    """
    lists = np.full((len(ranges), request.k), UNKNOWN)
    for start in range(0, len(ranges), _QUERY_BATCH_SIZE):
        batch = slice(start, start + _QUERY_BATCH_SIZE)
        user_ids = list(map(str, ranges[batch].tolist()))
        page = pipeline.rank(request, user_ids, source, timestamps[batch]).listed
        lists[start + page.query, page.get_ranks()] = page.row
    return lists


class SplitRanker:
    """Ranks the cases of a static split. Popularity is that of the training `dataset`."""

    def __init__(
        self, model: TrainedModel, dataset: Dataset, feedback_config: FeedbackConfig
    ) -> None:
        self._pipeline = Pipeline(
            build_item_store(model.serving_model, dataset, feedback_config, every_item=True)
        )
        self._user_vectors, self._dataset = model.user_vectors, dataset

    def rank(
        self,
        cases: Cases,
        *,
        repeats: bool = False,
        negatives: int | None = None,
        depth: int = 10,
        frozen: bool = False,
    ) -> Ranks:
        """Rank each case's target, as `rank_cases` does for a scorer.

        Args:
            cases: The held-out events.
            repeats: As for `rank_cases`.
            negatives: As for `rank_cases`.
            depth: The length of the lists. A target that is not in its list ranks last.
            frozen: Compute hᵤ from the training events alone. Later events still count as seen.
        """
        timeline = UserHistories(cases.events, self._dataset.items, self._dataset.contexts)
        ends = cases.training_end if frozen else cases.end
        data_source = MemoryDataSource.from_ranges(timeline, cases.start, ends)
        data_source = replace(data_source, vectors=self._get_user_vectors(cases))
        request = RecommendationRequest(depth, exclude_seen=not repeats)
        lists, timestamps = np.empty((len(cases), depth), np.int64), cases.events.time[cases.target]
        for indices, options in _group_cases(cases, timeline.item_ids, request, negatives, ends):
            lists[indices] = rank_ranges(
                self._pipeline, options, data_source, indices, timestamps[indices]
            )
        list_length = 0 if negatives else HEADLINE_K
        return Ranks.from_lists(cases, lists, repeats=repeats, list_length=list_length)

    def _get_user_vectors(self, cases: Cases) -> Floats | None:
        if self._user_vectors is None:
            return None
        return self._user_vectors[cases.user] * (cases.training_end > cases.start)[:, None]


def _group_cases(
    cases: Cases,
    item_ids: list[str],
    request: RecommendationRequest,
    negatives: int | None,
    ends: Ints,
) -> Iterator[tuple[Ints, RecommendationRequest]]:
    """Yield case indices with their request. A case with its own items is a group of one."""
    items = cases.events.item
    if negatives:
        for case, sampled in enumerate(sample_negatives(cases, len(item_ids), negatives)):
            rows = [*sampled[sampled != UNKNOWN], items[cases.target[case]]]
            yield np.array([case]), request._replace(candidates=[item_ids[row] for row in rows])
        return
    has_later_items = (ends < cases.end) & request.exclude_seen
    yield np.flatnonzero(~has_later_items), request
    for case in np.flatnonzero(has_later_items).tolist():
        later_items = items[ends[case] : cases.end[case]]
        yield np.array([case]), request._replace(exclude=[item_ids[row] for row in later_items])


class PipelineRecommender:
    """A replay method that serves the model that `fit` returns, or popular items for None.

    Args:
        is_temporal: Whether the live paths read all events before each query. If not, they read
            the training events.
    """

    def __init__(
        self,
        fit: Callable[[Dataset], TrainedModel | None],
        feedback_config: FeedbackConfig,
        is_temporal: bool = True,
    ) -> None:
        self._fit, self._feedback_config, self._is_temporal = fit, feedback_config, is_temporal

    def train(self, dataset: Dataset) -> None:
        serving_model, user_vectors = self._fit(dataset) or TrainedModel(ServingModel())
        self._item_store = ItemFeatureStore.create_empty(serving_model, self._feedback_config)
        if not self._is_temporal:
            self._item_store = add_event_graph(
                self._item_store, dataset.events, dataset.items, dataset.contexts
            )
        self._has_features = dataset.features.mask_items(len(dataset.items))
        self._last_event_time = np.full(len(dataset.items), NEVER - 1)
        self._all_time_counts = np.zeros(len(dataset.items), np.float32)
        self._user_vectors: Floats | None = None
        if user_vectors is not None:
            has_events = np.bincount(dataset.events.user, minlength=dataset.events.user_count) > 0
            self._user_vectors = user_vectors * has_events[:, None]

    def recommend(
        self, queries: TestQueries, popularity: DecayedPopularity, k: int
    ) -> tuple[Ints, Ints]:
        pipeline, source = self.prepare_pipeline(queries, popularity)
        ranges, request = np.arange(len(queries)), RecommendationRequest(k)
        return (
            rank_ranges(pipeline, request, source, ranges, queries.time),
            rank_ranges(
                pipeline, request._replace(exclude_seen=False), source, ranges, queries.time
            ),
        )

    def prepare_pipeline(
        self, queries: TestQueries, popularity: DecayedPopularity
    ) -> tuple[Pipeline, MemoryDataSource]:
        """Return a pipeline with `popularity`, and a data source with a range for each query."""
        # An undo changes an item's counts, and not the time of its last event.
        counts, timeline = popularity.counts[:, Popularity.SHARE_ALL_TIME], queries.timeline
        rows = np.flatnonzero(
            (popularity.last != self._last_event_time) | (counts != self._all_time_counts)
        )
        self._last_event_time, self._all_time_counts = popularity.last.copy(), counts.copy()
        updates = popularity.take(rows)
        is_in_catalog = self._has_features[rows] | (updates.last != NEVER)
        statistics = ItemStatistics(
            [timeline.item_ids[row] for row in rows.tolist()], is_in_catalog, updates
        )
        self._item_store = self._item_store.apply_updates([], [statistics])
        if not self._item_store.event_graph:
            self._item_store = add_event_graph(
                self._item_store,
                timeline.events,
                timeline.items,
                timeline.contexts,
                queries.time[0],
            )

        data_source = MemoryDataSource.from_ranges(timeline, queries.start, queries.end)
        if self._user_vectors is not None:
            data_source = replace(data_source, vectors=self._user_vectors[queries.user])
        return Pipeline(self._item_store), data_source
