"""The popularity features: each item's smoothed share of the decayed counts."""

import numpy as np

from pgcn.model.arrays import Floats, Ints
from pgcn.model.data.dataset import DAY
from pgcn.model.features.decayed_counts import (
    HALF_LIVES,
    NEVER,
    PURCHASE_WEIGHT,
    DecayedPopularity,
    compute_decay,
)
from pgcn.model.features.schema import POPULARITY_WIDTH, Popularity

# Each share's weight in a store that has not learned its own.
_SHARE_WEIGHTS = {
    Popularity.SHARE_1_HOUR: 0.05,
    Popularity.SHARE_6_HOURS: 0.05,
    Popularity.SHARE_1_DAY: 0.1,
    Popularity.SHARE_3_DAYS: 0.15,
    Popularity.SHARE_14_DAYS: 0.3,
    Popularity.SHARE_90_DAYS: 0.25,
    Popularity.SHARE_ALL_TIME: 0.1,
}
DEFAULT_POPULARITY_WEIGHTS = np.array([_SHARE_WEIGHTS.get(f, 0) for f in Popularity], np.float32)
_ALL_TIME, _TWO_WEEKS = Popularity.SHARE_ALL_TIME, Popularity.SHARE_14_DAYS

# A short window is smoothed with this many events at their all-time shares, so that one click
# in a quiet hour makes no best seller.
_PRIOR_EVENTS, _PRIOR_SHARE = 150, 0.02
# So is a window with far fewer events than expected, as when an old log gets its first new ones.
_MIN_EXPECTED_SHARES = np.minimum(HALF_LIVES / (730 * DAY), 1)
# This fraction of a uniform share is added to every share, which bounds its logarithm.
_SHARE_FLOOR = 0.2
_PRIOR_COUNT = 0.3  # added to every item's all-time count
# What is left of the all-time count puts an item with one user before those with none.
_SINGLE_USER_DISCOUNTS = np.where(np.isinf(HALF_LIVES), 0.9, 1)
_DORMANT_DAYS = 45, 120


def compute_popularity_features(
    popularity: DecayedPopularity, tie_break: Floats | float = 0.0
) -> Floats:
    """Return the `Popularity` features as of the newest event: (item_count, POPULARITY_WIDTH).

    Args:
        popularity: The decayed counts of every item.
        tie_break: For each item, a value in [0, 1] that orders items with equal counts.
    """
    now = popularity.last.max(initial=0)
    has_events = popularity.last != NEVER
    decay = compute_decay(now - popularity.last)
    counts = decay * popularity.counts.clip(0)
    totals = np.ones(len(counts), np.float32) @ counts  # This is far faster than sum(axis=0).
    # A share needs a second user, except in a store that has few other events to go by.
    confirmed_total = totals[_ALL_TIME] - popularity.single_user_counts[:, _ALL_TIME].sum()
    decay *= popularity.single_user_counts
    decay *= _SINGLE_USER_DISCOUNTS * np.clip(confirmed_total / _PRIOR_EVENTS, 0, 1)
    counts -= np.minimum(counts, decay)
    # Items with no events take no share from the others, however many of them there are.
    item_count = max(1, int(np.count_nonzero(has_events)))
    all_time = counts[:, _ALL_TIME] + np.float32(_PRIOR_COUNT) + 0.02 * tie_break
    all_time /= np.float32(totals[_ALL_TIME] + _PRIOR_COUNT * item_count)
    expected = totals[_ALL_TIME] * _MIN_EXPECTED_SHARES
    # After a long gap, one visitor must neither make a best seller nor all else look dormant.
    if is_inactive := totals[_TWO_WEEKS] < expected[_TWO_WEEKS] / 2:
        counts[:, :_ALL_TIME] -= np.minimum(counts[:, :_ALL_TIME], PURCHASE_WEIGHT)
    min_prior = min(_PRIOR_EVENTS, _PRIOR_SHARE * totals[_ALL_TIME] + 0.01)
    prior = np.maximum(min_prior, expected - totals).astype(np.float32)
    counts += np.outer(all_time, prior)
    counts /= totals + prior
    counts[:, _ALL_TIME] = all_time
    counts += np.float32(_SHARE_FLOOR / item_count)

    features = np.ones((len(counts), POPULARITY_WIDTH), np.float32)
    features[:, : len(HALF_LIVES)] = np.log(counts, out=counts)
    reference_time = np.median(popularity.last[has_events]) if is_inactive else now
    times = np.stack((popularity.estimate_first_times(), popularity.last))
    days = np.maximum(reference_time - times, 0) * (has_events / DAY)
    log_days = np.log(days.astype(np.float32) + np.float32(1 / 24))
    features[:, Popularity.AGE], features[:, Popularity.IDLE_TIME] = log_days
    features[:, Popularity.DORMANCY] = np.interp(days[1], _DORMANT_DAYS, (0, 1))
    return features


def compute_all_time_log_lift(user_counts: Ints) -> Floats:
    """Return about how far each item's SHARE_ALL_TIME exceeds that of an item with no users."""
    return np.log1p(
        user_counts / (_PRIOR_COUNT + _SHARE_FLOOR * user_counts[user_counts > 0].mean())
    )
