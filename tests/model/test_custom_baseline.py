from itertools import count, cycle

import numpy as np
import pandas as pd
import pytest

from pgcn.model.data.vocabulary import UNKNOWN, Vocabulary
from pgcn.model.errors import BadSetting
from pgcn.model.evaluation.custom_baseline import CustomBaseline
from tests.model.small_datasets import build_histories


def build_lists(function):
    """Return the unseen and the all list of 3 for the user `ann`, whose history is 1, 0, 1."""
    users, items = Vocabulary.from_ids(["ann"]), Vocabulary.from_ids(map(str, range(10)))
    lists = CustomBaseline("mine", function, users, items).build_lists(
        build_histories([1, 0, 1, 9]), np.array([0]), np.array([3]), 3
    )
    return [rows[0].tolist() for rows in lists]


@pytest.mark.parametrize(
    ("result", "expected_unseen", "expected_all"),
    [
        (["5", "6", "7", "8"], [5, 6, 7], [5, 6, 7]),
        (["5", 5, "6", "5", "7"], [5, 6, 7], [5, 6, 7]),
        (["missing", "0", "5", "6"], [UNKNOWN, 5, 6], [UNKNOWN, 0, 5]),
        ([], [UNKNOWN] * 3, [UNKNOWN] * 3),
        (np.array([7, 1]), [7, UNKNOWN, UNKNOWN], [7, 1, UNKNOWN]),
        (pd.Series(["7", "6", "5"], index=[2, 1, 0]), [7, 6, 5], [7, 6, 5]),
        (dict.fromkeys("765").keys(), [7, 6, 5], [7, 6, 5]),
        (count(), [2, 3, 4], [0, 1, 2]),
        (cycle("56"), [5, 6, UNKNOWN], [5, 6, UNKNOWN]),
    ],
)
def test_result_is_normalized(result, expected_unseen, expected_all):
    assert build_lists(lambda user_id, history, k: result) == [expected_unseen, expected_all]


@pytest.mark.parametrize(("first_item", "expected_ks"), [(0, [3, 5]), (2, [3])])
def test_seen_items_do_not_shorten_the_unseen_list(first_item, expected_ks):
    calls = []

    def recommend(user_id, history, k):
        calls.append((user_id, history.copy(), k))
        history.clear()
        return range(first_item, first_item + k)

    assert build_lists(recommend)[0] == [2, 3, 4]
    assert calls == [("ann", ["1", "0", "1"], k) for k in expected_ks]


@pytest.mark.parametrize(
    "result", [None, "567", 5, {"5", "6"}, {"5": 0.9}, [("5", 0.9)], [5.0], [None], [True]]
)
def test_result_that_is_not_a_list_of_ids_is_rejected(result):
    with pytest.raises(BadSetting, match=r"'mine' failed for the user 'ann': .*item id.*but got"):
        build_lists(lambda user_id, history, k: result)
