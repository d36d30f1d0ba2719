"""The three graphs (Definitions 3 to 5). A bipartite graph is given as its one non-zero block."""

import numpy as np
from scipy.sparse import csr_array

from pgcn.model.arrays import Floats, Ints, find_sorted
from pgcn.model.data.baskets import Baskets
from pgcn.model.data.sequences import NO_SUBSEQUENCE, Sequences


def build_user_item_graph(sequences: Sequences) -> csr_array:
    """Gᴿ, users × items: the summed weight of a user's events on an item."""
    shape = sequences.user_count, sequences.item_count
    return _build_graph(sequences.user, sequences.item, sequences.weight, shape)


def build_basket_item_graph(baskets: Baskets) -> csr_array:
    """Baskets × items. Through it, Gᴵ links a basket's items to each other and to the next's."""
    entries = baskets.basket_items
    return _build_graph(
        baskets.basket_index, entries.item, entries.weight, (len(baskets), entries.item_count)
    )


def build_item_item_graph(sequences: Sequences) -> csr_array:
    """Gᴵ, items × items: how often two different items are adjacent, in either order."""
    transitions = build_transition_graph(sequences)
    return csr_array(transitions + transitions.T)


def build_transition_graph(sequences: Sequences) -> csr_array:
    """Gᴵ with an edge from each item to the next, at the geometric mean of the events' weights."""
    user, item, weight = sequences.user, sequences.item, sequences.weight
    first = np.flatnonzero((user[:-1] == user[1:]) & (item[:-1] != item[1:]))
    weights = np.sqrt(weight[first] * weight[first + 1])
    return _build_graph(item[first], item[first + 1], weights, (sequences.item_count,) * 2)


def build_user_subsequence_graph(sequences: Sequences, n: int, keys: Ints) -> csr_array:
    """Gᵁ, users × the n-item subsequences with these keys: how often a user has each."""
    columns = find_sorted(keys, sequences.subsequences(n))
    kept = columns < len(keys)
    shape = sequences.user_count, len(keys)
    return _build_graph(sequences.user[kept], columns[kept], np.ones(kept.sum()), shape)


def find_frequent_subsequences(
    sequences: Sequences, n: int, min_count: int, limit: int | None = None
) -> Ints:
    """The subsequence vertices: the keys of the `limit` most frequent, ascending."""
    return find_frequent_keys(sequences.subsequences(n), min_count, limit)


def find_frequent_keys(subsequences: Ints, min_count: int, limit: int | None) -> Ints:
    """Return the `limit` most frequent keys that occur at least `min_count` times, ascending."""
    keys, counts = np.unique(subsequences, return_counts=True)
    frequent = np.flatnonzero((counts >= min_count) & (keys != NO_SUBSEQUENCE))
    kept: Ints = keys[frequent[np.argsort(-counts[frequent], kind="stable")[:limit]]]
    return np.sort(kept)


def deduplicate_by_user(user: Ints, subsequences: Ints) -> Ints:
    """Return each key of `subsequences` once for each user who has it. `user` ascends."""
    order = subsequences.argsort(kind="stable")
    keys, is_first = subsequences[order], np.ones(len(order), bool)
    is_first[1:] = (np.diff(keys) != 0) | (np.diff(user[order]) != 0)
    return keys[is_first]


def _build_graph(rows: Ints, columns: Ints, weights: Floats, shape: tuple[int, ...]) -> csr_array:
    edges = rows.astype(np.int32, copy=False), columns.astype(np.int32, copy=False)
    return csr_array((weights.astype(np.float32, copy=False), edges), shape=shape)
