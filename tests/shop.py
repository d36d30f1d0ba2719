"""A small, predictable shop: each user views consecutive items of one of four categories."""

import random

from pgcn.store.events import event_log
from pgcn.training.run import run_training
from pgcn.validation import parse_events

CATEGORIES = ("tea", "toys", "tools", "books")
CATEGORY_SIZE = 15
START_TIME = 1_700_000_000


def build_shop_events(users=120, seed=0):
    rng = random.Random(seed)
    return [
        {
            "user_id": f"user-{user}",
            "item_id": f"{CATEGORIES[user % len(CATEGORIES)]}-{(offset + step) % CATEGORY_SIZE}",
            "timestamp": START_TIME + 1000 * user + 60 * step,
        }
        for user in range(users)
        for offset in [rng.randrange(CATEGORY_SIZE)]
        for step in range(6)
    ]


def build_shop_items():
    return [
        {
            "item_id": f"{category}-{index}",
            "title": f"{category.title()} no. {index}",
            "categories": [category],
        }
        for category in CATEGORIES
        for index in range(CATEGORY_SIZE)
    ]


def build_priced_items():
    """An item's price is its index in its category. Three consecutive items share a family."""
    return [
        item
        | {"attributes": {"price": n % CATEGORY_SIZE, "family": n // 3, "stock": {"de": n % 2}}}
        for n, item in enumerate(build_shop_items())
    ]


def add_events(store, raw_events):
    with store.write() as connection:
        return event_log.append_batches(connection, [parse_events(raw_events)])[0].receipt


def train_and_publish(store, settings, **options):
    with store.try_training_lock() as lock:
        return run_training(store, settings, lock, **options)


def get_item_ids(response):
    assert response.status_code == 200, response.text
    return [item["item_id"] for item in response.json()["items"]]
