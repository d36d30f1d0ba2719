"""The training and test data of the comparisons. It also runs in the peers' environments."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol, Self

import numpy as np

from pgcn.model.arrays import Floats
from pgcn.model.data.dataset import Dataset, Events
from pgcn.model.data.event_types import FeedbackConfig
from pgcn.model.evaluation.metrics import compute_metrics
from pgcn.model.evaluation.ranks import CaseScorer, Ranks, rank_cases
from pgcn.model.evaluation.splits import Cases, TrainTestSplit, leave_last_out, mask_positive_events

Result = dict[str, Any]
ScoreFunction = Callable[[Events], Floats]
"""Maps histories to scores of shape (user_count, item_count), with -inf for unknown items."""

SPLITS: dict[str, Callable[..., TrainTestSplit]] = {
    "last": leave_last_out,
    "live": partial(leave_last_out, history_only_count=1),
    "sampled": leave_last_out,
}
VALIDATION_USERS = 5000


class CaseRanker(Protocol):
    """Ranks through the serving pipeline. A peer instead returns a score for every item."""

    def rank(self, cases: Cases, *, repeats: bool, negatives: int | None) -> Ranks: ...


Method = CaseScorer | CaseRanker


@dataclass(frozen=True)
class RankingOptions:
    """One way to score a trained model."""

    repeats: bool = False
    negatives: int | None = None


@dataclass(frozen=True)
class Task:
    """The events that a model trains on, and the hidden ones that it is scored on."""

    split: str
    training_set: Dataset
    feedback_config: FeedbackConfig
    cases: Cases
    views: dict[str, RankingOptions]

    @classmethod
    def from_dataset(
        cls,
        dataset: Dataset,
        feedback_config: FeedbackConfig,
        split: str,
        views: dict[str, RankingOptions],
        max_users: int | None = None,
    ) -> Self:
        """Hold out each user's last positive event, as `pgcn evaluate --split last` does."""
        is_positive = mask_positive_events(dataset, feedback_config)
        result = SPLITS[split](dataset.events, is_positive, max_users=max_users)
        training_set = replace(dataset, events=dataset.events.take(result.is_training))
        return cls(split, training_set, feedback_config, result.cases, views)

    def build_validation_task(self) -> Self:
        """The same task one step earlier, made from the training events alone."""
        return self.from_dataset(
            self.training_set, self.feedback_config, self.split, self.views, VALIDATION_USERS
        )

    def score(self, method: Method) -> dict[str, Result]:
        return {name: self._score(method, view) for name, view in self.views.items()}

    def _score(self, method: Method, view: RankingOptions) -> Result:
        if callable(method):
            ranks = rank_cases(self.cases, method, len(self.training_set.items), **vars(view))
        else:
            ranks = method.rank(self.cases, **vars(view))
        metrics = compute_metrics(
            ranks.to_outcomes(10), [10], len(self.training_set.items), "per_user"
        )
        hit_rate, ndcg = metrics.hit_rate[10], metrics.ndcg[10]
        return {
            "hr@10": hit_rate.mean,
            "hr@10 margin": hit_rate.margin,
            "ndcg@10": ndcg.mean,
            "ndcg@10 margin": ndcg.margin,
            "users": metrics.user_count,
        }


def get_views(dataset_name: str, split: str) -> dict[str, RankingOptions]:
    """The first view is the one that stops training early."""
    if split == "sampled":
        return {
            "all": RankingOptions(repeats=True, negatives=99),
            "new": RankingOptions(negatives=99),
        }
    if dataset_name == "retailrocket":
        return {"new": RankingOptions(), "repeats": RankingOptions(repeats=True)}
    return {"new": RankingOptions()}


class Stopwatch:
    """Measures wall and CPU seconds, which differ when the core is shared."""

    def __init__(self) -> None:
        self._origin = self._now()

    def read(self) -> dict[str, float]:
        wall, cpu = (self._now() - self._origin).tolist()
        return {"seconds": wall, "cpu_seconds": cpu}

    @contextmanager
    def paused(self) -> Iterator[None]:
        before = self._now()
        yield
        self._origin += self._now() - before

    @staticmethod
    def _now() -> np.ndarray:
        return np.array([time.perf_counter(), time.process_time()])
