"""Neighbour pooling with attention (3.2): αᵢⱼ is a softmax over the cluster of f(hᵢ, hⱼ)."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor, nn
from torch.nn.functional import embedding

HIDDEN_WIDTHS = (16, 8)
EDGES_PER_BLOCK = 8192


@dataclass(frozen=True)
class EdgeBlock:
    """Some targets, with their neighbours padded to one length."""

    targets: Tensor  # (targets,)
    neighbours: Tensor  # (targets, length)
    padding: Tensor  # (targets, length): -inf where there is no neighbour, else 0


def build_blocks(edges: csr_array, device: torch.device | str = "cpu") -> Iterator[EdgeBlock]:
    """Yield the targets that have neighbours, grouped by degree to minimize padding."""
    degrees = np.diff(edges.indptr)
    remaining = np.argsort(-degrees, kind="stable")[: np.count_nonzero(degrees)]
    while len(remaining):
        length = degrees[remaining[0]]
        targets, remaining = np.split(remaining, [max(1, EDGES_PER_BLOCK // length)])
        slots = np.arange(length)
        neighbours = edges.indices.take(edges.indptr[targets, None] + slots, mode="clip")
        padding = np.where(slots < degrees[targets, None], 0, -np.inf).astype(np.float32)
        parts = targets, neighbours.astype(np.int64), padding
        yield EdgeBlock(*(torch.as_tensor(part, device=device) for part in parts))


class Attention(nn.Module):
    """f, a network with two hidden layers on hᵢ ⊙ hⱼ, and the pooling that it weights."""

    def __init__(self, width: int) -> None:
        super().__init__()
        first, second = HIDDEN_WIDTHS
        self.f = nn.Sequential(
            nn.Linear(width, first),
            nn.LeakyReLU(inplace=True),
            nn.Linear(first, second),
            nn.LeakyReLU(inplace=True),
            nn.Linear(second, 1, bias=False),  # a softmax ignores a bias
        )

    def forward(self, blocks: list[EdgeBlock], targets: Tensor, neighbours: Tensor) -> Tensor:
        """The virtual vertex of every target, from the vectors of all possible neighbours."""
        pooled: Tensor = _PoolByBlock.apply(self, blocks, targets, neighbours, *self.parameters())
        return pooled

    def pool(self, targets: Tensor, neighbours: Tensor, padding: Tensor) -> Tensor:
        """One block: (targets, width) and (targets, length, width) give (targets, width)."""
        alpha = (self.f(targets[:, None] * neighbours).squeeze(2) + padding).softmax(dim=1)
        pooled: Tensor = (alpha[:, :, None] * neighbours).sum(dim=1)
        return pooled


class _PoolByBlock(torch.autograd.Function):
    """Gradient checkpointing: the backward pass recomputes each block, which fits the CPU cache."""

    @staticmethod
    def forward(
        context: Any,
        attention: Attention,
        blocks: list[EdgeBlock],
        targets: Tensor,
        neighbours: Tensor,
        *parameters: Tensor,
    ) -> Tensor:
        context.attention, context.blocks = attention, blocks
        context.save_for_backward(targets, neighbours)
        pooled = torch.zeros_like(targets)
        for block in blocks:
            pooled[block.targets] = attention.pool(
                *_gather_vectors(block, targets, neighbours), block.padding
            )
        return pooled

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        targets, neighbours = context.saved_tensors
        parameters = list(context.attention.parameters())
        target_gradients, neighbour_gradients, *parameter_gradients = map(
            torch.zeros_like, (targets, neighbours, *parameters)
        )
        for block in context.blocks:
            inputs = [
                vectors.requires_grad_() for vectors in _gather_vectors(block, targets, neighbours)
            ]
            with torch.enable_grad():
                pooled = context.attention.pool(*inputs, block.padding)
            for_targets, for_neighbours, *for_parameters = torch.autograd.grad(
                pooled, [*inputs, *parameters], gradient[block.targets]
            )
            target_gradients[block.targets] = for_targets
            neighbour_gradients.index_add_(
                0, block.neighbours.flatten(), for_neighbours.flatten(0, 1)
            )
            for total, part in zip(parameter_gradients, for_parameters, strict=True):
                total += part
        return None, None, target_gradients, neighbour_gradients, *parameter_gradients


def _gather_vectors(block: EdgeBlock, targets: Tensor, neighbours: Tensor) -> tuple[Tensor, Tensor]:
    return embedding(block.targets, targets), embedding(block.neighbours, neighbours)
