"""The vector that a query searches with: a user's hᵤ, a first visit's, or an item's direction."""

from collections.abc import Sequence

import numpy as np

from pgcn.model.arrays import Floats, Ints, dot_product, pack_pairs, unpack_pairs
from pgcn.model.data.dataset import Events
from pgcn.model.data.feedback import ImplicitFeedback
from pgcn.model.data.histories import ItemSets
from pgcn.model.data.sequences import RECENT_EVENT_LIMIT
from pgcn.model.data.vocabulary import UNKNOWN
from pgcn.model.features.item_vectors import (
    ItemMatrices,
    build_similarity_queries,
    get_learned_columns,
)
from pgcn.model.features.schema import CONTEXT_WIDTH, POPULARITY_WIDTH, Context, Dislike
from pgcn.model.jit import kernel
from pgcn.model.ranking.encoder import EncoderInput, PairLogits, UserEncoding
from pgcn.model.ranking.item_store import ItemFeatureStore

_MAX_DISLIKE_NORM = 2  # Many dislikes together count as at most this many.
_PURCHASE_COUNT_WEIGHT = 3


def encode_first_visits(store: ItemFeatureStore, count: int) -> UserEncoding:
    """Return `count` vectors that score items by popularity alone."""
    vectors = np.zeros((count, store.search_space.vectors.width), np.float32)
    vectors[:, -POPULARITY_WIDTH:] = store.model.encoder.first_visit_weights
    context = np.zeros((count, CONTEXT_WIDTH), np.float32)
    context[:, Context.INTERCEPT] = 1
    return UserEncoding(vectors, np.zeros(count, bool), context_features=context)


def encode_users(
    store: ItemFeatureStore, users: EncoderInput, trained_vectors: Sequence[Floats | None] = ()
) -> UserEncoding:
    """Compute hᵤ. A user with no usable event gets the vector of a first visit.

    Args:
        trained_vectors: For each user, a vector from training that replaces the computed one.
    """
    encoding = store.model.encoder.encode(users, store.search_space.vectors)
    if np.count_nonzero(encoding.is_usable) < len(encoding.is_usable):
        encoding.vectors[~encoding.is_usable] = encode_first_visits(store, 1).vectors
    for user, vector in enumerate(trained_vectors):
        if vector is not None:
            encoding.vectors[user], encoding.is_usable[user] = (
                np.pad(vector, (0, POPULARITY_WIDTH)),
                True,
            )
    return encoding


def encode_item(store: ItemFeatureStore, item_id: str, count: int) -> UserEncoding | None:
    """Return vectors that score the cosine to an item, less up to 1 for a dormant item.

    Returns None if the item has no embedding.
    """
    rows, space = store.index.get_rows([item_id]), store.search_space
    if rows[0] == UNKNOWN or not space.has_direction[rows[0]]:
        return None
    vectors = space.unit_vectors.take(rows.repeat(count))
    return UserEncoding(
        build_similarity_queries(vectors, space.vectors.direction_width), np.ones(count, bool)
    )


def compute_dislike_directions(
    store: ItemFeatureStore, events: Events, feedback: ImplicitFeedback
) -> Floats:
    """Sum each user's recently disliked items: (user_count, len(Dislike), direction_width)."""
    age = events.offsets[1:][events.user] - np.arange(len(events))
    is_recent = feedback.disliked & (age <= RECENT_EVENT_LIMIT)
    masks = {
        Dislike.LOW_RATING: is_recent & ~feedback.is_explicit_dislike,
        Dislike.EXPLICIT: is_recent & feedback.is_explicit_dislike,
    }
    items = store.search_space.unit_vectors
    sets = [ItemSets.from_events(events, masks[kind]) for kind in Dislike]
    return np.stack([_sum_directions(*s, items.matrices, items.direction_width) for s in sets], 1)


def subtract_dislikes(store: ItemFeatureStore, encoding: UserEncoding, directions: Floats) -> None:
    """Subtract the gated `directions` from `encoding.vectors`, in place."""
    gates = encoding.dislike_gates
    weights = store.model.encoder.dislike_penalty if gates is None else gates[:, :, None]
    encoding.vectors[:, : directions.shape[2]] -= (weights * directions).sum(axis=1)


def count_purchases(purchases: Events) -> PairLogits:
    """For a model with no repeat features: logits that put the items bought most often first."""
    purchases = purchases.take(purchases.item != UNKNOWN)
    keys, counts = np.unique(pack_pairs(purchases.user, purchases.item), return_counts=True)
    user, item = unpack_pairs(keys)
    pairs = ItemSets(user.searchsorted(np.arange(purchases.user_count + 1)), item)
    return PairLogits(pairs, _PURCHASE_COUNT_WEIGHT * np.log(counts, dtype=np.float32))


@kernel
def _sum_directions(offsets: Ints, rows: Ints, items: ItemMatrices, width: int) -> Floats:
    sums = np.zeros((len(offsets) - 1, width), np.float32)
    for user, total in enumerate(sums):
        for row in rows[offsets[user] : offsets[user + 1]]:
            direction = get_learned_columns(items, row)
            for column in range(width):
                total[column] += direction[column]
        excess = max(1, np.sqrt(dot_product(total, total)) / _MAX_DISLIKE_NORM)
        for column in range(width):
            total[column] /= excess
    return sums
