"""An item's audience: the users whose own lists give it the highest score."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import batched, compress
from math import isnan
from typing import TypedDict

import numpy as np

from pgcn.model.arrays import Floats, Ints
from pgcn.model.data.dataset import Events
from pgcn.model.data.event_types import EventCategory
from pgcn.model.data.feedback import compute_feedback
from pgcn.model.data.histories import Histories
from pgcn.model.data.vocabulary import UNKNOWN
from pgcn.model.ranking.data_source import DataSource
from pgcn.model.ranking.encoder import EncoderInput, UserEncoding
from pgcn.model.ranking.item_store import ItemFeatureStore
from pgcn.model.ranking.pipeline import Pipeline
from pgcn.model.ranking.query_vectors import encode_item, encode_users
from pgcn.model.ranking.requests import RecommendationRequest
from pgcn.model.ranking.scorer import compute_probability, score_items

_NEIGHBOR_COUNT, _SEED_ITEM_COUNT = 6000, 3000
_USERS_PER_BLOCK = 64


class ScoredUser(TypedDict):
    user_id: str
    score: float


def can_score_item(store: ItemFeatureStore, item_id: str) -> bool:
    """Return whether the model gives this item a score."""
    [row] = store.index.get_rows([item_id])
    return bool(row != UNKNOWN and store.search_space.is_scorable[row])


def rank_users(
    pipeline: Pipeline,
    open_data_source: Callable[[], AbstractContextManager[DataSource]],
    item_id: str,
    user_ids: Sequence[str],
    with_buyers: bool,
    timestamp: int,
) -> Iterator[ScoredUser]:
    """Yield `user_ids` by falling score, without those who dislike the item.

    Args:
        open_data_source: Called for each block of users, so that no connection is held long.
        with_buyers: Whether to include those who have bought the item, however long ago.
    """
    scored: list[tuple[float, str]] = []
    for block in batched(user_ids, _USERS_PER_BLOCK, strict=False):
        with open_data_source() as source:
            scores = score_users(pipeline, source, item_id, block, timestamp).tolist()
        scored += [
            (-score, user_id)
            for score, user_id in zip(scores, block, strict=True)
            if not isnan(score)
        ]

    store, rows = pipeline.item_store, pipeline.item_store.index.get_rows([item_id])
    for best in batched(sorted(scored), _USERS_PER_BLOCK, strict=False):
        with open_data_source() as source:
            events = [source.read_item_events(user_id, rows, store.index) for _, user_id in best]
        for negated, user_id in compress(
            best, (_is_in_audience(store, each, with_buyers) for each in events)
        ):
            yield ScoredUser(user_id=user_id, score=-negated)


def score_users(
    pipeline: Pipeline, source: DataSource, item_id: str, user_ids: Sequence[str], timestamp: int
) -> Floats:
    """Return the item's score in each user's list, or NaN where that list is of popular items."""
    queries = pipeline.build_queries(
        RecommendationRequest(exclude_seen=False), user_ids, source, timestamp
    )
    return _score_item(pipeline.item_store, queries.encoding, item_id)


def find_seed_items(store: ItemFeatureStore, item_id: str, timestamp: int) -> dict[str, float]:
    """Return the items that lead to this one most, with its score after one view of each."""
    similarity = encode_item(store, item_id, 1)
    items = store.search_space.unit_vectors
    cosines = items.multiply(similarity.vectors)[0] if similarity else np.zeros(len(items))
    neighbors: Ints = np.argsort(-cosines)[:_NEIGHBOR_COUNT].astype(np.int32)
    count, times = len(neighbors), np.full(len(neighbors), timestamp)
    views = Histories(
        np.arange(count + 1), np.arange(count), neighbors, times, np.ones(count, np.float32)
    )
    encoding = encode_users(store, EncoderInput(views, times, is_basket=False, with_repeats=True))
    scores = np.nan_to_num(_score_item(store, encoding, item_id))
    best = np.argsort(-scores)[:_SEED_ITEM_COUNT]
    return dict(zip(store.index.get_ids(neighbors[best]), scores[best].tolist(), strict=True))


def _score_item(store: ItemFeatureStore, encoding: UserEncoding, item_id: str) -> Floats:
    users = np.arange(len(encoding.vectors))
    rows = store.index.get_rows([item_id]).repeat(len(users))
    logits = score_items(encoding, store.search_space.vectors, users, rows)
    return np.where(encoding.is_usable, list(map(compute_probability, logits.tolist())), np.nan)


def _is_in_audience(store: ItemFeatureStore, events: Events, with_buyers: bool) -> bool:
    if not len(events):
        return True
    feedback = compute_feedback(events, store.feedback_config)
    return not feedback.disliked.any() and (
        with_buyers or EventCategory.PURCHASE not in feedback.category
    )
