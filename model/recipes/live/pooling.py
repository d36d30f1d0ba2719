"""The input of the user layer at request time: recent baskets, pooled at each decay."""

from typing import NamedTuple

import numpy as np

from pgcn.model.arrays import NOT_FOUND, Floats, Ints, binary_search, make_readonly
from pgcn.model.data.baskets import UserBaskets, get_subsequence_key
from pgcn.model.features.item_vectors import ItemMatrices, get_learned_columns
from pgcn.model.jit import kernel
from pgcn.model.recipes.live.user_layer import INPUT_SCALE, WIDTH, WINDOW


class PoolingWeights(NamedTuple):
    subsequence_keys: Ints  # ascending
    subsequence_embeddings: Floats  # a row for each key, and then one for no subsequence
    decay_by_age: Floats  # (WINDOW, decay_count)


def build_pooling_weights(keys: Ints, embeddings: Floats, decays: Floats) -> PoolingWeights:
    """Tabulate each of `decays` to the power of a basket's age."""
    decay_by_age = decays ** np.arange(WINDOW, dtype=np.float32)[:, None]
    decay_by_age[decay_by_age < 1e-12] = 0
    return PoolingWeights(*map(make_readonly, (keys, embeddings, decay_by_age)))


@kernel
def pool_baskets(
    pooled: Floats, baskets: UserBaskets, items: ItemMatrices, weights: PoolingWeights
) -> None:
    """Set z = Σ rᵃᵍᵉ w x / √(Σ rᵃᵍᵉ w²) for each decay r, over one user's last WINDOW baskets.

    x is an item's direction, plus the embedding of the subsequence that ends at it.

    Args:
        pooled: Zeros of shape (decay_count, WIDTH), which receive z.
    """
    keys, embeddings, decay_by_age = weights
    basket_count, squares = len(baskets.time), np.zeros(len(pooled), np.float32)
    for basket in range(max(0, basket_count - WINDOW), basket_count):
        subsequence = NOT_FOUND
        if basket:
            key = get_subsequence_key(baskets.starts, baskets.item, basket, len(items.trained))
            subsequence = binary_search(keys, 0, len(keys), key)
        embedding = embeddings[len(keys) if subsequence == NOT_FOUND else subsequence]
        for entry in range(baskets.starts[basket], baskets.starts[basket + 1]):
            direction, weight = (
                get_learned_columns(items, baskets.item[entry]),
                baskets.weight[entry],
            )
            for decay in range(len(pooled)):
                alpha = decay_by_age[basket_count - 1 - basket, decay] * weight
                if alpha > 0:
                    squares[decay] += alpha * weight
                    for column in range(WIDTH):
                        pooled[decay, column] += alpha * (direction[column] + embedding[column])
    for decay in range(len(pooled) if basket_count else 0):
        scale = np.float32(INPUT_SCALE / np.sqrt(squares[decay]))
        for column in range(WIDTH):
            pooled[decay, column] *= scale
