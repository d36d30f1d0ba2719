"""An experiment's metrics, lifts, winner and text summary."""

from collections.abc import Sequence
from datetime import datetime
from math import ceil
from typing import Any, Literal, get_args

from pydantic import BaseModel, Field

from pgcn import times
from pgcn.analytics import intervals
from pgcn.analytics.intervals import Lift, SampleMoments
from pgcn.store.analytics.conversions import MONEY_SCALE
from pgcn.store.analytics.experiments import Experiment, Metric, VariantConfig, VariantTotals

METRIC_NAMES: dict[Metric, str] = {
    "conversion": "conversion",
    "revenue_per_user": "revenue per user",
    "click_rate": "click rate",
}
_METRIC_ACTIONS: dict[Metric, str] = {
    "conversion": "bought",
    "revenue_per_user": "bought anything with a price",
    "click_rate": "clicked",
}
_RULE_NOUNS = {"pin": "pin", "boost": "boost", "exclude": "left-out item"}
# Tunes the interval of revenue for more data than that of conversion.
_PURCHASES_PER_UNIT = 3
_MIN_PLANNED_LIFT = 0.1  # A smaller observed lift is mostly noise until the interval is narrow.
_MAX_FORECAST_DAYS = 365


class VariantResult(BaseModel):
    """Metrics of the variant's users, each counted from their first served list."""

    name: str
    weight: float
    options: dict[str, Any]
    holdout: bool
    users: int
    lists: int
    clicks: int
    buyers: int
    purchases: int = Field(description="Of any item, listed or not.")
    revenue: float = Field(description="Less returns.")
    click_rate: float | None = Field(description="The share of users who clicked.")
    conversion: float | None = Field(description="The share of users who bought.")
    revenue_per_user: float | None
    lifts: dict[str, Lift | None] = Field(description="By metric. Null until there is enough data.")


class ExperimentResult(BaseModel):
    name: str
    placement: str
    metric: Metric
    status: Literal["running", "stopped"]
    started_at: datetime
    stopped_at: datetime | None
    simulated: bool
    variants: list[VariantResult]
    anonymous_lists: int = Field(description="Lists for no user. They count for no variant.")
    split_is_off: bool = Field(description="The users are not divided as the weights say.")
    winner: str | None
    days_remaining: int | None = Field(
        description="About how long a verdict still needs. Null if unknown or over a year."
    )
    adopted: str | None
    dropped: dict[str, dict[str, list[Any]]] = Field(
        description="By variant, the placement's `pin`, `boost` and `exclude` entries that "
        "adopting it removes, or has removed."
    )
    summary: str


def analyze_experiment(experiment: Experiment) -> ExperimentResult:
    """Compare each variant with the control. A sample ratio mismatch rules out a winner."""
    variants, totals = experiment.variants, experiment.totals
    alpha = intervals.ALPHA / (len(variants) - 1)  # Bonferroni correction
    results = [
        _build_variant_result(
            variant,
            variant_totals,
            _estimate_lifts(totals[0], variant_totals, alpha) if index else {},
        )
        for index, (variant, variant_totals) in enumerate(zip(variants, totals, strict=True))
    ]
    has_mismatch = intervals.has_sample_ratio_mismatch(
        [t.users for t in totals], [v.weight for v in variants]
    )
    winner = None if has_mismatch else _select_winner(results, experiment.metric)
    days_remaining, forecast = None, ""
    if not (winner or has_mismatch or experiment.stopped_at):
        days_remaining, forecast = _forecast_verdict(experiment, results, alpha)
    dropped = {
        variant.name: rules
        for variant in variants
        if (rules := experiment.find_dropped_rules(variant))
    }
    summary_parts = (
        _MISMATCH_SUMMARY if has_mismatch else _format_summary(experiment, results, winner),
        forecast,
        _format_dropped_rules(experiment, dropped, winner),
    )
    return ExperimentResult(
        name=experiment.name,
        placement=experiment.placement,
        metric=experiment.metric,
        status="stopped" if experiment.stopped_at else "running",
        started_at=times.to_datetime(experiment.started_at),
        stopped_at=times.to_datetime(experiment.stopped_at) if experiment.stopped_at else None,
        simulated=experiment.is_simulated,
        variants=results,
        anonymous_lists=sum(variant_totals.anonymous_lists for variant_totals in totals),
        split_is_off=has_mismatch,
        winner=winner.name if winner else None,
        days_remaining=days_remaining,
        adopted=experiment.adopted,
        dropped=dropped,
        summary=" ".join(filter(None, summary_parts)),
    )


def _get_moments(totals: VariantTotals, metric: Metric) -> SampleMoments:
    if metric == "revenue_per_user":
        unit_count = max(totals.purchases, totals.buyers) / _PURCHASES_PER_UNIT
        return SampleMoments(
            totals.users, totals.buyers, totals.revenue, totals.revenue_squared, unit_count
        )
    count = totals.buyers if metric == "conversion" else totals.clickers
    return SampleMoments(totals.users, count, count, count, count)


def _estimate_lifts(
    control: VariantTotals, variant: VariantTotals, alpha: float
) -> dict[str, Lift | None]:
    return {
        metric: intervals.estimate_lift(
            _get_moments(control, metric), _get_moments(variant, metric), alpha
        )
        for metric in get_args(Metric)
    }


def _build_variant_result(
    variant: VariantConfig, totals: VariantTotals, lifts: dict[str, Lift | None]
) -> VariantResult:
    def divide_by_users(total: float) -> float | None:
        return total / totals.users if totals.users else None

    return VariantResult(
        **variant._asdict(),
        users=totals.users,
        lists=totals.lists,
        clicks=totals.clicks,
        buyers=totals.buyers,
        purchases=totals.purchases,
        revenue=totals.revenue / MONEY_SCALE,
        click_rate=divide_by_users(totals.clickers),
        conversion=divide_by_users(totals.buyers),
        revenue_per_user=divide_by_users(totals.revenue / MONEY_SCALE),
        lifts=lifts,
    )


def _select_winner(results: Sequence[VariantResult], metric: Metric) -> VariantResult | None:
    """Return the best variant that beats the control, or the control if it beats them all."""
    control, *challengers = results
    directions = [
        lift.direction if (lift := result.lifts[metric]) else "open" for result in challengers
    ]
    if better := [
        result
        for result, direction in zip(challengers, directions, strict=True)
        if direction == "better"
    ]:
        return max(better, key=lambda result: getattr(result, metric))
    return control if set(directions) == {"worse"} else None


def _select_best_challenger(results: Sequence[VariantResult], metric: Metric) -> VariantResult:
    return max(results[1:], key=lambda result: getattr(result, metric) or 0)


def _forecast_verdict(
    experiment: Experiment, results: Sequence[VariantResult], alpha: float
) -> tuple[int | None, str]:
    """Return the days until a verdict on the best challenger, and a sentence that says so.

    It assumes that evidence keeps accruing at its average rate so far.
    """
    metric = experiment.metric
    challenger = _select_best_challenger(results, metric)
    control, variant = (
        _get_moments(experiment.totals[index], metric) for index in (0, results.index(challenger))
    )
    if not (control.user_count and variant.user_count and control.total + variant.total):
        return None, ""
    observed = abs(variant.mean - control.mean)
    planned = _MIN_PLANNED_LIFT * (control.mean or variant.mean)
    growth = intervals.estimate_sample_growth(control, variant, planned, alpha)
    subject = f"A change of {_MIN_PLANNED_LIFT:.0%}"
    if challenger.lifts[metric] and (observed > planned or growth <= 1):
        growth = intervals.estimate_sample_growth(control, variant, observed, alpha)
        subject = "The difference so far"
    days = (growth - 1) * max(1, times.now() - experiment.started_at) / times.DAY
    if days > _MAX_FORECAST_DAYS:
        return None, f"{subject} would take more than a year to confirm at this pace."
    day_count = max(1, ceil(days))
    duration = f"{day_count} more day{'s' * (day_count > 1)}"
    return day_count, f"{subject} would take about {duration} to confirm at this pace."


def _format_dropped_rules(
    experiment: Experiment, dropped: dict[str, dict[str, list[Any]]], winner: VariantResult | None
) -> str:
    name = experiment.adopted or (winner.name if winner else "")
    if name not in dropped:
        return ""
    counts = " and ".join(
        f"{len(entries)} {_RULE_NOUNS[option]}{'s' * (len(entries) > 1)}"
        for option, entries in dropped[name].items()
    )
    verb = "removed" if experiment.adopted else "removes"
    return f"Adopting “{name}” {verb} {counts} from the placement."


_MISMATCH_SUMMARY = (
    "The users are not divided as the weights say, so these figures cannot be trusted. "
    "Look for a cache or an error that keeps one variant's requests from pgcn, then start anew."
)


def _format_summary(
    experiment: Experiment, results: Sequence[VariantResult], winner: VariantResult | None
) -> str:
    metric, control = experiment.metric, results[0]
    is_running = not experiment.stopped_at
    challenger = _select_best_challenger(results, metric)
    if winner and winner is not control:
        challenger = winner
    if not (lift := challenger.lifts[metric]):
        action = _METRIC_ACTIONS[metric]
        if is_running:
            return f"Too few users have {action} to compare the variants yet."
        return f"It was stopped before enough users had {action} to compare the variants."

    interval_text = f"at least {format_change(lift.low)}"
    if lift.high is not None:
        interval_text = f"between {format_change(lift.low)} and {format_change(lift.high)}"
    comparison_text = (
        f"Against “{control.name}”, “{challenger.name}” "
        f"changes {METRIC_NAMES[metric]} by {interval_text}."
    )
    if not winner:
        return f"{'No winner yet' if is_running else 'No winner'}. {comparison_text}"
    if experiment.adopted:
        next_step = f"“{experiment.adopted}” has been adopted."
    elif winner.holdout:
        next_step = "Show your own shelf here."
    else:
        next_step = f"Adopt “{winner.name}”."
    return f"“{winner.name}” wins. {comparison_text} {next_step}"


def format_change(fraction: float) -> str:
    """Format a relative change as a signed percentage."""
    return f"{fraction:+,.{1 if abs(fraction) < 0.1 else 0}%}".replace("-", "−")
