"""The network of section 3: embeddings, then layers of neighbour pooling and convolution."""

from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn.functional import leaky_relu

from pgcn.model.recipes.layers.convolution import Convolution
from pgcn.model.recipes.layers.pooling import NeighbourCluster
from pgcn.model.recipes.paper.attention import Attention, EdgeBlock, build_blocks
from pgcn.model.recipes.paper.hyperparameters import DIMENSIONS, PaperHyperparameters
from pgcn.model.recipes.paper.neighbourhoods import MetaPath, VertexType

TARGET_TYPES: tuple[VertexType, ...] = ("user", "item")
# The paper gives no slope. One near 0 makes vectors almost nonnegative, so σ(hᵤᵀhᵢ) falls slowly.
NEGATIVE_SLOPE = 0.8
INITIAL_STD = 0.1

VectorsByType = dict[VertexType, Tensor]


class Neighbourhood:
    """A path's edges on a device, in the form that each kind of pooling reads."""

    def __init__(self, path: MetaPath, device: torch.device | str = "cpu") -> None:
        self.path, self.device = path, device

    @cached_property
    def cluster(self) -> NeighbourCluster:
        return NeighbourCluster(self.path.transitions, self.device)

    @cached_property
    def blocks(self) -> list[EdgeBlock]:
        return list(build_blocks(self.path.transitions, self.device))


class GraphLayer(nn.Module):
    """hᵢ ← g(Σ over clusters (W z + b)) for users and items. Subsequences keep their embedding."""

    def __init__(self, paths: list[MetaPath], hyperparameters: PaperHyperparameters) -> None:
        super().__init__()
        self.attentions = nn.ModuleList(
            Attention(DIMENSIONS) for _ in paths if hyperparameters.use_attention
        )
        cluster_counts = {
            kind: 1 + sum(path.target == kind for path in paths) for kind in TARGET_TYPES
        }
        self.convolutions = nn.ModuleDict(
            {
                kind: Convolution(count, DIMENSIONS, 1 / count)
                for kind, count in cluster_counts.items()
            }
        )
        for convolution in self.convolutions.values():
            nn.init.eye_(convolution.get_parameter("filters")[:DIMENSIONS])  # the vertex itself

    def forward(self, vectors: VectorsByType, neighbourhoods: list[Neighbourhood]) -> VectorsByType:
        virtual = {kind: [vectors[kind]] for kind in TARGET_TYPES}
        for index, neighbourhood in enumerate(neighbourhoods):
            target, source = neighbourhood.path.target, vectors[neighbourhood.path.neighbour]
            virtual[target].append(
                self.attentions[index](neighbourhood.blocks, vectors[target], source)
                if self.attentions
                else neighbourhood.cluster.pool(source)
            )
        return vectors | {
            kind: leaky_relu(self.convolutions[kind](virtual[kind]), NEGATIVE_SLOPE)
            for kind in TARGET_TYPES
        }


class PaperNetwork(nn.Module):
    """One embedding per vertex, shared by the three graphs (3.1), under a stack of layers."""

    def __init__(
        self,
        vertex_counts: dict[VertexType, int],
        paths: list[MetaPath],
        hyperparameters: PaperHyperparameters,
    ) -> None:
        super().__init__()
        self.kinds = list(vertex_counts)
        self.embeddings = nn.ParameterList(
            INITIAL_STD * torch.randn(count, DIMENSIONS) for count in vertex_counts.values()
        )
        self.layers = nn.ModuleList(
            GraphLayer(paths, hyperparameters) for _ in range(hyperparameters.layers)
        )

    def forward(self, neighbourhoods: list[Neighbourhood]) -> tuple[Tensor, Tensor]:
        """hᵤ of every user and hᵢ of every item."""
        vectors = dict(zip(self.kinds, self.embeddings, strict=True))
        for layer in self.layers:
            vectors = layer(vectors, neighbourhoods)
        return vectors["user"], vectors["item"]
