"""Ridge regression from content to directions, and the selection of its sources."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array, hstack

from pgcn.model.arrays import Floats, Ints
from pgcn.model.recipes.live.content_encoder import FEATURES
from pgcn.model.recipes.live.user_layer import normalize_vectors

_MAX_REGRESSION_ITEMS, _MAX_SELECTION_ITEMS = 50_000, 5000
_RIDGE, _HALF_WEIGHT_EVENT_COUNT = 0.2, 20
_TARGETS_PER_BLOCK = 32
_ITERATION_COUNT = 12
_SELECTION_WIDTH = 24  # The selection predicts a random projection of the directions.
_SCALES = 0.3, 0.7, 1.5
_MIN_HELD_OUT_ITEMS, _MIN_STANDARD_ERRORS = 5, 4


class SourceSelection(NamedTuple):
    scales: dict[str, float]  # the multiplier of each source that the regression uses
    explained_variance: float  # the squared correlation of held-out directions with predictions


def select_sources(
    graphs: Mapping[str, csr_array], directions: Floats, event_counts: Ints
) -> SourceSelection:
    """Select and scale the sources that predict the directions of a held-out third of the items.

    FEATURES always has the scale 1. Any other source must beat chance on its own, so a random
    embedding or a boilerplate description leaves the model exactly as it is without them.
    """
    random, scales = np.random.default_rng(0), {FEATURES: 1.0}
    items = random.permutation(_select_top_items(event_counts, _MAX_SELECTION_ITEMS))
    held_out_count = len(items) // 3
    if held_out_count < _MIN_HELD_OUT_ITEMS:
        return SourceSelection(scales, 0)
    projection = random.standard_normal((directions.shape[1], _SELECTION_WIDTH), np.float32)
    counts, targets = event_counts[items], directions[items] @ np.linalg.qr(projection).Q
    targets -= targets.mean(axis=0)
    weights = _compute_sample_weights(counts[:held_out_count])
    counts[:held_out_count] = 0
    graphs = {source: graph[items] for source, graph in graphs.items()}

    def compute_cosines(trial: Mapping[str, float]) -> Floats:
        graph = hstack([graphs[source] * scale for source, scale in trial.items()], "csr")
        predicted = graph[:held_out_count] @ fit_ridge_regression(graph, targets, counts)
        # Centering gives no credit for a constant, which boilerplate would predict.
        has_content = predicted.any(axis=1, keepdims=True)
        predicted -= has_content * predicted.sum(axis=0) / max(1, has_content.sum())
        products = normalize_vectors(predicted) * normalize_vectors(targets[:held_out_count])
        return np.asarray(products.sum(axis=1) * weights / weights.mean())

    for source, graph in graphs.items():
        if source != FEATURES and graph.nnz and _is_significant(compute_cosines({source: 1})):
            trials = [scales | {source: scale} for scale in _SCALES]
            scales = max(trials, key=lambda trial: compute_cosines(trial).mean())
    cosines = compute_cosines(scales)
    return SourceSelection(scales, float(cosines.mean()) ** 2 if _is_significant(cosines) else 0)


def fit_ridge_regression(graph: csr_array, targets: Floats, event_counts: Ints) -> Floats:
    """Regress `targets` on `graph` by conjugate gradients, and return one vector per column.

    An item's weight grows with its entry in `event_counts`.
    """
    items = _select_top_items(event_counts, _MAX_REGRESSION_ITEMS)
    root_weights = np.sqrt(_compute_sample_weights(event_counts[items]))[:, None]
    vectors = np.zeros((graph.shape[1], targets.shape[1]), np.float32)
    columns = np.unique(graph[items].indices)
    graph = csr_array(graph[items][:, columns] * root_weights)
    # The solver holds several copies of its solution, so it gets a few target columns at a time.
    for start in range(0, targets.shape[1], _TARGETS_PER_BLOCK):
        block = slice(start, start + _TARGETS_PER_BLOCK)
        vectors[columns, block] = _solve_ridge(graph, targets[items, block] * root_weights)
    return vectors


def _solve_ridge(graph: csr_array, targets: Floats) -> Floats:
    diagonal = (graph.power(2).sum(axis=0) + np.float32(_RIDGE))[:, None]
    residual: Floats = graph.T @ targets
    solution, direction = np.zeros_like(residual), residual / diagonal
    residual_norm = _multiply_columns(residual, direction)
    for _ in range(_ITERATION_COUNT):
        product = graph.T @ (graph @ direction) + _RIDGE * direction
        step_size = residual_norm / (_multiply_columns(direction, product) + 1e-20)
        solution += step_size * direction
        residual -= step_size * product
        preconditioned = residual / diagonal
        previous_norm, residual_norm = residual_norm, _multiply_columns(residual, preconditioned)
        direction *= residual_norm / (previous_norm + 1e-20)
        direction += preconditioned
    return solution


def _multiply_columns(first: Floats, second: Floats) -> Floats:
    return np.asarray(np.einsum("ij,ij->j", first, second))


def _select_top_items(event_counts: Ints, max_count: int) -> Ints:
    return np.argsort(-event_counts, kind="stable")[: min(max_count, (event_counts > 0).sum())]


def _compute_sample_weights(event_counts: Ints) -> Floats:
    return (event_counts / (event_counts + _HALF_WEIGHT_EVENT_COUNT)).astype(np.float32)


def _is_significant(cosines: Floats) -> bool:
    return bool(cosines.mean() > _MIN_STANDARD_ERRORS * cosines.std() / len(cosines) ** 0.5 + 1e-3)
