"""JSON responses, and the single format of error responses."""

import json
import logging
import time
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NotRequired, TypedDict

import orjson
from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response

from pgcn.errors import Conflict, NotFound, PreconditionFailed, Unavailable, UserError
from pgcn.validation import Rejection

logger = logging.getLogger(__name__)

HANDLED_ERRORS = (UserError, HTTPException, RequestValidationError, ValidationError)

_STATUS_BY_ERROR_TYPE: dict[type, int] = {NotFound: 404, Conflict: 409, PreconditionFailed: 412}
_LOG_INTERVAL_SECONDS = 10
_MAX_REPORTED_ERRORS = 5
_MAX_REPORTED_REJECTIONS = 100
_REQUEST_LOCATIONS = ("body", "query", "path")


class Rejected(TypedDict):
    """An event that was not stored."""

    index: int
    field: str | None
    detail: str


class Problem(TypedDict):
    """`field` and `index` locate the first error, where they apply."""

    detail: str
    field: NotRequired[str]
    index: NotRequired[int]
    rejected: NotRequired[list[Rejected]]


class BatchRejectedError(UserError):
    """A batch of which nothing was stored, because of `rejections`."""

    def __init__(self, status: int, rejections: Sequence[Rejection]) -> None:
        self.status = status
        self.problem = _build_problem(
            [
                {"type": "invalid", "loc": (index, field) if field else (index,), "msg": detail}
                for index, field, detail, _ in rejections[:_MAX_REPORTED_ERRORS]
            ]
        )
        if (omitted_count := len(rejections) - _MAX_REPORTED_ERRORS) > 0:
            self.problem["detail"] += f"; and {omitted_count:,} more"
        self.problem["rejected"] = format_rejections(rejections[:_MAX_REPORTED_REJECTIONS])
        super().__init__(self.problem["detail"])


def format_rejections(rejections: Sequence[Rejection]) -> list[Rejected]:
    """Convert `rejections` to the entries of a response's `rejected` field."""
    return [
        Rejected(index=index, field=field, detail=detail) for index, field, detail, _ in rejections
    ]


def build_json_response(content: object, status: int = 200) -> Response:
    """Serialize `content` with orjson, skipping FastAPI's response validation."""
    return Response(orjson.dumps(content), status, media_type="application/json")


def build_error_response(error: Exception) -> Response:
    """Map one of `HANDLED_ERRORS` to a status code and a `Problem` body."""
    problem, headers = Problem(detail=str(error)), None
    match error:
        case HTTPException():
            status, headers = error.status_code, error.headers
            problem = Problem(detail=error.detail)
        case RequestValidationError() | ValidationError():
            status, problem = 422, _build_problem(error.errors()[:_MAX_REPORTED_ERRORS])
        case BatchRejectedError():
            status, problem = error.status, error.problem
        case Unavailable():
            status, headers = 503, {"Retry-After": "1"}
            # Routes that need no key hide the cause from the client, so log the original error.
            cause = error.__context__ if isinstance(error.__context__, Unavailable) else error
            _log_once(str(cause), int(time.monotonic() / _LOG_INTERVAL_SECONDS))
        case _:
            status = _STATUS_BY_ERROR_TYPE.get(type(error), 422)
    # Unlike orjson, this can quote a field name that is not valid Unicode.
    return Response(json.dumps(problem), status, headers, media_type="application/json")


@lru_cache(16)
def _log_once(cause: str, _interval_index: int) -> None:
    logger.warning("Answering 503: %s", cause)


def _build_problem(errors: Sequence[Any]) -> Problem:
    problems = [_describe_validation_error(error) for error in errors]
    return {**problems[0], "detail": "; ".join(problem["detail"] for problem in problems)}


def _describe_validation_error(error: Any) -> Problem:
    if error["type"] == "json_invalid":
        return Problem(detail=f"the body is not valid JSON: {error['ctx']['error']}")
    path = list(error["loc"])
    if len(path) > 1 and path[0] in _REQUEST_LOCATIONS:
        path.pop(0)
    problem, location_parts = Problem(detail=""), []
    if path and isinstance(path[0], int):
        problem["index"] = path.pop(0)
        location_parts.append(f"index {problem['index']}")
    if path:
        problem["field"] = ".".join(map(str, path))[:100]
        location_parts.append(problem["field"])
    message = "unknown field" if error["type"] == "extra_forbidden" else error["msg"]
    problem["detail"] = f"{', '.join(location_parts) or 'body'}: {message}"
    return problem
