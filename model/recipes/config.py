"""The training settings of each recipe. Each field is also a PGCN_* setting."""

from typing import Annotated, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, field_validator

from pgcn.model.data.dataset import Events
from pgcn.model.data.event_types import (
    EventCategory,
    FeedbackConfig,
    get_category,
    infer_max_rating,
)
from pgcn.model.features.count_entries import compute_max_grades, compute_ratings


class RecipeConfig(BaseModel):
    """The settings of every recipe. A setting that is None is derived from the data."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    recipe: str
    event_weights: dict[str, Annotated[float, Field(ge=0, le=1000)]] = Field(
        default_factory=dict, description="Weights by event type, laid over the defaults."
    )
    max_rating: int | None = Field(None, ge=1, le=100, description="The top of the rating scale.")
    seed: int = Field(0, ge=0)
    device: str = Field(
        "auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$", description="`auto`, `cpu` or `cuda[:N]`."
    )
    epochs: int | None = Field(None, ge=1, description="The most passes over the events.")
    batch_size: int | None = Field(None, ge=1, description="The examples in a step.")
    learning_rate: float | None = Field(None, gt=0, le=1, description="The peak step size.")
    neighbours: int | None = Field(None, ge=1, description="The most neighbours in a cluster.")

    @field_validator("event_weights")
    @classmethod
    def _check_types(cls, weights: dict[str, float]) -> dict[str, float]:
        weights = {name.lower(): weight for name, weight in weights.items()}
        for name, weight in weights.items():
            if weight and get_category(name) >= EventCategory.DISLIKE:
                raise ValueError(f"{name!r} shows no interest, so its weight can only be 0")
        return weights

    def build_feedback_config(self, events: Events) -> FeedbackConfig:
        """Combine `event_weights` with `max_rating`, which by default is inferred from `events`."""
        if self.max_rating:
            return FeedbackConfig(self.event_weights, self.max_rating)
        grades = compute_max_grades(events)
        grades, user_counts = np.unique(grades[grades > 0], return_counts=True)
        max_rating = infer_max_rating(compute_ratings(grades), user_counts)
        return FeedbackConfig(self.event_weights, max_rating)


class LiveConfig(RecipeConfig):
    recipe: Literal["live"] = "live"


class PaperConfig(RecipeConfig):
    recipe: Literal["pgcn-c", "pgcn-a"] = "pgcn-c"
    graphs: Literal["R", "RI", "RU", "RIU"] = Field("RIU", description="Which of Gᴿ, Gᴵ and Gᵁ.")
    layers: int = Field(2, ge=0, le=3, description="Layers of pooling and convolution.")
    filter_size: int = Field(2, ge=0, le=2, description="The greatest distance of a neighbour.")
    subsequence_length: int = Field(2, ge=2, le=10, description="The items in a subsequence.")
    l2: float | None = Field(None, ge=0, le=1, description="The weight of the L2 penalty.")
