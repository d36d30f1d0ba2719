"""Builds the demo's catalog and events from the synthetic dataset, and stores them."""

from collections.abc import Iterator
from itertools import product
from random import Random

from pgcn import times
from pgcn.demo.catalog_data import (
    BRANDS,
    COMPLEMENTS,
    FIRST_NAMES,
    PRICES,
    PRODUCT_LINES,
    PRODUCTS_BY_CATEGORY,
)
from pgcn.model.data.synthetic import generate_shop
from pgcn.store import catalog
from pgcn.store.database import Store
from pgcn.store.events import event_log
from pgcn.validation import Event, ItemFields

USER_COUNT, EVENT_COUNT = 1000, 17_000

_PRODUCTS_PER_CATEGORY = 10
_COMPLEMENT_PURCHASE_PROBABILITY = 0.7


def seed_store(store: Store) -> tuple[list[ItemFields], list[Event]]:
    """Fill an empty store, and return its items and events."""
    rng = Random(0)
    items = _generate_items(rng)
    history = list(_generate_events(items, rng))
    with store.write() as connection:
        catalog.upsert_items(connection, items)
        event_log.append_batches(connection, [history])
    return items, history


def build_purchase(user_id: str, item: ItemFields, timestamp: int) -> Event:
    """Build a purchase event. One user's purchases in the same second share an `order_id`."""
    order_id = f"{user_id}-{timestamp // times.SECOND}"
    price = (item["attributes"] or {})["price"]
    return Event(user_id, item["item_id"], "purchase", timestamp, price=price, order_id=order_id)


def get_complement_row(row: int) -> int:
    """Return the row of the item that is bought together with the item at `row`."""
    rank, category_index = divmod(row, len(PRODUCTS_BY_CATEGORY))
    return (
        list(COMPLEMENTS.values())[category_index][rank % _PRODUCTS_PER_CATEGORY]
        * len(PRODUCTS_BY_CATEGORY)
        + category_index
    )


def _generate_events(items: list[ItemFields], rng: Random) -> Iterator[Event]:
    # The generator leaves its last day almost empty, so that day is put in the future.
    end = times.now() + times.DAY * 9 // 10
    log = generate_shop(
        USER_COUNT, len(items), EVENT_COUNT, categories=len(PRODUCTS_BY_CATEGORY), end=end
    ).events
    columns = (log.user.tolist(), log.item.tolist(), log.type.tolist(), log.time.tolist())
    for user, row, type_index, timestamp in zip(*columns, strict=True):
        if log.type_names[type_index] != "purchase":
            yield Event(
                _format_user_id(user), items[row]["item_id"], log.type_names[type_index], timestamp
            )
            continue
        yield build_purchase(_format_user_id(user), items[row], timestamp)
        if rng.random() < _COMPLEMENT_PURCHASE_PROBABILITY:
            yield build_purchase(_format_user_id(user), items[get_complement_row(row)], timestamp)


def _generate_items(rng: Random) -> list[ItemFields]:
    """Build the items in the generator's order: categories interleaved, best sellers first."""
    entries_by_rank = list(
        zip(*(products.split(", ") for products in PRODUCTS_BY_CATEGORY.values()), strict=True)
    )
    items: list[ItemFields] = []
    for edition, (rank, entries) in product(range(len(PRODUCT_LINES)), enumerate(entries_by_rank)):
        for category_index, (category, entry) in enumerate(
            zip(PRODUCTS_BY_CATEGORY, entries, strict=True)
        ):
            emoji, name = entry.split(" ", 1)
            line_index = (edition + rank + category_index) % len(PRODUCT_LINES)
            line_name, price_multiplier = list(PRODUCT_LINES.items())[line_index]
            attributes = {
                "emoji": emoji,
                "price": round(round(PRICES[category][rank] * price_multiplier) - 0.05, 2),
                "brand": BRANDS[(line_index + category_index) % len(BRANDS)],
                "family": name,
                "margin": rng.randrange(15, 60) / 100,
                "stock": max(0, rng.randrange(-10, 120)),
            }
            items.append(
                ItemFields(
                    item_id=f"sku-{1000 + len(items)}",
                    title=f"{line_name} {name}",
                    categories=[category],
                    attributes=attributes,
                )
            )
    return items


def _format_user_id(user: int) -> str:
    number, name_index = divmod(user, len(FIRST_NAMES))
    return f"{FIRST_NAMES[name_index]}-{number + 1}"
