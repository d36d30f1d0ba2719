"""The live paths give the votes that their definitions say, and one user's votes are bounded."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pgcn.model.arrays import NOT_FOUND, assign_indices, make_readonly
from pgcn.model.data.baskets import group_baskets
from pgcn.model.data.contexts import ContextTable
from pgcn.model.data.dataset import DAY, SECOND, Events
from pgcn.model.data.event_types import FeedbackConfig
from pgcn.model.features.event_graph import END_OF_TIME, build_event_graph
from pgcn.model.features.live_paths import PathWeights, Viewpoint, sum_path_votes
from pgcn.model.features.schema import LivePath

USER_COUNT, ITEM_COUNT, CITY = 6, 400, 7
WEIGHTS = PathWeights(
    *map(make_readonly, (np.zeros(1, np.int64), np.zeros(0, np.int32))),
    *map(make_readonly, (np.zeros(0, np.float32), np.ones(1, np.float32))),
)
rows_by_day = st.lists(
    st.tuples(st.integers(0, USER_COUNT - 1), st.integers(0, 7), st.integers(0, 9)), max_size=40
).map(lambda rows: [(user, item, day * DAY) for user, item, day in rows])


def compute_votes(rows, history, user=NOT_FOUND, cutoff=END_OF_TIME):
    """Return the sums by item, for one basket `history`. All `rows` are views from one city."""
    users, items, times = np.array(rows, np.int64).reshape(-1, 3).T
    columns = users.astype(np.int32), items.astype(np.int32), times.copy()
    zeros, values = np.zeros(len(rows), np.int32), np.full(len(rows), np.nan, np.float32)
    events = Events(*columns, zeros, values, ["view"], USER_COUNT, zeros + 1)
    contexts = ContextTable(["city"], np.array([[0], [CITY]], np.int32))
    graph = build_event_graph(events, np.arange(USER_COUNT), FeedbackConfig(), contexts, ["city"])
    seeds = np.array(history, np.int32)
    baskets = group_baskets(seeds, np.zeros(len(seeds), np.int64), np.ones(len(seeds), np.float32))
    viewpoint, context = Viewpoint(user, cutoff, 10 * DAY), np.array([CITY], np.int32)
    graph = graph._replace(user_count=USER_COUNT)
    _, sums, _ = sum_path_votes(np.arange(ITEM_COUNT), baskets, context, viewpoint, graph, WEIGHTS)
    return sums


@given(st.lists(st.integers(-(2**31), 2**31 - 1) | st.integers(0, 5)))
def test_indices_follow_the_order_of_first_appearance(keys):
    distinct, indices = assign_indices(np.array(keys, np.int32))
    assert distinct.tolist() == list(dict.fromkeys(keys))
    assert distinct[indices].tolist() == keys


@given(rows_by_day, st.sets(st.integers(0, 7), min_size=1))
def test_similar_users_vote_as_the_dense_formula_says(rows, history):
    day_counts = np.zeros((USER_COUNT, ITEM_COUNT))
    for user, item, _ in set(rows):
        day_counts[user, item] += 1
    has_item, seeds = day_counts > 0, sorted(history)
    idf = np.log1p(USER_COUNT / (1 + day_counts.sum(axis=0)))
    similarity = has_item[:, seeds] @ idf[seeds] / np.sqrt(day_counts.sum(axis=1) + 3)
    similarity[0] = 0  # the user who asks
    expected = (similarity / max(similarity.max(), 1e-9)) ** 3 @ has_item
    votes = compute_votes(rows, seeds, user=0)
    np.testing.assert_allclose(votes[:, LivePath.USERS_ALL_TIME], expected, rtol=1e-4)


@given(rows_by_day, st.sets(st.integers(0, 7), min_size=1), st.integers(0, 10))
def test_a_replay_reads_no_edge_from_its_future(rows, history, day):
    past = [row for row in rows if row[2] < day * DAY]
    expected = compute_votes(past, sorted(history))
    np.testing.assert_allclose(compute_votes(rows, sorted(history), cutoff=day * DAY), expected)


def test_a_session_ends_after_half_an_hour():
    votes = compute_votes([(1, 0, 0), (1, 1, 1700 * SECOND), (1, 2, 1900 * SECOND)], [0])
    assert np.flatnonzero(votes[:, LivePath.SESSIONS_ALL_TIME]).tolist() == [1]


def test_300_orders_of_one_user_vote_no_more_than_one():
    others = [(user, item, 400 * DAY) for user in range(2, 6) for item in (0, user)]
    once, often = (
        compute_votes(others + [(1, item, day * DAY) for day in days for item in (0, 9)], [0])
        for days in ([299], range(300))
    )
    assert once[9].any()
    assert (often[9] <= once[9]).all()


def test_a_crawler_does_not_displace_other_users_from_a_context():
    crawl = [(1, item, DAY + item) for item in range(10, ITEM_COUNT)]
    votes = compute_votes([(2, 0, 0), (3, 0, 0), *crawl], [])[:, LivePath.CONTEXT]
    assert votes[0] == 2 * votes[10]
    assert np.count_nonzero(votes[10:]) == 50
