"""Item popularity per time quantile. As an offset in the loss, it keeps trends out of hᵢ."""

from typing import NamedTuple

import numpy as np

from pgcn.model.arrays import Floats, Ints
from pgcn.model.data.baskets import Baskets, has_real_dates

_MAX_CELLS, _MIN_BINS, _MAX_BINS = 1 << 22, 4, 512
_HALF_LIVES = 0.002, 0.008, 0.03, 0.1  # as shares of all baskets
_PRIOR_EVENTS = 1
_SAMPLE_SIZE = 500_000  # entries, for choosing the half-life
_MIN_GAIN = 0.02  # in log-likelihood per event


class TemporalPopularity(NamedTuple):
    basket_bin: Ints
    lift: Floats  # (bin_count, item_count): smoothed event counts over their expected values
    log_lift: Floats  # of each entry's item in its bin, excluding the entry itself


def fit_temporal_popularity(baskets: Baskets) -> TemporalPopularity | None:
    """Fit bins with equal basket counts. Returns None if time does not help to predict the item."""
    entries = baskets.basket_items
    bin_count = min(_MAX_BINS, _MAX_CELLS // entries.item_count, len(baskets) // 50)
    if bin_count < _MIN_BINS or not has_real_dates(baskets.user, baskets.time):
        return None
    basket_bin = np.quantile(baskets.time, np.arange(1, bin_count) / bin_count).searchsorted(
        baskets.time
    )
    cells = basket_bin[baskets.basket_index] * entries.item_count + entries.item
    is_counted = ~entries.is_repeat
    counts = np.bincount(cells[is_counted], minlength=bin_count * entries.item_count)
    events = counts.reshape(bin_count, -1).astype(np.float32)
    shares = events.sum(axis=0) / np.float32(is_counted.sum())

    sample = cells[is_counted][:: 1 + len(cells) // _SAMPLE_SIZE]
    best, best_gain = None, _MIN_GAIN
    for half_life in _HALF_LIVES:
        observed = _smooth_counts(events, 0.5 ** (1 / (half_life * bin_count)))
        expected = np.outer(observed.sum(axis=1), shares) + _PRIOR_EVENTS
        observed += _PRIOR_EVENTS
        if (gain := np.log((observed.take(sample) - 1) / expected.take(sample)).mean()) > best_gain:
            best, best_gain = (observed, expected), gain
    if not best:
        return None
    observed, expected = best
    return TemporalPopularity(
        basket_bin,
        observed / expected,
        np.log((observed.take(cells) - is_counted) / expected.take(cells)),
    )


def _smooth_counts(events: Floats, decay: float) -> Floats:
    """Add to each bin the counts of the other bins, multiplied by `decay` per bin of distance."""
    earlier, later = events.copy(), np.zeros_like(events)
    for index in range(1, len(events)):
        earlier[index] += decay * earlier[index - 1] + 1e-12  # Denormals are slow.
        later[-index - 1] = decay * (later[-index] + events[-index]) + 1e-12
    return earlier + later
