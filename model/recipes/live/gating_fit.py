"""Fitting the gates and their calibration on validation queries, by penalized regression."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.linalg import cholesky, solve_triangular
from scipy.optimize import minimize

from pgcn.model.arrays import Array, Floats, make_readonly
from pgcn.model.features.schema import (
    CANDIDATE_WIDTH,
    CONTEXT_WIDTH,
    Affinity,
    Context,
    Dislike,
    Item,
    Pair,
    Popularity,
    get_column,
    get_columns,
)
from pgcn.model.recipes.live.gating import (
    MIN_CALIBRATION,
    MIN_GATES,
    OFFSET,
    SCALE,
    build_default_weights,
    compute_gates,
)
from pgcn.model.recipes.live.gating_constraints import constrain_weights

_FORGETTING_HORIZON = 4000  # examples, over which a warm run forgets earlier runs
_PRIOR_PRECISION, _FIXED = 50.0, 1e9
_INTERCEPTS = [Context.INTERCEPT, Context.HAS_HISTORY, Context.IS_BASKET]
_EXAMPLES_PER_BLOCK = 128

# Takes logits. Returns the log-likelihood, and its gradient and curvature by each logit.
Likelihood = Callable[[Floats], tuple[float, Floats, Floats]]


class RankingExamples(NamedTuple):
    """Validation queries, each with a sample of the items that might have been chosen."""

    context_features: Floats  # (example_count, CONTEXT_WIDTH)
    candidate_features: Floats  # (example_count, candidate_count, feature_count)
    importance_weights: Floats  # how many items each candidate represents; 0 for padding
    labels: Floats  # 1 for the items that were chosen

    def take(self, selection: Array | slice) -> RankingExamples:
        return RankingExamples(*(array[selection] for array in self))

    def compute_logits(self, weights: Floats, minimums: Floats) -> Floats:
        """Return Σ gate × feature: (example_count, candidate_count)."""
        gates = compute_gates(
            self.context_features,
            make_readonly(weights.astype(np.float32)),
            make_readonly(minimums),
        )
        logits: Floats = (self.candidate_features @ gates[:, :, None])[..., 0]
        return logits


class GaussianWeights(NamedTuple):
    """A Laplace approximation of the distribution of the weights."""

    weights: Floats  # the mean: (CONTEXT_WIDTH, feature_count)
    precision: Floats  # over the flattened weights


def build_gating_prior() -> GaussianWeights:
    """Return the default weights, with how far evidence may move each."""
    precision = np.full((CONTEXT_WIDTH, CANDIDATE_WIDTH), 3 * _PRIOR_PRECISION)
    precision[_INTERCEPTS] = _PRIOR_PRECISION
    precision[:, get_columns(Pair)] /= 12
    precision[Context.INTERCEPT, get_column(Pair.IS_REPEAT)] = 0.1
    precision[Context.HAS_HISTORY, get_column(Item.IS_TRAINED)] = 2
    # A first visit goes by popularity alone.
    precision[Context.INTERCEPT, get_columns(Affinity)] = _FIXED
    precision[Context.INTERCEPT, get_columns(Item)] = _FIXED
    precision[Context.INTERCEPT, get_column(Popularity.AGE)] = _FIXED
    precision[:, get_column(Popularity.IDLE_TIME)] = _FIXED  # One user can set it.
    precision[:, get_column(Popularity.CONSTANT)] = _FIXED
    precision[:, get_column(Popularity.DORMANCY)] = 20
    # Each kind of dislike has one weight, since few examples have dislikes.
    precision[:, get_columns(Dislike)] = _FIXED
    precision[Context.INTERCEPT, get_columns(Dislike)] = 1
    return GaussianWeights(build_default_weights(), np.diag(precision.ravel()))


def build_calibration_prior(item_count: int) -> GaussianWeights:
    """Return a scale of 1, and the offset of a uniform choice among `item_count` items."""
    weights, precision = np.zeros((CONTEXT_WIDTH, 2), np.float32), np.ones((CONTEXT_WIDTH, 2))
    for context in (Context.INTERCEPT, Context.IS_BASKET):
        weights[context, SCALE], weights[context, OFFSET] = 1, -np.log(item_count)
    precision[:, SCALE], precision[_INTERCEPTS, OFFSET] = 100, 0.01
    return GaussianWeights(weights, np.diag(precision.ravel()))


def decay_posterior(
    posterior: GaussianWeights, prior: GaussianWeights, new_example_count: int
) -> GaussianWeights:
    """Interpolate `posterior.precision` toward `prior.precision`, keeping the weights."""
    kept = max(0.2, 1 - new_example_count / _FORGETTING_HORIZON)
    return GaussianWeights(
        posterior.weights, kept * posterior.precision + (1 - kept) * prior.precision
    )


def fit_gating(examples: RankingExamples, prior: GaussianWeights) -> GaussianWeights:
    """Fit by softmax regression. A basket of n items counts as √n, so no one order decides."""
    example_weights = np.sqrt(examples.labels.sum(axis=1, keepdims=True))
    targets = examples.labels / example_weights.clip(1)
    is_candidate = examples.importance_weights > 0

    def compute_likelihood(logits: Floats) -> tuple[float, Floats, Floats]:
        logits = logits - np.where(is_candidate, logits, -1e30).max(axis=1, keepdims=True)
        odds = examples.importance_weights * np.exp(logits.clip(-50, 0))
        sums = odds.sum(axis=1, keepdims=True).clip(1e-30)
        expected = odds * (example_weights / sums)
        value = (targets * logits).sum(dtype=float) - (example_weights * np.log(sums)).sum(
            dtype=float
        )
        return float(value), targets - expected, expected

    posterior = _fit_posterior(examples, compute_likelihood, prior, MIN_GATES, is_softmax=True)
    return posterior._replace(weights=constrain_weights(*posterior))


def fit_calibration(
    examples: RankingExamples, gating_weights: Floats, prior: GaussianWeights
) -> GaussianWeights:
    """Fit a scale and an offset for each context, by logistic regression."""
    features = np.ones((*examples.labels.shape, 2), np.float32)
    features[..., SCALE] = examples.compute_logits(gating_weights, MIN_GATES)
    labels, importance = examples.labels, examples.importance_weights

    def compute_likelihood(logits: Floats) -> tuple[float, Floats, Floats]:
        odds = np.exp(logits.clip(-50, 50))  # Several times quicker than expit and logaddexp.
        probabilities, losses = odds / (1 + odds), np.maximum(logits, np.log1p(odds))
        value = (labels * logits - importance * losses).sum(dtype=float)
        expected = importance * probabilities
        return float(value), labels - expected, expected * (1 - probabilities)

    examples = examples._replace(candidate_features=features)
    return _fit_posterior(examples, compute_likelihood, prior, MIN_CALIBRATION, is_softmax=False)


def _fit_posterior(
    examples: RankingExamples,
    compute_likelihood: Likelihood,
    prior: GaussianWeights,
    minimums: Floats,
    is_softmax: bool,
) -> GaussianWeights:
    """Find the mode by L-BFGS, in coordinates that are whitened by the Hessian at the start."""
    context, features = examples.context_features, examples.candidate_features

    def evaluate_likelihood(weights: Floats) -> tuple[float, Floats, Floats]:
        return compute_likelihood(examples.compute_logits(weights, minimums))

    def compute_precision(weights: Floats) -> Floats:
        curvature = evaluate_likelihood(weights)[2]
        return prior.precision + _compute_hessian(context, features, curvature, is_softmax)

    root = cholesky(compute_precision(prior.weights), lower=True)

    def unwhiten(point: Floats) -> Floats:
        shift: Floats = solve_triangular(root.T, point)
        return shift

    def compute_objective(point: Floats) -> tuple[float, Floats]:
        shift = unwhiten(point)
        weights = prior.weights + shift.reshape(prior.weights.shape)
        value, logit_gradient, _ = evaluate_likelihood(weights)
        gate_gradient = (logit_gradient[:, None] @ features)[:, 0] * (context @ weights > minimums)
        prior_gradient = prior.precision @ shift
        gradient = prior_gradient - (context.T @ gate_gradient).ravel()
        return float(shift @ prior_gradient) / 2 - value, solve_triangular(
            root, gradient, lower=True
        )

    # A unit of the whitened coordinates is about one standard error.
    options = {"gtol": 0.05, "maxiter": 60}
    result = minimize(
        compute_objective, np.zeros(len(root)), jac=True, method="L-BFGS-B", options=options
    )
    weights = prior.weights + unwhiten(result.x).reshape(prior.weights.shape)
    return GaussianWeights(weights.astype(np.float32), compute_precision(weights))


def _compute_hessian(
    context: Floats, features: Floats, curvature: Floats, is_softmax: bool
) -> Floats:
    """Sum, over examples, the context's outer product times the features' weighted covariance."""
    context_width, feature_count = context.shape[1], features.shape[2]
    hessian = np.zeros((context_width**2, feature_count**2))
    for start in range(0, len(context), _EXAMPLES_PER_BLOCK):
        block = slice(start, start + _EXAMPLES_PER_BLOCK)
        values, weights = features[block], curvature[block]
        if is_softmax:
            totals = weights.sum(axis=1)[:, None, None].clip(1e-12)
            values = values - weights[:, None] @ values / totals
        covariances = (values * weights[:, :, None]).transpose(0, 2, 1) @ values
        outer = context[block, :, None] * context[block, None]
        hessian += outer.reshape(len(outer), -1).T @ covariances.reshape(len(outer), -1)
    blocks = hessian.reshape(context_width, context_width, feature_count, feature_count)
    return blocks.transpose(0, 2, 1, 3).reshape(context_width * feature_count, -1)
