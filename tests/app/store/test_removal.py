"""Undoing an import, and deleting events by age."""

import time

import pytest

from pgcn import times
from pgcn.errors import Conflict, NotFound
from pgcn.model.errors import NotEnoughData
from pgcn.store import registry
from pgcn.store.events import aggregates, event_log, imports, users
from pgcn.store.events.retention import RetentionSweeper
from pgcn.store.state import read_state
from pgcn.training.schedule import is_due
from pgcn.validation import parse_events
from tests.shop import add_events, build_shop_events, train_and_publish

DAY = 86_400


@pytest.fixture(autouse=True)
def use_small_batches(monkeypatch):
    monkeypatch.setattr(event_log, "_IDS_PER_READ", 50)
    monkeypatch.setattr(event_log, "_DELETE_BATCH_SIZE", 20)


def add_import(store, *batches, after_batch=lambda: None):
    with store.write() as connection:
        number = imports.begin_import(connection, "file.csv", sum(map(len, batches)))
    for batch in batches:
        with store.write() as connection:
            imports.append_batch(connection, number, parse_events(batch))
        after_batch()
    with store.write() as connection:
        imports.finish_import(connection, number)
    return number


def read_verified_log(store):
    aggregates.aggregate_new_events(store)
    with store.read() as connection:
        state = read_state(connection)
        by_day = [
            (day.day, day.type, day.events) for day in aggregates.list_daily_aggregates(connection)
        ]
    log = [event for page in event_log.iterate_pages(store) for event in page]
    assert (state.events, state.users) == (len(log), len({event.user_id for event in log}))
    assert sum(count for *_, count in by_day) == len(log)
    return log


def test_undo_deletes_exactly_the_imported_events(store):
    file_events, posted = build_shop_events(users=20), {"user_id": "user-3", "item_id": "posted"}
    add_events(store, file_events[:9])
    number = add_import(
        store, file_events[:70], file_events[70:], after_batch=lambda: add_events(store, [posted])
    )
    add_import(store, [posted])
    users.merge_users(store, "user-7", "user-3")
    assert len(read_verified_log(store)) == 123
    assert imports.undo_import(store, number) == 111
    assert read_verified_log(store)[:9] == parse_events(file_events[:9])
    assert [event.item_id for event in read_verified_log(store)[9:]] == ["posted"] * 3
    assert imports.undo_import(store, number) == 0
    with store.read() as connection:
        undone = imports.get_import(connection, number)
    assert (undone.status, undone.accepted, undone.duplicates) == ("undone", 111, 9)
    assert add_events(store, file_events) == (111, 9)
    with pytest.raises(NotFound):
        imports.undo_import(store, 99)


def test_interrupted_undo_is_reported_and_can_be_resumed(store, monkeypatch):
    number = add_import(store, build_shop_events(users=10))
    with pytest.raises(ZeroDivisionError):
        imports.undo_import(store, number, lambda _: 1 / 0)
    assert len(read_verified_log(store)) == 40
    monkeypatch.setattr(times, "now", lambda now=times.now: now() + times.DAY)
    with store.read() as connection:
        assert imports.get_import(connection, number).status == "interrupted"
    assert imports.undo_import(store, number) == 40


def test_undo_stops_a_running_import(store):
    file_events = build_shop_events(users=2)
    with pytest.raises(Conflict, match="undone"):
        add_import(
            store,
            file_events[:6],
            file_events[6:],
            after_batch=lambda: imports.undo_import(store, 1),
        )
    assert read_verified_log(store) == []


def test_run_after_an_undo_is_cold_and_due_immediately(shop, settings, shop_model, monkeypatch):
    warm_starts = []

    def record_warm_start(_log, _config, start, *_):
        warm_starts.append(start)
        return shop_model

    monkeypatch.setattr("pgcn.training.run.train_model", record_warm_start)
    number = add_import(shop, [{"user_id": "ann", "item_id": "wrong"}])
    train_and_publish(shop, settings)
    imports.undo_import(shop, number)
    with shop.read() as connection:
        assert is_due(connection, settings)
    for _ in range(2):
        train_and_publish(shop, settings)
    assert [start is None for start in warm_starts] == [False, True, False]


def test_outdated_model_is_retired_when_no_events_remain(store, settings):
    number = add_import(store, build_shop_events(users=4))
    train_and_publish(store, settings.model_copy(update={"epochs": 1}))
    imports.undo_import(store, number)
    with pytest.raises(NotEnoughData):
        train_and_publish(store, settings)
    with store.read() as connection:
        assert registry.list_servable(connection) == []


def test_retention_deletes_existing_late_and_newly_expired_events(store, monkeypatch):
    def build_event_with_age(days):
        return {"user_id": "ann", "item_id": str(days), "timestamp": time.time() - days * DAY}

    add_events(
        store,
        [
            build_event_with_age(29.9),
            *build_shop_events(users=10),
            build_event_with_age(30.1),
            build_event_with_age(1),
        ],
    )
    assert RetentionSweeper(store, None).sweep() == 0
    retention = RetentionSweeper(store, 30)
    assert retention.sweep() == 61
    add_events(store, [build_event_with_age(31)])
    assert retention.sweep() == 1
    assert [event.item_id for event in read_verified_log(store)] == ["29.9", "1"]
    monkeypatch.setattr(times, "now", lambda now=times.now: now() + times.DAY)
    assert retention.sweep() == 1
    assert [event.item_id for event in read_verified_log(store)] == ["1"]
