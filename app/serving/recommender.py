"""Keeps a worker's model and item store in step with the SQL store."""

import logging
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace

from pgcn.errors import Unavailable
from pgcn.model.data.event_types import FeedbackConfig
from pgcn.model.ranking.item_store import ItemFeatureStore
from pgcn.model.ranking.pipeline import Pipeline
from pgcn.model.ranking.requests import ItemList, RecommendationRequest
from pgcn.model.ranking.serving_model import ServingModel
from pgcn.model.ranking.warm_up import warm_up_kernels
from pgcn.model.recipes import load_model
from pgcn.serving.event_window import EventWindow
from pgcn.serving.ranker import Deferred, StoreRanker
from pgcn.serving.snapshot_cache import SnapshotCache
from pgcn.serving.time_budget import TimeBudget
from pgcn.settings import Settings
from pgcn.store import catalog
from pgcn.store.analytics import trials
from pgcn.store.database import Store
from pgcn.store.events import aggregates, rating_scale
from pgcn.store.state import read_state

logger = logging.getLogger(__name__)

# Any event moves every item's share of popularity, so a huge catalog is updated less often.
_POPULARITY_ITEMS_PER_SECOND = 250_000
_MAX_BRIEF_BATCH_SCORES = 2_000_000


class Recommender:
    """Holds the current `ranker`, and replaces it when the model or the items change.

    Args:
        is_serving: Whether to prepare each new ranker, so that no request waits for that.
    """

    def __init__(self, store: Store, settings: Settings, is_serving: bool = True) -> None:
        self._is_serving = is_serving
        self._store = store
        self._seen_types = settings.seen_types
        self._training_config = settings.build_training_config()
        self._cache = SnapshotCache(store, settings.cache_dir)
        self._refresh_lock = threading.Lock()
        self._has_unseen_writes = self._has_writes_to_follow = False
        self._cache_error: str | None = None
        self._event_window: EventWindow | None = None
        self._catalog_revision = self._statistics_revision = 0
        self._next_statistics_time, self._follow_budget = 0.0, TimeBudget()
        self.ranker = self._build_ranker(
            ItemFeatureStore.create_empty(ServingModel(), FeedbackConfig()), True
        )

    @property
    def serving_version(self) -> int | None:
        return self.ranker.model.version

    @property
    def max_rating(self) -> int:
        """The top of the rating scale: `PGCN_MAX_RATING`, or the one inferred from the store."""
        return int(
            self._training_config.max_rating or self.ranker.item_store.feedback_config.max_rating
        )

    def rank_batch(self, requests: Sequence[RecommendationRequest]) -> list[ItemList | Deferred]:
        """See `StoreRanker.rank_batch`."""
        # Until there is a model, popularity is all there is, so it must not lag.
        if self._has_unseen_writes and not self.serving_version:
            self._has_unseen_writes = False
            self.catch_up()
        return self.ranker.rank_batch(requests)

    def is_batch_brief(self, request_count: int) -> bool:
        """Return whether `rank_batch` takes a few milliseconds, and waits for no server or lock."""
        item_store = self.ranker.item_store
        is_small = request_count * item_store.index.size <= _MAX_BRIEF_BATCH_SCORES
        return is_small and self._store.is_embedded and item_store.model.version is not None

    def follow_writes(self) -> None:
        """Apply this worker's events to popularity at once, within a small share of its time."""
        if self._has_writes_to_follow and self._follow_budget.is_available:
            self._has_writes_to_follow, start_time = False, time.monotonic()
            self.catch_up()
            self._follow_budget = self._follow_budget.spend(start_time)

    def note_write(self) -> None:
        self._has_unseen_writes = self._has_writes_to_follow = True

    def check_ready(self) -> None:
        """Raise `Unavailable` unless the store answers and its current model, if any, is loaded."""
        if self.serving_version:
            with self._store.read() as connection:
                read_state(connection)
        else:
            self.refresh()
        if self._cache_error:
            raise Unavailable(self._cache_error)

    def catch_up(self) -> None:
        """Aggregate new events, and then refresh. A store that refuses writes is still read."""
        with suppress(Unavailable):
            aggregates.update_unless_importing(self._store)
        self.refresh()

    def refresh(self) -> None:
        """Load whatever has changed, and swap it in atomically."""
        with self._refresh_lock:
            items = self.ranker.item_store
            model = self._load_current_model(items.model)
            is_new_model = model is not items.model
            catalog_revision, statistics_revision = (
                self._catalog_revision,
                self._statistics_revision,
            )
            with self._store.read() as connection:
                state, window = read_state(connection), self._event_window
                revision = state.revision
                is_current = revision == catalog_revision == statistics_revision
                if is_current and not (is_new_model or (window and window.is_stale(state))):
                    return
                config = FeedbackConfig(
                    self._training_config.event_weights,
                    self._training_config.max_rating or rating_scale.get_max_rating(connection),
                )
                if is_new_model or config != items.feedback_config:
                    items = ItemFeatureStore.create_empty(model, config)
                    catalog_revision = statistics_revision = 0
                    window = EventWindow(model.correction, config) if model.correction else None
                if window and window.is_stale(state):
                    window = copy(
                        window
                    )  # If a later step fails, the old one still matches `ranker`.
                    items = replace(
                        items, event_graph=window.update(connection, state, items.index)
                    )
                is_due = not statistics_revision or time.monotonic() >= self._next_statistics_time
                items = items.apply_updates(
                    catalog.iterate_changed_items(connection, catalog_revision, model),
                    aggregates.iterate_changed_statistics(connection, statistics_revision, config)
                    if is_due
                    else (),
                    trials.iterate_changed_trials(connection, statistics_revision)
                    if is_due
                    else (),
                )
            self.ranker, self._catalog_revision = self._build_ranker(items, is_new_model), revision
            self._event_window = window
            if is_new_model:
                logger.info("Serving %s", f"model {model.version}" if model.version else "no model")
            if is_due:
                self._statistics_revision = revision
                self._next_statistics_time = (
                    time.monotonic() + items.index.size // _POPULARITY_ITEMS_PER_SECOND
                )

    def _build_ranker(self, items: ItemFeatureStore, is_new_model: bool) -> StoreRanker:
        if self._is_serving:
            items.search_space.precompute()
            if is_new_model:
                warm_up_kernels(items)
        return StoreRanker(self._store, Pipeline(items, self._seen_types))

    def _load_current_model(self, loaded: ServingModel) -> ServingModel:
        servable = self._cache.list_servable()
        try:
            if (servable[0][0] if servable else None) != loaded.version:
                opened = self._cache.open_serving()
                loaded = load_model(opened[1], opened[0]) if opened else ServingModel()
            self._cache_error = None
        except OSError as error:
            # The old model keeps serving, and must still get the catalog's changes.
            message = f"cannot keep the model in PGCN_CACHE_DIR: {error}"
            if message != self._cache_error:
                logger.error("%s", message)
            self._cache_error = message
        return loaded
