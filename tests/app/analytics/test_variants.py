import pytest

from pgcn.store.analytics.variant_options import resolve_options
from tests.app.analytics.helpers import parse_success
from tests.app.analytics.test_experiments import iterate_variant_users

sqlite_only = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)


@pytest.mark.parametrize(
    ("overrides", "base", "current", "expected"),
    [
        ({"exclude": ["c"]}, {"exclude": ["a"]}, {"exclude": ["a", "b"]}, {"exclude": ["c", "b"]}),
        ({"filter": "p < 50"}, {"filter": "p < 20"}, {"filter": "p<20"}, {"filter": "p < 50"}),
        (
            {"filter": "p < 50 OR q = 1"},
            {"filter": "p < 20 AND t = 'x and y'"},
            {"filter": "(p < 20 AND t = 'x and y') and stock > 0"},
            {"filter": "(p < 50 OR q = 1) AND stock > 0"},
        ),
        (
            {"filter": ""},
            {},
            {"filter": "a = 1 AND b = 1 OR c = 1"},
            {"filter": "(a = 1 AND b = 1 OR c = 1)"},
        ),
        ({"category": []}, {}, {"category": ["a"]}, {"category": ["a"]}),
        ({"category": ["b"]}, {"category": ["a"]}, {"category": ["a", "c"]}, {"category": ["b"]}),
        (
            {"category": ["b"]},
            {},
            {"category": ["a"]},
            {"category": ["b"], "filter": "category IN ('a')"},
        ),
        (
            {"category": []},
            {"category": ["a", "b"]},
            {"category": ["a"]},
            {"category": [], "filter": "(category IN ('a') OR NOT category IN ('b'))"},
        ),
    ],
)
def test_variant_gains_only_the_new_restrictions(overrides, base, current, expected):
    assert resolve_options(overrides, base, current) == expected


@sqlite_only
def test_new_restrictions_reach_every_variant_and_survive_adoption(shop_client):
    api, (control_user, challenger_user) = (
        shop_client.http,
        (next(iterate_variant_users(n)) for n in (0, 1)),
    )
    categories = ["tea", "tea", "tea", "toys", "tea"]
    items = [
        {"item_id": str(n), "categories": [category], "attributes": {"stock": n}}
        for n, category in enumerate(categories)
    ]
    parse_success(api.put("/items", json=items))
    pins = [{"item_id": "1", "position": 1}]
    overrides = {"exclude": [], "filter": "stock < 4", "category": ["tea", "toys"], "pin": pins}
    variants = [{"name": "own", "holdout": True}, {"name": "new", "options": overrides}]
    parse_success(shop_client.start_experiment(variants=variants))

    def get_listed_ids(user_id):
        return {item["item_id"] for item in shop_client.get_list(user_id)["items"]}

    assert get_listed_ids(challenger_user) == {"0", "1", "2", "3"}
    dropped = {
        "pin": [{"item_id": "4", "position": 1}],
        "boost": [{"filter": "stock > 1", "factor": 2}],
    }
    restrictions = {"exclude": ["1"], "filter": "stock > 0", "category": ["tea"]}
    parse_success(api.put("/placements/home", json=restrictions | dropped))
    assert (get_listed_ids(control_user), get_listed_ids(challenger_user)) == (set(), {"2"})

    holdout, challenger = parse_success(api.get("/experiments/test/preview?user_id=eve"))[
        "variants"
    ]
    assert holdout["item_list"] is None
    assert [item["item_id"] for item in challenger["item_list"]["items"]] == ["2"]
    assert shop_client.get_variant_totals("users", "lists") == {"own": (1, 1), "new": (1, 2)}

    assert shop_client.get_experiment()["dropped"] == {"new": {"pin": dropped["pin"]}}
    result = parse_success(api.post("/experiments/test/adopt?variant=new"))
    assert result["dropped"] == {"new": {"pin": dropped["pin"]}}
    assert "Adopting “new” removed 1 pin from the placement." in result["summary"]
    assert get_listed_ids(control_user) == {"2"}


@sqlite_only
def test_identical_variants_and_edits_past_a_limit_are_refused(shop_client):
    api = shop_client.http
    for first, second in (
        ({}, {"weight": 2}),
        ({}, {"options": {"k": 4, "strategy": "pgcn", "max_per": {}}}),
        ({"holdout": True}, {"holdout": True}),
        (
            {"options": {"filter": "price<9", "exclude": ["a", "b"]}},
            {"options": {"filter": "(price < 9.0)", "exclude": ["b", "a"]}},
        ),
    ):
        reply = shop_client.start_experiment(
            variants=[first | {"name": "a"}, second | {"name": "b"}]
        )
        assert reply.status_code == 422
        assert "“a” and “b” are identical" in reply.json()["detail"]
    assert parse_success(api.get("/experiments")) == {"experiments": []}

    full = {"name": "b", "options": {"exclude": list(map(str, range(1000)))}}
    parse_success(shop_client.start_experiment(variants=[{"name": "a"}, full]))
    assert api.put("/placements/home", json={"exclude": ["tea-1"]}).status_code == 409
    assert "exclude" not in parse_success(api.get("/placements/home"))
