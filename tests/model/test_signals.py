"""Types, features and popularity, on their own."""

from dataclasses import replace

import numpy as np
import pytest

from pgcn.model.data.dataset import DAY, HOUR
from pgcn.model.data.event_types import FeedbackConfig, infer_max_rating
from pgcn.model.data.feedback import compute_feedback
from pgcn.model.data.synthetic import generate_shop
from pgcn.model.errors import BadSetting
from pgcn.model.features.content import MAX_FEATURES, extract_content_features
from pgcn.model.features.decayed_counts import DecayedPopularity
from pgcn.model.features.popularity import DEFAULT_POPULARITY_WEIGHTS, compute_popularity_features
from pgcn.model.features.schema import Popularity
from pgcn.model.recipes import build_config
from tests.model.small_datasets import build_events, concatenate_events


@pytest.mark.parametrize(
    ("counts", "top"),
    [
        ({0: 3}, 5),
        ({0: 20, 1: 30}, 1),
        ({1: 500}, 1),
        ({2: 50, 5: 100, 100: 1}, 5),
        ({3: 10, 8: 10}, 10),
        ({40: 5, 95: 5}, 100),
    ],
)
def test_the_scale_of_ratings(counts, top):
    assert infer_max_rating(np.array(list(counts)), np.array(list(counts.values()))) == top


def test_a_weight_applies_to_every_spelling_of_its_type():
    feedback_config = FeedbackConfig({"purchase": 9, "buy": 7})
    assert [
        feedback_config.get_weight(t) for t in ("order completed", "buy", "addtocart", "x")
    ] == [
        9,
        7,
        2,
        1,
    ]
    with pytest.raises(BadSetting, match="can only be 0"):
        build_config(event_weights={"Impression": 0.1})


def test_an_event_halves_with_each_half_life_and_a_user_counts_once():
    rows = [(0, 0, 0), (1, 1, HOUR)] + [(2, 2, HOUR - n) for n in range(500)]
    popularity = DecayedPopularity.from_events(build_events(rows), 3, FeedbackConfig())
    np.testing.assert_allclose(popularity.counts, 1, rtol=1e-4)
    old, new, _ = np.exp(compute_popularity_features(popularity)[:, Popularity.SHARE_1_HOUR])
    assert 1.5 < new / old < 2


def test_one_click_after_a_long_gap_leaves_the_best_sellers_in_front():
    sold = [(user, item, user) for item in range(50) for user in range(400 - 8 * item)]
    columns = compute_popularity_features(
        DecayedPopularity.from_events(
            build_events([*sold, (0, 49, 3000 * DAY)]), 50, FeedbackConfig()
        )
    )
    assert np.argsort(-columns @ DEFAULT_POPULARITY_WEIGHTS)[:3].tolist() == [0, 1, 2]
    assert columns[:, Popularity.SHARE_ALL_TIME].argmin() == 49


def test_one_visitor_to_an_old_log_makes_no_best_seller_and_leaves_nothing_abandoned():
    log = generate_shop(3000, 2000, 30_000).events
    later = log.time.max() + 400 * DAY
    rare = np.bincount(log.item).argsort()[400:510]
    visit = build_events([(0, item, later) for item in rare], ["view"] * 109 + ["purchase"])
    visit.type[-1] = log.type_names.index("purchase")
    before, after = (
        compute_popularity_features(DecayedPopularity.from_events(each, 2000, FeedbackConfig()))
        for each in (log, concatenate_events(log, visit))
    )
    assert not np.isin(np.argsort(-after @ DEFAULT_POPULARITY_WEIGHTS)[:10], rare).any()
    assert after[:, Popularity.DORMANCY].mean() <= before[:, Popularity.DORMANCY].mean()


def test_features_are_what_describes_an_item_and_not_what_changes():
    attributes = {"brand": "Acme", "tags": ["red", 3], "price": "EUR 3", "stock": "low", "kg": 1.5}
    assert extract_content_features("Tea-Mug, 緑茶 a", ["kitchen"], attributes) == [
        "category:kitchen",
        "word:tea",
        "word:mug",
        "word:緑茶",
        "attribute:brand=acme",
        "attribute:tags=red",
        "words:tea mug",
        "words:mug 緑茶",
    ]
    many = [f"tag {n}" for n in range(100)]
    assert len(extract_content_features(None, many, {"tags": many})) == MAX_FEATURES


@pytest.mark.parametrize(("returned", "weight"), [(0.02, 4), (1, 0), (np.nan, 0)])
def test_partial_refund_preserves_a_purchase_without_quantity(returned, weight):
    events = build_events([(0, 0, 1), (0, 0, 2)], ["purchase", "refund"])
    events.value[1] = returned
    assert compute_feedback(events, FeedbackConfig()).weight.tolist() == [weight, 0]


@pytest.mark.parametrize(
    ("later_type", "is_disliked"),
    [("favorite", False), ("add_to_cart", False), ("wishlist", False), ("view", True)],
)
def test_later_interest_other_than_a_view_cancels_a_dislike(later_type, is_disliked):
    events = replace(
        build_events([(0, 0, 1), (0, 0, 2)]),
        type=np.arange(2, dtype=np.int32),
        type_names=["dislike", later_type],
    )
    feedback = compute_feedback(events, FeedbackConfig())
    assert feedback.disliked.tolist() == feedback.is_explicit_dislike.tolist() == [is_disliked] * 2
