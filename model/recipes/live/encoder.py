"""hᵤ of `live` at request time: pool the history, apply the user layer, and fold in the gates."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from pgcn.model.arrays import Floats, Ints, Mask, dot_product, make_readonly
from pgcn.model.data.histories import Histories, ItemSets
from pgcn.model.data.item_content import ItemContent
from pgcn.model.data.snapshot import Snapshot, select_by_prefix
from pgcn.model.features.context import compute_time_gap, fill_context_features, get_recent_baskets
from pgcn.model.features.item_vectors import ItemMatrices, ItemVectors
from pgcn.model.features.pairs import PairStatistics, compute_pair_features, find_pair_items
from pgcn.model.features.schema import (
    CONTEXT_WIDTH,
    Affinity,
    Context,
    Dislike,
    Item,
    Pair,
    Popularity,
    align_weights,
    get_columns,
    get_stored_schema,
)
from pgcn.model.jit import kernel
from pgcn.model.ranking.encoder import Encoder, EncoderInput, PairLogits, UserEncoding
from pgcn.model.recipes.live.content_encoder import ContentEncoder
from pgcn.model.recipes.live.gating import compute_calibrated_gates
from pgcn.model.recipes.live.pooling import PoolingWeights, build_pooling_weights, pool_baskets
from pgcn.model.recipes.live.user_layer import (
    IN_BASKET,
    WIDTH,
    bucket_time_gaps,
    convolve_users,
)

_POOLED_EMBEDDING_NORM = 3.0
_EMBEDDING_COUNT = len(Affinity)
_FIRST_ITEM_GATE, _FIRST_PAIR_GATE = get_columns(Item).start, get_columns(Pair).start
_PAIR_GATES_END, _DISLIKE_GATES = get_columns(Pair).stop, get_columns(Dislike)


class UserFeatures(NamedTuple):
    """What the gates weigh, for a batch of users."""

    embeddings: Floats  # (user_count, len(Affinity), WIDTH)
    pairs: ItemSets | None
    pair_features: Floats | None  # (pair_count, PAIR_WIDTH)


class LiveEncoder(Encoder):
    scores_newer_items = scores_repeats = True

    def __init__(self, snapshot: Snapshot) -> None:
        """This maps the snapshot's keys, which are those of format 2, to their meaning."""
        arrays = {name: make_readonly(array) for name, array in snapshot.encoder.items()}
        schema = get_stored_schema(snapshot.schema)
        self._gating = make_readonly(
            align_weights(arrays["balance"], schema, ["context", "candidate"])
        )
        self._calibration = make_readonly(align_weights(arrays["calibration"], schema, ["context"]))
        self._has_dislike_gates = "dislike.explicit" in schema["candidate"]
        self.discounts_single_users = bool(snapshot.schema)  # Format 2 was fitted without that.
        self._user_layer = select_by_prefix("user_layer.", arrays)
        self._pooling = build_pooling_weights(
            arrays["subsequence_keys"], arrays["subsequences"], arrays["decays"]
        )
        self._inverse_temperature = float(arrays["sharpness"][0])
        self._gap_bounds, self._gap_encodings = arrays["pause_bounds"], arrays["met_pauses"]
        self._has_only_baskets = bool(arrays["knows_only_baskets"][0])
        self.reliable_cooccurrence_rows = arrays.get(
            "companions/reliable_items", self.reliable_cooccurrence_rows
        )
        self._pair_statistics = PairStatistics(
            make_readonly(arrays["companions/starts"].astype(np.int64)),
            make_readonly(arrays["companions/items"].astype(np.int32, copy=False)),
            arrays["companions/shares"],
            arrays["repeat_rates"],
            int(arrays["longest_pause"][0]),
        )
        self._content_encoder = ContentEncoder(arrays)
        first_visit = np.eye(1, CONTEXT_WIDTH, Context.INTERCEPT, np.float32)
        gates = compute_calibrated_gates(first_visit, self._gating, self._calibration)
        self.first_visit_weights = gates[0, get_columns(Popularity)]

    def encode(self, users: EncoderInput, items: ItemVectors) -> UserEncoding:
        is_basket = users.is_basket or self._has_only_baskets
        pooled, gaps, context, is_usable = _pool_histories(
            users.histories,
            users.timestamps,
            is_basket,
            items.matrices,
            self._pooling,
            self._gap_bounds,
        )
        buckets = np.full(len(gaps), IN_BASKET) if is_basket else bucket_time_gaps(gaps)
        outputs = convolve_users(pooled, self._gap_encodings.take(buckets, 0), self._user_layer)
        embeddings = _build_embeddings(outputs, pooled, is_usable, self._inverse_temperature)
        gates = compute_calibrated_gates(context, self._gating, self._calibration)
        vectors = _fold_gates(gates, embeddings)
        dislike_gates = gates[:, _DISLIKE_GATES] if self._has_dislike_gates else None
        if not (users.with_repeats or is_basket):
            features = UserFeatures(embeddings, None, None)
            return UserEncoding(vectors, is_usable, None, features, dislike_gates, context)

        options = items.matrices, self._pair_statistics, users.with_repeats, is_basket
        pairs = ItemSets(*find_pair_items(users.histories, *options))
        pair_features = compute_pair_features(
            pairs.offsets, pairs.item, users.histories, gaps, embeddings, *options
        )
        pair_logits = PairLogits(pairs, _weigh_pair_features(gates, pairs.offsets, pair_features))
        features = UserFeatures(embeddings, pairs, pair_features)
        return UserEncoding(vectors, is_usable, pair_logits, features, dislike_gates, context)

    def embed_items(self, contents: Iterable[ItemContent], count: int, width: int) -> Floats:
        """Content gives the direction. The other columns are zero."""
        vectors = np.zeros((count, width), np.float32)
        if count:
            vectors[:, :WIDTH] = self._content_encoder.compute_directions(contents)
        return vectors


@kernel
def _pool_histories(
    histories: Histories,
    timestamps: Ints,
    is_basket: bool,
    items: ItemMatrices,
    weights: PoolingWeights,
    gap_bounds: Ints,
) -> tuple[Floats, Ints, Floats, Mask]:
    """Return each user's pooled vectors, time gap and context features, and who has any."""
    count = len(timestamps)
    pooled = np.zeros((count, weights.decay_by_age.shape[1], WIDTH), np.float32)
    context = np.zeros((count, CONTEXT_WIDTH), np.float32)
    gaps, is_usable = np.empty(count, np.int64), np.empty(count, np.bool_)
    for user in range(count):
        baskets = get_recent_baskets(histories, user, items)
        gaps[user] = compute_time_gap(histories, user, timestamps[user], gap_bounds)
        is_usable[user] = len(baskets.item) > 0
        pool_baskets(pooled[user], baskets, items, weights)
        fill_context_features(context[user], baskets, gaps[user], is_basket)
    return pooled, gaps, context, is_usable


@kernel
def _build_embeddings(
    outputs: Floats, pooled: Floats, is_usable: Mask, inverse_temperature: float
) -> Floats:
    """Scale the user layer's output, and the pooled vectors of the fastest and slowest decay."""
    embeddings = np.zeros((len(outputs), _EMBEDDING_COUNT, WIDTH), np.float32)
    for user in range(len(outputs)):
        if is_usable[user]:
            targets = embeddings[user]
            _scale_to_norm(targets[Affinity.NETWORK.value], outputs[user], inverse_temperature)
            _scale_to_norm(
                targets[Affinity.LAST_BASKET.value], pooled[user, 0], _POOLED_EMBEDDING_NORM
            )
            _scale_to_norm(
                targets[Affinity.HISTORY.value], pooled[user, -1], _POOLED_EMBEDDING_NORM
            )
    return embeddings


@kernel
def _scale_to_norm(target: Floats, vector: Floats, norm: float) -> None:
    scale = np.float32(norm / np.sqrt(dot_product(vector, vector) + 1e-12))
    for column in range(len(target)):
        target[column] = scale * vector[column]


@kernel
def _fold_gates(gates: Floats, embeddings: Floats) -> Floats:
    """hᵤ is the gated sum of the user's embeddings, and then the gates of hᵢ's other columns."""
    vectors = np.zeros((len(gates), WIDTH + _FIRST_PAIR_GATE - _FIRST_ITEM_GATE), np.float32)
    for user in range(len(gates)):
        for affinity in range(_EMBEDDING_COUNT):
            for column in range(WIDTH):
                vectors[user, column] += gates[user, affinity] * embeddings[user, affinity, column]
        for gate in range(_FIRST_ITEM_GATE, _FIRST_PAIR_GATE):
            vectors[user, WIDTH + gate - _FIRST_ITEM_GATE] = gates[user, gate]
    return vectors


@kernel
def _weigh_pair_features(gates: Floats, offsets: Ints, features: Floats) -> Floats:
    logits = np.empty(len(features), np.float32)
    for user in range(len(gates)):
        for pair in range(offsets[user], offsets[user + 1]):
            logits[pair] = dot_product(
                features[pair], gates[user, _FIRST_PAIR_GATE:_PAIR_GATES_END]
            )
    return logits
