"""The entry point of training: from a dataset to a validated snapshot."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from pgcn.model.data.baskets import Baskets
from pgcn.model.data.dataset import Dataset
from pgcn.model.data.event_types import FeedbackConfig
from pgcn.model.data.sequences import HISTORY_EVENT_LIMIT, Sequences, has_transitions
from pgcn.model.errors import ModelRejected, NotEnoughData
from pgcn.model.recipes import RECIPES
from pgcn.model.recipes.config import LiveConfig, PaperConfig, RecipeConfig
from pgcn.model.recipes.contract import (
    Ablation,
    ProgressCallback,
    TrainingInput,
    TrainingResult,
    WarmStart,
)
from pgcn.model.training.live import train_live_model
from pgcn.model.training.paper import train_paper_model

_LIBRARY_BYTES = 1050 * 2**20  # with the default build of torch, and Numba while it compiles

# Each of these splits the events, fits, validates, and refits with the held-out events.
_TRAIN_FUNCTIONS: dict[type[RecipeConfig], Callable[[TrainingInput], TrainingResult]] = {
    LiveConfig: train_live_model,
    PaperConfig: train_paper_model,
}


def train_model(
    dataset: Dataset,
    config: RecipeConfig,
    warm_start: WarmStart | None = None,
    on_progress: ProgressCallback = lambda fraction: None,
    ablations: frozenset[Ablation] = frozenset(),
) -> TrainingResult:
    """Train and validate a model. The same arguments give the same snapshot.

    Args:
        dataset: The events and item features.
        config: The recipe and its settings.
        warm_start: A previous model to resume from. It is ignored where a cold run is better.
        on_progress: Called with the completed fraction of the run.
        ablations: Components of the `live` recipe to disable, for benchmarks.

    Returns:
        A snapshot with a row of `item_vectors` for each of `dataset.items` and no per-user data,
        and the user vectors if the recipe learns them.

    Raises:
        NotEnoughData: No user has positive events on two different items.
        ModelRejected: Training diverged, or the model is significantly worse than popularity.
    """
    feedback_config = config.build_feedback_config(dataset.events)
    sequences = _build_sequences(dataset, feedback_config)
    inputs = TrainingInput(
        dataset=dataset,
        config=config,
        feedback_config=feedback_config,
        sequences=sequences,
        baskets=Baskets.from_sequences(sequences),
        warm_start=warm_start,
        on_progress=on_progress,
        ablations=ablations,
    )
    torch.manual_seed(config.seed)
    result = _TRAIN_FUNCTIONS[type(config)](inputs)
    _require_finite_weights(result)
    metrics = {
        **result.snapshot.metrics,
        "events": len(sequences),
        "users": int(np.count_nonzero(sequences.lengths)),
        "items": len(dataset.items),
    }
    return replace(result, snapshot=replace(result.snapshot, metrics=metrics))


def _build_sequences(dataset: Dataset, feedback_config: FeedbackConfig) -> Sequences:
    """Return each user's last HISTORY_EVENT_LIMIT positive events."""
    sequences = Sequences.from_events(dataset.events, len(dataset.items), feedback_config)
    if sequences.lengths.max(initial=0) > HISTORY_EVENT_LIMIT:
        # Sorted by item within a basket, so that truncation does not depend on insertion order.
        order = np.lexsort((sequences.item, sequences.time, sequences.user))
        sequences = sequences.take(np.sort(order[sequences.ages() < HISTORY_EVENT_LIMIT]))
    if not has_transitions(sequences):
        raise NotEnoughData("no user has positive events on two different items yet")
    return sequences


def _require_finite_weights(result: TrainingResult) -> None:
    arrays = [result.snapshot.item_vectors, *result.snapshot.encoder.values(), result.user_vectors]
    if not all(np.isfinite(array).all() for array in arrays if array is not None):
        raise ModelRejected("its weights are not finite")


def estimate_peak_memory(
    event_count: int, item_count: int, feature_count: int, config: RecipeConfig
) -> int:
    """Return an approximate upper bound on a run's peak memory in bytes, including the dataset.

    `feature_count` is `ItemFeatures.size`. Only the most frequent features get vectors.
    """
    validation_bytes = 8000 * min(event_count, 40_000)  # The number of queries is bounded.
    event_bytes = RECIPES[config.recipe].bytes_per_event * event_count
    catalog_bytes = 5000 * item_count + 200 * feature_count + 2500 * min(feature_count, 100_000)
    return _LIBRARY_BYTES + validation_bytes + event_bytes + catalog_bytes
