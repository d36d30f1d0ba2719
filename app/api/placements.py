"""Routes for placements."""

from datetime import datetime
from typing import Annotated, Any

from fastapi import APIRouter, Body, Header, Query, Response
from pydantic import BaseModel, ConfigDict, Field
from sqlalchemy import Connection

from pgcn import times
from pgcn.api.openapi import Responses
from pgcn.api.responses import build_json_response
from pgcn.api.schemas import PathId
from pgcn.api.service import CurrentService
from pgcn.errors import UserError
from pgcn.options import SavedOptions
from pgcn.store.analytics import placement_revisions, placements
from pgcn.validation import Id, TruncateFields

router = APIRouter(tags=["placements"])

_NOT_FOUND_RESPONSES: Responses = {404: {"description": "There is no such placement."}}
_STALE_RESPONSES: Responses = {412: {"description": "It has changed. `detail` says how."}}

IfMatch = Annotated[
    str | None, Header(description="The `ETag` that was read. A stale one gets a 412.")
]


class PlacementOptions(SavedOptions):
    """The options of a list, to save under a name."""

    name: Id | None = Field(None, description="As in the path, so that a reply can be sent back.")


class Placement(BaseModel):
    """Each option that was set is a further field."""

    model_config = ConfigDict(extra="allow")

    name: str
    strategy: str


class Placements(BaseModel):
    placements: list[Placement]


class PlacementRevision(BaseModel):
    revision: int
    saved_at: datetime
    note: str | None = Field(description="Set if the options were restored, copied or adopted.")
    options: dict[str, Any]


class PlacementHistory(BaseModel):
    revisions: list[PlacementRevision]


@router.get("/placements", response_model=Placements)
def list_placements(service: CurrentService) -> Response:
    with service.store.read() as connection:
        return build_json_response(
            {"placements": list(map(_serialize_placement, placements.list_placements(connection)))}
        )


@router.put("/placements/{name}", response_model=Placement, responses=_STALE_RESPONSES)
def put_placement(
    service: CurrentService,
    name: PathId,
    body: Annotated[
        PlacementOptions, TruncateFields, Body(examples=[{"k": 8, "strategy": "pgcn"}])
    ],
    if_match: IfMatch = None,
    if_none_match: Annotated[
        str | None, Header(description="With `*`, only create the placement.")
    ] = None,
) -> Response:
    """Create or replace a placement. Every worker serves it within a second."""
    options = body.dump_set_options()
    if options.pop("name", None) not in (None, name):
        raise UserError("name: must be the name in the path")
    service.validate_saved_options(body)
    with service.placement_cache.begin_edit() as connection:
        _check_if_match(connection, name, if_match)
        if if_none_match == "*":
            placements.require_absent(connection, name)
        return _build_placement_response(placements.upsert_placement(connection, name, options))


@router.get("/placements/{name}", response_model=Placement, responses=_NOT_FOUND_RESPONSES)
def get_placement(service: CurrentService, name: PathId) -> Response:
    with service.store.read() as connection:
        return _build_placement_response(placements.get_placement(connection, name))


@router.delete(
    "/placements/{name}",
    status_code=204,
    responses=_NOT_FOUND_RESPONSES
    | _STALE_RESPONSES
    | {409: {"description": "An experiment is running on it."}},
)
def delete_placement(service: CurrentService, name: PathId, if_match: IfMatch = None) -> None:
    """Requests that name it get 404 from now on."""
    with service.placement_cache.begin_edit() as connection:
        _check_if_match(connection, name, if_match)
        placements.delete_placement(connection, name)


@router.get("/placements/{name}/history", responses=_NOT_FOUND_RESPONSES)
def get_placement_history(service: CurrentService, name: PathId) -> PlacementHistory:
    """The last 100 revisions, newest first."""
    with service.store.read() as connection:
        placements.get_placement(connection, name)
        revisions = placement_revisions.list_revisions(connection, name)
    return PlacementHistory(
        revisions=[
            PlacementRevision(
                revision=revision, saved_at=times.to_datetime(saved_at), note=note, options=options
            )
            for revision, options, saved_at, note in revisions
        ]
    )


@router.post(
    "/placements/{name}/restore",
    response_model=Placement,
    responses=_NOT_FOUND_RESPONSES | _STALE_RESPONSES,
)
def restore_placement(
    service: CurrentService, name: PathId, revision: int, if_match: IfMatch = None
) -> Response:
    """Save an earlier revision's options as the newest revision."""
    with service.placement_cache.begin_edit() as connection:
        _check_if_match(connection, name, if_match)
        return _build_placement_response(placements.restore_revision(connection, name, revision))


@router.post(
    "/placements/{name}/copy",
    response_model=Placement,
    responses=_NOT_FOUND_RESPONSES | {409: {"description": "The name `to` is taken."}},
)
def copy_placement(
    service: CurrentService, name: PathId, to: Annotated[Id, Query()], revision: int | None = None
) -> Response:
    """Create the placement `to` with the options of `revision`, by default the newest."""
    with service.placement_cache.begin_edit() as connection:
        return _build_placement_response(placements.copy_placement(connection, name, to, revision))


def _check_if_match(connection: Connection, name: str, header: str | None) -> None:
    if header is not None:
        # A proxy that compresses responses marks their tags as weak.
        etags = [tag.strip().removeprefix("W/").strip('"') for tag in header.split(",")]
        placements.require_etag(connection, name, etags)


def _build_placement_response(placement: placements.PlacementRecord) -> Response:
    response = build_json_response(_serialize_placement(placement))
    response.headers["ETag"] = f'"{placement.etag}"'
    return response


def _serialize_placement(placement: placements.PlacementRecord) -> dict[str, Any]:
    return {"name": placement.name, "strategy": "pgcn", **placement.options}
