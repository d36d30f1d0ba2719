"""What one list takes from the store."""

from dataclasses import replace

import pytest

from pgcn.model.data.sequences import HISTORY_EVENT_LIMIT
from pgcn.model.data.vocabulary import Vocabulary
from pgcn.store import histories
from pgcn.store.state import set_state
from tests.shop import add_events, get_item_ids, train_and_publish


def test_a_request_sees_one_snapshot_though_another_is_swapped_in_meanwhile(
    shop, shop_api, shop_model, settings, monkeypatch
):
    path = "/users/user-0/recommendations?at=2024-01-01T00:00:00Z"
    first = shop_api.get(path).json()
    snapshot, read = shop_model.snapshot, histories.read_recent
    in_other_rows = replace(snapshot, items=Vocabulary.from_ids(snapshot.items.get_ids()[::-1]))
    monkeypatch.setattr(
        "pgcn.training.run.train_model", lambda *_: replace(shop_model, snapshot=in_other_rows)
    )
    shop_api.post("/models/1/pin")
    train_and_publish(shop, settings)

    def swap_and_read(*arguments):
        with shop.write() as connection:
            set_state(connection, pinned_version=None)
        shop_api.app.service.recommender.refresh()
        assert shop_api.app.service.recommender.serving_version == 2
        return read(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(histories, "read_recent", swap_and_read)
        assert shop_api.get(path).json() == first
    second = shop_api.get(path).json()
    assert second["model_version"] == 2
    assert second["items"] != first["items"]


def test_a_long_history_is_not_read_whole(shop, shop_api, monkeypatch):
    add_events(shop, [{"user_id": "ann", "item_id": "tea-1"}])
    add_events(shop, [{"user_id": "ann", "item_id": "tea-0"}] * 2 * HISTORY_EVENT_LIMIT)
    recent, probe, rows = histories.read_recent, histories.read_item_events, []

    def spy_recent(*arguments):
        found = recent(*arguments)
        rows.extend(event for history in found for event in history)
        return found

    def spy_probe(*arguments):
        rows.extend(found := probe(*arguments))
        return found

    monkeypatch.setattr(histories, "read_recent", spy_recent)
    monkeypatch.setattr(histories, "read_item_events", spy_probe)
    assert "tea-1" not in get_item_ids(shop_api.get("/users/ann/recommendations?k=100"))
    assert 0 < len(rows) < HISTORY_EVENT_LIMIT / 2


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_looking_up_items_in_a_history_does_not_scan_it(store):
    add_events(store, [{"user_id": "ann", "item_id": f"item-{n}"} for n in range(5000)])
    instructions = []
    with store.read() as connection:
        driver = connection.connection.driver_connection
        driver.set_progress_handler(lambda: instructions.append(1), 1)
        found = histories.read_item_events(connection, "ann", ["item-1", "item-2", "other"])
    assert len(found) == 2
    assert len(instructions) < 5000
