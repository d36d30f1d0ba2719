from sqlalchemy import insert

from pgcn.store import schema
from pgcn.store.analytics import placement_revisions
from tests.app.analytics.helpers import ShopClient, parse_success
from tests.processes import wait_until
from tests.shop import build_shop_items, get_item_ids


def test_placement_is_saved_overridden_by_requests_and_deleted(shop_client):
    api, options = shop_client.http, {"k": 3, "category": ["toys"], "strategy": "popular"}
    saved = parse_success(api.put("/placements/a%2Fb", json=options))
    assert (
        saved
        == {"name": "a/b", **options}
        == parse_success(api.put("/placements/a%2Fb", json=saved))
    )
    home = {"name": "home", "k": 4, "strategy": "pgcn"}
    assert parse_success(api.get("/placements")) == {"placements": [saved, home]}

    plain = get_item_ids(api.get("/popular?k=3&category=toys"))
    assert get_item_ids(api.get("/popular?placement=a/b")) == plain
    assert get_item_ids(api.get("/popular?placement=a/b&k=2")) == plain[:2]
    assert (
        get_item_ids(api.post("/recommendations", json={"placement": "a/b", "k": 2})) == plain[:2]
    )
    for path in ("items/tea-1/similar", "items/tea-1/bought-together", "users/ann/buy-again"):
        assert parse_success(api.get(f"/{path}?placement=home"))["recommendation_id"]

    parse_success(api.delete("/placements/a%2Fb"))
    for path in ("/popular?placement=a/b", "/placements/a%2Fb", "/placements/a%2Fb/report"):
        assert api.get(path).status_code == 404
    assert api.delete("/placements/a%2Fb").status_code == 404


def test_invalid_options_are_rejected_and_a_removed_attribute_is_tolerated(shop_client):
    api = shop_client.http
    for invalid_options, field in (
        ({"kk": 1}, "kk"),
        ({"filter": "price <"}, "filter"),
        ({"filter": "prise < 9"}, "filter"),
        ({"max_per": "colour:1"}, "max_per"),
        ({"placement": "home"}, "placement"),
    ):
        reply = api.put("/placements/home", json=invalid_options)
        assert (reply.status_code, reply.json()["field"]) == (422, field)
    assert len(shop_client.get_list("ann")["items"]) == 4

    parse_success(
        api.put("/placements/home", json={"k": 4, "filter": "NOT price > 9", "fields": ["price"]})
    )
    parse_success(
        api.put("/items", json=[item | {"attributes": {}} for item in build_shop_items()[:20]])
    )
    assert api.get("/popular?fields=price").status_code == 422
    assert len(shop_client.get_list("ann")["items"]) == 4


def test_placement_edits_reach_other_workers(shop_client, start_api):
    other = ShopClient(start_api())
    parse_success(shop_client.http.put("/placements/new", json={"k": 2}))
    assert len(other.get_list("ann", placement="new")["items"]) == 2
    parse_success(shop_client.http.put("/placements/home", json={"k": 1}))
    wait_until(lambda: len(other.get_list("ann")["items"]) == 1)


def test_stale_writes_are_refused_with_the_changes(api):
    etag = api.put("/placements/home", json={"k": 4}).headers["ETag"]
    assert api.get("/placements/home").headers["ETag"] == etag
    current = api.put("/placements/home", json={"k": 5}, headers={"If-Match": f'"x", W/{etag}'})
    assert current.headers["ETag"] != etag

    for method, path in (("PUT", ""), ("DELETE", ""), ("POST", "/restore?revision=1")):
        reply = api.request(method, f"/placements/home{path}", json={}, headers={"If-Match": etag})
        assert reply.status_code == 412
        assert reply.json()["detail"].endswith("k from 4 to 5")
    assert api.put("/placements/home", json={}, headers={"If-None-Match": "*"}).status_code == 412
    assert api.put("/placements/other", json={}, headers={"If-Match": "*"}).status_code == 412
    assert api.get("/placements").json()["placements"] == [current.json()]


def test_history_is_bounded_restored_and_copied(api, monkeypatch):
    def get_history(name):
        revisions = parse_success(api.get(f"/placements/{name}/history"))["revisions"]
        return [(entry["revision"], entry["options"]["k"], entry["note"]) for entry in revisions]

    monkeypatch.setattr(placement_revisions, "MAX_REVISIONS", 3)
    for k in (1, 2, 3, 3):
        api.put("/placements/home", json={"k": k})
    assert parse_success(api.post("/placements/home/restore?revision=2"))["k"] == 2
    assert get_history("home") == [(4, 2, "restored from revision 2"), (3, 3, None), (2, 2, None)]
    assert api.post("/placements/home/restore?revision=1").status_code == 404

    parse_success(api.post("/placements/home/copy?to=cart&revision=3"))
    assert get_history("cart") == [(1, 3, "copied from “home”")]
    assert api.post("/placements/home/copy?to=cart").status_code == 409
    api.delete("/placements/home")
    api.put("/placements/home", json={"k": 9})
    assert get_history("home") == [(1, 9, None)]


def test_padded_name_is_refused_unless_already_stored(api, store):
    for name in ("home%20", "%C2%A0home", "ho%E2%80%8Bme"):
        reply = api.put(f"/placements/{name}", json={})
        assert (reply.status_code, reply.json()["detail"][-10:]) == (422, "use 'home'")
    with store.write() as connection:
        connection.execute(insert(schema.placements).values(name="old ", options={}, updated_at=0))
    parse_success(api.put("/placements/old%20", json={"k": 2}))
    assert api.get("/popular?placement=old%20").is_success
