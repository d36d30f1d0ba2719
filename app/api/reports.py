"""Routes for the report of a placement, as JSON and as CSV."""

import csv
import io
from datetime import date
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Query, Response
from pydantic import BaseModel

from pgcn.analytics import reports
from pgcn.analytics.reports import DailyMetrics, ItemMetrics, PlacementReport, PositionMetrics
from pgcn.api.openapi import Responses
from pgcn.api.schemas import PathId
from pgcn.api.service import CurrentService, Service
from pgcn.files.formulas import escape_formula
from pgcn.store.analytics import placements

router = APIRouter(tags=["placements"])

ReportTable = Literal["days", "top_items", "positions"]

MAX_EXPORTED_ITEMS = 10_000

_NOT_FOUND_RESPONSES: Responses = {404: {"description": "There is no such placement."}}
_ROW_MODELS: dict[ReportTable, type[BaseModel]] = {
    "days": DailyMetrics,
    "top_items": ItemMetrics,
    "positions": PositionMetrics,
}


async def _parse_day_range(
    days: Annotated[
        int | None, Query(ge=1, le=reports.MAX_DAYS, description="How many. 30 by default.")
    ] = None,
    start_date: Annotated[date | None, Query(description="The first day, in UTC.")] = None,
    end_date: Annotated[date | None, Query(description="The last day. Today by default.")] = None,
) -> range:
    return reports.get_day_range(days, start_date, end_date)


DayRange = Annotated[range, Depends(_parse_day_range)]


@router.get("/placements/{name}/report", responses=_NOT_FOUND_RESPONSES)
def report_placement(service: CurrentService, name: PathId, day_range: DayRange) -> PlacementReport:
    """Lists, clicks, orders and revenue: in all, by item, by position and by day."""
    service.serving_log.refresh_totals()
    return load_report(service, name, day_range)


@router.get(
    "/placements/{name}/report.csv",
    response_class=Response,
    responses=_NOT_FOUND_RESPONSES
    | {200: {"content": {"text/csv": {"schema": {"type": "string"}}}}},
)
def export_report(
    service: CurrentService, name: PathId, day_range: DayRange, table: ReportTable = "days"
) -> Response:
    """One table of the report, for a spreadsheet."""
    service.serving_log.refresh_totals()
    return build_csv_response(service, name, day_range, table)


def load_report(
    service: Service, placement: str, days: range, item_count: int = reports.TOP_ITEM_COUNT
) -> PlacementReport:
    """Return the report on `placement`, or on all if it is empty. Raises `NotFound`."""
    catalog_size = service.recommender.ranker.item_store.listable.size
    with service.store.read() as connection:
        if placement:
            placements.get_placement(connection, placement)
        return reports.build_placement_report(
            connection, placement, days, catalog_size, service.settings.currency, item_count
        )


def build_csv_response(
    service: Service, placement: str, days: range, table: ReportTable
) -> Response:
    """Return `table` of the report as a download, with formula-like text escaped."""
    report = load_report(service, placement, days, MAX_EXPORTED_ITEMS * (table == "top_items"))
    columns = sorted(_ROW_MODELS[table].model_fields, key=lambda name: name != "day")
    constants = {"currency": report.currency} if "revenue" in columns else {}
    file = io.StringIO()
    writer = csv.writer(file)
    writer.writerow([*columns, *constants])
    for row in getattr(report, table):
        writer.writerow(
            [*(_format_cell(getattr(row, name)) for name in columns), *constants.values()]
        )
    file_name = f"pgcn-{table}-{report.start_date}-{report.end_date}.csv"
    return Response(
        file.getvalue().encode("utf-8-sig"),  # Without the BOM, Excel assumes a legacy encoding.
        media_type="text/csv",
        headers={"Content-Disposition": f'attachment; filename="{file_name}"'},
    )


def _format_cell(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.6f}".rstrip("0").rstrip(".")
    return escape_formula(value) if isinstance(value, str) else value
