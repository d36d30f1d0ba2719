"""The OpenAPI document: FastAPI's output, corrected for client generators."""

import json
from typing import Any

from fastapi import FastAPI
from fastapi.routing import APIRoute
from pydantic import TypeAdapter

from pgcn.api.access import AccessLevel, get_access_policy
from pgcn.api.responses import Problem

Json = dict[str, Any]
Responses = dict[int | str, Json]

_KEY_DESCRIPTIONS = {
    "api_key": "PGCN_API_KEY: events, lists and merging.",
    "admin_key": "PGCN_ADMIN_KEY: everything.",
    "metrics_key": "PGCN_METRICS_KEY: /metrics only.",
}
_KEYS_BY_LEVEL = {
    AccessLevel.SHOP: ["api_key", "admin_key"],
    AccessLevel.TRACKER: ["api_key", "admin_key"],
    AccessLevel.METRICS: ["metrics_key", "admin_key"],
    AccessLevel.ADMIN: ["admin_key"],
}
_KEY_ERRORS = {
    "401": "The key is missing or wrong.",
    "403": "The route needs the admin key, or the request came from a page of another origin.",
}
_BODY_ERRORS = {
    "408": "The body came too slowly.",
    "413": "The body is too large.",
    "415": "The body is not of the route's media type.",
}
_VALUE_ERRORS = {"422": "A value is not valid. `field` and `index` say which."}
_OTHER_ERRORS = {
    "4XX": "The request was refused, and changed nothing.",
    "503": "The service is overloaded, or its store is unavailable. Trying again is safe.",
}
_RETRY_AFTER = {"description": "Seconds to wait.", "schema": {"type": "integer"}}


def build_schema(annotation: Any) -> Json:
    """Return the JSON schema of `annotation`, for a route that parses its own request.

    `build_openapi_document` later moves its `$defs` to the document's components.
    """
    list_schema = _build_json_schema(list[annotation])  # In a list, a named type becomes a `$ref`.
    return {**list_schema["items"], "$defs": list_schema.get("$defs", {})}


def _build_json_schema(annotation: Any) -> Json:
    return TypeAdapter(annotation).json_schema(ref_template="#/components/schemas/{model}")


def build_parameters(annotation: Any, location: str) -> list[Json]:
    """Return the fields of `annotation` as OpenAPI parameters.

    Args:
        location: "path", "query" or "header".
    """
    object_schema = _build_json_schema(annotation)
    return [
        {
            "name": name,
            "in": location,
            "required": name in object_schema.get("required", ()),
            "description": schema.get("description", ""),
            "schema": schema | {"$defs": object_schema.get("$defs", {})},
        }
        for name, schema in object_schema["properties"].items()
    ]


def build_openapi_document(api: FastAPI) -> Json:
    """Return the document of `api`, with security schemes and error responses added."""
    document = api.openapi()
    document["components"]["securitySchemes"] = {
        name: {"type": "http", "scheme": "bearer", "description": description}
        for name, description in _KEY_DESCRIPTIONS.items()
    }
    for route in api.routes:
        if isinstance(route, APIRoute) and route.include_in_schema:
            operation = document["paths"][route.path][min(route.methods or ()).lower()]
            operation["operationId"] = route.name
            _add_error_responses(operation, get_access_policy(route.endpoint).level)
            for parameter in operation.get("parameters", ()):
                _move_default_to_description(parameter["schema"], parameter)

    schemas = document["components"]["schemas"]
    for unused in ("HTTPValidationError", "ValidationError"):
        schemas.pop(unused, None)
    schemas |= _extract_definitions([document["paths"], build_schema(Problem)])
    for schema in schemas.values():
        for field in schema.get("properties", {}).values():
            _move_default_to_description(field, field)
    return document


def _add_error_responses(operation: Json, level: AccessLevel) -> None:
    keys = _KEYS_BY_LEVEL.get(level, [])
    operation["security"] = [{key: []} for key in keys]
    has_body = "requestBody" in operation
    errors = {
        **(_KEY_ERRORS if keys else {}),
        **(_BODY_ERRORS if has_body else {}),
        **(_VALUE_ERRORS if has_body or "parameters" in operation else {}),
        **_OTHER_ERRORS,
    }
    responses = operation["responses"]
    responses |= {status: {"description": description} for status, description in errors.items()}
    responses["503"]["headers"] = {"Retry-After": _RETRY_AFTER}
    for status, response in responses.items():
        if status >= "4":
            problem = {"$ref": "#/components/schemas/Problem"}
            response["content"] = {"application/json": {"schema": problem}}
    operation["responses"] = dict(sorted(responses.items()))


def _move_default_to_description(schema: Json, target: Json) -> None:
    """Remove `default` from `schema`, and state it in the description of `target`.

    Generated clients send a schema's defaults explicitly, and an explicit option overrides the
    value that `candidates` or a placement implies.
    """
    if (default := schema.pop("default", None)) not in (None, [], {}):
        description = f"{target.get('description', '')} Default: `{json.dumps(default)}`."
        target["description"] = description.lstrip()


def _extract_definitions(node: Any) -> Json:
    definitions: Json = node.pop("$defs", {}) if isinstance(node, dict) else {}
    if isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            definitions = definitions | _extract_definitions(child)
    return definitions
