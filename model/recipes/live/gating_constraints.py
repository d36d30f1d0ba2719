"""Sign constraints on the gates: more users never lower an item, and a dislike never raises one."""

from collections.abc import Sequence

import numpy as np
from scipy.linalg import cholesky, solve_triangular
from scipy.optimize import nnls

from pgcn.model.arrays import Floats
from pgcn.model.features.context import build_extreme_contexts
from pgcn.model.features.pairs import PAIR_POPULARITY_SCALE
from pgcn.model.features.schema import (
    CANDIDATE_WIDTH,
    Dislike,
    FeatureGroup,
    Pair,
    Popularity,
    get_column,
)

# Each is the coefficients of a sum of gates that is nonnegative in every context.
_NONNEGATIVE_SUMS: list[Sequence[tuple[FeatureGroup, float]]] = [
    *([(feature, 1)] for feature in Popularity if feature <= Popularity.SHARE_ALL_TIME),
    *([(feature, 1)] for feature in Dislike),
    [(Popularity.AGE, -1)],
    [(Popularity.DORMANCY, -1)],
    # An item with pair features has these two shares twice.
    [(Popularity.SHARE_3_DAYS, 1), (Pair.RECENT_POPULARITY, PAIR_POPULARITY_SCALE)],
    [(Popularity.SHARE_ALL_TIME, 1), (Pair.ALL_TIME_POPULARITY, PAIR_POPULARITY_SCALE)],
]


def constrain_weights(mean: Floats, precision: Floats) -> Floats:
    """Return the most probable weights of a Gaussian that satisfy the constraints.

    A gate is linear in the context, so a constraint that holds in the extreme contexts holds in
    all. The dual of this quadratic program is a nonnegative least squares problem.

    Args:
        mean: Shape (CONTEXT_WIDTH, CANDIDATE_WIDTH).
        precision: Over the flattened weights.
    """
    sums = np.zeros((len(_NONNEGATIVE_SUMS), CANDIDATE_WIDTH))
    for row, terms in enumerate(_NONNEGATIVE_SUMS):
        for feature, coefficient in terms:
            sums[row, get_column(feature)] = coefficient
    root = cholesky(precision, lower=True)
    normals = solve_triangular(root, np.kron(build_extreme_contexts(), sums).T, lower=True)
    multipliers = nnls(normals, -root.T @ mean.ravel(), maxiter=100 * normals.shape[1])[0]
    shift: Floats = solve_triangular(root.T, normals @ multipliers)
    return (mean + shift.reshape(mean.shape)).astype(np.float32)
