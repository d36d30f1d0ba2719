"""The input and the result of a training run."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from pgcn.model.arrays import Floats
from pgcn.model.data.baskets import Baskets
from pgcn.model.data.dataset import Dataset
from pgcn.model.data.event_types import FeedbackConfig
from pgcn.model.data.sequences import Sequences
from pgcn.model.data.snapshot import Snapshot
from pgcn.model.evaluation.pipeline_recommender import TrainedModel
from pgcn.model.recipes import load_model
from pgcn.model.recipes.config import RecipeConfig

ProgressCallback = Callable[[float], None]
"""Receives the completed fraction, from 0 to 1."""

Ablation = Literal[
    "spectral_init", "gated_unit", "later_targets", "time_gaps", "temporal_popularity", "gating"
]
"""A component of `live` that benchmarks/ablations.py disables."""


@dataclass(frozen=True)
class WarmStart:
    snapshot: Snapshot
    known_event_count: int  # how many of the dataset's leading events `snapshot` was trained on


@dataclass(frozen=True)
class TrainingInput:
    dataset: Dataset
    config: RecipeConfig
    feedback_config: FeedbackConfig
    sequences: Sequences  # the positive events, including those that validation holds out
    baskets: Baskets  # of `sequences`
    warm_start: WarmStart | None
    on_progress: ProgressCallback
    ablations: frozenset[Ablation] = frozenset()


@dataclass(frozen=True)
class TrainingResult:
    snapshot: Snapshot
    user_vectors: Floats | None = None  # (user_count, width), if the recipe learns them

    def load_model(self) -> TrainedModel:
        """Load the result for evaluation."""
        return TrainedModel(load_model(self.snapshot), self.user_vectors)
