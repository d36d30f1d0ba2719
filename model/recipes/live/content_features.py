"""Items' content in training: graph vertices, and the regression that `ContentEncoder` serves."""

import numpy as np
from scipy.sparse import csr_array, hstack

from pgcn.model.arrays import Array, Floats, Ints
from pgcn.model.data.dataset import Dataset
from pgcn.model.data.snapshot import Arrays
from pgcn.model.recipes.live.content_encoder import (
    DESCRIPTIONS,
    EMBEDDINGS,
    FEATURES,
    IDS,
    Edges,
    LandmarkColumns,
    TokenColumns,
    collect_tokens,
)
from pgcn.model.recipes.live.content_regression import (
    SourceSelection,
    fit_ridge_regression,
    select_sources,
)
from pgcn.model.recipes.live.user_layer import normalize_vectors

MAX_COLUMNS = {FEATURES: 100_000, DESCRIPTIONS: 30_000, IDS: 30_000, EMBEDDINGS: 4096}
# Content that predicts directions perfectly has the weight of this many events.
_PRIOR_EVENT_COUNT = 100
_ITEM_BATCH_SIZE = 1 << 16


class ContentFeatures:
    """One sparse matrix of items × columns for each source of content."""

    def __init__(self, dataset: Dataset, event_counts: Ints) -> None:
        """Select the columns. `event_counts` has shape (item_count,)."""
        has_events, embeddings = event_counts > 0, dataset.features.embeddings
        self._columns: dict[str, TokenColumns | LandmarkColumns] = {}
        self._graphs: dict[str, csr_array] = {}
        self._selection: SourceSelection | None = None

        def build_graph(edges: Edges, column_count: int) -> csr_array:
            shape = len(event_counts), column_count
            return csr_array((edges.weight, (edges.item, edges.column)), shape=shape)

        for source, tokens in collect_tokens(dataset.features, dataset.items.get_ids()).items():
            columns = TokenColumns.from_tokens(tokens, has_events, MAX_COLUMNS[source])
            if source == IDS:  # IDF would favour the whole id, which no other item has.
                columns.idf[:] = 1
            self._columns[source] = columns
            self._graphs[source] = build_graph(columns.encode(tokens), len(columns.hashes))
        if len(embeddings.item):
            self._columns[EMBEDDINGS] = landmarks = LandmarkColumns.from_embeddings(
                embeddings, event_counts, MAX_COLUMNS[EMBEDDINGS]
            )
            edges = landmarks.encode(embeddings)
            self._graphs[EMBEDDINGS] = build_graph(edges, len(landmarks.landmarks))

        # A feature of a single item would add nothing to that item's embedding.
        graph = self._graphs[FEATURES]
        vertices = np.flatnonzero(np.bincount(graph[has_events].indices) > 1)
        self.vertex_graph = csr_array(graph[:, vertices])
        self.vertex_hashes: Array = self._columns[FEATURES][0][vertices]

    def update_directions(self, directions: Floats, event_counts: Ints) -> Arrays:
        """Move each of `directions` toward what the item's content predicts, in place.

        The prediction's share falls with the item's entry in `event_counts`, and is 1 for an item
        with no events. The first call selects the sources, and later calls reuse them.

        Returns:
            The arrays of a `ContentEncoder` that makes the same predictions.
        """
        self._selection = self._selection or select_sources(self._graphs, directions, event_counts)
        scales, explained_variance = self._selection
        graph = hstack([self._graphs[name] * scale for name, scale in scales.items()], "csr")
        if not graph.nnz:
            return {}
        vectors = fit_ridge_regression(graph, directions, event_counts)
        prior_count = np.float32(_PRIOR_EVENT_COUNT * explained_variance + 1e-3)
        for start in range(0, len(directions), _ITEM_BATCH_SIZE):
            batch = slice(start, start + _ITEM_BATCH_SIZE)
            weights = event_counts[batch, None].astype(np.float32) / prior_count
            directions[batch] = normalize_vectors(
                weights * directions[batch] + graph[batch] @ vectors
            )

        arrays: Arrays = {}
        for source, scale in scales.items():
            own_vectors, vectors = np.split(vectors, [self._graphs[source].shape[1]])
            parts = {**self._columns[source]._asdict(), "vectors": scale * own_vectors}
            arrays |= {f"content/{source}/{name}": array for name, array in parts.items()}
        return arrays
