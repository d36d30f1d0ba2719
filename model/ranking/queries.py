"""The first stage: from a request and its users' events to vectors, eligible and excluded items."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from pgcn.model.arrays import Ints, Mask
from pgcn.model.data.dataset import Events
from pgcn.model.data.event_types import EventCategory
from pgcn.model.data.feedback import ImplicitFeedback, compute_feedback
from pgcn.model.data.histories import Histories, ItemSets
from pgcn.model.data.sequences import HISTORY_EVENT_LIMIT, RECENT_EVENT_LIMIT
from pgcn.model.features.item_vectors import ItemVectors
from pgcn.model.ranking import query_vectors
from pgcn.model.ranking.candidates import Search
from pgcn.model.ranking.data_source import DataSource, HistoryEvent, encode_histories
from pgcn.model.ranking.eligibility import BoostLogits, EligibleItems
from pgcn.model.ranking.encoder import EncoderInput, UserEncoding
from pgcn.model.ranking.exclusions import find_excluding_events
from pgcn.model.ranking.exposure import Impressions
from pgcn.model.ranking.filter_evaluator import LOG_ODDS_PER_COSINE, FilterEvaluator
from pgcn.model.ranking.item_store import ItemFeatureStore
from pgcn.model.ranking.requests import RecommendationRequest


@dataclass(eq=False, slots=True)
class RankingContext:
    """One request for a batch of users, and where to read about them."""

    request: RecommendationRequest
    user_ids: Sequence[str]  # "" for an anonymous visitor
    timestamps: Ints  # (query_count,): the time that each list is for
    item_store: ItemFeatureStore
    data_source: DataSource
    seen_types: Collection[str]  # canonical; empty means any type

    def find_excluded(self, query: int, rows: Ints, excludes_seen: bool) -> Mask:
        """Return which of `rows` one user's whole history excludes, however old the events are."""
        store, user_id = self.item_store, self.user_ids[query]
        events = self.data_source.read_item_events(user_id, rows, store.index)
        feedback = compute_feedback(events, store.feedback_config)
        is_excluding = find_excluding_events(events, feedback, excludes_seen, self.seen_types)
        return np.isin(rows, events.item[is_excluding])


@dataclass(eq=False)
class QueryBatch:
    """What the later stages read. Query `n` is for `context.user_ids[n]`."""

    context: RankingContext
    request: RecommendationRequest
    events: Events
    feedback: ImplicitFeedback
    is_truncated: Mask  # whether the user has older events than those in `events`
    encoder_input: EncoderInput
    encoding: UserEncoding  # If a query is not usable, its list is of popular items.
    items: ItemVectors  # what `encoding.vectors` are multiplied with
    eligible: EligibleItems
    boosts: BoostLogits | None
    excluded: ItemSets  # by each user's `events`
    requested_exclusions: Ints  # ascending rows, for all users. Pinned items are among them.
    finished_search: Search | None = None  # the correction's, if it suits this request
    explored: dict[int, dict[int, int]] = field(default_factory=dict)  # query → position → row

    def __len__(self) -> int:
        return len(self.is_truncated)

    @property
    def log_odds_per_logit(self) -> float:
        """The logits of similar items are cosines."""
        is_cosine = self.request.similar_to and self.encoding.is_usable[0]
        return float(LOG_ODDS_PER_COSINE if is_cosine else 1)

    @cached_property
    def shown_rows(self) -> Ints:
        """The items of a cursor's earlier pages."""
        shown = self.request.shown
        return self.context.item_store.index.find_hashes(shown) if shown else _NO_ROWS

    @cached_property
    def impressions(self) -> Impressions:
        """What the users were shown lately."""
        context = self.context
        timestamp = int(context.timestamps[0])
        return context.data_source.read_impressions(context.user_ids, self.request, timestamp)

    @cached_property
    def purchases(self) -> Events:
        """The events that are purchases, and were not returned."""
        is_purchase = self.feedback.category == EventCategory.PURCHASE
        return self.events.take(is_purchase & (self.feedback.weight > 0))


def build_queries(context: RankingContext) -> QueryBatch:
    """Read each user's history, and compute their query vector and excluded items."""
    request, store = context.request, context.item_store
    with_repeats = not (request.is_basket or request.similar_to or request.is_impersonal) and (
        not request.excludes_seen or bool(context.seen_types)
    )
    events, is_truncated = _read_events(context, with_repeats)
    if request.history or request.basket:
        events = events.merge(_build_request_events(context, events))
    feedback = compute_feedback(events, store.feedback_config)
    histories = Histories.from_events(events, feedback.weight, request.is_basket)
    encoder_input = EncoderInput(histories, context.timestamps, request.is_basket, with_repeats)

    space, encoding = store.search_space, None
    if request.similar_to and not request.by_popularity:
        encoding = query_vectors.encode_item(store, request.similar_to, len(is_truncated))
    items = space.unit_vectors if encoding else space.vectors
    is_cosine = encoding is not None
    if request.is_unscored or (request.similar_to and not is_cosine):
        encoding = query_vectors.encode_first_visits(store, len(is_truncated))
    elif encoding is None:
        # A vector learned in training cannot reflect items that come with the request.
        has_trained = store.model.encoder.has_user_vectors and not (
            request.history or request.basket
        )
        trained = context.data_source.read_user_vectors(context.user_ids) if has_trained else {}
        vectors = [trained.get(user_id) for user_id in context.user_ids] if trained else ()
        encoding = query_vectors.encode_users(store, encoder_input, vectors)
        if np.count_nonzero(feedback.disliked) and not request.is_impersonal:
            directions = query_vectors.compute_dislike_directions(store, events, feedback)
            query_vectors.subtract_dislikes(store, encoding, directions)

    evaluator = FilterEvaluator.from_request(store, request, int(context.timestamps[0]))
    is_excluding = find_excluding_events(
        events, feedback, request.excludes_seen, context.seen_types
    )
    queries = QueryBatch(
        context,
        request,
        events,
        feedback,
        is_truncated,
        encoder_input,
        encoding,
        items,
        eligible=evaluator.get_eligible_items(request),
        boosts=evaluator.get_boosts(request, is_cosine),
        excluded=ItemSets.from_events(events, is_excluding),
        requested_exclusions=_find_requested_exclusions(request, store),
    )
    if request.buy_again and not (request.by_popularity or store.model.encoder.scores_repeats):
        queries.encoding = encoding._replace(
            pair_logits=query_vectors.count_purchases(queries.purchases)
        )
    return queries


def _read_events(context: RankingContext, with_repeats: bool) -> tuple[Events, Mask]:
    """Read the longer history only where it can change the list."""
    store, user_ids, source = context.item_store, context.user_ids, context.data_source
    if not any(user_ids):
        return encode_histories([()] * len(user_ids), store.index), np.zeros(len(user_ids), bool)
    needs_all = context.request.buy_again or (with_repeats and store.model.encoder.scores_repeats)
    limit = HISTORY_EVENT_LIMIT if needs_all else RECENT_EVENT_LIMIT
    events = source.read_histories(user_ids, limit, store.index)
    if len(events) < limit:
        return events, np.zeros(len(user_ids), bool)
    is_truncated = np.diff(events.offsets) == limit
    # If the older half of the events is one basket, the limit may have cut it.
    users = np.flatnonzero(is_truncated & (not needs_all))
    oldest = events.offsets[users]
    users = users[events.time[oldest] == events.time[oldest + limit // 2 - 1]]
    if len(users):
        longer = source.read_histories(
            [user_ids[u] for u in users], HISTORY_EVENT_LIMIT, store.index
        )
        is_truncated[users] = np.diff(longer.offsets) == HISTORY_EVENT_LIMIT
        events = events.take(~np.isin(events.user, users)).merge(
            replace(longer, user=users[longer.user])
        )
    return events, is_truncated


def _build_request_events(context: RankingContext, stored: Events) -> Events:
    """The request's own items follow the stored events: a history in turn, and then a basket."""
    request, histories, offsets = context.request, [], stored.offsets.tolist()
    for user, start in enumerate(context.timestamps.tolist()):
        if offsets[user + 1] > offsets[user]:
            start = max(start, int(stored.time[offsets[user + 1] - 1]) + 1)
        views = [
            HistoryEvent(item, "view", time) for time, item in enumerate(request.history, start)
        ]
        lines = [
            HistoryEvent(item, "cart", start + len(views)) for item in sorted(set(request.basket))
        ]
        histories.append([*lines, *reversed(views)])
    return encode_histories(histories, context.item_store.index)


_NO_ROWS = np.zeros(0, np.int32)


def _find_requested_exclusions(request: RecommendationRequest, store: ItemFeatureStore) -> Ints:
    item_ids = request.excluded_ids + [item_id for _, item_id in request.pin]
    rows = store.index.get_rows(item_ids) if item_ids else _NO_ROWS
    if request.shown and not request.is_reranked:  # Otherwise `insert_fixed_items` drops them.
        rows = np.concatenate((rows, store.index.find_hashes(request.shown)))
    rows.sort()
    return rows
