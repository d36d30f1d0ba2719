"""More users never lower an item, one user never lifts it far, and a dislike raises nothing."""

from dataclasses import replace

import numpy as np
import pytest

from pgcn.model.data.dataset import DAY, SECOND
from pgcn.model.data.event_types import FeedbackConfig
from pgcn.model.data.synthetic import generate_shop
from pgcn.model.features.context import build_extreme_contexts
from pgcn.model.features.decayed_counts import DecayedPopularity
from pgcn.model.features.popularity import compute_popularity_features
from pgcn.model.features.schema import (
    CANDIDATE_WIDTH,
    CONTEXT_WIDTH,
    Dislike,
    Popularity,
    get_columns,
)
from pgcn.model.ranking.data_source import HistoryEvent
from pgcn.model.ranking.memory_source import build_item_store
from pgcn.model.ranking.pipeline import Pipeline
from pgcn.model.ranking.requests import RecommendationRequest
from pgcn.model.recipes import build_config, load_model
from pgcn.model.recipes.live.gating_constraints import constrain_weights
from pgcn.model.recipes.live.gating_fit import build_gating_prior
from pgcn.model.training.run import train_model
from tests.model.small_datasets import build_events, concatenate_events
from tests.model.synthetic_catalogs import DictDataSource

USER_COUNT, ITEM_COUNT = 200, 80
SHARES = slice(Popularity.SHARE_ALL_TIME + 1)


@pytest.fixture(scope="module", params=[0, 1])
def shop(request):
    return generate_shop(USER_COUNT, ITEM_COUNT, 3000, request.param)


@pytest.fixture(scope="module")
def model(shop):
    return load_model(train_model(shop, build_config(epochs=2)).snapshot)


def add_events(shop, rows, *event_types):
    """Return `shop` with an event of each of `event_types` for each `(user, item, time)`."""
    for event_type in event_types:
        added = build_events(rows)
        added.type[:] = shop.events.type_names.index(event_type)
        shop = replace(shop, events=concatenate_events(shop.events, added))
    return shop


def build_histories(shop):
    """Return a first visit, and histories that differ in length, repeats and time gap."""
    random, now = np.random.default_rng(0), int(shop.events.time.max())
    histories = {
        f"{length} events, {gap} ago": [
            HistoryEvent(shop.items.get_id(row), "purchase", now - gap - index // 3 * DAY)
            for index, row in enumerate(random.integers(ITEM_COUNT, size=length).tolist())
        ]
        for length in (0, 1, 10, 400)
        for gap in (SECOND, DAY, 2000 * DAY)
    }
    return DictDataSource(**histories), now


def compute_ranks(model, shop, source, now, **options):
    """Return each item's rank for each user of `source`: (user_count, ITEM_COUNT)."""
    pipeline = Pipeline(build_item_store(model, shop, FeedbackConfig(), every_item=True))
    request = RecommendationRequest(k=ITEM_COUNT, **options)
    listed = pipeline.rank(request, list(source), source, now).listed
    ranks = np.full((len(source), ITEM_COUNT), ITEM_COUNT)
    ranks[listed.query, listed.row] = listed.get_ranks()
    return ranks


def test_constraints_hold_in_every_context_and_keep_feasible_weights():
    random, prior = np.random.default_rng(0), build_gating_prior()
    np.testing.assert_allclose(constrain_weights(*prior), prior.weights, atol=1e-5)

    mean = random.normal(size=(CONTEXT_WIDTH, CANDIDATE_WIDTH))
    gates = build_extreme_contexts() @ constrain_weights(mean, np.eye(mean.size))
    popularity = gates[:, get_columns(Popularity)]
    assert popularity[:, SHARES].min() > -1e-5
    assert popularity[:, [Popularity.AGE, Popularity.DORMANCY]].max() < 1e-5
    assert gates[:, get_columns(Dislike)].min() > -1e-5


@pytest.mark.parametrize("stored_basket", [False, True])
def test_served_contexts_are_within_the_extreme_contexts(shop, model, stored_basket):
    source, now = build_histories(shop)
    pipeline = Pipeline(build_item_store(model, shop, FeedbackConfig()))
    request = RecommendationRequest(stored_basket=stored_basket)
    contexts = pipeline.rank(request, list(source), source, now).queries.encoding.context_features
    extremes = build_extreme_contexts()
    assert (contexts >= extremes.min(axis=0) - 1e-6).all()
    assert (contexts <= extremes.max(axis=0) + 1e-6).all()


@pytest.mark.parametrize("age_days", [0, 3, 30])
@pytest.mark.parametrize("buyer_count", [5, 200])
def test_more_buyers_never_lower_an_item(shop, model, age_days, buyer_count):
    source, now = build_histories(shop)
    before = compute_ranks(model, shop, source, now, exclude_seen=False)
    for item in np.bincount(shop.events.item).argsort()[::-20].tolist():
        time = max(now - age_days * DAY, shop.events.time[shop.events.item == item].min())
        rows = [(USER_COUNT + buyer, item, time) for buyer in range(buyer_count)]
        with_buyers = add_events(shop, rows, "purchase")
        after = compute_ranks(model, with_buyers, source, now, exclude_seen=False)
        assert (after[:, item] <= before[:, item]).all()


def test_recent_shares_of_a_new_item_need_a_second_user(shop):
    now = int(shop.events.time.max())

    def compute_shares(user_count):
        rows = [(USER_COUNT + user, ITEM_COUNT, now) for user in range(user_count)]
        events = add_events(shop, rows, "view", "purchase").events if rows else shop.events
        popularity = DecayedPopularity.from_events(events, ITEM_COUNT + 1, FeedbackConfig())
        return compute_popularity_features(popularity)[ITEM_COUNT, SHARES]

    no_user, one_user, two_users = map(compute_shares, range(3))
    assert (one_user - no_user).max() < 0.1
    assert (two_users - no_user)[Popularity.SHARE_1_HOUR] > 2


def test_low_ratings_bring_no_item_of_their_category_into_the_top_ten(shop, model):
    now, category = int(shop.events.time.max()), shop.features.feature
    liked = np.flatnonzero(category == category[0])[:5]
    history = [HistoryEvent(shop.items.get_id(row), "purchase", now - DAY) for row in liked]
    for disliked in set(category.tolist()) - {category[0]}:
        rows = np.flatnonzero(category == disliked)
        ratings = [HistoryEvent(shop.items.get_id(row), "rating", now, 1) for row in rows[:3]]
        source = DictDataSource(before=history, after=ratings + history)
        before, after = (compute_ranks(model, shop, source, now)[:, rows] < 10).sum(axis=1)
        assert after <= before
