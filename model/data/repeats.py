"""Bounds on how often one user's repeats of an item count in training."""

import numpy as np
from scipy.sparse import csr_array

from pgcn.model.arrays import Floats, Ints, is_in_sorted, pack_pairs, unpack_pairs
from pgcn.model.data.baskets import Baskets
from pgcn.model.data.paths import get_edge_rows
from pgcn.model.data.sequences import Sequences, has_transitions
from pgcn.model.jit import kernel

_MIN_LIMIT = 2  # baskets of one user, however few users the item has
_OUTLIER_MULTIPLE = 10  # of an item's limit


def drop_outliers(baskets: Baskets) -> Baskets:
    """Drop all of a user's events on an item if they exceed its limit by _OUTLIER_MULTIPLE times.

    Such events come from a script, and even a few of them can decide an item with few users. A
    basket counts as 1 / √(its other items), so a script gains little by padding its orders.
    Nothing is dropped if no transition would be left to train on.
    """
    sequences = baskets.basket_items
    graph, limits = _compute_limits(sequences, np.sqrt(_compute_pair_shares(baskets)))
    is_outlier = graph.data > _OUTLIER_MULTIPLE * limits[get_edge_rows(graph)]
    keys = pack_pairs(get_edge_rows(graph)[is_outlier], graph.indices[is_outlier])
    if not len(keys):
        return baskets
    kept = sequences.take(~is_in_sorted(keys, pack_pairs(sequences.item, sequences.user)))
    return Baskets.from_sequences(kept) if has_transitions(kept) else baskets


def limit_repeats(baskets: Baskets) -> Baskets:
    """Keep an item in no more baskets of its most active user than its next user has.

    The limit is at least √(the item's user count), so where many users repeat, little is dropped.
    A basket counts as 1 / its other items, which bounds the user's share of every pair and keeps
    a household's regular items.
    The events are dropped because the optimizer normalizes gradients by item, which would undo
    a lower weight. The first are kept, so that held-out events never displace earlier ones.
    """
    sequences, weights = baskets.basket_items, _compute_pair_shares(baskets)
    _, limits = _compute_limits(sequences, weights)
    is_kept = count_previous_baskets(baskets, weights) < limits[sequences.item]
    return baskets if is_kept.all() else Baskets.from_sequences(sequences.take(is_kept))


def _compute_pair_shares(baskets: Baskets) -> Floats:
    """Return for each entry 1 / the other items of its basket, or 1 for a click."""
    shares: Floats = (1 / (baskets.sizes - 1).clip(1)).astype(np.float32)
    return shares[baskets.basket_index]


def _compute_limits(sequences: Sequences, weights: Floats) -> tuple[csr_array, Ints]:
    """Return the sums of `weights` by item and user, and each item's limit on such a sum."""
    graph = csr_array(
        (weights, (sequences.item, sequences.user)),
        shape=(sequences.item_count, sequences.user_count),
    )
    user_counts = np.diff(graph.indptr)
    # Sorted by item and then by sum, an item's second most active user is next to last.
    keys = pack_pairs(get_edge_rows(graph), np.ceil(graph.data).astype(np.int64))
    sums = unpack_pairs(np.sort(keys))[1]
    second_highest = sums.take(graph.indptr[1:] - 2, mode="clip") * (user_counts > 1)
    limits = np.maximum(second_highest, np.sqrt(user_counts).astype(int)).clip(_MIN_LIMIT)
    return graph, limits


def count_previous_baskets(baskets: Baskets, weights: Floats | None = None) -> Floats:
    """Return for each entry how many of its user's earlier baskets have its item.

    Args:
        weights: How much each entry counts, if not 1.
    """
    entries = baskets.basket_items
    weights = np.ones(len(entries), np.float32) if weights is None else weights
    item = entries.item.astype(np.int32, copy=False)
    return _sum_previous_weights(entries.starts, item, weights, entries.item_count)


@kernel
def _sum_previous_weights(starts: Ints, item: Ints, weights: Floats, item_count: int) -> Floats:
    sums, last_entry = np.zeros(len(item), np.float32), np.full(item_count, -1)
    for user in range(len(starts) - 1):
        for entry in range(starts[user], starts[user + 1]):
            previous = last_entry[item[entry]]
            if previous >= starts[user]:
                sums[entry] = sums[previous] + weights[previous]
            last_entry[item[entry]] = entry
    return sums
