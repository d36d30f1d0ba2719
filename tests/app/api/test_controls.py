"""Rotation, explore, the newest items and recently viewed ones, over HTTP and from the store."""

import pytest
from sqlalchemy import func, select

from pgcn import times
from pgcn.store.analytics import serving_log
from pgcn.store.schema import item_trials, user_lists
from tests.shop import build_shop_items, get_item_ids

sqlite_only = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)


@pytest.fixture
def advance_clock(monkeypatch):
    def advance(seconds):
        previous_now = times.now
        monkeypatch.setattr(times, "now", lambda: previous_now() + seconds * times.SECOND)

    return advance


def flush_service(api):
    api.app.service.serving_log.flush()
    api.app.service.recommender.catch_up()


def send_impressions(api, user_ids, item_id):
    now = times.now() / times.SECOND
    events = [
        {"user_id": user_id, "item_id": item_id, "type": "impression", "timestamp": now - age / 100}
        for age, user_id in enumerate(user_ids)
    ]
    api.post("/interactions", json=events).raise_for_status()


def count_user_lists(store):
    with store.read() as connection:
        user_id = user_lists.c.user_id
        return dict(connection.execute(select(user_id, func.count()).group_by(user_id)).all())


def find_explored(response):
    return [item["item_id"] for item in response.json()["items"] if item["source"] == "explore"]


@sqlite_only
def test_twenty_ignored_impressions_demote_an_item_for_that_user(shop_api):
    path = "/users/user-0/recommendations?k=30"
    plain, others = (get_item_ids(shop_api.get(p)) for p in (path, path.replace("-0", "-4")))
    send_impressions(shop_api, ["user-0"] * 20, plain[0])
    assert get_item_ids(shop_api.get(path)) == plain
    assert get_item_ids(shop_api.get(f"{path}&rotation=0.3"))[:10] == plain[1:11]
    assert get_item_ids(shop_api.get(f"{path.replace('-0', '-4')}&rotation=1")) == others


def test_served_lists_rotate_and_pages_still_join(api, store, advance_clock):
    api.put("/items", json=build_shop_items())
    api.put("/placements/home", json={"rotation": 1})
    path = "/users/ann/recommendations?placement=home"
    first_visit = get_item_ids(api.get(path))
    flush_service(api)
    advance_clock(3600)
    send_impressions(api, ["ann"], first_visit[0])
    expected = get_item_ids(api.get("/users/ann/recommendations?rotation=1&k=40"))
    assert not set(expected[:10]) & set(first_visit)
    for offset in range(0, 40, 10):
        page = get_item_ids(api.get(f"{path}&offset={offset}"))
        assert page == expected[offset : offset + 10]
        advance_clock(5 * bool(offset))
        send_impressions(api, ["ann"], page[0])

    api.get("/users/bob/recommendations?placement=home")
    api.get("/users/eve/recommendations?placement=home")
    api.delete("/users/eve")
    flush_service(api)
    assert count_user_lists(store) == {"ann": 5, "bob": 1}
    api.post("/users/bob/merge", json={"from_user_id": "ann"})
    assert count_user_lists(store) == {"bob": 6}
    api.delete("/users/bob")
    api.get("/users/dan/recommendations?placement=home")
    flush_service(api)
    assert count_user_lists(store) == {"dan": 1}
    advance_clock(15 * 86_400)
    serving_log.delete_expired_blocks(store)
    assert count_user_lists(store) == {}


def test_exposure_counts_each_user_once(api, store):
    api.put("/items", json=[{"item_id": "old"}, {"item_id": "new"}])
    api.post("/interactions", json=[{"user_id": f"u{n}", "item_id": "old"} for n in range(25)])
    api.put("/placements/home", json={"explore": 1})
    for user_id in ["ann"] * 5 + ["bob"]:
        assert find_explored(api.get(f"/popular?placement=home&user_id={user_id}")) == ["new"]
        flush_service(api)
    item_store = api.app.service.recommender.ranker.item_store
    [row] = item_store.index.get_rows(["new"])
    assert item_store.trials["exposure"][row] == pytest.approx(2 / 2**0.5, rel=0.01)
    with store.read() as connection:
        assert connection.scalars(select(item_trials.c.item_id)).all() == ["new"]

    send_impressions(api, ["ann"] * 400, "new")
    assert find_explored(api.get("/popular?explore=1")) == ["new"]
    send_impressions(api, [f"u{n}" for n in range(400)], "new")
    assert find_explored(api.get("/popular?explore=1")) == []


@sqlite_only
def test_latest_and_recently_viewed(api):
    days = {"a": 3, "b": 9, "c": 1, "d": 5}
    items = [
        {"item_id": item_id, "attributes": {"created_at": f"2024-01-0{day}"}}
        for item_id, day in days.items()
    ]
    api.put("/items", json=items)
    history = ["a", "b", "c", "a", "c:dislike", "d:impression"]
    events = [
        {"user_id": "ann", "item_id": item_id, "type": name or "view", "timestamp": 1.7e9 + second}
        for second, (item_id, _, name) in enumerate(step.partition(":") for step in history)
    ]
    api.post("/interactions", json=events)
    latest, viewed = api.get("/popular?strategy=latest"), api.get("/users/ann/recently-viewed")
    assert (get_item_ids(latest), get_item_ids(viewed)) == (["b", "d", "a", "c"], ["a", "b"])
    assert [reply.json()["items"][0]["source"] for reply in (latest, viewed)] == [
        "latest",
        "viewed",
    ]
    assert get_item_ids(api.get("/users/ann/recommendations?strategy=latest")) == ["d"]
    assert get_item_ids(api.get("/users/ann/recently-viewed?strategy=latest")) == ["b", "a"]
    assert get_item_ids(api.get("/users/ann/recently-viewed?exclude=a")) == ["b"]
    assert get_item_ids(api.get("/users/bob/recently-viewed")) == []


@sqlite_only
def test_inapplicable_option_is_refused_in_a_request_and_skipped_in_a_placement(api):
    api.put("/items", json=build_shop_items())
    api.put("/placements/home", json={"rotation": 0.3, "explore": 1, "min_score": 0.5})
    for path, field in {
        "/popular?rotation=0.3": "rotation",
        "/items/tea-1/similar?rotation=0.3": "rotation",
        "/popular?min_score=0.1": "min_score",
        "/users/ann/recommendations?strategy=latest&min_score=0.1": "min_score",
        "/users/ann/recently-viewed?min_score=0.1": "min_score",
        "/users/ann/recently-viewed?explore=1": "explore",
        "/users/ann/buy-again?explore=1": "explore",
        "/popular?diversity=1.5": "diversity",
        "/popular?novelty=nan": "novelty",
    }.items():
        response = api.get(path)
        assert (response.status_code, response.json()["field"]) == (422, field), path
    assert api.post("/recommendations", json={"rotation": 1}).status_code == 422
    assert len(get_item_ids(api.get("/popular?placement=home"))) == 10
    assert get_item_ids(api.get("/users/ann/recently-viewed?placement=home")) == []
