"""Where the pipeline reads what it does not hold in memory: a SQL store, or a dataset."""

from collections.abc import Collection, Mapping, Sequence
from itertools import chain
from typing import NamedTuple, Protocol

import numpy as np

from pgcn.model.arrays import Floats, Ints
from pgcn.model.data.contexts import ContextValues
from pgcn.model.data.dataset import Events, align_order_times, encode_order_ids, encode_values
from pgcn.model.data.vocabulary import LabelEncoder
from pgcn.model.ranking.catalog import CatalogItem
from pgcn.model.ranking.exposure import Impressions
from pgcn.model.ranking.item_index import ItemIndex
from pgcn.model.ranking.requests import RecommendationRequest


class DataSource(Protocol):
    """Events are sorted by user and time, have the rows of `index`, and omit impressions."""

    def read_histories(self, user_ids: Sequence[str], limit: int, index: ItemIndex) -> Events:
        """Read the last `limit` events of each user. User `n` is `user_ids[n]`."""

    def read_item_events(self, user_id: str, rows: Ints, index: ItemIndex) -> Events:
        """Read at least the user's last event of each type on each of these items."""

    def read_seen_items(self, user_id: str, types: Collection[str], index: ItemIndex) -> Ints:
        """Read the rows of the items with an event of these canonical types, or of any if none."""

    def read_impressions(
        self, user_ids: Sequence[str], request: RecommendationRequest, timestamp: int
    ) -> Impressions:
        """Read what the users were shown in the ROTATION_WINDOW before the list's first page."""

    def read_user_vectors(self, user_ids: Sequence[str]) -> Mapping[str, Floats]:
        """Read the trained hᵤ of those users who have one."""

    def read_contexts(
        self, user_ids: Sequence[str], request_context: ContextValues | None, fields: Sequence[str]
    ) -> Ints:
        """Encode the request's context with each user's attributes, as `encode_contexts` does."""

    def read_user_attributes(self, user_ids: Sequence[str]) -> Sequence[ContextValues]:
        """Read the attributes of each user, which are empty if there are none."""

    def get_user_keys(self, user_ids: Sequence[str]) -> Ints:
        """Return the int64 key under which the `EventGraph` may have each user."""

    def read_titles(self, item_ids: Sequence[str]) -> Mapping[str, str]: ...

    def read_catalog_items(self, item_ids: Sequence[str]) -> Mapping[str, CatalogItem]: ...


class HistoryEvent(NamedTuple):
    """Any sequence of these fields will do."""

    item_id: str
    type: str
    time: int
    value: float | None = None
    order_id: str | None = None


History = Sequence[HistoryEvent]  # newest first


def encode_histories(histories: Sequence[History], index: ItemIndex) -> Events:
    """Convert rows of events to the arrays that a `DataSource` returns."""
    rows = list(chain.from_iterable(map(reversed, histories)))
    item_ids, types, times, values, order_ids = zip(*rows, strict=True) if rows else ((),) * 5
    type_encoder = LabelEncoder()
    events = Events(
        np.arange(len(histories), dtype=np.int32).repeat([len(history) for history in histories]),
        index.get_rows(item_ids),
        np.array(times, np.int64),
        type_encoder.number(types),
        encode_values(values),
        list(type_encoder),
        len(histories),
    )
    if any(order_ids):
        aligned = align_order_times(events.offsets, events.time, encode_order_ids(order_ids))
        if not np.array_equal(aligned, events.time):
            events.time[:] = aligned
            return events.take(events.argsort_by_user())
    return events
