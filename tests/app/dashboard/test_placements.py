import re

import pytest

from tests.app.dashboard.helpers import extract_item_ids, extract_text
from tests.shop import build_priced_items, get_item_ids

sqlite_only = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)

RULES = {
    "k": 6,
    "filter": "price != 4",
    "boost": [{"filter": "item_id = 'toys-1'", "factor": 1e9}],
    "max_per": {"family": 2},
    "pin": [{"item_id": "books-2", "position": 2}],
    "explain": True,
}


@pytest.fixture
def api(shop_api):
    shop_api.put("/items", json=build_priced_items())
    shop_api.post("/interactions", json={"user_id": "ann", "item_id": "tea-2"})
    assert shop_api.put("/placements/home", json=RULES).is_success
    shop_api.app.service.recommender.catch_up()  # Keeps popularity stable between lists.
    return shop_api


def test_preview_matches_api_and_shows_rule_effects(api):
    page = api.get("/dashboard/placement?name=home&user=ann").text
    preview_html, *effects = re.split(r'<div class="effect"', page)
    assert extract_item_ids(preview_html) == get_item_ids(
        api.get("/users/ann/recommendations?placement=home")
    )
    removed, boosted, capped, pinned = map(extract_item_ids, effects)
    assert ("tea-4" in removed, boosted, pinned) == (True, ["toys-1"], ["books-2"])
    assert not set(capped) & set(extract_item_ids(preview_html))
    assert "matches 56 of 60 items" in effects[0]
    assert "→ 2" in effects[-1]
    assert api.get("/placements/home/report").json()["lists"] == 1


@sqlite_only
def test_preview_counts_matches_with_the_users_attributes(api):
    assert api.put("/users", json=[{"user_id": "ann", "attributes": {"budget": 2}}]).is_success
    assert api.put("/placements/home", json={"filter": "price < user.budget"}).is_success
    assert "matches 8 of 60 items" in api.get("/dashboard/placement?name=home&user=ann").text


@sqlite_only
def test_saving_preserves_api_only_options_and_rejects_errors(api):
    form = {"name": "home", "k": "3", "max_per.attribute": "category", "max_per.most": "1"}
    for invalid_fields in ({"filter": "prize < 3"}, {"filter": "", "k": "many"}):
        assert api.post("/dashboard/placement", params=form | invalid_fields).status_code == 422
    assert api.get("/placements/home").json()["k"] == 6
    assert api.post("/dashboard/placement", params=form | {"filter": ""}).is_success
    saved = {"k": 3, "max_per": {"category": 1}, "explain": True}
    assert api.get("/placements/home").json() == {"name": "home", "strategy": "pgcn", **saved}


@sqlite_only
def test_removed_attribute_is_reported(api):
    assert "needs a look" not in api.get("/dashboard/placements").text
    api.put("/items", json=[item | {"attributes": {"family": 1}} for item in build_priced_items()])
    for path in ("placements", "placement?name=home"):
        assert "No item has the attribute price" in extract_text(api.get(f"/dashboard/{path}"))


@sqlite_only
def test_an_empty_store_has_a_preview_of_every_kind(start_api):
    api = start_api()
    for kind in (
        "recommendations",
        "buy-again",
        "recently-viewed",
        "similar",
        "bought-together",
        "popular",
    ):
        page = api.get("/dashboard/placement", params={"name": "new", "kind": kind})
        assert "No item is left to list" in page.text


def test_an_item_shows_its_attributes_and_what_is_bought_with_it(api):
    page = api.get("/dashboard/item?id=tea-3")
    assert "price 3 family 1 stock.de 1 category tea age_days" in extract_text(page)
    together = page.text.partition('id="together"')[2]
    assert extract_item_ids(together) == get_item_ids(api.get("/items/tea-3/bought-together"))


@sqlite_only
def test_rules_that_match_nothing_are_marked(api):
    cases = [
        ({"category": ["Tea"]}, "No available item is in the category “Tea”"),
        ({"exclude": ["Tea no. 1"]}, "No item has the id “Tea no. 1”"),
        ({"pin": [{"item_id": "tea-5", "position": 1}]}, "“Tea no. 5” does nothing"),
        ({"pin": [{"item_id": "tea-6", "position": 1, "ends_at": "2020-01-02"}]}, "on 2 Jan 2020"),
        ({"filter": "category != 'Toys'"}, "No item has “Toys” as its category"),
        ({"boost": [{"filter": "price > 99", "factor": 2}]}, "No available item matches"),
    ]
    for options, expected_text in cases:
        api.put("/items", json=[{"item_id": "tea-5", "available": True}])
        api.put("/placements/home", json=options).raise_for_status()
        api.put("/items", json=[{"item_id": "tea-5", "available": False}])
        for path in ("placements", "placement?name=home"):
            text = extract_text(api.get(f"/dashboard/{path}"))
            assert expected_text in text
            assert "serving" not in text


@sqlite_only
def test_empty_list_is_never_marked_serving(api):
    for options, expected_status in (
        ({"category": ["tea"], "filter": "category = 'toys'"}, "empty"),
        ({"min_score": 1}, "empty"),
        ({"filter": "price <= item.price"}, "serving"),
    ):
        api.put("/placements/home", json=options).raise_for_status()
        page = api.get("/dashboard/placements").text
        assert re.findall(r'class="badge \w+">(\w+)', page) == [expected_status]


def test_category_picker_ignores_case(api):
    api.put("/items", json=[{"item_id": "x", "categories": ["Küche & <b>", "tea"]}])
    for text, expected in (("KÜCH", "Küche & <b> 1 item"), ("TEA", "tea 16 items")):
        reply = api.get("/dashboard/picker", params={"source": "categories", "q": text})
        assert extract_text(reply) == expected


@sqlite_only
def test_form_round_trips_every_new_option(api):
    schedule = {"starts_at": "2030-01-01T00:00:00+00:00", "ends_at": "2030-02-01T00:00:00+00:00"}
    scalars = {
        "strategy": "latest",
        "novelty": 0.1,
        "diversity": 0.2,
        "rotation": 0.3,
        "explore": 2,
    }
    pin, boost = {"item_id": "tea-1", "position": 1}, {"filter": "price < 3", "factor": 2}
    rows = {"pin": pin | schedule, "boost": boost | schedule}
    form = {
        f"{option}.{part}": value for option, row in rows.items() for part, value in row.items()
    }
    form |= scalars | {"name": "home", "filter": "", "min_score": "0.007"}
    api.post("/dashboard/placement", params=form).raise_for_status()
    expected = scalars | {option: [row] for option, row in rows.items()} | {"min_score": 7e-05}
    assert api.get("/placements/home").json() == expected | {"name": "home", "explain": True}
    page = api.get("/dashboard/placement?name=home").text
    assert 'name="min_score" value="0.007"' in page
    assert '"badge done">saved' in page


@sqlite_only
def test_errors_and_scores_are_in_plain_words(api):
    for fields, expected_text in (
        ({"filter": "price <"}, "This rule is unfinished after “price <”."),
        ({"filter": "brand = acme"}, "This rule is not understood from “acme” on."),
        ({"k": "many"}, "Enter a whole number."),
        ({"novelty": "3"}, "Enter at most 1."),
        ({"min_score": "x"}, "Enter a percentage"),
        ({"boost.filter": "price < 2", "boost.factor": "0"}, "Row 1: Enter at least 0.000000001."),
    ):
        page = api.get("/dashboard/placement", params={"name": "home", "filter": ""} | fields)
        assert expected_text in extract_text(page)
    for path in ("placements", "placement?name=home", "user?id=ann", "item?id=tea-1", "playground"):
        text = extract_text(api.get(f"/dashboard/{path}"))
        assert not re.search(r"\de-\d|log-odds|max_per|cosine|σ", text), path


@sqlite_only
def test_padded_name_opens_the_existing_placement(api):
    assert api.get("/dashboard/placement?name=home+").url.params["name"] == "home"
    form = {"name": "home", "filter": "", "etag": ""}
    assert api.post("/dashboard/placement", params=form).status_code == 412
