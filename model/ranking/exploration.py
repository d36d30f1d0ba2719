"""`explore`: the items on trial that each list may show. `rerankers.py` gives them positions."""

import numpy as np

from pgcn.model.arrays import NOT_FOUND, Floats, Ints, Mask, binary_search, dot_product, sort_keys
from pgcn.model.data.dataset import DAY
from pgcn.model.data.vocabulary import hash_ids
from pgcn.model.features.item_vectors import ItemMatrices, get_learned_columns
from pgcn.model.jit import kernel
from pgcn.model.ranking.queries import QueryBatch
from pgcn.model.top_k import pack_rank_key, unpack_rank_key

_SHORTLIST_SIZE = 32  # beyond `explore`
# Against the logarithm of an item's confidence bound: the weight of its fit to the query, and the
# range of the noise that spreads the users over similar items until the next totals arrive.
_RELEVANCE_WEIGHT, _NOISE_RANGE = 0.1, 0.5
_NO_BOOSTS = np.zeros(0, np.float32)


def rank_trial_items(queries: QueryBatch) -> list[Ints]:
    """Return, for each query, the rows of the most promising items on trial, best first.

    The noise depends on the user and the day alone, so that all pages of a list agree.
    """
    request, context = queries.request, queries.context
    store, day = context.item_store, context.timestamps[0] // DAY
    seeds = hash_ids([f"{user_id} {request.item} {day}" for user_id in context.user_ids])
    rows, counts = _rank_shortlists(
        *store.trial_items,
        _SHORTLIST_SIZE + request.explore,
        queries.eligible.mask,
        *queries.excluded,
        queries.requested_exclusions,
        queries.encoding.vectors,
        queries.items.matrices,
        queries.items.direction_width,
        queries.boosts.by_row if queries.boosts else _NO_BOOSTS,
        queries.log_odds_per_logit,
        seeds,
        store.index.hashes,
    )
    return [ranked[:count] for ranked, count in zip(rows, counts.tolist(), strict=True)]


@kernel
def _rank_shortlists(
    trial_rows: Ints,
    bounds: Floats,
    size: int,
    is_eligible: Mask,
    excluded_offsets: Ints,
    excluded: Ints,
    requested: Ints,
    vectors: Floats,
    items: ItemMatrices,
    direction_width: int,
    boosts: Floats,
    log_odds_per_logit: float,
    seeds: Ints,
    item_hashes: Ints,
) -> tuple[Ints, Ints]:
    """Rank the first `size` of `trial_rows` that each query may list. Returns rows and counts."""
    keys, counts = np.zeros((len(seeds), size), np.int64), np.zeros(len(seeds), np.int64)
    for query in range(len(seeds)):
        start, end, count = excluded_offsets[query], excluded_offsets[query + 1], 0
        for index in range(len(trial_rows)):
            row = trial_rows[index]
            if (
                not is_eligible[row]
                or binary_search(excluded, start, end, row) != NOT_FOUND
                or binary_search(requested, 0, len(requested), row) != NOT_FOUND
            ):
                continue
            direction = get_learned_columns(items, row)[:direction_width]
            logit = _RELEVANCE_WEIGHT * dot_product(direction, vectors[query])
            logit += boosts[row] if len(boosts) else 0
            mixed = (seeds[query] | np.uint64(1)) * np.uint64(item_hashes[row])
            noise = (mixed >> np.uint64(40)) / 2**24
            priority = np.log(bounds[index]) + log_odds_per_logit * logit + _NOISE_RANGE * noise
            keys[query, count] = pack_rank_key(0, float(priority), row)
            count += 1
            if count == size:
                break
        sort_keys(keys[query, :count])
        for index in range(count):
            keys[query, index] = unpack_rank_key(keys[query, index])[2]
        counts[query] = count
    return keys, counts
