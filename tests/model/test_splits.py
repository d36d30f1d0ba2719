from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from hypothesis import given

from pgcn.model.evaluation.splits import MAX_CASES_PER_USER, leave_last_out, split_by_time
from tests.model.small_datasets import build_events, build_histories, event_rows

SPLITS = {
    "last": leave_last_out,
    "history only": partial(leave_last_out, history_only_count=1),
    "basket": partial(leave_last_out, whole_basket=True),
    "time": partial(split_by_time, test_share=0.4),
}


def get_history_items(cases):
    history = cases.get_histories()
    return [history.item[history.user == case].tolist() for case in range(len(cases))]


@pytest.mark.parametrize("name", SPLITS)
@given(rows=event_rows)
def test_held_out_events_are_in_neither_training_nor_histories(name, rows):
    events = build_events([(user, number, time) for number, (user, _, time) in enumerate(rows)])
    split = SPLITS[name](events)
    cases, frozen = split.cases, replace(split.cases, end=split.cases.training_end)
    assert not split.is_training[cases.item].any()
    for target, history, training_history in zip(
        cases.item, get_history_items(cases), get_history_items(frozen), strict=True
    ):
        is_same_user = events.user == events.user[target]
        assert is_same_user[history].all()
        assert all((events.time[event], event) < (events.time[target], target) for event in history)
        assert (
            set(training_history)
            == set(np.flatnonzero(is_same_user & split.is_training))
            <= set(history)
        )
        if name in ("basket", "time"):
            assert (events.time[history] < events.time[target]).all()


def test_last_event_is_by_time_then_insertion_order():
    events = build_events([(0, 5, 9), (0, 6, 9), (0, 1, 2), (0, 2, 1), (1, 1, 0), (1, 2, 1)])
    split = leave_last_out(events)
    assert split.cases.item.tolist() == [6]
    assert get_history_items(split.cases) == [[2, 1, 5]]
    assert split.is_training.tolist() == [True, False, True, True, True, True]


def test_whole_basket_is_held_out():
    events = build_events(
        [(0, 1, 0), (0, 2, 1), (0, 3, 2), (0, 4, 2), *[(1, i, 0) for i in range(5)]]
    )
    cases = leave_last_out(events, whole_basket=True).cases
    assert cases.item.tolist() == [3, 4]
    assert get_history_items(cases) == [[1, 2], [1, 2]]


def test_history_only_event_is_excluded_from_training():
    events = build_histories([1, 2, 3, 4])
    split = leave_last_out(events, history_only_count=1)
    assert events.item[split.is_training].tolist() == [1, 2]
    assert get_history_items(split.cases) == [[1, 2, 3]]


def test_target_is_the_last_positive_event_and_later_events_are_held_out():
    events = build_histories([1, 2, 3, 4])
    split = leave_last_out(events, np.array([True, True, True, False]))
    assert split.cases.item.tolist() == [3]
    assert events.item[split.is_training].tolist() == [1, 2]


def test_unsampled_users_keep_all_events_in_training():
    events = build_histories(*[[1, 2, 3]] * 20)
    split = leave_last_out(events, max_users=5)
    assert len(split.cases) == (~split.is_training).sum() == 5


def test_time_split_uses_one_cutoff_and_limits_cases_per_user():
    events = build_histories(range(1000), range(950), range(10))
    split = split_by_time(events)
    assert events.time[split.is_training].max() < events.time[~split.is_training].min()
    assert (~split.is_training).mean() == pytest.approx(0.1, abs=0.002)
    assert np.bincount(split.cases.user).tolist() == [MAX_CASES_PER_USER] * 2
