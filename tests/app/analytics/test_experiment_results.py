import pytest

from pgcn import times
from pgcn.analytics.experiment_results import analyze_experiment
from pgcn.store.analytics.experiments import Experiment, VariantConfig, VariantTotals
from tests.app.analytics.simulation import (
    AccrualScenario,
    Scenario,
    count_hourly_winners,
    simulate_scenario,
)

TWO_WEEKS = Scenario(days=14)


def analyze_counts(*users_and_buyers, days=10):
    started_at = times.now() - days * times.DAY
    variants = [VariantConfig(name, 1, {}) for name in "abc"[: len(users_and_buyers)]]
    totals = [VariantTotals(users, buyers=buyers) for users, buyers in users_and_buyers]
    return analyze_experiment(
        Experiment(1, "", "", "conversion", variants, started_at, None, None, 0, 0, totals)
    )


@pytest.mark.parametrize(
    "scenario",
    [
        TWO_WEEKS,
        TWO_WEEKS._replace(metric="revenue_per_user", weights=(1, 9), order_values="pareto"),
    ],
    ids=["conversion", "heavy-tailed revenue"],
)
def test_false_positive_rate_is_bounded_under_daily_analysis(scenario):
    rates = simulate_scenario(scenario)
    assert rates.winner_rate <= 0.05
    assert rates.mismatch_rate <= 0.003


@pytest.mark.parametrize("is_fixed_population", [True, False])
def test_false_positive_rate_is_bounded_while_outcomes_accrue(is_fixed_population):
    scenario = AccrualScenario(is_fixed_population=is_fixed_population)
    assert count_hourly_winners(scenario, experiments=300) <= 0.05 * 300


def test_forecast_is_the_time_until_the_observed_difference_has_a_winner():
    result = analyze_counts((5000, 200), (5000, 240))
    assert f"difference so far would take about {result.days_remaining} more days" in result.summary
    for factor, winner in ((0.95, None), (1.05, "b")):
        growth = factor * (1 + result.days_remaining / 10)
        counts = [(round(5000 * growth), round(buyers * growth)) for buyers in (200, 240)]
        assert analyze_counts(*counts).winner == winner
    assert "A change of 10% would take about" in analyze_counts((5000, 200), (5000, 201)).summary
    slow = analyze_counts((500, 20), (500, 20))
    assert (slow.days_remaining, "more than a year" in slow.summary) == (None, True)


def test_true_lift_is_detected_and_covered_by_its_interval():
    rates = simulate_scenario(TWO_WEEKS._replace(lift=0.5), experiments=300)
    assert rates.miscoverage_rate <= 0.05
    assert rates.winner_rate >= 0.85


@pytest.mark.parametrize(
    ("counts", "winner", "expected_text"),
    [
        ([(0, 0), (0, 0)], None, "Too few users have bought"),
        ([(3, 0), (3, 3)], None, "Too few users have bought"),
        ([(500, 500), (500, 500)], None, "between +0.0% and +0.0%"),
        ([(5000, 200), (5000, 210)], None, "No winner yet"),
        ([(300, 0), (300, 90)], "b", "by at least +"),
        ([(5000, 400), (5000, 200)], "a", "between −"),
        ([(5000, 400), (5000, 200), (5000, 400)], None, "“c” changes"),
        ([(5000, 200), (5000, 400), (5000, 450)], "c", "Adopt “c”"),
        ([(5000, 200), (4000, 400)], None, "not divided as the weights say"),
    ],
)
def test_winner_and_summary_match_the_counts(counts, winner, expected_text):
    result = analyze_counts(*counts)
    assert result.winner == winner
    assert expected_text in result.summary


def test_purchases_without_prices_have_no_revenue_lift():
    assert analyze_counts((5000, 400), (5000, 200)).variants[1].lifts["revenue_per_user"] is None
