"""Gradient descent on the paper's network, and its export as a snapshot."""

import math
from collections.abc import Iterator

import numpy as np
import torch

from pgcn.model.arrays import Floats
from pgcn.model.data.graphs import find_frequent_subsequences
from pgcn.model.data.sequences import Sequences
from pgcn.model.data.snapshot import Snapshot
from pgcn.model.evaluation.ranks import CaseScorer
from pgcn.model.recipes.config import PaperConfig
from pgcn.model.recipes.contract import TrainingInput, TrainingResult
from pgcn.model.recipes.devices import choose_device
from pgcn.model.recipes.loss_curve import LossCurve
from pgcn.model.recipes.paper.fold_in import append_ones, fit_fold_in_table
from pgcn.model.recipes.paper.hyperparameters import (
    DIMENSIONS,
    REFIT_EPOCH_SHARE,
    PaperHyperparameters,
)
from pgcn.model.recipes.paper.neighbourhoods import VertexType, build_meta_paths
from pgcn.model.recipes.paper.network import Neighbourhood, PaperNetwork
from pgcn.model.recipes.paper.objective import EdgeBatch, EdgeSampler, compute_cross_entropy

# A subsequence that occurs once links no two users.
MIN_SUBSEQUENCE_COUNT = 2
# All vertices share the filters, so these need a lower learning rate than the embeddings.
MAX_FILTER_LEARNING_RATE = 0.001


class PaperTrainer:
    """Holds the network and its optimizer, and trains on `sequences` until `set_sequences`."""

    def __init__(self, inputs: TrainingInput, sequences: Sequences) -> None:
        self._inputs = inputs
        self._random = np.random.default_rng(inputs.config.seed)
        self._device = choose_device(inputs.config.device)
        self.hyperparameters = hyperparameters = PaperHyperparameters.from_config(
            PaperConfig.model_validate(inputs.config), len(EdgeSampler(sequences))
        )
        self._subsequence_keys = find_frequent_subsequences(
            sequences, hyperparameters.subsequence_length, MIN_SUBSEQUENCE_COUNT
        )
        self.set_sequences(sequences)

        vertex_counts: dict[VertexType, int] = {
            "user": sequences.user_count,
            "item": sequences.item_count,
            "subsequence": len(self._subsequence_keys),
        }
        paths = [neighbourhood.path for neighbourhood in self._neighbourhoods]
        self._network = PaperNetwork(vertex_counts, paths, hyperparameters).to(self._device)
        learning_rate = hyperparameters.learning_rate
        self._learning_rates = learning_rate, min(learning_rate, MAX_FILTER_LEARNING_RATE)
        parameter_groups = self._network.embeddings, self._network.layers
        self._optimizer = torch.optim.Adam(
            [{"params": list(group.parameters())} for group in parameter_groups],
            betas=(0.9, 0.99),
            weight_decay=hyperparameters.l2,
            fused=True,
        )
        self.loss_curve = LossCurve()
        self._completed_epochs = 0.0

    def set_sequences(self, sequences: Sequences) -> None:
        """Replace the training data, and rebuild the graphs from it."""
        self._sequences, self._sampler = sequences, EdgeSampler(sequences)
        paths = build_meta_paths(sequences, self._subsequence_keys, self.hyperparameters)
        self._neighbourhoods = [Neighbourhood(path, self._device) for path in paths]

    def train(self, epoch_count: int, *, decay_learning_rate: bool = False) -> None:
        """Train for `epoch_count` epochs. `decay_learning_rate` decays it linearly to zero.

        Raises:
            ModelRejected: The loss is not finite.
        """
        step_count = epoch_count * self._sampler.count_batches(self.hyperparameters.batch_size)
        max_epochs = self.hyperparameters.max_epochs
        max_total_epochs = max_epochs + math.ceil(REFIT_EPOCH_SHARE * max_epochs)
        for step, batch in enumerate(self._iterate_batches(epoch_count)):
            for group, rate in zip(self._optimizer.param_groups, self._learning_rates, strict=True):
                group["lr"] = rate * (1 - step / step_count if decay_learning_rate else 1)
            users, items = self._network(self._neighbourhoods)
            loss = compute_cross_entropy(users, items, batch)
            self.loss_curve.record(loss.item())
            self._optimizer.zero_grad()
            loss.backward()  # type: ignore[no-untyped-call]
            self._optimizer.step()
            self._completed_epochs += epoch_count / step_count
            self._inputs.on_progress(min(1, self._completed_epochs / max_total_epochs))

    def build_scorer(self) -> CaseScorer:
        """Return a scorer that computes hᵤᵀhᵢ with the current weights."""
        users, items = self._compute_vectors()
        return lambda cases: users[cases.user] @ items.T

    def build_result(self) -> TrainingResult:
        """Copy the current item and user vectors into a result that has no metrics."""
        sequences, (users, items) = self._sequences, self._compute_vectors()
        has_vector, has_events = sequences.count_item_events() > 0, sequences.lengths > 0
        users[~has_events] = users[has_events].mean(axis=0)
        items[~has_vector] = 0
        table = fit_fold_in_table(sequences, users, items)
        # A bias column ranks the items with no events below every other item.
        max_user_norm = max(_compute_max_norm(users), _compute_max_norm(table))
        biases = np.where(has_vector, 0, -1 - max_user_norm * _compute_max_norm(items))
        snapshot = Snapshot(
            items=self._inputs.dataset.items,
            item_vectors=np.column_stack((items, biases.astype(np.float32))),
            direction_width=DIMENSIONS,
            encoder={"fold_in": table, "has_vector": has_vector},
            config=self._inputs.config.model_dump(),
        )
        return TrainingResult(snapshot, append_ones(users))

    def _iterate_batches(self, epoch_count: int) -> Iterator[EdgeBatch]:
        for _ in range(epoch_count):
            yield from self._sampler.iterate_epoch(self.hyperparameters.batch_size, self._random)

    @torch.no_grad()
    def _compute_vectors(self) -> tuple[Floats, Floats]:
        users, items = self._network(self._neighbourhoods)
        return users.numpy(force=True).copy(), items.numpy(force=True).copy()


def _compute_max_norm(vectors: Floats) -> float:
    return float(np.linalg.norm(vectors, axis=1).max())
