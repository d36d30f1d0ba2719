"""The linear scorer: a logit is Σ gate × candidate feature, and gates depend on the context.

Serving and training both compute gates here. All but the `Pair` gates fold into hᵤ.
"""

import numpy as np

from pgcn.model.arrays import Floats
from pgcn.model.features.popularity import DEFAULT_POPULARITY_WEIGHTS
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
from pgcn.model.jit import kernel

# The network's gate stays positive, so that no context inverts a user's preferences.
MIN_GATES = np.full(CANDIDATE_WIDTH, -np.inf, np.float32)
MIN_GATES[get_column(Affinity.NETWORK)] = 0.05

# The network's logit holds long-run popularity, and no share's gate may be negative to cancel it.
# So an item's stored bias has this multiple of its log popularity in training subtracted.
BIAS_POPULARITY_OFFSET = 2

# Calibration is a second linear map of the context, to a scale and an offset of the logit.
SCALE, OFFSET = 0, 1
MIN_CALIBRATION = np.array([0.2, -np.inf], np.float32)
_CONSTANT_COLUMN = get_column(Popularity.CONSTANT)


def build_default_weights() -> Floats:
    """Return the weights that a store starts from: (CONTEXT_WIDTH, CANDIDATE_WIDTH).

    They trust the network as it was trained, and put some weight on popularity.
    """
    weights = np.zeros((CONTEXT_WIDTH, CANDIDATE_WIDTH), np.float32)
    popularity = get_columns(Popularity)
    with_history = 0.6 * DEFAULT_POPULARITY_WEIGHTS
    with_history[Popularity.SHARE_ALL_TIME] += 0.7  # This restores most of the bias's offset.
    weights[Context.INTERCEPT, popularity] = DEFAULT_POPULARITY_WEIGHTS
    weights[Context.HAS_HISTORY, popularity] = with_history - DEFAULT_POPULARITY_WEIGHTS
    weights[Context.IS_BASKET, popularity] = with_history
    for context, feature, weight in (
        (Context.HAS_HISTORY, Affinity.NETWORK, 1),
        (Context.HAS_HISTORY, Item.BIAS, 1 / BIAS_POPULARITY_OFFSET),
        (Context.INTERCEPT, Pair.IS_REPEAT, -1.5),
        (Context.INTERCEPT, Pair.BASKET_COUNT, 1),
        (Context.REPEAT_RATE, Pair.IS_REPEAT, 2),
        (Context.IS_BASKET, Affinity.NETWORK, 1),
        (Context.IS_BASKET, Item.BIAS, 1 / BIAS_POPULARITY_OFFSET),
        (Context.IS_BASKET, Pair.IS_REPEAT, -1.5),
        (Context.IS_BASKET, Pair.BASKET_COUNT, 1),
        (Context.IS_BASKET, Pair.COOCCURRENCE_SUM, 0.5),
        (Context.INTERCEPT, Dislike.LOW_RATING, 3),
        (Context.INTERCEPT, Dislike.EXPLICIT, 3),
        (Context.IS_BASKET, Dislike.LOW_RATING, 3),
        (Context.IS_BASKET, Dislike.EXPLICIT, 3),
    ):
        weights[context, get_column(feature)] = weight
    return weights


@kernel
def compute_gates(context: Floats, weights: Floats, minimums: Floats) -> Floats:
    """Return `max(context @ weights, minimums)`, with shape (user_count, column_count)."""
    gates = np.zeros((len(context), len(minimums)), np.float32)
    for user in range(len(context)):
        for feature in range(len(weights)):
            for column in range(len(minimums)):
                gates[user, column] += context[user, feature] * weights[feature, column]
        for column in range(len(minimums)):
            gates[user, column] = max(gates[user, column], minimums[column])
    return gates


@kernel
def compute_calibrated_gates(context: Floats, weights: Floats, calibration: Floats) -> Floats:
    """Return the gates with the scale and the offset that make σ of the logit a probability."""
    gates = compute_gates(context, weights, MIN_GATES)
    adjustments = compute_gates(context, calibration, MIN_CALIBRATION)
    for user in range(len(gates)):
        for column in range(CANDIDATE_WIDTH):
            gates[user, column] *= adjustments[user, SCALE]
        gates[user, _CONSTANT_COLUMN] += adjustments[user, OFFSET]
    return gates
