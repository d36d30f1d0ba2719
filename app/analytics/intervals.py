"""Anytime-valid confidence intervals, so that an experiment may be read daily.

They are the asymptotic confidence sequences of Waudby-Smith, Arbour, Sinha, Kennedy and Ramdas,
"Time-uniform central limit theory and asymptotic confidence sequences" (arXiv:2103.06476).
Their time axis is the variance accrued and not the user count, because users keep buying after
they join. docs/reference/reports.md has the argument.
"""

from collections.abc import Sequence
from math import inf, log, sqrt
from typing import Literal, NamedTuple

from pydantic import BaseModel, Field

ALPHA = 0.05
_SAMPLE_RATIO_ALPHA = 0.001
# The intrinsic times at which the intervals are tightest. They never affect validity.
_LIFT_TUNING_TIME = 200
_SAMPLE_RATIO_TUNING_TIME = 5_000
_FIXED_POINT_ITERATIONS = 6
_MIN_EXPECTED_COUNT = 10  # Below this, the normal approximation does not hold.


class SampleMoments(NamedTuple):
    """The sufficient statistics of a per-user metric. Integers keep the variance exact."""

    user_count: int
    nonzero_count: int
    total: int
    sum_of_squares: int
    unit_count: float  # `total` in units that do not depend on the currency

    @property
    def mean(self) -> float:
        return self.total / self.user_count

    @property
    def variance(self) -> float:
        return (self.user_count * self.sum_of_squares - self.total**2) / self.user_count**2


class Lift(BaseModel):
    """Change relative to the control: 0.1 is +10%. The 95% interval is valid at any time."""

    estimate: float | None = Field(description="Null while the control's total is 0.")
    low: float
    high: float | None = Field(description="Null while there is no upper bound.")

    @property
    def direction(self) -> Literal["better", "worse", "open"]:
        if self.low > 0:
            return "better"
        return "worse" if self.high is not None and self.high < 0 else "open"


def estimate_lift(
    control: SampleMoments, variant: SampleMoments, alpha: float = ALPHA
) -> Lift | None:
    """Estimate the relative change of the mean from `control` to `variant`.

    The interval covers the ratios r for which the confidence sequence of `variant - r * control`
    contains 0.

    Returns:
        None if too few users have a nonzero value, or the combined total is 0.
    """
    pooled = _pool_samples(control, variant)
    min_user_count = min(control.user_count, variant.user_count)
    if (
        not pooled.total
        or pooled.nonzero_count * min_user_count < _MIN_EXPECTED_COUNT * pooled.user_count
    ):
        return None
    if not pooled.variance:
        return Lift(estimate=0, low=0, high=0)
    critical_value = _compute_lift_critical_value(pooled, alpha)
    control_squared_margin, variant_squared_margin = (
        critical_value**2 * _compute_squared_error(sample, pooled) for sample in (control, variant)
    )
    # The bounds are the roots of a quadratic in r.
    control_coefficient, variant_coefficient = (
        control.mean**2 - control_squared_margin,
        variant.mean**2 - variant_squared_margin,
    )
    discriminant_root = sqrt(
        max(
            0,
            variant_squared_margin * control_coefficient + control_squared_margin * variant.mean**2,
        )
    )
    root_numerator = control.mean * variant.mean + discriminant_root
    return Lift(
        estimate=variant.mean / control.mean - 1 if control.total else None,
        low=variant_coefficient / root_numerator - 1 if variant_coefficient > 0 else -1.0,
        high=root_numerator / control_coefficient - 1 if control_coefficient > 0 else None,
    )


def estimate_sample_growth(
    control: SampleMoments, variant: SampleMoments, difference: float, alpha: float = ALPHA
) -> float:
    """Return the factor by which the samples must grow to detect `difference` between the means.

    Both samples must have users, and the combined total must not be 0.
    """
    pooled = _pool_samples(control, variant)
    if not (difference and pooled.variance):
        return inf
    squared_error = sum(_compute_squared_error(sample, pooled) for sample in (control, variant))
    growth = 1.0
    for _ in range(_FIXED_POINT_ITERATIONS):
        critical_value = _compute_lift_critical_value(pooled, alpha, max(1, growth))
        required = critical_value**2 * squared_error / difference**2
        growth = sqrt(growth * required)  # damped, since the critical value falls with the growth
    return growth


def has_sample_ratio_mismatch(user_counts: Sequence[int], weights: Sequence[float]) -> bool:
    """Return whether `user_counts` per variant deviate significantly from `weights`."""
    total_users = sum(user_counts)
    for count, weight in zip(user_counts, weights, strict=True):
        share = weight / sum(weights)
        if total_users * min(share, 1 - share) >= _MIN_EXPECTED_COUNT:
            critical_value = _compute_critical_value(
                total_users / _SAMPLE_RATIO_TUNING_TIME, _SAMPLE_RATIO_ALPHA / len(user_counts)
            )
            if abs(count - total_users * share) > critical_value * sqrt(
                total_users * share * (1 - share)
            ):
                return True
    return False


def _pool_samples(control: SampleMoments, variant: SampleMoments) -> SampleMoments:
    return SampleMoments._make(map(sum, zip(control, variant, strict=True)))


def _compute_squared_error(sample: SampleMoments, pooled: SampleMoments) -> float:
    # The pooled variance is a lower bound: a small group with no large order yet underestimates its
    # own.
    return max(sample.variance, pooled.variance) / sample.user_count


def _compute_lift_critical_value(pooled: SampleMoments, alpha: float, growth: float = 1) -> float:
    """Return the critical value once `pooled` has grown by the factor `growth`."""
    # For a share of users, this is the number of buyers or clickers.
    intrinsic_time = growth * pooled.sum_of_squares * (pooled.unit_count / pooled.total) ** 2
    # A difference of means decorrelates this much faster than one of totals: (1 + p) / (1 - p).
    centering_factor = 1 + 2 * pooled.mean**2 / pooled.variance
    return _compute_critical_value(intrinsic_time / _LIFT_TUNING_TIME, alpha / centering_factor)


def _compute_critical_value(relative_time: float, alpha: float) -> float:
    """Return the interval's half-width in standard errors. A fixed-horizon test uses 1.96.

    Each side is a one-sided normal mixture boundary at `alpha` / 2.

    Args:
        relative_time: The intrinsic time, divided by the tuning time.
    """
    scaled_time = relative_time * (-2 * log(alpha) + log(1 - 2 * log(alpha))) + 1
    return sqrt(2 * scaled_time / (scaled_time - 1) * log(1 + sqrt(scaled_time) / alpha))
