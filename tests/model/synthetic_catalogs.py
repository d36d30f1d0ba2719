"""Catalogs to rank, with random vectors and the simplest encoder."""

from dataclasses import replace
from functools import cache

import numpy as np

from pgcn.model.data.contexts import encode_contexts, merge_context
from pgcn.model.data.dataset import DAY
from pgcn.model.data.event_types import FeedbackConfig
from pgcn.model.data.histories import ItemSets, collect_items
from pgcn.model.data.snapshot import Snapshot
from pgcn.model.data.vocabulary import Vocabulary
from pgcn.model.features.decayed_counts import HALF_LIVES, DecayedPopularity
from pgcn.model.features.schema import POPULARITY_WIDTH
from pgcn.model.ranking.ann_index import build_index
from pgcn.model.ranking.catalog import CatalogItem
from pgcn.model.ranking.data_source import HistoryEvent, encode_histories
from pgcn.model.ranking.encoder import Encoder, PairLogits, UserEncoding
from pgcn.model.ranking.item_store import ItemFeatureStore, ItemStatistics
from pgcn.model.ranking.pipeline import Pipeline
from pgcn.model.ranking.requests import RecommendationRequest
from pgcn.model.ranking.serving_model import ServingModel

WIDTH, CATEGORY_COUNT, NEWER_ITEM_COUNT = 32, 11, 7
NOW = 1000 * DAY


class MeanEncoder(Encoder):
    """hᵤ is the mean direction of the recent items. An own item's pair logit depends on its row."""

    scores_newer_items = scores_repeats = True

    def encode(self, users, items):
        histories = users.histories
        vectors = np.zeros((len(users.timestamps), items.width), np.float32)
        for user, start in enumerate(histories.recent_starts):
            recent = histories.item[start : histories.offsets[user + 1]]
            vectors[user, :WIDTH] = items.get_directions(recent).sum(axis=0)
        is_usable = vectors.any(axis=1)
        vectors *= 8 / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-6)
        vectors[:, -POPULARITY_WIDTH:] = self.first_visit_weights
        is_own = np.full(len(histories.item), users.with_repeats)
        pairs = ItemSets(*collect_items(histories.offsets, histories.item, is_own))
        return UserEncoding(
            vectors, is_usable, PairLogits(pairs, (pairs.item % 7 - 3).astype("f4"))
        )


class DictDataSource(dict):
    """Maps user ids to their events, newest first."""

    def read_histories(self, user_ids, limit, index):
        return encode_histories([self.get(user_id, [])[:limit] for user_id in user_ids], index)

    def read_item_events(self, user_id, rows, index):
        item_ids = set(index.get_ids(rows))
        events = [event for event in self.get(user_id, []) if event.item_id in item_ids]
        return encode_histories([events], index)

    def read_seen_items(self, user_id, types, index):
        return index.get_rows([event.item_id for event in self[user_id]])

    def read_contexts(self, user_ids, request_context, fields):
        return encode_contexts(fields, [merge_context(request_context, None)] * len(user_ids))


def build_views(rows):
    return [HistoryEvent(str(row), "view", NOW - age) for age, row in enumerate(rows)]


def build_statistics(rows, counts, time=NOW):
    times = np.full(len(rows), time)
    decayed_counts = np.outer(counts, np.ones(len(HALF_LIVES)))
    popularity = DecayedPopularity(times, times, decayed_counts, np.zeros_like(decayed_counts))
    return ItemStatistics(list(map(str, rows)), np.ones(len(rows), bool), popularity)


@cache
def build_pipeline(count, indexed, has_duplicates=True):
    """Most items have no events. As duplicates, they share the vector of their category."""
    random = np.random.default_rng(count)
    vectors = random.normal(size=(count, 12)) @ random.normal(size=(12, WIDTH))
    cold = np.arange(count // 3, count * has_duplicates)
    vectors[cold] = vectors[cold % CATEGORY_COUNT % count]
    vectors = (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)
    snapshot = Snapshot(Vocabulary.from_ids(map(str, range(count))), vectors, WIDTH, {}, {})
    items = [
        CatalogItem(str(row), categories=[f"c{row % CATEGORY_COUNT}"], listed=row % 13 != 5)
        for row in range(count + NEWER_ITEM_COUNT)
    ]
    sales = random.zipf(1.5, count // 3).clip(max=500)
    statistics = build_statistics(range(count // 3), sales, NOW - DAY)

    def load_snapshot(snapshot):
        store = ItemFeatureStore.create_empty(
            ServingModel(snapshot, MeanEncoder(), 1), FeedbackConfig()
        )
        return Pipeline(store.apply_updates([items], [statistics]))

    pipeline = load_snapshot(snapshot)
    if not indexed:
        return pipeline
    queries = sample_queries(pipeline, 200)
    index = build_index(queries.items, queries.encoding.vectors)
    assert index
    return load_snapshot(replace(snapshot, index=index))


def sample_users(pipeline, count, seed=0):
    """A data source of users with three views each."""
    sold_count = pipeline.item_store.index.size // 3 - NEWER_ITEM_COUNT
    rows = np.random.default_rng(seed).integers(sold_count, size=(count, 3))
    return DictDataSource({f"user-{user}": build_views(viewed) for user, viewed in enumerate(rows)})


def sample_queries(pipeline, count):
    source = sample_users(pipeline, count)
    return pipeline.build_queries(RecommendationRequest(), list(source), source, NOW)


def recommend_ids(pipeline, request, source=None):
    return [item["item_id"] for item in pipeline.recommend([request], source, NOW)[0]["items"]]


def score_all_items(pipeline, request, source):
    """The reference for the search: one matrix product, and the pair logits."""
    queries = pipeline.build_queries(request, [request.user_id or ""], source, NOW)
    scores = queries.items.take(np.arange(len(queries.items))) @ queries.encoding.vectors[0]
    if pair_logits := queries.encoding.pair_logits:
        scores[pair_logits.pairs.item] += pair_logits.logit
    return scores
