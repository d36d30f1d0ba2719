"""The network of `live`: an item layer over the graphs, and a user layer over the history."""

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor, nn
from torch.nn.functional import one_hot, pad

from pgcn.model.arrays import Array, Floats, Ints
from pgcn.model.recipes.devices import choose_precision
from pgcn.model.recipes.layers.convolution import Convolution
from pgcn.model.recipes.live.batches import TrainingQueries, Windows
from pgcn.model.recipes.live.embeddings import EmbeddingTable
from pgcn.model.recipes.live.hyperparameters import LiveHyperparameters
from pgcn.model.recipes.live.operations import pool_by_recency
from pgcn.model.recipes.live.user_layer import (
    DECAYS,
    GAP_BUCKET_COUNT,
    HIDDEN_WIDTH,
    INPUT_SCALE,
    WIDTH,
    convolve_users,
    normalize_vectors,
)

# Few users have each subsequence, so its embedding overfits quickly.
SUBSEQUENCE_LEARNING_RATE_MULTIPLIER = 0.15
_ITEM_BATCH_SIZE = 1 << 14
_ROW_MULTIPLE = 64


def pad_rows(rows: Ints) -> Ints:
    """Pad `rows` to a multiple of _ROW_MULTIPLE: torch compiles a bfloat16 kernel per shape."""
    return np.append(rows, np.full(-len(rows) % _ROW_MULTIPLE, rows[-1]))


class LiveNetwork(nn.Module):
    def __init__(
        self,
        clusters: csr_array,
        vertices: Floats,
        biases: Floats,
        subsequence_count: int,
        hyperparameters: LiveHyperparameters,
        device: torch.device,
    ) -> None:
        super().__init__()
        self.clusters, self.hyperparameters, self.device = clusters, hyperparameters, device
        self.cluster_count = clusters.shape[0] // len(biases)
        self.precision = choose_precision(device)
        self.vertices = EmbeddingTable(self.to_tensor(vertices))
        self.biases = EmbeddingTable(self.to_tensor(biases)[:, None])
        self.subsequences = EmbeddingTable(
            torch.zeros(subsequence_count + 1, WIDTH, device=device),
            SUBSEQUENCE_LEARNING_RATE_MULTIPLIER,
        )
        self.item_layer = Convolution(self.cluster_count - 1, WIDTH, gain=0.5)
        pooled_width = len(DECAYS) * WIDTH
        mean_filter = torch.eye(WIDTH).repeat(len(DECAYS), 1) / len(DECAYS)
        gated_filter = torch.randn(pooled_width, 2 * HIDDEN_WIDTH) * 0.6 * pooled_width**-0.5
        output = torch.randn(HIDDEN_WIDTH, WIDTH) * 0.3 * HIDDEN_WIDTH**-0.5
        filters = (
            torch.cat((mean_filter, gated_filter), dim=1)
            if hyperparameters.use_gated_unit
            else mean_filter
        )
        self.user_layer = nn.ParameterDict(
            {
                "filters": filters,
                "bias": torch.zeros(filters.shape[1]),
                "pauses": torch.zeros(GAP_BUCKET_COUNT, filters.shape[1]),
                "gains": torch.zeros(GAP_BUCKET_COUNT, len(DECAYS)),
                **({"output": output} if hyperparameters.use_gated_unit else {}),
            }
        )
        for name in ("pauses", "gains"):
            self.user_layer[name].requires_grad_(hyperparameters.use_time_gaps)
        self.to(device)

    @property
    def tables(self) -> dict[str, EmbeddingTable]:
        return {"vertices": self.vertices, "biases": self.biases, "subsequences": self.subsequences}

    def to_tensor(self, array: Array) -> Tensor:
        """Return `array` as a tensor on the network's device."""
        return torch.as_tensor(array, device=self.device)

    def embed_items(self, rows: Ints) -> Tensor:
        """Return the normalized hᵢ = eᵢ + Σ (W z + b) of each item: (len(rows), WIDTH)."""
        first_rows = pad_rows(rows)[:, None] * self.cluster_count
        weights = self.clusters[(first_rows + np.arange(self.cluster_count)).ravel()]
        pooled = self.vertices.pool(weights).view(len(first_rows), -1)
        embeddings, neighbours = torch.split(pooled, [WIDTH, pooled.shape[1] - WIDTH], dim=1)
        embeddings = embeddings + self.item_layer([neighbours.to(self.precision)])
        vectors: Tensor = normalize_vectors(embeddings)
        return vectors[: len(rows)]

    @torch.no_grad()
    def export_item_vectors(self) -> Floats:
        """Return (item_count, WIDTH + 2): each item's hᵢ, its bias, and an uninitialized column."""
        count = len(self.biases.vectors)
        vectors = np.empty((count, WIDTH + 2), np.float32)
        for start in range(0, count, _ITEM_BATCH_SIZE):
            rows = np.arange(start, min(count, start + _ITEM_BATCH_SIZE))
            vectors[rows, :WIDTH] = self.embed_items(rows).cpu().numpy()
        vectors[:, WIDTH] = self.biases.vectors[:, 0].cpu().numpy()
        return vectors

    def embed_users(self, neighbours: Tensor, windows: Windows, queries: TrainingQueries) -> Tensor:
        """Return the unnormalized hᵤ of each query, from one row of `neighbours` per entry."""
        weight = self.to_tensor(windows.weight)[:, None]
        sums, squares = neighbours * (INPUT_SCALE * weight), weight.square()
        pooled = pool_by_recency(
            *self._sum_groups((sums, squares), windows.basket),
            self.to_tensor(DECAYS),
            windows.batch_sizes,
        )
        if len(queries.partial_baskets.entry):
            entry = self.to_tensor(queries.partial_baskets.entry)
            sums, squares = self._sum_groups(
                (sums[entry], squares[entry]), queries.partial_baskets.group
            )
            partial_pooled = (sums * squares.rsqrt())[:, None].expand(-1, len(DECAYS), -1)
            pooled = torch.cat(
                (pooled.index_select(0, self.to_tensor(queries.last_basket)), partial_pooled)
            )
        pooled = pad(pooled.to(self.precision), (0, 0, 0, 0, 0, -len(pooled) % _ROW_MULTIPLE))
        gap_one_hot = one_hot(self.to_tensor(pad_rows(queries.gap_bucket)), GAP_BUCKET_COUNT).to(
            self.precision
        )
        filters = {name: weight.to(self.precision) for name, weight in self.user_layer.items()}
        vectors: Tensor = convolve_users(pooled, gap_one_hot, filters)
        return vectors.float()

    def _sum_groups(self, tables: tuple[Tensor, Tensor], group: Ints) -> tuple[Tensor, Tensor]:
        """Sum the rows of each table by `group`, which ascends from 0 without gaps."""
        if len(group) == group[-1] + 1:
            return tables
        first, second = (
            table.new_zeros(group[-1] + 1, table.shape[1]).index_add(
                0, self.to_tensor(group), table
            )
            for table in tables
        )
        return first, second
