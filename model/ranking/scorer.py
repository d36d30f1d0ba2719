"""The scoring stage: add pair logits to the sources' candidates, and sort each query's list."""

import numpy as np

from pgcn.model.arrays import NOT_FOUND, Floats, Ints, Mask, binary_search, is_in_sorted, sort_keys
from pgcn.model.features.item_vectors import ItemVectors, compute_inner_products
from pgcn.model.jit import kernel
from pgcn.model.ranking.candidates import Candidates, Search, Tier
from pgcn.model.ranking.encoder import NO_PAIR_LOGITS, UserEncoding
from pgcn.model.ranking.queries import QueryBatch
from pgcn.model.top_k import pack_rank_key, unpack_rank_key


def score_candidates(queries: QueryBatch, search: Search, candidates: Candidates) -> Candidates:
    """Return distinct candidates with their final logits, by query and best first."""
    pairs, logits = queries.encoding.pair_logits or NO_PAIR_LOGITS
    pair_tier = int(Tier.COOCCURRING if _has_reliable_cooccurrence(queries) else Tier.UNASSIGNED)
    return Candidates(
        *_merge_candidates(*candidates, *pairs, logits, pair_tier, search.covers_scored)
    )


def _has_reliable_cooccurrence(queries: QueryBatch) -> bool:
    """Return whether the request's basket is one item, and that item was in enough baskets."""
    if len(set(queries.request.basket)) != 1:
        return False
    store = queries.context.item_store
    rows = store.index.get_rows(queries.request.basket[:1])
    return bool(is_in_sorted(store.model.encoder.reliable_cooccurrence_rows, rows)[0])


def score_items(encoding: UserEncoding, items: ItemVectors, query: Ints, row: Ints) -> Floats:
    """Return the logit that the list of `query[n]` gives the item `row[n]`, without boosts."""
    pairs, pair_logits = encoding.pair_logits or NO_PAIR_LOGITS
    query, row = query.astype(np.int64), row.astype(np.int64)
    logits = compute_inner_products(items.matrices, encoding.vectors, query, row)
    _add_pair_logits(query, row, logits, *pairs, pair_logits)
    return logits


@kernel
def compute_probability(logit: float) -> float:
    """Return σ(logit), in double precision."""
    return float(1 / (1 + np.exp(-np.float64(logit))))


@kernel
def compute_score(logit: float, is_cosine: bool) -> float:
    """Return the `score` of an item. The logit of a similar item is its cosine."""
    return float(min(max(logit, -1), 1)) if is_cosine else compute_probability(logit)


@kernel
def _find_pair(pair_offsets: Ints, pair_items: Ints, query: int, row: int) -> int:
    if not len(pair_items):
        return NOT_FOUND
    return binary_search(pair_items, pair_offsets[query], pair_offsets[query + 1], row)


@kernel
def _add_pair_logits(
    query: Ints,
    row: Ints,
    logits: Floats,
    pair_offsets: Ints,
    pair_items: Ints,
    pair_logits: Floats,
) -> None:
    for index in range(len(row)):
        pair = _find_pair(pair_offsets, pair_items, query[index], row[index])
        if pair != NOT_FOUND:
            logits[index] += pair_logits[pair]


@kernel
def _merge_candidates(
    query: Ints,
    row: Ints,
    logit: Floats,
    tier: Ints,
    pair_offsets: Ints,
    pair_items: Ints,
    pair_logits: Floats,
    pair_tier: int,
    covers_scored: Mask,
) -> tuple[Ints, Ints, Floats, Ints]:
    """An item whose pair logit moves it below all that search retrieved is dropped.

    Unretrieved items might precede it, so it has to wait for a deeper search.
    """
    query_count = len(covers_scored)
    # By query and tier: the lowest retrieved logit, down to which that tier has no gaps.
    thresholds = np.full((query_count, Tier.EXACT + 1), np.inf, np.float32)
    starts = np.zeros(query_count + 1, np.int64)
    for index in range(len(row)):
        starts[query[index] + 1] += 1
        if tier[index] <= Tier.EXACT:
            lowest = min(thresholds[query[index], tier[index]], logit[index])
            thresholds[query[index], tier[index]] = lowest
    for index in range(query_count):
        starts[index + 1] += starts[index]
        if covers_scored[index]:
            thresholds[index, Tier.EXACT.value] = -np.inf

    keys, ends = np.empty(len(row), np.int64), starts.copy()
    for index in range(len(row)):
        final_tier, final_logit = int(tier[index]), logit[index]
        pair = _find_pair(pair_offsets, pair_items, query[index], row[index])
        if pair != NOT_FOUND and final_tier != Tier.FALLBACK:
            final_tier, final_logit = pair_tier, final_logit + pair_logits[pair]
        if final_tier == Tier.UNASSIGNED:
            for searched in range(Tier.EXACT.value, -1, -1):
                if final_logit >= thresholds[query[index], searched]:
                    final_tier = searched
        if final_tier != Tier.UNASSIGNED:
            keys[ends[query[index]]] = pack_rank_key(final_tier, final_logit, row[index])
            ends[query[index]] += 1

    merged = Candidates(
        np.empty_like(query), np.empty_like(row), np.empty_like(logit), np.empty_like(tier)
    )
    count = 0
    for index in range(query_count):
        sort_keys(keys[starts[index] : ends[index]])
        listed = {np.int64(-1)}
        for key in keys[starts[index] : ends[index]]:
            merged.tier[count], merged.logit[count], merged.row[count] = unpack_rank_key(key)
            if merged.row[count] not in listed:
                listed.add(merged.row[count])
                merged.query[count] = index
                count += 1
    return merged.query[:count], merged.row[:count], merged.logit[:count], merged.tier[:count]
