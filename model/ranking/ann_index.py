"""For large catalogs: a quantised index that proposes a shortlist, to be scored exactly."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pgcn.model.arrays import Floats, Ints
from pgcn.model.data.snapshot import Arrays
from pgcn.model.features.item_vectors import ItemVectors, build_similarity_queries
from pgcn.model.features.schema import POPULARITY_WIDTH, Popularity, get_vector_column

# From here on the vectors outgrow a core's cache, and reading them all is most of a request.
MIN_ITEMS = 8_000
_MAX_ITEMS_WITH_FINE_CODES = 50_000
_TARGET_RECALLS = 0.997, 0.99  # for users, and for similar items
_RECALL_DEPTH = 20  # a page of 10, with room for what filters drop
_SHORTLIST_SIZES = [multiple << power for power in range(5, 15) for multiple in (3, 4)]
_TRAINING_ITEM_COUNT = 20_000
_QUERY_BLOCKS = 0x2222  # faiss scans for four blocks of two queries at once, which fits AVX2
_MIN_LOGIT_RISE = 0.15  # The codes themselves are no more exact.
_MAX_RISEN_COUNT, _MAX_RISEN_SHARE = 512, 1 / 50  # whichever allows more items


@dataclass(frozen=True)
class AnnIndex:
    """4-bit product-quantized codes of the item vectors, searched by faiss."""

    codes: Any
    rotation: Floats  # maps a query to the space of the codes
    size: int  # the length of a shortlist
    # The mean popularity weights of hᵤ, and the logit that they gave each item at build time.
    popularity_weights: Floats | None
    popularity_logits: Floats | None

    @classmethod
    def load(cls, arrays: Arrays) -> AnnIndex | None:
        """Load what `build_index` returned."""
        if not arrays:
            return None
        import faiss  # Small catalogs are spared its memory.

        codes: Any = faiss.deserialize_index(arrays["codes"])
        codes.qbs, size = _QUERY_BLOCKS, int(arrays["size"][0])
        return cls(
            codes, arrays["rotation"], size, arrays.get("balance"), arrays.get("demand_then")
        )

    def search(self, queries: Floats, count: int) -> Ints:
        """Return the rows of about the best items: (query_count, count), padded with -1."""
        import faiss

        faiss.omp_set_num_threads(1)  # It is set per thread; workers are the parallelism.
        rotated = np.matmul(queries[:, : len(self.rotation)], self.rotation, dtype=np.float32)
        shape, pointer = (len(queries), count), faiss.swig_ptr
        scores, rows = np.empty(shape, np.float32), np.empty(shape, np.int64)
        self.codes.search_c(len(queries), pointer(rotated), count, pointer(scores), pointer(rows))
        return rows

    def find_stale_rows(self, items: ItemVectors) -> Ints:
        """Return the items that the index underrates: newer ones, and those now more popular."""
        count = len(items.trained)
        risen = np.zeros(0, np.int64)
        if self.popularity_weights is not None and self.popularity_logits is not None:
            logits = items.popularity[:count] @ self.popularity_weights
            rise = logits - self.popularity_logits
            rise -= np.median(rise[:: 1 + count // 2000])
            risen = np.flatnonzero(rise > _MIN_LOGIT_RISE)
            limit = max(_MAX_RISEN_COUNT, int(_MAX_RISEN_SHARE * count))
            if len(risen) > limit:
                risen = np.sort(risen[np.argpartition(-(logits + 2 * rise)[risen], limit)[:limit]])
        return np.concatenate((risen, np.arange(count, len(items))))


def _sample_similarity_queries(sample: Floats, direction_width: int, count: int) -> Floats:
    """Only items with unit directions are searched through the index."""
    sample = sample[:: 1 + len(sample) // max(1, count)]
    is_unit = np.isclose(np.linalg.norm(sample[:, :direction_width], axis=1), 1)
    return build_similarity_queries(sample[is_unit], direction_width)


def _fit_transforms(sample: Floats, queries: Floats, direction_width: int) -> tuple[Floats, Floats]:
    """Return a transform for items and one for queries, which keep inner products.

    Noise grows with the items' variance times the queries' energy. That product is least where the
    two have the same covariance. A random rotation then gives every code an equal part of it.
    """

    def raise_matrix(matrix: Floats, exponent: float) -> Floats:
        values, axes = np.linalg.eigh(matrix)
        powered: Floats = axes * values.clip(1e-14) ** exponent @ axes.T
        return powered

    width, varies = sample.shape[1], np.ptp(sample, axis=0) > 0
    queries = queries.astype(np.float64) * varies  # A constant column would add nothing but noise.
    energies = np.mean(queries**2, axis=0) + 1e-9
    mean_energy = energies[:direction_width].mean()
    energies[get_vector_column(Popularity.DORMANCY)] += (
        16 * mean_energy
    )  # Similar items weigh it, though users do not.
    # The diagonals leave room for queries and items that are unlike the samples.
    query_moments = queries.T @ queries / len(queries) + np.diag(
        0.3 * energies + 0.02 * mean_energy
    )
    item_covariance = np.cov(sample.T, bias=True)
    item_covariance += np.eye(width) * (
        0.01 * item_covariance.diagonal()[:direction_width].mean() + 1e-9
    )
    root, inverse_root = raise_matrix(item_covariance, 0.5), raise_matrix(item_covariance, -0.5)
    mean = inverse_root @ raise_matrix(root @ query_moments @ root, 0.5) @ inverse_root

    random_square = np.random.default_rng(0).normal(size=(width + -width % 4,) * 2)
    rotation = np.linalg.qr(random_square).Q[:width]
    query_transform = varies[:, None] * raise_matrix(mean, -0.5) @ rotation
    return (raise_matrix(mean, 0.5) @ rotation).astype(np.float32), query_transform.astype(
        np.float32
    )


def build_index(items: ItemVectors, sample_queries: Floats) -> Arrays:
    """An index of the model's items, with a shortlist just long enough for these users' best.

    It also serves searches for similar items. There is none if no shortlist is good enough.
    """
    import faiss

    if not len(sample_queries):
        return {}
    count = len(items.trained)
    sample = items.take(np.arange(0, count, 1 + count // _TRAINING_ITEM_COUNT))
    to_codes, rotation = _fit_transforms(sample, sample_queries, items.direction_width)
    centre, even_width = sample.mean(axis=0), rotation.shape[1]
    popularity_weights = sample_queries[:, -POPULARITY_WIDTH:].mean(axis=0)

    user_count = len(sample_queries)
    sample_queries = np.vstack(
        (sample_queries, _sample_similarity_queries(sample, items.direction_width, user_count))
    )

    per_item = even_width if count <= _MAX_ITEMS_WITH_FINE_CODES else even_width // 2
    codes: Any = faiss.IndexPQFastScan(even_width, per_item, 4, faiss.METRIC_INNER_PRODUCT)
    codes.pq.cp.niter = 10
    codes.train((sample - centre) @ to_codes)
    best = faiss.ResultHeap(len(sample_queries), _RECALL_DEPTH, keep_max=True)
    for rows in np.array_split(np.arange(count), 1 + count // _TRAINING_ITEM_COUNT):
        block = items.take(rows)
        codes.add((block - centre) @ to_codes)
        scores, indices = faiss.knn(sample_queries, block, best.k, faiss.METRIC_INNER_PRODUCT)
        best.add_result(scores, rows[indices])
    best.finalize()

    # A longer shortlist would save little over exact search.
    sizes = [size for size in _SHORTLIST_SIZES if size <= max(4096, count // 32)]
    proposed = codes.search(sample_queries @ rotation, sizes[-1])[1]
    # By score, since items with the same features and no events tie.
    recalls = np.zeros((len(proposed), len(sizes)))
    for index, (query, rows) in enumerate(zip(sample_queries, proposed, strict=True)):
        # Rounding grows with the terms of a score, even where they add up to about 0.
        min_score = best.D[index, -1] - 3e-7 * abs(query).sum()
        is_best = items.take(rows) @ query >= min_score
        recalls[index] = np.minimum(is_best.cumsum()[np.array(sizes) - 1] / _RECALL_DEPTH, 1)
    groups = list(zip(np.split(recalls, [user_count]), _TARGET_RECALLS, strict=True))
    for column, size in enumerate(sizes):
        if all(part[:, column].sum() >= target * len(part) for part, target in groups):
            return {
                "codes": faiss.serialize_index(codes),
                "rotation": rotation,
                "size": np.array([size]),
                "balance": popularity_weights,
                "demand_then": items.popularity[:count] @ popularity_weights,
            }
    return {}
