"""The compiled kernels, against plain Python, and their cache."""

import os
import subprocess
import sys
from itertools import groupby

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pgcn.model.data.dataset import Events
from pgcn.model.data.event_types import FeedbackConfig, get_undone_type
from pgcn.model.data.feedback import compute_feedback
from pgcn.model.features.schema import SCHEMA, align_weights, get_stored_schema
from pgcn.model.top_k import ALL_ROWS, select_top_k

TYPES = ["view", "cart", "purchase", "rating", "dislike", "return", "remove_from_cart"]
EVENTS = st.lists(
    st.tuples(
        st.integers(0, 1),
        st.integers(0, 4),
        st.integers(0, 1),
        st.sampled_from(TYPES),
        st.sampled_from([np.nan, 1, 2, 5]),
    ),
    max_size=25,
)


def find_canceled(events):
    """For one user and item, with (index, time, type, value) tuples in order of time."""
    canceled, active, quantities = set(), [], {}
    for index, _, name, value in sorted(events, key=lambda e: (e[1], bool(get_undone_type(e[2])))):
        quantities[index] = 1 if np.isnan(value) else value
        if not (undone := get_undone_type(name)):
            active.append((index, name))
            continue
        matches = [earlier for earlier, earlier_name in active if earlier_name == undone]
        if matches and value < quantities[matches[-1]]:
            quantities[matches[-1]] -= value
            continue
        is_last_purchase = undone == "purchase" and len(matches) <= 1
        canceled.update([earlier for earlier, _ in active] if is_last_purchase else matches[-1:])
        active = [event for event in active if event[0] not in canceled]
    return canceled


@given(EVENTS)
def test_feedback_matches_the_reference_implementation(rows):
    rows.sort(key=lambda row: row[:2])
    user, time, item, names, value = zip(*rows, strict=True) if rows else [()] * 5
    types = np.array([TYPES.index(name) for name in names], np.int32)
    columns = (
        np.array(user, "i4"),
        np.array(item, "i4"),
        np.array(time, "i8"),
        types,
        np.array(value, "f4"),
    )
    feedback = compute_feedback(Events(*columns, TYPES, 2), FeedbackConfig())

    def get_pair(index):
        return user[index], item[index]

    for _, indices in groupby(sorted(range(len(rows)), key=get_pair), get_pair):
        events = [(index, time[index], names[index], value[index]) for index in indices]
        is_negative = {i: n == "dislike" or (n == "rating" and v < 2.5) for i, _, n, v in events}
        verdicts = [
            (t, is_negative[i], n == "dislike")
            for i, t, n, _ in events
            if n in ("dislike", "rating", "purchase", "cart")
        ]
        _, is_disliked, is_explicit = max(verdicts, default=(0, False, False))
        canceled = find_canceled(events)
        for index, _, name, amount in events:
            weight = (
                FeedbackConfig().get_weight(name)
                * np.log(2 + np.nan_to_num(amount, nan=1))
                / np.log(3)
            )
            is_zero = is_disliked or is_negative[index] or index in canceled
            assert feedback.disliked[index] == is_disliked
            assert feedback.is_explicit_dislike[index] == is_explicit
            assert feedback.weight[index] == pytest.approx(0 if is_zero else weight, rel=1e-5)


@given(
    st.lists(st.tuples(st.sampled_from([-1e30, -2.5, -1e-40, 0, 1, 1, 7e20]), st.booleans())),
    st.integers(1, 12),
)
def test_top_k_matches_a_stable_sort(items, depth):
    scores = np.array([score for score, _ in items], np.float32)
    is_eligible = np.array([eligible for _, eligible in items], bool)
    _, rows, logits = select_top_k(
        scores[None], ALL_ROWS, is_eligible, np.zeros(1, int), np.array([depth])
    )
    expected = [row for row in np.argsort(-scores, kind="stable") if is_eligible[row]][:depth]
    assert sorted(rows) == sorted(expected)
    np.testing.assert_array_equal(logits, scores[rows])


def test_weights_are_aligned_by_feature_name():
    first, second, third, *_ = SCHEMA["context"]
    aligned = align_weights(
        np.array([1.0, 2.0, 3.0]), {"context": [third, "removed", first]}, ["context"]
    )
    assert dict(zip(SCHEMA["context"], aligned, strict=True)) == dict.fromkeys(
        SCHEMA["context"], 0
    ) | {first: 3, third: 1}
    assert aligned[SCHEMA["context"].index(second)] == 0
    assert all(set(names) <= set(SCHEMA[kind]) for kind, names in get_stored_schema({}).items())


CALL_KERNEL = """
import numpy as np
from pgcn.model.arrays import dot_product
print(dot_product(*np.ones((2, 3), np.float32)), dot_product.stats.cache_hits.total())
"""
DENY_WRITES = """
import tempfile
def deny(*args, **kwargs):
    raise PermissionError
tempfile.TemporaryFile = deny  # Numba probes each cache directory with it. Root ignores modes.
"""


def run_python(code, **environment):
    return subprocess.check_output(
        [sys.executable, "-c", code], env=os.environ | environment, text=True
    ).split()


def test_second_process_loads_the_cached_kernel(tmp_path):
    outputs = [run_python(CALL_KERNEL, NUMBA_CACHE_DIR=str(tmp_path)) for _ in range(2)]
    assert outputs == [["3.0", "0"], ["3.0", "1"]]


def test_kernels_run_with_no_writable_cache_directory():
    assert run_python(DENY_WRITES + CALL_KERNEL) == ["3.0", "0"]
