import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydantic import ValidationError
from sqlalchemy import delete

from pgcn import times
from pgcn.store import histories, schema
from pgcn.store.events import event_log, users
from pgcn.validation import parse_events
from tests.shop import add_events

VIEW = {"user_id": "ann", "item_id": "tea", "timestamp": 1000}


def read_user_events(store, user_id="ann"):
    with store.read() as connection:
        return histories.read_event_page(connection, user_id, 10_000)


def test_retry_with_a_timestamp_is_a_duplicate(store):
    assert add_events(store, [VIEW]) == (1, 0)
    assert add_events(store, [VIEW]) == (0, 1)


@pytest.mark.parametrize(
    "change", [{"timestamp": 1001}, {"type": "cart"}, {"value": 0}, {"event_id": "a"}]
)
def test_event_with_a_different_field_is_stored(store, change):
    add_events(store, [VIEW])
    assert add_events(store, [VIEW | change]) == (1, 0)


def test_views_without_a_timestamp_are_not_duplicates(store):
    assert add_events(store, [{"user_id": "ann", "item_id": "tea"}] * 3) == (3, 0)
    assert len({event.timestamp for event in read_user_events(store)}) == 3


def test_duplicate_within_a_batch_is_stored_once(store):
    with_event_id = {"user_id": "ann", "item_id": "cup", "event_id": "a"}
    assert add_events(store, [VIEW, with_event_id, VIEW, with_event_id]) == (2, 2)


def test_event_id_conflict_rejects_the_whole_batch(store):
    lines = [VIEW | {"item_id": item, "event_id": "order-1"} for item in ("tea", "cup")]
    with store.write() as connection:
        (result,) = event_log.append_batches(connection, [parse_events(lines)])
    assert [conflict.index for conflict in result.conflicts] == [1]
    assert read_user_events(store) == []


def test_rejected_batch_does_not_affect_others_in_its_commit(store):
    with_event_id = VIEW | {"event_id": "a"}
    other = VIEW | {"item_id": "cup"}
    batches = [[with_event_id], [other, with_event_id | {"value": 2}], [other]]
    with store.write() as connection:
        first, rejected, third = event_log.append_batches(
            connection, [parse_events(b) for b in batches]
        )
    assert (first, rejected.receipt, third) == (((1, 0), []), (0, 0), ((1, 0), []))
    assert len(rejected.conflicts) == 1


def test_equal_timestamps_preserve_insertion_order(store):
    add_events(store, [VIEW | {"item_id": item} for item in "bca"])
    add_events(store, [VIEW | {"item_id": "early", "timestamp": 5}])
    with store.read() as connection:
        history, empty_history = histories.read_recent(connection, ["ann", "nobody"], 3)
    assert [step[0] for step in history] == ["a", "c", "b"]
    assert empty_history == []


def test_concurrent_overlapping_batches_all_succeed(store):
    batch = [VIEW | {"item_id": f"i{n}", "event_id": f"e{n}"} for n in range(500)]
    with ThreadPoolExecutor(6) as threads:
        receipts = list(threads.map(lambda b: add_events(store, b), [batch, batch[::-1]] * 3))
    assert sum(receipt.accepted for receipt in receipts) == len(read_user_events(store)) == 500


few_events = st.lists(
    st.fixed_dictionaries(
        {
            "user_id": st.just("ann"),
            "item_id": st.sampled_from(["7", "007", "1.10", 'a"\\', "null", "茶"]),
            "timestamp": st.integers(0, 2),
            "value": st.sampled_from([None, 0.1 + 0.2, 1e308, 5e-324]),
        }
    ),
    max_size=6,
)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(few_events, max_size=4))
def test_each_distinct_event_is_stored_once_for_any_batching(store, batches):
    with store.write() as connection:
        connection.execute(delete(schema.events))
    for batch in batches:
        add_events(store, batch)
    distinct = dict.fromkeys(parse_events([event for batch in batches for event in batch]))
    assert read_user_events(store)[::-1] == sorted(distinct, key=lambda event: event.timestamp)


def test_equal_lines_of_different_orders_are_distinct(store):
    lines = [
        VIEW | {"order_id": "1"},
        VIEW | {"order_id": "2"},
        VIEW | {"order_id": "2", "price": 0},
    ]
    assert add_events(store, lines) == (3, 0)
    assert add_events(store, [line | {"properties": {"try": 2}} for line in lines]) == (0, 3)


@pytest.mark.parametrize(
    ("event_type", "expected"),
    [("view", [None, "a", "b"]), ("purchase", [None]), ("return", [None])],
)
def test_recommendation_id_distinguishes_clicks_but_not_order_events(store, event_type, expected):
    sent = [VIEW | {"type": event_type, "recommendation_id": name} for name in (None, "a", "b")]
    for event in sent:
        add_events(store, [event, event])
    assert add_events(store, sent) == (0, 3)
    assert [event.recommendation_id for event in read_user_events(store)[::-1]] == expected


def test_merge_keeps_the_duplicate_with_a_recommendation_id(store):
    add_events(store, [VIEW, VIEW | {"user_id": "visitor", "recommendation_id": "a"}])
    users.merge_users(store, "visitor", "ann")
    assert [event.recommendation_id for event in read_user_events(store)] == ["a"]


def test_order_lines_share_a_timestamp_and_other_events_keep_their_order(store):
    sent = [("a", None), ("b", "1"), ("c", "2"), ("d", "1"), ("e", None)]
    add_events(store, [{"user_id": "ann", "item_id": i, "order_id": order} for i, order in sent])
    timestamps = {event.item_id: event.timestamp for event in read_user_events(store)}
    assert timestamps["a"] < timestamps["b"] == timestamps["d"] < timestamps["c"] < timestamps["e"]


def get_future_timestamp(hours):
    return int(time.time()) + round(3600 * hours)


@pytest.mark.parametrize(
    "prefilter_min_events", [1, 2000], ids=["checked by user", "checked by event"]
)
def test_future_timestamps_are_clamped_and_retries_are_duplicates(
    store, monkeypatch, prefilter_min_events
):
    monkeypatch.setattr(
        "pgcn.store.events.deduplication._PREFILTER_MIN_EVENTS", prefilter_min_events
    )
    future_events = [
        VIEW | {"item_id": "b", "timestamp": get_future_timestamp(22), "event_id": "e"},
        VIEW | {"item_id": "a", "timestamp": get_future_timestamp(1)},
    ]
    assert add_events(store, future_events) == (2, 0)
    add_events(store, [{"user_id": "ann", "item_id": "real"}])
    assert [event.item_id for event in read_user_events(store)] == ["real", "b", "a"]
    assert read_user_events(store)[0].timestamp <= times.now()
    assert add_events(store, future_events) == (0, 2)
    assert add_events(store, [event.as_json() for event in read_user_events(store)]) == (0, 3)
    monkeypatch.setattr(times, "now", lambda now=times.now: now() + 2 * times.DAY)
    assert add_events(store, future_events) == (0, 2)


def test_equal_future_timestamps_are_clamped_to_one_value(store):
    line = VIEW | {"timestamp": get_future_timestamp(3)}
    add_events(store, [line | {"item_id": "a"}, line | {"item_id": "b"}])
    add_events(store, [line | {"item_id": "c"}])
    assert len({event.timestamp for event in read_user_events(store)}) == 1


@pytest.mark.parametrize("label", ["İ" + "a" * 63, "İ" * 64])
def test_type_that_lengthens_in_lower_case_stays_valid(label):
    (event,) = parse_events([VIEW | {"type": label}])
    assert parse_events([event.as_json()]) == [event]
    with pytest.raises(ValidationError):
        parse_events([VIEW | {"type": label + "a"}])


FUTURE_TIMESTAMP = get_future_timestamp(5)
any_events = st.lists(
    st.fixed_dictionaries(
        {
            "user_id": st.sampled_from(["ann", "visitor"]),
            "item_id": st.just("tea"),
            "timestamp": st.sampled_from([None, 1, FUTURE_TIMESTAMP, FUTURE_TIMESTAMP + 1]),
            "order_id": st.sampled_from([None, "1"]),
            "type": st.sampled_from(["view", "purchase", "return"]),
            "recommendation_id": st.sampled_from([None, "a", "b"]),
            "event_id": st.none() | st.uuids().map(str),
        }
    ),
    max_size=8,
)


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(any_events, any_events)
def test_export_round_trips_after_a_merge(store, first, second):
    def export_and_clear():
        log = [event for page in event_log.iterate_pages(store) for event in page]
        with store.write() as connection:
            connection.execute(delete(schema.events))
            connection.execute(delete(schema.tombstones))
        return log

    add_events(store, first)
    add_events(store, second)
    users.merge_users(store, "visitor", "ann")
    exported = export_and_clear()
    add_events(store, [event.as_json() for event in exported])
    assert export_and_clear() == exported
