"""Requests that compile or load every kernel of a model, so that no real request waits for one."""

import numpy as np

from pgcn.model.data.dataset import Events
from pgcn.model.data.event_types import FeedbackConfig
from pgcn.model.data.vocabulary import Vocabulary
from pgcn.model.ranking.catalog import CatalogItem
from pgcn.model.ranking.data_source import HistoryEvent, encode_histories
from pgcn.model.ranking.item_store import ItemFeatureStore
from pgcn.model.ranking.memory_source import MemoryDataSource, UserHistories
from pgcn.model.ranking.pipeline import Pipeline
from pgcn.model.ranking.requests import RecommendationRequest
from pgcn.model.ranking.scorer import compute_probability


def warm_up_kernels(store: ItemFeatureStore) -> None:
    """Rank a few lists for a made-up user, on `store` or, if it is empty, on made-up items."""
    if store.listable.size < 2:
        store = ItemFeatureStore.create_empty(store.model, FeedbackConfig())
        store = store.apply_updates([[CatalogItem("a"), CatalogItem("b")]], [])
    rows = store.listable.rows
    item_ids = store.index.get_ids(
        rows[np.argsort(~store.search_space.has_direction[rows], kind="stable")[:2]]
    )
    liked, disliked = item_ids
    history = [HistoryEvent(disliked, "dislike", 2), HistoryEvent(liked, "purchase", 1, 1, "order")]
    events: Events = encode_histories([history], store.index)
    events.item[:] = range(len(item_ids))
    histories = UserHistories(events, Vocabulary.from_ids(item_ids))
    source = MemoryDataSource.from_ranges(histories, events.offsets[:-1], events.offsets[1:])
    options: list[RecommendationRequest] = [
        RecommendationRequest(explain=True, exclude_seen=False, history=[liked]),
        RecommendationRequest(candidates=item_ids, exclude_seen=False),
        RecommendationRequest(basket=[liked]),
        RecommendationRequest(buy_again=True),
        RecommendationRequest(similar_to=liked),
        RecommendationRequest(by_popularity=True),
        RecommendationRequest(novelty=1.0, rotation=1.0, explore=1, min_score=0.0),
    ]
    compute_probability(0.0)  # as an audience calls it
    Pipeline(store).recommend([request._replace(user_id="0") for request in options], source, 3)
