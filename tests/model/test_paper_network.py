"""The network against the paper's equations, written out with dense matrices and loops."""

from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
import torch
from scipy.sparse import csr_array

from pgcn.model.data.event_types import FeedbackConfig
from pgcn.model.data.graphs import find_frequent_subsequences
from pgcn.model.data.sequences import Sequences
from pgcn.model.recipes import build_config
from pgcn.model.recipes.paper import attention
from pgcn.model.recipes.paper.hyperparameters import PaperHyperparameters
from pgcn.model.recipes.paper.neighbourhoods import build_meta_paths
from pgcn.model.recipes.paper.network import NEGATIVE_SLOPE, Neighbourhood, PaperNetwork
from tests.model.small_datasets import build_histories

HISTORIES = [[0, 1, 2, 1, 2], [1, 2, 3], [3, 0, 1, 4], [4], [2, 3, 0, 1]]
USERS, ITEMS = len(HISTORIES), 6  # nobody has item 5


def build_adjacency_matrices(n):
    """Aᴿ, Aᴵ and Aᵁ over all vertices: users, then items, then subsequences."""
    runs = [
        [tuple(history[start : start + n]) for start in range(len(history) - n + 1)]
        for history in HISTORIES
    ]
    subsequences = sorted({run for history in runs for run in history})
    size = USERS + ITEMS + len(subsequences)
    graphs = {name: torch.zeros(size, size) for name in "RIU"}
    for user, history in enumerate(HISTORIES):
        for item, count in Counter(history).items():
            graphs["R"][user, USERS + item] = count
        for first, second in pairwise(history):
            graphs["I"][USERS + first, USERS + second] += 1
        for run in runs[user]:
            graphs["U"][user, USERS + ITEMS + subsequences.index(run)] += 1
    return {name: graph + graph.T for name, graph in graphs.items()}


def normalize_rows(matrix):
    return (matrix / matrix.sum(dim=1, keepdim=True)).nan_to_num()


def compute_dense_forward(network, config):
    graphs = build_adjacency_matrices(config.subsequence_length)
    vertices = {"user": range(USERS), "item": range(USERS, USERS + ITEMS)}
    clusters = []
    for name, kind in (("R", "user"), ("R", "item"), ("I", "item"), ("U", "user")):
        if name in config.graphs:
            one = normalize_rows(graphs[name])
            two = normalize_rows((one @ one).fill_diagonal_(0))
            clusters += [(kind, transitions) for transitions in (one, two)[: config.filter_size]]

    h = torch.cat(list(network.embeddings))
    for layer in network.layers:
        next_h = h.clone()
        for kind, members in vertices.items():
            convolution = layer.convolutions[kind]
            for i in members:
                virtual = [h[i]]
                for index, (target, transitions) in enumerate(clusters):
                    if target == kind:
                        neighbours = transitions[i] > 0
                        alpha = transitions[i, neighbours]
                        if config.recipe == "pgcn-a":
                            alpha = layer.attentions[index].f(h[i] * h[neighbours])[:, 0].softmax(0)
                        virtual.append(alpha @ h[neighbours])
                filters = convolution.filters.chunk(len(virtual))
                total = sum(z @ w for z, w in zip(virtual, filters, strict=True)) + convolution.bias
                next_h[i] = torch.where(total > 0, total, NEGATIVE_SLOPE * total)
        h = next_h
    return h[: USERS + ITEMS]


def build_paths(config):
    sequences = Sequences.from_events(build_histories(*HISTORIES), ITEMS, FeedbackConfig())
    keys = find_frequent_subsequences(sequences, config.subsequence_length, 1)
    hyperparameters = PaperHyperparameters.from_config(config, len(sequences))
    return build_meta_paths(sequences, keys, hyperparameters), len(keys), hyperparameters


@pytest.mark.parametrize("recipe", ["pgcn-c", "pgcn-a"])
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"layers": 0},
        {"layers": 3},
        {"filter_size": 0},
        {"filter_size": 1},
        {"graphs": "R"},
        {"graphs": "RI"},
        {"graphs": "RU", "subsequence_length": 3},
    ],
    ids=str,
)
@torch.no_grad()
def test_forward_pass_matches_the_dense_reference(recipe, changes, monkeypatch):
    monkeypatch.setattr(attention, "EDGES_PER_BLOCK", 8)
    config = build_config(recipe=recipe, **changes)
    paths, subsequences, hyperparameters = build_paths(config)
    torch.manual_seed(0)
    network = PaperNetwork(
        {"user": USERS, "item": ITEMS, "subsequence": subsequences}, paths, hyperparameters
    )
    for name, parameter in network.named_parameters():
        parameter.normal_(std=0.08 if "filters" in name else 0.5)

    actual = torch.cat(network([Neighbourhood(path) for path in paths]))
    torch.testing.assert_close(actual, compute_dense_forward(network, config), atol=1e-4, rtol=1e-4)


def test_cluster_size_is_limited_by_neighbours():
    paths, _, _ = build_paths(build_config(recipe="pgcn-c", neighbours=2))
    assert [np.diff(path.transitions.indptr).max() for path in paths] == [2] * 8


@pytest.mark.parametrize("is_same_type", [False, True])
def test_attention_pooling_gradient(is_same_type, monkeypatch):
    monkeypatch.setattr(attention, "EDGES_PER_BLOCK", 6)
    edges = csr_array(np.array([[0, 1, 1, 1], [0, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0]]))
    blocks = list(attention.build_blocks(edges))
    torch.manual_seed(0)
    pooling = attention.Attention(3).double()
    first, second = (torch.randn(4, 3, dtype=torch.double, requires_grad=True) for _ in range(2))

    def pool(targets, neighbours, *_parameters):
        return pooling(blocks, targets, targets if is_same_type else neighbours)

    assert len(blocks) == 2
    assert torch.autograd.gradcheck(pool, (first, second, *pooling.parameters()), fast_mode=True)
