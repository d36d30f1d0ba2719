"""A synthetic dataset with long-tailed popularity and activity, preferences and transitions."""

import numpy as np

from pgcn.model.arrays import Floats, Ints, concatenate_ranges
from pgcn.model.data.dataset import DAY, SECOND, Dataset, Events
from pgcn.model.data.item_content import ItemFeatures
from pgcn.model.data.vocabulary import Vocabulary

SPAN = 90 * DAY
END = 1_767_225_600 * SECOND  # the start of 2026
TYPES = ["view", "cart", "purchase"]
VIEW = 0


def generate_shop(
    users: int, items: int, events: int, seed: int = 0, *, categories: int = 0, end: int = END
) -> Dataset:
    """Exactly `events` events over the 90 days before `end`, arriving in time order.

    Item i is in category i mod `categories` (by default about √items / 2 of them). A user has two
    favourite categories. A visit starts in one, and goes on to related items, carts and purchases.
    """
    random = np.random.default_rng(seed)
    categories = min(items, categories or max(1, round(items**0.5 / 2)))
    activity = random.lognormal(0, 1.1, users)
    min_length = int(events >= users)
    lengths = min_length + random.multinomial(
        events - min_length * users, activity / activity.sum()
    )
    user = np.repeat(np.arange(users, dtype=np.int32), lengths)
    starts_visit = (np.diff(user, prepend=-1) != 0) | (random.random(events) < 0.15)
    visit_starts = np.flatnonzero(starts_visit)
    visit_lengths = np.diff(visit_starts, append=events)

    favourites = _sample_power_law(random, np.full((users, 2), categories), 0.5)
    visit_category = favourites[
        user[visit_starts], (random.random(len(visit_starts)) < 0.3).astype(int)
    ]
    is_random_category = random.random(len(visit_category)) < 0.1
    visit_category[is_random_category] = random.integers(categories, size=is_random_category.sum())
    item, event_type = _generate_visits(
        random, visit_category, visit_starts, visit_lengths, items, categories
    )

    step = concatenate_ranges(np.zeros_like(visit_starts), visit_lengths)
    visit_times = end - SPAN + random.integers(SPAN - DAY, size=len(visit_starts))
    seconds = 60 * step + random.integers(50, size=events)
    time = np.repeat(visit_times // SECOND, visit_lengths) * SECOND + seconds * SECOND
    generated = Events(
        user, item, time, event_type, np.full(events, np.nan, np.float32), TYPES, users
    )
    rows = np.arange(items, dtype=np.int32)
    return Dataset(
        generated.take(np.argsort(time, kind="stable")),
        Vocabulary.from_ids(f"item-{row}" for row in range(items)),
        ItemFeatures(rows, rows % categories, [f"category:{row}" for row in range(categories)]),
    )


def _generate_visits(
    random: np.random.Generator,
    visit_category: Ints,
    starts: Ints,
    lengths: Ints,
    items: int,
    categories: int,
) -> tuple[Ints, Ints]:
    """Return the item and type of every event, vectorized over the visits."""

    def sample_items(category: Ints) -> Ints:
        sizes = (items - category + categories - 1) // categories
        return category + categories * _sample_power_law(random, sizes, 0.8)

    related = sample_items(np.repeat(np.arange(items)[:, None] % categories, 3, axis=1))
    item, event_type = np.zeros(lengths.sum(), np.int32), np.zeros(lengths.sum(), np.int16)
    item[starts] = sample_items(visit_category)
    for step in range(1, lengths.max(initial=0)):
        is_active = lengths > step
        visit_category, starts, lengths = (
            visit_category[is_active],
            starts[is_active],
            lengths[is_active],
        )
        indices = starts + step
        last_item, last_type = item[indices - 1], event_type[indices - 1]
        related_item = related[last_item, _sample_power_law(random, np.full(len(indices), 3), 0.8)]
        next_item = np.where(
            random.random(len(indices)) < 0.5, related_item, sample_items(visit_category)
        )
        converts = random.random(len(indices)) < np.array([0.1, 0.5, 0])[last_type]
        item[indices] = np.where(converts, last_item, next_item)
        event_type[indices] = np.where(converts, last_type + 1, VIEW)
    return item, event_type


def _sample_power_law(random: np.random.Generator, sizes: Ints, exponent: float) -> Ints:
    """Sample an integer below each of `sizes`, with P(n) about ∝ (n + 1)^-`exponent`."""
    power = 1 - exponent
    sample: Floats = (1 + random.random(sizes.shape) * ((sizes + 1) ** power - 1)) ** (1 / power)
    return np.minimum(sample.astype(np.int64), sizes) - 1
