"""Peers as replay methods, and their tuning. It also runs in the peers' environments."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from benchmarks.tasks import Result, ScoreFunction
from pgcn.model.arrays import Floats, Ints
from pgcn.model.data.dataset import Dataset
from pgcn.model.data.vocabulary import UNKNOWN
from pgcn.model.evaluation.baselines import PopularityMethod
from pgcn.model.evaluation.metrics import Outcomes
from pgcn.model.evaluation.queries import TestQueries
from pgcn.model.evaluation.replay import MAX_BATCH_SIZE, ListKind, Replay, ReplayMethod
from pgcn.model.features.decayed_counts import HALF_LIVES, DecayedPopularity

K = 10
LIST_LABELS: dict[ListKind, str] = {"unseen": "new", "all": "all"}  # in the published results
HALF_LIFE_GRID = [{"half_life_index": index} for index in range(len(HALF_LIVES))]


class Peer:
    """Fits a model before each round, and scores each query's current history."""

    def __init__(self, fit: Callable[..., ScoreFunction], **settings: object) -> None:
        self._fit = partial(fit, **settings)

    def train(self, dataset: Dataset) -> None:
        self._score = self._fit(dataset)

    def recommend(
        self, queries: TestQueries, popularity: DecayedPopularity, k: int
    ) -> tuple[Ints, Ints]:
        history = queries.get_histories()
        scores = self._score(history)
        is_known = np.isfinite(scores[history.user, history.item])
        scores[np.bincount(history.user[is_known], minlength=len(scores)) == 0] = -np.inf
        all_lists = _select_top_k(scores, k)
        scores[history.user, history.item] = -np.inf
        return _select_top_k(scores, k), all_lists


class _MethodWithFallback:
    """Uses the lists of `fallback` for users with no history, or with an empty list."""

    def __init__(self, method: ReplayMethod, fallback: ReplayMethod | None) -> None:
        self._method, self._fallback = method, fallback

    def train(self, dataset: Dataset) -> None:
        self._method.train(dataset)

    def recommend(
        self, queries: TestQueries, popularity: DecayedPopularity, k: int
    ) -> tuple[Ints, Ints]:
        lists = self._method.recommend(queries, popularity, k)
        if self._fallback:
            for items, popular in zip(
                lists, self._fallback.recommend(queries, popularity, k), strict=True
            ):
                is_unknown_user = (queries.start == queries.end) | (items[:, 0] == UNKNOWN)
                items[is_unknown_user] = popular[is_unknown_user]
        return lists


def measure_methods(
    replay: Replay,
    methods: Sequence[ReplayMethod],
    fallback: ReplayMethod | None = None,
    max_batch_size: int = 1,
) -> list[Result]:
    """For each method and kind of list: NDCG@10, its margin, and each case's outcome.

    With a `max_batch_size` of 1, every method's counts include each event before the query.
    """
    wrapped = {str(n): _MethodWithFallback(method, fallback) for n, method in enumerate(methods)}
    return [
        {label: _summarize_outcomes(by_kind[kind]) for kind, label in LIST_LABELS.items()}
        for by_kind in replay.run(wrapped, K, max_batch_size).values()
    ]


def _summarize_outcomes(outcomes: Outcomes) -> Result:
    ndcg = outcomes.estimate_ndcg(K, "per_case")
    return {
        "ndcg@10": round(ndcg.mean, 5),
        "ndcg@10 margin": round(ndcg.margin, 5),
        "steps": outcomes.case_count,
        "cases": {"user": outcomes.user.tolist(), "ndcg@10": outcomes.compute_ndcg(K).tolist()},
    }


def measure_peer(
    replay: Replay, create_method: Callable[..., ReplayMethod], grid: list[Result]
) -> Result:
    """Select the settings for each kind of list on the validation replay, then run `replay`."""
    validation = Replay.from_dataset(replay.dataset, replay.feedback_config, validation=True)
    half_life = _select_settings(validation, PopularityMethod, HALF_LIFE_GRID)["new"]
    fallback = None if create_method is PopularityMethod else PopularityMethod(half_life)
    one_round = replace(validation, round_starts=validation.round_starts[:1])
    chosen = _select_settings(one_round, create_method, grid, fallback)

    indices = sorted(set(chosen.values()))
    runs = measure_methods(replay, [create_method(**grid[n]) for n in indices], fallback)
    return {
        kind: runs[indices.index(n)][kind] | {"settings": grid[n]} for kind, n in chosen.items()
    }


def _select_settings(
    replay: Replay,
    create_method: Callable[..., ReplayMethod],
    grid: list[Result],
    fallback: ReplayMethod | None = None,
) -> dict[str, int]:
    if len(grid) == 1:
        return dict.fromkeys(LIST_LABELS.values(), 0)
    methods = [create_method(**settings) for settings in grid]
    trials = measure_methods(replay, methods, fallback, MAX_BATCH_SIZE)
    return {
        kind: int(np.argmax([trial[kind]["ndcg@10"] for trial in trials]))
        for kind in LIST_LABELS.values()
    }


def _select_top_k(scores: Floats, k: int) -> Ints:
    best = np.argpartition(-scores, k, axis=1)[:, :k]
    best = np.take_along_axis(best, np.argsort(-np.take_along_axis(scores, best, 1)), 1)
    return np.where(np.take_along_axis(scores, best, 1) > -np.inf, best, UNKNOWN)
