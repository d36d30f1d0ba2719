"""How deep to search for each query: at first, and again if its page is left short."""

from collections.abc import Iterator

import numpy as np

from pgcn.model.arrays import Ints, Mask
from pgcn.model.jit import kernel
from pgcn.model.ranking.ann_search import get_ann_index
from pgcn.model.ranking.candidates import Candidates, Search
from pgcn.model.ranking.eligibility import EligibleItems
from pgcn.model.ranking.queries import QueryBatch
from pgcn.model.ranking.rerankers import find_capped_items

_DEPTH_GROWTH = 4


def plan_searches(queries: QueryBatch) -> Iterator[Search]:
    """Group the queries by which items they rank, and choose their first depths."""
    request, encoding, eligible = queries.request, queries.encoding, queries.eligible
    space, is_pending = queries.context.item_store.search_space, np.ones(len(queries), bool)
    if search := queries.finished_search:
        yield search
        if len(search.query_indices) == len(queries):
            return
        is_pending[search.query_indices] = False
    # One past the page, with room for what the later stages may drop.
    depth = request.ranked_count * (_DEPTH_GROWTH if request.max_per else 1) + 1
    depth = eligible.size if request.lists_own_items else depth + len(queries.requested_exclusions)
    dropped = queries.excluded.offsets
    if encoding.pair_logits:
        dropped = dropped + encoding.pair_logits.pairs.offsets
    depths = _compute_depths(depth, dropped, queries.is_truncated, request.ranked_count)

    # Buying again scores all of the user's purchases, which no shortlist covers.
    page_end = space.index.size if request.buy_again else request.ranked_count
    if len(usable := (encoding.is_usable & is_pending).nonzero()[0]):
        is_scorable = space.has_direction if request.similar_to else space.is_scorable
        yield plan_search(queries, usable, depths, *eligible.partition(is_scorable), page_end)
    if len(usable) < len(queries):
        is_pending &= ~encoding.is_usable
        # Dislikes and pair logits reorder even a list of popular items.
        is_personal = encoding.vectors[:, : queries.items.direction_width].any(axis=1)
        if encoding.pair_logits:
            is_personal |= np.diff(encoding.pair_logits.pairs.offsets) > 0
        if len(personal := np.flatnonzero(is_personal & is_pending)):
            fallback = eligible.intersect(personal[:0])
            yield plan_search(queries, personal, depths, eligible, fallback, page_end)
        if len(popular := np.flatnonzero(~is_personal & is_pending)):
            yield Search(popular, depths, None, None, eligible)


def plan_search(
    queries: QueryBatch,
    indices: Ints,
    depths: Ints,
    scored: EligibleItems,
    fallback: EligibleItems,
    page_end: int,
) -> Search:
    """Use the ANN index alone if its shortlist reaches `page_end`. The rest is as in `Search`."""
    index = get_ann_index(queries, scored)
    fits_shortlist = index and page_end <= index.size // 2
    return Search(indices, depths, scored, None if fits_shortlist else scored, fallback)


def plan_retries(
    queries: QueryBatch, search: Search, pending: Ints, candidates: Candidates
) -> Iterator[Search]:
    """Search deeper for the `pending` queries, skipping the items that cannot be listed."""
    request, context, depths = queries.request, queries.context, search.depths * _DEPTH_GROWTH
    exact = search.exact or search.scored
    reads_seen = queries.is_truncated[pending] & request.excludes_seen
    is_narrowed = reads_seen | bool(request.max_per)
    if not is_narrowed.all():
        yield Search(pending[~is_narrowed], depths, search.scored, exact, search.fallback)
    for query, is_reading in zip(
        pending[is_narrowed].tolist(), reads_seen[is_narrowed], strict=True
    ):
        is_dropped: Mask = find_capped_items(
            queries, query, candidates.take(candidates.get_slice(query))
        )
        if is_reading:
            user_id, index = context.user_ids[query], context.item_store.index
            is_dropped[context.data_source.read_seen_items(user_id, context.seen_types, index)] = (
                True
            )
        narrowed = exact and EligibleItems(exact.mask & ~is_dropped)
        fallback = EligibleItems(search.fallback.mask & ~is_dropped)
        yield Search(np.array([query]), depths, search.scored, narrowed, fallback)


@kernel
def _compute_depths(depth: int, dropped_offsets: Ints, is_truncated: Mask, page_end: int) -> Ints:
    depths = np.empty(len(is_truncated), np.int64)
    for query in range(len(depths)):
        dropped_count = dropped_offsets[query + 1] - dropped_offsets[query]
        depths[query] = depth + dropped_count + (page_end if is_truncated[query] else 0)
    return depths
