import threading
import time

import pytest
from sqlalchemy import func, select

from pgcn import times
from pgcn.analytics import serving_log_buffer
from pgcn.analytics.placement_cache import PlacementVariant
from pgcn.analytics.serving_log_buffer import ServingLogBuffer
from pgcn.errors import Unavailable
from pgcn.store import schema
from pgcn.store.analytics import serving_log
from pgcn.store.events import imports
from pgcn.store.events.retention import RetentionSweeper
from pgcn.validation import parse_events
from tests.app.analytics.helpers import parse_success

DAY = 86_400


def count_rows(store, table):
    with store.read() as connection:
        return connection.scalar(select(func.count()).select_from(table))


def test_click_requires_a_listed_item_and_its_recommendation_id(shop_client):
    assert "recommendation_id" not in parse_success(
        shop_client.http.get("/users/ann/recommendations")
    )
    shown, second_page = shop_client.get_list("ann"), shop_client.get_list("ann", offset=4, k=2)
    block = shown["recommendation_id"].partition("-")[0]
    for type in ("impression", "product list viewed", "dislike", "remove_from_cart"):
        shop_client.send_click("ann", shown, 3, type)
    shop_client.send_click(
        "ann", second_page | {"recommendation_id": shown["recommendation_id"]}, 2
    )
    for foreign in ("of-another-system", f"{block}-999", f"{'0' * 23}-0"):
        shop_client.send_event(
            "ann", shown["items"][0]["item_id"], "view", recommendation_id=foreign
        )
    assert shop_client.get_placement_totals() == (0, 0, 0)

    for type in ("view", "view", "cart"):
        shop_client.send_click("ann", shown, 2, type)
    shop_client.send_click("ann", second_page, 1)
    report = shop_client.get_report()
    assert (report["lists"], report["clicks"], report["click_rate"]) == (2, 2, 1)
    assert [(position["shown"], position["clicks"]) for position in report["positions"]] == [
        (1, clicks) for clicks in (0, 1, 0, 0, 1, 0)
    ]
    assert (report["items_shown"], report["catalogue_share"]) == (6, 6 / 20)
    [day] = report["days"]
    assert day == {name: report.get(name) for name in day} | {"day": day["day"]}
    assert 'pgcn_placement_clicks{placement="home"} 2.0' in shop_client.http.get("/metrics").text


def test_items_shown_excludes_unknown_candidates(shop_client, store):
    shop_client.send_event("bob", "only-in-events", "view")
    query = {"placement": "home", "candidates": ["tea-1", "only-in-events", "new", "made-up"]}
    assert len(parse_success(shop_client.http.post("/recommendations", json=query))["items"]) == 4
    assert (shop_client.get_report()["items_shown"], count_rows(store, schema.placement_items)) == (
        2,
        2,
    )

    parse_success(shop_client.http.put("/items", json=[{"item_id": "new"}]))
    parse_success(shop_client.http.post("/recommendations", json=query))
    report = shop_client.get_report()
    assert (report["items_shown"], report["days"][0]["items_shown"]) == (3, 3)


def test_purchase_is_attributed_to_the_last_click_in_the_window_in_any_arrival_order(shop_client):
    parse_success(shop_client.http.put("/placements/basket", json={}))
    home, basket = shop_client.get_list("ann"), shop_client.get_list("ann", placement="basket")
    item, start = home["items"][0]["item_id"], int(time.time()) - 30 * DAY
    for day, price in ((-1, 1), (1, 10), (3, 100), (9, 1000), (9.1, 10_000)):
        for _retry in range(2):
            shop_client.send_event(
                "ann", item, "purchase", timestamp=start + day * DAY, price=price, value=2
            )
    shop_client.send_event("bob", item, "purchase", timestamp=start + DAY, price=7)
    assert shop_client.get_placement_totals() == (0, 0, 0)

    shop_client.send_click("ann", home, timestamp=start)
    assert shop_client.get_placement_totals() == (1, 2, 220)
    shop_client.send_click("ann", basket, timestamp=start + 2 * DAY)
    assert (shop_client.get_placement_totals(), shop_client.get_placement_totals("basket")) == (
        (1, 1, 20),
        (1, 2, 2200),
    )

    shop_client.send_click("cat", home, type="order completed", price=0.1)
    item = shop_client.send_click("dan", home)
    shop_client.send_event("dan", item, "purchase", price=0.2, timestamp=int(time.time()))
    assert shop_client.get_placement_totals() == (3, 3, 20.3)


def test_return_is_deducted_from_its_purchase_up_to_its_amount(shop_client):
    shown = shop_client.get_list("ann")
    item = shown["items"][0]["item_id"]
    shop_client.send_event("ann", item, "purchase", price=50, order_id="before")
    shop_client.send_click("ann", shown)
    shop_client.send_event("ann", item, "purchase", price=10, value=3, order_id="after")
    for details, revenue in (
        ({"order_id": "before"}, 30),
        ({"order_id": "credit note"}, 20),
        ({"price": 4}, 16),
        ({"value": 9}, 6),
    ):
        shop_client.send_event("ann", item, "refund", **details)
        assert shop_client.get_placement_totals() == (1, 1, revenue)
    assert shop_client.get_report()["returned"] == 24


def test_totals_reflect_merges_erasure_undo_and_retention(shop_client, store, advance_days):
    item = shop_client.send_click("visitor", shop_client.get_list("visitor"))
    shop_client.send_event("ann", item, "purchase", price=10)
    shop_client.send_click("bob", shop_client.get_list("bob"), type="purchase", price=1)
    assert shop_client.get_placement_totals() == (2, 1, 1)
    shop_client.merge_users("visitor", "ann")
    assert shop_client.get_placement_totals() == (2, 2, 11)

    outlier = {"user_id": "ann", "item_id": item, "type": "purchase", "price": 1e6, "value": 0.37}
    with store.write() as connection:
        number = imports.begin_import(connection, "orders.csv", 1)
        imports.append_batch(connection, number, parse_events([outlier]))
    assert shop_client.get_placement_totals() == (2, 3, 370_011)
    imports.undo_import(store, number)
    assert shop_client.get_placement_totals() == (2, 2, 11)

    parse_success(shop_client.http.delete("/users/ann"))
    assert shop_client.get_placement_totals() == (1, 1, 1)
    assert count_rows(store, schema.clicks) == 1

    advance_days(5)
    shop_client.send_click("cat", shop_client.get_list("cat"), type="purchase", price=3)
    assert shop_client.get_placement_totals() == (2, 2, 4)
    RetentionSweeper(store, days=3).sweep()
    assert (shop_client.get_report()["lists"], *shop_client.get_placement_totals()) == (1, 1, 1, 3)
    assert count_rows(store, schema.placement_sales) == 1
    assert count_rows(store, schema.clicks) == 1


def test_click_may_precede_its_log_entry_and_outlives_it(shop_client, store, advance_days):
    other_worker = ServingLogBuffer(store)
    list_id = other_worker.add(
        PlacementVariant("home", {}), "ann", times.now(), 0, ["tea-1", "tea-2"]
    )
    shop_client.send_event("ann", "tea-2", "view", recommendation_id=list_id)
    shop_client.send_event("ann", "tea-2", "purchase", price=5, value=2)
    shop_client.send_event(
        "bob", "tea-2", "view", recommendation_id=serving_log.generate_block_id(times.now()) + "-0"
    )
    assert shop_client.get_placement_totals() == (0, 0, 0)
    other_worker.flush()
    assert shop_client.get_placement_totals() == (1, 1, 10)

    advance_days(serving_log.RETENTION_DAYS + 1)
    other_worker.run_maintenance()
    assert (count_rows(store, schema.serving_log), count_rows(store, schema.clicks)) == (0, 1)
    shop_client.send_event("ann", "tea-2", "return")
    assert shop_client.get_placement_totals() == (1, 1, 5)


def test_lists_are_served_while_writes_block_and_buffer_overflow_is_counted(
    shop_client, store, monkeypatch
):
    monkeypatch.setattr(
        serving_log_buffer, "_MAX_BUFFER_SIZE", 3 * (serving_log_buffer._LIST_OVERHEAD + 4)
    )
    parse_success(shop_client.http.get("/popular"))
    with store.write():
        served = []
        client = threading.Thread(target=lambda: served.extend(map(shop_client.get_list, "abcde")))
        client.start()
        client.join(4)
        assert len({shown["recommendation_id"] for shown in served}) == 5
    assert shop_client.get_report()["lists"] == 3
    assert "pgcn_dropped_lists_total 2.0" in shop_client.http.get("/metrics").text
    shop_client.get_list("f")
    assert shop_client.get_report()["lists"] == 4


def test_flush_retry_after_a_lost_commit_response_is_idempotent(shop_client, store, monkeypatch):
    worker, write = ServingLogBuffer(store), ServingLogBuffer._write

    def write_then_fail(self, blocks):
        write(self, blocks)
        raise Unavailable("the connection was lost")

    worker.add(PlacementVariant("home", {}), None, times.now(), 0, ["tea-1"])
    with monkeypatch.context() as patch, pytest.raises(Unavailable):  # noqa: PT012
        patch.setattr(ServingLogBuffer, "_write", write_then_fail)
        worker.flush()
    worker.add(PlacementVariant("home", {}), None, times.now(), 0, ["tea-2"])
    worker.close()
    assert shop_client.get_report()["lists"] == 2
