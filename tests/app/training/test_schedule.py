import threading

import pytest

from pgcn import times
from pgcn.store import catalog, registry
from pgcn.store.dataset_loader import load_dataset
from pgcn.store.events import aggregates, event_log, users
from pgcn.store.registry import RunStatus
from pgcn.training.schedule import get_next_run_time
from pgcn.validation import parse_events
from tests.shop import add_events, build_shop_events, train_and_publish

VIEW = {"user_id": "ann", "item_id": "tea-1"}


def get_seconds_to_next_run(store, settings):
    aggregates.aggregate_new_events(store)
    with store.read() as connection:
        due_at = get_next_run_time(connection, settings)
    return due_at if due_at is None else max(0, due_at - times.now()) / times.SECOND


def approximate_interval(settings):
    return pytest.approx(settings.train_interval, abs=30)


def test_first_events_trigger_an_immediate_run(store, settings):
    assert get_seconds_to_next_run(store, settings) is None
    add_events(store, [VIEW])
    assert get_seconds_to_next_run(store, settings) == 0


def test_only_training_data_changes_schedule_a_run(shop, settings):
    with shop.write() as connection:
        catalog.upsert_items(
            connection,
            [{"item_id": "tea-1", "attributes": {"price": 3, "stock": "low"}, "available": False}],
        )
    assert get_seconds_to_next_run(shop, settings) is None
    with shop.write() as connection:
        catalog.upsert_items(connection, [{"item_id": "tea-1", "categories": ["tea"]}])
    assert get_seconds_to_next_run(shop, settings) == approximate_interval(settings)


def test_delete_plus_insert_counts_as_a_change(shop, settings):
    users.erase_user(shop, "user-119")
    add_events(shop, build_shop_events()[-6:])
    assert get_seconds_to_next_run(shop, settings) == approximate_interval(settings)


def test_growth_new_settings_and_requests_skip_the_interval(shop, settings):
    assert get_seconds_to_next_run(shop, settings.model_copy(update={"recipe": "pgcn-c"})) < 30
    add_events(shop, [VIEW] * 100)
    assert get_seconds_to_next_run(shop, settings) < 30
    with shop.write() as connection:
        registry.request_run(connection)
    assert get_seconds_to_next_run(shop, settings) == 0


def test_manual_run_is_not_replaced_until_the_data_changes(shop, settings):
    train_and_publish(shop, settings.model_copy(update={"epochs": 1}), is_manual=True)
    assert get_seconds_to_next_run(shop, settings) is None
    add_events(shop, [VIEW])
    assert get_seconds_to_next_run(shop, settings) == approximate_interval(settings)


def test_interrupted_run_is_retried_early_only_once(shop, settings):
    delays = []
    for _ in range(2):
        with shop.write() as connection:
            registry.begin_run(connection, "live", "", 0, 0)
            registry.close_abandoned(connection)
            assert registry.list_runs(connection)[0].status == RunStatus.INTERRUPTED
        delays.append(get_seconds_to_next_run(shop, settings))
    assert delays[0] <= 2
    assert delays[1] == approximate_interval(settings)


def test_event_ids_commit_in_order(store):
    second_writer = threading.Thread(target=add_events, args=(store, [VIEW | {"user_id": "quick"}]))
    with store.write() as connection:
        event_log.append_batches(connection, [parse_events([VIEW | {"user_id": "slow"}])])
        second_writer.start()
        second_writer.join(0.5)
        assert len(load_dataset(store).log.events) == 0
    second_writer.join()
    log, user_ids, _ = load_dataset(store)
    assert list(map(user_ids.get_id, log.events.user)) == ["slow", "quick"]
