"""What users were shown: to each user, for `rotation`, and of each item, for `explore`."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from pgcn.model.arrays import Array, Floats, Ints, concatenate_ranges
from pgcn.model.data.dataset import DAY
from pgcn.model.data.vocabulary import hash_ids
from pgcn.model.jit import kernel
from pgcn.model.ranking.cursors import shorten_hashes

ROTATION_WINDOW = 14 * DAY
MAX_IMPRESSIONS = 500  # read for each user
UNKNOWN_POSITION = 0
TRIAL = np.dtype([("exposure", "f4"), ("prior_demand", "f4")])


@kernel
def estimate_visibility(position: int) -> float:
    """Return the share of a list's viewers who look at `position`, counted from 1."""
    return float(1 / np.sqrt(position))


class Impressions(NamedTuple):
    """Items that the users of a batch were shown, in ascending order of `query`."""

    query: Ints  # int64
    item_hash: Ints  # int64: the item's ITEM_HASH value
    time: Ints  # int64
    position: Ints  # int64: in a served list, or UNKNOWN_POSITION for an `impression` event


class ImpressionLog(NamedTuple):
    """The `impression` events of a dataset, in order of `user_hash` and `time`."""

    user_hash: Array = np.zeros(0, np.uint64)
    item_hash: Ints = np.zeros(0, np.int64)
    time: Ints = np.zeros(0, np.int64)

    @classmethod
    def from_columns(cls, user_ids: Sequence[str], item_ids: Sequence[str], time: Ints) -> Self:
        user_hash, item_hash = hash_ids(user_ids), shorten_hashes(hash_ids(item_ids))
        order = np.lexsort((time, user_hash))
        return cls(user_hash[order], item_hash[order].astype(np.int64), time[order])

    def select(self, user_ids: Sequence[str], timestamp: int) -> Impressions:
        """Return each user's last MAX_IMPRESSIONS of the ROTATION_WINDOW before `timestamp`."""
        hashes = hash_ids(user_ids)
        starts = self.user_hash.searchsorted(hashes)
        lengths = self.user_hash.searchsorted(hashes, "right") - starts
        query, entries = np.arange(len(hashes)).repeat(lengths), concatenate_ranges(starts, lengths)
        age = timestamp - self.time[entries]
        is_kept = (age >= 0) & (age < ROTATION_WINDOW)
        query, entries = query[is_kept], entries[is_kept]
        is_kept = query.searchsorted(query, "right") - np.arange(len(query)) <= MAX_IMPRESSIONS
        query, entries = query[is_kept], entries[is_kept]
        position = np.full(len(query), UNKNOWN_POSITION)
        return Impressions(query, self.item_hash[entries], self.time[entries], position)

    def count_users(self, item_hashes: Array) -> Floats:
        """Return how many distinct users were shown the item with each ITEM_HASH value."""
        pairs = np.unique(np.column_stack((self.item_hash, self.user_hash.view(np.int64))), axis=0)
        starts = pairs[:, 0].searchsorted(item_hashes)
        return (pairs[:, 0].searchsorted(item_hashes, "right") - starts).astype(np.float32)


class ItemTrials(NamedTuple):
    """The totals of some items that served lists have explored."""

    item_ids: Sequence[str]
    totals: Array  # of TRIAL


# An item's demand is the sum of its events' weights, with each user counted once for each type.
_SUFFICIENT_DEMAND = 20  # for the model to rank the item without help
_MAX_EXPOSURE = 500  # in users who looked
_IMPRESSION_VISIBILITY = 0.5
# The usual demand for each unit of exposure: its prior, the prior's weight, and its bounds.
_PRIOR_RATE, _PRIOR_EXPOSURE, _RATE_BOUNDS = 0.05, 20, (0.02, 0.3)
_PRIOR_SHAPE, _STANDARD_DEVIATIONS = 2, 2


def rate_trial_items(demand: Floats, impression_users: Floats, trials: Array) -> Floats:
    """Return an upper confidence bound of each item's response rate, relative to the usual rate.

    The rate has a gamma posterior, and the bound is its mean plus _STANDARD_DEVIATIONS.
    It is 0 once the trial is over: the item has enough demand, enough exposure, or a bound below 1.
    """
    exposure = np.maximum(trials["exposure"], _IMPRESSION_VISIBILITY * impression_users)
    # Demand from before the exposure was counted is taken to have come at the usual rate.
    is_served = trials["exposure"] > 0
    prior_demand = np.where(is_served, trials["prior_demand"], demand * (exposure == 0))
    prior_demand = np.minimum(prior_demand, demand)
    is_open = (demand < _SUFFICIENT_DEMAND) & (exposure < _MAX_EXPOSURE)
    is_pooled = is_served | is_open
    responses = np.minimum(demand - prior_demand, exposure) @ is_pooled
    rate = (responses + _PRIOR_RATE * _PRIOR_EXPOSURE) / (exposure @ is_pooled + _PRIOR_EXPOSURE)
    expected = np.clip(rate, *_RATE_BOUNDS) * exposure + prior_demand + _PRIOR_SHAPE
    shape = demand + _PRIOR_SHAPE
    bound = (shape + _STANDARD_DEVIATIONS * np.sqrt(shape)) / expected
    return np.where(is_open & (bound >= 1), bound, 0).astype(np.float32)
