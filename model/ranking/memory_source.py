"""The data source of evaluation, training and the library: a dataset in memory."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from pgcn.model.arrays import Floats, Ints, Mask, concatenate_ranges
from pgcn.model.data.contexts import ContextTable, ContextValues, encode_contexts, merge_context
from pgcn.model.data.dataset import Dataset, Events
from pgcn.model.data.event_types import EventCategory, FeedbackConfig, get_category
from pgcn.model.data.vocabulary import UNKNOWN, Vocabulary
from pgcn.model.features.decayed_counts import DecayedPopularity
from pgcn.model.features.event_graph import END_OF_TIME, build_event_graph, select_newest_events
from pgcn.model.ranking.catalog import CatalogItem
from pgcn.model.ranking.exclusions import has_seen_type
from pgcn.model.ranking.exposure import ImpressionLog, Impressions
from pgcn.model.ranking.item_index import ItemIndex
from pgcn.model.ranking.item_store import ItemFeatureStore, ItemStatistics
from pgcn.model.ranking.requests import RecommendationRequest
from pgcn.model.ranking.serving_model import ServingModel


@dataclass(frozen=True)
class UserHistories:
    """A dataset's events without the impressions, sorted by user and time."""

    events: Events
    items: Vocabulary
    contexts: ContextTable = field(default_factory=ContextTable)

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> Self:
        categories = np.array(list(map(get_category, dataset.events.type_names)), np.int8)
        events = dataset.events.take((categories != EventCategory.IMPRESSION)[dataset.events.type])
        return cls(events.take(events.argsort_by_user()), dataset.items, dataset.contexts)

    @property
    def starts(self) -> Ints:
        """User `u` has the events `starts[u]:starts[u + 1]`."""
        return self.events.offsets

    @cached_property
    def item_ids(self) -> list[str]:
        return self.items.get_ids()


@dataclass(frozen=True)
class MemoryDataSource:
    """Each user is a range of `histories`, which need not reach their last event."""

    histories: UserHistories
    user_ids: Vocabulary
    starts: Ints  # (user_count,)
    ends: Ints
    vectors: Floats | None = None  # a row for each user; zeros for one who has none
    item_titles: Mapping[str, str] = field(default_factory=dict)
    catalog_items: Mapping[str, CatalogItem] = field(default_factory=dict)  # for `fields`
    user_attributes: Mapping[str, ContextValues] = field(default_factory=dict)
    impressions: ImpressionLog = field(default_factory=ImpressionLog)
    has_targets: bool = False  # Each range takes the context of the user's event that follows it.

    @classmethod
    def from_ranges(cls, histories: UserHistories, starts: Ints, ends: Ints) -> Self:
        """Create a source in which range `n` has the user id `str(n)`."""
        user_ids = Vocabulary.from_ids(map(str, range(len(starts))))
        return cls(histories, user_ids, starts, ends, has_targets=True)

    def read_histories(self, user_ids: Sequence[str], limit: int, index: ItemIndex) -> Events:
        users = self.user_ids.get_rows(user_ids)
        ends = self.ends[users]
        lengths = np.minimum(ends - self.starts[users], limit) * (users != UNKNOWN)
        source, selected = self.histories.events, concatenate_ranges(ends - lengths, lengths)
        return Events(
            np.arange(len(users), dtype=np.int32).repeat(lengths),
            index.map_vocabulary(self.histories.items)[source.item[selected]],
            source.time[selected],
            source.type[selected],
            source.value[selected],
            source.type_names,
            len(users),
        )

    def read_item_events(self, user_id: str, rows: Ints, index: ItemIndex) -> Events:
        events = self.read_histories([user_id], len(self.histories.events), index)
        return events.take(np.isin(events.item, rows))

    def read_seen_items(self, user_id: str, types: Collection[str], index: ItemIndex) -> Ints:
        events = self.read_histories([user_id], len(self.histories.events), index)
        return events.item[has_seen_type(events, types)]

    def read_impressions(
        self, user_ids: Sequence[str], request: RecommendationRequest, timestamp: int
    ) -> Impressions:
        return self.impressions.select(user_ids, timestamp)

    def read_user_vectors(self, user_ids: Sequence[str]) -> Mapping[str, Floats]:
        if self.vectors is None:
            return {}
        users = zip(user_ids, self.user_ids.get_rows(user_ids).tolist(), strict=True)
        return {
            user_id: self.vectors[user]
            for user_id, user in users
            if user != UNKNOWN and self.vectors[user].any()
        }

    def read_contexts(
        self, user_ids: Sequence[str], request_context: ContextValues | None, fields: Sequence[str]
    ) -> Ints:
        events = self.histories.events
        if not self.has_targets or events.context is None:
            attributes = self.read_user_attributes(user_ids)
            return encode_contexts(fields, [merge_context(request_context, a) for a in attributes])
        users = self.user_ids.get_rows(user_ids)
        starts, ends, rows = self.starts[users], self.ends[users], np.zeros(len(users), np.int32)
        found = np.flatnonzero((users != UNKNOWN) & (ends < len(events)))
        found = found[events.user[starts[found]] == events.user[ends[found]]]
        rows[found] = events.context[ends[found]]
        return self.histories.contexts.get_values(rows, fields)

    def read_user_attributes(self, user_ids: Sequence[str]) -> Sequence[ContextValues]:
        return [self.user_attributes.get(user_id, {}) for user_id in user_ids]

    def get_user_keys(self, user_ids: Sequence[str]) -> Ints:
        users, keys = self.user_ids.get_rows(user_ids), np.full(len(user_ids), UNKNOWN)
        has_events = (users != UNKNOWN) & (self.ends[users] > self.starts[users])
        keys[has_events] = self.histories.events.user[self.starts[users[has_events]]]
        return keys

    def read_titles(self, item_ids: Sequence[str]) -> Mapping[str, str]:
        return self.item_titles

    def read_catalog_items(self, item_ids: Sequence[str]) -> Mapping[str, CatalogItem]:
        return self.catalog_items


def build_item_store(
    model: ServingModel,
    dataset: Dataset,
    feedback_config: FeedbackConfig,
    catalog_items: Sequence[CatalogItem] = (),
    every_item: bool = False,
) -> ItemFeatureStore:
    """Build the item store that the service would have, with these events and this catalog.

    Args:
        every_item: Whether the dataset's items with no events may be listed too.
    """
    item_count = len(dataset.items)
    has_events: Mask = np.bincount(dataset.events.item, minlength=item_count) >= 1 - every_item
    popularity = DecayedPopularity.from_events(dataset.events, item_count, feedback_config)
    statistics = ItemStatistics(dataset.items.get_ids(), has_events, popularity)
    store = ItemFeatureStore.create_empty(model, feedback_config)
    store = store.apply_updates([catalog_items], [statistics])
    return add_event_graph(store, dataset.events, dataset.items, dataset.contexts)


def add_event_graph(
    store: ItemFeatureStore,
    events: Events,
    items: Vocabulary,
    contexts: ContextTable,
    replay_start: int | None = None,
) -> ItemFeatureStore:
    """Return `store` with the graph of the newest `events`, if its model has a correction.

    Args:
        items: What the rows of `events` refer to.
        replay_start: The first timestamp of a replay, in which no query reads its own future.
    """
    if not (correction := store.model.correction):
        return store
    events = select_newest_events(events, END_OF_TIME if replay_start is None else replay_start)
    graph = build_event_graph(
        replace(events, item=store.index.map_vocabulary(items)[events.item]),
        np.arange(events.user_count),
        store.feedback_config,
        contexts,
        correction.fields,
        is_replay=replay_start is not None,
    )
    return replace(store, event_graph=graph)
