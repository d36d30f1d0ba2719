"""Routes that return a list of items. An endpoint's name is its public `operationId`."""

import re
from collections.abc import Awaitable, Callable
from functools import lru_cache
from typing import Annotated, Any, TypedDict
from urllib.parse import parse_qs, urlencode

from anyio import to_thread
from fastapi import APIRouter, Request, Response
from pydantic import TypeAdapter

from pgcn import times
from pgcn.analytics.placement_cache import PlacementVariant
from pgcn.api.access import AccessLevel, AccessPolicy
from pgcn.api.openapi import build_parameters
from pgcn.api.responses import build_json_response
from pgcn.api.schemas import PathId, RecommendationQuery
from pgcn.api.service import Service, get_service
from pgcn.model.ranking.requests import ItemList
from pgcn.options import COMMA_SEPARATED, ImpersonalOptions, ListOptions, SavedOptions, split_commas
from pgcn.store.analytics.trials import ExploredItem
from pgcn.validation import TruncateFields

router = APIRouter(tags=["lists"])

_Endpoint = Callable[[Request], Awaitable[Response]]

_REPEATABLE_PARAMETERS = (*COMMA_SEPARATED, "max_per")
_PARAMETER_WITH_COMMA = re.compile(
    rf"(?<![^&])({'|'.join(COMMA_SEPARATED)})=[^&]*?(,|%2[Cc])[^&]*".encode()
)
_QUERY_SCHEMA_OVERRIDES = {
    "at": {"type": "string", "examples": ["2026-03-01T10:00:00Z"]},
    "boost": {"type": "string", "examples": ['[{"filter": "margin > 0.4", "factor": 2}]']},
    "pin": {"type": "string", "examples": ['[{"item_id": "sku-9", "position": 2}]']},
    "context": {"type": "string", "examples": ['{"country": "DE", "device": "mobile"}']},
    "max_per": {"type": "array", "items": {"type": "string"}, "examples": [["family:1"]]},
}


class _UserPath(TypedDict):
    user_id: PathId


class _ItemPath(TypedDict):
    item_id: PathId


_parse_user_path = TypeAdapter(_UserPath).validator.validate_python
_parse_item_path = TypeAdapter(_ItemPath).validator.validate_python


def _register_list_route(
    path: str, path_fields: type | None = None
) -> Callable[[_Endpoint], _Endpoint]:
    """Return a decorator for a GET endpoint that parses its own URL, faster than FastAPI does."""
    parameters = build_parameters(path_fields, "path") if path_fields else []
    for option in build_parameters(
        ListOptions if "{user_id}" in path else ImpersonalOptions, "query"
    ):
        schema = _QUERY_SCHEMA_OVERRIDES.get(option["name"], option["schema"])
        parameters.append(option | {"schema": schema})
    register = router.get(path, response_model=ItemList, openapi_extra={"parameters": parameters})
    return lambda endpoint: register(AccessPolicy(AccessLevel.SHOP, skips_parsing=True)(endpoint))


@_register_list_route("/users/{user_id}/recommendations", _UserPath)
async def recommend_for_user(request: Request) -> Response:
    """The top K by σ(hᵤᵀhᵢ), from the user's history as it is now.

    A user with no usable history gets popular items, labelled as such.
    """
    return await _serve_list(
        request, _parse_request_options(request), user_id=_parse_user_id(request)
    )


@_register_list_route("/users/{user_id}/buy-again", _UserPath)
async def buy_again(request: Request) -> Response:
    """The user's own purchases, by the chance of buying each again now."""
    return await _serve_list(
        request, _parse_request_options(request), user_id=_parse_user_id(request), buy_again=True
    )


@_register_list_route("/users/{user_id}/recently-viewed", _UserPath)
async def recently_viewed(request: Request) -> Response:
    """The items that the user has shown interest in, with the last one first."""
    options, user_id = _parse_request_options(request), _parse_user_id(request)
    return await _serve_list(request, options, user_id=user_id, recently_viewed=True)


@router.post("/recommendations", response_model=ItemList)
@AccessPolicy(AccessLevel.SHOP)
async def recommend(
    request: Request, query: Annotated[RecommendationQuery, TruncateFields]
) -> Response:
    """For a user, an anonymous history, or a basket. With `candidates`, re-rank those."""
    return await _serve_list(request, query, **query.get_subject())


@_register_list_route("/items/{item_id}/similar", _ItemPath)
async def similar_items(request: Request) -> Response:
    """By the cosine of item vectors. Popular items answer for one that the model lacks."""
    return await _serve_list(
        request, _parse_request_options(request), similar_to=_parse_item_id(request)
    )


@_register_list_route("/items/{item_id}/bought-together", _ItemPath)
async def bought_together(request: Request) -> Response:
    """What goes into one basket with this item."""
    return await _serve_list(
        request, _parse_request_options(request), basket=[_parse_item_id(request)]
    )


@_register_list_route("/popular")
async def popular_items(request: Request) -> Response:
    """What is in demand, as of the newest event. Each user counts once."""
    return await _serve_list(request, _parse_request_options(request))


async def _serve_list(http_request: Request, options: ListOptions, **subject: Any) -> Response:
    service = get_service(http_request)
    options.validate_controls(**subject)
    await service.validate_request_options(options, subject)
    if options.placement:
        return build_json_response(
            await _rank_for_placement(http_request, options.placement, options, subject)
        )
    return build_json_response(await service.rank(options.build_request(**subject), http_request))


async def _rank_for_placement(
    http_request: Request, placement: str, options: ListOptions, subject: dict[str, Any]
) -> ItemList:
    """Rank with the options of the user's variant of `placement`, and log the served list."""
    service = get_service(http_request)
    user_id = subject.get("user_id") or vars(options).get("user_id")
    timestamp = times.now()
    variant = await service.select_variant(placement, user_id)
    if variant.is_holdout:
        item_list, offset = ItemList(model_version=None, items=[], next=None, holdout=True), 0
    else:
        if http_request.method == "GET":
            options = _merge_query_options(variant, type(options), _expand_query(http_request))
        else:
            options = options.with_defaults(_parse_variant_options(variant))
        request = options.build_request(**subject)
        if request.rotation and request.offset:  # The ranking reads when the first page was served.
            await to_thread.run_sync(service.serving_log.try_flush)
        item_list = await service.rank(request, http_request)
        offset = request.offset + request.shown_count
    item_ids = [item["item_id"] for item in item_list["items"]]
    explored = (
        _find_explored(service, item_list, offset, user_id, timestamp) if options.explore else ()
    )
    item_list["recommendation_id"] = service.serving_log.add(
        variant, user_id, timestamp, offset, item_ids, bool(options.rotation), explored
    )
    if variant.variant_name:
        item_list["variant"] = variant.variant_name
    return item_list


def _find_explored(
    service: Service, item_list: ItemList, offset: int, user_id: str | None, timestamp: int
) -> list[ExploredItem]:
    positions = {
        item["item_id"]: position
        for position, item in enumerate(item_list["items"], offset + 1)
        if item["source"] == "explore"
    }
    store = service.recommender.ranker.item_store
    demands = store.demand[store.index.get_rows(list(positions))].tolist()
    return [
        ExploredItem(item_id, position, demand, user_id, timestamp)
        for (item_id, position), demand in zip(positions.items(), demands, strict=True)
    ]


@lru_cache(256)
def _merge_query_options(
    variant: PlacementVariant, options_class: type[ListOptions], query: bytes
) -> ListOptions:
    """Parse `query`, with the options of `variant` as defaults."""
    return _parse_options(options_class, query).with_defaults(_parse_variant_options(variant))


@lru_cache(1024)
def _parse_variant_options(variant: PlacementVariant) -> SavedOptions:
    return SavedOptions.model_validate(variant.options)


def _parse_user_id(request: Request) -> str:
    return str(_parse_user_path(request.scope["path_params"])["user_id"])


def _parse_item_id(request: Request) -> str:
    return str(_parse_item_path(request.scope["path_params"])["item_id"])


def _parse_request_options(request: Request) -> ListOptions:
    options_class = ListOptions if "user_id" in request.scope["path_params"] else ImpersonalOptions
    return _parse_options(options_class, _expand_query(request))


def _expand_query(request: Request) -> bytes:
    """Rewrite `exclude=a,b` as `exclude=a&exclude=b`. It reads the store, so it is not cached."""

    def expand_parameter(match: re.Match[bytes]) -> bytes:
        [(name, [text])] = _parse_query(match[0]).items()
        values = split_commas(name, text, get_service(request).recommender.ranker.item_store)
        return urlencode({name: values}, doseq=True, errors="surrogateescape").encode()

    return _PARAMETER_WITH_COMMA.sub(expand_parameter, request.scope["query_string"])


def _parse_query(query: bytes) -> dict[str, list[str]]:
    return parse_qs(query.decode(errors="surrogateescape"), True, errors="surrogateescape")


@lru_cache(64)
def _parse_options(options_class: type[ListOptions], query: bytes) -> ListOptions:
    return options_class.model_validate(
        {
            name: values if name in _REPEATABLE_PARAMETERS else values[-1]
            for name, values in _parse_query(query).items()
        }
    )
