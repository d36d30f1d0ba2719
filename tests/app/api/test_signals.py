"""What each type of event does to the lists, through the API."""

import pytest

from tests.processes import wait_until
from tests.shop import (
    CATEGORIES,
    CATEGORY_SIZE,
    START_TIME,
    add_events,
    build_shop_items,
    get_item_ids,
    train_and_publish,
)

NOW = START_TIME + 120_000  # just after the shop's last event
DAY = 86_400


def post_events(api, user_id, *item_ids, timestamp=NOW, **fields):
    events = [
        {"user_id": user_id, "item_id": item_id, "timestamp": timestamp + n, **fields}
        for n, item_id in enumerate(item_ids)
    ]
    assert api.post("/interactions", json=events).status_code == 201


def get_recommendations(api, user_id, **options):
    response = api.get(f"/users/{user_id}/recommendations", params={"k": 100, "at": NOW, **options})
    return response.json()["items"]


def compute_mean_rank(items, category):
    ranks = [n for n, item in enumerate(items) if item["item_id"].startswith(f"{category}-")]
    return sum(ranks) / len(ranks)


@pytest.mark.parametrize(
    "negative_fields", [{"type": "rating", "value": 0}, {"type": "Not Interested"}]
)
def test_negative_feedback_demotes_similar_items(shop_api, negative_fields):
    for user in ("ann", "bob"):
        post_events(shop_api, user, "tea-1")
    for user in ("ann", "only-against"):
        post_events(shop_api, user, "toys-2", "toys-7", "toys-12", **negative_fields)
    ann, bob, negative_only = (
        get_recommendations(shop_api, user) for user in ("ann", "bob", "only-against")
    )
    assert compute_mean_rank(ann, "toys") > compute_mean_rank(bob, "toys") + 3
    assert not [item for item in negative_only[:10] if item["item_id"].startswith("toys")]
    assert "toys-2" not in [
        item["item_id"] for item in get_recommendations(shop_api, "ann", exclude_seen=False)
    ]


def test_rating_polarity_follows_store_rating_scale(shop_api):
    post_events(shop_api, "ann", "tea-1", type="rating", value=4)
    assert get_recommendations(shop_api, "ann")[0]["source"] == "pgcn"
    for critic, source, max_rating in (("critic-1", "pgcn", 5), ("critic-2", "popular", 10)):
        post_events(shop_api, critic, *(f"books-{n}" for n in range(10)), type="rating", value=9)
        assert get_recommendations(shop_api, "ann")[0]["source"] == source
        assert shop_api.get("/models").json()["max_rating"] == max_rating
        assert f"ratings are out of {max_rating}" in shop_api.get("/").text


def test_max_rating_setting_overrides_the_inferred_scale(shop, start_api):
    api = start_api(max_rating=10)
    post_events(api, "ann", "tea-1", type="rating", value=4)
    assert get_recommendations(api, "ann")[0]["source"] == "popular"
    assert api.get("/models").json()["max_rating"] == 10


@pytest.mark.parametrize(
    ("event_type", "reversal_type"),
    [
        ("purchase", "return"),
        ("Order Completed", "Order Refunded"),
        ("add_to_cart", "remove_from_cart"),
    ],
)
def test_reversed_event_affects_neither_ranking_nor_reasons(shop_api, event_type, reversal_type):
    for user in ("ann", "bob"):
        post_events(shop_api, user, "tea-1", timestamp=NOW - 10)
    post_events(shop_api, "ann", "toys-3", type=event_type, timestamp=NOW - 5)
    assert get_recommendations(shop_api, "ann")[0]["item_id"] == "toys-4"
    post_events(shop_api, "ann", "toys-3", type=reversal_type)
    ann, bob = (get_recommendations(shop_api, user, explain=True, k=3) for user in ("ann", "bob"))
    assert [item["item_id"] for item in ann] == [item["item_id"] for item in bob]
    assert {reason["item_id"] for item in ann for reason in item["because"]} == {"tea-1"}


def test_partial_return_keeps_purchase(shop_api):
    post_events(shop_api, "ann", "toys-3", type="purchase", value=12, timestamp=NOW - 5)
    post_events(shop_api, "ann", "toys-3", type="return", value=2)
    assert get_recommendations(shop_api, "ann")[0]["item_id"] == "toys-4"


def test_impressions_do_not_change_lists(shop_api):
    post_events(shop_api, "ann", "tea-1")
    before = get_recommendations(shop_api, "ann"), get_item_ids(shop_api.get("/popular?k=100"))
    shown = [f"{category}-{index}" for category in CATEGORIES for index in range(CATEGORY_SIZE)]
    post_events(shop_api, "ann", *shown * 5, type="impression", timestamp=NOW + DAY)
    assert (
        get_recommendations(shop_api, "ann"),
        get_item_ids(shop_api.get("/popular?k=100")),
    ) == before


def test_popularity_counts_distinct_users(shop, shop_api):
    post_events(shop_api, "bot", *["gadget"] * 2000, timestamp=NOW - 2000)
    assert "gadget" not in get_item_ids(shop_api.get("/popular"))
    add_events(
        shop,
        [{"user_id": user_id, "item_id": "novelty", "timestamp": NOW} for user_id in range(40)],
    )
    wait_until(lambda: get_item_ids(shop_api.get("/popular"))[0] == "novelty", timeout=10)
    post_events(shop_api, "ann", "tea-1")
    [novelty] = [
        item for item in get_recommendations(shop_api, "ann", k=20) if item["item_id"] == "novelty"
    ]
    assert novelty["source"] == "pgcn"


def test_basket_item_order_does_not_affect_ranking(shop_api):
    lines = ["tea-1", "toys-5", "books-9"]
    for user, basket in (("ann", lines), ("bob", lines[::-1])):
        simultaneous_events = [{"item_id": item, "timestamp": NOW} for item in basket]
        shop_api.post(
            "/interactions",
            json=[e | {"user_id": user, "type": "purchase"} for e in simultaneous_events],
        )
    post_events(shop_api, "cy", *lines, type="purchase", order_id="o-1")
    untimed = [{"user_id": "di", "item_id": item, "type": "purchase"} for item in lines]
    shop_api.post("/interactions", json=untimed)
    ann, bob, cy, di = (
        get_recommendations(shop_api, user, k=10) for user in ("ann", "bob", "cy", "di")
    )
    assert ann == bob == cy != di
    assert di[0]["item_id"].startswith("books-")


def test_new_item_is_immediately_similar_to_items_sharing_title_words(shop, settings, start_api):
    api = start_api()
    api.put(
        "/items", json=[{"item_id": i["item_id"], "title": i["title"]} for i in build_shop_items()]
    )
    train_and_publish(shop, settings)
    api.put("/items", json=[{"item_id": "new", "title": "Smoked TEA"}])
    similar = api.get("/items/new/similar?k=5").json()["items"]
    assert [(item["item_id"][:4], item["source"]) for item in similar] == [("tea-", "pgcn")] * 5
    assert "new" in get_item_ids(api.get(f"/items/tea-3/similar?k={CATEGORY_SIZE}"))


def test_inactive_item_is_not_listed_as_similar(shop_api):
    nearest = get_item_ids(shop_api.get("/items/tea-5/similar"))[0]
    later = [
        {"user_id": "regular", "item_id": item["item_id"], "timestamp": NOW + 180 * DAY}
        for item in build_shop_items()
        if item["item_id"] != nearest
    ]
    shop_api.post("/interactions", json=later)
    assert nearest not in get_item_ids(shop_api.get("/items/tea-5/similar"))
