"""hᵢ: each item's learned columns, followed by its popularity features."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pgcn.model.arrays import Floats, Ints, make_readonly
from pgcn.model.features.schema import POPULARITY_WIDTH, Popularity, get_vector_column
from pgcn.model.jit import kernel, prefetch

_PREFETCH_DISTANCE, _CACHE_LINE_BYTES = 6, 64


class ItemMatrices(NamedTuple):
    """The arrays of `ItemVectors`, as kernels take them."""

    trained: Floats
    cold: Floats
    popularity: Floats


@dataclass(frozen=True, eq=False)
class ItemVectors:
    """hᵢ of all items. It is held in three arrays, since they change at different rates."""

    trained: Floats  # (model_item_count, learned_width), shared between processes
    cold: Floats  # (newer_item_count, learned_width), inferred from content
    popularity: Floats  # (item_count, POPULARITY_WIDTH)
    direction_width: int  # the leading columns, which say what an item is like

    def __len__(self) -> int:
        return len(self.popularity)

    @property
    def width(self) -> int:
        return int(self.trained.shape[1] + POPULARITY_WIDTH)

    @cached_property
    def matrices(self) -> ItemMatrices:
        return ItemMatrices(*map(make_readonly, (self.trained, self.cold, self.popularity)))

    def take(self, rows: Ints) -> Floats:
        """Return hᵢ of the items in `rows`, with shape (len(rows), width)."""
        return _gather_vectors(self.matrices, np.ascontiguousarray(rows, np.int64))

    def get_directions(self, rows: Ints) -> Floats:
        """Return shape (len(rows), direction_width). An item with no embedding has zeros."""
        return self.take(rows)[:, : self.direction_width]

    def multiply(self, queries: Floats) -> Floats:
        """Return the inner product of each query with every item: (query_count, item_count)."""
        learned, trained_count = queries[:, :-POPULARITY_WIDTH], len(self.trained)
        products: Floats = queries[:, -POPULARITY_WIDTH:] @ self.popularity.T
        products[:, :trained_count] += learned @ self.trained.T
        if len(self.cold):
            products[:, trained_count:] += learned @ self.cold.T
        return products

    def multiply_rows(self, queries: Floats, rows: Ints) -> Floats:
        """Return inner products with the items `rows` alone: (query_count, len(rows))."""
        if len(queries) > 1:
            return queries @ self.take(rows).T
        # One query does not repay the copy.
        return compute_inner_products(self.matrices, queries, np.zeros_like(rows), rows)[None]


def build_similarity_queries(vectors: Floats, direction_width: int) -> Floats:
    """Convert item vectors to queries that score their direction, less up to 1 for dormancy."""
    queries = vectors.copy()
    queries[:, direction_width:] = 0
    queries[:, get_vector_column(Popularity.DORMANCY)] = -1
    return queries


@kernel
def get_learned_columns(items: ItemMatrices, row: int) -> Floats:
    """Return a view of one item's direction and `Item` features."""
    trained_count = len(items.trained)
    columns: Floats = items.trained[row] if row < trained_count else items.cold[row - trained_count]
    return columns


@kernel
def compute_inner_products(items: ItemMatrices, queries: Floats, query: Ints, row: Ints) -> Floats:
    """Return hᵤᵀhᵢ for each pair `(query[n], row[n])`."""
    trained, cold, popularity = items
    width, products = trained.shape[1], np.empty(len(row), np.float32)
    for index in range(len(row)):
        # Scattered rows miss the cache, and the wait would be most of the time.
        upcoming = row[min(index + _PREFETCH_DISTANCE, len(row) - 1)]
        for byte in range(0, trained.strides[0] + _CACHE_LINE_BYTES, _CACHE_LINE_BYTES):
            prefetch(np.int64(trained.ctypes.data) + upcoming * trained.strides[0] + byte)
        prefetch(np.int64(popularity.ctypes.data) + upcoming * popularity.strides[0])
        item, user, total = row[index], query[index], np.float32(0)
        if item < len(trained):
            for column in range(width):
                total += trained[item, column] * queries[user, column]
        else:
            for column in range(width):
                total += cold[item - len(trained), column] * queries[user, column]
        for column in range(POPULARITY_WIDTH):
            total += popularity[item, column] * queries[user, width + column]
        products[index] = total
    return products


@kernel
def _gather_vectors(items: ItemMatrices, rows: Ints) -> Floats:
    learned_width = items.trained.shape[1]
    vectors = np.empty((len(rows), learned_width + POPULARITY_WIDTH), np.float32)
    for index, row in enumerate(rows):
        learned = get_learned_columns(items, row)
        for column in range(learned_width):
            vectors[index, column] = learned[column]
        for column in range(POPULARITY_WIDTH):
            vectors[index, learned_width + column] = items.popularity[row, column]
    return vectors
