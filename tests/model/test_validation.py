"""The check before publishing: who is in it, and what it rejects."""

from dataclasses import replace

import numpy as np
import pytest

from pgcn.model.data.dataset import SECOND
from pgcn.model.data.event_types import FeedbackConfig
from pgcn.model.data.sequences import Sequences
from pgcn.model.data.synthetic import generate_shop
from pgcn.model.errors import ModelRejected
from pgcn.model.evaluation.acceptance import validate_model
from pgcn.model.evaluation.validation import MAX_QUERY_SHARE_PER_USER, ValidationSplit
from pgcn.model.recipes import build_config
from pgcn.model.training.run import train_model
from tests.model.small_datasets import build_events, concatenate_events

ITEM_COUNT = 200


def split_newest(dataset, known_event_count=None):
    sequences = Sequences.from_events(dataset.events, ITEM_COUNT, FeedbackConfig())
    return ValidationSplit.from_newest_events(
        dataset, FeedbackConfig(), sequences, 0, known_event_count
    )


@pytest.mark.parametrize("crawler_event_count", [150, 30_000])
@pytest.mark.parametrize("known_event_count", [None, 1700], ids=["cold", "warm"])
@pytest.mark.parametrize("seed", [0, 1])
def test_crawler_neither_shrinks_nor_dominates_validation(
    crawler_event_count, known_event_count, seed
):
    shop = generate_shop(1000, ITEM_COUNT, 2000, seed)
    start = shop.events.time.max() + SECOND
    crawler = build_events([(1000, n % ITEM_COUNT, start + n) for n in range(crawler_event_count)])
    crawled = replace(shop, events=concatenate_events(shop.events, crawler))
    expected_count = len(split_newest(shop, known_event_count).queries)
    users = split_newest(crawled, known_event_count).queries.user
    assert np.count_nonzero(users != 1000) >= 0.7 * expected_count > 25
    assert np.mean(users == 1000) <= 2 * MAX_QUERY_SHARE_PER_USER


def test_validation_of_few_equally_active_users_keeps_all_queries():
    shop = generate_shop(1, ITEM_COUNT, 1000)
    shop = replace(shop, events=replace(shop.events, user=np.arange(1000) % 5, user_count=5))
    split = split_newest(shop)
    assert len(split.queries) == pytest.approx(100, abs=2)


def test_wrong_popular_list_is_rejected_although_no_visit_is_a_first_visit():
    shop = generate_shop(400, ITEM_COUNT, 8000, categories=2)
    first_events = build_events([(user, 0, shop.events.time.min()) for user in range(400)])
    shop = replace(shop, events=concatenate_events(shop.events, first_events))
    shop.events.time[:] = np.random.default_rng(0).permutation(shop.events.time)
    split = split_newest(shop)
    assert (split.queries.end > split.queries.start).all()
    model = train_model(shop, build_config(epochs=1)).load_model()

    first_visits = validate_model(model, split)["check"]["first_visit"]
    assert first_visits["cases"] == len(set(split.queries.user))
    assert first_visits["model"]["mean"] > 0.8 * first_visits["popular"]["mean"]
    encoder = model.serving_model.encoder
    encoder.first_visit_weights = -encoder.first_visit_weights
    with pytest.raises(ModelRejected, match=r"first visits .* below popularity"):
        validate_model(model, split)
