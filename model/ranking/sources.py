"""Candidate sources. Each returns items with the logit hᵤᵀhᵢ + boost, in any order.

To add a source, write a `CandidateSource` and append it to SOURCES.
"""

from collections.abc import Callable

import numpy as np

from pgcn.model.arrays import Floats, Ints, pack_pairs
from pgcn.model.data.event_types import EventCategory
from pgcn.model.data.histories import ItemSets
from pgcn.model.data.vocabulary import UNKNOWN
from pgcn.model.features.item_vectors import compute_inner_products
from pgcn.model.ranking.ann_search import NARROW_SHARE, retrieve_approximate
from pgcn.model.ranking.candidates import Candidates, Search, Tier
from pgcn.model.ranking.eligibility import EligibleItems
from pgcn.model.ranking.queries import QueryBatch
from pgcn.model.ranking.requests import RecommendationRequest
from pgcn.model.top_k import ALL_ROWS, select_top_k

CandidateSource = Callable[[QueryBatch, Search], Candidates | None]

_MAX_SCORES_PER_BLOCK, _MAX_QUERIES_PER_BLOCK = 1 << 21, 64


def retrieve_by_vector(queries: QueryBatch, search: Search) -> Candidates:
    """The best items by inner product: from the ANN index, from exact search, or from both."""
    if search.retrieved:
        return search.retrieved
    parts = retrieve_approximate(queries, search), retrieve_exact(queries, search)
    return Candidates.concatenate([part for part in parts if part])


def retrieve_exact(queries: QueryBatch, search: Search) -> Candidates | None:
    """The best items by inner product, from all of `search.exact`."""
    eligible, items = search.exact, queries.items
    if eligible is None or not eligible.size:
        return None
    rows = eligible.rows if eligible.size < NARROW_SHARE * len(items) else ALL_ROWS
    score_count = len(rows) or len(items)
    block_size = min(max(1, _MAX_SCORES_PER_BLOCK // score_count), _MAX_QUERIES_PER_BLOCK)
    parts = []
    for start in range(0, len(search.query_indices), block_size):
        indices = search.query_indices[start : start + block_size]
        vectors = queries.encoding.vectors[indices]
        scores = items.multiply_rows(vectors, rows) if len(rows) else items.multiply(vectors)
        if queries.boosts:
            scores += queries.boosts.by_row[rows if len(rows) else slice(UNKNOWN)]
        selected = select_top_k(scores, rows, eligible.mask, indices, search.depths)
        parts.append(Candidates.from_pairs(*selected, Tier.EXACT))
    return Candidates.concatenate(parts)


def retrieve_pair_items(queries: QueryBatch, search: Search) -> Candidates | None:
    """The items with pair logits: own items, those that co-occur with a basket, corrected ones."""
    if queries.encoding.pair_logits is None or search.scored is None:
        return None
    return _score_item_sets(
        queries, search, queries.encoding.pair_logits.pairs, search.scored, Tier.UNASSIGNED
    )


def retrieve_popular(queries: QueryBatch, search: Search) -> Candidates | None:
    """The most popular or the newest of the items with no score, once the others have run out."""
    if not search.fallback.size:
        return None
    indices = search.query_indices[search.covers_scored[search.query_indices]]
    if not len(indices):
        return None
    scores, deepest = _get_fallback_logits(queries), indices[[search.depths[indices].argmax()]]
    _, rows, logits = select_top_k(
        scores[None], ALL_ROWS, search.fallback.mask, deepest, search.depths
    )
    count = len(indices)
    return Candidates.from_pairs(
        indices.repeat(len(rows)), np.tile(rows, count), np.tile(logits, count), Tier.FALLBACK
    )


def retrieve_purchases(queries: QueryBatch, search: Search) -> Candidates:
    """All of the user's own purchases."""
    purchases = ItemSets.from_events(queries.purchases, np.ones(len(queries.purchases), bool))
    unscored = _score_item_sets(queries, search, purchases, search.fallback, Tier.FALLBACK)
    unscored.logit[:] = _get_fallback_logits(queries)[unscored.row]
    if search.scored is None:
        return unscored
    return Candidates.concatenate(
        [_score_item_sets(queries, search, purchases, search.scored, Tier.EXACT), unscored]
    )


def retrieve_views(queries: QueryBatch, search: Search) -> Candidates:
    """The items that the user has shown interest in, by default with the last one first."""
    events = queries.events
    is_view = queries.feedback.category == EventCategory.INTEREST
    views = np.flatnonzero(is_view & search.fallback.mask[events.item])[::-1]
    views = np.sort(views[np.unique(pack_pairs(events.user, events.item)[views], True)[1]])
    views = views[np.isin(events.user[views], search.query_indices)]
    query, row = events.user[views].astype(np.int64), events.item[views].astype(np.int64)
    if queries.request.by_popularity:
        return Candidates.from_pairs(query, row, _get_fallback_logits(queries)[row], Tier.FALLBACK)
    logit = -np.log(query.searchsorted(query, "right") - np.arange(len(query)), dtype=np.float32)
    if queries.boosts:
        logit += queries.boosts.by_row[row]
    return Candidates.from_pairs(query, row, logit, Tier.FALLBACK)


SOURCES: list[CandidateSource] = [
    retrieve_by_vector,
    retrieve_pair_items,
    retrieve_popular,
]


def get_sources(request: RecommendationRequest) -> list[CandidateSource]:
    """Return the sources of the request's kind of list."""
    if request.lists_own_items:
        return [retrieve_purchases if request.buy_again else retrieve_views]
    return SOURCES


def _score_item_sets(
    queries: QueryBatch, search: Search, sets: ItemSets, eligible: EligibleItems, tier: Tier
) -> Candidates:
    query: Ints = sets.user
    is_selected = eligible.mask[sets.item]
    if len(search.query_indices) < len(queries):
        is_selected &= np.isin(query, search.query_indices)
    query, row = query[is_selected], sets.item[is_selected]
    logit = compute_inner_products(queries.items.matrices, queries.encoding.vectors, query, row)
    if queries.boosts:
        logit += queries.boosts.by_row[row]
    return Candidates.from_pairs(query, row, logit, tier)


def _get_fallback_logits(queries: QueryBatch) -> Floats:
    store = queries.context.item_store
    logits = (
        store.recency_logits if queries.request.by_age else store.search_space.popularity_logits
    )
    return logits + queries.boosts.by_row[:UNKNOWN] if queries.boosts else logits
