"""The Overview and Models pages."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response

from pgcn.api.service import CurrentService
from pgcn.dashboard import charts
from pgcn.dashboard.analytics import load_shop_analytics
from pgcn.dashboard.cards import iterate_item_ids, load_cards
from pgcn.dashboard.fees import load_likely_fees
from pgcn.dashboard.ingestion import load_ingestion_summary
from pgcn.dashboard.rendering import render_page
from pgcn.model.data.event_types import EventCategory, get_category
from pgcn.model.ranking.requests import RecommendationRequest
from pgcn.store import lookups
from pgcn.store.events import aggregates
from pgcn.store.state import read_state
from pgcn.training import quality
from pgcn.training.summary import summarize_registry

router = APIRouter(include_in_schema=False)

_LIST_SIZE = 7


@router.get("/")
def show_overview(
    request: Request, service: CurrentService, days: Annotated[int, Query(ge=7, le=365)] = 90
) -> Response:
    ranker = service.recommender.ranker
    with service.store.read() as connection:
        state = read_state(connection)
        analytics = load_shop_analytics(connection, service.settings.currency)
        daily_aggregates = aggregates.list_daily_aggregates(connection)
        ingestion = load_ingestion_summary(
            connection, daily_aggregates, service.settings.event_weights
        )
        latest_events = lookups.list_latest_events(connection, _LIST_SIZE)
        summary = summarize_registry(
            connection, service.settings, service.recommender.serving_version
        )
    popular = ranker.rank([RecommendationRequest(k=_LIST_SIZE)])[0]
    # The last events received may be old imported ones, and the aggregates lag slightly.
    timestamps = [
        *(aggregate.newest for aggregate in daily_aggregates),
        *(event.timestamp or 0 for event in latest_events),
    ]
    has_ratings = any(get_category(each.type) == EventCategory.RATING for each in daily_aggregates)
    fees = load_likely_fees(service.store, state.revision)
    cards = load_cards(
        service.store,
        [
            *iterate_item_ids(popular),
            *(event.item_id for event in latest_events),
            *(fee.item_id for fee in fees),
        ],
    )
    return render_page(
        request,
        "overview.html",
        state=state,
        analytics=analytics,
        item_count=ranker.item_store.listable.size,
        summary=summary,
        max_rating=service.recommender.max_rating if has_ratings else None,
        days=days,
        chart=charts.build_events_chart(daily_aggregates, days),
        ingestion=ingestion,
        latest_events=latest_events,
        newest_timestamp=max(timestamps, default=0),
        popular=popular,
        fees=[fee for fee in fees if cards[fee.item_id].status != "deleted"],
        cards=cards,
    )


@router.get("/dashboard/models")
def show_models(
    request: Request,
    service: CurrentService,
    version: int | None = None,
    group: Literal["new", "all", "first_visit"] = "new",
) -> Response:
    with service.store.read() as connection:
        summary = summarize_registry(
            connection, service.settings, service.recommender.serving_version
        )
    runs = {run.version: run for run in summary.models}
    selected_run = runs.get(version or 0) or runs.get(summary.serving_version or 0)
    qualities = {run.version: quality.parse_quality(run.metrics) for run in summary.models}
    quality_charts = {name: charts.build_quality_chart(qualities, name) for name in quality.GROUPS}
    return render_page(
        request,
        "models.html",
        summary=summary,
        version=version,
        selected_run=selected_run,
        loss_chart=selected_run and charts.build_loss_chart(selected_run),
        qualities=qualities,
        quality_charts=quality_charts if any(quality_charts.values()) else None,
        group=group,
        groups=quality.GROUPS,
        min_case_count=quality.MIN_CASE_COUNT,
    )
