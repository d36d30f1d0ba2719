"""One user's repeated events have a bounded effect on what training shares between users."""

from collections import Counter, defaultdict
from dataclasses import replace
from itertools import permutations

import numpy as np
import pytest
from hypothesis import given
from scipy.sparse import csr_array

from pgcn.model.data.baskets import Baskets, has_real_dates
from pgcn.model.data.dataset import DAY, SECOND
from pgcn.model.data.event_types import FeedbackConfig
from pgcn.model.data.graphs import deduplicate_by_user
from pgcn.model.data.repeats import drop_outliers, limit_repeats
from pgcn.model.data.sequences import Sequences
from pgcn.model.data.synthetic import END, generate_shop
from pgcn.model.ranking.memory_source import build_item_store
from pgcn.model.ranking.pipeline import Pipeline
from pgcn.model.ranking.requests import RecommendationRequest
from pgcn.model.recipes import build_config, load_model
from pgcn.model.recipes.live.cooccurrence import compute_cooccurrence
from pgcn.model.recipes.live.neighbours import has_multi_item_baskets
from pgcn.model.training.run import train_model
from tests.model.small_datasets import ITEMS, build_events, concatenate_events, event_rows


def build_baskets(rows, item_count=ITEMS):
    return Baskets.from_sequences(
        Sequences.from_events(build_events(rows), item_count, FeedbackConfig())
    )


def compute_shares(rows, item_count=ITEMS):
    graph = compute_cooccurrence(build_baskets(rows, item_count))
    parts = graph["shares"], graph["items"], graph["starts"]
    return csr_array(parts, shape=(item_count, item_count)).toarray()


def test_repeat_limit_grows_with_the_user_count_of_the_item():
    other_users = [(user, 0, 0) for user in range(1, 100)]
    orders = [(0, item, time) for time in range(300) for item in (0, 1, 1)]
    kept = limit_repeats(build_baskets(other_users + orders)).basket_items
    assert kept.time[(kept.user == 0) & (kept.item == 0)].tolist() == list(range(10))
    assert kept.time[kept.item == 1].tolist() == [0, 1]
    assert kept.lengths[1:].tolist() == [1] * 99


def test_repeats_are_kept_where_other_users_repeat_too():
    counts = [300, 40, 30]
    rows = [(user, 0, time) for user, count in enumerate(counts) for time in range(count)]
    assert limit_repeats(build_baskets(rows)).lengths.tolist() == [40, 40, 30]


def test_regular_item_of_large_baskets_is_kept():
    rows = [
        (0, item, week) for week in range(30) for item in (0, *range(1 + 20 * week, 21 + 20 * week))
    ]
    baskets = build_baskets(rows, 601)
    assert len(limit_repeats(drop_outliers(baskets)).basket_items) == len(rows)


@pytest.mark.parametrize("basket_size", [1, 2, 20])
def test_outlier_loses_all_repeats_and_keeps_other_events(basket_size):
    others = [(user, item, item) for user in range(1, 10) for item in range(21)]
    orders = [(0, item, time) for time in range(300) for item in range(basket_size)]
    kept = drop_outliers(build_baskets([*others, *orders, (0, 20, 300)], 21)).basket_items
    assert kept.item[kept.user == 0].tolist() == [20]
    assert len(kept) == len(others) + 1


def test_outlier_is_kept_if_no_other_transition_exists():
    baskets = build_baskets([(0, time % 2, time) for time in range(300)])
    assert len(limit_repeats(drop_outliers(baskets))) == 4


def test_subsequence_counts_once_per_user():
    keys = deduplicate_by_user(np.array([0, 0, 0, 0, 1, 2]), np.array([7, 5, 7, 7, 5, 5]))
    assert Counter(keys.tolist()) == {5: 3, 7: 1}


def test_one_user_decides_neither_baskets_nor_dates():
    orders = [(0, item, time) for time in range(300) for item in (0, 1)]
    assert not has_multi_item_baskets(build_baskets(orders))
    events = build_events(orders + [(user, 0, END - user * DAY) for user in range(1, 20)])
    assert has_real_dates(events.user, events.time)


@given(event_rows)
def test_cooccurrence_has_exactly_the_pairs_that_share_a_basket(rows):
    baskets = defaultdict(set)
    for user, item, time in rows:
        baskets[user, time].add(item)
    expected = {pair for items in baskets.values() for pair in permutations(items, 2)}
    shares = compute_shares(rows)
    assert set(zip(*shares.nonzero(), strict=True)) == expected
    assert (shares.sum(axis=1) < 1).all()


def test_cooccurrence_counts_users():
    """Item 0 is with item 1 for 20 users, with item 2 for one, and with item 3 for two."""
    rows = [(user, item, 1000 + user) for user in range(20) for item in (0, 1)]
    rows += [(20, item, time) for time in range(2000, 2020) for item in (0, 2, 3)]
    rows += [(21, item, 0) for item in (0, 3)]
    rows += [(user, item, 0) for user in range(22, 500) for item in (4, 5)]
    shares = compute_shares(rows)[0]
    assert 0 < shares[2] < shares[3] < shares[1] / 3


def test_pair_needs_two_users_if_few_users_of_the_item_have_baskets():
    rows = [(user, 0, 0) for user in range(20)]
    rows += [(20, item, time) for time in range(20) for item in (0, 1, 2)]
    rows += [(21, item, 0) for item in (0, 2)]
    assert np.flatnonzero(compute_shares(rows)[0]).tolist() == [2]


@pytest.mark.parametrize(("seed", "order_count"), [(0, 300), (1, 300), (0, 20)])
@pytest.mark.parametrize("time_step", [0, 60 * SECOND], ids=["orders", "transitions"])
def test_repeated_pair_decides_neither_similar_nor_bought_together(seed, order_count, time_step):
    shop = generate_shop(300, 80, 3000, seed)
    counts = np.bincount(shop.events.item, minlength=80)
    top, now = counts.argmax(), int(shop.events.time.max()) + 300 * SECOND
    is_unrelated = (shop.features.feature != shop.features.feature[top]) & (counts > 0)
    tail = np.flatnonzero(is_unrelated)[counts[is_unrelated].argmin()]
    rows = [
        (300, item, now - 900 * SECOND * order + time_step * line)
        for order in range(order_count)
        for line, item in enumerate((top, tail))
    ]
    orders = build_events(rows)
    orders.type[:] = shop.events.type_names.index("purchase")
    shop = replace(shop, events=concatenate_events(shop.events, orders))
    model = load_model(train_model(shop, build_config(seed=seed)).snapshot)
    requests = [
        RecommendationRequest(k=3, similar_to=f"item-{top}"),
        RecommendationRequest(k=3, basket=[f"item-{top}"]),
    ]
    pipeline = Pipeline(build_item_store(model, shop, FeedbackConfig()))
    for response in pipeline.recommend(requests, None, now):
        assert f"item-{tail}" not in [item["item_id"] for item in response["items"]]
