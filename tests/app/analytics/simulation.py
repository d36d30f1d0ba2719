"""Simulated experiments with a known true lift, analyzed daily or hourly."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pgcn.analytics.experiment_results import ExperimentResult, analyze_experiment
from pgcn.store.analytics.conversions import MONEY_SCALE
from pgcn.store.analytics.experiments import Experiment, VariantConfig, VariantTotals

ORDER_VALUES = {
    "lognormal": lambda rng, count: rng.lognormal(3, 1.5, count),
    "pareto": lambda rng, count: 10 * (1 + rng.pareto(1.5, count)),  # of infinite variance
}
HOURS = 365 * 24
SIMULATED_FIELDS = ("users", "buyers", "purchases", "revenue", "revenue_squared")
# No interval is narrower, so a reading with a lower z-score need not be analyzed.
MIN_CRITICAL_VALUE = 3


class Scenario(NamedTuple):
    metric: str = "conversion"
    weights: tuple[float, ...] = (1, 1)
    lift: float = 0  # relative change in the last variant's conversion probability
    order_values: str = "lognormal"
    users_per_day: int = 1000
    conversion: float = 0.04
    days: int = 28


class AccrualScenario(NamedTuple):
    """Two equally large variants whose users keep buying for a year."""

    metric: str = "conversion"
    lift: float = 0  # relative change in the second variant's purchase rate
    user_count: int = 2500  # per variant
    purchases_per_year: float = 5  # per user
    rate_shape: float | None = None  # of the gamma distribution of users' rates; None if equal
    is_fixed_population: bool = True  # if false, users join evenly over the year


class OutcomeRates(NamedTuple):
    """The fraction of experiments in which each outcome occurred on any day."""

    winner_rate: float
    miscoverage_rate: float
    mismatch_rate: float


def simulate_scenario(scenario: Scenario, experiments: int = 1000, seed: int = 0) -> OutcomeRates:
    rng = np.random.default_rng(seed)
    outcomes = [
        np.any(list(_iterate_daily_outcomes(scenario, rng)), axis=0) for _ in range(experiments)
    ]
    return OutcomeRates(*np.mean(outcomes, axis=0).tolist())


def count_hourly_winners(scenario: AccrualScenario, experiments: int, seed: int = 0) -> int:
    """Count the experiments that have a winner at any hourly reading in a year."""
    rng = np.random.default_rng(seed)
    return sum(_has_hourly_winner(scenario, rng) for _ in range(experiments))


def _analyze_totals(metric: str, weights, totals) -> ExperimentResult:
    variants = [VariantConfig(str(n), weight, {}) for n, weight in enumerate(weights)]
    return analyze_experiment(
        Experiment(1, "", "", metric, variants, 0, 1, None, False, True, totals)
    )


def _has_hourly_winner(scenario: AccrualScenario, rng: np.random.Generator) -> bool:
    totals = np.array([_simulate_hourly_totals(scenario, rng, lift) for lift in (0, scenario.lift)])
    users, buyers, _, revenue, revenue_squared = totals.swapaxes(0, 1)
    sums, squares = (
        (buyers, buyers) if scenario.metric == "conversion" else (revenue, revenue_squared)
    )
    means = sums / users.clip(1)
    squared_error = ((squares / users.clip(1) - means**2) / users.clip(1)).sum(axis=0)
    hours = np.flatnonzero((means[1] - means[0]) ** 2 > MIN_CRITICAL_VALUE**2 * squared_error)
    by_hour = (list(map(_build_totals, totals[:, :, hour])) for hour in hours)
    return any(_analyze_totals(scenario.metric, (1, 1), totals).winner for totals in by_hour)


def _simulate_hourly_totals(scenario: AccrualScenario, rng: np.random.Generator, lift: float):
    """Return one variant's cumulative `SIMULATED_FIELDS`, with a column for each hour."""
    count, shape = scenario.user_count, scenario.rate_shape
    join_times = np.zeros(count) if scenario.is_fixed_population else rng.random(count)
    rates = (
        scenario.purchases_per_year
        * (1 + lift)
        * (rng.gamma(shape, 1 / shape, count) if shape else 1)
    )
    users = np.repeat(np.arange(count), rng.poisson(rates * (1 - join_times)))
    order_times = np.sort(users + 1 - rng.random(len(users)) * (1 - join_times[users])) - users
    values = np.round(MONEY_SCALE * rng.lognormal(3, 0.7, len(users)))
    is_first = np.diff(users, prepend=-1) > 0
    preceding = values.cumsum() - values
    spent_before = preceding - np.maximum.accumulate(preceding * is_first)

    def accumulate(fractions, weights=None):
        return np.bincount((fractions * HOURS).astype(int), weights, HOURS + 1)[:HOURS].cumsum()

    increments = (is_first, None, values, values * (values + 2 * spent_before))
    return [accumulate(join_times), *(accumulate(order_times, each) for each in increments)]


def _iterate_daily_outcomes(
    scenario: Scenario, rng: np.random.Generator
) -> Iterator[tuple[bool, bool, bool]]:
    shares = np.divide(scenario.weights, sum(scenario.weights))
    daily_user_counts = rng.multinomial(scenario.users_per_day, shares, scenario.days).T
    probabilities = [scenario.conversion] * (len(shares) - 1) + [
        scenario.conversion * (1 + scenario.lift)
    ]
    by_variant = [
        _simulate_totals(scenario, rng, *arguments)
        for arguments in zip(daily_user_counts, probabilities, strict=True)
    ]
    for totals in zip(*by_variant, strict=True):
        result = _analyze_totals(scenario.metric, scenario.weights, totals)
        lift = result.variants[-1].lifts[scenario.metric]
        is_too_low = bool(lift) and lift.high is not None and lift.high < scenario.lift
        is_too_high = bool(lift) and lift.low > scenario.lift
        yield result.winner is not None, is_too_low or is_too_high, result.split_is_off


def _simulate_totals(
    scenario: Scenario, rng: np.random.Generator, daily_user_counts, probability: float
) -> list[VariantTotals]:
    """A buyer may order days after joining, and more than once."""
    join_days = np.repeat(np.arange(scenario.days), rng.binomial(daily_user_counts, probability))
    buyer = np.repeat(np.arange(len(join_days)), 1 + rng.poisson(0.5, len(join_days)))
    day = np.minimum(join_days[buyer] + rng.geometric(0.4, len(buyer)) - 1, scenario.days)
    spent = np.zeros((scenario.days + 1, len(join_days)))
    np.add.at(spent, (day, buyer), ORDER_VALUES[scenario.order_values](rng, len(buyer)))
    spent = np.round(MONEY_SCALE * spent[:-1].cumsum(axis=0))
    columns = (
        daily_user_counts.cumsum(),
        (spent > 0).sum(axis=1),
        np.bincount(day, minlength=scenario.days + 1)[:-1].cumsum(),
        spent.sum(axis=1),
        (spent**2).sum(axis=1),
    )
    return [_build_totals(row) for row in zip(*columns, strict=True)]


def _build_totals(values) -> VariantTotals:
    return VariantTotals(**dict(zip(SIMULATED_FIELDS, map(int, values), strict=True)))
