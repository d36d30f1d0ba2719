"""The user layer, written once: torch runs it in training and numpy at request time."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pgcn.model.arrays import Ints
from pgcn.model.data.dataset import DAY, HOUR

WIDTH = 128
HIDDEN_WIDTH = 128
WINDOW = 100  # baskets

# A user's neighbours fall into one cluster per decay r, and α ∝ weight × rᵃᵍᵉ within it.
DECAYS = np.array([0, 0.6, 0.9, 0.99], np.float32)

# Brings the entries of a unit vector to about 1, the size that the filters' steps suit.
INPUT_SCALE = WIDTH**0.5

# An input is the time gap before the basket to predict. Bucket 0 is for completing a basket.
IN_BASKET = 0
_GAP_BUCKET_STARTS = np.array([0, HOUR // 20, HOUR // 2, 6 * HOUR, 2 * DAY, 10 * DAY, 45 * DAY])
GAP_BUCKET_COUNT = len(_GAP_BUCKET_STARTS) + 1

Matrix = Any  # a numpy array or a torch tensor


def bucket_time_gaps(time_gaps: Ints) -> Ints:
    """Return the bucket of each gap, from 1."""
    return _GAP_BUCKET_STARTS.searchsorted(time_gaps, side="right")


def convolve_users(pooled: Matrix, gap: Matrix, weights: Mapping[str, Matrix]) -> Matrix:
    """hᵤ before scaling, from each user's virtual vertices: (users, decays, WIDTH).

    `gap` is the one-hot bucket of each user's time gap: (users, GAP_BUCKET_COUNT).
    """
    gains = 1 + gap @ weights["gains"]
    joined = (pooled * gains[:, :, None]).reshape(-1, len(DECAYS) * WIDTH)
    filtered = joined @ weights["filters"] + (gap @ (weights["pauses"] + weights["bias"]))
    if "output" not in weights:
        return filtered
    linear = filtered[:, :WIDTH]
    signal, gate = filtered[:, WIDTH:-HIDDEN_WIDTH], filtered[:, -HIDDEN_WIDTH:]
    return linear + (signal * gate.clip(0)) @ weights["output"]


def normalize_vectors(vectors: Matrix) -> Matrix:
    """Each row at length 1. A row of zeros stays as it is."""
    return vectors * ((vectors * vectors).sum(-1)[..., None] + 1e-12) ** -0.5
