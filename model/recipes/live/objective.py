"""The loss of `live`."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from pgcn.model.arrays import Ints, find_sorted
from pgcn.model.recipes.live.batches import TrainingBatch
from pgcn.model.recipes.live.network import LiveNetwork, pad_rows
from pgcn.model.recipes.live.operations import Dropout, compute_exp_sum
from pgcn.model.recipes.live.user_layer import normalize_vectors

SUBSEQUENCE_DROPOUT = 0.5
HARD_NEGATIVE_WEIGHT = 0.25  # relative to a sampled negative


class SampledSoftmaxLoss:
    """Sampled softmax over cos(hᵤ, hᵢ) / temperature + bᵢ + the log of the item's temporal lift."""

    def __init__(self, network: LiveNetwork, random: np.random.Generator) -> None:
        self._network, self._random = network, random
        self._input_dropout = Dropout(network.hyperparameters.input_dropout, random)
        self._output_dropout = Dropout(network.hyperparameters.output_dropout, random)

    def __call__(self, batch: TrainingBatch) -> Tensor:
        network, windows, groups = self._network, batch.windows, batch.groups
        to_tensor, item_lists = (
            network.to_tensor,
            (windows.item, groups.target_item, batch.negatives),
        )
        rows, inverse = np.unique(np.concatenate(item_lists), return_inverse=True)
        indices, sizes = to_tensor(inverse), [len(items) for items in item_lists]
        item_vectors = network.embed_items(rows).index_select(0, indices)
        inputs, targets, negatives = torch.split(item_vectors, sizes)
        biases = network.biases.take(rows)[:, 0].index_select(0, indices)
        _, target_biases, negative_biases = torch.split(biases, sizes)

        neighbours = inputs + self._embed_subsequences(windows.subsequence[windows.basket])
        users = network.embed_users(self._input_dropout(neighbours), windows, batch.queries)
        users = normalize_vectors(self._output_dropout(users)) / network.hyperparameters.temperature
        users = users.index_select(0, to_tensor(pad_rows(groups.query)))
        weights = negative_biases.exp() * to_tensor(batch.negative_weights)
        negative_exp_sum = compute_exp_sum(
            users, negatives, weights, self._compute_pair_weights(batch), network.precision
        )

        group = to_tensor(groups.target_group)
        logits = (users.index_select(0, group) * targets).sum(-1) + target_biases
        logits = logits + to_tensor(groups.target_offset)
        # The user's own items are masked, so only this ranks the next item above a later one.
        next_target, later_target = to_tensor(groups.hard_negative_pairs)
        exp_sum = negative_exp_sum[group].index_add(
            0, next_target, HARD_NEGATIVE_WEIGHT * logits[later_target].exp()
        )
        return softplus((exp_sum + 1e-9).log() - logits) @ to_tensor(groups.target_weight)

    def _embed_subsequences(self, subsequence: Ints) -> Tensor:
        table, to_tensor = self._network.subsequences, self._network.to_tensor
        padding_row = len(table.vectors) - 1
        is_dropped = self._random.random(len(subsequence)) < SUBSEQUENCE_DROPOUT
        subsequence = np.where(is_dropped, padding_row, subsequence)
        rows, inverse = np.unique(subsequence, return_inverse=True)
        vectors = table.take(rows) * to_tensor(rows != padding_row)[:, None]
        return (vectors / (1 - SUBSEQUENCE_DROPOUT)).index_select(0, to_tensor(inverse))

    def _compute_pair_weights(self, batch: TrainingBatch) -> Tensor:
        """Return each negative's weight in each group: 0 if it is masked or one of the targets."""
        network, groups, negative_count = self._network, batch.groups, len(batch.negatives)
        to_tensor, shape = network.to_tensor, (batch.windows.batch_sizes[0] + 1, negative_count)
        window_masks = torch.ones(shape, dtype=network.precision, device=network.device)
        window_masks[tuple(to_tensor(batch.seen_negatives))] = 0
        weights = window_masks.index_select(0, to_tensor(pad_rows(groups.masked_window)))
        if batch.negative_lifts is not None:
            lifts = to_tensor(batch.negative_lifts).to(network.precision)
            weights *= lifts.index_select(0, to_tensor(pad_rows(groups.time_bin)))
        indices = find_sorted(batch.negatives, groups.target_item)
        is_found = indices < negative_count
        weights[to_tensor(groups.target_group[is_found]), to_tensor(indices[is_found])] = 0
        return weights
