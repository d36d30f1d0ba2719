"""The data of each chart, in the shape that static/charts.js draws."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Literal, NotRequired, TypedDict

from pgcn import times
from pgcn.model.data.event_types import EventCategory, get_category
from pgcn.store.events.aggregates import DailyAggregate
from pgcn.training.quality import RANKERS, ModelQuality
from pgcn.training.summary import RunSummary

_MAX_SERIES = 6  # one per colour of the palette

Values = Sequence[float | None]


class Chart(TypedDict):
    """`days` stacks bars over seconds since 1970, and `lines` joins points over numbers."""

    kind: Literal["days", "lines"]
    x_label: str
    x: list[int]
    series: list[tuple[str, Values]]
    margins: NotRequired[list[Values]]  # of `lines`: for each series, half of each point's interval
    notes: NotRequired[list[str]]  # of `lines`: for each x, its sample size


def build_daily_chart(days: range, series: Mapping[str, Values]) -> Chart:
    """Return stacked bars. `days` are days since 1970, and each series has one value per day."""
    seconds = [day * times.DAY // times.SECOND for day in days]
    return Chart(kind="days", x_label="Day (UTC)", x=seconds, series=list(series.items()))


def build_events_chart(aggregates: list[DailyAggregate], day_count: int) -> Chart | None:
    """Events a day by type, up to the day of the newest event. Rare types are added together."""
    if not aggregates:
        return None
    day_range = range(aggregates[-1].day - day_count + 1, aggregates[-1].day + 1)
    aggregates = [aggregate for aggregate in aggregates if aggregate.day in day_range]
    series = {name: [0] * day_count for name in _select_event_types(aggregates)}
    for aggregate in aggregates:
        # Types are in lower case, so none can have this name.
        name = aggregate.type if aggregate.type in series else "Other types"
        series.setdefault(name, [0] * day_count)[aggregate.day - day_range.start] += (
            aggregate.events
        )
    return build_daily_chart(day_range, series)


def _select_event_types(aggregates: list[DailyAggregate]) -> list[str]:
    """Return up to `_MAX_SERIES` types by descending count, with priority for purchase types."""
    totals: Counter[str] = Counter()
    for aggregate in aggregates:
        totals[aggregate.type] += aggregate.events
    by_count = [name for name, _ in totals.most_common()]
    selected = sorted(by_count, key=lambda name: get_category(name) != EventCategory.PURCHASE)[
        :_MAX_SERIES
    ]
    return [name for name in by_count if name in selected]


def build_loss_chart(run: RunSummary) -> Chart | None:
    """Return the training loss of `run` by step, or None if it recorded none."""
    if not (run.metrics and (curve := run.metrics.get("curve"))):
        return None
    steps, losses = ([point[name] for point in curve] for name in ("step", "loss"))
    return Chart(kind="lines", x_label="Step", x=steps, series=[("Error", losses)])


def build_quality_chart(qualities: dict[int, ModelQuality], group: str) -> Chart | None:
    """Return the pooled NDCG@10 in `group` of each version that has enough cases."""
    points = {
        version: comparison
        for version, quality in sorted(qualities.items())
        if (comparison := quality.pooled.get(group)) and comparison.has_enough_cases
    }
    if not points:
        return None
    by_version = [
        {estimate.ranker: estimate for estimate in point.estimates} for point in points.values()
    ]
    lines = {
        ranker: [estimates.get(ranker) for estimates in by_version]
        for ranker in RANKERS.values()
        if any(ranker in estimates for estimates in by_version)
    }
    return Chart(
        kind="lines",
        x_label="Version",
        x=list(points),
        series=[(name, [e.mean if e else None for e in line]) for name, line in lines.items()],
        margins=[[e.margin if e else None for e in line] for line in lines.values()],
        notes=[f"{point.cases:,} cases" for point in points.values()],
    )
