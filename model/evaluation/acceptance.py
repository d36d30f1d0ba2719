"""Validation before publishing: compare a model with both baselines on held-out queries."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from pgcn.model.errors import ModelRejected
from pgcn.model.evaluation import baselines
from pgcn.model.evaluation.baselines import HISTORY_BASELINE, POPULARITY_BASELINE
from pgcn.model.evaluation.metrics import Averaging, Outcomes, estimate_mean
from pgcn.model.evaluation.pipeline_recommender import PipelineRecommender, TrainedModel
from pgcn.model.evaluation.queries import TestQueries
from pgcn.model.evaluation.replay import ListKind, ReplayMethod, ReplayOutcomes, run_queries
from pgcn.model.evaluation.validation import ValidationSplit

K = 10
MIN_USERS_TO_REJECT = 30
_AVERAGING: Averaging = "per_case"
_BATCH_COUNT = 20
_MAX_POOLED_QUERIES = 3000
_MIN_FIRST_VISITS = 300  # Returning users, without their histories, make up for missing ones.

# The keys under which snapshots and the model registry store the metrics.
_METHOD_KEYS = {"model": "model", POPULARITY_BASELINE: "popular", HISTORY_BASELINE: "own"}
_LIST_KEYS: dict[ListKind, str] = {"unseen": "new", "all": "all"}
_FIRST_VISIT_KEY = "first_visit"


def validate_model(
    model: TrainedModel,
    split: ValidationSplit,
    first_query: int = 0,
    previous_metrics: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """Measure a model that was trained without the held-out events of `split`.

    Args:
        model: The model to validate.
        split: The held-out queries.
        first_query: The index of the first query to use. Earlier ones may have fitted the scorer.
        previous_metrics: In a warm run, the metrics of the previous model.

    Returns:
        The snapshot's metrics. `"check"` has NDCG@10 by kind of list and by method, also for first
        visits. `"pooled"` combines these with the results of the preceding runs.

    Raises:
        ModelRejected: The model is significantly worse than popularity, for users or first visits.
    """
    queries = split.queries.take(slice(first_query, None))
    comparison: dict[str, Any] = {"steps": len(queries)}
    headline: dict[str, Any] = {"held_out": 0}
    headline |= dict.fromkeys((f"ndcg@{K}", f"hr@{K}", f"popular_ndcg@{K}", f"popular_hr@{K}"))
    if len(queries):
        methods = baselines.build_replay_baselines(split.feedback_config)
        outcomes = baselines.select_half_life(_run_methods(model, methods, split, queries))
        kinds = [kind for kind in _LIST_KEYS if outcomes["model"][kind].case_count]
        comparison |= {_LIST_KEYS[kind]: _summarize_ndcg(outcomes, kind) for kind in kinds}
        pair = outcomes["model"][kinds[0]], outcomes[POPULARITY_BASELINE][kinds[0]]
        _reject_if_worse(*pair, "held-out steps")
        comparison[_FIRST_VISIT_KEY] = validate_first_visits(model, split)
        headline = _summarize_headline(*pair)
    pooled = _pool_comparisons(comparison, (previous_metrics or {}).get("pooled", {}))
    return {**headline, "check": comparison, "pooled": pooled}


def validate_first_visits(model: TrainedModel, split: ValidationSplit) -> dict[str, Any]:
    """Compare the model's list for a user with no history with the list served without a model.

    Args:
        model: The model to validate.
        split: At least one held-out query. Each user gives at most one case.

    Returns:
        The case count, and NDCG@10 of both lists.

    Raises:
        ModelRejected: The model's list is significantly worse.
    """
    queries = split.queries
    earliest = np.unique(queries.user, return_index=True)[1]
    is_returning = (queries.end > queries.start)[earliest]
    count = max(_MIN_FIRST_VISITS, np.count_nonzero(~is_returning))
    queries = queries.take(np.sort(earliest[is_returning.argsort(kind="stable")[:count]]))
    methods = {POPULARITY_BASELINE: PipelineRecommender(lambda _: None, split.feedback_config)}
    without_vectors = model._replace(user_vectors=None)
    outcomes = _run_methods(without_vectors, methods, split, replace(queries, start=queries.end))
    _reject_if_worse(outcomes["model"]["all"], outcomes[POPULARITY_BASELINE]["all"], "first visits")
    return _summarize_ndcg(outcomes, "all")


def _run_methods(
    model: TrainedModel,
    baseline_methods: Mapping[str, ReplayMethod],
    split: ValidationSplit,
    queries: TestQueries,
) -> ReplayOutcomes:
    methods = {
        "model": PipelineRecommender(lambda _: model, split.feedback_config, split.is_temporal),
        **baseline_methods,
    }
    training_set = split.training_set
    for method in methods.values():
        method.train(training_set)
    batch_count = _BATCH_COUNT if split.is_temporal else 1
    return run_queries(queries, split.replay_popularity().advance_to, methods, K, batch_count)


def _summarize_ndcg(outcomes: ReplayOutcomes, kind: ListKind) -> dict[str, Any]:
    estimates = {
        key: vars(outcomes[name][kind].estimate_ndcg(K, _AVERAGING))
        for name, key in _METHOD_KEYS.items()
        if name in outcomes
    }
    return {"cases": outcomes["model"][kind].case_count, **estimates}


def _summarize_headline(model: Outcomes, popular: Outcomes) -> dict[str, Any]:
    return {
        "held_out": model.case_count,
        f"ndcg@{K}": model.estimate_ndcg(K, _AVERAGING).mean,
        f"hr@{K}": model.estimate_hit_rate(K, _AVERAGING).mean,
        f"popular_ndcg@{K}": popular.estimate_ndcg(K, _AVERAGING).mean,
        f"popular_hr@{K}": popular.estimate_hit_rate(K, _AVERAGING).mean,
    }


def _reject_if_worse(model: Outcomes, popular: Outcomes, case_label: str) -> None:
    """Reject a model whose NDCG is below 80% of popularity's by three standard errors."""
    model_ndcg, popular_ndcg = model.compute_ndcg(K), popular.compute_ndcg(K)
    difference = estimate_mean(model_ndcg - popular_ndcg, model.user, _AVERAGING)
    is_worse = difference.mean + 1.5 * difference.margin < -0.2 * popular_ndcg.mean()
    if is_worse and len(np.unique(model.user)) >= MIN_USERS_TO_REJECT:
        raise ModelRejected(
            f"its NDCG@{K} on {model.case_count:,} {case_label} is {model_ndcg.mean():.4f},"
            f" clearly below popularity's {popular_ndcg.mean():.4f}"
        )


def _pool_comparisons(current: dict[str, Any], previous: dict[str, Any]) -> dict[str, Any]:
    """Average both by case count, weighting `previous` down to _MAX_POOLED_QUERIES in total."""
    previous_count = previous.get("steps", 0)
    free_count = max(0, _MAX_POOLED_QUERIES - current["steps"])
    previous_weight = min(1, free_count / max(1, previous_count))
    pooled = {"steps": current["steps"] + round(previous_weight * previous_count)}
    for list_key in (*_LIST_KEYS.values(), _FIRST_VISIT_KEY):
        parts = [
            (weight * comparison[list_key]["cases"], comparison[list_key])
            for weight, comparison in ((1, current), (previous_weight, previous))
            if list_key in comparison
        ]
        if case_count := sum(count for count, _ in parts):
            pooled[list_key] = {"cases": max(1, round(case_count))}
            for key in [key for key in _METHOD_KEYS.values() if key in parts[0][1]]:
                mean = sum(count * part[key]["mean"] for count, part in parts) / case_count
                margin = np.hypot.reduce([count * part[key]["margin"] for count, part in parts])
                pooled[list_key][key] = {"mean": mean, "margin": float(margin / case_count)}
    return pooled
