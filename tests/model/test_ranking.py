"""The stages of a list, beside a plain sort of every item."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pgcn.model.arrays import pack_pairs
from pgcn.model.data.dataset import DAY
from pgcn.model.features.item_vectors import ItemVectors
from pgcn.model.features.schema import POPULARITY_WIDTH, Popularity, get_vector_column
from pgcn.model.ranking.ann_index import MIN_ITEMS, build_index
from pgcn.model.ranking.data_source import HistoryEvent
from pgcn.model.ranking.pipeline import Pipeline
from pgcn.model.ranking.requests import RecommendationRequest
from tests.model.synthetic_catalogs import (
    CATEGORY_COUNT,
    NEWER_ITEM_COUNT,
    NOW,
    DictDataSource,
    build_pipeline,
    build_statistics,
    build_views,
    recommend_ids,
    sample_queries,
    sample_users,
    score_all_items,
)


@given(
    st.sampled_from([(1, False), (40, False), (900, False), (900, True), (MIN_ITEMS + 200, True)]),
    st.sets(st.integers(0, CATEGORY_COUNT), max_size=3),
    st.sampled_from([0, 1, 5, 300, 2600]),
    st.booleans(),
    st.sampled_from([24, 100, 500]),
    st.integers(0, 99),
)
def test_pages_hold_every_eligible_item_once(catalog, categories, length, exclude_seen, k, seed):
    pipeline, count = build_pipeline(*catalog), catalog[0] + NEWER_ITEM_COUNT
    random = np.random.default_rng(seed)
    own, excluded = random.integers(count // 2, size=length), random.integers(count, size=3)
    source = DictDataSource(ann=build_views(own))
    request = RecommendationRequest(
        k=k,
        user_id="ann",
        category=[f"c{number}" for number in categories],
        exclude=list(map(str, excluded)),
        exclude_seen=exclude_seen,
    )
    removed = {*excluded, *(own if exclude_seen else ())}
    eligible = [
        row
        for row in range(count)
        if row % 13 != 5
        and row not in removed
        and (not categories or row % CATEGORY_COUNT in categories)
    ]

    full_list = list(map(int, recommend_ids(pipeline, request._replace(k=count), source)))
    assert sorted(full_list) == eligible
    scores = score_all_items(pipeline, request, source)
    for offset in (0, k, 2 * k, max(0, len(full_list) - k // 2)):
        page = list(map(int, recommend_ids(pipeline, request._replace(offset=offset), source)))
        np.testing.assert_allclose(scores[page], scores[full_list[offset : offset + k]], atol=1e-5)
    if not pipeline.item_store.model.ann_index:
        assert (np.diff(scores[full_list]) < 1e-5).all()


def test_batched_requests_match_single_requests():
    pipeline = build_pipeline(MIN_ITEMS + 200, True)
    source = DictDataSource(ann=build_views(range(300)), bob=build_views([3, 9]))
    requests = [
        RecommendationRequest(user_id="ann"),
        RecommendationRequest(k=3),
        RecommendationRequest(user_id="nobody"),
        RecommendationRequest(user_id="bob"),
        RecommendationRequest(user_id="bob", exclude_seen=False, offset=700),
        RecommendationRequest(similar_to="8", category=["c1"]),
        RecommendationRequest(user_id="bob", candidates=["1", "2", "mystery"]),
        RecommendationRequest(basket=["4", "6"], k=30),
    ]
    together = [response["items"] for response in pipeline.recommend(requests, source, NOW)]
    for request, items in zip(requests, together, strict=True):
        assert [item["item_id"] for item in items] == recommend_ids(pipeline, request, source)


@pytest.mark.parametrize("category", [[], ["c1", "c2", "c3"]])
def test_approximate_search_keeps_its_recall_after_popularity_changes(category):
    indexed, exact = build_pipeline(MIN_ITEMS + 200, True), build_pipeline(MIN_ITEMS + 200, False)
    risen_rows = np.random.default_rng(0).choice(
        MIN_ITEMS + 200 + NEWER_ITEM_COUNT, 400, replace=False
    )
    surge = build_statistics(
        risen_rows, np.random.default_rng(1).integers(1, 300, 400), NOW + 5 * DAY
    )
    for change in ([], [surge]):
        approximate, reference = (
            Pipeline(each.item_store.apply_updates([], change)) for each in (indexed, exact)
        )
        request, source = RecommendationRequest(category=category), sample_users(exact, 100, seed=1)
        lists = (
            each.rank(request, list(source), source, NOW).listed
            for each in (approximate, reference)
        )
        found, best = (pack_pairs(listed.query, listed.row) for listed in lists)
        assert np.isin(best, found).mean() >= 0.99


def test_approximate_search_finds_similar_items():
    requests = [RecommendationRequest(similar_to=str(row)) for row in range(100)]
    found, best = (
        np.array([[item["score"] for item in response["items"]] for response in responses])
        for indexed in (True, False)
        for responses in [build_pipeline(MIN_ITEMS + 200, indexed).recommend(requests, None, NOW)]
    )
    assert (found >= best[:, -1:] - 1e-5).mean() >= 0.99


def test_a_huge_basket_still_counts_after_a_return():
    lines = [HistoryEvent(str(row), "purchase", NOW - DAY) for row in range(290)]
    lists = [
        recommend_ids(
            build_pipeline(900, False),
            RecommendationRequest(user_id="ann"),
            DictDataSource(ann=[HistoryEvent("0", "return", NOW), *basket]),
        )
        for basket in (lines, lines[::-1])
    ]
    assert (
        lists[0]
        == lists[1]
        != recommend_ids(
            build_pipeline(900, False), RecommendationRequest(exclude=list(map(str, range(290))))
        )
    )


def test_cancellation_check_aborts_the_search():
    def cancel():
        raise TimeoutError

    with pytest.raises(TimeoutError):
        build_pipeline(40, False).recommend([RecommendationRequest(offset=20)], {}, NOW, cancel)


def test_large_catalog_of_near_duplicates_gets_a_longer_shortlist():
    random = np.random.default_rng(0)
    vectors = random.normal(size=(200_000, 9)).astype(np.float32)
    # The codes cannot tell these apart, and they are every query's best.
    vectors[:5000] = 5 + 1e-3 * vectors[:5000]
    queries = np.pad(random.uniform(1, 2, size=(20, 9)), ((0, 0), (0, POPULARITY_WIDTH))).astype(
        "f4"
    )

    def index_prefix(count):
        popularity = np.zeros((count, POPULARITY_WIDTH), np.float32)
        return build_index(ItemVectors(vectors[:count], vectors[:0], popularity, 9), queries)

    assert index_prefix(200_000)["size"] == [6144]
    assert index_prefix(20_000) == {}


def test_scores_whose_terms_cancel_out_still_get_an_index():
    pipeline = build_pipeline(8200, False, has_duplicates=False)
    batch = sample_queries(pipeline, 200)
    items, queries = batch.items, batch.encoding.vectors
    expected = build_index(items, queries)["size"]
    queries[:, get_vector_column(Popularity.CONSTANT)] -= np.sort(items.multiply(queries))[:, -20]
    assert build_index(items, queries)["size"] == expected
