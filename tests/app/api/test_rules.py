"""Business rules, baskets, buy-again lists and audiences, over HTTP and from the store."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pgcn import times
from pgcn.serving import audiences
from pgcn.store import audience_candidates
from pgcn.store.events import users
from pgcn.store.state import read_state
from tests.shop import (
    START_TIME,
    add_events,
    build_priced_items,
    build_shop_events,
    get_item_ids,
    train_and_publish,
)

sqlite_only = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)


@pytest.fixture
def api(shop_api):
    assert shop_api.put("/items", json=build_priced_items()).is_success
    return shop_api


def post_events(api, user_id, event_type, *item_ids):
    events = [{"user_id": user_id, "item_id": item_id, "type": event_type} for item_id in item_ids]
    assert api.post("/interactions", json=events).status_code == 201


def request_all_lists(api, **options):
    query_parameters = {
        n: json.dumps(v) if n in ("boost", "pin") else v for n, v in options.items()
    }
    paths = ("users/ann/recommendations", "users/stranger/recommendations", "users/bob/buy-again")
    paths += ("items/books-0/similar", "items/books-0/bought-together", "popular")
    all_item_ids = [item["item_id"] for item in build_priced_items()]
    bodies = (
        {"history": ["toys-1"]},
        {"basket": ["toys-1", "tea-1"]},
        {"candidates": all_item_ids},
    )
    return [
        *(api.get(f"/{path}", params=query_parameters) for path in paths),
        *(api.post("/recommendations", json=options | body) for body in bodies),
    ]


def test_every_list_applies_every_rule(api):
    post_events(api, "ann", "view", "tea-2")
    post_events(api, "bob", "purchase", *(item["item_id"] for item in build_priced_items()))
    for response in request_all_lists(
        api,
        k=6,
        filter="price < 9 AND stock.de > 0 AND NOT category = 'toys'",
        boost=[{"filter": "category = 'tools'", "factor": 1e9}],
        max_per="family:1",
        pin=[{"item_id": "toys-14", "position": 2}],
        fields=["price", "stock.de", "family", "category"],
    ):
        first, pinned, *others = response.json()["items"]
        assert (pinned["item_id"], pinned["source"], pinned["score"]) == ("toys-14", "pinned", None)
        rest = [item["attributes"] for item in (first, *others)]
        assert all(each["price"] < 9 and each["stock.de"] == 1 for each in rest)
        assert [each["category"] == ["tools"] for each in rest] == [True] * 3 + [False] * 2
        assert len({each["family"] for each in rest}) == 5


@sqlite_only
def test_a_boost_multiplies_the_odds(api):
    def get_odds(**options):
        body = {"history": ["tea-0"], "candidates": ["tea-2", "tea-3"], **options}
        items = api.post("/recommendations", json=body).json()["items"]
        return {item["item_id"]: item["score"] / (1 - item["score"]) for item in items}

    plain, boosted = get_odds(), get_odds(boost=[{"filter": "price = 3", "factor": 2.5}])
    assert boosted == pytest.approx(plain | {"tea-3": 2.5 * plain["tea-3"]}, rel=1e-4)


@sqlite_only
def test_boost_is_unscaled_when_similar_falls_back_to_popular(api):
    def fetch_item_ids(path, **options):
        query = {"k": 20, "exclude": "tea-0", **options}
        return [item["item_id"] for item in api.get(path, params=query).json()["items"]]

    boost = json.dumps([{"filter": "price > 5", "factor": 3}])
    popular = fetch_item_ids("/popular", boost=boost)
    assert popular != fetch_item_ids("/popular")
    assert fetch_item_ids("/items/tea-0/similar", boost=boost, strategy="popular") == popular
    assert fetch_item_ids("/items/unheard-of/similar", boost=boost) == popular


@sqlite_only
def test_invalid_options_are_reported_with_position(api):
    for option, value, detail in [
        ("filter", "price < 20 AND brand = acme", "at character 24: price < 20 AND brand = ▶acme"),
        ("filter", "price < 2 OR prize < 3", "no item has the attribute prize, at character 14"),
        ("boost", [{"filter": "margin > 1", "factor": 2}], "no item has the attribute margin"),
        ("boost", [{"filter": "price > 1", "factor": 0}], "boost.0.factor"),
        ("boost", [{"filter": " ", "factor": 2}], "boost.0.filter"),
        ("max_per", "colour:1", "no item has the attribute colour"),
        ("max_per", "family", "such as family:1"),
        ("fields", ["colour"], "no item has the attribute colour"),
        ("pin", [{"item_id": item, "position": 1} for item in "ab"], "two items at one position"),
        ("cursor", "AAAAAAAAAAAAAAAA", "must be the `next` of an earlier reply"),
        ("at", "tomorrow", "must be ISO 8601"),
    ]:
        for response in request_all_lists(api, **{option: value}):
            assert response.status_code == 422
            assert response.json()["field"].startswith(option)
            assert detail in response.json()["detail"]
    assert "not valid JSON" in api.get("/popular?boost=[{").json()["detail"]
    assert "not about one item" in api.get("/popular?filter=price<item.price").json()["detail"]
    for path in ("similar", "bought-together"):
        response = api.get(
            f"/items/tea-2/{path}?k=50&filter=price<item.price AND category=item.category"
        )
        assert sorted(get_item_ids(response)) == ["tea-0", "tea-1"]


@sqlite_only
def test_every_list_supports_pin_at_first_position(api):
    post_events(api, "ann", "view", "tea-2")
    for k in (1, 2):
        for response in request_all_lists(api, k=k, pin=[{"item_id": "toys-14", "position": 1}]):
            assert get_item_ids(response)[0] == "toys-14"
    assert 'pgcn_recommendations_total{source="pgcn"} 2.0' in api.get("/metrics").text


def test_pin_overrides_filters_but_not_hard_exclusions(api):
    post_events(api, "ann", "dislike", "tea-1")
    post_events(api, "ann", "view", *["tea-2"] * 300)
    api.patch("/items/tea-3", json={"available": False})
    pinned = ["tea-1", "tea-2", "tea-3", "tea-4", "tea-5", "unheard-of"]
    pins = [{"item_id": item, "position": n} for n, item in enumerate(pinned, 1)]
    body = {"user_id": "ann", "pin": pins, "exclude": ["tea-4"], "category": ["toys"], "k": 50}
    for extra_fields, expected in (
        ({}, {"tea-2": 2, "tea-5": 5}),
        ({"basket": ["tea-5"]}, {"tea-2": 2}),
    ):
        item_ids = get_item_ids(api.post("/recommendations", json=body | extra_fields))
        assert {item: n for n, item in enumerate(item_ids, 1) if item in pinned} == expected


@sqlite_only
def test_basket_and_history_items_are_excluded(shop, start_api):
    api = start_api(seen_types="purchase")
    input_ids = ["tea-1", "tea-2", "tea-3"]
    bodies = [
        {"history": input_ids},
        {"basket": input_ids},
        {"basket": input_ids, "exclude_seen": False},
    ]
    bodies += [
        {"basket": input_ids, "user_id": "user-0"},
        {"basket": input_ids, "candidates": [*input_ids, "tea-4"]},
    ]
    for body in bodies:
        item_ids = get_item_ids(api.post("/recommendations", json=body | {"k": 500}))
        assert "tea-4" in item_ids
        assert not set(input_ids) & set(item_ids)
    forwards, backwards = (
        api.post("/recommendations", json={"basket": b}) for b in (input_ids, input_ids[::-1])
    )
    assert get_item_ids(forwards) == get_item_ids(backwards)
    single_item_response = api.post("/recommendations", json={"basket": ["tea-1"]})
    assert get_item_ids(api.get("/items/tea-1/bought-together")) == get_item_ids(
        single_item_response
    )


@sqlite_only
def test_buy_again_lists_available_unreturned_purchases(api):
    post_events(api, "ann", "purchase", "tea-1", "tea-2", "toys-1", "toys-2")
    post_events(api, "ann", "view", "tea-3")
    post_events(api, "ann", "return", "toys-1")
    api.patch("/items/toys-2", json={"available": False})
    for strategy in ("pgcn", "popular"):
        assert sorted(get_item_ids(api.get(f"/users/ann/buy-again?strategy={strategy}"))) == [
            "tea-1",
            "tea-2",
        ]
    assert get_item_ids(api.get("/users/stranger/buy-again")) == []


def test_age_days_uses_created_at_or_first_appearance(api):
    def filter_item_ids(condition, **options):
        return sorted(
            get_item_ids(api.get("/popular", params={"filter": condition, "k": 9, **options}))
        )

    classic = {"item_id": "classic", "attributes": {"created_at": "1950-01-01"}}
    relaunched = {"item_id": "tea-1", "attributes": {"created_at": times.now() // 10**6 - 86_400}}
    undated = {"item_id": "undated", "attributes": {"created_at": "soon"}}
    api.put("/items", json=[{"item_id": "new"}, classic, relaunched, undated])
    assert filter_item_ids("age_days < 7") == ["new", "tea-1", "undated"]
    assert filter_item_ids("age_days > 27000") == ["classic"]
    assert filter_item_ids("age_days < 7", at="2100-01-01") == []
    assert filter_item_ids("age_days >= 0 AND age_days < 0.0001", at=START_TIME) == [
        build_shop_events()[0]["item_id"]
    ]

    def get_age_days():
        options = {"filter": "item_id = 'new'", "fields": "age_days", "at": "2100-01-01"}
        return api.get("/popular", params=options).json()["items"][0]["attributes"]["age_days"]

    before = get_age_days()
    api.patch("/items/new", json={"title": "Renamed"})
    assert get_age_days() == before


def test_price_update_is_served_immediately_without_triggering_training(api, shop):
    def get_edit_count():
        with shop.read() as connection:
            return read_state(connection).edits

    before, url = get_edit_count(), "/popular?filter=price < 0&fields=stock"
    assert get_item_ids(api.get(url)) == []
    api.patch("/items/tea-4", json={"attributes": {"price": -1, "family": 1, "stock": {"fr": 2}}})
    [item] = api.get(url).json()["items"]
    assert (item["item_id"], item["attributes"]) == ("tea-4", {"stock": {"fr": 2}})
    assert get_edit_count() == before
    api.delete("/items/tea-4")
    assert api.get("/popular?filter=stock.fr > 0").status_code == 422


@sqlite_only
def test_placement_keeps_serving_after_its_attribute_is_removed(api):
    saved = {"boost": [{"filter": "price > 3", "factor": 2}], "max_per": {"family": 1}}
    api.put("/placements/home", json=saved | {"filter": "NOT stock.de = 0", "fields": ["price"]})
    api.put("/items", json=[item | {"attributes": {}} for item in build_priced_items()])
    assert get_item_ids(api.get("/popular?placement=home")) == get_item_ids(api.get("/popular"))
    assert api.get("/popular?placement=home&filter=price>3").status_code == 422


@sqlite_only
def test_cursor_never_repeats_items_across_writes_and_model_swaps(api, shop, settings, start_api):
    item_ids, options = [], {"k": 9, "exclude_seen": False}
    post_events(api, "ann", "view", "tea-1")
    for page in range(10):
        response = api.get("/users/ann/recommendations", params=options)
        item_ids += get_item_ids(response)
        if not (cursor := response.json()["next"]):
            break
        options["cursor"] = cursor
        post_events(api, "ann", "view", f"{('toys', 'tea', 'books')[page % 3]}-{page}")
        if page == 1:
            add_events(shop, [{"user_id": "bob", "item_id": item} for item in ("a", "tea-1", "b")])
            version = train_and_publish(shop, settings.model_copy(update={"epochs": 1})).version
            api.post(f"/models/{version}/pin").raise_for_status()
            api = start_api()
    assert response.json()["model_version"] == 2
    assert sorted(item_ids) == sorted(
        ["a", "b", *(item["item_id"] for item in build_priced_items())]
    )


@sqlite_only
def test_cursor_pages_through_unknown_candidates(api):
    body = {"history": ["tea-0"], "candidates": ["x", "tea-1", "y", "tea-5", "z"], "k": 2}
    pages = [api.post("/recommendations", json=body)]
    while cursor := pages[-1].json()["next"]:
        pages.append(api.post("/recommendations", json=body | {"cursor": cursor}))
    assert list(map(get_item_ids, pages)) == [["tea-1", "tea-5"], ["x", "y"], ["z"]]


def get_audience(api, **options):
    response = api.get("/items/tea-5/audience", params=options)
    assert response.status_code == 200, response.text
    return {user["user_id"]: user["score"] for user in response.json()["users"]}


def test_audience_scores_match_user_list_scores(api):
    for user_id, event_type in (("buyer", "purchase"), ("critic", "dislike"), ("gone", "view")):
        post_events(api, user_id, event_type, "tea-5")
        post_events(api, user_id, "view", *["tea-3"] * 300, "tea-4")
    api.delete("/users/gone")
    scores, with_buyers = get_audience(api, k=500), get_audience(api, k=500, exclude_buyers=False)
    assert set(scores) == {f"user-{n}" for n in range(120)} == set(with_buyers) - {"buyer"}
    assert list(scores.values()) == sorted(scores.values(), reverse=True)
    best = get_audience(api, k=3)  # Users with one history tie, so either may come first.
    assert list(best.values()) == pytest.approx(list(scores.values())[:3], rel=1e-4)
    assert best == pytest.approx({user_id: scores[user_id] for user_id in best}, rel=1e-4)
    for user_id in ("buyer", *list(scores)[::30]):
        own_response = api.post(
            "/recommendations", json={"user_id": user_id, "candidates": ["tea-5"]}
        )
        assert with_buyers[user_id] == pytest.approx(
            own_response.json()["items"][0]["score"], rel=1e-3
        )
    assert api.get("/items/unheard-of/audience").status_code == 404


def test_capped_audience_scoring_finds_top_users(api, monkeypatch):
    best = list(get_audience(api, k=4).values())  # Users with one history tie.
    monkeypatch.setattr(audiences, "_MIN_SCORED_USERS", 20)  # of 120
    monkeypatch.setattr(audience_candidates, "_EVENTS_PER_RANGE", 100)
    assert list(get_audience(api, k=4).values()) == pytest.approx(best, rel=1e-4)


@sqlite_only
def test_user_erased_during_search_is_excluded_from_audience(api, shop, monkeypatch):
    first, second = get_audience(api, k=2)
    rank_users = audiences.rank_users

    def rank_and_erase(*arguments):
        ranked_users = list(rank_users(*arguments))
        users.erase_user(shop, first)
        return ranked_users

    monkeypatch.setattr(audiences, "rank_users", rank_and_erase)
    assert list(get_audience(api, k=1)) == [second]


ITEM_IDS = st.sampled_from(["tea-2", "tea-3", "toys-1", "books-0", "unheard-of"])
OPTIONS = st.fixed_dictionaries(
    {},
    optional={
        "k": st.sampled_from([1, 3, 500]),
        "offset": st.sampled_from([1, 55, 9999]),
        "exclude": st.lists(ITEM_IDS, min_size=1),
        "category": st.sampled_from([["tea"], ["tea", "none"], ["none"]]),
        "exclude_seen": st.booleans(),
        "explain": st.booleans(),
        "at": st.sampled_from(["1999-01-01T00:00:00Z", "2099-01-01T00:00:00Z"]),
        "filter": st.sampled_from(["price < 3", "price < 0", "age_days < 5 OR family = 1"]),
        "boost": st.just([{"filter": "stock.de > 0", "factor": 5}]),
        "max_per": st.sampled_from(["family:1", "category:2"]),
        "pin": st.tuples(ITEM_IDS, st.sampled_from([1, 2, 400])).map(
            lambda pin: [{"item_id": pin[0], "position": pin[1]}]
        ),
        "fields": st.just(["price", "age_days"]),
        "strategy": st.sampled_from(["pgcn", "popular"]),
    },
)


@sqlite_only
def test_request_and_placement_options_give_same_lists(api):
    post_events(api, "ann", "view", *["tea-2", "toys-1"] * 150)
    post_events(api, "bob", "purchase", "tea-2", "tea-3", "books-0")
    post_events(api, "bob", "dislike", "tea-3")
    api.app.service.recommender.catch_up()

    @settings(max_examples=20)
    @given(OPTIONS)
    def check_options(options):
        saved = options | {"k": options.get("k", 10), "at": options.get("at", START_TIME)}
        assert api.put("/placements/home", json=saved).is_success
        direct, placed = request_all_lists(api, **saved), request_all_lists(api, placement="home")
        for item_ids, under_placement in zip(
            map(get_item_ids, direct), map(get_item_ids, placed), strict=True
        ):
            assert item_ids == under_placement
            assert len(set(item_ids)) == len(item_ids) <= saved["k"]

    check_options()
