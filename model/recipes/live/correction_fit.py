"""Fitting the correction's MLP, and deciding on validation queries whether a store uses it."""

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor
from torch.nn import functional

from pgcn.model.arrays import Floats, Ints
from pgcn.model.data.snapshot import Arrays
from pgcn.model.evaluation.metrics import Estimate, estimate_mean
from pgcn.model.features.schema import CORRECTION_CANDIDATE_WIDTH, CORRECTION_QUERY_WIDTH
from pgcn.model.ranking.correction_model import compute_corrections
from pgcn.model.recipes.live.correction_examples import (
    CANDIDATE_COLUMNS,
    PADDING_LOGIT,
    UNSEEN_COLUMNS,
    CorrectionExamples,
)
from pgcn.model.recipes.live.operations import AdamW, compute_learning_rate_multiplier

_HIDDEN_WIDTH = 16
_NEWTON_STEPS, _OFFSET_PRECISION = 10, 30
_BATCH_SIZE, _LEARNING_RATE = 64, 0.03
_FULL_RATE_EXAMPLES = 1000  # Fewer get a lower learning rate, so that they undo no earlier fit.
_L2 = 0.002  # Unlike weight decay, it lets strong evidence, such as a city, have large weights.


def initialize_layers(random: np.random.Generator) -> Arrays:
    """Return layers whose correction is 0."""
    candidate = random.normal(0, 0.25, (CORRECTION_CANDIDATE_WIDTH, _HIDDEN_WIDTH))
    query = random.normal(0, 0.1, (CORRECTION_QUERY_WIDTH, _HIDDEN_WIDTH))
    candidate[:, 0] = query[:, 0] = 0
    layers = {"candidate": candidate, "query": query}
    layers |= {"output": np.zeros(_HIDDEN_WIDTH), "offset": np.zeros(CORRECTION_QUERY_WIDTH)}
    return {name: weights.astype(np.float32) for name, weights in layers.items()}


def fit_layers(
    layers: Arrays, examples: CorrectionExamples, epochs: float, random: np.random.Generator
) -> Arrays:
    """Continue from `layers`: the correction by softmax, and the offset by logistic regression."""
    weights = {name: torch.tensor(array, requires_grad=True) for name, array in layers.items()}
    optimizer = AdamW(list(weights.values()))
    learning_rate = _LEARNING_RATE * min(1, len(examples.query) / _FULL_RATE_EXAMPLES)
    update_count = int(epochs * len(examples.query) / _BATCH_SIZE)
    for step in range(1, update_count + 1):
        batch = examples.take(random.integers(len(examples.query), size=_BATCH_SIZE))
        logits = torch.from_numpy(batch.logits) + _run_layers(weights, batch)[0]
        loss = _compute_softmax_losses(logits, torch.from_numpy(batch.labels)).mean()
        for name in ("candidate", "query", "output"):
            loss = loss + _L2 * weights[name].square().sum()
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step(learning_rate * compute_learning_rate_multiplier(step, update_count))
    fitted = {name: tensor.numpy(force=True) for name, tensor in weights.items()}
    corrections = _run_layers(weights, examples)[0].numpy(force=True)
    return fitted | {"offset": _fit_offset(layers["offset"], examples, corrections)}


def _fit_offset(prior: Floats, examples: CorrectionExamples, corrections: Floats) -> Floats:
    """Logistic regression over the candidates, by Newton's method with a penalty toward `prior`."""
    logits = (examples.logits + corrections)[:, CANDIDATE_COLUMNS]
    observed = examples.labels[:, CANDIDATE_COLUMNS].sum(axis=1)
    features, offset = examples.query_features.astype(np.float64), prior.astype(np.float64)
    for _ in range(_NEWTON_STEPS):
        scores = expit(logits + (features @ offset)[:, None])
        gradient = features.T @ (observed - scores.sum(axis=1)) - _OFFSET_PRECISION * (
            offset - prior
        )
        hessian = (features.T * (scores * (1 - scores)).sum(axis=1)) @ features
        step = np.linalg.solve(hessian + _OFFSET_PRECISION * np.eye(len(offset)), gradient)
        offset += step / np.abs(features @ step).max(initial=1)  # A longer step could overshoot.
    return offset.astype(np.float32)


def estimate_gain(layers: Arrays, examples: CorrectionExamples, user: Ints) -> Estimate:
    """Return by how much the correction lowers the mean loss. `user` is by query of the split."""
    weights = {name: torch.from_numpy(array) for name, array in layers.items()}
    logits, labels = torch.from_numpy(examples.logits), torch.from_numpy(examples.labels)
    corrected = logits + _run_layers(weights, examples)[0]
    gains = _compute_softmax_losses(logits, labels) - _compute_softmax_losses(corrected, labels)
    return estimate_mean(gains.numpy(), user[examples.query], "per_case")


def _run_layers(weights: dict[str, Tensor], examples: CorrectionExamples) -> tuple[Tensor, Tensor]:
    """Return a correction for each column of `examples.logits`, and each example's offset."""
    corrections, offsets = compute_corrections(
        torch.from_numpy(examples.candidate_features),
        torch.from_numpy(examples.query_features),
        weights,
    )
    is_candidate = torch.from_numpy(examples.logits[:, CANDIDATE_COLUMNS] > PADDING_LOGIT + 1)
    return functional.pad(corrections * is_candidate, (1, 1)), offsets


def _compute_softmax_losses(logits: Tensor, labels: Tensor) -> Tensor:
    """Average over the unseen items and over all. A basket of n items counts as √n."""
    losses = torch.zeros(len(logits))
    for columns in (UNSEEN_COLUMNS, slice(None)):
        weights = labels[:, columns] / labels[:, columns].sum(1, keepdim=True).clip(1).sqrt()
        losses = losses - (weights * logits[:, columns].log_softmax(1)).sum(1) / 2
    return losses
