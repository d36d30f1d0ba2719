"""Embedding tables with sparse updates, whose cost depends only on the rows in a batch."""

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from pgcn.model.arrays import Ints, pack_pairs, unpack_pairs
from pgcn.model.data.paths import get_edge_rows
from pgcn.model.recipes.layers.pooling import NeighbourCluster
from pgcn.model.recipes.parallel import sum_rows_over_ranks


class EmbeddingTable:
    """A table that is read once per update, and trained by Adagrad with one accumulator per row."""

    def __init__(self, vectors: Tensor, learning_rate_multiplier: float = 1) -> None:
        self.vectors = vectors
        self.learning_rate_multiplier = learning_rate_multiplier
        self.squared_gradients = torch.zeros(len(vectors), device=vectors.device)
        self._pooling: csr_array | None = None

    def take(self, rows: Ints) -> Tensor:
        """Return the vectors of `rows`, which must be distinct."""
        self._rows, self._pooling = torch.as_tensor(rows, device=self.vectors.device).long(), None
        self._output = self.vectors.index_select(0, self._rows).requires_grad_()
        return self._output

    def pool(self, weights: csr_array) -> Tensor:
        """Return the product of `weights` and the table."""
        self._pooling = weights
        self._output = (
            NeighbourCluster(weights, self.vectors.device).pool(self.vectors).requires_grad_()
        )
        return self._output

    def compute_gradient(self) -> tuple[Tensor, Tensor]:
        """Return the rows that the last `take` or `pool` read, and the gradient of each."""
        assert self._output.grad is not None
        if self._pooling is None:
            return self._rows, self._output.grad
        rows, transpose = _transpose_nonempty_columns(self._pooling)
        device = self.vectors.device
        return torch.as_tensor(rows, device=device), NeighbourCluster(transpose, device).pool(
            self._output.grad
        )

    def apply_gradient(self, learning_rate: float, step: int) -> None:
        """Update those rows. Dividing the accumulator by `step` gives it the scale of Adam's."""
        rows, gradient = sum_rows_over_ranks(*self.compute_gradient())
        squares = self.squared_gradients[rows] + gradient.norm(dim=1).square() / gradient.shape[1]
        self.squared_gradients[rows] = squares
        step_size = learning_rate * self.learning_rate_multiplier
        gradient *= (-step_size * (squares / step + 1e-18).rsqrt())[:, None]
        self.vectors.index_add_(0, rows, gradient)


def _transpose_nonempty_columns(matrix: csr_array) -> tuple[Ints, csr_array]:
    """Return the nonempty columns and their transpose. Scipy's would visit every column."""
    keys = np.sort(pack_pairs(matrix.indices, np.arange(matrix.nnz)))
    columns, order = unpack_pairs(keys)
    starts = np.flatnonzero(np.diff(columns, prepend=-1, append=-1)).astype(np.int32)
    parts = matrix.data[order], get_edge_rows(matrix)[order], starts
    return columns[starts[:-1]], csr_array(parts, shape=(len(starts) - 1, matrix.shape[0]))
