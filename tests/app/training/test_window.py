import time

import pytest

from pgcn.model.errors import ModelRejected
from pgcn.training.window import load_training_dataset
from tests.shop import add_events, train_and_publish

DAY = 86_400
TODAY = int(time.time()) // DAY


@pytest.fixture
def train_with_window(store, settings, shop_model, monkeypatch):
    """Return a function that trains with a window of `days` and returns its event count."""
    monkeypatch.setattr("pgcn.training.run.train_model", lambda *_: shop_model)

    def train_and_count(days):
        windowed = settings.model_copy(update={"training_window_days": days})
        events = len(load_training_dataset(store, windowed).log.events)
        train_and_publish(store, windowed)
        return events

    return train_and_count


def add_days(store, days_ago, events=100):
    views = [
        {"user_id": f"u{n}", "item_id": "tea-1", "timestamp": (TODAY - day) * DAY}
        for day in days_ago
        for n in range(events)
    ]
    add_events(store, views)


def test_few_events_after_a_gap_extend_the_window(store, train_with_window):
    add_days(store, range(60, 70))
    assert train_with_window(4) == 400
    add_days(store, [9], events=2)
    assert train_with_window(4) == train_with_window(4) == 402
    add_days(store, [8, 7])
    assert train_with_window(4) == 202


def test_future_events_do_not_empty_a_one_day_window(store, train_with_window):
    add_days(store, [2, 1])
    assert train_with_window(1) == 100
    add_days(store, [-1], events=2)
    assert train_with_window(1) == 102


def test_sustained_lower_rate_restores_the_configured_window(store, train_with_window):
    add_days(store, [9], events=200)
    assert train_with_window(1) == 200
    add_days(store, range(1, 6), events=50)
    assert [train_with_window(1), train_with_window(1)] == [200, 50]


def test_new_window_is_rejected_if_it_has_too_few_events(store, train_with_window):
    add_days(store, range(60, 70))
    add_days(store, [1], events=2)
    assert train_with_window(None) == 1002
    with pytest.raises(ModelRejected, match="PGCN_TRAINING_WINDOW_DAYS"):
        train_with_window(30)
    assert train_with_window(60) == 102
