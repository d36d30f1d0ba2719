"""The route for an item's audience."""

from functools import partial
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from pgcn.api.items import ITEM_NOT_FOUND_RESPONSES
from pgcn.api.responses import build_json_response
from pgcn.api.schemas import PathId
from pgcn.api.service import CurrentService
from pgcn.options import AudienceOptions
from pgcn.serving.audiences import Audience, compute_audience

router = APIRouter(tags=["lists"])


@router.get(
    "/items/{item_id}/audience", response_model=Audience, responses=ITEM_NOT_FOUND_RESPONSES
)
async def item_audience(
    request: Request,
    service: CurrentService,
    item_id: PathId,
    options: Annotated[AudienceOptions, Query()],
) -> Response:
    """The users who would want the item most. A large store takes seconds."""
    ranker = service.recommender.ranker
    compute = partial(
        compute_audience, ranker, item_id, options.k, not options.exclude_buyers, options.at
    )
    return build_json_response(await service.compute_audience(compute, request))
