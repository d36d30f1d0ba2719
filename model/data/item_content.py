"""What the catalog says about items: content features, descriptions and the shop's embeddings."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import numpy as np

from pgcn.model.arrays import Array, Floats, Ints, Mask
from pgcn.model.data.vocabulary import LabelEncoder, hash_ids

MAX_REDUCED_WIDTH = 256


class ItemContent(NamedTuple):
    """The content of one item."""

    item_id: str
    features: Sequence[str] = ()
    description_words: Sequence[str] = ()
    embedding: Floats | None = None


class Tokens(NamedTuple):
    """One entry per pair of an item and a token that it has."""

    item: Ints = np.zeros(0, np.int32)
    hashes: Array = np.zeros(0, np.uint64)


class Embeddings(NamedTuple):
    """The shop's embeddings, after `reduce_embedding`."""

    item: Ints = np.zeros(0, np.int32)
    vectors: Floats = np.zeros((0, 0), np.float32)
    source_width: int = 0  # before the reduction


@dataclass(frozen=True)
class ItemFeatures:
    """One entry per pair of an item and a feature that it has, and the items' other content."""

    item: Ints
    feature: Ints  # an index into `names`
    names: list[str]
    descriptions: Tokens = field(default_factory=Tokens)
    embeddings: Embeddings = field(default_factory=Embeddings)

    @classmethod
    def from_contents(
        cls, contents: Iterable[ItemContent], items: LabelEncoder, embedding_width: int = 0
    ) -> ItemFeatures:
        """Encode `contents` in one pass. Features are numbered in sorted order.

        Args:
            contents: Each item at most once.
            items: Numbers the items. One that has no content is not added to it.
            embedding_width: Embeddings of another width are skipped. 0 takes that of the first.
        """
        names = LabelEncoder()
        featured, features, described, embedded = (array("i") for _ in range(4))
        words, vectors = bytearray(), bytearray()
        for content in contents:
            if not (content.features or content.description_words) and content.embedding is None:
                continue
            item = items[content.item_id]
            featured.extend([item] * len(content.features))
            features.extend(map(names.__getitem__, content.features))
            described.extend([item] * len(content.description_words))
            words += hash_ids(content.description_words).data
            if content.embedding is not None and content.embedding.any():
                embedding_width = embedding_width or len(content.embedding)
                if len(content.embedding) == embedding_width:
                    embedded.append(item)
                    vectors += reduce_embedding(content.embedding).data
        sorted_names, feature_rows = names.in_order()
        shape = len(embedded), min(embedding_width, MAX_REDUCED_WIDTH)
        matrix = np.frombuffer(vectors, np.float32).reshape(shape)
        return cls(
            np.asarray(featured),
            feature_rows[np.asarray(features)],
            sorted_names,
            Tokens(np.asarray(described), np.frombuffer(words, np.uint64)),
            Embeddings(np.asarray(embedded), matrix, embedding_width),
        )

    @property
    def tokens(self) -> Tokens:
        """The features, by hash."""
        return Tokens(self.item, hash_ids(self.names)[self.feature])

    @property
    def size(self) -> int:
        """The memory that training on this content takes, in units of one pair of a feature."""
        return len(self.item) + len(self.descriptions.item) // 3 + 10 * len(self.embeddings.item)

    def renumber_items(self, rows: Ints) -> ItemFeatures:
        """Return a copy in which item `n` is `rows[n]`."""
        descriptions = self.descriptions._replace(item=rows[self.descriptions.item])
        embeddings = self.embeddings._replace(item=rows[self.embeddings.item])
        return ItemFeatures(rows[self.item], self.feature, self.names, descriptions, embeddings)

    def mask_items(self, item_count: int) -> Mask:
        """Return whether each item has any content."""
        has_content = np.zeros(item_count, bool)
        for item in (self.item, self.descriptions.item, self.embeddings.item):
            has_content[item] = True
        return has_content


def reduce_embedding(embedding: Floats) -> Floats:
    """Scale a nonzero vector to length 1, and count-sketch it to MAX_REDUCED_WIDTH columns.

    The sketch preserves cosines approximately. Stored models depend on its signs.
    """
    width = len(embedding)
    signed = embedding * _compute_signs(width)  # in float64, where no square overflows
    sketch = np.bincount(np.arange(width) % MAX_REDUCED_WIDTH, signed / np.linalg.norm(signed))
    return sketch.astype(np.float32)


@cache
def _compute_signs(width: int) -> Floats:
    return np.where(hash_ids(list(map(str, range(width)))) & 1, 1.0, -1.0)
