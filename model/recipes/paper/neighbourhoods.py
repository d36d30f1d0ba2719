"""Table 1: the clusters that the neighbours of a user and of an item fall into."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from scipy.sparse import csr_array

from pgcn.model.arrays import Ints
from pgcn.model.data.graphs import (
    build_item_item_graph,
    build_user_item_graph,
    build_user_subsequence_graph,
)
from pgcn.model.data.paths import compute_one_hop, compute_two_hop
from pgcn.model.data.sequences import Sequences
from pgcn.model.recipes.paper.hyperparameters import PaperHyperparameters

VertexType = Literal["user", "item", "subsequence"]


@dataclass(frozen=True)
class MetaPath:
    """One cluster Nₗₜ of Definition 6: the neighbours that one kind of path reaches."""

    target: VertexType
    neighbour: VertexType
    transitions: csr_array  # S¹ or S², targets × neighbours


def build_meta_paths(
    sequences: Sequences, subsequence_keys: Ints, hyperparameters: PaperHyperparameters
) -> list[MetaPath]:
    """Build every cluster at distance 1 and 2 that the filter covers. Distance 0 is the vertex."""
    if not hyperparameters.layers or not hyperparameters.filter_size:
        return []
    paths = []
    for target, neighbour, adjacency in _iterate_graphs(
        sequences, subsequence_keys, hyperparameters
    ):
        paths.append(
            MetaPath(target, neighbour, compute_one_hop(adjacency, hyperparameters.neighbours))
        )
        if hyperparameters.filter_size == 2:
            transpose = csr_array(adjacency.T)
            paths.append(
                MetaPath(
                    target,
                    target,
                    compute_two_hop(adjacency, transpose, hyperparameters.neighbours),
                )
            )
    return paths


def _iterate_graphs(
    sequences: Sequences, subsequence_keys: Ints, hyperparameters: PaperHyperparameters
) -> Iterator[tuple[VertexType, VertexType, csr_array]]:
    if "R" in hyperparameters.graphs:
        interactions = build_user_item_graph(sequences)
        yield "user", "item", interactions
        yield "item", "user", csr_array(interactions.T)
    if "I" in hyperparameters.graphs:
        yield "item", "item", build_item_item_graph(sequences)
    if "U" in hyperparameters.graphs:
        graph = build_user_subsequence_graph(
            sequences, hyperparameters.subsequence_length, subsequence_keys
        )
        yield "user", "subsequence", graph
