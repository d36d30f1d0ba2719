"""The scorer's training examples: validation queries, run through the serving pipeline."""

from dataclasses import replace

import numpy as np

from pgcn.model.arrays import Floats, Ints, Mask, find_sorted, is_in_sorted, pack_pairs
from pgcn.model.data.baskets import Baskets
from pgcn.model.data.dataset import Events
from pgcn.model.data.sequences import Sequences
from pgcn.model.data.snapshot import Snapshot
from pgcn.model.data.vocabulary import UNKNOWN
from pgcn.model.evaluation.queries import TestQueries
from pgcn.model.evaluation.validation import ValidationSplit
from pgcn.model.features.decayed_counts import NEVER
from pgcn.model.features.schema import (
    CANDIDATE_WIDTH,
    POPULARITY_WIDTH,
    Affinity,
    Dislike,
    Item,
    Pair,
    Popularity,
    get_columns,
)
from pgcn.model.ranking.item_store import ItemFeatureStore
from pgcn.model.ranking.memory_source import MemoryDataSource, UserHistories
from pgcn.model.ranking.pipeline import Pipeline, rank_queries
from pgcn.model.ranking.queries import QueryBatch
from pgcn.model.ranking.query_vectors import compute_dislike_directions
from pgcn.model.ranking.requests import RecommendationRequest
from pgcn.model.ranking.serving_model import ServingModel
from pgcn.model.recipes.live.encoder import LiveEncoder, UserFeatures
from pgcn.model.recipes.live.gating_fit import RankingExamples
from pgcn.model.recipes.live.user_layer import WIDTH

# How many candidates of each kind an example has. All but the last represent only themselves.
_TARGET_COUNT, _TOP_COUNT, _PAIR_COUNT, _POPULAR_COUNT, _SAMPLE_COUNT = 32, 64, 96, 24, 96
_MAX_SCORES_PER_BLOCK = 1 << 23
_MAX_BASKET_EXAMPLES = 1000
# The sums of these features choose the pair items, and the popular and the sampled items.
_PAIR_STRENGTH = [Pair.FREQUENCY_MEDIUM, Pair.FREQUENCY_LONG, Pair.COOCCURRENCE_SUM]
_RECENT_POPULARITY = [Popularity.SHARE_1_HOUR, Popularity.SHARE_1_DAY, Popularity.SHARE_14_DAYS]


def build_examples(
    split: ValidationSplit, snapshot: Snapshot, random: np.random.Generator
) -> RankingExamples:
    """Return an example for each validation query, in order, and then some baskets to complete."""
    builder, queries = ExampleBuilder(split, snapshot, random), split.queries
    size = int(np.clip(_MAX_SCORES_PER_BLOCK // len(snapshot.items), 8, 128))
    blocks = [queries.take(slice(start, start + size)) for start in range(0, len(queries), size)]
    basket_share = min(1, _MAX_BASKET_EXAMPLES / (1 + (queries.target_end - queries.end > 1).sum()))
    users, baskets = zip(
        *(builder.build_block(block, basket_share) for block in blocks), strict=True
    )
    return RankingExamples(*map(np.concatenate, zip(*users, *baskets, strict=True)))


def compute_candidate_features(queries: QueryBatch, rows: Ints, popularity: Floats) -> Floats:
    """Return the terms whose gated sum is the served logit.

    Args:
        rows: The candidates of each query: (query_count, candidate_count).
        popularity: Their `Popularity` features: (query_count, candidate_count, POPULARITY_WIDTH).

    Returns:
        An array of shape (query_count, candidate_count, CANDIDATE_WIDTH).
    """
    users: UserFeatures = queries.encoding.features
    learned = queries.items.trained[rows]
    features = np.zeros((*rows.shape, CANDIDATE_WIDTH), np.float32)
    features[..., get_columns(Affinity)] = learned[..., :WIDTH] @ users.embeddings.transpose(
        0, 2, 1
    )
    features[..., get_columns(Item)] = learned[..., WIDTH:]
    features[..., get_columns(Popularity)] = popularity
    if users.pairs and users.pair_features is not None:
        pair = find_sorted(pack_pairs(users.pairs.user, users.pairs.item), _pack_rows(rows))
        is_pair = pair < len(users.pair_features)
        features[is_pair, get_columns(Pair)] = users.pair_features[pair[is_pair]]
    if queries.feedback.disliked.any():
        store = queries.context.item_store
        disliked = compute_dislike_directions(store, queries.events, queries.feedback)
        features[..., get_columns(Dislike)] = -learned[..., :WIDTH] @ disliked.transpose(0, 2, 1)
    return features


class ExampleBuilder:
    """Builds examples in order of time, with popularity as it was at each query."""

    def __init__(
        self, split: ValidationSplit, snapshot: Snapshot, random: np.random.Generator
    ) -> None:
        self._split, self._random, self._replay = split, random, split.replay_popularity()
        item_count = len(snapshot.items)
        self._is_cataloged = split.dataset.features.mask_items(item_count)
        model = ServingModel(snapshot, LiveEncoder(snapshot))
        self._store = ItemFeatureStore.create_empty(model, split.feedback_config)
        self._update_item_store()

    def build_block(
        self, block: TestQueries, basket_share: float
    ) -> tuple[RankingExamples, RankingExamples]:
        """Return the examples of users' next baskets, and those of baskets to complete."""
        count, targets = len(block), Baskets.from_sequences(block.get_targets()).basket_items
        is_split, given, remaining = self._split_baskets(targets, basket_share)
        histories = MemoryDataSource.from_ranges(block.timeline, block.start, block.end)
        pipeline, user_ids = Pipeline(self._store), list(map(str, range(count)))
        request = RecommendationRequest(k=_TOP_COUNT, exclude_seen=False)
        users = pipeline.build_queries(request, user_ids, histories, block.time)
        request, source = request._replace(stored_basket=True), self._build_basket_source(given)
        baskets = pipeline.build_queries(request, user_ids, source, block.time)

        sampled = np.zeros((count, _POPULAR_COUNT + _SAMPLE_COUNT), np.int64)
        user_rows = np.hstack((self._find_hard_candidates(users, targets), sampled))
        basket_rows = np.hstack((self._find_hard_candidates(baskets, remaining), sampled))
        popularity = np.zeros((2, *user_rows.shape, POPULARITY_WIDTH), np.float32)
        inverse_probabilities = np.zeros((count, _SAMPLE_COUNT))
        for start in range(0, count, self._split.queries_per_update):
            part = slice(start, start + self._split.queries_per_update)
            if self._split.is_temporal:
                self._replay.advance_to(block.time[start])
                self._update_item_store()
            sampled[part], inverse_probabilities[part] = self._sample_items(len(sampled[part]))
            for rows, features in zip((user_rows, basket_rows), popularity, strict=True):
                rows[part, -sampled.shape[1] :] = sampled[part]
                rows[part][~self._store.listable.mask[rows[part]]] = UNKNOWN
                features[part] = self._store.search_space.vectors.popularity[rows[part]]

        basket_rows[_contains_items(given, basket_rows)] = UNKNOWN
        return (
            _label_candidates(users, targets, user_rows, popularity[0], inverse_probabilities),
            _label_candidates(
                baskets, remaining, basket_rows, popularity[1], inverse_probabilities
            ).take(is_split),
        )

    def _update_item_store(self) -> None:
        popularity = self._replay.popularity
        is_listable = self._is_cataloged | (popularity.last != NEVER)
        self._store = self._store.replace_statistics(is_listable, popularity)

    def _split_baskets(self, targets: Sequences, share: float) -> tuple[Mask, Sequences, Sequences]:
        """Split a `share` of the baskets into given items, one or half of them, and the rest."""
        draw, is_half = self._random.random((2, targets.user_count))
        is_split = (targets.lengths > 1) & (draw < share)
        items = targets.take(is_split[targets.user])
        items = items.take(np.argsort(items.user + self._random.random(len(items))))
        is_given = items.ages() < np.where(is_half < 0.5, items.lengths // 2, 1)[items.user]
        return is_split, items.take(is_given), items.take(~is_given)

    def _build_basket_source(self, given: Sequences) -> MemoryDataSource:
        types, values = np.zeros(len(given), np.int32), np.full(len(given), np.nan, np.float32)
        events = Events(
            given.user, given.item, given.time, types, values, ["cart"], given.user_count
        )
        histories = UserHistories(events, self._split.dataset.items)
        return MemoryDataSource.from_ranges(histories, given.starts[:-1], given.starts[1:])

    def _find_hard_candidates(self, queries: QueryBatch, targets: Sequences) -> Ints:
        """Return the targets, the top of the served list, and the strongest pair items, padded."""
        count, users = len(queries), queries.encoding.features
        # Pair items have their own quota, so the list is ranked without them.
        encoding = queries.encoding._replace(pair_logits=None)
        listed = rank_queries(replace(queries, encoding=encoding, excluded=users.pairs)).listed
        strength = users.pair_features[:, _PAIR_STRENGTH].sum(axis=1)
        return np.hstack(
            (
                _pad_top_items(
                    targets.user,
                    targets.item,
                    self._random.random(len(targets)),
                    count,
                    _TARGET_COUNT,
                ),
                _pad_top_items(listed.query, listed.row, listed.logit, count, _TOP_COUNT),
                _pad_top_items(users.pairs.user, users.pairs.item, strength, count, _PAIR_COUNT),
            )
        )

    def _sample_items(self, count: int) -> tuple[Ints, Floats]:
        """For `count` queries: popular and sampled rows, and each sampled row's 1 / probability."""
        features, is_listable = self._store.search_space.vectors.popularity, self._store.has_events
        recent = np.where(
            is_listable, sum(features[:, column] for column in _RECENT_POPULARITY), -np.inf
        )
        top = np.argpartition(recent, -min(_POPULAR_COUNT, len(recent)))[-_POPULAR_COUNT:]
        odds = np.exp(recent / 4, dtype=np.float64)
        totals = odds.cumsum() + 1e-300
        quantiles = (
            np.arange(_SAMPLE_COUNT) + self._random.random((count, _SAMPLE_COUNT))
        ) / _SAMPLE_COUNT
        sample = totals.searchsorted(quantiles * totals[-1]).clip(max=len(odds) - 1)
        rows = np.hstack((np.tile(np.resize(top, _POPULAR_COUNT), (count, 1)), sample))
        return rows, totals[-1] / _SAMPLE_COUNT / odds[sample].clip(1e-30)


def _label_candidates(
    queries: QueryBatch,
    targets: Sequences,
    rows: Ints,
    popularity: Floats,
    inverse_probabilities: Floats,
) -> RankingExamples:
    """An item that represents itself counts once, however often it is also sampled."""
    keys = _pack_rows(rows)
    chosen, sampled = keys[:, :-_SAMPLE_COUNT], keys[:, -_SAMPLE_COUNT:]
    distinct, first = np.unique(chosen, return_index=True)
    importance = np.zeros(rows.shape, np.float32)
    importance[np.unravel_index(first, chosen.shape)] = 1
    importance[:, -_SAMPLE_COUNT:] = ~is_in_sorted(distinct, sampled) * inverse_probabilities
    importance[rows == UNKNOWN] = 0
    features = compute_candidate_features(queries, rows, popularity)
    labels = _contains_items(targets, rows) * importance
    return RankingExamples(queries.encoding.context_features, features, importance, labels)


def _pad_top_items(user: Ints, item: Ints, priority: Floats, user_count: int, width: int) -> Ints:
    """Return each user's `width` items of highest priority, padded with UNKNOWN. `user` ascends."""
    order = np.lexsort((-priority, user))
    rank = np.arange(len(user)) - user.searchsorted(user)
    rows = np.full((user_count, width), UNKNOWN)
    rows[user[rank < width], rank[rank < width]] = item[order][rank < width]
    return rows


def _pack_rows(rows: Ints) -> Ints:
    return pack_pairs(np.arange(len(rows))[:, None], rows)


def _contains_items(sequences: Sequences, rows: Ints) -> Mask:
    """Return whether each user has each of the items in their row of `rows`."""
    return is_in_sorted(np.sort(pack_pairs(sequences.user, sequences.item)), _pack_rows(rows))
