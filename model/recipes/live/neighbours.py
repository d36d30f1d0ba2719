"""The item-to-item graphs of `live`: each item's clusters of neighbours."""

from dataclasses import replace

import numpy as np
from scipy.sparse import csr_array, eye_array, vstack

from pgcn.model.data.baskets import Baskets
from pgcn.model.data.graphs import build_basket_item_graph, build_user_item_graph
from pgcn.model.data.paths import (
    compute_two_hop,
    get_edge_rows,
    keep_heaviest_edges,
    normalize_rows,
    replace_weights,
)
from pgcn.model.data.repeats import count_previous_baskets
from pgcn.model.data.snapshot import Arrays

EXPORTED_NEIGHBOUR_COUNT = 5
_MIN_BASKET_COUNT = 50
_BASKET_FAN_OUT = 16  # the maximum number of items that a path reaches through one basket


def has_multi_item_baskets(baskets: Baskets) -> bool:
    """Return whether enough baskets have several items to build the path through baskets."""
    return baskets.count_multi_item_baskets() >= _MIN_BASKET_COUNT


def build_item_paths(
    baskets: Baskets, max_neighbours: int, use_basket_path: bool
) -> dict[str, csr_array]:
    """Build the transition matrix of each path from item to item: through Gᴿ, and along Gᴵ."""
    entries = baskets.basket_items
    interactions, basket_items = build_user_item_graph(entries), build_basket_item_graph(baskets)
    # The first hop counts users: an event's weight is ignored, and each repeat adds less.
    item_users = replace_weights(interactions, np.ones(interactions.nnz)).T
    discounted = replace(entries, weight=1 / (1 + count_previous_baskets(baskets)))
    first_hop = build_basket_item_graph(replace(baskets, basket_items=discounted))
    # Without damping, the most popular items would be every item's neighbours.
    damping = np.bincount(interactions.indices, minlength=basket_items.shape[1]).clip(1) ** -0.5
    earlier = np.flatnonzero(baskets.ages > 0)
    paths = {"users": compute_two_hop(item_users, interactions, max_neighbours, damping)}
    for name, source, target in ("next", earlier, earlier + 1), ("previous", earlier + 1, earlier):
        paths[name] = compute_two_hop(
            first_hop[source].T, basket_items[target], max_neighbours, fan_out=_BASKET_FAN_OUT
        )
    if use_basket_path:
        paths["together"] = compute_two_hop(
            first_hop.T, basket_items, max_neighbours, damping, 3 * _BASKET_FAN_OUT
        )
    return paths


def stack_clusters(paths: dict[str, csr_array], features: csr_array) -> csr_array:
    """Stack α of every cluster. Each item has consecutive rows, of which the first selects itself.

    The columns are the vertices that have an embedding: the items, then the features.
    """
    item_count, feature_count = features.shape
    shape = item_count, item_count + feature_count
    blocks = [
        csr_array((block.data, block.indices, block.indptr), shape=shape)
        for block in (eye_array(item_count, dtype=np.float32, format="csr"), *paths.values())
    ]
    if feature_count:
        block = normalize_rows(features)
        blocks.append(
            csr_array((block.data, block.indices + item_count, block.indptr), shape=shape)
        )
    by_item = np.arange(len(blocks) * item_count).reshape(len(blocks), -1).T.ravel()
    return csr_array(vstack(blocks, format="csr")[by_item])


def export_top_neighbours(paths: dict[str, csr_array]) -> Arrays:
    """Return each item's heaviest neighbours on each path, in order, padded with row -1."""
    arrays: Arrays = {}
    for name, path in paths.items():
        path = keep_heaviest_edges(path, EXPORTED_NEIGHBOUR_COUNT)
        item = get_edge_rows(path)
        order = np.lexsort((-path.data, item))
        cells = item, np.arange(path.nnz) - path.indptr[item]
        rows = np.full((path.shape[0], EXPORTED_NEIGHBOUR_COUNT), -1, np.int32)
        weights = np.zeros(rows.shape, np.float32)
        rows[cells], weights[cells] = path.indices[order], path.data[order]
        arrays |= {f"{name}/rows": rows, f"{name}/weights": weights}
    return arrays
