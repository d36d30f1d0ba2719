"""The methods that run in the project's own environment: ours, popularity, and implicit's."""

from typing import Any

import numpy as np
from implicit.cpu.als import AlternatingLeastSquares
from implicit.cpu.bpr import BayesianPersonalizedRanking
from scipy.sparse import csr_matrix

from benchmarks.matrices import build_count_matrix
from benchmarks.tasks import ScoreFunction, Task
from benchmarks.tuning import build_grid
from pgcn.model.arrays import Floats
from pgcn.model.data.dataset import DAY, Dataset, Events
from pgcn.model.data.sequences import Sequences
from pgcn.model.evaluation.baselines import HistoryScorer, PopularityScorer
from pgcn.model.evaluation.pipeline_recommender import SplitRanker
from pgcn.model.evaluation.ranks import CaseScorer
from pgcn.model.evaluation.splits import Cases
from pgcn.model.recipes import build_config
from pgcn.model.training.run import train_model

ALS_GRID = [
    {"factors": factors, "regularization": regularization, "alpha": alpha}
    for factors in (32, 128)
    for regularization, alpha in ((10, 2), (30, 6), (100, 20), (30, 40))
]
BPR_GRID = build_grid(factors=(64,), learning_rate=(0.01, 0.04), regularization=(0.002, 0.02))


def fit_pgcn(task: Task, **settings: Any) -> SplitRanker:
    model = train_model(task.training_set, build_config(**settings)).load_model()
    return SplitRanker(model, task.training_set, task.feedback_config)


def fit_popularity(task: Task, half_life_days: float = np.inf) -> CaseScorer:
    return PopularityScorer(_build_sequences(task), half_life_days * DAY)


def fit_history_baseline(task: Task) -> CaseScorer:
    return HistoryScorer(_build_sequences(task), task.feedback_config)


def fit_als(task: Task, seed: int = 0, **settings: Any) -> CaseScorer:
    """A user with events newer than the training is fitted again, as `recalculate_user` does."""
    model, fallback = _train_als(task.training_set, seed, **settings), fit_popularity(task, 7)

    def score(cases: Cases) -> Floats:
        users = model.user_factors[cases.user]
        if (has_new_events := cases.end > cases.training_end).any():
            histories = _compute_confidence(
                cases.take(has_new_events).get_histories(), task.training_set
            )
            users[has_new_events] = model.recalculate_user(cases.user[has_new_events], histories)
        scores, unknown = users @ model.item_factors.T, cases.end == cases.start
        scores[unknown] = fallback(cases.take(unknown))
        return scores

    return score


def fit_als_for_replay(dataset: Dataset, **settings: Any) -> ScoreFunction:
    """Fit ALS. The returned scorer recomputes each user's factors from the given history."""
    model = _train_als(dataset, 0, **settings)
    has_no_events = np.bincount(dataset.events.item, minlength=len(dataset.items)) == 0

    def score(histories: Events) -> Floats:
        users = model.recalculate_user(
            np.arange(histories.user_count), _compute_confidence(histories, dataset)
        )
        return np.where(has_no_events, -np.inf, users @ model.item_factors.T)

    return score


def fit_bpr(task: Task, seed: int = 0, **settings: Any) -> CaseScorer:
    """Fit BPR. It cannot recompute a user's factors, so it ignores events after the training."""
    model = BayesianPersonalizedRanking(**settings, num_threads=1, random_state=seed)
    model.fit(_compute_confidence(task.training_set.events, task.training_set), show_progress=False)
    return lambda cases: model.user_factors[cases.user] @ model.item_factors.T


def _train_als(dataset: Dataset, seed: int, **settings: Any) -> AlternatingLeastSquares:
    model = AlternatingLeastSquares(**settings, num_threads=1, random_state=seed)
    model.fit(_compute_confidence(dataset.events, dataset), show_progress=False)
    return model


def _compute_confidence(events: Events, dataset: Dataset) -> csr_matrix:
    """1 for one event, and the logarithm beyond."""
    return build_count_matrix(events, len(dataset.items)).log1p() / np.float32(np.log(2))


def _build_sequences(task: Task) -> Sequences:
    return Sequences.from_events(
        task.training_set.events, len(task.training_set.items), task.feedback_config
    )
