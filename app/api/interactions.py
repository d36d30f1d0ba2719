"""The route for event ingestion."""

import hashlib
import json
from typing import Annotated, Any, NotRequired, TypedDict

from fastapi import APIRouter, HTTPException, Request, Response
from pydantic import Field

from pgcn.api.access import AccessLevel, AccessPolicy
from pgcn.api.openapi import build_schema
from pgcn.api.responses import BatchRejectedError, Rejected, build_json_response, format_rejections
from pgcn.api.service import get_service
from pgcn.errors import UserError
from pgcn.store.events.ingestion_errors import IngestionErrorCounter
from pgcn.validation import (
    MAX_BATCH,
    EventFields,
    Rejection,
    assign_idempotency_ids,
    partition_events,
)

router = APIRouter(tags=["events"])


class Recorded(TypedDict):
    accepted: int
    duplicates: int
    rejected: NotRequired[list[Rejected]]


_ON_ERROR_CHOICES = ["refuse", "skip"]
# It has no `event_id`, which would conflict once a reader resent it with another `item_id`.
_EXAMPLE = {
    "user_id": "ann",
    "item_id": "sku-42",
    "type": "purchase",
    "timestamp": "2026-03-01T10:00:00Z",
    "value": 2,
}
_BODY_SCHEMA = build_schema(EventFields | Annotated[list[EventFields], Field(max_length=MAX_BATCH)])


@router.post(
    "/interactions",
    status_code=201,
    response_model=Recorded,
    responses={
        400: {"description": "The body is not JSON."},
        409: {"description": "An `event_id` is already that of another event."},
    },
    openapi_extra={
        "parameters": [
            {"name": "Idempotency-Key", "in": "header", "schema": {"type": "string"}},
            {
                "name": "on_error",
                "in": "query",
                "schema": {"type": "string", "enum": _ON_ERROR_CHOICES},
            },
        ],
        "requestBody": {
            "required": True,
            "content": {"application/json": {"schema": _BODY_SCHEMA, "example": _EXAMPLE}},
        },
    },
)
@AccessPolicy(AccessLevel.SHOP, skips_parsing=True)
async def record_interactions(request: Request) -> Response:
    """One event or an array. The reply comes after a durable commit.

    One bad event refuses them all, unless `on_error` is `skip`. A retry is safe with a `timestamp`,
    an `event_id` or an `Idempotency-Key`.
    """
    service = get_service(request)
    skip_invalid = _should_skip_invalid(request)
    raw_events = _parse_batch(await request.body(), service.ingestion_errors)
    valid_events, rejections = partition_events(raw_events)
    if rejections and not skip_invalid:
        raise _reject_batch(422, rejections, len(raw_events), service.ingestion_errors)

    events = list(valid_events.values())
    if key := request.headers.get("idempotency-key"):
        id_prefix = f"request:{hashlib.sha256(key.encode()).hexdigest()[:32]}"
        events = [
            assign_idempotency_ids([event], id_prefix, index)[0]
            for index, event in valid_events.items()
        ]
    counts, conflicts = await service.append_events(events, skip_conflicts=skip_invalid)
    if conflicts:
        indices = list(valid_events)
        rejections += [
            Rejection(indices[conflict.index], "event_id", str(conflict), "reused event_id")
            for conflict in conflicts
        ]
        if not skip_invalid:
            raise _reject_batch(409, rejections, len(raw_events), service.ingestion_errors)
    if not skip_invalid:
        return build_json_response(counts._asdict(), 201)
    service.ingestion_errors.record("skipped", (rejection.reason for rejection in rejections))
    rejected = format_rejections(sorted(rejections))
    return build_json_response(counts._asdict() | {"rejected": rejected}, 201)


def _should_skip_invalid(request: Request) -> bool:
    on_error = request.query_params.get("on_error") if request.scope["query_string"] else None
    if on_error not in (None, *_ON_ERROR_CHOICES):
        raise UserError("on_error: must be refuse or skip")
    return on_error == "skip"


def _parse_batch(body: bytes, error_counter: IngestionErrorCounter) -> list[Any]:
    try:
        raw_events = json.loads(body)
    except (ValueError, RecursionError) as error:
        error_counter.record("refused", ["not JSON"])
        raise HTTPException(400, f"the body is not valid JSON: {error}") from None
    if not isinstance(raw_events, list):
        return [raw_events]
    if len(raw_events) > MAX_BATCH:
        error_counter.record("refused", ["batch too large"], count_per_reason=len(raw_events))
        raise HTTPException(413, f"a request may have at most {MAX_BATCH:,} events")
    return raw_events


def _reject_batch(
    status: int, rejections: list[Rejection], batch_size: int, error_counter: IngestionErrorCounter
) -> BatchRejectedError:
    """Count all `batch_size` events as not stored, and return the error to raise."""
    error_counter.record("refused", (rejection.reason for rejection in rejections))
    error_counter.record(
        "refused", ["in a batch with a bad event"], count_per_reason=batch_size - len(rejections)
    )
    return BatchRejectedError(status, rejections)
