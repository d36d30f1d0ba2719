"""The candidate source for large catalogs: the ANN index's shortlist, scored exactly."""

from math import log2

import numpy as np

from pgcn.model.arrays import Floats, Ints, Mask
from pgcn.model.features.item_vectors import ItemMatrices, compute_inner_products
from pgcn.model.jit import kernel
from pgcn.model.ranking.ann_index import AnnIndex
from pgcn.model.ranking.candidates import Candidates, Search, Tier
from pgcn.model.ranking.eligibility import EligibleItems
from pgcn.model.ranking.queries import QueryBatch

# Below this share of the catalog, it is quicker to score the eligible items alone.
NARROW_SHARE = 1 / 12
_QUERIES_PER_BLOCK = 64
_NO_BOOSTS = np.zeros(0, np.float32)


def get_ann_index(queries: QueryBatch, eligible: EligibleItems) -> AnnIndex | None:
    """Return the model's index, if it has one and it suits these queries and items."""
    space = queries.context.item_store.search_space
    is_suitable = (
        queries.items is space.vectors and eligible.size >= NARROW_SHARE * space.index.size
    )
    return space.model.ann_index if is_suitable else None


def retrieve_approximate(queries: QueryBatch, search: Search) -> Candidates | None:
    """The better half of the shortlist. The worse half has gaps, so it is left to exact search."""
    eligible, boosts = search.scored, queries.boosts
    if eligible is None or not (index := get_ann_index(queries, eligible)):
        return None
    stale_rows, stale_vectors = queries.context.item_store.search_space.exact_search_items
    # A filter lengthens the shortlist, so that it holds about as many eligible items.
    length = int(index.size * 2 ** (round(-2 * log2(eligible.size / len(queries.items))) / 2))
    parts = []
    for start in range(0, len(search.query_indices), _QUERIES_PER_BLOCK):
        indices = search.query_indices[start : start + _QUERIES_PER_BLOCK]
        vectors = queries.encoding.vectors.take(indices, 0)
        selected = _rescore_shortlists(
            indices,
            vectors,
            index.search(vectors, length),
            index.size,
            queries.items.matrices,
            stale_rows,
            vectors @ stale_vectors.T,
            eligible.mask,
            boosts.by_row if boosts else _NO_BOOSTS,
            boosts.max if boosts else 0.0,
        )
        parts.append(Candidates.from_pairs(*selected, Tier.APPROXIMATE))
    return Candidates.concatenate(parts)


@kernel
def _rescore_shortlists(
    queries: Ints,
    vectors: Floats,
    shortlists: Ints,
    max_count: int,
    items: ItemMatrices,
    stale_rows: Ints,
    stale_scores: Floats,
    is_eligible: Mask,
    boosts: Floats,
    max_boost: float,
) -> tuple[Ints, Ints, Floats]:
    """Score up to `max_count` eligible items of each shortlist, and keep those above its median.

    The index underrates `stale_rows`, so they are kept too where they reach the median.
    """
    capacity = len(queries) * (max_count + len(stale_rows))
    query, rows = np.empty(capacity, np.int64), np.empty(capacity, np.int64)
    logits, start = np.empty(capacity, np.float32), 0
    for index in range(len(queries)):
        end = start
        for row in shortlists[index]:
            if is_eligible[row] and end - start < max_count:
                query[end], rows[end] = index, row
                end += 1
        if end == start:
            continue
        products = compute_inner_products(items, vectors, query[start:end], rows[start:end])
        for entry, product in enumerate(products):
            logits[start + entry] = product
        middle = (end - start - 1) // 2
        # A boost may lift an item from beyond the shortlist by up to `max_boost`.
        threshold = np.partition(products, middle)[middle] + np.float32(max_boost)
        for column, row in enumerate(stale_rows):
            if stale_scores[index, column] + max_boost >= threshold and is_eligible[row]:
                rows[end], logits[end] = row, stale_scores[index, column]
                end += 1
        for entry in range(start, end):
            logit = logits[entry] + boosts[rows[entry]] if len(boosts) else logits[entry]
            if logit >= threshold:
                query[start], rows[start], logits[start] = queries[index], rows[entry], logit
                start += 1
    return query[:start], rows[:start], logits[:start]
