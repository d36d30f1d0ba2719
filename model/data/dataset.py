"""The model's input: events as parallel arrays."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pgcn.model.arrays import Array, Floats, Ints, argsort_stable, sort_keys
from pgcn.model.data.contexts import ContextReader, ContextTable
from pgcn.model.data.item_content import ItemContent, ItemFeatures
from pgcn.model.data.vocabulary import LabelEncoder, Vocabulary
from pgcn.model.jit import kernel

SECOND = 1_000_000
HOUR = 3600 * SECOND
DAY = 24 * HOUR

_NO_VALUE = np.array([np.nan], np.float32)


@dataclass(frozen=True)
class Events:
    """Arrays of shape (event_count,). A user's events that share a time are one basket."""

    user: Ints
    item: Ints  # UNKNOWN only at request time, for an item that has no row yet
    time: Ints  # microseconds since 1970
    type: Ints  # an index into `type_names`
    value: Floats  # NaN where the event has none
    type_names: list[str]
    user_count: int
    context: Ints | None = None  # a row of `Dataset.contexts`; None if no event has one

    def __len__(self) -> int:
        return len(self.user)

    @cached_property
    def offsets(self) -> Ints:
        """If the events are sorted by user, user `u` has those in `offsets[u]:offsets[u + 1]`."""
        return self.user.searchsorted(np.arange(self.user_count + 1, dtype=self.user.dtype))

    def take(self, selection: Array | slice) -> Events:
        """Select events by indices, a mask or a slice."""
        columns: list[Array] = [self.user, self.item, self.time, self.type, self.value]
        user, item, time, event_type, value = (column[selection] for column in columns)
        context = None if self.context is None else self.context[selection]
        return Events(
            user, item, time, event_type, value, self.type_names, self.user_count, context
        )

    def argsort_by_user(self) -> Ints:
        """Return the stable order that sorts the events by user and then by time."""
        by_time = self.time.argsort(kind="stable")
        return by_time[argsort_stable(self.user[by_time])]

    def merge(self, other: Events) -> Events:
        """Combine with more events of the same users, sorted by user and time, without context."""
        merged = Events(
            np.concatenate((self.user, other.user), dtype=np.int32),
            np.concatenate((self.item, other.item), dtype=np.int32),
            np.concatenate((self.time, other.time)),
            np.concatenate((self.type, other.type + len(self.type_names)), dtype=np.int32),
            np.concatenate((self.value, other.value)),
            self.type_names + other.type_names,
            self.user_count,
        )
        return merged.take(merged.argsort_by_user())


@kernel
def align_order_times(offsets: Ints, time: Ints, order: Ints) -> Ints:
    """Give each line of an order the time of its first line, which makes the order one basket.

    Args:
        offsets: `Events.offsets` of events that are sorted by user and then by time.
        time: Shape (event_count,).
        order: Shape (event_count,), from `encode_order_ids`.
    """
    aligned, keys = time.copy(), np.empty(len(time), np.int64)
    for user in range(len(offsets) - 1):
        line_count = 0
        for event in range(offsets[user], offsets[user + 1]):
            if order[event]:
                keys[line_count] = np.int64(order[event]) << 32 | event
                line_count += 1
        sort_keys(keys[:line_count])
        for line in range(1, line_count):
            previous, event = keys[line - 1] & 0xFFFFFFFF, keys[line] & 0xFFFFFFFF
            # Some shops reuse their order ids.
            if order[event] == order[previous] and time[event] - time[previous] <= DAY:
                aligned[event] = aligned[previous]
    return aligned


def align_orders(events: Events, order: Ints) -> None:
    """Apply `align_order_times` in place, to events in any order."""
    if len(lines := np.flatnonzero(order)):
        lines = lines[events.take(lines).argsort_by_user()]
        offsets = events.take(lines).offsets
        events.time[lines] = align_order_times(offsets, events.time[lines], order[lines])


@dataclass(frozen=True)
class Dataset:
    """All that a training run reads. The events are in order of arrival."""

    events: Events
    items: Vocabulary  # those with events, and those with content alone
    features: ItemFeatures
    contexts: ContextTable = field(default_factory=ContextTable)

    def attach_contexts(self, read: ContextReader) -> Dataset:
        """Return a copy in which the newest events have their context and user attributes."""
        contexts, rows = ContextTable.from_events(self.events.user, self.events.time, read)
        return replace(self, events=replace(self.events, context=rows), contexts=contexts)


class EventColumns(NamedTuple):
    """A page of events as columns, from the store or a table."""

    user_ids: Sequence[str]
    item_ids: Sequence[str]
    types: Sequence[str]
    times: Sequence[int]
    values: Sequence[float | None]
    order_ids: Sequence[str | None]


def build_dataset(
    pages: Iterable[EventColumns], contents: Iterable[ItemContent]
) -> tuple[Dataset, Vocabulary]:
    """Encode events and item features as arrays.

    Args:
        pages: The events, in order of arrival.
        contents: The content of the catalog's items.

    Returns:
        The dataset and its user ids. Users, items and features are numbered in sorted order.
    """
    users, items, types = LabelEncoder(), LabelEncoder(), LabelEncoder()
    dtypes = (np.int32, np.int32, np.int32, np.int64, np.float32, np.int32)
    columns: list[list[Array]] = [[np.empty(0, dtype)] for dtype in dtypes]
    for page in pages:
        parts = (
            users.number(page.user_ids),
            items.number(page.item_ids),
            types.number(page.types),
            np.array(page.times, np.int64),
            encode_values(page.values),
            encode_order_ids(page.order_ids),
        )
        for column, part in zip(columns, parts, strict=True):
            column.append(part)
    # One at a time, so that each column's parts are freed before the next is joined.
    user, item, type_, time, value, order = (np.concatenate(columns.pop(0)) for _ in dtypes)

    features = ItemFeatures.from_contents(contents, items)
    (user_ids, user_rows), (item_ids, item_rows) = users.in_order(), items.in_order()
    events = Events(user_rows[user], item_rows[item], time, type_, value, list(types), len(users))
    align_orders(events, order)
    dataset = Dataset(events, Vocabulary.from_ids(item_ids), features.renumber_items(item_rows))
    return dataset, Vocabulary.from_ids(user_ids)


def encode_values(values: Sequence[float | None]) -> Floats:
    """Convert to float32, with NaN for None. Values are capped so that none becomes infinite."""
    if values.count(None) == len(values):
        return _NO_VALUE.repeat(len(values))
    return np.minimum(np.array(values, np.float64), 1e30).astype(np.float32)


def encode_order_ids(order_ids: Sequence[str | None]) -> Ints:
    """Hash order ids to positive int32 values, with 0 for None."""
    if not any(order_ids):
        return np.zeros(len(order_ids), np.int32)
    return np.array([hash(name) % 0x7FFFFFFF + 1 if name else 0 for name in order_ids], np.int32)
