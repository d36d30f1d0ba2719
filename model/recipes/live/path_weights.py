"""What a training run measures for the live paths: content edges, and the useful context fields."""

import numpy as np
from scipy.sparse import csr_array

from pgcn.model.arrays import Floats, Ints, pack_pairs
from pgcn.model.data.dataset import Dataset
from pgcn.model.data.paths import compute_two_hop
from pgcn.model.data.sequences import Sequences
from pgcn.model.features.event_graph import MAX_GRAPH_EVENTS
from pgcn.model.features.live_paths import PathWeights

_CONTENT_NEIGHBOURS, _MAX_CONTENT_SOURCES, _CONTENT_FAN_OUT = 20, 10_000, 50
_MAX_FIELDS = 4
_MIN_FIELD_GAIN = 0.01  # nats per event


def measure_path_weights(dataset: Dataset, sequences: Sequences) -> tuple[PathWeights, list[str]]:
    """Return the weights, and the names of their context fields, from the newest of `sequences`."""
    newest = sequences.take(np.sort(sequences.time.argsort(kind="stable")[-MAX_GRAPH_EVENTS:]))
    newest = newest.take(~newest.is_repeat)  # Each user counts once for an item.
    edges = _build_content_edges(dataset, newest.count_item_events())
    gains = np.zeros(0)
    if dataset.events.context is not None:
        values = dataset.contexts.values[dataset.events.context[newest.event]]
        gains = np.array([_measure_field_gain(column, newest) for column in values.T])
    columns = np.argsort(-gains, kind="stable")[: min(_MAX_FIELDS, (gains > _MIN_FIELD_GAIN).sum())]
    weights = PathWeights(
        edges.indptr.astype(np.int64),
        edges.indices.astype(np.int32),
        edges.data.astype(np.float32),
        (gains[columns] / gains[columns].sum()).astype(np.float32),
    )
    return weights, [dataset.contexts.fields[column] for column in columns]


def _build_content_edges(dataset: Dataset, user_counts: Ints) -> csr_array:
    """Join each of the items with most users to those that share its rarest content features."""
    features, shape = dataset.features, (len(user_counts), len(dataset.features.names))
    ones = np.ones(len(features.item), np.float32)
    graph = csr_array((ones, (features.item, features.feature)), shape=shape)
    is_source = np.zeros(len(user_counts), np.float32)
    is_source[np.argsort(-user_counts, kind="stable")[:_MAX_CONTENT_SOURCES]] = 1
    outbound = csr_array(graph * is_source[:, None])
    outbound.eliminate_zeros()
    return compute_two_hop(
        outbound, csr_array(graph.T), _CONTENT_NEIGHBOURS, None, _CONTENT_FAN_OUT
    )


def _measure_field_gain(value: Ints, edges: Sequences) -> float:
    """Return how much better an event's item is predicted by other users with its value.

    The result is the mean gain in log-likelihood, of an even mixture with popularity over
    popularity alone. A field that is random, or unique to each user, gains nothing.
    """
    total_count = len(edges)
    edges, value = edges.take(value != 0), value[value != 0]
    if not len(edges):
        return 0.0
    same_item = _count_equal(pack_pairs(value, edges.item)) - 1
    same_value = _count_equal(value) - _count_equal(pack_pairs(value, edges.user))
    other_users = len(edges) - _count_equal(edges.user)
    popularity = (_count_equal(edges.item) - 0.5) / (other_users + 1)
    lift = (same_item + popularity) / (same_value + 1) / popularity
    return float(np.log((1 + lift) / 2).sum() / total_count)


def _count_equal(keys: Ints) -> Floats:
    """Return, for each key, how many of `keys` equal it."""
    _, inverse, counts = np.unique(keys, return_inverse=True, return_counts=True)
    return counts[inverse].astype(np.float64)
