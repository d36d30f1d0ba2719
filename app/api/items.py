"""Routes for the catalog. This worker's lists reflect a write before its response is sent."""

from typing import Annotated, Any

import orjson
from fastapi import APIRouter, Body
from pydantic import BaseModel, Field

from pgcn.api.access import AccessLevel, AccessPolicy
from pgcn.api.openapi import Responses
from pgcn.api.schemas import PathId
from pgcn.api.service import CurrentService
from pgcn.item_attributes import normalize_amounts
from pgcn.store import catalog
from pgcn.validation import MAX_BATCH, ItemChange, ItemFields, TruncateFields

router = APIRouter(tags=["catalogue"])

_Items = Annotated[
    list[Annotated[ItemFields, TruncateFields]], Field(max_length=MAX_BATCH, fail_fast=True)
]
ITEM_NOT_FOUND_RESPONSES: Responses = {
    404: {"description": "Neither the catalogue nor an event has this item."}
}
_EXAMPLE = {"item_id": "sku-9", "title": "Kettle", "categories": ["kitchen"], "available": True}


class Item(BaseModel):
    item_id: str
    title: str | None
    categories: list[str]
    available: bool
    attributes: dict[str, Any]
    description: str | None = None
    url: str | None = None
    image_url: str | None = None
    embedding: list[float] | None = None

    @classmethod
    def from_record(cls, record: catalog.ItemRecord) -> Item:
        # orjson writes a float32 with its shortest digits, so 0.1 is returned as 0.1.
        embedding = orjson.dumps(record.decode_embedding(), option=orjson.OPT_SERIALIZE_NUMPY)
        return cls(**record._asdict() | {"embedding": orjson.loads(embedding)})


class Upserted(BaseModel):
    upserted: int


def _normalize_change(change: ItemChange) -> dict[str, Any]:
    if "attributes" not in change:
        return {**change}
    return {**change, "attributes": normalize_amounts(change["attributes"])}


@router.put("/items")
def put_items(
    service: CurrentService,
    items: Annotated[_Items, Body(examples=[[_EXAMPLE]])],
) -> Upserted:
    """Create or update items, all or nothing. An omitted field keeps its value.

    A price that is sent as text, such as `"9.90"`, is stored as a number.
    All embeddings in the catalogue must have one width. `null` or `[]` clears an embedding.
    """
    with service.store.write() as connection:
        catalog.upsert_items(connection, list(map(_normalize_change, items)))
    service.recommender.refresh()
    return Upserted(upserted=len(items))


@router.get(
    "/items/{item_id}", response_model_exclude_defaults=True, responses=ITEM_NOT_FOUND_RESPONSES
)
@AccessPolicy(AccessLevel.SHOP)
def get_item(service: CurrentService, item_id: PathId) -> Item:
    """An item of the catalogue, or one known only from events."""
    with service.store.read() as connection:
        return Item.from_record(catalog.get_item(connection, item_id))


@router.patch(
    "/items/{item_id}", response_model_exclude_defaults=True, responses=ITEM_NOT_FOUND_RESPONSES
)
def change_item(
    service: CurrentService,
    item_id: PathId,
    change: Annotated[ItemChange, TruncateFields, Body(examples=[{"available": False}])],
) -> Item:
    """`{"available": false}` takes the item out of every list."""
    with service.store.write() as connection:
        catalog.get_item(connection, item_id)
        catalog.upsert_items(connection, [{"item_id": item_id, **_normalize_change(change)}])
        updated_item = catalog.get_item(connection, item_id)
    service.recommender.refresh()
    return Item.from_record(updated_item)


@router.delete("/items/{item_id}", status_code=204, responses=ITEM_NOT_FOUND_RESPONSES)
def delete_item(service: CurrentService, item_id: PathId) -> None:
    """The item stays out of every list until it is PUT again. Its events remain."""
    with service.store.write() as connection:
        catalog.delete_item(connection, item_id)
    service.recommender.refresh()
