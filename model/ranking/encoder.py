"""The interface through which a recipe computes hᵤ at request time."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from pgcn.model.arrays import Floats, Ints, Mask
from pgcn.model.data.histories import Histories, ItemSets
from pgcn.model.data.item_content import ItemContent
from pgcn.model.features.item_vectors import ItemVectors
from pgcn.model.features.popularity import DEFAULT_POPULARITY_WEIGHTS


class EncoderInput(NamedTuple):
    """A batch of users, at the timestamps that their lists are for."""

    histories: Histories
    timestamps: Ints  # (user_count,)
    is_basket: bool  # whether each recent history is a basket to complete
    with_repeats: bool  # whether the users' own items may be listed


class PairLogits(NamedTuple):
    """What is added to hᵤᵀhᵢ for own items, a basket's co-occurring items, and corrected ones."""

    pairs: ItemSets
    logit: Floats  # for each entry of `pairs.item`


NO_PAIR_LOGITS = PairLogits(
    ItemSets(np.zeros(0, np.int64), np.zeros(0, np.int64)), np.zeros(0, np.float32)
)


class UserEncoding(NamedTuple):
    vectors: Floats  # hᵤ: (user_count, ItemVectors.width)
    is_usable: Mask  # whether the history has an event that the model can use
    pair_logits: PairLogits | None = None
    features: Any = None  # the recipe's inputs to its scorer, for training
    dislike_gates: Floats | None = None  # (user_count, len(Dislike)); replaces `dislike_penalty`
    context_features: Floats = np.zeros((0, 0), np.float32)  # (user_count, CONTEXT_WIDTH)


class Encoder:
    """The base class is the encoder of no model: no history is usable."""

    scores_newer_items = False  # whether an item that is newer than the model has a score
    scores_repeats = False  # whether `with_repeats` gives pair logits
    discounts_single_users = True  # whether its popularity features need a second user
    has_user_vectors = False  # whether the data source holds an hᵤ for each trained user
    dislike_penalty = 3.0  # the log-odds that an item loses for being just like a disliked one
    reliable_cooccurrence_rows: Ints = np.zeros(0, np.int64)  # ascending; see Tier.COOCCURRING
    first_visit_weights: Floats = DEFAULT_POPULARITY_WEIGHTS  # the end of hᵤ, with no history

    def encode(self, users: EncoderInput, items: ItemVectors) -> UserEncoding:
        """Compute hᵤ for each user. The vectors of unusable histories may be anything finite."""
        count = len(users.timestamps)
        return UserEncoding(np.zeros((count, items.width), np.float32), np.zeros(count, bool))

    def embed_items(self, contents: Iterable[ItemContent], count: int, width: int) -> Floats:
        """Infer the learned columns of hᵢ from `count` items' content: (count, width)."""
        return np.zeros((count, width), np.float32)
