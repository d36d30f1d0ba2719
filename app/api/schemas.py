"""Request schemas other than events, items and list options."""

from typing import Annotated, Any
from urllib.parse import unquote

from pydantic import BeforeValidator, ConfigDict, Field

from pgcn.options import Ids, ListOptions
from pgcn.validation import Id

MAX_CANDIDATES = 10_000


def _decode_path_segment(segment: str) -> str:
    return unquote(segment, errors="surrogateescape")  # `Id` validation rejects surrogates.


# Routes match the undecoded path. A generated client, like /docs, does the encoding itself.
PathId = Annotated[Id, BeforeValidator(_decode_path_segment)]


class RecommendationQuery(ListOptions):
    """With `candidates`, `k` defaults to all of them and `exclude_seen` to false."""

    model_config = ConfigDict(
        strict=True,
        json_schema_extra={"examples": [{"history": ["sku-42", "sku-7"], "k": 5}]},
    )

    user_id: Id | None = None
    history: Ids = Field([], description="Item ids, oldest first. Nothing is stored.")
    basket: Ids = Field([], description="Item ids, in any order. The list completes this basket.")
    candidates: Annotated[list[Id], Field(max_length=MAX_CANDIDATES, fail_fast=True)] | None = (
        Field(None, description="Rank only these items.")
    )

    def get_subject(self) -> dict[str, Any]:
        """Return the fields that say whom or what the list is for."""
        return {name: vars(self)[name] for name in ("user_id", "history", "basket", "candidates")}
