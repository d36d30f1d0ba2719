"""Neighbours by path (Definition 6), weighted by the transition matrices S¹ and S² of 3.2."""

import numpy as np
from scipy.sparse import csr_array

from pgcn.model.arrays import Array, Floats, Ints, Mask
from pgcn.model.jit import kernel
from pgcn.model.top_k import select_largest

FAN_OUT = 100
_TIE_BREAK_SCALE = 1e-4 / (1 << 20)


def normalize_rows(adjacency: csr_array) -> csr_array:
    """S¹ = D⁻¹A. The row of a vertex with no edge stays zero."""
    adjacency = csr_array(adjacency)
    degrees = np.repeat(adjacency.sum(axis=1), np.diff(adjacency.indptr))
    return replace_weights(adjacency, adjacency.data / degrees)


def compute_one_hop(adjacency: csr_array, max_neighbours: int) -> csr_array:
    """S¹ over each vertex's heaviest neighbours."""
    return normalize_rows(keep_heaviest_edges(adjacency, max_neighbours))


def compute_two_hop(
    outbound: csr_array,
    inbound: csr_array,
    max_neighbours: int,
    preference: Floats | None = None,
    fan_out: int = FAN_OUT,
) -> csr_array:
    """S²: S¹S¹ with a zero diagonal, truncated to the heaviest neighbours and renormalized.

    Args:
        outbound: The adjacency matrix of the first hop.
        inbound: The adjacency matrix of the second hop.
        max_neighbours: How many neighbours each row keeps.
        preference: A multiplier for each possible neighbour, applied before truncation.
        fan_out: How many edges of a middle vertex are followed. This keeps the cost of a
            crawler or a very popular item linear in its degree.
    """
    inbound = keep_heaviest_edges(normalize_rows(inbound), fan_out)
    if preference is not None:
        inbound = replace_weights(inbound, inbound.data * preference[inbound.indices])
    first, second = map(_get_arrays, (normalize_rows(outbound), inbound))
    paths = csr_array(
        _multiply_truncated(first, second, inbound.shape[1], min(max_neighbours, inbound.shape[1])),
        shape=(outbound.shape[0], inbound.shape[1]),
    )
    paths.sort_indices()
    return normalize_rows(paths)


def _get_arrays(matrix: csr_array) -> tuple[Floats, Ints, Ints]:
    """Return the CSR arrays with fixed types, so that one compiled kernel serves all matrices."""
    weights, columns = matrix.data.astype(np.float32), matrix.indices.astype(np.int32)
    return weights, columns, matrix.indptr.astype(np.int64)


@kernel
def _multiply_truncated(
    first: tuple[Floats, Ints, Ints], second: tuple[Floats, Ints, Ints], width: int, count: int
) -> tuple[Floats, Ints, Ints]:
    """Multiply CSR matrices, keeping the `count` heaviest off-diagonal entries of each row.

    It works a row at a time, so the whole product is never in memory. A hash breaks ties.
    """
    (first_weights, middles, first_starts), (second_weights, targets, second_starts) = first, second
    row_count = len(first_starts) - 1
    weights, columns = (
        np.empty(row_count * count, np.float32),
        np.empty(row_count * count, np.int32),
    )
    starts, sums = np.zeros(row_count + 1, np.int32), np.zeros(width, np.float32)
    reached, priority = np.empty(width + 1, np.int32), np.empty(width, np.float32)
    for row in range(row_count):
        reached_count, end = 0, starts[row]
        for edge in range(first_starts[row], first_starts[row + 1]):
            for step in range(second_starts[middles[edge]], second_starts[middles[edge] + 1]):
                target, weight = targets[step], first_weights[edge] * second_weights[step]
                reached[reached_count] = target  # Unconditional, since a branch would mispredict.
                reached_count += (sums[target] == 0) & (weight > 0)
                sums[target] += weight
        for index, target in enumerate(reached[:reached_count]):
            noise = ((row * 40_503 + target) * 648_055 & 0xFFFFF) * _TIE_BREAK_SCALE
            priority[index] = -np.inf if target == row else sums[target] * (1 + noise)
        for index in select_largest(priority[:reached_count], count):
            weights[end], columns[end] = sums[reached[index]], reached[index]
            end += 1
        starts[row + 1] = end
        for target in reached[:reached_count]:
            sums[target] = 0
    return weights[: starts[-1]], columns[: starts[-1]], starts


def keep_heaviest_edges(adjacency: csr_array, count: int) -> csr_array:
    """Keep each row's `count` heaviest edges. Ties are broken by a deterministic hash."""
    adjacency = csr_array(adjacency)
    degrees = np.diff(adjacency.indptr)
    is_over_limit = np.repeat(degrees > count, degrees)
    sizes = degrees[degrees > count]
    if not (len(sizes) and count):
        return _filter_edges(adjacency, ~is_over_limit)
    # One key sorts by row, by the leading bits of the weight, and by the hash.
    weights = adjacency.data[is_over_limit].astype(np.float32).view(np.int32) >> 10
    tie_breaks = np.arange(len(weights), dtype=np.uint32) * np.uint32(648_055) & np.uint32(0xFFFFF)
    keys = ((np.arange(len(sizes)).repeat(sizes) << 21) - weights << 20) + tie_breaks
    thresholds = np.sort(keys)[sizes.cumsum() - sizes + count - 1]
    is_kept = ~is_over_limit
    is_kept[is_over_limit] = keys <= thresholds.repeat(sizes)
    return _filter_edges(adjacency, is_kept)


def get_edge_rows(matrix: csr_array) -> Ints:
    """Return the row of each stored entry."""
    return np.repeat(np.arange(matrix.shape[0], dtype=np.int32), np.diff(matrix.indptr))


def replace_weights(matrix: csr_array, weights: Array) -> csr_array:
    """Return a matrix with the edges of `matrix` and the given `weights`."""
    parts = weights.astype(np.float32, copy=False), matrix.indices, matrix.indptr
    return csr_array(parts, shape=matrix.shape)


def _filter_edges(matrix: csr_array, is_kept: Mask) -> csr_array:
    indices = np.flatnonzero(is_kept)
    starts = indices.searchsorted(matrix.indptr).astype(matrix.indptr.dtype)
    return csr_array((matrix.data[indices], matrix.indices[indices], starts), shape=matrix.shape)
