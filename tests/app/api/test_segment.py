import asyncio
import gzip
import json
import os
import re
import subprocess
import time
from datetime import datetime
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pgcn.store.events import ingestion_errors
from pgcn.validation import parse_event_timestamp

ROOT = Path(__file__).parents[3]
sqlite_only = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
TEA = {"product_id": "tea"}
ORDER = {
    "order_id": "o1",
    "total": 21,
    "products": [
        {"product_id": "tea", "sku": "T-1", "price": "4.50", "quantity": 2},
        {"product_id": 7, "sku": "P-7", "price": 12},
    ],
}


def build_track(event, properties, **fields):
    user = {} if "anonymousId" in fields else {"userId": "ann"}
    return {"type": "track", "event": event, "properties": properties, **user, **fields}


def build_view(visitor, item_id, **fields):
    return build_track("Product Viewed", {"product_id": item_id}, anonymousId=visitor, **fields)


def build_identify(visitor, account, **fields):
    return {"type": "identify", "anonymousId": visitor, "userId": account, **fields}


def build_alias(previous, account):
    return {"type": "alias", "previousId": previous, "userId": account}


def post_batch(api, *messages):
    response = api.post("/v1/batch", content=json.dumps({"batch": messages}))
    assert (response.status_code, response.json()["success"]) == (200, True)
    return response.json()


def get_stored_events(api, user_id="ann", *fields):
    events = api.get(f"/users/{user_id}/interactions").json()["interactions"][::-1]
    return [tuple(map(each.get, fields)) if fields else each["item_id"] for each in events]


def get_error_counts(api):
    api.app.service.ingestion_errors.flush()
    with api.app.service.store.read() as connection:
        return ingestion_errors.get_total_counts(connection)


@sqlite_only
def test_official_libraries_work_with_only_host_changed(pgcn, clients_directory):
    server = pgcn.serve("--no-trainer", api_key="write-key")
    server.http.headers["Authorization"] = "Bearer write-key"
    environment = {"PATH": os.environ["PATH"], "NODE_PATH": str(clients_directory / "node_modules")}
    programs = {
        "python": [clients_directory / "bin/python", ROOT / "tests/clients/track.py"],
        "node": ["node", ROOT / "tests/clients/track.cjs"],
    }

    def run_client(language, vendor, key):
        command = [*programs[language], vendor, server.url, key]
        return subprocess.run(command, env=environment, text=True, capture_output=True, timeout=60)

    for vendor in ("segment", "rudderstack"):
        for language in programs:
            result = run_client(language, vendor, "write-key")
            assert result.returncode == 0, result.stderr
            events = get_stored_events(
                server.http, f"{vendor}-{language}", "type", "value", "price"
            )
            assert events == [("view", None, None), ("purchase", 2, 4.5)]
        assert "send a valid key as the write key" in run_client("python", vendor, "wrong").stderr


@sqlite_only
def test_documented_event_names_map_to_their_types(api):
    rows = re.findall(r"^\| ([A-Z].*?) \| `(\w+)` \|", (ROOT / "docs/segment.md").read_text(), re.M)
    types = {name: event_type for names, event_type in rows for name in names.split(", ")}
    assert len(types) > 12
    post_batch(api, *(build_track(name, {"products": [{"product_id": name}]}) for name in types))
    assert dict(get_stored_events(api, "ann", "item_id", "type")) == types


@sqlite_only
def test_documented_response_matches(api):
    manual = (ROOT / "docs/segment.md").read_text()
    [(sent, expected)] = re.findall(r"--json '(.*?)'.*?```json(.*?)```", manual, re.S)
    assert api.post("/v1/track", content=sent).json() == json.loads(expected)


def test_repeated_order_is_stored_once_as_one_basket(api):
    first = build_track("Order Completed", ORDER, messageId="m1")
    assert post_batch(api, first)["accepted"] == 2
    assert post_batch(api, first, first | {"messageId": "m2"})["duplicates"] == 4
    lines = get_stored_events(api, "ann", "item_id", "value", "price", "order_id")
    assert lines == [("tea", 2, 4.5, "o1"), ("7", None, 12, "o1")]
    assert len(set(get_stored_events(api, "ann", "timestamp"))) == 1
    assert (
        post_batch(api, build_track("Order Completed", ORDER | {"order_id": "o2"}))["accepted"] == 2
    )


def test_refund_without_products_covers_whole_order(api):
    refund = build_track("Order Refunded", {"order_id": "o1"}, messageId="m")
    assert post_batch(api, refund)["rejected"][0]["field"] == "properties.order_id"
    response = post_batch(api, build_track("Order Completed", ORDER), refund, refund)
    assert (response["accepted"], response["duplicates"]) == (4, 2)
    refunds = get_stored_events(api, "ann", "type", "item_id", "value", "price")[2:]
    assert refunds == [("refund", "tea", 2, 4.5), ("refund", "7", None, 12)]


def test_a_refund_with_a_total_returns_that_amount(api):
    products = [TEA | {"price": 100, "quantity": 2}, {"product_id": "cup", "price": 50}]
    post_batch(api, build_track("Order Completed", {"order_id": "o1", "products": products}))

    def post_refund(message_id, total):
        properties = {"order_id": "o1", "total": total}
        return post_batch(api, build_track("Order Refunded", properties, messageId=message_id))

    assert [post_refund("m1", 5)["accepted"] for _ in range(2)] == [2, 0]
    assert get_stored_events(api, "ann", "value", "price")[2:] == [(0.04, 100), (0.02, 50)]
    assert post_refund("m2", 0)["ignored"] == 1
    assert post_refund("m3", "five")["rejected"][0]["field"] == "properties.total"
    post_refund("m4", "-245.00")
    assert get_stored_events(api, "ann", "value", "price")[4:] == [(2, 100), (None, 50)]


@sqlite_only
@pytest.mark.parametrize(("event", "total"), [("Order Refunded", 25), ("Order Cancelled", 18)])
def test_a_full_total_or_a_cancellation_returns_the_whole_order(api, event, total):
    post_batch(
        api,
        build_track("Order Completed", ORDER),
        build_track(event, {"order_id": "o1", "total": total}),
    )
    assert get_stored_events(api, "ann", "type", "value")[2:] == [("refund", 2), ("refund", None)]


@sqlite_only
def test_short_paths_are_aliases(api):
    api.post("/v1/b", json={"batch": [build_view("v", "a")]})
    api.post("/v1/t", json=build_view("w", "b"))
    api.post("/v1/i", json=build_identify("v", "ann"))
    api.post("/v1/a", json=build_alias("w", "ann"))
    assert get_stored_events(api) == ["a", "b"]
    assert [
        api.post(f"/v1/{path}", json={"userId": "ann"}).json()["ignored"] for path in "psg"
    ] == [1] * 3


@sqlite_only
def test_sent_at_corrects_the_timestamp_of_a_skewed_clock(api):
    now = time.time()
    for year in (2001, 2040):
        for field in ("timestamp", "originalTimestamp"):
            message = build_track("Product Viewed", TEA, **{field: f"{year}-01-01T00:00:00Z"})
            api.post("/v1/batch", json={"batch": [message], "sentAt": f"{year}-01-01T01:00:00Z"})
    timestamps = [
        parse_event_timestamp(text) / 1e6 for (text,) in get_stored_events(api, "ann", "timestamp")
    ]
    assert timestamps == pytest.approx([now - 3600] * 4, abs=60)


@sqlite_only
def test_a_timestamp_that_needs_no_correction_is_stored_exactly(api):
    timestamp, sent_at = "2020-01-01T00:00:00Z", "2021-01-01T00:00:00Z"
    clocks = [{}, {"sentAt": time.time()}, {"originalTimestamp": sent_at, "sentAt": sent_at}]
    post_batch(
        api,
        *(
            build_view("v", str(index), timestamp=timestamp, **clock)
            for index, clock in enumerate(clocks)
        ),
    )
    assert get_stored_events(api, "v", "timestamp") == [(timestamp,)] * 3
    response = post_batch(api, build_view("v", "a", timestamp="2040-01-01T00:00:00Z"))
    assert response["rejected"][0]["detail"] == "is more than a day ahead"


@sqlite_only
def test_product_fields_are_mapped_and_other_properties_dropped(start_api):
    api = start_api()
    review = {"productId": "a", "rating": "4", "quantity": 9, "review_body": "Ann Smith here"}
    post_batch(
        api,
        build_track("Product Reviewed", review),
        build_track("Viewed Product", {"id": "b", "quantity": 1, "recommendation_id": "r"}),
        build_track("product_added", {"sku": "c", "quantity": 3}),
        build_track("Product Compared", TEA),
    )
    assert get_stored_events(
        api, "ann", "item_id", "type", "value", "recommendation_id", "properties"
    ) == [
        ("a", "rating", 4, None, None),
        ("b", "view", None, "r", None),
        ("c", "cart", 3, None, None),
        ("tea", "product compared", None, None, None),
    ]
    post_batch(
        start_api(segment_item_field="sku"), build_track("Order Completed", ORDER, userId="bob")
    )
    assert get_stored_events(api, "bob") == ["T-1", "P-7"]


@sqlite_only
def test_a_message_id_makes_a_retry_safe_under_a_corrected_clock(api):
    clock = {"originalTimestamp": "2040-01-01T00:00:00Z", "sentAt": "2040-01-01T01:00:00Z"}
    message = build_track("Product Viewed", TEA, messageId="m", **clock)
    assert [post_batch(api, message)["accepted"] for _ in range(2)] == [1, 0]
    [(timestamp,)] = get_stored_events(api, "ann", "timestamp")
    assert time.time() - datetime.fromisoformat(timestamp).timestamp() == pytest.approx(
        3600, abs=300
    )


@sqlite_only
def test_ignored_and_rejected_messages_are_acknowledged_and_counted(api):
    for call in ("page", "screen", "group", "identify"):
        assert api.post(f"/v1/{call}", json={"userId": "ann"}).json()["ignored"] == 1
    response = post_batch(
        api,
        build_track("Signed Up", {"id": "plan-1", "price": "free"}),
        build_track("Checkout Started", ORDER),
        build_track("Product Viewed", {"name": "Tea"}),
        build_track("Order Completed", {"products": [TEA, {"sku": "x", "price": "$3"}]}),
        build_track("Product Viewed", TEA, userId=None),
        build_track("Product Viewed", TEA, timestamp="yesterday"),
        "text",
    )
    assert (response["accepted"], response["ignored"], get_stored_events(api)) == (1, 2, ["tea"])
    assert [(each["index"], each["field"]) for each in response["rejected"]] == [
        (2, "properties.product_id"),
        (3, "properties.products.1.price"),
        (4, "userId"),
        (5, "timestamp"),
        (6, None),
    ]
    expected_reasons = {
        ("ignored", "page call"),
        ("ignored", "no product"),
        ("skipped", "invalid price"),
    }
    assert expected_reasons <= set(get_error_counts(api))
    assert sum(get_error_counts(api).values()) == 11


def test_visitor_merge_includes_late_events(api):
    post_batch(
        api,
        build_view("v", "a"),
        build_identify("v", "ann"),
        build_view("w", "b"),
        build_alias("w", "ann"),
    )
    post_batch(
        api, build_view("v", "late", timestamp=time.time() - 60), build_view("v", "signed-out")
    )
    assert (get_stored_events(api), get_stored_events(api, "v")) == (
        ["late", "a", "b"],
        ["signed-out"],
    )


@pytest.mark.parametrize("transaction_size", [1, 5_000])
def test_shared_device_keeps_events_per_account(api, monkeypatch, transaction_size):
    monkeypatch.setattr("pgcn.store.events.tracking.TRANSACTION_SIZE", transaction_size)
    start = time.time() - 100
    ann_messages = [
        build_view("v", "a", timestamp=start),
        build_identify("v", "ann", timestamp=start + 1),
    ]
    bob_messages = [
        build_view("v", "b", timestamp=start + 2),
        build_identify("v", "bob", timestamp=start + 3),
    ]
    ann_messages = [
        message | {"messageId": f"m{index}"} for index, message in enumerate(ann_messages)
    ]
    assert (
        post_batch(api, *ann_messages, bob_messages[0], *ann_messages, bob_messages[1])["accepted"]
        == 2
    )
    assert [get_stored_events(api, user_id) for user_id in ("ann", "bob", "v")] == [
        ["a"],
        ["b"],
        [],
    ]


def test_no_account_is_merged_into_another(api):
    api.post("/interactions", json=[{"user_id": u, "item_id": "tea"} for u in ("old", "guest")])
    api.post("/users/cy/merge", json={"from_user_id": "guest"})
    post_batch(api, build_track("Product Viewed", TEA))
    attempts = [
        build_alias("ann", "bob"),
        build_identify("ann", "bob"),
        build_identify("cy", "bob"),
    ]
    assert len(post_batch(api, *attempts, build_alias("old", "bob"))["rejected"]) == 4
    assert [len(get_stored_events(api, user_id)) for user_id in ("ann", "cy", "old", "bob")] == [
        1,
        1,
        1,
        0,
    ]


def test_retry_does_not_restore_erased_user(api, store):
    past = {"timestamp": time.time() - 60}
    visit = [
        build_view("v", "a", messageId="1"),
        build_identify("v", "ann", **past),
        build_view("w", "b", **past),
    ]
    visit += [
        build_identify("w", "ann", **past),
        build_track("Order Completed", ORDER, messageId="2"),
    ]
    assert post_batch(api, *visit)["accepted"] == api.delete("/users/ann").json()["erased"] == 4
    assert post_batch(api, *visit)["accepted"] == 0
    with store.read() as connection:
        assert not any(connection.exec_driver_sql("SELECT merged_into FROM departures").scalars())


@sqlite_only
def test_write_key_is_accepted_in_header_or_body(start_api):
    api, message = (
        start_api(api_key="s:cret", admin_key="admin"),
        build_track("Product Viewed", TEA),
    )

    def get_status(write_key=None, **options):
        return api.post("/v1/track", json=message | {"writeKey": write_key}, **options).status_code

    assert get_status("s:cret") == get_status(auth=("s:cret", "")) == 200
    assert {
        get_status(),
        get_status("no"),
        get_status(["s:cret"]),
        get_status(auth=("no", "")),
    } == {401}
    assert get_status(headers={"Authorization": "Basic ="}) == 401
    assert api.get("/popular", auth=("s:cret", "")).status_code == 401
    assert get_error_counts(api) == {("refused", "wrong write key"): 5}


@sqlite_only
def test_unauthenticated_requests_do_not_starve_authenticated_ones(start_api, monkeypatch):
    monkeypatch.setattr("pgcn.api.gateway._MAX_UNAUTHENTICATED_IN_FLIGHT", 1)
    api, message = start_api(api_key="key"), build_track("Product Viewed", TEA, writeKey="key")
    assert api.post("/v1/track", json=message | {"context": "x" * 600_000}).status_code == 400
    scope = {"type": "http", "method": "POST", "raw_path": b"/v1/track", "query_string": b""}
    scope["headers"] = [(b"content-length", b"9")]
    stalled = api.portal.start_task_soon(api.app, scope, asyncio.Queue().get, asyncio.Queue().put)
    assert api.post("/v1/track", json=message, auth=("key", "")).status_code == 200
    assert api.post("/v1/track", json=message).status_code == 503
    stalled.cancel()
    assert api.post("/v1/track", json=message).status_code == 200


@sqlite_only
@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (gzip.compress(b" " * (6 << 20)), "once inflated"),
        (gzip.compress(b'{"batch": []}')[:-4], "whole gzip"),
        (b"{}", "not valid gzip"),
        (gzip.compress(b"{"), "not valid JSON"),
        (gzip.compress(b"{}"), "`batch` must be"),
        (gzip.compress(json.dumps({"batch": [{}] * 2501}).encode()), "2,500 messages"),
        (bytes(6 << 20), "at most 5 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_body_returns_400(api, body, cause):
    response = api.post("/v1/batch", content=body, headers={"Content-Encoding": "gzip"})
    assert (response.status_code, response.json()["success"]) == (400, False)
    assert cause in response.json()["message"]


ARBITRARY_VALUES = st.sampled_from(
    [None, "", "a", "b", "\ud800", "\0", "x" * 300, 0, -1, 1e999, 10**30, True, [], [1], {"a": 1}]
) | st.sampled_from(["0001-01-01T00:00:00+14:00", "9999-12-31T23:59:59Z", 1772359200])
PRODUCT_FIELDS = ("product_id", "sku", "id", "price", "quantity", "rating", "order_id")
PRODUCTS = st.dictionaries(st.sampled_from(PRODUCT_FIELDS), ARBITRARY_VALUES, max_size=3)
FIELDS = ("userId", "anonymousId", "previousId", "messageId", "event", "type", "properties")
MESSAGES = st.builds(
    lambda message, overrides: message | overrides,
    st.builds(
        build_track,
        st.sampled_from(["Product Viewed", "Order Completed", "Order Refunded", "Other"]),
        PRODUCTS
        | st.fixed_dictionaries({"products": st.lists(PRODUCTS | ARBITRARY_VALUES, max_size=2)}),
    )
    | st.sampled_from([build_identify("a", "b"), build_alias("a", "b")]),
    st.dictionaries(
        st.sampled_from([*FIELDS, "timestamp", "originalTimestamp", "sentAt"]),
        ARBITRARY_VALUES,
        max_size=2,
    ),
)


@settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(MESSAGES, min_size=10, max_size=10))
def test_every_arbitrary_message_is_accepted_ignored_or_rejected(api, messages):
    response = post_batch(api, *messages)
    rejected = {each["index"] for each in response.get("rejected", [])}
    others = [each for index, each in enumerate(messages) if index not in rejected]
    outcomes = response["accepted"] + response["duplicates"] + response["ignored"]
    assert outcomes >= sum(message["type"] == "track" for message in others)


def test_order_stored_under_another_event_id_is_deduplicated(api, monkeypatch):
    monkeypatch.setattr("pgcn.store.events.tracking.TRANSACTION_SIZE", 1)
    order = {"order_id": "o1", "products": [TEA, TEA]}
    as_guest = build_track("Order Completed", order, anonymousId="v", messageId="1")
    post_batch(
        api,
        as_guest,
        build_identify("v", "ann"),
        build_track("Order Completed", order, messageId="2"),
    )
    imported = {"user_id": "ann", "item_id": "tea", "type": "order", "order_id": "o2"}
    api.post("/interactions", json=imported)
    later = [build_track("Order Completed", {"order_id": name, **TEA}) for name in ("o2", "o3")]
    response = post_batch(api, *later)
    assert (response["accepted"], response["duplicates"]) == (1, 1)
    assert get_stored_events(api, "ann", "order_id") == [("o1",), ("o1",), ("o2",), ("o3",)]
