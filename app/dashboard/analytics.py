"""Attributed revenue, purchases and clicks, for the Overview, placements and reports."""

from collections.abc import Mapping
from datetime import date
from math import sqrt
from typing import NamedTuple

from sqlalchemy import Connection

from pgcn.analytics import reports
from pgcn.analytics.experiment_results import ExperimentResult, analyze_experiment
from pgcn.analytics.reports import PlacementMetrics, PlacementReport, PositionMetrics
from pgcn.api.reports import load_report
from pgcn.api.service import Service
from pgcn.dashboard.charts import Chart, build_daily_chart
from pgcn.store.analytics import experiments, placement_metrics, placements
from pgcn.store.analytics.placement_metrics import PlacementTotals
from pgcn.store.analytics.report_keys import ReportScope

_MAX_POSITIONS = 20


class ShopAnalytics(NamedTuple):
    days: int
    currency: str | None
    total: PlacementMetrics
    # Name, metrics and whether the placement still exists, by descending revenue.
    placements: list[tuple[str, PlacementMetrics, bool]]
    chart: Chart
    running_experiments: list[ExperimentResult]
    is_simulated: bool


class PlacementAnalytics(NamedTuple):
    days: int
    report: PlacementReport
    sales_chart: Chart
    lists_chart: Chart
    position_chart: Chart | None
    running_experiments: list[ExperimentResult]
    is_simulated: bool


def load_shop_analytics(connection: Connection, currency: str | None) -> ShopAnalytics:
    """Return the metrics of all placements over the default period."""
    days = reports.get_day_range()
    by_day = placement_metrics.sum_by_day(connection, ReportScope(days))
    metrics_by_day = {reports.to_date(day): reports.sum_metrics([by_day[day]]) for day in by_day}
    return ShopAnalytics(
        len(days),
        currency,
        reports.sum_metrics(by_day.values()),
        rank_placements(connection, days),
        _build_sales_chart(days, metrics_by_day),
        *_load_experiments(connection),
    )


def rank_placements(
    connection: Connection, days: range
) -> list[tuple[str, PlacementMetrics, bool]]:
    """Return (name, metrics, exists) of each placement, by descending revenue."""
    totals: dict[tuple[str, bool], list[PlacementTotals]] = {
        (placement.name, False): [] for placement in placements.list_placements(connection)
    }
    totals |= placement_metrics.sum_by_placement(connection, days)
    rows = [
        (name, reports.sum_metrics(parts), not is_deleted)
        for (name, is_deleted), parts in totals.items()
    ]
    return sorted(rows, key=lambda row: (-row[1].revenue, -row[1].purchases))


def load_placement_analytics(
    service: Service, name: str, days: range | None = None
) -> PlacementAnalytics:
    """Return the metrics of the placement `name`, or of all placements if it is empty."""
    days = days or reports.get_day_range()
    report = load_report(service, name, days)
    with service.store.read() as connection:
        running, is_simulated = _load_experiments(connection)
    metrics_by_day = {metrics.day: metrics for metrics in report.days}
    return PlacementAnalytics(
        len(days),
        report,
        _build_sales_chart(days, metrics_by_day),
        _build_metric_chart(days, metrics_by_day, "lists"),
        _build_position_chart(report.positions[:_MAX_POSITIONS]),
        [result for result in running if result.placement == name],
        is_simulated,
    )


def _load_experiments(connection: Connection) -> tuple[list[ExperimentResult], bool]:
    """Return the results of the running experiments, and whether any experiment is simulated."""
    all_experiments = experiments.list_experiments(connection)
    running = [
        analyze_experiment(experiment)
        for experiment in all_experiments
        if not experiment.stopped_at
    ]
    return running, any(experiment.is_simulated for experiment in all_experiments)


def _build_sales_chart(days: range, by_day: Mapping[date, PlacementMetrics]) -> Chart:
    """Chart the first nonzero metric of revenue, purchases and clicks."""
    nonzero_names = (
        name
        for name in ("revenue", "purchases")
        if any(getattr(metrics, name) for metrics in by_day.values())
    )
    return _build_metric_chart(days, by_day, next(nonzero_names, "clicks"))


def _build_metric_chart(
    days: range, by_day: Mapping[date, PlacementMetrics], metric_name: str
) -> Chart:
    values = [getattr(by_day.get(reports.to_date(day)), metric_name, 0) for day in days]
    return build_daily_chart(days, {metric_name.title(): values})


def _build_position_chart(positions: list[PositionMetrics]) -> Chart | None:
    if not positions:
        return None
    return Chart(
        kind="lines",
        x_label="Position",
        x=[metrics.position for metrics in positions],
        series=[("Clicks per 100 lists", [100 * metrics.click_rate for metrics in positions])],
        margins=[
            [100 * 1.96 * sqrt(max(metrics.clicks, 1)) / metrics.shown for metrics in positions]
        ],
        notes=[f"{metrics.clicks:,} of {metrics.shown:,}" for metrics in positions],
    )
