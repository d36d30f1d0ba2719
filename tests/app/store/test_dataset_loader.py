import numpy as np
import pytest

from pgcn.model.data.contexts import encode_contexts
from pgcn.serving.sql_source import SqlDataSource
from pgcn.store import dataset_loader, user_attributes
from pgcn.store.dataset_loader import load_dataset, read_newest_events
from tests.shop import add_events

EVENTS = [
    {"user_id": "ann", "item_id": "a", "context": {"city": "Bern"}},
    {"user_id": "bob", "item_id": "b"},
    {"user_id": "bob", "item_id": "c", "type": "impression", "context": {"slot": 1}},
    {"user_id": "ann", "item_id": "d", "type": "purchase", "order_id": "o", "value": 2},
    {"user_id": "bob", "item_id": "e", "context": {"city": 42}},
]
FIELDS = ["context.city", "user.lang"]
MERGED = [
    {"context.city": "Bern", "user.lang": "de"},
    {},
    {"user.lang": "de"},
    {"context.city": 42},
]


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    monkeypatch.setattr(dataset_loader, "_PAGE_SIZE", 2)


def put_user(store):
    with store.write() as connection:
        user_attributes.replace_attributes(connection, {"ann": {"lang": "de"}})


def test_a_dataset_has_each_events_context_and_its_users_attributes(store):
    add_events(store, EVENTS)
    assert load_dataset(store).log.contexts.fields == ["context.city"]
    put_user(store)
    dataset = load_dataset(store).log
    assert dataset.contexts.fields == FIELDS
    values = dataset.contexts.values[dataset.events.context]
    assert np.array_equal(values, encode_contexts(FIELDS, MERGED))


def test_attributes_alone_give_a_dataset_contexts(store):
    add_events(store, [{"user_id": "ann", "item_id": "a"}])
    assert load_dataset(store).log.events.context is None
    put_user(store)
    assert load_dataset(store).log.contexts.fields == ["user.lang"]


def test_the_window_has_the_newest_events_after_an_id(store):
    add_events(store, EVENTS)
    put_user(store)
    with store.read() as connection:
        for after_id, limit, count in [(0, 100, 4), (0, 4, 4), (0, 3, 3), (2, 3, 2), (5, 3, 0)]:
            event_ids, columns, contexts = read_newest_events(connection, after_id, 5, 0, limit)
            newest = slice(4 - count, None)
            assert event_ids.tolist() == [1, 2, 4, 5][newest]
            assert columns.item_ids == ["a", "b", "d", "e"][newest]
            assert columns.order_ids == [None, None, "o", None][newest]
            assert contexts == MERGED[newest]


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_a_batch_reads_attributes_once_and_only_for_a_user_field(store):
    put_user(store)
    statements = []
    with store.read() as connection:
        source = SqlDataSource(connection, None)
        source.prefetch_histories(["ann", "bob"])
        connection.connection.driver_connection.set_trace_callback(statements.append)
        source.read_contexts(["ann"], None, ["context.city"])
        source.read_contexts([""], None, FIELDS)
        assert statements == []
        found = [source.read_contexts([user], {"city": "Bern"}, FIELDS) for user in ("bob", "ann")]
    assert len([sql for sql in statements if "user_attributes" in sql]) == 1
    expected = encode_contexts(FIELDS, [{"context.city": "Bern"}, MERGED[0]])
    assert np.array_equal(np.vstack(found), expected)
