"""An order and its return are each stored once, however many origins report them."""

import numpy as np
import pytest

from pgcn.files.exporting import export_events
from pgcn.library.inputs import MemoryStore
from pgcn.model.data.event_types import FeedbackConfig
from pgcn.store.events import aggregates, imports, users
from tests.app.api.test_segment import ORDER, TEA, build_identify, build_track, post_batch
from tests.app.files.helpers import get_counts, get_stored_events, import_file
from tests.shop import add_events

LINE = {"user_id": "ann", "item_id": "tea", "type": "purchase", "order_id": "o1"}


@pytest.fixture
def write_orders(tmp_path):
    def write_orders(*rows, header="user,item,order_id,time,qty,status"):
        (tmp_path / "orders.csv").write_text("\n".join([header, *rows]))
        return tmp_path / "orders.csv"

    return write_orders


def read_popularity(store):
    aggregates.aggregate_new_events(store)
    with store.read() as connection:
        (totals,) = aggregates.iterate_changed_statistics(connection, 0, FeedbackConfig())
    return np.round(totals[2].counts[:, -1]).tolist()


@pytest.mark.parametrize("has_message_id", [True, False], ids=["with messageId", "without"])
@pytest.mark.parametrize(
    "refund_properties", [ORDER, {"order_id": "o1"}], ids=["with products", "without"]
)
def test_cancelled_then_refunded_order_is_returned_once(
    api, store, refund_properties, has_message_id
):
    messages = [
        build_track(name, properties, messageId=name if has_message_id else None)
        for name, properties in (
            ("Order Completed", ORDER),
            ("Order Cancelled", refund_properties),
            ("Order Refunded", refund_properties),
        )
    ]
    assert post_batch(api, *messages)["duplicates"] == 2
    assert post_batch(api, messages[2] | {"messageId": "again"})["duplicates"] == 2
    assert get_stored_events(store, "type") == [("purchase",)] * 2 + [("refund",)] * 2


def test_partial_refunds_stop_at_the_purchased_quantity(api):
    post_batch(api, build_track("Order Completed", ORDER))
    partial_refund = {"order_id": "o1", "products": [TEA | {"quantity": 1}]}
    replies = [
        post_batch(api, build_track("Order Refunded", partial_refund, messageId=name))
        for name in "abc"
    ]
    assert [reply["accepted"] for reply in replies] == [1, 1, 0]


@pytest.mark.parametrize(
    "prefilter_min_events", [1, 2000], ids=["checked by user", "checked by event"]
)
@pytest.mark.parametrize("first", ["segment", "api", "file"])
def test_order_from_a_second_origin_is_a_duplicate(
    api, store, write_orders, monkeypatch, first, prefilter_min_events
):
    monkeypatch.setattr(
        "pgcn.store.events.deduplication._PREFILTER_MIN_EVENTS", prefilter_min_events
    )
    order = {"order_id": "o1", "products": [TEA, TEA | {"price": 0}]}
    senders = {
        "segment": lambda: post_batch(api, build_track("Order Completed", order))["accepted"],
        "api": lambda: add_events(store, [LINE, LINE | {"price": 0}]).accepted,
        "file": lambda: (
            import_file(store, write_orders("ann,tea,o1,5,1,", "ann,tea,o1,5,2,")).accepted
        ),
    }
    assert senders.pop(first)() == 2
    assert [send() for send in senders.values()] == [0, 0]
    assert add_events(store, [LINE | {"order_id": "o2"}, LINE | {"item_id": "cup"}]) == (2, 0)


def test_tracker_order_is_deduplicated_after_export_and_import(api, store, write_orders, tmp_path):
    post_batch(api, build_track("Order Completed", {"order_id": "o1", "products": [TEA, TEA]}))
    export_events(store, tmp_path / "backup.csv")
    with store.write() as connection:
        connection.exec_driver_sql("DELETE FROM events")
    assert get_counts(import_file(store, tmp_path / "backup.csv")) == (2, 0)
    assert get_counts(import_file(store, write_orders("ann,tea,o1,5,1,paid"))) == (0, 1)


def test_merge_deduplicates_an_order_reported_by_both_users(api, store):
    reports = [
        build_track("Order Completed", ORDER, anonymousId="v"),
        build_track("Order Completed", ORDER),
    ]
    post_batch(api, *reports, build_identify("v", "ann"))
    assert post_batch(api, *reports)["accepted"] == 0
    assert get_stored_events(store, "user_id", "item_id") == [("ann", "tea"), ("ann", "7")]


def test_merge_keeps_the_return_of_a_shared_order(store):
    guest = LINE | {"user_id": "v"}
    add_events(store, [guest, guest | {"type": "return"}, LINE | {"type": "order"}])
    assert users.merge_users(store, "v", "ann") == 1
    assert get_stored_events(store, "type") == [("return",), ("order",)]


@pytest.mark.parametrize("status", ["failed", "cancelled", "refunded"])
def test_void_order_does_not_affect_other_orders(store, write_orders, status):
    import_file(store, write_orders("ann,tea,o1,5,1,paid", "bob,tea,o2,5,1,paid"))
    before = read_popularity(store)
    import_file(store, write_orders(f"ann,tea,o3,9,1,{status}", f"cy,tea,o4,9,1,{status}"))
    assert read_popularity(store) == before == [8]


@pytest.mark.parametrize(
    "purchase_fields",
    [{"timestamp": 7, "value": 3}, {"timestamp": 5, "order_id": None}],
    ids=["by its order", "by its time"],
)
def test_void_order_returns_its_purchase_once(store, write_orders, purchase_fields):
    add_events(store, [LINE | purchase_fields])
    cancelled = write_orders("ann,tea,o1,5,1,cancelled")
    assert [get_counts(import_file(store, cancelled)) for _ in range(2)] == [(1, 0), (0, 1)]
    purchase, returned = get_stored_events(store)
    assert returned == purchase._replace(type="return", value=purchase.value or 1)
    assert read_popularity(store) == [0]
    imports.undo_import(store, 1)
    assert read_popularity(store) == [4]


def test_status_history_import_is_idempotent_and_ends_in_the_last_status(store, write_orders):
    history = write_orders(
        *("ann,tea,o1,5,1,failed", "ann,tea,o1,6,1,paid"),
        *("ann,cup,o2,7,1,paid", "ann,cup,o2,8,1,cancelled"),
    )
    assert [get_counts(import_file(store, history)) for _ in range(2)] == [(4, 0), (0, 4)]
    types = ["void_order", "purchase", "purchase", "return"]
    assert [event.type for event in get_stored_events(store)] == types
    from_library = MemoryStore.read(history, None, progress=False)
    assert from_library.events["type"].to_pylist() == types
