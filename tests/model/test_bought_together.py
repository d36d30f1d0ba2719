"""For one item, the items that shared its baskets come before all others."""

import numpy as np
import pytest

from pgcn.model.data.dataset import DAY, HOUR
from pgcn.model.data.event_types import FeedbackConfig
from pgcn.model.ranking.catalog import CatalogItem
from pgcn.model.ranking.memory_source import build_item_store
from pgcn.model.ranking.pipeline import Pipeline
from pgcn.model.ranking.requests import RecommendationRequest
from pgcn.model.recipes import build_config, load_model
from pgcn.model.training.run import train_model
from tests.model.small_datasets import build_dataset, build_events

ITEM_COUNT, NOW = 60, 19_000 * DAY
RARE_ITEM, COOCCURRING_ITEMS = "0", {"1", "57", "58", "59"}
SPARSE_ITEM = "56"


@pytest.fixture(scope="module")
def pipeline():
    """Item 1 shares its baskets with best sellers. They are in no basket with item 0."""
    random = np.random.default_rng(0)
    baskets = [[0, 1]] * 20 + [[0, 57], [0, 58], [0, 59]] * 2 + [[56, *range(4, 14)]]
    baskets += [[1, 2, 3, *random.integers(4, 56, size=2)] for _ in range(600)]
    rows = [
        (user, item, NOW - user * HOUR)
        for user, basket in zip(random.permutation(len(baskets)), baskets, strict=True)
        for item in basket
    ]
    dataset = build_dataset(build_events(rows), ITEM_COUNT)
    model = load_model(train_model(dataset, build_config(epochs=1)).snapshot)
    return Pipeline(build_item_store(model, dataset, FeedbackConfig(), [CatalogItem("new")]))


def recommend_ids(pipeline, item_id, **options):
    (response,) = pipeline.recommend(
        [RecommendationRequest(basket=[item_id], **options)], None, NOW
    )
    return [item["item_id"] for item in response["items"]]


def test_cooccurring_items_come_first(pipeline):
    assert set(recommend_ids(pipeline, RARE_ITEM, k=4)) == COOCCURRING_ITEMS
    without_first = recommend_ids(pipeline, RARE_ITEM, k=3, exclude=["1"])
    assert set(without_first) == COOCCURRING_ITEMS - {"1"}


def test_item_with_few_baskets_is_ranked_by_logit_alone(pipeline):
    request = RecommendationRequest(basket=[SPARSE_ITEM], k=ITEM_COUNT)
    (response,) = pipeline.recommend([request], None, NOW)
    scores = [item["score"] for item in response["items"]]
    assert scores == sorted(scores, reverse=True)


@pytest.mark.parametrize("item_id", [RARE_ITEM, "2", "new"])
def test_pages_join_into_a_list_of_all_other_items(pipeline, item_id):
    whole = recommend_ids(pipeline, item_id, k=100)
    assert sorted([item_id, *whole]) == sorted(["new", *map(str, range(ITEM_COUNT))])
    pages = [recommend_ids(pipeline, item_id, k=3, offset=offset) for offset in range(0, 63, 3)]
    assert [listed_id for page in pages for listed_id in page] == whole
