"""Each item's user count, decayed at several half-lives."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from pgcn.model.arrays import Array, Floats, Ints, sort_by_keys
from pgcn.model.data.dataset import DAY, HOUR, Events
from pgcn.model.data.event_types import FeedbackConfig
from pgcn.model.features.count_entries import NO_ENTRY, CountEntries, compute_count_weights

NEVER = -1
# In the order of the shares in `schema.Popularity`. The store keeps a count for each.
HALF_LIVES = np.array([HOUR, 6 * HOUR, DAY, 3 * DAY, 14 * DAY, 90 * DAY, np.inf])
# An item's events may span this many times what its counts imply, since demand is not steady.
_SPAN_TOLERANCE = 4
PURCHASE_WEIGHT = FeedbackConfig().get_weight("purchase")
_ONE_DAY = HALF_LIVES.tolist().index(DAY)


class DecayedCounts(NamedTuple):
    """Decayed counts, each as of its own timestamp."""

    time: Ints
    counts: Floats  # (entries, half-lives)

    @classmethod
    def from_weights(cls, time: Ints, weights: Array) -> Self:
        """Create one entry for each event, which has not decayed yet."""
        return cls(time, np.broadcast_to(weights[:, None], (len(time), len(HALF_LIVES))))

    def sum_by_group(self, group: Ints, groups: int) -> DecayedCounts:
        """One entry for each group, at the time of its latest."""
        latest = np.full(groups, NEVER)
        np.maximum.at(latest, group, self.time)
        decayed = (self.counts * compute_decay(latest[group] - self.time)).T
        return DecayedCounts(
            latest, np.column_stack([np.bincount(group, each, groups) for each in decayed])
        )

    def take(self, selection: Array | slice) -> DecayedCounts:
        return DecayedCounts(self.time[selection], self.counts[selection])

    def scale(self, factors: Array) -> DecayedCounts:
        return DecayedCounts(self.time, self.counts * factors[:, None])

    def concatenate(self, others: DecayedCounts) -> DecayedCounts:
        return DecayedCounts(
            np.append(self.time, others.time), np.vstack((self.counts, others.counts))
        )


def compute_decay(age: Array) -> Floats:
    """Return the fraction of a count that remains after `age`: (len(age), half-lives)."""
    halvings = np.multiply.outer(age.astype(np.float32), (1 / HALF_LIVES).astype(np.float32))
    remaining: Floats = np.exp2(-np.minimum(halvings, 60))  # Subnormal numbers are slow.
    return remaining


class CountUpdates:
    """What the events of a dataset add to the decayed counts or remove, in order of `time`."""

    def __init__(self, events: Events, feedback_config: FeedbackConfig) -> None:
        entries = CountEntries.from_events(events)
        weights = compute_count_weights(
            feedback_config, events.type_names, events.type[entries.event], entries.grade
        )
        counted = entries.find_counted()
        previous = np.where(np.diff(entries.group, prepend=-1) == 0, np.roll(counted, 1), NO_ENTRY)
        changes = np.flatnonzero(counted != previous)
        changes = changes[events.time[entries.event[changes]].argsort(kind="stable")]
        # A change adds one entry and removes another, each at that entry's own time.
        operands = np.column_stack((counted[changes], previous[changes]))
        change, is_removal = np.nonzero((operands != NO_ENTRY) & (weights != 0)[operands])
        operand, cause = operands[change, is_removal], entries.event[changes[change]]
        self.item, self.time = events.item[cause], events.time[cause]
        self._event_time = events.time[entries.event[operand]]
        signs = np.where(is_removal, -1, 1)
        self._weight = weights[operand] * signs.astype(np.float32)

        keys = entries.grade[operand], events.type[entries.event[operand]], self.item
        count, time_sum = _accumulate_by_keys(keys, signs, signs * self._event_time)
        # While a key has one entry, the sum of its entries' times is that entry's time.
        is_single, was_single = count == 1, count - signs == 1
        self._single_user_time = is_single * time_sum
        self._single_user_time += was_single * (time_sum - signs * self._event_time)
        self._single_user_weight = weights[operand] * is_single - weights[operand] * was_single

    def get_counts(self, start: int, end: int) -> tuple[DecayedCounts, DecayedCounts]:
        """Return the updates to `counts` and to `single_user_counts` of a `DecayedPopularity`."""
        part = slice(start, end)
        return (
            DecayedCounts.from_weights(self._event_time[part], self._weight[part]),
            DecayedCounts.from_weights(
                self._single_user_time[part], self._single_user_weight[part]
            ),
        )


def _accumulate_by_keys(keys: Sequence[Ints], *columns: Ints) -> Iterator[Ints]:
    """Yield each column's running sum over the rows that are equal in all of `keys`."""
    order, starts_group = sort_by_keys(keys)
    group_start = np.flatnonzero(starts_group)[starts_group.cumsum() - 1]
    for column in columns:
        totals, sums = np.append(0, column[order]).cumsum(), np.empty_like(column)
        sums[order] = totals[1:] - totals[group_start]  # An overflow of `totals` cancels here.
        yield sums


@dataclass
class DecayedPopularity:
    """Running totals for each item."""

    first: Ints  # the time of its first event, or NEVER
    last: Ints
    counts: Floats  # as of `last`
    # The part of `counts` from each type and grade of event that only one user sent for the item.
    single_user_counts: Floats

    @classmethod
    def create_empty(cls, items: int) -> Self:
        never, zeros = np.full(items, NEVER), np.zeros((items, len(HALF_LIVES)), np.float32)
        return cls(never, never.copy(), zeros, zeros.copy())

    @classmethod
    def from_events(cls, events: Events, items: int, feedback_config: FeedbackConfig) -> Self:
        popularity, updates = cls.create_empty(items), CountUpdates(events, feedback_config)
        popularity.apply_updates(updates, 0, len(updates.time))
        return popularity

    def apply_updates(self, updates: CountUpdates, start: int, end: int) -> None:
        for first in range(start, end, 1 << 20):
            last = min(end, first + (1 << 20))
            rows, earliest, group = np.unique(updates.item[first:last], True, True)
            groups = np.concatenate((np.arange(len(rows)), group))
            is_new = self.first[rows] == NEVER
            self.first[rows[is_new]] = updates.time[first:last][earliest[is_new]]
            totals, single_user = (
                DecayedCounts(self.last[rows], known[rows])
                .concatenate(added)
                .sum_by_group(groups, len(rows))
                for known, added in zip(
                    (self.counts, self.single_user_counts),
                    updates.get_counts(first, last),
                    strict=True,
                )
            )
            self.last[rows], self.counts[rows] = totals
            decay = compute_decay(totals.time - single_user.time)
            self.single_user_counts[rows] = single_user.counts * decay

    def estimate_first_times(self) -> Ints:
        """Return `first`, bounded so that one backdated event cannot set it.

        Under steady demand, the ratio of the all-time count to a decayed one gives the span of an
        item's events. That ratio is taken without one purchase, however old, and the item is only
        as old as it confirms. An item whose latest day could be one user's may still have the
        median age, so that one recent event cannot make it new either.
        """
        if not (has_events := self.first != NEVER).any():
            return self.first
        counts = self.counts - self.single_user_counts
        decayed, all_time = np.maximum(counts[:, :-1], 1e-3), counts[:, -1:]
        spans = ((all_time - PURCHASE_WEIGHT) / decayed - 1) * (HALF_LIVES[:-1] / np.log(2))
        bound = self.last - _SPAN_TOLERANCE * spans.max(axis=1).clip(0, self.last.clip(0)) - DAY
        is_sparse = counts[:, _ONE_DAY] <= PURCHASE_WEIGHT + 1
        bound[is_sparse] = np.minimum(bound[is_sparse], np.median(self.first[has_events]))
        return np.where(has_events, np.maximum(self.first, bound.astype(np.int64)), NEVER)

    def take(self, rows: Ints) -> DecayedPopularity:
        """Return a copy of `rows`."""
        return DecayedPopularity(*(array[rows] for array in vars(self).values()))

    def assign(self, rows: Ints, other: DecayedPopularity) -> None:
        """Overwrite `rows` with the rows of `other`."""
        for name, array in vars(self).items():
            array[rows] = getattr(other, name)

    def copy_with_size(self, items: int) -> DecayedPopularity:
        """Return a copy that is padded to `items` rows."""
        more = DecayedPopularity.create_empty(items - len(self.last))
        pairs = zip(vars(self).values(), vars(more).values(), strict=True)
        return DecayedPopularity(*map(np.concatenate, pairs))
