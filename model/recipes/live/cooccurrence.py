"""The items that share baskets, with each user's weight in each pair bounded."""

import numpy as np

from pgcn.model.arrays import Floats, Ints, sort_keys
from pgcn.model.data.baskets import Baskets
from pgcn.model.data.graphs import build_basket_item_graph
from pgcn.model.data.paths import FAN_OUT, keep_heaviest_edges
from pgcn.model.data.snapshot import Arrays
from pgcn.model.jit import kernel

MAX_COOCCURRING_ITEMS = 50
_HALF_LIFE_SHARE = 0.1  # A basket's weight halves with each such share of newer baskets.
_MIN_RECENCY = 0.03
_PRIOR_BASKETS = 3  # The shares of an item with few baskets shrink toward 0.
_MAX_BASKETS_PER_USER = 3  # A user adds to a pair at most what this many baskets of two would.
_FEW_USERS = 10
_MIN_RELIABLE_BASKETS = 15  # With fewer, most of an item's pairs are chance.


def compute_cooccurrence(baskets: Baskets) -> Arrays:
    """Return CSR arrays of the items that most often share a basket, weighted by recency.

    `"reliable_items"` has the ascending rows of the items with enough baskets to rank by them.
    """
    entries, selected = baskets.basket_items, np.flatnonzero(baskets.sizes > 1)
    ages = np.argsort(np.argsort(-baskets.time[selected], kind="stable"))
    recency = 0.5 ** (ages / (1 + _HALF_LIFE_SHARE * len(selected))) + _MIN_RECENCY
    basket_items = build_basket_item_graph(baskets)[selected]
    basket_items.data[:] = 1
    outbound, inbound = basket_items.T.tocsr(), keep_heaviest_edges(basket_items, FAN_OUT)
    in_baskets = entries.take(baskets.sizes[baskets.basket_index] > 1)
    # If few of an item's many users have baskets, one user's edge would have no competition.
    needs_two_users = (in_baskets.count_item_users() <= _FEW_USERS) & (
        entries.count_item_users() > _FEW_USERS
    )
    starts, items, shares = _sum_pair_weights(
        (outbound.indptr, outbound.indices),
        (inbound.indptr, inbound.indices),
        baskets.user[selected],
        recency / np.sqrt(baskets.sizes[selected]),
        recency * (_MAX_BASKETS_PER_USER / np.sqrt(2)),
        np.where(needs_two_users, 2, 1),
    )
    support = recency @ basket_items
    shares *= np.repeat(support / (support + _PRIOR_BASKETS), np.diff(starts))
    reliable_items = np.flatnonzero(entries.count_item_events() >= _MIN_RELIABLE_BASKETS)
    return {"starts": starts, "items": items, "shares": shares, "reliable_items": reliable_items}


@kernel
def _sum_pair_weights(
    item_baskets: tuple[Ints, Ints],
    basket_items: tuple[Ints, Ints],
    basket_user: Ints,
    basket_weight: Floats,
    basket_limit: Floats,
    min_user_counts: Ints,
) -> tuple[Ints, Ints, Floats]:
    """Return the CSR arrays of each item's heaviest pairs, normalized to a sum of 1.

    `item_baskets` and `basket_items` are CSR offsets and indices. `basket_user` ascends.
    A user adds to a pair at most the highest `basket_limit` of their baskets with that pair.
    """
    item_count = len(min_user_counts)
    capacity = min(item_count, len(item_baskets[1])) * MAX_COOCCURRING_ITEMS
    starts, keys = np.zeros(item_count + 1, np.int64), np.empty(item_count, np.int64)
    items, shares = np.empty(capacity, np.int32), np.empty(capacity, np.float32)
    # By the other item of the pair. The last three are about the latest user who had the pair.
    totals, user_counts = np.zeros(item_count), np.zeros(item_count, np.int64)
    users, sums, maxima = np.full(item_count, -1), np.zeros(item_count), np.zeros(item_count)
    for item in range(item_count):
        pair_count = 0
        for basket in item_baskets[1][item_baskets[0][item] : item_baskets[0][item + 1]]:
            user, weight = basket_user[basket], basket_weight[basket]
            for other in basket_items[1][basket_items[0][basket] : basket_items[0][basket + 1]]:
                if other == item:
                    continue
                if not user_counts[other]:
                    keys[pair_count] = other
                    pair_count += 1
                if users[other] != user:
                    users[other], sums[other], maxima[other] = user, 0, 0
                    user_counts[other] += 1
                maxima[other] = max(maxima[other], basket_limit[basket])
                added = min(weight, maxima[other] - sums[other])
                sums[other] += added
                totals[other] += added

        edge_count = 0
        for other in keys[:pair_count]:
            if user_counts[other] >= min_user_counts[item]:
                # The bits of a positive float sort as the float does.
                keys[edge_count] = -np.int64(np.float32(totals[other]).view(np.int32)) << 32 | other
                edge_count += 1
            totals[other], user_counts[other], users[other] = 0, 0, -1
        sort_keys(keys[:edge_count])
        start, total = starts[item], 0.0
        starts[item + 1] = start + min(edge_count, MAX_COOCCURRING_ITEMS)
        for edge in range(start, starts[item + 1]):
            items[edge] = keys[edge - start] & 0xFFFFFFFF
            shares[edge] = np.int32(-(keys[edge - start] >> 32)).view(np.float32)
            total += shares[edge]
        for edge in range(start, starts[item + 1]):
            shares[edge] /= total
    return starts, items[: starts[-1]], shares[: starts[-1]]
