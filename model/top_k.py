"""Selection of the highest scores of each query."""

import numpy as np

from pgcn.model.arrays import Floats, Ints, Mask
from pgcn.model.jit import kernel

ALL_ROWS = np.zeros(0, np.int64)
_ROW_BITS = 29
_ROW_MASK = (1 << _ROW_BITS) - 1


@kernel
def pack_rank_key(tier: int, logit: float, row: int) -> int:
    """Return an int64 that sorts candidates best first: by tier, falling logit and then row."""
    bits = np.int64(np.float32(logit).view(np.int32))
    ascending = (bits ^ (bits >> 31 & 0x7FFFFFFF)) + (1 << 31)
    return int((np.int64(tier) << 32 | 0xFFFFFFFF - ascending) << _ROW_BITS | row)


@kernel
def unpack_rank_key(key: int) -> tuple[int, float, int]:
    """Invert `pack_rank_key`."""
    bits = 0x7FFFFFFF - (key >> _ROW_BITS & 0xFFFFFFFF)
    logit = np.int32(bits ^ (bits >> 31 & 0x7FFFFFFF)).view(np.float32)
    return key >> _ROW_BITS + 32, logit, key & _ROW_MASK  # type: ignore[return-value]


@kernel
def select_top_k(
    scores: Floats, rows: Ints, is_eligible: Mask, queries: Ints, depths: Ints
) -> tuple[Ints, Ints, Floats]:
    """Select each query's best eligible items. Of equal scores, the lower row wins.

    Args:
        scores: Shape (len(queries), column_count).
        rows: The ascending item row of each column, or ALL_ROWS if the columns are the rows.
        is_eligible: By item row.
        queries: Indices into the batch.
        depths: By query of the batch: how many items to select.

    Returns:
        The query, row and score of each selected item, unsorted within a query.
    """
    capacity = 0
    for query in queries:
        capacity += min(depths[query], scores.shape[1])
    query_column, keys, end = np.empty(capacity, np.int64), np.empty(capacity, np.int64), 0
    for index, query in enumerate(queries):
        heap = keys[end : end + min(depths[query], scores.shape[1])]
        for _ in range(_fill_heap(heap, scores[index], rows, is_eligible)):
            query_column[end] = query
            end += 1
    logits = np.empty(end, np.float32)
    for index in range(end):
        _, logits[index], keys[index] = unpack_rank_key(keys[index])
    return query_column[:end], keys[:end], logits


@kernel
def select_largest(scores: Floats, count: int) -> Ints:
    """Return the unsorted indices of the top `count` scores above -inf. The first wins a tie."""
    keys = np.empty(count, np.int64)
    if not count:
        return keys
    size = _fill_heap(keys, scores, keys[:0], np.ones(len(scores), np.bool_))
    for index in range(size):
        keys[index] = unpack_rank_key(keys[index])[2]
    return keys[:size]


@kernel
def _fill_heap(heap: Ints, scores: Floats, rows: Ints, is_eligible: Mask) -> int:
    """Keep the rank keys of the best items in a max-heap, and return how many there are."""
    size, threshold = 0, np.float32(-np.inf)
    for column in range(len(scores)):
        if scores[column] <= threshold:
            continue
        row = rows[column] if len(rows) else column
        if not is_eligible[row]:
            continue
        key = pack_rank_key(0, scores[column], row)
        if size < len(heap):
            heap[size] = key
            size += 1
            if size < len(heap):
                continue
            for node in range(size // 2 - 1, -1, -1):
                _sift_down(heap, node, heap[node])
        else:
            _sift_down(heap, 0, key)
        threshold = np.float32(unpack_rank_key(heap[0])[1])
    return size


@kernel
def _sift_down(heap: Ints, node: int, key: int) -> None:
    while 2 * node + 1 < len(heap):
        child = 2 * node + 1
        if child + 1 < len(heap) and heap[child + 1] > heap[child]:
            child += 1
        if heap[child] <= key:
            break
        heap[node], node = heap[child], child
    heap[node] = key
