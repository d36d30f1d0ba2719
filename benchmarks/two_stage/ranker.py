"""The two-stage peer: candidates from counts, ranked by LightGBM's LambdaRank."""

import math
from collections.abc import Iterator

import lightgbm
import numpy as np

from benchmarks.two_stage.candidates import CandidateGenerator, Candidates
from benchmarks.two_stage.retrievers import Ease
from pgcn.model.arrays import Ints
from pgcn.model.data.dataset import Dataset
from pgcn.model.data.event_types import FeedbackConfig
from pgcn.model.data.vocabulary import UNKNOWN
from pgcn.model.evaluation.queries import TestQueries
from pgcn.model.evaluation.replay import LIST_KINDS, ListKind
from pgcn.model.features.decayed_counts import DecayedPopularity

TRAINING_SHARE = 2 / 9  # of the events before the replay, so two tenths of the log
MAX_TRAINING_QUERIES = 6000
TRAINING_PERIOD_COUNT = 3  # EASE is fitted before each, so that it never saw a query's targets.
NEGATIVE_SHARE = 0.4
PARAMETERS = {
    "objective": "lambdarank",
    "num_iterations": 200,
    "learning_rate": 0.05,
    "num_leaves": 15,
    "min_data_in_leaf": 100,
    "lambda_l2": 10,
    "feature_fraction": 0.3,
    "max_bin": 63,
    "force_col_wise": True,
    "num_threads": 1,
    "verbosity": -1,
}

Example = tuple[Candidates, Ints]
"""A request's candidates and its target items."""


class TwoStageRanker:
    """A replay method. It fits a ranker for each kind of list once, and EASE before each round."""

    def __init__(self, feedback_config: FeedbackConfig) -> None:
        self._feedback_config = feedback_config
        self._rankers: dict[ListKind, lightgbm.Booster] = {}
        self._generator: CandidateGenerator | None = None

    def train(self, dataset: Dataset) -> None:
        self._dataset, self._ease = dataset, Ease(dataset.events, len(dataset.items))
        if not self._rankers:
            examples = list(generate_examples(dataset, self._feedback_config))
            self._rankers = {kind: fit_ranker(examples, kind) for kind in LIST_KINDS}

    def recommend(
        self, queries: TestQueries, popularity: DecayedPopularity, k: int
    ) -> tuple[Ints, Ints]:
        if self._generator is None:
            self._generator = CandidateGenerator(queries.timeline.events, self._dataset)
        lists = {kind: np.full((len(queries), k), UNKNOWN) for kind in LIST_KINDS}
        for index, candidates in enumerate(
            self._generator.generate_candidates(queries, self._ease)
        ):
            for kind, ranker in self._rankers.items():
                items, features = candidates.build_features(kind)
                if len(items):
                    order = np.argsort(-ranker.predict(features, num_threads=1), kind="stable")
                    lists[kind][index, : len(items)] = items[order[:k]]
        return lists["unseen"], lists["all"]


def generate_examples(dataset: Dataset, feedback_config: FeedbackConfig) -> Iterator[Example]:
    """Yield evenly spaced baskets from the newest TRAINING_SHARE of the events."""
    events, queries = dataset.events, TestQueries.from_dataset(dataset, feedback_config)
    queries = queries.take(queries.time >= np.quantile(events.time, 1 - TRAINING_SHARE))
    queries = queries.take(slice(None, None, math.ceil(len(queries) / MAX_TRAINING_QUERIES)))
    generator = CandidateGenerator(queries.timeline.events, dataset)
    for indices in np.array_split(np.arange(len(queries)), TRAINING_PERIOD_COUNT):
        period = queries.take(indices)
        ease = Ease(events.take(events.time < period.time[0]), len(dataset.items))
        targets = period.get_targets()
        target_items = np.split(targets.item, targets.starts[1:-1])
        yield from zip(generator.generate_candidates(period, ease), target_items, strict=True)


def fit_ranker(examples: list[Example], kind: ListKind) -> lightgbm.Booster:
    """Fit on the examples that have a target among the candidates, with sampled negatives."""
    random, features, labels = np.random.default_rng(0), [], []
    for candidates, targets in examples:
        items, item_features = candidates.build_features(kind)
        is_target = np.isin(items, targets)
        if is_target.any():
            is_sampled = is_target | (random.random(len(items)) < NEGATIVE_SHARE)
            features.append(item_features[is_sampled])
            labels.append(is_target[is_sampled])
    group_sizes = list(map(len, labels))
    data = lightgbm.Dataset(np.vstack(features), np.concatenate(labels), group=group_sizes)
    return lightgbm.train(PARAMETERS, data)
