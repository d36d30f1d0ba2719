"""An anonymousId that equals an account's id has no effect on that account."""

import time

import pytest
from alembic import command, config
from sqlalchemy import select

from pgcn.store import schema
from pgcn.store.database import Store
from pgcn.store.events import aggregates, identities
from tests.app.api.test_segment import (
    ORDER,
    ROOT,
    build_alias,
    build_identify,
    build_track,
    build_view,
    get_stored_events,
    post_batch,
)

CUSTOMER = "17850"


def post_purchase(api, item_id="kettle", **fields):
    event = {"user_id": CUSTOMER, "item_id": item_id, "type": "purchase", **fields}
    assert api.post("/interactions", json=event).json()["accepted"] == 1


def count_events(store):
    aggregates.aggregate_new_events(store)
    with store.read() as connection:
        row_count = len(connection.execute(select(schema.events.c.id)).all())
        assert sum(day.events for day in aggregates.list_daily_aggregates(connection)) == row_count
    return row_count


@pytest.mark.parametrize("sign_in", [build_identify, build_alias])
def test_sign_in_moves_only_anonymous_events(api, store, sign_in):
    post_purchase(api)
    post_batch(api, build_view(CUSTOMER, "a"))
    assert get_stored_events(api, CUSTOMER) == ["kettle"]
    post_batch(
        api, sign_in(CUSTOMER, "bob"), build_view(CUSTOMER, "late", timestamp=time.time() - 60)
    )
    post_purchase(api, "backdated", timestamp=1000)
    assert get_stored_events(api, CUSTOMER) == ["backdated", "kettle"]
    assert get_stored_events(api, "bob") == ["late", "a"]
    assert count_events(store) == 4


def test_sign_in_does_not_redirect_an_account_that_is_created_later(api, store):
    post_batch(
        api, build_view(CUSTOMER, "a"), build_identify(CUSTOMER, "bob"), build_view(CUSTOMER, "b")
    )
    count_events(store)
    post_purchase(api, timestamp=1000)
    post_batch(
        api, build_view("v", "own", timestamp=1001), build_identify("v", CUSTOMER, timestamp=1002)
    )
    post_batch(api, build_identify(CUSTOMER, "bob"))
    assert (get_stored_events(api, CUSTOMER), get_stored_events(api, "bob")) == (
        ["kettle", "own"],
        ["a", "b"],
    )
    assert count_events(store) == 4


def test_anonymous_orders_and_refunds_do_not_touch_an_account(api):
    post_batch(api, build_track("Order Completed", ORDER, userId=CUSTOMER))
    refund = build_track("Order Refunded", {"order_id": "o1"}, anonymousId=CUSTOMER)
    assert post_batch(api, refund)["rejected"][0]["field"] == "properties.order_id"
    second_order = ORDER | {"order_id": "o2"}
    orders = [
        build_track("Order Completed", each, anonymousId=CUSTOMER) for each in (ORDER, second_order)
    ]
    assert post_batch(api, *orders)["accepted"] == 4
    assert (
        post_batch(api, build_track("Order Completed", second_order, userId=CUSTOMER))["accepted"]
        == 2
    )
    assert get_stored_events(api, CUSTOMER, "type") == [("purchase",)] * 4


def test_an_event_with_a_user_id_is_never_anonymous(api):
    post_batch(api, build_view(CUSTOMER, "a", userId=CUSTOMER), build_identify(CUSTOMER, "bob"))
    assert (get_stored_events(api, CUSTOMER), get_stored_events(api, "bob")) == (["a"], [])


def test_a_merged_account_id_does_not_forward_anonymous_events(api):
    post_purchase(api)
    api.post("/users/ann/merge", json={"from_user_id": CUSTOMER})
    post_batch(api, build_view(CUSTOMER, "a", timestamp=1000))
    assert get_stored_events(api, "ann") == ["kettle"]


def test_erasure_covers_the_events_of_the_surrogate_id(api, store):
    messages = [build_view(CUSTOMER, "a", messageId="1"), build_view(CUSTOMER, "b", messageId="2")]
    post_batch(api, messages[0])
    post_purchase(api)
    post_batch(api, messages[1])
    assert api.delete(f"/users/{CUSTOMER}").json() == {"erased": 3}
    assert post_batch(api, *messages)["accepted"] == count_events(store) == 0


def test_migration_marks_only_the_tracker_events_of_visitors(database_url):
    store, alembic = Store(database_url), config.Config()
    alembic.set_main_option("script_location", str(ROOT / "migrations"))
    rows = [
        ("visitor", "segment:1/0", None),
        ("visitor", "segment:2/0", 1),
        (CUSTOMER, None, None),
        ("ann", "segment:3/0", None),
        ("merge-target", "segment:4/0", None),
    ]
    with store.write() as connection:
        alembic.attributes["connection"] = connection
        command.upgrade(alembic, "0009")
        table = "events (user_id, event_id, import_number, item_id, type, timestamp)"
        store.dialect.insert_rows(connection, table, [(*row, "tea", "view", 5) for row in rows])
        store.dialect.insert_rows(
            connection, "departures (digest, merged_into)", [("d", "merge-target")]
        )
        identities.record_roles(
            connection, [("account", "ann"), *(("visitor", row[0]) for row in rows)]
        )
    store.migrate()
    with store.read() as connection:
        flags = connection.scalars(select(schema.events.c.is_anonymous).order_by("id")).all()
    store.close()
    assert flags == [True, None, None, None, None]
