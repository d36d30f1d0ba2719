"""Everything that the pipeline knows about items, as one immutable version."""

import time
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from threading import Lock
from typing import Any, NamedTuple, Self

import numpy as np
from cachetools import LRUCache

from pgcn.model.arrays import Array, Floats, Ints, Mask, update_rows
from pgcn.model.data.dataset import DAY
from pgcn.model.data.event_types import FeedbackConfig
from pgcn.model.features.decayed_counts import NEVER, DecayedPopularity
from pgcn.model.features.event_graph import EventGraph
from pgcn.model.features.schema import Popularity
from pgcn.model.ranking.attributes import Attributes, Column
from pgcn.model.ranking.catalog import Catalog, CatalogItem, CatalogUpdates
from pgcn.model.ranking.eligibility import EligibleItems
from pgcn.model.ranking.exposure import TRIAL, ItemTrials, rate_trial_items
from pgcn.model.ranking.item_index import ItemIndex
from pgcn.model.ranking.search_space import SearchSpace
from pgcn.model.ranking.serving_model import ServingModel

_MAX_CACHED_RULES, _MAX_CACHED_ROWS = 128, 1 << 22


class ItemStatistics(NamedTuple):
    """What the events say of some items."""

    item_ids: Sequence[str]
    has_events: Mask
    popularity: DecayedPopularity
    impression_users: Floats | None = None  # how many users have an `impression` event on each


@dataclass(frozen=True, eq=False)
class ItemFeatureStore:
    """Arrays by item row, for one model. An update makes a new store that shares what it can."""

    model: ServingModel
    feedback_config: FeedbackConfig
    index: ItemIndex
    catalog: Catalog
    has_events: Mask
    popularity: DecayedPopularity
    search_space: SearchSpace
    event_graph: EventGraph | None = None  # if the model has a correction
    # By row, from the first `apply_updates` on:
    impression_users: Floats = field(default_factory=lambda: np.zeros(0, np.float32))
    trials: Array = field(default_factory=lambda: np.zeros(0, TRIAL))

    @classmethod
    def create_empty(cls, model: ServingModel, feedback_config: FeedbackConfig) -> Self:
        """Create a store of the model's items, in which none has events or may be listed yet."""
        index = ItemIndex(model.snapshot.items)
        popularity = DecayedPopularity.create_empty(index.size)
        catalog = Catalog().apply_updates(CatalogUpdates(), index.size)
        space = SearchSpace(model, index, popularity, model.snapshot.item_vectors[:0])
        return cls(
            model, feedback_config, index, catalog, np.zeros(index.size, bool), popularity, space
        )

    def apply_updates(
        self,
        item_batches: Iterable[Sequence[CatalogItem]],
        statistics: Iterable[ItemStatistics],
        trials: Iterable[ItemTrials] = (),
    ) -> Self:
        """Return a store with changed catalog items, event statistics and trials, in batches."""
        catalog_updates, cold_updates = CatalogUpdates(), []
        for items in item_batches:
            rows = self.index.assign_rows([item.item_id for item in items])
            catalog_updates.add(rows, items)
            cold_updates.append(self._embed_newer_items(rows, items))
        counted = [(self.index.assign_rows(batch.item_ids), batch) for batch in statistics]
        explored = [(self.index.assign_rows(batch.item_ids), batch.totals) for batch in trials]
        index = self.index.extend()

        popularity = self.popularity
        if counted or index is not self.index:
            popularity = popularity.copy_with_size(index.size)
            for rows, batch in counted:
                popularity.assign(rows, batch.popularity)
        has_events = [(rows, batch.has_events) for rows, batch in counted]
        impression_users = [
            (rows, batch.impression_users)
            for rows, batch in counted
            if batch.impression_users is not None
        ]
        space, newer_count = self.search_space, index.size - len(self.model.snapshot.items)
        cold = update_rows(space.cold_embeddings, newer_count, cold_updates, 0)
        if cold is not space.cold_embeddings or popularity is not self.popularity:
            space = SearchSpace(self.model, index, popularity, cold)
        return replace(
            self,
            index=index,
            catalog=self.catalog.apply_updates(catalog_updates, index.size),
            has_events=update_rows(self.has_events, index.size, has_events, False),
            popularity=popularity,
            search_space=space,
            impression_users=update_rows(self.impression_users, index.size, impression_users, 0),
            trials=update_rows(self.trials, index.size, explored, 0),
        )

    def replace_statistics(self, has_events: Mask, popularity: DecayedPopularity) -> Self:
        """Return a store with new statistics of all items, by row. It copies `popularity`."""
        popularity = popularity.copy_with_size(self.index.size)
        space = replace(self.search_space, popularity=popularity)
        return replace(self, has_events=has_events, popularity=popularity, search_space=space)

    @property
    def attributes(self) -> Attributes:
        return self.catalog.attributes

    @cached_property
    def listable(self) -> EligibleItems:
        """The items that may be in a list, once they are released."""
        status = self.catalog.status
        is_listable = (self.has_events | status["is_cataloged"]) & ~status["is_withdrawn"]
        return EligibleItems(np.append(is_listable, False))

    def get_released_items(self, timestamp: int) -> EligibleItems:
        """Return the listable items whose `created_at` has come, by now or by `timestamp`."""
        timestamp = max(timestamp, time.time_ns() // 1000)
        release_times = self._pending_release_times
        if not len(release_times) or release_times[-1] <= timestamp:
            return self.listable
        return self.get_cached(
            ("released", int(release_times.searchsorted(timestamp, "right"))),
            lambda: self.listable.intersect(
                np.flatnonzero(~(self.catalog.dates["created"] > timestamp))
            ),
        )

    @cached_property
    def _pending_release_times(self) -> Floats:
        """Ascending: each `created_at` that was in the future at first use."""
        created = self.catalog.dates["created"]
        return np.sort(created[created > time.time_ns() // 1000])

    @cached_property
    def ages(self) -> Column:
        """Each item's age at timestamp 0, so that one column serves for any timestamp."""
        first_event = np.where(self.popularity.first == NEVER, np.nan, self.popularity.first)
        created, added = self.catalog.dates["created"], self.catalog.dates["added"]
        return Column.from_numbers(
            0 - np.where(np.isnan(created), np.fmin(added, first_event), created)
        )

    def get_cached[Result](self, key: Hashable, compute: Callable[[], Result]) -> Result:
        """Return the result of a rule. `key` holds all that it depends on, beside this store."""
        cache, lock = self._rule_cache
        with lock:
            value: Result | None = cache.get(key)
        if value is None:
            value = compute()
            with lock:
                cache[key] = value
        return value

    @cached_property
    def recency_logits(self) -> Floats:
        """By row: minus the logarithm of the item's position, with the newest item first."""
        ages = np.full(self.index.size, np.inf)
        ages[self.ages.rows] = self.ages.bits.view(np.float64)
        logits = np.empty(self.index.size, np.float32)
        logits[np.lexsort((self.index.hashes, ages))] = -np.log1p(np.arange(self.index.size))
        return logits

    @property
    def demand(self) -> Floats:
        """By row: the weights of the item's events, with each user counted once for each type."""
        return self.popularity.counts[:, Popularity.SHARE_ALL_TIME]

    @cached_property
    def trial_items(self) -> tuple[Ints, Floats]:
        """The rows on trial and their `rate_trial_items`: the highest first, then the newest."""
        bounds = rate_trial_items(self.demand.clip(0), self.impression_users, self.trials)
        rows = np.flatnonzero(bounds)
        rows = rows[np.lexsort((-self.recency_logits[rows], -bounds[rows]))]
        return rows, bounds[rows]

    @cached_property
    def _rule_cache(self) -> tuple[LRUCache[Hashable, Any], Lock]:
        """Evaluated filters and boosts, each as large as the catalog, and the cache's lock."""
        size = min(_MAX_CACHED_RULES, 4 + _MAX_CACHED_ROWS // (1 + self.index.size))
        return LRUCache(size), Lock()

    def get_age_days(self, row: int, timestamp: int) -> float | None:
        """Return an item's `age_days` at `timestamp`, if it has one."""
        return next(((timestamp + age.number) / DAY for age in self.ages.get_values(row)), None)

    def _embed_newer_items(self, rows: Ints, items: Sequence[CatalogItem]) -> tuple[Ints, Floats]:
        """Return rows of the cold embeddings, and their values."""
        trained_count, width = self.model.snapshot.item_vectors.shape
        newer = np.flatnonzero(rows >= trained_count)
        contents = (items[index].extract_content() for index in newer.tolist())
        return rows[newer] - trained_count, self.model.encoder.embed_items(
            contents, len(newer), width
        )
