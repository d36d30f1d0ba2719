"""The Reports page, and its CSV downloads."""

from datetime import date
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, BeforeValidator

from pgcn.analytics.reports import get_day_range, to_date
from pgcn.api.reports import ReportTable, build_csv_response
from pgcn.api.service import CurrentService
from pgcn.dashboard.analytics import load_placement_analytics, rank_placements
from pgcn.dashboard.explorer import SearchText
from pgcn.dashboard.rendering import render_page
from pgcn.errors import UserError
from pgcn.store.analytics import placements

router = APIRouter(prefix="/dashboard", include_in_schema=False)

_PRESET_DAY_COUNTS = (7, 30, 90, 365)

_OptionalDate = Annotated[date | None, BeforeValidator(lambda text: text or None)]


class _ReportQuery(BaseModel):
    placement: SearchText = ""  # empty for all placements
    start_date: _OptionalDate = None
    end_date: _OptionalDate = None
    table: ReportTable = "days"

    def get_days(self) -> range:
        return get_day_range(None, self.start_date, self.end_date)


@router.get("/reports")
def show_report(
    request: Request, service: CurrentService, query: Annotated[_ReportQuery, Query()]
) -> Response:
    with service.store.read() as connection:
        names = [placement.name for placement in placements.list_placements(connection)]
        days, error = get_day_range(), ""
        try:
            days = query.get_days()
        except UserError as problem:
            error = str(problem)
        ranked_placements = [] if query.placement else rank_placements(connection, days)
    return render_page(
        request,
        "reports.html",
        query=query,
        names=names,
        analytics=load_placement_analytics(service, query.placement, days),
        ranked_placements=ranked_placements,
        error=error,
        preset_dates={count: to_date(get_day_range(count).start) for count in _PRESET_DAY_COUNTS},
    )


@router.get("/reports.csv")
def download_report(service: CurrentService, query: Annotated[_ReportQuery, Query()]) -> Response:
    return build_csv_response(service, query.placement, query.get_days(), query.table)
