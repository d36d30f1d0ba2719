"""The current item vectors, and what search derives from them. Each is computed at first use."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pgcn.model.arrays import Floats, Ints, Mask
from pgcn.model.features.decayed_counts import DecayedPopularity
from pgcn.model.features.item_vectors import ItemVectors
from pgcn.model.features.popularity import compute_popularity_features
from pgcn.model.features.schema import Popularity
from pgcn.model.ranking.item_index import ItemIndex
from pgcn.model.ranking.serving_model import ServingModel


@dataclass(frozen=True, eq=False)
class SearchSpace:
    model: ServingModel
    index: ItemIndex
    popularity: DecayedPopularity
    cold_embeddings: Floats  # of the items that are newer than the model

    @cached_property
    def vectors(self) -> ItemVectors:
        # Ties are broken by the id alone, so that all workers page through one order.
        tie_break = (self.index.hashes >> 8).astype(np.float32) / np.float32(1 << 24)
        snapshot, popularity = self.model.snapshot, self.popularity
        if not self.model.encoder.discounts_single_users:
            popularity = replace(popularity, single_user_counts=np.zeros_like(popularity.counts))
        features = compute_popularity_features(popularity, tie_break)
        return ItemVectors(
            snapshot.item_vectors, self.cold_embeddings, features, snapshot.direction_width
        )

    @cached_property
    def unit_vectors(self) -> ItemVectors:
        """With directions of length 1, for cosines."""
        trained = self.model.unit_vectors
        return (
            self.vectors
            if trained is self.vectors.trained
            else replace(self.vectors, trained=trained)
        )

    @cached_property
    def has_direction(self) -> Mask:
        """By row: whether the item has an embedding."""
        cold = self.cold_embeddings[:, : self.model.snapshot.direction_width]
        return np.concatenate((self.model.has_direction, cold.any(axis=1)))

    @cached_property
    def is_scorable(self) -> Mask:
        """By row: whether the model gives the item a score."""
        is_trained = np.arange(self.index.size) < len(self.model.snapshot.items)
        return is_trained | self.model.encoder.scores_newer_items

    @cached_property
    def popularity_logits(self) -> Floats:
        """By row: the item's logit for a first visit."""
        return self.vectors.popularity @ self.model.encoder.first_visit_weights

    @cached_property
    def mean_direction(self) -> Floats:
        """The mean of the items' directions, weighted by their shares of recent demand."""
        vectors = self.unit_vectors
        shares = np.exp(vectors.popularity[:, Popularity.SHARE_14_DAYS])
        trained_count = len(vectors.trained)
        total = shares[:trained_count] @ vectors.trained + shares[trained_count:] @ vectors.cold
        return np.asarray(total[: vectors.direction_width] / shares.sum(), np.float32)

    @cached_property
    def exact_search_items(self) -> tuple[Ints, Floats]:
        """The rows and vectors that the ANN index underrates, so that search must score them."""
        assert self.model.ann_index
        rows = self.model.ann_index.find_stale_rows(self.vectors)
        return rows, self.vectors.take(rows)

    def precompute(self) -> None:
        """Compute now what the first request would otherwise wait for."""
        _ = (
            self.popularity_logits,
            self.is_scorable,
            self.model.ann_index and self.exact_search_items,
        )
