"""Segment's HTTP tracking API, so that its libraries and RudderStack's need only another host."""

import json
import zlib
from collections.abc import Awaitable, Callable
from typing import Annotated, Any, NotRequired, TypedDict, get_args

from fastapi import APIRouter, HTTPException, Request, Response
from pydantic import Field
from starlette.concurrency import run_in_threadpool

from pgcn.api.access import AccessLevel, AccessPolicy
from pgcn.api.openapi import build_schema
from pgcn.api.responses import (
    Rejected,
    build_error_response,
    build_json_response,
    format_rejections,
)
from pgcn.api.segment_messages import CallType, Message, MessageTranslator
from pgcn.api.service import get_service
from pgcn.store.events.tracking import TrackingBatch

router = APIRouter(prefix="/v1", tags=["segment"])

_MAX_BYTES = 5 << 20  # Segment's libraries stop at 500 KB, and RudderStack's just past 4 MiB.
_MAX_MESSAGES = 2_500
_MAX_PRODUCTS = 50_000
_MAX_REPORTED_REJECTIONS = 100
_ERROR_REASON_BY_STATUS = {400: "not JSON", 401: "wrong write key", 413: "batch too large"}


class MessageBatch(TypedDict):
    batch: Annotated[list[Message], Field(max_length=_MAX_MESSAGES)]


class Tracked(TypedDict):
    """`accepted` and `duplicates` count events, of which a message may give several."""

    success: bool
    accepted: int
    duplicates: int
    ignored: int
    rejected: NotRequired[list[Rejected]]


def build_segment_error_response(request: Request, error: Exception) -> Response:
    """Count `error`, and format it as Segment's libraries expect.

    They read `code` and `message`, and expect status 400 for an oversized body.
    """
    response = build_error_response(error)
    if response.status_code in _ERROR_REASON_BY_STATUS:
        get_service(request).ingestion_errors.record(
            "refused", [_ERROR_REASON_BY_STATUS[response.status_code]]
        )
    status = 400 if response.status_code == 413 else response.status_code
    problem = json.loads(bytes(response.body))
    body = problem | {"success": False, "code": str(status), "message": problem["detail"]}
    headers = {name: value for name, value in response.headers.items() if name != "content-length"}
    return Response(json.dumps(body), status, headers)


def _build_endpoint(call_type: CallType | None) -> Callable[[Request], Awaitable[Response]]:
    # Any media type is accepted: RudderStack's Node library labels its gzipped JSON as a form.
    @AccessPolicy(AccessLevel.TRACKER, max_bytes=_MAX_BYTES, media_type="", skips_parsing=True)
    async def receive_messages(request: Request) -> Response:
        service = get_service(request)
        batch = await run_in_threadpool(_parse_request, request, await request.body(), call_type)
        counts = await service.apply_tracking_batch(batch)
        content = Tracked(
            success=True,
            accepted=counts.accepted,
            duplicates=counts.duplicates,
            ignored=len(batch.ignored),
        )
        if batch.rejections:
            sorted_rejections = sorted(batch.rejections, key=lambda rejection: rejection.position)
            content["rejected"] = format_rejections(sorted_rejections[:_MAX_REPORTED_REJECTIONS])
        return build_json_response(content)

    return receive_messages


def _parse_request(request: Request, body: bytes, call_type: CallType | None) -> TrackingBatch:
    payload: dict[str, Any] = {}
    try:
        payload = _parse_json_object(
            _decompress_body(body, request.headers.get("content-encoding", "identity"))
        )
    finally:  # An unparsable body has no key, so the 401 takes precedence over the 400.
        if "authorization" not in request.headers:
            request.app.authenticator.check_write_key(payload.get("writeKey"))

    messages = [payload | {"type": call_type}] if call_type else payload.get("batch")
    if not isinstance(messages, list):
        raise HTTPException(400, "`batch` must be an array of messages")
    if len(messages) > _MAX_MESSAGES or sum(map(_count_products, messages)) > _MAX_PRODUCTS:
        limits = f"{_MAX_MESSAGES:,} messages, with {_MAX_PRODUCTS:,} products in all"
        raise HTTPException(413, f"a request may have at most {limits}")
    translator = MessageTranslator(get_service(request).settings.segment_item_field)
    for message in messages:
        is_object = isinstance(message, dict)
        translator.add_message(
            {"sentAt": payload.get("sentAt")} | message if is_object else message
        )
    return translator.batch


def _parse_json_object(body: bytes) -> dict[str, Any]:
    try:
        payload = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise HTTPException(400, f"the body is not valid JSON: {error}") from None
    if not isinstance(payload, dict):
        raise HTTPException(400, "the body must be a JSON object")
    return payload


def _decompress_body(body: bytes, encoding: str) -> bytes:
    if encoding.lower() == "identity":
        return body
    if encoding.lower() != "gzip":
        raise HTTPException(400, "the only Content-Encoding is gzip")
    decompressor = zlib.decompressobj(wbits=zlib.MAX_WBITS | 16)
    try:
        decompressed = decompressor.decompress(body, _MAX_BYTES + 1)
    except zlib.error as error:
        raise HTTPException(400, f"the body is not valid gzip: {error}") from None
    if len(decompressed) > _MAX_BYTES:
        raise HTTPException(413, f"a body may have at most {_MAX_BYTES >> 20} MiB, once inflated")
    if not decompressor.eof or decompressor.unused_data:
        raise HTTPException(400, "the body is not one whole gzip stream")
    return decompressed


def _count_products(message: Any) -> int:
    match message:
        case {"properties": {"products": list(products)}}:
            return len(products)
    return 0


def _add_route(path: str, call_type: CallType | None, is_documented: bool = True) -> None:
    schema = build_schema(Message if call_type else MessageBatch)
    content: dict[str, Any] = {"application/json": {"schema": schema}}
    router.add_api_route(
        path,
        _build_endpoint(call_type),
        methods=["POST"],
        name=f"segment_{call_type or 'batch'}",
        description="As in Segment's HTTP tracking API. The write key is the API key.",
        response_model=Tracked,
        responses={400: {"description": "The body is not JSON, or is too large."}},
        openapi_extra={"requestBody": {"required": True, "content": content}},
        include_in_schema=is_documented,
    )


# Each path has a one-letter alias. Segment's library for C# sends its batches to /b.
for _call_type in (None, *get_args(CallType)):
    _name = _call_type or "batch"
    _add_route(f"/{_name}", _call_type)
    _add_route(f"/{_name[0]}", _call_type, is_documented=False)
# Where Segment's libraries for Ruby and Java send their batches.
_add_route("/import", None, is_documented=False)
_add_route("/import/", None, is_documented=False)
