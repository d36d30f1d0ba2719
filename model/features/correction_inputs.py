"""The candidates that get a correction, and the features from which the MLP computes it."""

from typing import NamedTuple

import numpy as np

from pgcn.model.arrays import NOT_FOUND, Floats, Ints, Mask, binary_search
from pgcn.model.data.baskets import group_baskets
from pgcn.model.data.histories import Histories, deduplicate_keys
from pgcn.model.data.vocabulary import UNKNOWN
from pgcn.model.features.event_graph import END_OF_TIME, EventGraph
from pgcn.model.features.item_vectors import ItemMatrices, compute_inner_products
from pgcn.model.features.live_paths import PathWeights, Viewpoint, sum_path_votes
from pgcn.model.features.schema import (
    CONTEXT_WIDTH,
    CORRECTION_CANDIDATE_WIDTH,
    CORRECTION_QUERY_WIDTH,
    PATH_WIDTH,
    Candidate,
    Popularity,
)
from pgcn.model.jit import kernel
from pgcn.model.top_k import select_largest

# A query's candidates are in this order: the paths' best, search's best, and the user's own.
PATH_CANDIDATES, SEARCH_CANDIDATES, OWN_CANDIDATES = 64, 32, 32
UNSEEN_CANDIDATES = PATH_CANDIDATES + SEARCH_CANDIDATES
_FIRST_PATH_COLUMN = len(Candidate)
_SHARES = (
    (Candidate.SHARE_1_HOUR.value, Popularity.SHARE_1_HOUR.value),
    (Candidate.SHARE_1_DAY.value, Popularity.SHARE_1_DAY.value),
    (Candidate.SHARE_14_DAYS.value, Popularity.SHARE_14_DAYS.value),
    (Candidate.SHARE_ALL_TIME.value, Popularity.SHARE_ALL_TIME.value),
)
# Ages count from the edge this far from the newest, so that a few events after a long gap do not
# make all others old.
_REFERENCE_EDGE = 20


class CorrectionInputs(NamedTuple):
    """For a batch of queries. Each feature is scaled to about unit size."""

    row: Ints  # (query_count, candidate_count), padded with UNKNOWN
    candidate_features: Floats  # (query_count, candidate_count, CORRECTION_CANDIDATE_WIDTH)
    query_features: Floats  # (query_count, CORRECTION_QUERY_WIDTH)


class ItemLogits(NamedTuple):
    """Query `q` has the entries `offsets[q]:offsets[q + 1]`."""

    offsets: Ints
    row: Ints
    logit: Floats


@kernel
def compute_correction_inputs(
    queries: Ints,
    histories: Histories,
    timestamps: Ints,
    user_keys: Ints,
    context_values: Ints,
    context_features: Floats,
    vectors: Floats,
    retrieved: ItemLogits,
    pairs: ItemLogits,
    with_repeats: bool,
    items: ItemMatrices,
    is_listable: Mask,
    graph: EventGraph,
    weights: PathWeights,
) -> CorrectionInputs:
    """Select and describe the candidates of `queries`, which are indices into the batch.

    An unseen item has the same features with and without `with_repeats`, and so the same score.

    Args:
        context_values: (query_count, field_count), hashed.
        context_features: (query_count, CONTEXT_WIDTH).
        vectors: hᵤ of each query.
        retrieved: The best listable items by hᵤᵀhᵢ.
        pairs: The pair logits, by ascending row. They are read only `with_repeats`.
    """
    count, width = len(timestamps), UNSEEN_CANDIDATES + OWN_CANDIDATES * with_repeats
    inputs = CorrectionInputs(
        np.full((count, width), UNKNOWN, np.int64),
        np.zeros((count, width, CORRECTION_CANDIDATE_WIDTH), np.float32),
        np.zeros((count, CORRECTION_QUERY_WIDTH), np.float32),
    )
    for query in queries:
        recent = slice(histories.recent_starts[query], histories.offsets[query + 1])
        baskets = group_baskets(
            histories.item[recent], histories.time[recent], histories.weight[recent]
        )
        found = slice(retrieved.offsets[query], retrieved.offsets[query + 1])
        known, own_count = _list_known_items(baskets.item, retrieved.row[found])
        viewpoint = _find_viewpoint(graph, user_keys[query], timestamps[query])
        rows, sums, indices = sum_path_votes(
            known, baskets, context_values[query], viewpoint, graph, weights
        )
        maxima, selected = _select_unseen(
            rows, sums, own_count, is_listable, indices[own_count:], retrieved.logit[found]
        )
        logits = _compute_logits(items, vectors, query, rows, selected)
        top_logit = -12.0
        for slot, index in enumerate(selected):
            inputs.row[query, slot], top_logit = rows[index], max(top_logit, logits[slot])
        features = inputs.candidate_features[query]
        _fill_candidates(features, selected, logits, rows, sums, maxima, top_logit, items)

        if with_repeats:
            own, logits = _select_own(items, vectors, query, rows, own_count, pairs)
            features = features[UNSEEN_CANDIDATES:]
            _fill_candidates(features, own, logits, rows, sums, maxima, top_logit, items)
            for slot, index in enumerate(own):
                inputs.row[query, UNSEEN_CANDIDATES + slot] = rows[index]
                features[slot, Candidate.IS_REPEAT.value] = 1

        summary = inputs.query_features[query]
        for column in range(CONTEXT_WIDTH):
            summary[column] = context_features[query, column]
        for column in range(PATH_WIDTH):
            summary[CONTEXT_WIDTH + column] = np.log(maxima[column] + 0.01) / 3
        summary[-1] = min(top_logit, 2) / 2 + 2
    return inputs


@kernel
def _list_known_items(history: Ints, retrieved: Ints) -> tuple[Ints, int]:
    """Return the distinct items of `history` and then all of `retrieved`, and the first count."""
    known = np.empty(len(history) + len(retrieved), np.int64)
    for index, row in enumerate(history):
        known[index] = row
    own_count = deduplicate_keys(known[: len(history)])
    for index, row in enumerate(retrieved):
        known[own_count + index] = row
    return known[: own_count + len(retrieved)], own_count


@kernel
def _find_viewpoint(graph: EventGraph, user_key: int, timestamp: int) -> Viewpoint:
    cutoff, times = timestamp if graph.is_replay else END_OF_TIME, graph.sorted_times
    reference = max(0, int(np.searchsorted(times, cutoff - 1, "right")) - _REFERENCE_EDGE)
    user = binary_search(graph.user_keys, 0, len(graph.user_keys), user_key)
    return Viewpoint(user, cutoff, times[reference] if len(times) else 0)


@kernel
def _select_unseen(
    rows: Ints, sums: Floats, own_count: int, is_listable: Mask, found: Ints, found_logits: Floats
) -> tuple[Floats, Ints]:
    """Return each path's highest sum among the unseen items, and the best of them as indices."""
    maxima, scales = np.zeros(PATH_WIDTH, np.float32), np.empty(PATH_WIDTH, np.float32)
    priority = np.full(len(rows), -np.inf, np.float32)
    for index in range(own_count, len(rows)):
        if is_listable[rows[index]]:
            for column in range(PATH_WIDTH):
                maxima[column] = max(maxima[column], sums[index, column])
    for column in range(PATH_WIDTH):
        scales[column] = 1 / (maxima[column] + 1e-9)
    for index in range(own_count, len(rows)):
        total = np.float32(0)
        for column in range(PATH_WIDTH):
            total += sums[index, column] * scales[column]
        if total > 0 and is_listable[rows[index]]:
            priority[index] = total
    by_paths = select_largest(priority, PATH_CANDIDATES)

    priority.fill(-np.inf)
    for entry, index in enumerate(found):
        if index >= own_count:
            priority[index] = found_logits[entry]
    for index in by_paths:
        priority[index] = -np.inf
    return maxima, np.concatenate((by_paths, select_largest(priority, SEARCH_CANDIDATES)))


@kernel
def _select_own(
    items: ItemMatrices, vectors: Floats, query: int, rows: Ints, own_count: int, pairs: ItemLogits
) -> tuple[Ints, Floats]:
    """Return the indices of the best own items, and their logits with the pair logits."""
    logits = _compute_logits(items, vectors, query, rows, np.arange(own_count))
    for index in range(own_count):
        pair = binary_search(pairs.row, pairs.offsets[query], pairs.offsets[query + 1], rows[index])
        logits[index] += pairs.logit[pair] if pair != NOT_FOUND else 0
    selected = select_largest(logits, OWN_CANDIDATES)
    return selected, logits[selected]


@kernel
def _compute_logits(
    items: ItemMatrices, vectors: Floats, query: int, rows: Ints, selected: Ints
) -> Floats:
    pair_query, pair_row = np.empty(len(selected), np.int64), np.empty(len(selected), np.int64)
    for slot, index in enumerate(selected):
        pair_query[slot], pair_row[slot] = query, rows[index]
    return compute_inner_products(items, vectors, pair_query, pair_row)


@kernel
def _fill_candidates(
    features: Floats,
    selected: Ints,
    logits: Floats,
    rows: Ints,
    sums: Floats,
    maxima: Floats,
    top_logit: float,
    items: ItemMatrices,
) -> None:
    floor, popularity = np.float32(0.02), items.popularity
    for slot, index in enumerate(selected):
        for path in range(PATH_WIDTH):
            share = sums[index, path] / (maxima[path] + np.float32(1e-6))
            if share > 0:  # A path that does not reach the item leaves the feature at 0.
                features[slot, _FIRST_PATH_COLUMN + path] = np.log1p(min(share, 10) / floor) / 2
        features[slot, Candidate.LOGIT.value] = min(max(logits[slot] - top_logit, -12), 6) / 2 + 1.5
        for column, source in _SHARES:
            features[slot, column] = popularity[rows[index], source] / 2 + 3.5
