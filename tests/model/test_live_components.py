from itertools import islice

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.sparse import random_array

from pgcn.model.data.baskets import Baskets
from pgcn.model.data.dataset import DAY
from pgcn.model.data.event_types import FeedbackConfig
from pgcn.model.data.sequences import Sequences
from pgcn.model.recipes import build_config
from pgcn.model.recipes.live.batches import BatchSampler, iterate_negatives
from pgcn.model.recipes.live.embeddings import EmbeddingTable
from pgcn.model.recipes.live.hyperparameters import LiveHyperparameters
from pgcn.model.recipes.live.operations import compute_exp_sum, pool_by_recency
from pgcn.model.recipes.live.temporal_popularity import fit_temporal_popularity
from pgcn.model.recipes.live.user_layer import DECAYS, IN_BASKET, WINDOW
from tests.model.small_datasets import build_events, build_histories


def build_baskets(events, item_count):
    return Baskets.from_sequences(Sequences.from_events(events, item_count, FeedbackConfig()))


def build_sampler(events, item_count):
    baskets = build_baskets(events, item_count)
    hyperparameters = LiveHyperparameters.from_baskets(baskets, build_config())
    return BatchSampler(baskets, np.zeros(0, int), hyperparameters, np.random.default_rng(0))


def test_recency_pooling_value_and_gradient():
    vectors = torch.randn(5, 3, dtype=torch.double, requires_grad=True)
    weight = torch.tensor([1, 2, 4, 1, 3], dtype=torch.double)

    def pool(vectors):
        return pool_by_recency(
            vectors * weight[:, None],
            weight[:, None] ** 2,
            torch.tensor(DECAYS).double(),
            [2, 2, 1],
        )

    first_window = [0, 2, 4]
    decayed = torch.tensor(DECAYS[:, None] ** [2, 1, 0])
    alpha = decayed * weight[first_window] / (decayed @ weight[first_window] ** 2).sqrt()[:, None]
    assert torch.allclose(pool(vectors)[4], alpha @ vectors[first_window])
    assert torch.autograd.gradcheck(pool, vectors)


def test_exp_sum_value_and_gradient():
    shapes = (3, 4), (5, 4), (5,)
    inputs = [torch.rand(shape, dtype=torch.double, requires_grad=True) for shape in shapes]
    pair_weights = (torch.rand(3, 5) < 0.7).double()

    def exp_sum(users, items, weights):
        return compute_exp_sum(users, items, weights, pair_weights, torch.double)

    users, items, weights = inputs
    assert torch.allclose(exp_sum(*inputs), ((users @ items.T).exp() * pair_weights) @ weights)
    assert torch.autograd.gradcheck(exp_sum, inputs)


def test_embedding_update_changes_only_the_rows_read():
    weights = random_array((4, 50), density=0.1, format="csr", dtype=np.float32, rng=0)
    table, upstream = EmbeddingTable(torch.zeros(50, 3)), torch.randn(4, 3)
    table.pool(weights).backward(upstream)
    rows, gradient = table.compute_gradient()
    assert_allclose(gradient, (weights.T @ upstream.numpy())[rows], atol=1e-6)
    table.apply_gradient(0.1, step=1)
    assert set(table.vectors.any(dim=1).nonzero().ravel().tolist()) == set(weights.indices)


@given(
    st.lists(st.integers(2, 3 * WINDOW), min_size=1, max_size=5),
    st.sampled_from([1, 2, 7]),
    st.integers(1, 200),
)
def test_targets_are_later_baskets_or_other_items_of_the_basket(lengths, basket, size):
    """Each item is in one event, so it identifies its user and its basket."""
    user = np.arange(len(lengths)).repeat(np.multiply(lengths, basket))
    item = np.arange(len(user))
    sampler = build_sampler(build_events(np.column_stack((user, item, item // basket))), len(item))
    stream, covered = sampler.iterate_batches(size, np.zeros(sum(lengths), bool), 0, 1), set()
    while len(covered) < sum(lengths) - len(lengths):
        windows, queries, groups, *_ = vars(next(stream)).values()
        assert len(windows.batch_sizes) <= WINDOW
        packed_basket = np.zeros(sum(windows.batch_sizes), int)
        packed_basket[windows.basket] = windows.item // basket
        partial_basket = np.zeros(len(queries.gap_bucket) - len(queries.last_basket), int)
        partial_basket[queries.partial_baskets.group] = (
            windows.item[queries.partial_baskets.entry] // basket
        )
        query = groups.query[groups.target_group]
        query_basket = np.append(packed_basket[queries.last_basket], partial_basket)[query]
        distance, is_partial = (
            groups.target_item // basket - query_basket,
            queries.gap_bucket[query] == IN_BASKET,
        )
        assert (user[groups.target_item] == user[query_basket * basket]).all()
        assert (distance[is_partial] == 0).all()
        assert (distance[~is_partial] > 0).all()
        assert set(query_basket[distance == 1]) == set(packed_basket[queries.last_basket])
        assert not set(
            zip(query - len(queries.last_basket), groups.target_item, strict=True)
        ) & set(
            zip(
                queries.partial_baskets.group,
                windows.item[queries.partial_baskets.entry],
                strict=True,
            )
        )
        covered |= set(packed_basket[queries.last_basket])


def test_negative_weights_are_unbiased():
    popular = [np.arange(50)] * 40
    event_counts = np.bincount(build_histories(np.arange(3000), *popular).item, minlength=3001)
    negatives = iterate_negatives(event_counts, 1024, np.random.default_rng(0))
    totals = np.zeros(3001)
    for items, weights in islice(negatives, 400):
        assert len(np.unique(items)) == 1024
        totals[items] += weights / 400
    assert_allclose(totals[:50], 1, atol=0.01)
    assert_allclose(totals[50:3000], 1, atol=0.5)
    assert totals[3000] == 0


def test_temporal_popularity_is_fitted_only_if_time_predicts_items():
    day = np.arange(2000) // 10
    time = (20_000 + day) * DAY
    trending = build_baskets(build_events(np.column_stack((np.arange(2000), day // 50, time))), 4)
    popularity = fit_temporal_popularity(trending)
    assert popularity.lift[0, 0] > 2 > 0.2 > popularity.lift[0, 3]
    at_random = np.random.default_rng(0).integers(4, size=2000)
    assert (
        fit_temporal_popularity(
            build_baskets(build_events(np.column_stack((np.arange(2000), at_random, time))), 4)
        )
        is None
    )
