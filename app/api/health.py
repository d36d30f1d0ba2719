"""Routes for orchestrators and monitoring. A route's `name` is its public `operationId`."""

from fastapi import APIRouter
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic import BaseModel

from pgcn.api.access import AccessLevel, AccessPolicy
from pgcn.api.service import CurrentService
from pgcn.errors import Unavailable

router = APIRouter(tags=["operations"])


class Alive(BaseModel):
    status: str = "ok"


class Ready(Alive):
    model_version: int | None


@router.get("/healthz", name="liveness")
@AccessPolicy(AccessLevel.PROBE)
async def check_liveness() -> Alive:
    """The process answers."""
    return Alive()


@router.get("/readyz", name="readiness")
@AccessPolicy(AccessLevel.PROBE)
def check_readiness(service: CurrentService) -> Ready:
    """The store takes writes, and a model is loaded if there is one."""
    try:
        service.store.check_writable()
        service.recommender.check_ready()
    except Unavailable:  # This route needs no key, and the cause may name hosts or paths.
        raise Unavailable("the store or the model is unavailable; the log says why") from None
    return Ready(model_version=service.recommender.serving_version)


@router.get("/metrics", name="metrics", response_class=PlainTextResponse)
@AccessPolicy(AccessLevel.METRICS)
def get_metrics(service: CurrentService) -> PlainTextResponse:
    """For Prometheus."""
    return PlainTextResponse(service.metrics.render(), media_type=CONTENT_TYPE_PLAIN_0_0_4)
