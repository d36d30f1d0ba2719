"""hᵤ from a snapshot in format 1, which knows the order of events but not their times."""

import numpy as np

from pgcn.model.arrays import Floats, Mask, make_readonly
from pgcn.model.data.baskets import group_baskets
from pgcn.model.data.histories import Histories, select_recent_events
from pgcn.model.data.snapshot import Snapshot, select_by_prefix
from pgcn.model.features.item_vectors import ItemMatrices, ItemVectors
from pgcn.model.jit import kernel
from pgcn.model.ranking.encoder import Encoder, EncoderInput, UserEncoding
from pgcn.model.recipes.live.pooling import PoolingWeights, build_pooling_weights, pool_baskets
from pgcn.model.recipes.live.user_layer import WIDTH, normalize_vectors

_DECAYS = np.array([0, 0.6, 0.9, 0.99], np.float32)


class Format1Encoder(Encoder):
    def __init__(self, snapshot: Snapshot) -> None:
        arrays = snapshot.encoder
        self._has_vector, self._scale = make_readonly(arrays["has_vector"]), arrays["scale"]
        self._pooling = build_pooling_weights(
            arrays["subsequence_keys"], arrays["subsequences/vectors"], _DECAYS
        )
        self._layer = select_by_prefix("filters/user_layer.", arrays)

    def encode(self, users: EncoderInput, items: ItemVectors) -> UserEncoding:
        pooled, is_usable = _pool_events(
            users.histories, self._has_vector, items.matrices, self._pooling
        )
        filtered = pooled.reshape(len(pooled), -1) @ self._layer["filters"] + self._layer["bias"]
        linear, signal, gate = np.hsplit(filtered, 3)
        outputs = linear + (signal * gate.clip(0)) @ self._layer["output"]
        vectors = np.zeros((len(pooled), items.width), np.float32)
        vectors[:, :WIDTH], vectors[:, WIDTH] = normalize_vectors(outputs) * self._scale, 1
        return UserEncoding(vectors, is_usable)


@kernel
def _pool_events(
    histories: Histories, has_vector: Mask, items: ItemMatrices, weights: PoolingWeights
) -> tuple[Floats, Mask]:
    count = len(histories.recent_starts)
    pooled, is_usable = (
        np.zeros((count, len(_DECAYS), WIDTH), np.float32),
        np.empty(count, np.bool_),
    )
    for user in range(count):
        item, weight = select_recent_events(histories, user, has_vector)
        # Distinct times make each event a basket of its own.
        pool_baskets(
            pooled[user], group_baskets(item, np.arange(len(item)), weight), items, weights
        )
        is_usable[user] = len(item) > 0
    return pooled, is_usable
