"""The variants of PGCN: each one's settings and encoder. This module does not import torch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from pgcn.model.data.snapshot import Snapshot
from pgcn.model.errors import BadSetting
from pgcn.model.ranking.encoder import Encoder
from pgcn.model.ranking.serving_model import ServingModel
from pgcn.model.recipes.config import LiveConfig, PaperConfig, RecipeConfig
from pgcn.model.recipes.live.encoder import LiveEncoder
from pgcn.model.recipes.live.format1_encoder import Format1Encoder
from pgcn.model.recipes.paper.fold_in import FoldInEncoder


@dataclass(frozen=True)
class Recipe:
    config: type[RecipeConfig]
    encoder: Callable[[Snapshot], Encoder]
    bytes_per_event: int  # of a run's peak memory


# The paper's recipes hold every vertex's vectors at every layer, the users' too.
_PAPER = Recipe(PaperConfig, FoldInEncoder, bytes_per_event=1420)
RECIPES = {
    "live": Recipe(LiveConfig, LiveEncoder, bytes_per_event=220),
    "pgcn-c": _PAPER,
    "pgcn-a": _PAPER,
}
SETTINGS = {name for recipe in RECIPES.values() for name in recipe.config.model_fields}


def load_model(snapshot: Snapshot, version: int | None = None) -> ServingModel:
    """Pair a snapshot of any released format with the encoder of its recipe."""
    recipe, is_format_1 = snapshot.config["recipe"], snapshot.format == 1
    encoder = (Format1Encoder if is_format_1 and recipe == "live" else RECIPES[recipe].encoder)(
        snapshot
    )
    if is_format_1:  # Release 0.1.0 had no such penalty, and its models keep their lists.
        encoder.dislike_penalty = 0
    return ServingModel(snapshot, encoder, version)


def build_config(recipe: str = "live", **settings: Any) -> RecipeConfig:
    """A recipe's configuration. A setting that the recipe would not read is refused."""
    if recipe not in RECIPES:
        raise BadSetting("recipe", f"must be one of {', '.join(RECIPES)}")
    try:
        return RECIPES[recipe].config(recipe=recipe, **settings)
    except ValidationError as error:
        details = error.errors()[0]
        is_unknown = details["type"] == "extra_forbidden"
        reason = f"is not a setting of the recipe {recipe}" if is_unknown else details["msg"]
        raise BadSetting(str(details["loc"][0]), reason) from None
