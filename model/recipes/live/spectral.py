"""Spectral initialization of the item embeddings."""

import numpy as np

from pgcn.model.arrays import Floats
from pgcn.model.data.graphs import build_user_item_graph
from pgcn.model.data.paths import get_edge_rows, replace_weights
from pgcn.model.data.sequences import Sequences
from pgcn.model.recipes.live.user_layer import WIDTH, normalize_vectors


def compute_spectral_embeddings(sequences: Sequences, random: np.random.Generator) -> Floats:
    """Approximate the leading singular vectors of Gᴿ by power iteration, with unit rows."""
    graph = build_user_item_graph(sequences)
    degrees = np.bincount(graph.indices, minlength=sequences.item_count)
    degree_products = np.diff(graph.indptr)[get_edge_rows(graph)] * degrees[graph.indices]
    graph = replace_weights(graph, degree_products**-0.5)
    popularity = np.sqrt(degrees / degrees.sum()).astype(np.float32)
    vectors = random.standard_normal((sequences.item_count, WIDTH), np.float32)
    for _ in range(3):
        for columns in np.hsplit(vectors, 4):  # in parts, to bound the users × columns product
            columns[:] = graph.T @ (graph @ columns)
        vectors -= np.outer(popularity, popularity @ vectors)
        variances, axes = np.linalg.eigh(vectors.T @ vectors)
        whitening = (variances.clip(0) + 1e-4 * variances[-1] + 1e-12) ** -0.5
        vectors = vectors @ (axes * whitening @ axes.T)
    # If all users have the same items, nothing remains beside popularity.
    is_zero = (degrees > 0) & ~vectors.any(axis=1)
    vectors[is_zero] = random.standard_normal((is_zero.sum(), WIDTH), np.float32)
    directions: Floats = normalize_vectors(vectors)
    return directions
