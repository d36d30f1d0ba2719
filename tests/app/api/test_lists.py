import sys

import pytest

from tests.shop import (
    CATEGORIES,
    CATEGORY_SIZE,
    START_TIME,
    add_events,
    build_shop_items,
    get_item_ids,
)

ITEM_COUNT = len(CATEGORIES) * CATEGORY_SIZE


def post_events(api, user_id, *item_ids, **fields):
    events = [{"user_id": user_id, "item_id": item_id, **fields} for item_id in item_ids]
    assert api.post("/interactions", json=events).status_code == 201


def request_all_lists(api, **options):
    """Send the same `options` to each list route, and return the responses."""
    return [
        api.get("/users/user-0/recommendations", params=options | {"exclude_seen": False}),
        api.get("/users/stranger/recommendations", params=options),
        api.get("/items/books-0/similar", params=options),
        api.get("/items/unknown/similar", params=options),
        api.get("/popular", params=options),
        api.post("/recommendations", json=options | {"history": ["books-1"]}),
        api.post(
            "/recommendations",
            json=options | {"candidates": [item["item_id"] for item in build_shop_items()]},
        ),
    ]


def test_empty_store_returns_empty_list(api):
    expected = {"model_version": None, "items": [], "next": None}
    assert api.get("/users/ann/recommendations").json() == expected
    assert api.get("/readyz").status_code == 200
    assert api.get("/models").json()["reason"] == "there are no events yet"


def test_popular_items_are_served_before_first_model(api):
    for user in range(5):
        post_events(api, f"u{user}", "last-year", timestamp=START_TIME - 365 * 86_400)
        post_events(api, f"u{user}", "hated", type="dislike", timestamp=START_TIME)
    post_events(api, "u0", "viewed", timestamp=START_TIME)
    post_events(api, "u0", "bought", type="purchase", timestamp=START_TIME)
    response = api.get("/users/ann/recommendations")
    assert get_item_ids(response) == ["bought", "viewed", "last-year", "hated"]
    assert response.json()["items"][0] == {"item_id": "bought", "score": None, "source": "popular"}
    assert get_item_ids(api.get("/users/u1/recommendations")) == ["bought", "viewed"]


def test_new_user_list_reflects_each_event(shop_api):
    post_events(shop_api, "newcomer", "tea-3")
    response = shop_api.get("/users/newcomer/recommendations?k=3")
    assert "tea-4" in get_item_ids(response)
    assert response.json()["model_version"] == 1
    assert {item["source"] for item in response.json()["items"]} == {"pgcn"}
    post_events(shop_api, "newcomer", "toys-6", "toys-7", "toys-8")
    assert get_item_ids(shop_api.get("/users/newcomer/recommendations?k=1")) == ["toys-9"]


def test_scores_are_distinct_probabilities_in_order(shop_api):
    items = shop_api.get("/users/user-0/recommendations?k=50").json()["items"]
    scores = [item["score"] for item in items]
    assert scores == sorted(set(scores), reverse=True)
    assert 0 < scores[-1] < scores[0] < 1


def test_maximum_event_value_is_served(shop_api):
    post_events(shop_api, "ann", "tea-3", value=sys.float_info.max)
    assert "tea-4" in get_item_ids(shop_api.get("/users/ann/recommendations"))


def test_erasing_recent_event_preserves_popularity_of_old_events(api):
    post_events(api, "ann", "liked", "liked", "liked", "other", timestamp=START_TIME - 10**9)
    post_events(api, "bob", "liked", timestamp=START_TIME - 10**9)
    post_events(api, "zed", "liked")
    assert get_item_ids(api.get("/popular")) == ["liked", "other"]
    api.delete("/users/zed")
    assert get_item_ids(api.get("/popular")) == ["liked", "other"]


def test_unusable_history_falls_back_to_popular_items(shop_api):
    post_events(shop_api, "ann", "never-trained-on")
    post_events(shop_api, "ann", "tea-1", type="refund")
    items = shop_api.get("/users/ann/recommendations").json()["items"]
    assert [item["source"] for item in items] == ["popular"] * 10


def test_an_anonymous_history_ranks_as_a_stored_one_and_is_not_stored(shop_api):
    anonymous = shop_api.post("/recommendations", json={"history": ["tea-1", "tea-2"]})
    post_events(shop_api, "ann", "tea-1")
    mixed = shop_api.post("/recommendations", json={"user_id": "ann", "history": ["tea-2"]})
    assert len(shop_api.get("/users/ann/interactions").json()["interactions"]) == 1
    assert get_item_ids(anonymous)[0] == get_item_ids(mixed)[0] == "tea-3"
    assert not {"tea-1", "tea-2"} & {*get_item_ids(anonymous), *get_item_ids(mixed)}


def test_every_route_applies_filters(shop_api):
    shop_api.put("/items", json=build_shop_items())
    assert shop_api.patch("/items/tea-0", json={"available": False}).status_code == 200
    assert shop_api.delete("/items/tea-1").status_code == 204
    eligible = {f"tea-{index}" for index in range(3, CATEGORY_SIZE)}
    for response in request_all_lists(
        shop_api, k=len(eligible), category=["tea"], exclude=["tea-2"]
    ):
        assert set(get_item_ids(response)) == eligible
        assert all(item["title"].startswith("Tea no.") for item in response.json()["items"])
    for response in request_all_lists(shop_api, k=500):
        assert not {"tea-0", "tea-1"} & set(get_item_ids(response))
    for response in request_all_lists(shop_api, category=["no-such-category"]):
        assert get_item_ids(response) == []


def test_pages_concatenate_to_full_list(shop_api):
    shop_api.put("/items", json=[{"item_id": f"new-{n}"} for n in range(5)])
    pages = [request_all_lists(shop_api, k=13, offset=offset) for offset in range(0, 70, 13)]
    for full_list, *page_responses in zip(request_all_lists(shop_api, k=500), *pages, strict=True):
        assert [item for page in page_responses for item in get_item_ids(page)] == get_item_ids(
            full_list
        )
        assert len(set(get_item_ids(full_list))) == len(get_item_ids(full_list)) >= ITEM_COUNT


def test_popular_items_backfill_short_lists(shop_api):
    shop_api.put("/items", json=[{"item_id": "new"}])
    post_events(shop_api, "completist", *(item["item_id"] for item in build_shop_items()[1:]))
    assert sorted(get_item_ids(shop_api.get("/users/completist/recommendations"))) == [
        "new",
        "tea-0",
    ]
    # Nothing says what the new item is like.
    *similar, last = shop_api.get("/items/tea-0/similar?k=500").json()["items"]
    assert {item["source"] for item in similar} == {"pgcn"}
    assert last == {"item_id": "new", "score": None, "source": "popular"}


def test_all_candidates_are_returned_with_unknown_ones_last(shop_api):
    shop_api.patch("/items/toys-1", json={"available": False})
    candidates = ["mystery", "toys-0", "toys-1", "tea-1", "tea-2", "tea-2"]
    query = {"history": ["tea-0", "tea-1"], "candidates": candidates}
    ranked = get_item_ids(shop_api.post("/recommendations", json=query))
    assert (ranked[0], set(ranked[1:3]), ranked[3:]) == ("tea-2", {"tea-1", "toys-0"}, ["mystery"])
    assert "tea-1" not in get_item_ids(
        shop_api.post("/recommendations", json=query | {"exclude_seen": True})
    )
    assert get_item_ids(shop_api.post("/recommendations", json=query | {"candidates": []})) == []
    large_query = {"history": ["tea-0"], "candidates": list(range(10_000))}
    assert len(get_item_ids(shop_api.post("/recommendations", json=large_query))) == 10_000


def test_similar_items_share_category(shop_api):
    similar = get_item_ids(shop_api.get("/items/tools-5/similar?k=3"))
    assert "tools-5" not in similar
    assert all(item.startswith("tools-") for item in similar)


@pytest.mark.parametrize("later_events", [0, 300])
def test_seen_and_disliked_items_are_excluded_at_any_history_depth(shop, start_api, later_events):
    early_events = [
        ("tea-1", "view"),
        ("tea-2", "purchase"),
        ("tea-3", "purchase"),
        ("tea-3", "dislike"),
    ]
    early_events += [("tea-4", "dislike"), ("tea-4", "purchase")]
    add_events(
        shop,
        [
            {"user_id": "ann", "item_id": i, "type": t, "timestamp": n}
            for n, (i, t) in enumerate(early_events)
        ],
    )
    add_events(shop, [{"user_id": "ann", "item_id": "tea-0"}] * later_events)

    def get_listed_items(api, **options):
        listed = get_item_ids(api.get("/users/ann/recommendations", params={"k": 500, **options}))
        return sorted({"tea-1", "tea-2", "tea-3", "tea-4"} & set(listed))

    assert get_listed_items(start_api()) == []
    assert get_listed_items(start_api(), exclude_seen=False) == ["tea-1", "tea-2", "tea-4"]
    assert get_listed_items(start_api(seen_types="Purchase")) == ["tea-1"]


def test_removing_the_top_reason_lowers_the_score(shop_api):
    history = ["toys-2", "books-9", "tea-5"]
    assert "because" not in shop_api.post("/recommendations", json={"history": history}).text
    best = shop_api.post("/recommendations", json={"history": history, "explain": True}).json()[
        "items"
    ][0]
    reason = best["because"][0]["item_id"]
    assert reason.split("-")[0] == best["item_id"].split("-")[0]
    query_without_reason = {
        "history": [item for item in history if item != reason],
        "candidates": [best["item_id"]],
    }
    assert (
        shop_api.post("/recommendations", json=query_without_reason).json()["items"][0]["score"]
        < best["score"]
    )


def test_a_single_event_is_its_own_explanation(shop_api):
    post_events(shop_api, "ann", "tea-5")
    items = shop_api.get("/users/ann/recommendations?explain=true&k=2").json()["items"]
    assert [[reason["item_id"] for reason in item["because"]] for item in items] == [["tea-5"]] * 2


def test_out_of_range_options_are_reported_by_field(api):
    for field, value in [
        ("k", 501),
        ("k", 0),
        ("k", "x"),
        ("offset", -1),
        ("categories", "tea"),
        ("exclude", ["a"] * 1001),
    ]:
        for response in request_all_lists(api, **{field: value}):
            assert (response.status_code, response.json()["field"]) == (422, field)
    for field, value in [("history", ["a"] * 1001), ("candidates", ["a"] * 10_001), ("kk", 1)]:
        assert api.post("/recommendations", json={field: value}).json()["field"] == field
    for path in ("/users/%FF/recommendations", "/users/%00/interactions"):
        assert api.get(path).json()["field"] == "user_id"


def test_short_history_ranks_next_item_first(shop_api):
    for category in CATEGORIES:
        for first in range(CATEGORY_SIZE):
            *history, expected = (
                f"{category}-{(first + step) % CATEGORY_SIZE}" for step in range(3)
            )
            assert (
                get_item_ids(shop_api.post("/recommendations", json={"history": history}))[0]
                == expected
            )
