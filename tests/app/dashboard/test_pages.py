import re
import time
from html import unescape

import pytest
from sqlalchemy import event

from pgcn import times
from pgcn.store.events import users
from pgcn.store.schema import ingestion_errors
from tests.app.dashboard.helpers import extract_charts, extract_item_ids, extract_text
from tests.shop import START_TIME, add_events, build_shop_events, build_shop_items, get_item_ids

PAGES = (
    "/",
    "/dashboard/models",
    "/dashboard/imports",
    "/dashboard/explorer",
    "/dashboard/explorer?q=tea",
    "/dashboard/user?id=user-0",
    "/dashboard/playground?item=tea-1&category=toys",
)


def test_an_empty_store_shows_what_to_post_first(api):
    assert "curl http://localhost/interactions" in api.get("/").text
    assert [page for page in PAGES if api.get(page).status_code != 200] == [
        "/dashboard/user?id=user-0"
    ]


def test_page_lists_match_api_and_are_not_counted_in_metrics(shop_api):
    user = shop_api.get("/dashboard/user?id=user-0").text.partition("Recommendations")[2]
    item = shop_api.get("/dashboard/item?id=tea-1").text
    visit = shop_api.get("/dashboard/playground?item=toys-3&item=tea-1").text
    assert 'pgcn_recommendations_total{source="pgcn"} 0.0' in shop_api.get("/metrics").text

    assert extract_item_ids(user) == get_item_ids(shop_api.get("/users/user-0/recommendations"))
    assert "because of" in user
    similar = item.partition('id="similar"')[2].partition("</section>")[0]
    assert extract_item_ids(similar) == get_item_ids(shop_api.get("/items/tea-1/similar"))
    assert re.search(r"<title>tea-2;[^<]*Comes next", item)
    api_response = shop_api.post("/recommendations", json={"history": ["toys-3", "tea-1"], "k": 12})
    assert re.findall(r'data-product="([^"]+)"', visit) == get_item_ids(api_response)


@pytest.mark.parametrize("purchase", ["purchase", "order completed"])
def test_events_chart_counts_whole_period_and_keeps_purchase_series(store, api, purchase):
    events = [
        {"user_id": "ann", "item_id": "a", "type": name, "timestamp": START_TIME - 86_400 * day}
        for index, name in enumerate([*"abcdefg", purchase])
        for day in (*range(8 - index), 40)
    ]
    add_events(store, events)
    api.app.service.recommender.catch_up()
    [chart] = extract_charts(api.get("/?days=30"))
    totals = {name: sum(counts) for name, counts in chart["series"]}
    assert totals == {"a": 8, "b": 7, "c": 6, "d": 5, "e": 4, purchase: 1, "Other types": 5}
    assert chart["x"][-1] == START_TIME - START_TIME % 86_400


def test_newest_event_is_by_timestamp_not_arrival(store, api):
    def add_aged_events(user, count, age):
        timestamp = time.time() - age
        add_events(
            store, [{"user_id": user, "item_id": n, "timestamp": timestamp} for n in range(count)]
        )
        api.app.service.recommender.catch_up()

    add_aged_events("ann", 1, age=7200)
    add_aged_events("bob", 1, age=7260)
    add_aged_events("old", 20, age=50 * 86_400)
    assert "the newest 2 hours ago" in extract_text(api.get("/"))
    users.erase_user(store, "ann")
    users.erase_user(store, "bob")
    assert "the newest 50 days ago" in extract_text(api.get("/"))


def test_ineligible_neighbours_are_marked_or_omitted(shop, shop_api):
    def get_neighbour_titles(layout="wide"):
        html = shop_api.get("/dashboard/item?id=tea-1").text
        diagram = html.partition(f'<svg class="{layout}"')[2].partition("</svg>")[0]
        return re.findall(r"<title>([^;]+);", diagram)

    unavailable, deleted, erased, *others = get_neighbour_titles()
    shop_api.put("/items", json=[{"item_id": unavailable, "available": False}])
    shop_api.delete(f"/items/{deleted}")
    for user in {e["user_id"] for e in build_shop_events() if e["item_id"] == erased}:
        users.erase_user(shop, user)
    shown = get_neighbour_titles()
    assert shown == get_neighbour_titles("narrow")
    assert shown[0] == f"{unavailable} (unavailable)"
    assert set(shown[1:]) <= set(others)
    assert all(shop_api.get(f"/dashboard/item?id={other}").is_success for other in shown[1:])
    assert "deleted" in extract_text(shop_api.get(f"/dashboard/item?id={deleted}"))


def test_only_a_user_with_events_has_a_page(shop_api):
    shop_api.delete("/users/user-1")
    shop_api.post("/users/user-0/merge", json={"from_user_id": "user-2"})
    for user in ("user-1", "user-2", "nobody"):
        response = shop_api.get(f"/dashboard/user?id={user}")
        assert response.status_code == 404
        assert f"The user “{user}” has no events." in extract_text(response)
    assert shop_api.get("/dashboard/user?id=user-0&offset=100").status_code == 200


def test_long_titles_are_truncated_and_stay_distinct(shop_api):
    start = "Hand-thrown stoneware mug with a reactive glaze, " * 15
    shop_api.put(
        "/items",
        json=[item | {"title": f"{start}no. {item['item_id']}"} for item in build_shop_items()],
    )
    html = shop_api.get("/dashboard/playground?item=tea-1").text
    names = re.findall(r'<span class="name"[^>]*>([^<]+)', html.partition("Browse the shop")[0])
    assert len(set(names)) == len(names) == 13
    assert max(map(len, names)) <= 60
    assert start[:60] not in extract_text(shop_api.get("/dashboard/user?id=user-0"))


def test_a_long_history_is_paged(api):
    api.post("/interactions", json=[{"user_id": "bot", "item_id": f"i{n}"} for n in range(60)])
    seen, next_urls = [], ["/dashboard/user?id=bot"]
    while next_urls:
        html = api.get(unescape(next_urls[0])).text
        seen += re.findall(r'data-item="([^"]+)"', html)
        next_urls = re.findall(r'href="([^"]+)" id="older"', html)
    assert seen == [f"i{n}" for n in reversed(range(60))]


def test_invalid_urls_render_error_page(api):
    not_found = (404, "There is no page at this address.")
    expected = {
        "/?days=x": (422, "The address has no valid value for “days”."),
        "/dashboard/user": (422, "The address has no valid value for “id”."),
        "/dashboard/user?id=%00": (422, "The address has no valid value for “id”."),
        "/dashboard/explorer?q=%00": (422, "The address has no valid value for “q”."),
        "/dashboard/playground?item=": (422, "The address has no valid value for “item”."),
        "/dashboard/item?id=a'b%5C%C2%A0": (404, "There is no item “a'b\\\xa0”."),
        "/dashboard/none": not_found,
        "/dashbord": not_found,
        "/interactions": (405, not_found[1]),
    }
    for url, expected_error in expected.items():
        response = api.get(url, headers={"Accept": "text/html,application/xhtml+xml,*/*;q=0.8"})
        [detail] = re.findall(r'id="detail">([^<]*)', response.text)
        assert (response.status_code, unescape(detail)) == expected_error
    assert api.get("/dashbord").json()["detail"]
    assert api.get("/dashboard").url.path == api.get("/dashboard/").url.path == "/"
    assert api.get("/static/..%2Frendering.py").status_code == 404


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_no_page_scans_the_event_log(shop, shop_api):
    shop_api.put("/items", json=build_shop_items())
    statements = []

    def record_statement(_connection, _cursor, statement, parameters, *_):
        statements.append((statement, parameters))

    with shop_api.app.service.store.read() as connection:
        event.listen(connection.engine, "before_cursor_execute", record_statement)
    for page in (*PAGES, "/dashboard/item?id=tea-1"):
        assert shop_api.get(page).status_code == 200
    with shop.read() as connection:
        scans = {
            statement.split("FROM")[-1].split("LIMIT")[0].strip()
            for statement, parameters in list(statements)
            for *_, step in connection.exec_driver_sql(
                f"EXPLAIN QUERY PLAN {statement}", parameters
            )
            if re.match(r"SCAN (events|e)\b", step)
        }
    assert scans == {"events ORDER BY events.id DESC"}  # It stops after the newest few.


def test_item_unknown_to_model_has_no_neighbour_diagram(shop_api):
    shop_api.put("/items", json=[{"item_id": "new"}])
    assert "holds no neighbours of this item" in shop_api.get("/dashboard/item?id=new").text


def test_overview_shows_ingestion_errors(store, start_api):
    api = start_api(event_weights={"hover": 0.5})
    valid, invalid = {"user_id": "ann", "item_id": "a"}, {"user_id": "ann"}
    api.post("/interactions", json=[invalid, invalid, valid])
    api.app.service.ingestion_errors.flush()
    assert "3 events could not be stored today" in extract_text(api.get("/"))

    types = ("veiw", "hover", "Order Completed")
    events = [invalid, *(valid | {"type": name} for name in types)]
    api.post("/interactions?on_error=skip", json=events)
    add_events(store, [valid | {"type": "legacy", "timestamp": START_TIME + n} for n in range(5)])
    with store.write() as connection:
        today = times.now() // times.DAY
        row = {"outcome": "refused", "reason": "not JSON", "events": 40}
        connection.execute(
            ingestion_errors.insert(), [row | {"day": today - age} for age in (2, 6, 9)]
        )
    api.app.service.ingestion_errors.flush()
    api.app.service.recommender.catch_up()

    text = extract_text(api.get("/"))
    assert "4 events could not be stored today" in text
    assert "Events of a new type, “veiw”, have come in" in text
    rejected_text, _, unknown = text.partition("7 days")[2].partition("Types with no known meaning")
    assert re.findall(r"(refused|skipped) (\D+) (\d+) (\d+)", rejected_text)[::3] == [
        ("refused", "missing item_id", "2", "2"),
        ("refused", "not JSON", "0", "80"),
    ]
    assert "skipped missing item_id 1 1" in rejected_text
    assert re.search(r"Events legacy \d+ years ago 5 veiw new just now 1 These", unknown)


def test_item_page_escapes_description_and_links_only_http_urls(api):
    texts = {"description": "<b>Mug</b>", "url": "javascript:run()", "image_url": "https://a.b/c"}
    api.put("/items", json=[{"item_id": "mug", **texts, "embedding": [1, 2]}])
    panel = api.get("/dashboard/item?id=mug").text.partition('id="content"')[2]
    panel = panel.partition("</section>")[0]
    assert "&lt;b&gt;Mug" in panel
    assert "2 numbers" in panel
    assert re.findall(r'href="([^"]*)"', panel) == ["https://a.b/c"]
