"""Routes for one user's data."""

from typing import Annotated, Any

from fastapi import APIRouter, Body, Query
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ConfigDict, Field

from pgcn.api.access import AccessLevel, AccessPolicy
from pgcn.api.items import Upserted
from pgcn.api.schemas import PathId
from pgcn.api.service import CurrentService
from pgcn.options import Offset
from pgcn.store import histories, user_attributes
from pgcn.store.events import users
from pgcn.validation import MAX_BATCH, EventFields, Id, TruncateFields, UserFields

router = APIRouter(tags=["users"])

_Users = Annotated[
    list[Annotated[UserFields, TruncateFields]], Field(max_length=MAX_BATCH, fail_fast=True)
]
_EXAMPLE = {"user_id": "ann", "attributes": {"lang": "de", "plan": "plus"}}


class User(BaseModel):
    user_id: str
    attributes: dict[str, Any]


class Interactions(BaseModel):
    interactions: list[EventFields]


class MergeSource(BaseModel):
    model_config = ConfigDict(
        extra="forbid", json_schema_extra={"examples": [{"from_user_id": "visitor-5f2c"}]}
    )

    from_user_id: Id


class Merged(BaseModel):
    moved: int


class Erased(BaseModel):
    erased: int


@router.put("/users")
def put_users(
    service: CurrentService, changes: Annotated[_Users, Body(examples=[[_EXAMPLE]])]
) -> Upserted:
    """Replace each user's attributes, all or nothing. An empty object deletes them."""
    attributes = {change["user_id"]: change["attributes"] for change in changes}
    with service.store.write() as connection:
        user_attributes.replace_attributes(connection, attributes)
    service.recommender.refresh()
    return Upserted(upserted=len(changes))


@router.get(
    "/users/{user_id}",
    responses={404: {"description": "This user has neither attributes nor events."}},
)
def get_user(service: CurrentService, user_id: PathId) -> User:
    """The user's attributes. They are empty for a user known only from events."""
    with service.store.read() as connection:
        attributes = user_attributes.get_attributes(connection, user_id)
    return User(user_id=user_id, attributes=dict(attributes))


@router.get("/users/{user_id}/interactions", response_model=Interactions)
def list_interactions(
    service: CurrentService,
    user_id: PathId,
    limit: Annotated[int, Query(ge=1, le=MAX_BATCH)] = 100,
    offset: Offset = 0,
) -> JSONResponse:
    """Newest first. Empty for an unknown user."""
    with service.store.read() as connection:
        events = histories.read_event_page(connection, user_id, limit, offset)
    return JSONResponse({"interactions": [event.as_json() for event in events]})


@router.post("/users/{user_id}/merge")
@AccessPolicy(AccessLevel.SHOP)
def merge_user(
    service: CurrentService, user_id: PathId, source: Annotated[MergeSource, TruncateFields]
) -> Merged:
    """Move an anonymous visitor's events and attributes to this account."""
    return Merged(moved=users.merge_users(service.store, source.from_user_id, user_id))


@router.delete("/users/{user_id}")
def erase_user(service: CurrentService, user_id: PathId) -> Erased:
    """Remove the user's id, events, attributes and vectors. The reply counts the events."""
    erased = users.erase_user(service.store, user_id)
    service.recommender.refresh()
    return Erased(erased=erased)
