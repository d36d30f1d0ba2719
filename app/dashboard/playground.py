"""The Playground: an anonymous session whose history is kept only in the page's URL."""

from collections import Counter
from time import perf_counter
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from pgcn.api.service import CurrentService
from pgcn.dashboard.cards import get_popular_ids, iterate_item_ids, load_cards
from pgcn.dashboard.explorer import SearchText
from pgcn.dashboard.rendering import render_page
from pgcn.model.ranking.requests import RecommendationRequest
from pgcn.store import lookups
from pgcn.validation import Id

router = APIRouter(prefix="/dashboard", include_in_schema=False)

_MAX_HISTORY_LENGTH = 20
_LIST_SIZE = 12
_CATEGORY_SAMPLE_SIZE = 100


@router.get("/playground")
def show_playground(
    request: Request,
    service: CurrentService,
    history: Annotated[tuple[Id, ...], Query(alias="item")] = (),
    category: Annotated[Id | None, Query()] = None,
    q: SearchText = "",
) -> Response:
    history = history[-_MAX_HISTORY_LENGTH:]
    ranker = service.recommender.ranker
    start_time = perf_counter()
    item_list = ranker.rank([RecommendationRequest(k=_LIST_SIZE, history=history, explain=True)])[0]
    milliseconds = 1000 * (perf_counter() - start_time)

    popular_ids = get_popular_ids(ranker, _CATEGORY_SAMPLE_SIZE)
    if q:
        with service.store.read() as connection:
            catalog_ids = lookups.find_items(connection, q, _LIST_SIZE)
    else:
        catalog_ids = (
            get_popular_ids(ranker, _LIST_SIZE, category) if category else popular_ids[:_LIST_SIZE]
        )
    cards = load_cards(
        service.store, [*history, *iterate_item_ids(item_list), *popular_ids, *catalog_ids]
    )
    categories = Counter(name for item_id in popular_ids for name in cards[item_id].categories)
    return render_page(
        request,
        "playground.html",
        history=list(history),
        max_history_length=_MAX_HISTORY_LENGTH,
        item_list=item_list,
        milliseconds=milliseconds,
        q=q,
        category=category,
        categories=sorted(name for name, _ in categories.most_common(_LIST_SIZE)),
        catalog_ids=catalog_ids,
        cards=cards,
    )
