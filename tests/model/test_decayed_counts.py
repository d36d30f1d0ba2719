"""One user's influence on the decayed counts and on the rating scale is bounded."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pgcn.model.data.dataset import DAY, HOUR, EventColumns, build_dataset
from pgcn.model.data.event_types import PURCHASES, RETURNS, FeedbackConfig
from pgcn.model.features.count_entries import UNDO_WINDOW
from pgcn.model.features.decayed_counts import (
    NEVER,
    CountUpdates,
    DecayedPopularity,
    compute_decay,
)
from pgcn.model.recipes import build_config

NOW = 20_000 * DAY


def build_item_events(rows):
    """Build one item's events from (user_id, type, time, value) rows."""
    users, types, times, values = zip(*rows, strict=True)
    page = EventColumns(users, ["item"] * len(rows), types, times, values, [None] * len(rows))
    return build_dataset([page], [])[0].events


def count_events(rows, **weights):
    return DecayedPopularity.from_events(build_item_events(rows), 1, FeedbackConfig(weights))


@pytest.mark.parametrize(
    ("types", "expected"),
    [(PURCHASES, 4), ([f"scrolled_{n}" for n in range(100)], 1), (["rating", "review"] * 50, 1)],
    ids=["spellings", "unknown types", "rating grades"],
)
def test_variants_of_a_type_count_once(types, expected):
    rows = [("ann", name, NOW + n, 3 + n) for n, name in enumerate(types)]
    np.testing.assert_allclose(count_events(rows).counts, expected, rtol=1e-4)


def test_type_with_a_configured_weight_counts_separately():
    types = ["download", "download", "hover", "x", "y"]
    rows = [("ann", name, NOW + n, None) for n, name in enumerate(types)]
    assert count_events(rows, download=5, hover=0).counts[0, -1] == 6


def test_low_rating_replaces_an_earlier_high_rating():
    assert not count_events([("ann", "rating", NOW, 5), ("ann", "rating", NOW + 1, 1)]).counts.any()


def test_unmatched_undo_changes_nothing():
    returns = [("bob", name, NOW + DAY, None) for name in RETURNS]
    popularity = count_events([("ann", "purchase", NOW, None), *returns])
    assert popularity.last == NOW
    np.testing.assert_array_equal(popularity.counts, 4)
    assert count_events(returns).last == NEVER


def test_return_removes_an_old_purchase_at_its_own_time():
    rows = [("ann", "purchase", NOW - 60 * DAY, None), ("bob", "purchase", NOW, None)]
    popularity = count_events([*rows, ("ann", "refund", NOW + HOUR, None)])
    assert popularity.last == NOW
    np.testing.assert_allclose(popularity.counts, 4, rtol=1e-5)


def find_remaining_purchase_times(rows):
    """The reference implementation of undos, for one user's rows in order."""
    stack = []
    for _, name, time, value in rows[-UNDO_WINDOW:]:
        if name in PURCHASES:
            stack.append([time, 1 if value is None else value])
        elif stack and value is not None and value < stack[-1][1]:
            stack[-1][1] -= value
        elif stack:
            stack.pop()
    return [time for time, _ in stack]


@given(
    st.lists(
        st.tuples(
            st.just("ann"),
            st.sampled_from(["purchase", "buy", "return", "refund"]),
            st.integers(0, 20).map(lambda n: NOW + n * HOUR),
            st.sampled_from([None, 0, 0.5, 1, 2]),
        ),
        min_size=1,
        max_size=2 * UNDO_WINDOW,
    )
)
def test_replayed_counts_match_the_reference_at_every_time(rows):
    updates = CountUpdates(build_item_events(rows), FeedbackConfig())
    ordered = sorted(rows, key=lambda row: (row[2], row[1] in RETURNS))
    for now in {row[2] for row in rows}:
        popularity = DecayedPopularity.create_empty(1)
        popularity.apply_updates(updates, 0, updates.time.searchsorted(now, "right"))
        times = find_remaining_purchase_times([row for row in ordered if row[2] <= now])
        expected = 4 * compute_decay(now - np.array(times[-1:])).sum(axis=0)
        actual = popularity.counts * compute_decay(now - popularity.last)
        np.testing.assert_allclose(actual[0], expected, atol=1e-4)
        np.testing.assert_allclose(popularity.single_user_counts, popularity.counts, atol=1e-4)


@pytest.mark.parametrize("view_time", [0, NOW - 3000 * DAY], ids=["1970", "8 years ago"])
@pytest.mark.parametrize(("user_count", "span_days"), [(1, 1), (20, 2), (300, 20), (300, 400)])
def test_one_backdated_view_does_not_set_the_age(user_count, span_days, view_time):
    ages = np.random.default_rng(0).integers(span_days * DAY, size=user_count).tolist()
    rows = [(f"u{n}", "view", NOW - age, None) for n, age in enumerate(ages)]
    popularity = DecayedPopularity.create_empty(5)
    popularity.assign([0], count_events(rows))
    popularity.assign([1], count_events([*rows, ("x", "view", view_time, None)]))
    popularity.assign([2, 3], count_events([("x", "view", NOW, None)]))
    honest, backdated, *others = popularity.estimate_first_times()
    assert honest == pytest.approx(popularity.first[0], abs=1)
    assert NOW - backdated < (6 * span_days + 1) * DAY
    assert others == [NOW, NOW, NEVER]


@pytest.mark.parametrize("event_type", ["view", "purchase"])
def test_one_backdated_event_does_not_age_a_new_item_among_old_items(event_type):
    rows = [(f"u{n}", event_type, NOW - n * HOUR, None) for n in range(20)]
    popularity = DecayedPopularity.create_empty(3)
    popularity.assign([0], count_events([*rows, ("x", event_type, 0, None)]))
    popularity.assign([1, 2], count_events([("x", "view", NOW - 300 * DAY, None)]))
    assert NOW - popularity.estimate_first_times()[0] < 5 * DAY


@pytest.mark.parametrize(
    ("ratings", "expected"),
    [([], 5), ([1] * 30, 1), ([5, 4], 5), ([5] * 50, 5), ([3, 8, 10], 10), ([40, 95, 95], 100)],
)
@pytest.mark.parametrize("outlier_rating", [0, 1, 7, 100])
def test_one_user_does_not_change_the_rating_scale(ratings, expected, outlier_rating):
    rows = [(f"u{n}", "rating", NOW, rating) for n, rating in enumerate(ratings)]
    events = build_item_events(rows + [("x", "rating", n, outlier_rating) for n in range(500)])
    assert build_config().build_feedback_config(events).max_rating == expected
    assert build_config(max_rating=7).build_feedback_config(events).max_rating == 7
