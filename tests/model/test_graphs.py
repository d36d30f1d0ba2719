from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array

from pgcn.model.data import graphs
from pgcn.model.data.event_types import FeedbackConfig
from pgcn.model.data.paths import (
    compute_one_hop,
    compute_two_hop,
    keep_heaviest_edges,
    normalize_rows,
)
from pgcn.model.data.sequences import Sequences
from pgcn.model.recipes.layers.pooling import NeighbourCluster
from tests.model.small_datasets import build_events, build_histories

PEN, PENCIL, ERASER, INK = range(4)
SHOP = build_histories([PEN, PENCIL, ERASER, PEN, PENCIL], [PENCIL, ERASER, INK], [INK, INK])
adjacencies = arrays(np.float32, (6, 5), elements=st.sampled_from([0, 0, 1, 2, 7]))


def build_sequences(events, **settings):
    return Sequences.from_events(events, 4, FeedbackConfig(**settings))


def test_graphs_match_hand_computed_values():
    sequences = build_sequences(SHOP)
    assert graphs.build_user_item_graph(sequences).toarray().tolist() == [
        [2, 2, 1, 0],
        [0, 1, 1, 1],
        [0, 0, 0, 2],
    ]
    assert graphs.build_item_item_graph(sequences).toarray().tolist() == [
        [0, 2, 1, 0],
        [2, 0, 2, 0],
        [1, 2, 0, 1],
        [0, 0, 1, 0],
    ]
    keys = graphs.find_frequent_subsequences(sequences, 2, min_count=1)
    graph = graphs.build_user_subsequence_graph(sequences, 2, keys)
    pairs = [(PEN, PENCIL), (PENCIL, ERASER), (ERASER, PEN), (ERASER, INK), (INK, INK)]
    assert [divmod(key, 5) for key in keys.tolist()] == pairs
    assert graph.toarray().tolist() == [[2, 1, 1, 0, 0], [0, 1, 0, 1, 0], [0, 0, 0, 0, 1]]


def test_transition_matrices_match_hand_computed_values():
    graph = graphs.build_user_item_graph(build_sequences(SHOP))
    assert_allclose(
        normalize_rows(graph).toarray(),
        [[0.4, 0.4, 0.2, 0], [0, 1 / 3, 1 / 3, 1 / 3], [0, 0, 0, 1]],
    )
    # The second user reaches the first with 1/3 × (2/3 + 1/2), and the third with 1/3 × 2/3.
    assert_allclose(
        compute_two_hop(graph, graph.T, 10).toarray(),
        [[0, 1, 0], [7 / 11, 0, 4 / 11], [0, 1, 0]],
        1e-6,
    )


def test_subsequences_do_not_span_users():
    sequences = build_sequences(SHOP)
    keys = graphs.find_frequent_subsequences(sequences, 3, min_count=1)
    graph = graphs.build_user_subsequence_graph(sequences, 3, keys)
    assert graph.sum(axis=1).tolist() == [3, 1, 0]


def test_events_are_sorted_by_time_then_insertion_order():
    assert build_sequences(build_events([(0, 3, 9), (0, 2, 5), (0, 1, 5)])).item.tolist() == [
        2,
        1,
        3,
    ]


def test_event_type_and_value_set_the_edge_weight():
    events = build_events(
        [(0, item, item) for item in range(4)], ["view", "purchase", "view", "view"]
    )
    events.value[2:] = 5, 3e38
    view, purchase, rated, huge = graphs.build_user_item_graph(build_sequences(events)).toarray()[0]
    assert (view, purchase) == (1, 4)
    assert view < rated < huge < 5
    assert build_sequences(events, weights={"view": 0}).item.tolist() == [1]


def test_custom_event_type_has_the_weight_of_a_view():
    events = replace(build_events([(0, 0, 0)]), type_names=["wishlist"])
    assert build_sequences(events).weight.tolist() == [1]


@pytest.mark.parametrize(
    ("types", "kept"),
    [
        (["view", "refund"], 0),
        (["view", "dislike"], 0),
        (["dislike", "view"], 0),
        (["purchase", "dislike"], 0),
        (["view", "dislike", "purchase"], 2),
    ],
)
def test_dislike_removes_the_edge_until_a_purchase(types, kept):
    rows = [(0, PEN, time) for time in range(len(types))] + [(1, PEN, 0)]
    assert build_sequences(build_events(rows, [*types, "view"])).lengths.tolist() == [kept, 1]


@given(adjacencies)
def test_two_hop_matches_the_dense_formula(adjacency):
    def normalize(matrix):
        return matrix / matrix.sum(axis=1, keepdims=True).clip(1e-9)

    expected = normalize(adjacency) @ normalize(adjacency.T)
    np.fill_diagonal(expected, 0)
    graph = csr_array(adjacency)
    assert_allclose(compute_two_hop(graph, graph.T, 10).toarray(), normalize(expected), atol=1e-6)


@given(adjacencies, st.integers(1, 5))
def test_heaviest_edges_are_kept(adjacency, count):
    kept = keep_heaviest_edges(csr_array(adjacency), count).toarray()
    assert_array_equal(np.sort(kept)[:, -count:], np.sort(adjacency)[:, -count:])
    assert ((kept > 0).sum(axis=1) <= count).all()
    assert_array_equal(kept[kept > 0], adjacency[kept > 0])


def test_two_hop_is_not_quadratic_in_vertex_degree():
    star = csr_array(np.ones((200_000, 1), np.float32))
    assert compute_two_hop(star, star.T, 5).nnz == 5 * 200_000


def test_pooling_value_and_gradient():
    weights = compute_one_hop(graphs.build_user_item_graph(build_sequences(SHOP)), 2)
    vectors = torch.randn(4, 3, dtype=torch.double, requires_grad=True)
    assert_allclose(
        NeighbourCluster(weights).pool(vectors).detach(), weights @ vectors.detach().numpy()
    )
    assert torch.autograd.gradcheck(NeighbourCluster(weights).pool, vectors)
