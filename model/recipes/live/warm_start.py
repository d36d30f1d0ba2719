"""Resuming from a previous snapshot, in which items may have had other rows."""

import numpy as np
import torch

from pgcn.model.arrays import Array, Ints, find_sorted
from pgcn.model.data.dataset import Dataset
from pgcn.model.data.sequences import compute_subsequence_keys, get_key_base
from pgcn.model.data.snapshot import Arrays, Snapshot, select_by_prefix
from pgcn.model.data.vocabulary import UNKNOWN
from pgcn.model.features.schema import SCHEMA, get_stored_schema
from pgcn.model.recipes.contract import TrainingInput, WarmStart
from pgcn.model.recipes.live.content_features import ContentFeatures
from pgcn.model.recipes.live.hyperparameters import LiveHyperparameters
from pgcn.model.recipes.live.neighbours import has_multi_item_baskets
from pgcn.model.recipes.live.network import LiveNetwork

MIN_EVENTS = 100_000  # below this, a cold run takes seconds
MAX_NEW_SHARE = 0.25


def can_resume(start: WarmStart, inputs: TrainingInput) -> bool:
    """Return whether a warm run from `start` would be as good as a cold run on `inputs`.

    It would not after a change of the configuration or the feature schema, after many new events,
    or if the network's shape changes: with the basket path, the gated unit, or feature vertices.
    """
    previous, event_count = start.snapshot, len(inputs.dataset.events)
    hyperparameters = LiveHyperparameters.from_baskets(
        inputs.baskets, inputs.config, ablations=inputs.ablations
    )
    return (
        bool(previous.training)
        and get_stored_schema(previous.schema) == SCHEMA
        and {**previous.config, "device": inputs.config.device} == inputs.config.model_dump()
        and event_count >= MIN_EVENTS
        and event_count - start.known_event_count <= MAX_NEW_SHARE * event_count
        and ("together/rows" in previous.neighbours) == has_multi_item_baskets(inputs.baskets)
        and ("user_layer.output" in previous.encoder) == hyperparameters.use_gated_unit
        and bool(len(previous.training["feature_hashes"])) == _has_feature_vertices(inputs)
    )


def export_training_state(
    network: LiveNetwork,
    content: ContentFeatures,
    update_count: int,
) -> Arrays:
    """Return the arrays that a warm start needs, apart from those of the encoder."""
    tensors = {
        **{f"{name}/vectors": table.vectors for name, table in network.tables.items()},
        **{f"{name}/squares": table.squared_gradients for name, table in network.tables.items()},
        **{f"filters/{name}": weight for name, weight in network.named_parameters()},
    }
    del tensors["subsequences/vectors"]
    return {
        **{name: tensor.numpy(force=True) for name, tensor in tensors.items()},
        "feature_hashes": content.vertex_hashes,
        "updates": np.array([update_count]),
    }


def load_training_state(
    network: LiveNetwork,
    snapshot: Snapshot,
    dataset: Dataset,
    content: ContentFeatures,
    subsequence_keys: Ints,
) -> int:
    """Load the weights of `snapshot` into `network`, and return its total update count."""
    state = {**snapshot.training, "subsequences/vectors": snapshot.encoder["subsequences"]}
    items = _find_previous_rows(snapshot.items.get_row_hashes(), dataset.items.get_row_hashes())
    features = _find_previous_rows(state["feature_hashes"], content.vertex_hashes)
    features[features != UNKNOWN] += len(snapshot.items)
    previous_rows = {
        "vertices": np.concatenate((items, features)),
        "biases": items,
        "subsequences": _find_previous_subsequences(snapshot, items, subsequence_keys),
    }
    for name, table in network.tables.items():
        rows = np.flatnonzero(previous_rows[name] != UNKNOWN)
        for part, tensor in (("vectors", table.vectors), ("squares", table.squared_gradients)):
            tensor[rows] = network.to_tensor(state[f"{name}/{part}"][previous_rows[name][rows]])
    filters = select_by_prefix("filters/", state)
    network.load_state_dict({name: torch.tensor(array) for name, array in filters.items()})

    for table in network.tables.values():
        # With an accumulator of 0, a new row's first update would be too large.
        if (nonzero := table.squared_gradients[table.squared_gradients > 0]).numel():
            low_quantile = nonzero.kthvalue(1 + len(nonzero) // 20).values
            table.squared_gradients[table.squared_gradients == 0] = low_quantile
    return int(state["updates"][0])


def _has_feature_vertices(inputs: TrainingInput) -> bool:
    features = inputs.dataset.features
    is_learned = inputs.sequences.count_item_events()[features.item] > 0
    return bool(np.bincount(features.feature[is_learned]).max(initial=0) > 1)


def _find_previous_rows(previous: Array, current: Array) -> Ints:
    """Return the index in `previous` of each value of `current`, or UNKNOWN."""
    order = np.argsort(previous)
    return np.append(order, UNKNOWN)[find_sorted(previous[order], current)]


def _find_previous_subsequences(snapshot: Snapshot, items: Ints, subsequence_keys: Ints) -> Ints:
    first, second = (
        items[digit] for digit in np.divmod(subsequence_keys, get_key_base(len(items)))
    )
    previous_keys = compute_subsequence_keys([first, second], len(snapshot.items))
    rows = _find_previous_rows(snapshot.encoder["subsequence_keys"], previous_keys)
    return np.where((first == UNKNOWN) | (second == UNKNOWN), UNKNOWN, rows)
