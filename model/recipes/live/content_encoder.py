"""An item's direction from its content. Training and serving share this code.

Each source of content gives an item a sparse row of length 1, and each column has a vector.
"""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from pgcn.model.arrays import Array, Floats, Ints, Mask, find_sorted
from pgcn.model.data.item_content import Embeddings, ItemContent, ItemFeatures, Tokens
from pgcn.model.data.snapshot import Arrays, select_by_prefix
from pgcn.model.data.vocabulary import LabelEncoder, hash_ids
from pgcn.model.features.content import extract_id_prefixes
from pgcn.model.recipes.live.user_layer import WIDTH, normalize_vectors

FEATURES, DESCRIPTIONS, IDS, EMBEDDINGS = SOURCES = "features", "descriptions", "ids", "embeddings"
_NEAREST_LANDMARK_COUNT = 8
_BATCH_SIZE = 1024


class Edges(NamedTuple):
    """The entries of a sparse matrix of items × columns."""

    item: Ints
    column: Ints
    weight: Floats

    def normalize(self) -> Edges:
        """Scale each item's weights to length 1."""
        norms = np.sqrt(np.bincount(self.item, self.weight**2) + 1e-12, dtype=np.float32)
        return self._replace(weight=self.weight / norms[self.item])


class TokenColumns(NamedTuple):
    """A column for each token, weighted by its inverse document frequency."""

    hashes: Array  # ascending
    idf: Floats

    @classmethod
    def from_tokens(cls, tokens: Tokens, has_events: Mask, max_count: int) -> TokenColumns:
        """Select the `max_count` most frequent tokens of the items that have events."""
        hashes, counts = np.unique(tokens.hashes[has_events[tokens.item]], return_counts=True)
        kept = np.sort(np.argsort(-counts, kind="stable")[:max_count])
        return cls(hashes[kept], np.log1p(has_events.sum() / counts[kept], dtype=np.float32))

    def encode(self, tokens: Tokens) -> Edges:
        """Return the TF-IDF rows of the items. Tokens with no column are skipped."""
        columns = find_sorted(self.hashes, tokens.hashes).astype(np.int32)
        is_known = columns < len(self.hashes)
        columns = columns[is_known]
        return Edges(tokens.item[is_known], columns, self.idf[columns]).normalize()


class LandmarkColumns(NamedTuple):
    """A column for each landmark, which is the embedding of an item that has many events."""

    mean: Floats  # Some models give all texts a cosine above 0.7, so it is subtracted.
    landmarks: Floats
    source_width: Ints  # shape (1,)

    @classmethod
    def from_embeddings(
        cls, embeddings: Embeddings, event_counts: Ints, max_count: int
    ) -> LandmarkColumns:
        """Select up to `max_count` landmarks. At least one item needs an embedding."""
        order = np.lexsort((embeddings.item, -event_counts[embeddings.item]))
        vectors = embeddings.vectors[order[:max_count]]
        mean = vectors.mean(axis=0)
        return cls(mean, normalize_vectors(vectors - mean), np.array([embeddings.source_width]))

    def encode(self, embeddings: Embeddings) -> Edges:
        """Weight each item's nearest landmarks by their cosine's margin over the next nearest."""
        count = min(_NEAREST_LANDMARK_COUNT, len(self.landmarks) - 1)
        columns = np.empty((len(embeddings.item), count), np.int32)
        weights = np.empty(columns.shape, np.float32)
        for start in range(0, len(columns), _BATCH_SIZE):
            batch = slice(start, start + _BATCH_SIZE)
            distances = normalize_vectors(self.mean - embeddings.vectors[batch]) @ self.landmarks.T
            nearest = distances.argpartition(count)[:, : count + 1]
            distances = np.take_along_axis(distances, nearest, axis=1)
            columns[batch] = nearest[:, :count]
            # The constant keeps the row of an item whose nearest landmarks are all duplicates.
            weights[batch] = distances[:, count:] - distances[:, :count] + 1e-3
        return Edges(embeddings.item.repeat(count), columns.ravel(), weights.ravel()).normalize()


class ContentEncoder:
    """Reads the arrays `content/SOURCE/*` of a snapshot: the source's columns, and `vectors`."""

    def __init__(self, arrays: Arrays) -> None:
        by_source = {source: select_by_prefix(f"content/{source}/", arrays) for source in SOURCES}
        if "feature_vectors" in arrays:  # Format 2 has only features, already weighted by IDF.
            vectors = arrays["feature_vectors"][arrays["features/hashed_rows"]]
            idf = np.ones(len(vectors), np.float32)
            by_source[FEATURES] = {"hashes": arrays["features/hashes"], "idf": idf}
            by_source[FEATURES]["vectors"] = vectors
        self._vectors = {name: part.pop("vectors") for name, part in by_source.items() if part}
        landmarks = by_source.pop(EMBEDDINGS)
        self._landmarks = LandmarkColumns(**landmarks) if landmarks else None
        self._tokens = {name: TokenColumns(**part) for name, part in by_source.items() if part}

    def compute_directions(self, contents: Iterable[ItemContent]) -> Floats:
        """Return shape (item_count, WIDTH), with zeros for an item that has no known content."""
        contents, items = list(contents), LabelEncoder()
        rows = items.number([content.item_id for content in contents])
        width = int(self._landmarks.source_width[0]) if self._landmarks else 0
        features = ItemFeatures.from_contents(
            {content.item_id: content for content in contents}.values(), items, width
        )
        tokens = collect_tokens(features, list(items))
        edges = {source: columns.encode(tokens[source]) for source, columns in self._tokens.items()}
        if self._landmarks:
            edges[EMBEDDINGS] = self._landmarks.encode(features.embeddings)
        sums = np.zeros((len(items), WIDTH), np.float32)
        for source, (item, column, weight) in edges.items():
            starts = np.flatnonzero(np.diff(item, prepend=-1, append=-1))
            for start, end in pairwise(starts.tolist()):
                sums[item[start]] += weight[start:end] @ self._vectors[source][column[start:end]]
        return np.asarray(normalize_vectors(sums[rows]))


def collect_tokens(features: ItemFeatures, item_ids: Sequence[str]) -> dict[str, Tokens]:
    """Return the tokens of each source. The id of an item with no other content gives none."""
    items = np.flatnonzero(features.mask_items(len(item_ids))).astype(np.int32)
    prefixes = [hash_ids(extract_id_prefixes(item_ids[item])) for item in items.tolist()]
    ids = Tokens(items.repeat(list(map(len, prefixes))), np.concatenate([hash_ids([]), *prefixes]))
    return {FEATURES: features.tokens, DESCRIPTIONS: features.descriptions, IDS: ids}
