"""The catalog in memory: each item's status, dates and attributes, by row."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from pgcn.model.arrays import Array, Ints, update_rows
from pgcn.model.data.item_content import ItemContent
from pgcn.model.features.content import extract_content_features, extract_description_words
from pgcn.model.ranking.attributes import CATEGORY, TITLE, Attributes, AttributeUpdates
from pgcn.model.ranking.item_terms import ItemTerms, hash_terms

# `fields` returns these like attributes. One that is not set falls back to the attribute.
TEXT_FIELDS = "description", "url", "image_url"
EMBEDDING_DTYPE = np.dtype("<f4")
_STATUS = np.dtype([("is_cataloged", "?"), ("is_withdrawn", "?")])
_DATES = np.dtype([("created", "f8"), ("added", "f8")])  # NaN where there is none


class CatalogItem(NamedTuple):
    """An item of the catalog."""

    item_id: str
    title: str | None = None
    categories: Sequence[str] = ()
    attributes: Mapping[str, Any] = {}
    listed: bool = True  # available, and not deleted
    created: int | None = None  # the timestamp in its `created_at`
    added: int | None = None  # when the catalog first had it
    description: str | None = None
    url: str | None = None
    image_url: str | None = None
    embedding: bytes | None = None  # of EMBEDDING_DTYPE

    @property
    def filter_attributes(self) -> Mapping[str, Any]:
        """What filters and caps can name. Workers hold these in memory."""
        return self.merge_attributes(("url", "image_url")) | {CATEGORY: self.categories or None}

    def merge_attributes(self, names: Sequence[str]) -> dict[str, Any]:
        """Return the title, the attributes, and the TEXT_FIELDS in `names` that are set."""
        fields = {name: text for name in names if (text := getattr(self, name)) is not None}
        return {TITLE: self.title, **self.attributes, **fields}

    def extract_content(self) -> ItemContent:
        """Return what the model reads of the item."""
        text = self.attributes.get("description") if self.description is None else self.description
        return ItemContent(
            self.item_id,
            extract_content_features(self.title, self.categories, self.attributes),
            extract_description_words(text) if isinstance(text, str) else [],
            np.frombuffer(self.embedding, EMBEDDING_DTYPE) if self.embedding else None,
        )


class CatalogUpdates:
    """Changed items, collected in batches so that each array is copied once."""

    def __init__(self) -> None:
        self.statuses: list[tuple[Ints, Array]] = []
        self.dates: list[tuple[Ints, Array]] = []
        self.terms: list[tuple[Ints, Array]] = []
        self.attributes = AttributeUpdates()
        self.has_titles = False

    def add(self, rows: Ints, items: Sequence[CatalogItem]) -> None:
        self.statuses.append((rows, np.array([(True, not item.listed) for item in items], _STATUS)))
        self.dates.append((rows, np.array([(item.created, item.added) for item in items], _DATES)))
        self.terms.append((rows, hash_terms((item.title, item.categories) for item in items)))
        self.attributes.add(rows, [item.filter_attributes for item in items])
        self.has_titles |= any(item.title for item in items)


@dataclass(frozen=True)
class Catalog:
    status: Array = field(default_factory=lambda: np.zeros(0, _STATUS))
    dates: Array = field(default_factory=lambda: np.zeros(0, _DATES))
    attributes: Attributes = field(default_factory=Attributes)
    has_titles: bool = False
    terms: ItemTerms = field(default_factory=ItemTerms)

    def apply_updates(self, updates: CatalogUpdates, item_count: int) -> Catalog:
        """Return a catalog of `item_count` rows, which shares the arrays that did not change."""
        terms = update_rows(self.terms.hashes, item_count, updates.terms, 0)
        return Catalog(
            update_rows(self.status, item_count, updates.statuses, 0),
            update_rows(self.dates, item_count, updates.dates, np.nan),
            self.attributes.apply_updates(updates.attributes, item_count),
            self.has_titles or updates.has_titles,
            self.terms if terms is self.terms.hashes else ItemTerms(terms),
        )
