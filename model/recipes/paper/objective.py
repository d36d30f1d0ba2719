"""Section 3.4: cross-entropy over the edges of Gᴿ and unseen items sampled for each."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, embedding

from pgcn.model.arrays import Ints, Mask, is_in_sorted, pack_pairs
from pgcn.model.data.graphs import build_user_item_graph
from pgcn.model.data.paths import get_edge_rows
from pgcn.model.data.sequences import Sequences
from pgcn.model.recipes.paper.hyperparameters import NEGATIVES_PER_EDGE

# A user may have seen every item. A negative that is still a seen item is left out of the loss.
MAX_SAMPLING_ATTEMPTS = 3


@dataclass(frozen=True)
class EdgeBatch:
    user: Ints  # (edges,)
    item: Ints  # (edges, 1 + NEGATIVES), the edge's own item first
    is_valid: Mask  # shaped like `item`


class EdgeSampler:
    """Samples batches of the positive edges Y⁺, each with unseen negatives."""

    def __init__(self, sequences: Sequences) -> None:
        graph = build_user_item_graph(sequences)
        self.user, self.item = get_edge_rows(graph), graph.indices
        self.known_items = np.unique(self.item)
        self.keys = np.sort(pack_pairs(self.user, self.item))

    def __len__(self) -> int:
        return len(self.user)

    def count_batches(self, batch_size: int) -> int:
        """Return the batches per epoch. `batch_size` counts edges and their negatives."""
        return min(len(self), -(-len(self) * (1 + NEGATIVES_PER_EDGE) // batch_size))

    def iterate_epoch(self, batch_size: int, random: np.random.Generator) -> Iterator[EdgeBatch]:
        """Yield every edge once, in shuffled batches."""
        for edges in np.array_split(random.permutation(len(self)), self.count_batches(batch_size)):
            yield self._build_batch(np.sort(edges), random)

    def _build_batch(self, edges: Ints, random: np.random.Generator) -> EdgeBatch:
        user = self.user[edges]
        item = self.item[edges].repeat(1 + NEGATIVES_PER_EDGE).reshape(len(edges), -1)
        is_seen = np.tile(np.arange(1 + NEGATIVES_PER_EDGE) > 0, (len(edges), 1))
        for _ in range(MAX_SAMPLING_ATTEMPTS):
            rows = is_seen.nonzero()[0]
            item[is_seen] = sample = random.choice(self.known_items, len(rows))
            is_seen[is_seen.copy()] = is_in_sorted(self.keys, pack_pairs(user[rows], sample))
        return EdgeBatch(user, item, ~is_seen)


def compute_cross_entropy(users: Tensor, items: Tensor, batch: EdgeBatch) -> Tensor:
    """Return the mean binary cross-entropy of σ(hᵤᵀhᵢ) as the probability of an edge."""
    user, item, is_valid = (
        torch.as_tensor(part, device=users.device)
        for part in (batch.user, batch.item, batch.is_valid)
    )
    logits = (embedding(user, users)[:, None] * embedding(item, items)).sum(dim=2)
    labels = torch.zeros_like(logits)
    labels[:, 0] = 1
    return binary_cross_entropy_with_logits(logits, labels, is_valid.to(logits.dtype))
