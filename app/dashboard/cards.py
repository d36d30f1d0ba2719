"""The display data of an item."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from xxhash import xxh32_intdigest

from pgcn.dashboard.wording import iterate_named_items
from pgcn.model.ranking.requests import ItemList, RecommendationRequest
from pgcn.serving.ranker import StoreRanker
from pgcn.store import catalog, lookups
from pgcn.store.catalog import ItemRecord
from pgcn.store.database import Store

_MAX_EMOJI_LENGTH = 8  # code points
_WEB_URL = re.compile(r"https?://", re.IGNORECASE)


class ItemCard(NamedTuple):
    item_id: str
    name: str
    categories: Sequence[str]
    symbol: str
    hue: int  # shared by the items of a category
    status: Literal["unavailable", "deleted"] | None  # None if the item is eligible for lists
    image_url: str | None  # only an http or https URL
    attributes: Mapping[str, Any]  # as filters name them


def load_cards(store: Store, item_ids: Iterable[str]) -> dict[str, ItemCard]:
    """Return a card for each of `item_ids`, including those that are not in the catalog."""
    requested_ids = set(item_ids)
    with store.read() as connection:
        items = catalog.get_items(connection, requested_ids)
    return {
        item_id: _build_card(items.get(item_id) or ItemRecord(item_id)) for item_id in requested_ids
    }


def load_titles(store: Store, *option_sets: Mapping[str, Any]) -> dict[str, str]:
    """Return the titles of the items that any of `option_sets` pins or excludes."""
    item_ids = {item_id for options in option_sets for item_id in iterate_named_items(options)}
    with store.read() as connection:
        return catalog.get_titles(connection, list(item_ids))


def filter_existing_items(store: Store, item_ids: Iterable[str]) -> set[str]:
    """Return the `item_ids` that are in the catalog or have events, and are not deleted."""
    requested_ids = set(item_ids)
    with store.read() as connection:
        items = catalog.get_items(connection, requested_ids)
        event_only_ids = lookups.find_items_with_events(connection, requested_ids - items.keys())
    return event_only_ids | {item.item_id for item in items.values() if not item.deleted}


def iterate_item_ids(item_list: ItemList) -> Iterator[str]:
    """Yield the ids in `item_list`, including those in each item's `because`."""
    for item in item_list["items"]:
        yield item["item_id"]
        yield from (reason["item_id"] for reason in item.get("because", ()))


def get_popular_ids(ranker: StoreRanker, k: int, *categories: str) -> list[str]:
    """Return the `k` most popular items, restricted to `categories` if any are given."""
    return list(iterate_item_ids(ranker.rank([RecommendationRequest(k=k, category=categories)])[0]))


def _build_card(item: ItemRecord) -> ItemCard:
    name = (item.title or "").strip() or item.item_id
    emoji = item.attributes.get("emoji")
    has_emoji = isinstance(emoji, str) and 0 < len(emoji) <= _MAX_EMOJI_LENGTH
    attributes = item.to_catalog_item().filter_attributes
    image_url = attributes.get("image_url")
    return ItemCard(
        item.item_id,
        name,
        item.categories,
        symbol=str(emoji) if has_emoji else name[0].upper(),
        hue=xxh32_intdigest(next(iter(item.categories), item.item_id).encode()) % 360,
        status="deleted" if item.deleted else None if item.available else "unavailable",
        image_url=image_url if isinstance(image_url, str) and _WEB_URL.match(image_url) else None,
        attributes=attributes,
    )
