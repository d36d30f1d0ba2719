import random
from collections import Counter

import numpy as np
import pytest
from sqlalchemy import func, select

from pgcn.model.data.event_types import FeedbackConfig
from pgcn.model.features.count_entries import UNDO_WINDOW, compute_max_grades
from pgcn.model.features.decayed_counts import HALF_LIVES, DecayedPopularity, compute_decay
from pgcn.store import schema
from pgcn.store.dataset_loader import load_dataset
from pgcn.store.events import aggregates, count_inputs, event_log, users
from pgcn.store.lookups import count_events_by_type
from pgcn.store.schema import item_aggregates, rater_counts, raters
from pgcn.store.state import read_state
from tests.shop import add_events, build_shop_events

DAY = 86_400


def read_totals(store):
    aggregates.aggregate_new_events(store)
    with store.read() as connection:
        state = read_state(connection)
        assert (
            sum(day.events for day in aggregates.list_daily_aggregates(connection)) == state.events
        )
        assert connection.scalar(select(func.sum(item_aggregates.c.events))) == state.events
        return state.events, state.users


def test_totals_reflect_appends_merges_and_erasures(store):
    events = build_shop_events(users=10)
    add_events(store, events[:33])
    assert read_totals(store) == (33, 6)
    add_events(store, events[33:])
    # Some of these users' events are aggregated and some are not.
    assert users.merge_users(store, "user-5", "user-9") == 6
    assert users.erase_user(store, "user-0") == users.erase_user(store, "user-8") == 6
    assert read_totals(store) == (48, 7)


def test_merge_drops_duplicate_events(store):
    view = {"item_id": "tea", "timestamp": 5}
    add_events(store, [view | {"user_id": "visitor"}, view | {"user_id": "ann"}])
    assert users.merge_users(store, "visitor", "ann") == 0
    assert read_totals(store) == (1, 1)


@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
def test_refresh_stays_fast_with_a_plan_cached_before_a_large_import(store):
    insert_sql = "INSERT INTO item_tallies SELECT n, 'view', 0, 1, 1, 1, {}, 9 FROM {} AS n"
    decayed_counts = f"decode(repeat('00', {8 * len(HALF_LIVES)}), 'hex')"
    with store.read() as connection:
        connection.exec_driver_sql(insert_sql.format(decayed_counts, "generate_series(0, 0)"))
        connection.exec_driver_sql("VACUUM ANALYZE item_tallies")
        for _ in range(15):
            list(aggregates.iterate_changed_statistics(connection, 8, FeedbackConfig()))
        connection.exec_driver_sql(insert_sql.format(decayed_counts, "generate_series(1, 20000)"))
        connection.exec_driver_sql("SET statement_timeout = '4s'")
        assert (
            sum(
                len(batch[0])
                for batch in aggregates.iterate_changed_statistics(connection, 8, FeedbackConfig())
            )
            == 20_001
        )


def test_erasure_between_read_and_write_of_a_step_is_counted(store, monkeypatch):
    def read_then_erase(*arguments, **options):
        monkeypatch.undo()
        step = aggregates._read_step(*arguments, **options)
        users.erase_user(store, "user-0")
        return step

    add_events(store, build_shop_events(users=10))
    monkeypatch.setattr(aggregates, "_read_step", read_then_erase)
    assert read_totals(store) == (54, 9)


TYPES = [
    *("view", "purchase", "order completed", "refund", "return", "cart", "product removed"),
    *("rating", "review", "impression", "hover", "x", "y"),
]
CONFIG = FeedbackConfig({"hover": 3, "order completed": 7})


def generate_events(rng, event_count, types):
    return [
        {
            "user_id": rng.choice("abcd"),
            "item_id": rng.choice("xy"),
            "type": rng.choice(types),
            "timestamp": rng.randint(1, 40) * DAY // 7,
            "value": rng.choice([None, 0, 0.5, 2.4, 2.5, 4.75, rng.randint(1, 12)]),
        }
        for _ in range(event_count)
    ]


def assert_aggregates_match_the_log(store, has_exact_times):
    aggregates.aggregate_new_events(store)
    log, user_ids, _ = load_dataset(store)
    expected = DecayedPopularity.from_events(log.events, len(log.items), CONFIG)
    with store.read() as connection:
        [(item_ids, _, actual, _)] = aggregates.iterate_changed_statistics(connection, 0, CONFIG)
        stored_grades = dict(connection.execute(raters.select()).all())
        stored_counts = Counter(dict(connection.execute(rater_counts.select()).all()))
        event_count = sum(sum(count_events_by_type(connection, item).values()) for item in item_ids)
        assert event_count == read_state(connection).events
        assert event_count == connection.scalar(select(func.count()).select_from(schema.events))
    assert item_ids == log.items.get_ids()
    now = 6 * DAY * 10**6
    for field in ("counts", "single_user_counts"):
        decayed = (getattr(p, field) * compute_decay(now - p.last) for p in (actual, expected))
        np.testing.assert_allclose(*decayed, atol=1e-4)
    if has_exact_times:
        np.testing.assert_array_equal([actual.first, actual.last], [expected.first, expected.last])
    grades = zip(user_ids.get_ids(), compute_max_grades(log.events).tolist(), strict=True)
    assert stored_grades == {user_id: grade for user_id, grade in grades if grade}
    assert stored_counts == Counter(stored_grades.values())


@pytest.mark.parametrize(
    ("seed", "batch_size", "types"),
    [(0, 12, TYPES), (1, 60, TYPES), (2, 120, ["purchase", "buy", "refund", "refund"])],
    ids=["sparse", "dense", "longer than the undo window"],
)
def test_incremental_aggregates_match_the_full_log(store, monkeypatch, seed, batch_size, types):
    monkeypatch.setattr(aggregates, "_EVENTS_PER_READ", 25)
    rng = random.Random(seed)
    for _ in range(5):
        add_events(store, generate_events(rng, batch_size, types))
        assert_aggregates_match_the_log(store, has_exact_times=True)
    for delete_or_move in (
        lambda: users.merge_users(store, "a", "b"),
        lambda: users.erase_user(store, "c"),
        lambda: delete_every_third_event(store),
    ):
        add_events(store, generate_events(rng, batch_size // 4, types))  # not yet aggregated
        assert delete_or_move()
        assert_aggregates_match_the_log(store, has_exact_times=False)


def delete_every_third_event(store):
    with store.write() as connection:
        return event_log.delete_events(connection, list(range(0, 1000, 3)))


def test_new_event_reads_a_bounded_part_of_a_long_history(store):
    cart = {"user_id": "ann", "item_id": "tea", "type": "cart"}
    add_events(store, [cart | {"timestamp": n} for n in range(1, 501)])
    with store.read() as connection:
        inputs = count_inputs.read_range(connection, after=499, through=500)
    assert inputs.is_new.tolist() == [False] * UNDO_WINDOW + [True]
