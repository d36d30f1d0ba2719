"""Novelty, diversity, rotation, explore and min_score, on catalogs in memory."""

from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.exploration import count_impressions
from pgcn.model.data.dataset import DAY
from pgcn.model.ranking.catalog import CatalogItem
from pgcn.model.ranking.data_source import HistoryEvent
from pgcn.model.ranking.exposure import TRIAL, ImpressionLog, ItemTrials
from pgcn.model.ranking.pipeline import Pipeline
from pgcn.options import ListOptions
from tests.model.synthetic_catalogs import (
    NEWER_ITEM_COUNT,
    NOW,
    DictDataSource,
    build_pipeline,
    build_statistics,
    build_views,
)

SUBJECTS = {
    "user": {"user_id": "ann"},
    "truncated": {"user_id": "bob"},
    "stranger": {"user_id": "nobody"},
    "similar": {"similar_to": "4"},
    "basket": {"basket": ["4"]},
    "viewed": {"user_id": "bob", "recently_viewed": True},
}


class ImpressionSource(DictDataSource):
    """Every user has had an impression of each of `item_ids` at `time`."""

    def __init__(self, item_ids=(), time=NOW):
        dislike = HistoryEvent("3", "dislike", 0)
        super().__init__(
            ann=[*build_views([1, 2, 9]), dislike], bob=[*build_views(range(9, 400)), dislike]
        )
        user_ids = [user_id for user_id in ("ann", "bob", "nobody") for _ in item_ids]
        self.log = ImpressionLog.from_columns(
            user_ids, [*item_ids] * 3, np.full(len(user_ids), time)
        )

    def read_impressions(self, user_ids, request, timestamp):
        return self.log.select(user_ids, timestamp)

    def read_titles(self, item_ids):
        return {}


@cache
def build_titled_pipeline(count=2000, indexed=False):
    items = [
        CatalogItem(str(row), f"brand{row % 3} model{row}", attributes={"family": row % 19})
        for row in range(count + NEWER_ITEM_COUNT)
    ]
    store = build_pipeline(count, indexed, has_duplicates=False).item_store
    return Pipeline(store.apply_updates([items], []))


def fetch_list(pipeline, source, subject="user", **options):
    request = ListOptions(**options).build_request(**SUBJECTS[subject])
    return pipeline.recommend([request], source, NOW)[0]


def fetch_ids(*arguments, **options):
    return [item["item_id"] for item in fetch_list(*arguments, **options)["items"]]


def find_explored(response):
    items = enumerate(response["items"], 1)
    return {position: item["item_id"] for position, item in items if item["source"] == "explore"}


controls = st.fixed_dictionaries(
    {
        **dict.fromkeys(("novelty", "diversity", "rotation"), st.sampled_from([0, 0.3, 1])),
        "explore": st.sampled_from([0, 2, 9]),
        "min_score": st.sampled_from([None, None, 0.01, 0.4]),
        "max_per": st.sampled_from([{}, {}, {"family": 1}, {"family": 3}]),
        "pin": st.sampled_from([[], [{"item_id": "7", "position": 4}]]),
        "strategy": st.sampled_from(["pgcn", "pgcn", "popular", "latest"]),
    }
)
catalogs = st.sampled_from([(30, False), (2000, False), (2000, True)])


@settings(max_examples=70)
@given(catalogs, st.sampled_from(list(SUBJECTS)), controls, st.sampled_from([3, 13]), st.booleans())
def test_pages_join_into_one_list(catalog, subject, options, k, has_offset):
    arguments = (
        build_titled_pipeline(*catalog),
        ImpressionSource(list(map(str, range(300)))),
        subject,
    )
    expected, offset, cursor = fetch_ids(*arguments, k=70, **options), 3 * has_offset, None
    assert len(set(expected)) == len(expected)
    assert "3" not in expected or subject in ("stranger", "similar", "basket")
    for start in range(offset, offset + 4 * k, k):
        assert fetch_ids(*arguments, k=k, offset=start, **options) == expected[start : start + k]
        page = fetch_list(*arguments, k=k, offset=offset, cursor=cursor, **options)
        assert [item["item_id"] for item in page["items"]] == expected[start : start + k]
        if not (cursor := page["next"]):
            assert start + k >= len(expected)
            break


@given(catalogs, st.sampled_from(list(SUBJECTS)), st.lists(controls, min_size=4, max_size=4))
def test_cursor_repeats_no_item_while_options_and_impressions_change(catalog, subject, by_page):
    pipeline, shown, cursor = build_titled_pipeline(*catalog), [], None
    for options in by_page:
        page = fetch_list(pipeline, ImpressionSource(shown), subject, cursor=cursor, **options)
        shown += [item["item_id"] for item in page["items"]]
        if not (cursor := page["next"]):
            break
    assert len(set(shown)) == len(shown)


def test_reordering_keeps_scores():
    arguments = build_titled_pipeline(), ImpressionSource(list(map(str, range(300))))
    plain = fetch_list(*arguments, k=80)["items"]
    reordered = fetch_list(*arguments, k=80, novelty=1, diversity=1, rotation=1)["items"]
    assert reordered != plain
    assert sorted(reordered, key=plain.index) == plain


@pytest.mark.parametrize("subject", ["user", "similar", "basket"])
def test_novelty_lowers_demand_of_listed_items(subject):
    pipeline = build_titled_pipeline()
    plain, novel = (
        pipeline.item_store.demand[list(map(int, item_ids))].sum()
        for novelty in (0, 1)
        for item_ids in [fetch_ids(pipeline, ImpressionSource(), subject, novelty=novelty)]
    )
    assert novel < plain


@pytest.mark.parametrize("subject", ["user", "stranger", "similar"])
def test_diversity_separates_near_identical_titles(subject):
    pipeline, source = build_titled_pipeline(), ImpressionSource()
    plain = fetch_ids(pipeline, source, subject)
    variants = [CatalogItem(item_id, "jumbo bag") for item_id in plain[:3]]
    pipeline = Pipeline(pipeline.item_store.apply_updates([variants], []))
    assert fetch_ids(pipeline, source, subject) == plain
    assert set(fetch_ids(pipeline, source, subject, diversity=1, k=5)) & {*plain[:3]} == {plain[0]}


def test_novelty_puts_rising_item_above_lasting_best_seller():
    statistics = build_statistics([0, 1], [900, 700])
    statistics.popularity.counts[0, -1] = 9000
    pipeline = Pipeline(build_titled_pipeline().item_store.apply_updates([], [statistics]))
    plain, novel = (
        fetch_ids(pipeline, ImpressionSource(), "stranger", novelty=novelty, k=40)
        for novelty in (0, 0.3)
    )
    assert plain.index("0") < plain.index("1")
    assert novel.index("0") > novel.index("1")


def test_rotation_demotes_ignored_item_and_fades():
    pipeline = build_titled_pipeline()
    first = fetch_ids(pipeline, ImpressionSource())[0]
    now, later, expired = (
        fetch_ids(pipeline, ImpressionSource([first] * 20, NOW - days * DAY), k=40, rotation=0.3)
        for days in (0, 13, 15)
    )
    assert now.index(first) > max(3, later.index(first))
    assert expired[0] == first


def test_rotation_skips_impressions_before_an_event_on_the_item():
    pipeline, options = (
        build_titled_pipeline(),
        {"exclude_seen": False, "boost": {"filter": "item_id = 9", "factor": 99}},
    )
    source = ImpressionSource(["1", "2", "9"] * 20, NOW - DAY)
    plain = fetch_ids(pipeline, source, **options)
    assert "9" in plain
    assert fetch_ids(pipeline, source, rotation=1, **options) == plain


@pytest.mark.parametrize("subject", ["user", "similar"])
def test_min_score_ends_the_list(subject):
    arguments = build_titled_pipeline(), ImpressionSource(), subject
    plain = fetch_list(*arguments)["items"]
    page = fetch_list(*arguments, min_score=(plain[3]["score"] + plain[4]["score"]) / 2)
    assert (page["items"], page["next"]) == (plain[:4], None)


def test_min_score_leaves_no_popular_items():
    assert fetch_ids(build_titled_pipeline(), ImpressionSource(), "stranger", min_score=0) == []


def test_explore_obeys_rules_and_takes_even_positions():
    pipeline, pin = build_titled_pipeline(), [{"item_id": "7", "position": 4}]
    options = {"explore": 3, "filter": "family < 12", "max_per": {"family": 1}, "pin": pin}
    page = fetch_list(pipeline, ImpressionSource(), "truncated", **options)
    explored, rows = find_explored(page), [int(item["item_id"]) for item in page["items"]]
    assert list(explored) == [2, 6, 8]
    assert len({row % 19 for row in rows}) == 10
    assert all(int(item) >= 400 and int(item) % 19 < 12 for item in explored.values())


def test_explore_stops_when_every_item_has_evidence():
    store, source = build_titled_pipeline(30).item_store, ImpressionSource()
    assert len(find_explored(fetch_list(Pipeline(store), source, explore=2))) == 2
    ignored = ItemTrials(list(map(str, range(20, 37))), np.full(17, np.array((200, 0), TRIAL)))
    pipeline = Pipeline(
        store.apply_updates([], [build_statistics(range(20), [20] * 20)], [ignored])
    )
    assert fetch_list(pipeline, source, explore=2) == fetch_list(pipeline, source)


def test_explore_needs_under_half_the_impressions_of_random_choice():
    assert count_impressions(0, is_random=False) < count_impressions(0, is_random=True) / 2
