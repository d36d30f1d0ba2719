"""A few hashed terms of each item, by which `diversity` recognizes near-identical items."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain

import numpy as np

from pgcn.model.arrays import Array, Floats, make_readonly
from pgcn.model.data.vocabulary import hash_ids
from pgcn.model.features.content import extract_words

TERM_COUNT = 8
_MAX_CATEGORIES = 2
_NO_TERM, _HASH_COUNT = 0, np.iinfo(np.uint16).max


def hash_terms(items: Iterable[tuple[str | None, Sequence[str]]]) -> Array:
    """Hash each (title, categories) to TERM_COUNT uint16 values, padded with _NO_TERM."""
    terms = [_extract_terms(title, categories) for title, categories in items]
    is_used = np.arange(TERM_COUNT) < np.array(list(map(len, terms)), np.int64)[:, None]
    hashes = np.full(is_used.shape, _NO_TERM, np.uint16)
    hashes[is_used] = 1 + hash_ids(list(chain.from_iterable(terms))) % _HASH_COUNT
    return hashes


def _extract_terms(title: str | None, categories: Sequence[str]) -> list[str]:
    """The first term is the title's first two words, which often name a product line."""
    words = extract_words(title or "")
    terms = [f":{name}" for name in categories[:_MAX_CATEGORIES]] + words
    return ["+".join(["", *(words or terms)[:2]]), *terms][:TERM_COUNT] if terms else []


@dataclass(frozen=True, eq=False)
class ItemTerms:
    """The terms of all items."""

    hashes: Array = field(default_factory=lambda: np.zeros((0, TERM_COUNT), np.uint16))

    @cached_property
    def weights(self) -> Floats:
        """Unit vectors over `hashes`. The first term makes half of a cosine, and IDF the rest."""
        item_counts = np.bincount(self.hashes.ravel(), minlength=1).clip(1)
        idf = np.log((1 + len(self.hashes)) / item_counts).astype(np.float32)
        idf[_NO_TERM] = 0
        weights = idf[self.hashes]
        weights[:, 0] = np.linalg.norm(weights[:, 1:], axis=1)
        return make_readonly(weights / (2**0.5 * weights[:, :1]).clip(1e-6))
