"""`explore` against random choice, in a simulated shop: `python -m benchmarks.exploration`.

A few of the shop's new items are planted with a high click rate. The figure is the number of
explored impressions until most of those have ten clicks, which is enough for popularity to show.
"""

from statistics import median

import numpy as np

from pgcn.model.arrays import Floats, Ints
from pgcn.model.data.dataset import DAY
from pgcn.model.data.event_types import FeedbackConfig
from pgcn.model.data.vocabulary import Vocabulary
from pgcn.model.features.decayed_counts import DecayedPopularity
from pgcn.model.ranking.candidates import Tier
from pgcn.model.ranking.catalog import CatalogItem
from pgcn.model.ranking.data_source import encode_histories
from pgcn.model.ranking.exposure import TRIAL, ItemTrials, estimate_visibility
from pgcn.model.ranking.item_store import ItemFeatureStore, ItemStatistics
from pgcn.model.ranking.memory_source import MemoryDataSource, UserHistories
from pgcn.model.ranking.pipeline import Pipeline
from pgcn.model.ranking.requests import RecommendationRequest
from pgcn.model.ranking.serving_model import ServingModel

NEW_ITEM_COUNT, OLD_ITEM_COUNT, PLANTED_COUNT = 200, 50, 10
BASELINE_RATES, PLANTED_RATES = (0.005, 0.04), (0.15, 0.25)  # for a user who looks
POSITION_BIAS = 0.7  # A user looks at position p with the chance p ** -POSITION_BIAS.
FOUND_CLICKS, FOUND_SHARE = 10, 0.8
USERS_PER_ROUND, MAX_ROUNDS = 50, 2000  # The totals are updated after each round.
REQUEST = RecommendationRequest(explore=2)
NOW = 1000 * DAY


def count_impressions(seed: int, is_random: bool) -> int:
    """Return how many impressions it takes to find FOUND_SHARE of the planted items."""
    random = np.random.default_rng(seed)
    item_ids = [f"item-{seed}-{row}" for row in range(NEW_ITEM_COUNT + OLD_ITEM_COUNT)]
    rates = random.uniform(*BASELINE_RATES, len(item_ids))
    planted = random.choice(NEW_ITEM_COUNT, PLANTED_COUNT, replace=False)
    rates[planted] = random.uniform(*PLANTED_RATES, PLANTED_COUNT)
    clicks = np.where(np.arange(len(item_ids)) < NEW_ITEM_COUNT, 0.0, 500.0)
    trials, impression_count = np.zeros(len(item_ids), TRIAL), 0
    store = ItemFeatureStore.create_empty(ServingModel(), FeedbackConfig())
    store = store.apply_updates([list(map(CatalogItem, item_ids))], [])
    for number in range(MAX_ROUNDS):
        if is_random:
            positions = np.tile(2 + 2 * np.arange(REQUEST.explore), USERS_PER_ROUND)
            rows = random.integers(NEW_ITEM_COUNT, size=len(positions))
        else:
            statistics = [build_statistics(item_ids, clicks)]
            store = store.apply_updates([], statistics, [ItemTrials(item_ids, trials)])
            rows, positions = explore_items(store, number)
            np.add.at(trials["exposure"], rows, list(map(estimate_visibility, positions)))
        np.add.at(clicks, rows, random.random(len(rows)) < rates[rows] * positions**-POSITION_BIAS)
        impression_count += len(rows)
        if np.mean(clicks[planted] >= FOUND_CLICKS) >= FOUND_SHARE:
            return impression_count
    raise RuntimeError(f"the planted items were not found in {MAX_ROUNDS} rounds")


def build_statistics(item_ids: list[str], clicks: Floats) -> ItemStatistics:
    popularity = DecayedPopularity.create_empty(len(item_ids))
    popularity.counts[:] = clicks[:, None]
    popularity.first[clicks > 0] = popularity.last[clicks > 0] = NOW
    return ItemStatistics(item_ids, clicks > 0, popularity)


def explore_items(store: ItemFeatureStore, round_number: int) -> tuple[Ints, Ints]:
    """Serve a list to each of a round's new users. Returns the explored rows and positions."""
    user_ids = [f"user-{round_number}-{index}" for index in range(USERS_PER_ROUND)]
    events = encode_histories([[]], store.index)
    histories = UserHistories(events, Vocabulary.from_ids([]))
    source = MemoryDataSource.from_ranges(histories, events.offsets[:-1], events.offsets[1:])
    listed = Pipeline(store).rank(REQUEST, user_ids, source, NOW).listed
    is_explored = listed.tier == Tier.EXPLORED
    return listed.row[is_explored], listed.get_ranks()[is_explored] + 1


if __name__ == "__main__":
    counts = np.array([[count_impressions(s, flag) for flag in (False, True)] for s in range(20)])
    ratios = counts[:, 0] / counts[:, 1]
    print(f"explore: {median(counts[:, 0]):,.0f}; random: {median(counts[:, 1]):,.0f}")
    print(f"ratio: median {median(ratios):.2f}, from {ratios.min():.2f} to {ratios.max():.2f}")
