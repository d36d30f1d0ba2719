"""Convolution over virtual vertices (3.3)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class Convolution(nn.Module):
    """Σ over clusters of (W z + b), with a filter W for each. The caller applies g.

    Every W starts as `gain` × I, so training starts from plain smoothing over the graph.
    """

    def __init__(self, cluster_count: int, width: int, gain: float) -> None:
        super().__init__()
        self.filters = nn.Parameter(gain * torch.eye(width).repeat(cluster_count, 1))
        self.bias = nn.Parameter(torch.zeros(width))  # the clusters' biases, summed

    def forward(self, virtual_vertices: Sequence[Tensor]) -> Tensor:
        concatenated = torch.cat(list(virtual_vertices), dim=1)
        return torch.addmm(
            self.bias.to(concatenated.dtype), concatenated, self.filters.to(concatenated.dtype)
        )
