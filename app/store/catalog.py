"""The optional catalog: titles, categories, attributes, availability and other content."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from sqlalchemy import Connection, Select, func, null, select

from pgcn import times
from pgcn.errors import NotFound, UserError
from pgcn.item_attributes import find_creation_time, normalize_amounts
from pgcn.model.arrays import Floats
from pgcn.model.data.item_content import ItemContent, ItemFeatures
from pgcn.model.data.vocabulary import UNKNOWN, LabelEncoder
from pgcn.model.ranking.catalog import EMBEDDING_DTYPE, CatalogItem
from pgcn.model.ranking.serving_model import ServingModel
from pgcn.store.database import Store
from pgcn.store.dialects import get_dialect
from pgcn.store.folding import fold
from pgcn.store.query import Query
from pgcn.store.schema import items
from pgcn.store.state import increment_counter

_ITEM_BATCH_SIZE = 1000
_TITLES = Query("""
    SELECT CAST({collect}({array}(item_id, title)) AS TEXT)
    FROM {texts} AS given CROSS JOIN items WHERE item_id = given.value AND title IS NOT NULL
""")
# Events have no index by item, so the few that are not yet aggregated are scanned.
_HAS_EVENTS = Query("""
    SELECT 1 FROM item_tallies WHERE item_id = :item_id AND events > 0
    UNION ALL
    SELECT 1 FROM events WHERE id > (SELECT tallied_through FROM state) AND item_id || '' = :item_id
    LIMIT 1
""")


class ItemRecord(NamedTuple):
    item_id: str
    title: str | None = None
    categories: Sequence[str] = ()
    attributes: Mapping[str, Any] = {}
    available: bool = True
    deleted: bool = False  # A soft delete, which keeps an item that has events out of lists.
    description: str | None = None
    url: str | None = None
    image_url: str | None = None
    embedding: bytes | None = None  # of EMBEDDING_DTYPE

    @property
    def embedding_width(self) -> int | None:
        return len(self.embedding) // EMBEDDING_DTYPE.itemsize if self.embedding else None

    def decode_embedding(self) -> Floats | None:
        return np.frombuffer(self.embedding, EMBEDDING_DTYPE) if self.embedding else None

    def apply_change(self, change: Mapping[str, Any]) -> ItemRecord:
        """Return a copy with the fields in `change`. An empty embedding clears the stored one."""
        item = self._replace(**change)
        return item._replace(embedding=None) if item.embedding == b"" else item

    def extract_content(self) -> ItemContent:
        return self.to_catalog_item().extract_content()

    def to_catalog_item(self, added_at: int | None = None) -> CatalogItem:
        """Convert to the ranking's representation. `added_at` is when the row was first stored."""
        attributes, created = normalize_amounts(self.attributes), None
        if creation := find_creation_time(attributes):
            name, created = creation
            if attributes.get("created_at") is None:
                attributes["created_at"] = attributes[name]
        is_listed = self.available and not self.deleted
        return CatalogItem(
            self.item_id,
            self.title,
            self.categories,
            attributes,
            is_listed,
            created,
            added_at,
            *self[6:],
        )


def encode_item_json(value: object) -> str:
    """Serialize items' fields as JSON, with each embedding in hexadecimal."""
    return json.dumps(value, default=bytes.hex)


def decode_item_json(fields: dict[str, Any]) -> dict[str, Any]:
    """Restore the embedding in one item's `fields`, as parsed from `encode_item_json`."""
    text = fields.get("embedding")
    return fields if text is None else fields | {"embedding": bytes.fromhex(text)}


def _select_items(*omitted: str) -> Select[Any]:
    """Select the fields of `ItemRecord`, with NULL for those in `omitted`."""
    return select(*(null() if name in omitted else items.c[name] for name in ItemRecord._fields))


_SELECT_ITEMS, _SELECT_WITHOUT_EMBEDDING = _select_items(), _select_items("embedding")


def upsert_items(connection: Connection, changes: Sequence[Mapping[str, Any]]) -> None:
    """Create or update at most 10,000 items. An omitted field keeps its value.

    Raises:
        UserError: The store would hold embeddings of two widths.
    """
    ids = [change["item_id"] for change in changes]
    before = get_items(connection, ids)
    after = dict(before)
    for item_id, change in zip(ids, changes, strict=True):
        after[item_id] = after.get(item_id, ItemRecord(item_id)).apply_change(
            {"deleted": False, **change}
        )

    changed = [item for item_id, item in after.items() if _has_changed(item, before.get(item_id))]
    if not changed:
        return
    check_embedding_widths(connection, changed)
    revision = increment_counter(connection, "revision")
    insert = get_dialect(connection).upsert(items)
    updated = {name: column for name, column in insert.excluded.items() if name != "added_at"}
    version_columns = {"revision": revision, "added_at": times.now()}
    connection.execute(
        insert.on_conflict_do_update(index_elements=["item_id"], set_=updated),
        [
            {
                **new._asdict(),
                **version_columns,
                "folded_title": new.title and fold(new.title),
                "embedding_width": new.embedding_width,
            }
            for new in changed
        ],
    )
    # Only a change to content requires retraining; price and stock do not.
    if any(_has_content_change(new, before.get(new.item_id, ItemRecord(""))) for new in changed):
        increment_counter(connection, "edits")


def check_embedding_widths(connection: Connection, changed: Sequence[ItemRecord]) -> None:
    """Raise `UserError` if storing `changed` would leave embeddings of two widths."""
    if not (embedded := [item for item in changed if item.embedding]):
        return
    is_unchanged = items.c.item_id.not_in([item.item_id for item in changed])
    query = select(items.c.item_id, items.c.embedding_width).where(items.c.embedding_width > 0)
    other = connection.execute(query.where(is_unchanged).limit(1)).first() or embedded[0]
    for item in embedded:
        if item.embedding_width != other.embedding_width:
            raise UserError(
                f"the embedding of item {item.item_id!r} has width {item.embedding_width}, and "
                f"that of item {other.item_id!r} has width {other.embedding_width}. All must have "
                "one width: to change it, first set every item's embedding to []"
            )


def _has_content_change(new: ItemRecord, old: ItemRecord) -> bool:
    if new.embedding != old.embedding:
        return True
    if _get_text_fields(new) == _get_text_fields(old):
        return False
    after, before = new.extract_content(), old.extract_content()
    return (after.features, after.description_words) != (before.features, before.description_words)


def _get_text_fields(item: ItemRecord) -> object:
    """Return the text that `extract_content` reads, which is cheaper to compare than its output."""
    texts = {name: text for name, text in item.attributes.items() if isinstance(text, str | list)}
    return item.title, item.categories, item.description, texts


def _has_changed(new: ItemRecord, old: ItemRecord | None) -> bool:
    # True == 1 in Python, but they differ in JSON.
    return old is None or new != old or repr(new.attributes) != repr(old.attributes)


def get_items(connection: Connection, item_ids: Collection[str]) -> dict[str, ItemRecord]:
    """Return the stored items among `item_ids`, including deleted ones."""
    rows = connection.execute(_SELECT_ITEMS.where(items.c.item_id.in_(item_ids)))
    return {row.item_id: ItemRecord(*row) for row in rows}


def get_item(connection: Connection, item_id: str) -> ItemRecord:
    """Return a catalog item, or a default record for an item that only has events.

    Raises:
        NotFound: The item is unknown or deleted.
    """
    item = get_items(connection, [item_id]).get(item_id)
    if item and not item.deleted:
        return item
    if not item and _HAS_EVENTS.execute(connection, item_id=item_id).first():
        return ItemRecord(item_id)
    raise NotFound(f"there is no item {item_id!r}")


def delete_item(connection: Connection, item_id: str) -> None:
    """Mark the item as deleted and clear its fields, or raise `NotFound`."""
    get_item(connection, item_id)
    upsert_items(connection, [ItemRecord(item_id, deleted=True)._asdict()])


def get_titles(connection: Connection, item_ids: Sequence[str]) -> dict[str, str]:
    """Return the title of each of `item_ids` that has one."""
    return dict(_TITLES.fetch_json(connection, item_ids))


def get_catalog_items(connection: Connection, item_ids: Sequence[str]) -> dict[str, CatalogItem]:
    """Like `get_items`, in the ranking's representation and without embeddings."""
    rows = connection.execute(_SELECT_WITHOUT_EMBEDDING.where(items.c.item_id.in_(item_ids)))
    return {row.item_id: ItemRecord(*row).to_catalog_item() for row in rows}


def list_items_after(connection: Connection, after: str, limit: int) -> list[ItemRecord]:
    """Return up to `limit` items whose id sorts after `after`, including deleted ones."""
    query = _SELECT_ITEMS.where(items.c.item_id > after).order_by(items.c.item_id).limit(limit)
    return [ItemRecord(*row) for row in connection.execute(query)]


def iterate_changed_items(
    connection: Connection, since: int, model: ServingModel
) -> Iterator[Sequence[CatalogItem]]:
    """Yield batches of the items that changed after the revision `since`.

    Only those for which `model` must infer a vector come with a description and an embedding.
    """
    has_content = items.c.description.is_not(None) | items.c.embedding_width.is_not(None)
    query = _select_items("description", "embedding").add_columns(items.c.added_at, has_content)
    result = connection.execute(query.where(items.c.revision > since))
    for batch in result.partitions(_ITEM_BATCH_SIZE):
        ids = [row.item_id for row in batch if row[-1] and model.encoder.scores_newer_items]
        newer_ids = list(compress(ids, model.snapshot.items.get_rows(ids) == UNKNOWN))
        newer = get_items(connection, newer_ids) if newer_ids else {}
        yield [
            (newer.get(row.item_id) or ItemRecord(*row[:-2])).to_catalog_item(row.added_at)
            for row in batch
        ]


def iterate_pages(store: Store) -> Iterator[list[ItemRecord]]:
    """Yield all items in order of id, with deleted ones. No connection is held between pages."""
    last_item_id = ""
    while True:
        with store.read() as connection:
            page = list_items_after(connection, last_item_id, _ITEM_BATCH_SIZE)
        if not page:
            return
        yield page
        last_item_id = page[-1].item_id


def iterate_contents(store: Store) -> Iterator[ItemContent]:
    """Yield the content of each item."""
    return (item.extract_content() for page in iterate_pages(store) for item in page)


def estimate_size(connection: Connection) -> tuple[int, int]:
    """Return the item count, and `ItemFeatures.size` as estimated from a sample."""
    count = connection.execute(select(func.count()).select_from(items)).scalar_one()
    sampled = items.c.item_id.in_(select(items.c.item_id).order_by(func.random()).limit(1000))
    rows = connection.execute(_SELECT_ITEMS.where(sampled))
    sample = [ItemRecord(*row).extract_content() for row in rows]
    size = ItemFeatures.from_contents(sample, LabelEncoder()).size
    return count, count * size // max(1, len(sample))
