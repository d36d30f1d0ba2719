"""Decayed sums over the events strictly before a timestamp.

The peer reads other users' events only through these classes, which exclude later events.
"""

from collections.abc import Sequence

import numba
import numpy as np

from pgcn.model.arrays import Floats, Ints
from pgcn.model.data.dataset import DAY, SECOND

_MAX_AGE = 10_000 * DAY  # An older edge decays no further.


class RunningCounts:
    """For each key and half-life, the decayed sum of the weights of its events."""

    def __init__(
        self, key: Ints, time: Ints, weight: Floats, key_count: int, half_lives: Sequence[float]
    ) -> None:
        order = time.argsort(kind="stable")
        self._key, self._time, self._weight = key[order], time[order], weight[order]
        self._half_lives = np.array(half_lives, float)
        self._counts = np.zeros((key_count, len(half_lives)))
        self._timestamp = time.min()

    def advance_to(self, timestamp: int) -> Floats:
        """Return shape (key_count, half_life_count). `timestamp` must not decrease."""
        timestamp = max(timestamp, self._time[0])
        if timestamp < self._timestamp:
            raise ValueError(f"timestamp {timestamp} is before the previous one, {self._timestamp}")
        added = slice(*self._time.searchsorted([self._timestamp, timestamp]))
        decay = np.exp2((self._time[added, None] - timestamp) / self._half_lives)
        self._counts *= np.exp2((self._timestamp - timestamp) / self._half_lives)
        np.add.at(self._counts, self._key[added], self._weight[added, None] * decay)
        self._timestamp = timestamp
        return self._counts.astype(np.float32)


class TimedGraph:
    """Weighted edges from sources to targets. An edge exists after its timestamp, and decays."""

    def __init__(
        self,
        source: Ints,
        target: Ints,
        time: Ints,
        target_count: int,
        half_lives: Sequence[float] = (np.inf,),
        weight: Floats | None = None,
    ) -> None:
        order = np.lexsort((time, source))
        weight = np.ones(len(time)) if weight is None else weight
        self._source, self._target_count = source[order].astype(np.int64), target_count
        self._edges = target[order].astype(np.int32), time[order], weight[order].astype(np.float32)
        # A table of decay by the square root of the age in seconds saves an exp for each edge.
        ages = np.arange(int(np.sqrt(_MAX_AGE / SECOND)) + 1) ** 2 * SECOND
        self._decay = np.exp2(-ages[:, None] / half_lives).clip(1e-12).astype(np.float32)

    def propagate(self, sources: Ints, weights: Floats, timestamp: int) -> Floats:
        """Sum `weights` along the edges of `sources`, in shape (target_count, half_life_count)."""
        sums = np.zeros((self._target_count, self._decay.shape[1]), np.float32)
        starts, ends = (self._source.searchsorted(sources, side) for side in ("left", "right"))
        weights = weights.astype(np.float32)
        _add_edges(sums, starts, ends, weights, *self._edges, self._decay, timestamp)
        return sums


@numba.njit(cache=True)
def _add_edges(
    sums: Floats,
    starts: Ints,
    ends: Ints,
    source_weights: Floats,
    target: Ints,
    time: Ints,
    weight: Floats,
    decay: Floats,
    timestamp: int,
) -> None:
    for source in range(len(starts)):
        for edge in range(starts[source], ends[source]):
            if time[edge] >= timestamp:
                break
            age = min(int(np.sqrt((timestamp - time[edge]) * (1 / SECOND))), len(decay) - 1)
            for column in range(decay.shape[1]):
                sums[target[edge], column] += (
                    source_weights[source] * weight[edge] * decay[age, column]
                )
