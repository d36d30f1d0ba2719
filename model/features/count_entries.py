"""Which of a user's events on an item count toward its popularity. The store uses this rule too.

A user's events on one item fall into groups: one for each canonical type together with its undo,
and one for all unknown types. In each group only the latest event that is not undone counts, so
one user's weight on an item is bounded whatever they send.
"""

from typing import NamedTuple, Self

import numpy as np

from pgcn.model.arrays import Array, Floats, Ints, Mask, sort_by_keys
from pgcn.model.data.dataset import Events
from pgcn.model.data.event_types import (
    EventCategory,
    FeedbackConfig,
    get_canonical_type,
    get_category,
    get_undone_type,
    is_known_type,
)
from pgcn.model.data.vocabulary import LabelEncoder

NO_ENTRY = -1
# Undos are resolved among this many of a group's latest events, which bounds what the store reads.
UNDO_WINDOW = 16
# The counts do not depend on the settings, so an event of an unknown type has two entries. The
# one with this grade is in the group of all unknown types. The other is in a group of that type
# alone, and is used instead if `event_weights` names the type.
UNKNOWN_TYPE_GRADE = 255


class CountEntries(NamedTuple):
    """Arrays of shape (entry_count,), sorted by group and then by time."""

    event: Ints  # an index into the events
    group: Ints  # ascending
    grade: Ints
    is_undo: Mask
    value: Floats

    @classmethod
    def from_events(cls, events: Events) -> Self:
        """Group `events`, which must be in order of arrival."""
        names = events.type_names
        is_undo = np.array([bool(get_undone_type(name)) for name in names], bool)[events.type]
        is_unknown = np.array([not is_known_type(name) for name in names], bool)[events.type]
        type_groups = LabelEncoder().number(
            [get_undone_type(name) or get_canonical_type(name) for name in names]
        )
        # Of simultaneous events, an undo comes last.
        event = (2 * events.time + is_undo).argsort(kind="stable")
        event = np.append(event, event[is_unknown[event]])
        grade, type_group = compute_grades(events)[event], type_groups[events.type[event]]
        grade[len(events) :], type_group[len(events) :] = UNKNOWN_TYPE_GRADE, len(names)

        order, starts_group = sort_by_keys((type_group, events.item[event], events.user[event]))
        event = event[order]
        return cls(event, starts_group.cumsum(), grade[order], is_undo[event], events.value[event])

    def take(self, selection: Array) -> CountEntries:
        columns: list[Array] = list(self)
        return CountEntries(*(column[selection] for column in columns))

    def find_counted(self) -> Ints:
        """Return, for each entry, the entry that counts for its group from then on, or NO_ENTRY."""
        counted = np.arange(len(self.event))
        if len(undos := np.flatnonzero(self.is_undo)):
            counted[undos] = self._resolve_undos(undos)
        return counted

    def compute_counted_mask(self) -> Mask:
        """Return whether each entry counts after the last entry of its group."""
        counted = self.find_counted()[np.diff(self.group, append=-1) != 0]
        is_counted = np.zeros(len(self.event), bool)
        is_counted[counted[counted != NO_ENTRY]] = True
        return is_counted

    def _resolve_undos(self, undos: Ints) -> Ints:
        """Replay the window that ends at each of `undos`, and return its latest remaining entry.

        As in `feedback`, an undo cancels the latest remaining event, or reduces its quantity.
        """
        max_lag = undos - self.group.searchsorted(self.group[undos])
        # A stack for each window. Level 0 is a sentinel, and an entry is stored as its lag.
        depth = np.zeros(len(undos), np.int8)
        lags = np.zeros((len(undos), UNDO_WINDOW), np.int8)
        quantities = np.zeros((len(undos), UNDO_WINDOW), np.float32)
        for lag in reversed(range(UNDO_WINDOW)):
            windows = np.flatnonzero(max_lag >= lag)
            is_undo, value = self.is_undo[undos[windows] - lag], self.value[undos[windows] - lag]
            pushed, popped = windows[~is_undo], windows[is_undo]
            depth[pushed] += 1
            lags[pushed, depth[pushed]] = lag
            quantities[pushed, depth[pushed]] = np.nan_to_num(value[~is_undo], nan=1)
            quantities[popped, depth[popped]] -= value[is_undo]
            is_canceled = ~(quantities[popped, depth[popped]] > 0)  # NaN cancels any quantity.
            depth[popped] -= is_canceled & (depth[popped] > 0)
        return np.where(depth > 0, undos - lags[np.arange(len(undos)), depth], NO_ENTRY)


def compute_count_weights(
    config: FeedbackConfig, type_names: list[str], types: Ints, grades: Ints
) -> Floats:
    """Return the weight of a counted entry of each type and grade. `types` index `type_names`."""
    weights = np.array([config.get_weight(name) for name in type_names], np.float32)
    is_unknown = np.array(
        [not is_known_type(name) and name not in config.weights for name in type_names], bool
    )
    is_used = is_unknown[types] == (grades == UNKNOWN_TYPE_GRADE)
    used_weights: Floats = weights[types] * (
        is_used & ~config.is_low_rating(compute_ratings(grades))
    )
    return used_weights


def compute_grades(events: Events) -> Ints:
    """Return the grade of each rating event. Any other event has grade 0."""
    categories = np.array([get_category(name) for name in events.type_names], np.int8)
    rated = np.flatnonzero((categories == EventCategory.RATING)[events.type])
    grades = np.zeros(len(events), np.int16)
    grades[rated] = grade_ratings(events.value[rated])
    return grades


def grade_ratings(ratings: Floats) -> Ints:
    """Bucket ratings by half stars, from grade 1. NaN has grade 0."""
    grades: Floats = np.nan_to_num(1 + np.floor(2 * np.minimum(ratings, 100)))
    return grades.astype(np.int16)


def compute_ratings(grades: Array) -> Floats:
    """Return the lowest rating of each grade, or NaN for a grade that is not a rating's."""
    return np.where((grades > 0) & (grades != UNKNOWN_TYPE_GRADE), (grades - 1) / 2, np.nan)


def compute_max_grades(events: Events) -> Ints:
    """Return the grade of each user's highest rating, or 0: (user_count,)."""
    max_grades = np.zeros(events.user_count, np.int16)
    np.maximum.at(max_grades, events.user, compute_grades(events))
    return max_grades
