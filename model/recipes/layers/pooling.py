"""Neighbour pooling (3.2): one virtual vertex z = Σⱼ αᵢⱼ hⱼ for each vertex and cluster."""

from functools import cached_property
from typing import Any

import torch
from scipy.sparse import csr_array
from torch import Tensor
from torch.nn.functional import embedding_bag


class NeighbourCluster:
    """One kind of neighbour, with constant weights α as a targets × neighbours matrix."""

    def __init__(self, weights: csr_array, device: torch.device | str = "cpu") -> None:
        self.weights = weights
        self.neighbours = torch.as_tensor(weights.indices, device=device)
        self.starts = torch.as_tensor(weights.indptr, dtype=self.neighbours.dtype, device=device)
        self.alpha = torch.as_tensor(weights.data, device=device)

    @cached_property
    def transpose(self) -> NeighbourCluster:
        return NeighbourCluster(csr_array(self.weights.T), self.alpha.device)

    def pool(self, vectors: Tensor) -> Tensor:
        """Return the virtual vertex of every target, from the `vectors` of all vertices."""
        pooled: Tensor = _Pool.apply(vectors, self)
        return pooled


class _Pool(torch.autograd.Function):
    """The gradient pools along the reversed edges, which is much faster than torch's scatter."""

    @staticmethod
    def forward(context: Any, vectors: Tensor, cluster: NeighbourCluster) -> Tensor:
        context.cluster = cluster
        return embedding_bag(
            cluster.neighbours,
            vectors.detach().contiguous(),
            cluster.starts,
            mode="sum",
            per_sample_weights=cluster.alpha.to(vectors.dtype),
            include_last_offset=True,
        )

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.cluster.transpose.pool(gradient), None
