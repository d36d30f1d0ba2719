"""Routes for model versions and training runs."""

from typing import Annotated

from fastapi import APIRouter, Path
from pydantic import Field

from pgcn.api.openapi import Responses
from pgcn.api.service import CurrentService
from pgcn.store import registry
from pgcn.training import summary

router = APIRouter(tags=["models"])

Version = Annotated[int, Path(ge=0, le=2**53)]
_NOT_SERVABLE_RESPONSES: Responses = {
    404: {"description": "There is no such version."},
    409: {"description": "This version has no model that can serve."},
}


class RegistrySummary(summary.RegistrySummary):
    max_rating: int = Field(description="The top of the rating scale, as set or as inferred.")


@router.get("/models")
def list_models(service: CurrentService) -> RegistrySummary:
    """Every kept run with its status and metrics, or the reason why it published nothing."""
    recommender = service.recommender
    recommender.refresh()
    with service.store.read() as connection:
        runs = summary.summarize_registry(connection, service.settings, recommender.serving_version)
    return RegistrySummary(**dict(runs), max_rating=recommender.max_rating)


@router.post("/models", status_code=202)
def request_run(service: CurrentService) -> RegistrySummary:
    """Ask the trainer for a run now."""
    with service.store.write() as connection:
        registry.request_run(connection)
    return list_models(service)


@router.post("/models/{version}/pin", responses=_NOT_SERVABLE_RESPONSES)
def pin_model(service: CurrentService, version: Version) -> RegistrySummary:
    """Serve this version until it is unpinned. Training goes on."""
    with service.store.write() as connection:
        registry.pin_version(connection, version)
    return list_models(service)


@router.delete("/models/{version}/pin", responses={409: {"description": "Another is pinned."}})
def unpin_model(service: CurrentService, version: Version) -> RegistrySummary:
    """Serve the newest model again."""
    with service.store.write() as connection:
        registry.unpin_version(connection, version)
    return list_models(service)
