"""Rules that depend on the user, the context, the time or a placement."""

import json
import time

import pytest

from pgcn import times
from pgcn.files.recommendations import rank_as_record_batch
from pgcn.options import ListOptions
from pgcn.store import catalog
from tests.shop import build_priced_items, get_item_ids

pytestmark = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)

IMPERSONAL_PATHS = "/popular", "/items/tea-0/similar", "/items/tea-0/bought-together"


@pytest.fixture
def api(shop_api):
    assert shop_api.put("/items", json=build_priced_items()).is_success
    return shop_api


def list_ids(api, path="/popular", **options):
    return get_item_ids(api.get(path, params={"k": 100} | options))


def test_users_of_one_batch_get_their_own_filter_and_boost(api):
    values = {"ann": "tea", "bob": "toys", "cat": "tea", "dan": None}
    users = [{"user_id": user, "attributes": {"likes": value}} for user, value in values.items()]
    assert api.put("/users", json=users).is_success
    ranker, rule = api.app.service.recommender.ranker, "category = user.likes"
    for options, expected in (
        ({"filter": rule}, ["tea", "toys", "tea"]),
        ({"boost": [{"filter": rule, "factor": 1e9}]}, ["tea", "toys", "tea"]),
    ):
        request = ListOptions(k=1, **options).build_request()
        item_lists = ranker.rank_batch([request._replace(user_id=user) for user in values])
        served = [item["item_id"] for item_list in item_lists for item in item_list["items"]]
        assert [item_id.split("-")[0] for item_id in served[:3]] == expected
        assert len(served) == (3 if "filter" in options else 4)
        with ranker.open_data_source() as source:
            batch = rank_as_record_batch(ranker.pipeline, source, request, [*values], times.now())
        assert batch["item_id"].to_pylist() == served
        assert batch["user_id"].to_pylist() == [*values][: len(served)]

    assert api.put("/users", json=[{"user_id": "ann", "attributes": {"likes": "books"}}]).is_success
    for path in (*IMPERSONAL_PATHS, "/users/ann/recommendations"):
        user = {"user_id": "ann"} if path in IMPERSONAL_PATHS else {}
        assert {each[:5] for each in list_ids(api, path, filter=rule, **user)} == {"books"}

    requests = [
        ListOptions(filter="stock.de = context.flag", context={"flag": flag}).build_request()
        for flag in (1, True)
    ]
    assert [len(item_list["items"]) for item_list in ranker.rank(requests)] == [10, 0]


def test_impersonal_lists_hide_dislikes_and_optionally_seen_items(api):
    events = [
        {"user_id": "ann", "item_id": "tea-1", "type": "dislike"},
        {"user_id": "ann", "item_id": "tea-2"},
    ]
    assert api.post("/interactions", json=events).is_success
    for path in (*IMPERSONAL_PATHS, "/items/unknown/similar"):
        visible = [item_id for item_id in list_ids(api, path) if item_id != "tea-1"]
        assert list_ids(api, path, user_id="ann") == visible
        visible.remove("tea-2")
        assert list_ids(api, path, user_id="ann", exclude_seen=True) == visible


def test_request_narrows_its_placement(api):
    items = [
        {"item_id": "tea-3", "categories": ["tea", "sale"]},
        {"item_id": "toys-3", "categories": ["toys", "sale"]},
    ]
    assert api.put("/items", json=items).is_success
    saved = {"filter": "price < 4 OR price = 9", "category": ["tea"], "exclude": ["tea-0"]}
    assert api.put("/placements/home", json=saved).is_success
    for options, expected in (
        ({"filter": "price > 2"}, [3, 9]),
        ({"filter": ""}, [1, 2, 3, 9]),
        ({"category": ["sale"]}, [3]),
        ({"category": ["toys"]}, []),
        ({"exclude": ["tea-1"]}, [2, 3, 9]),
    ):
        options["placement"] = "home"
        expected_ids = [f"tea-{index}" for index in expected]
        assert sorted(list_ids(api, **options)) == expected_ids
        assert sorted(get_item_ids(api.post("/recommendations", json=options))) == expected_ids


def test_commas_separate_values_unless_the_store_has_the_whole_value(api):
    all_ids = list_ids(api)
    assert list_ids(api, exclude=",".join(all_ids[1:])) == all_ids[:1]  # longer than any id
    assert len(list_ids(api, category="tea, toys")) == 30
    assert api.get("/popular?exclude=a,%ff").status_code == 422
    item = {"item_id": "tea-1,tea-2", "categories": ["tea, toys"]}
    assert api.put("/items", json=[item]).is_success
    assert list_ids(api, category="tea, toys") == [item["item_id"]]
    assert sorted(list_ids(api, exclude=item["item_id"])) == sorted(all_ids)


def test_schedules_and_release_dates_follow_the_clock(api):
    switch_time = time.time() + 3600
    items = [
        {"item_id": "new", "attributes": {"created_at": switch_time}},
        {"item_id": "tea-9", "attributes": {"published_at": switch_time}},
    ]
    assert api.put("/items", json=items).is_success
    saved = {
        "pin": [
            {"item_id": "toys-1", "position": 1, "ends_at": switch_time},
            {"item_id": "toys-2", "position": 1, "starts_at": switch_time},
            {"item_id": "new", "position": 3},
        ],
        "boost": [{"filter": "item_id = 'tea-9'", "factor": 1e9, "starts_at": switch_time}],
    }
    assert api.put("/placements/home", json=saved).is_success
    for path in (*IMPERSONAL_PATHS, "/users/user-1/recommendations"):
        before = list_ids(api, path, placement="home")
        assert before[0] == "toys-1"
        assert not {"new", "tea-9"} & {*before}
        after = list_ids(api, path, placement="home", at=switch_time)
        assert after[:3] == ["toys-2", "tea-9", "new"]

    release_time = time.time() + 0.3
    assert api.patch("/items/new", json={"attributes": {"created_at": release_time}}).is_success
    is_listed = "new" in list_ids(api, filter="item_id = 'new'")
    assert not is_listed or time.time() >= release_time
    time.sleep(max(0, release_time - time.time()))
    assert list_ids(api, filter="item_id = 'new'") == ["new"]

    pin = {"item_id": "tea-1", "position": 1}
    for pins, message in (
        ([pin | {"starts_at": 2, "ends_at": 1}], "ends_at must be after starts_at"),
        ([pin | {"ends_at": 2}, pin | {"starts_at": 1}], "pins one item twice"),
    ):
        assert message in api.get("/popular", params={"pin": json.dumps(pins)}).json()["detail"]


def test_prices_as_text_are_numbers_also_in_stored_items(api, store):
    attributes = {"price": "9.90", "variants": [{"sale_price": "€1.234,50"}], "size": "42"}
    attributes |= {"price_id": "7", "stock": {"madrid": "3"}, "cost": "1,234"}
    with store.write() as connection:
        catalog.upsert_items(connection, [{"item_id": "stored", "attributes": attributes}])
    assert api.put("/items", json=[{"item_id": "sent", "attributes": attributes}]).is_success
    numbers = {"price": 9.9, "variants": [{"sale_price": 1234.5}], "stock": {"madrid": 3}}
    assert api.get("/items/sent").json()["attributes"] == attributes | numbers
    assert sorted(list_ids(api, filter="price BETWEEN 9.5 AND 9.95")) == ["sent", "stored"]


def test_reason_names_the_source_of_the_score(api):
    def explain_item(item_id, **body):
        body |= {"candidates": [item_id], "explain": True}
        [item] = api.post("/recommendations", json=body).json()["items"]
        return item["reason"], [cause["item_id"] for cause in item.get("because", ())]

    assert explain_item("tea-6", history=["tea-5"]) == ("history", ["tea-5"])
    assert explain_item("tea-5", history=["tea-5"])[0] == "repeat"
    assert explain_item("toys-6", history=["tea-5"]) == ("trending", [])
    [similar] = api.get("/items/tea-0/similar?explain=true&k=1").json()["items"]
    assert (similar["reason"], similar["because"][0]["item_id"]) == ("history", "tea-0")

    events = [{"user_id": f"buyer-{n}", "item_id": "hit", "type": "purchase"} for n in range(50)]
    assert api.post("/interactions", json=events).is_success
    assert explain_item("hit", history=["tea-5"]) == ("new", [])
    popular = api.get("/popular?explain=true&k=2").json()["items"]
    assert [item["reason"] for item in popular] == ["new", "trending"]


def test_reason_ignores_the_level_of_the_logits(api, monkeypatch):
    def list_reasons():
        body = {"history": ["tea-5"], "explain": True, "k": 30}
        return [item["reason"] for item in api.post("/recommendations", json=body).json()["items"]]

    expected = list_reasons()
    assert {"history", "trending"} <= {*expected}
    # Where baskets are large, the chances of all items add up to far more than 1.
    store = api.app.service.recommender.ranker.item_store
    space = store.search_space
    monkeypatch.setitem(vars(space), "popularity_logits", space.popularity_logits + 3)
    store._rule_cache[0].clear()
    assert list_reasons() == expected
