"""The Explorer: search for a user or an item, and view its history and lists.

Lists come directly from the ranker, so page views do not count in the API's metrics.
"""

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response

from pgcn import times
from pgcn.api.service import CurrentService
from pgcn.dashboard import neighbourhood
from pgcn.dashboard.cards import (
    filter_existing_items,
    get_popular_ids,
    iterate_item_ids,
    load_cards,
)
from pgcn.dashboard.rendering import render_page
from pgcn.dashboard.wording import format_value
from pgcn.errors import NotFound
from pgcn.model.features.content import MAX_PATH_LENGTH
from pgcn.model.ranking.requests import RecommendationRequest
from pgcn.options import Offset
from pgcn.store import catalog, histories, lookups, user_attributes
from pgcn.validation import Id

router = APIRouter(prefix="/dashboard", include_in_schema=False)

SearchText = Annotated[str, Query(max_length=256, pattern=r"^[^\x00]*$")]
QueryId = Annotated[Id, Query(alias="id")]

_MAX_MATCHES = 12
_HISTORY_PAGE_SIZE = 25


@router.get("/explorer")
def show_explorer(request: Request, service: CurrentService, q: SearchText = "") -> Response:
    with service.store.read() as connection:
        user_ids = lookups.find_users(connection, q, _MAX_MATCHES)
        matching_ids = lookups.find_items(connection, q, _MAX_MATCHES) if q else []
    item_ids = matching_ids if q else get_popular_ids(service.recommender.ranker, _MAX_MATCHES)
    cards = load_cards(service.store, item_ids)
    return render_page(
        request,
        "explorer.html",
        q=q,
        limit=_MAX_MATCHES,
        user_ids=user_ids,
        items=[cards[item_id] for item_id in item_ids],
    )


@router.get("/user")
def show_user(
    request: Request, service: CurrentService, user_id: QueryId, offset: Offset = 0
) -> Response:
    with service.store.read() as connection:
        history = histories.read_event_page(connection, user_id, _HISTORY_PAGE_SIZE + 1, offset)
        attributes = user_attributes.read_attributes(connection, [user_id]).get(user_id, {})
        if not (history or attributes or histories.read_event_page(connection, user_id, 1)):
            raise NotFound(
                f"the user “{user_id}” has no events. "
                "They were never seen, or were erased, or were merged into another user"
            )
    item_list = service.recommender.ranker.rank(
        [RecommendationRequest(user_id=user_id, explain=True)]
    )[0]
    return render_page(
        request,
        "user.html",
        user_id=user_id,
        attributes=attributes,
        history=history[:_HISTORY_PAGE_SIZE],
        newer_offset=max(0, offset - _HISTORY_PAGE_SIZE) if offset else None,
        older_offset=offset + _HISTORY_PAGE_SIZE if len(history) > _HISTORY_PAGE_SIZE else None,
        item_list=item_list,
        cards=load_cards(
            service.store, [*iterate_item_ids(item_list), *(event.item_id for event in history)]
        ),
    )


@router.get("/item")
def show_item(request: Request, service: CurrentService, item_id: QueryId) -> Response:
    with service.store.read() as connection:
        counts = lookups.count_events_by_type(connection, item_id)
        record = catalog.get_items(connection, [item_id]).get(item_id)
    # A deleted item keeps its page while it has events.
    if not counts and (not record or record.deleted):
        raise NotFound(f"there is no item “{item_id}”")
    ranker = service.recommender.ranker
    item_list, bought_together = ranker.rank(
        [RecommendationRequest(similar_to=item_id), RecommendationRequest(basket=[item_id])]
    )
    neighbours = neighbourhood.get_neighbours(ranker.model.snapshot, item_id)
    existing_ids = filter_existing_items(service.store, chain(*neighbours.values()))
    return render_page(
        request,
        "item.html",
        item_id=item_id,
        counts=counts,
        item_list=item_list,
        bought_together=bought_together,
        attributes=dict(_flatten_attributes(record.attributes)) if record else {},
        record=record,
        age=ranker.item_store.get_age_days(
            ranker.item_store.index.get_rows([item_id])[0], times.now()
        ),
        wide_diagram=neighbourhood.build_diagram(
            neighbours, existing_ids, neighbourhood.compute_arc_layout
        ),
        narrow_diagram=neighbourhood.build_diagram(
            neighbours, existing_ids, neighbourhood.compute_column_layout
        ),
        cards=load_cards(
            service.store,
            [
                item_id,
                *iterate_item_ids(item_list),
                *iterate_item_ids(bought_together),
                *existing_ids,
            ],
        ),
    )


def _flatten_attributes(
    attributes: Mapping[str, Any], prefix: str = ""
) -> Iterator[tuple[str, str]]:
    """Yield each attribute's dotted path, as filters name it, and its formatted value."""
    for name, value in attributes.items():
        if value and isinstance(value, dict) and len(prefix + name) < MAX_PATH_LENGTH:
            yield from _flatten_attributes(value, f"{prefix}{name}.")
        else:
            yield prefix + name, format_value(value)
