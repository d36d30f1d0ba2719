"""The pipeline that makes every list.

    request → build_queries → add_corrections → SOURCES → score_candidates → FILTERS → RERANKERS

No stage keeps state. Only the pipeline retries, at a greater depth, when a page is left short.
"""

from collections.abc import Callable, Collection, Sequence

import numpy as np

from pgcn.model.arrays import Ints, Mask
from pgcn.model.data.event_types import get_canonical_type
from pgcn.model.jit import kernel
from pgcn.model.ranking.candidates import Candidates
from pgcn.model.ranking.correction import add_corrections
from pgcn.model.ranking.data_source import DataSource
from pgcn.model.ranking.filters import FILTERS
from pgcn.model.ranking.item_store import ItemFeatureStore
from pgcn.model.ranking.queries import QueryBatch, RankingContext, build_queries
from pgcn.model.ranking.requests import ItemList, RecommendationRequest
from pgcn.model.ranking.rerankers import RERANKERS, select_explored_items
from pgcn.model.ranking.responses import Pages, build_responses
from pgcn.model.ranking.scorer import score_candidates
from pgcn.model.ranking.search_plan import plan_retries, plan_searches
from pgcn.model.ranking.sources import get_sources
from pgcn.model.ranking.variables import bind_user_attributes

CancellationCheck = Callable[[], None]
"""Called before each search. It may raise, to abandon the batch."""


class Pipeline:
    """One model with the item store that matches it, so that a request never sees two."""

    def __init__(self, item_store: ItemFeatureStore, seen_types: Collection[str] = ()) -> None:
        """`seen_types` are the event types that make an item seen. With none, any type does."""
        self.item_store = item_store
        self.seen_types = frozenset(map(get_canonical_type, seen_types))

    def recommend(
        self,
        requests: Sequence[RecommendationRequest],
        data_source: DataSource,
        now: int,
        check_cancelled: CancellationCheck = lambda: None,
    ) -> list[ItemList]:
        """Answer each request as the API does. Those that differ only in the user run together."""
        responses: dict[int, ItemList] = {}
        for indices in _group_requests(requests):
            user_ids = [requests[index].user_id or "" for index in indices]
            for request, users in bind_user_attributes(requests[indices[0]], user_ids, data_source):
                batch = [user_ids[user] for user in users]
                pages = self.rank(request, batch, data_source, now, check_cancelled)
                for user, response in zip(users, build_responses(pages), strict=True):
                    responses[indices[user]] = response
        return [responses[index] for index in range(len(requests))]

    def build_context(
        self,
        request: RecommendationRequest,
        user_ids: Sequence[str],
        data_source: DataSource,
        timestamps: int | Ints,
    ) -> RankingContext:
        """Bundle the input of the first stage. The arguments are those of `rank`."""
        times = np.empty(len(user_ids), np.int64)
        times[:] = timestamps if request.at is None else request.at
        return RankingContext(
            request, user_ids, times, self.item_store, data_source, self.seen_types
        )

    def build_queries(
        self,
        request: RecommendationRequest,
        user_ids: Sequence[str],
        data_source: DataSource,
        timestamps: int | Ints,
    ) -> QueryBatch:
        """Run the stages that determine every item's score. The arguments are those of `rank`."""
        queries = build_queries(self.build_context(request, user_ids, data_source, timestamps))
        add_corrections(queries)
        return queries

    def rank(
        self,
        request: RecommendationRequest,
        user_ids: Sequence[str],
        data_source: DataSource,
        timestamps: int | Ints,
        check_cancelled: CancellationCheck = lambda: None,
    ) -> Pages:
        """Answer one request for a batch of users.

        Args:
            request: The options of the lists. Its `user_id` is not read, and its
                `user_attributes` apply to all of `user_ids`.
            user_ids: At least one. "" is an anonymous visitor.
            data_source: Where the users' events are read.
            timestamps: The current time, for all users or for each. `request.at` overrides it.
            check_cancelled: See `CancellationCheck`.
        """
        return rank_queries(
            self.build_queries(request, user_ids, data_source, timestamps), check_cancelled
        )


def rank_queries(queries: QueryBatch, check_cancelled: CancellationCheck = lambda: None) -> Pages:
    """Run the stages that follow `Pipeline.build_queries`."""
    request, pages = queries.request, []
    counts, has_more = np.zeros(len(queries), np.int64), np.zeros(len(queries), bool)
    queries.explored = select_explored_items(queries)
    searches = list(plan_searches(queries))
    while searches:
        check_cancelled()
        search = searches.pop()
        retrieved = [part for source in get_sources(request) if (part := source(queries, search))]
        candidates = score_candidates(queries, search, Candidates.concatenate(retrieved))
        for stage in (*FILTERS, *RERANKERS):
            candidates = stage(queries, search, candidates)
        page, pending = _cut_pages(
            candidates.query,
            search.query_indices,
            search.is_exhaustive,
            search.is_incomplete,
            request.offset,
            request.page_end,
            counts,
            has_more,
        )
        pages.append(candidates.take(page))
        if len(pending):
            searches += plan_retries(queries, search, pending, candidates)
    listed = Candidates.concatenate(pages)
    if len(pages) > 1:
        listed = listed.take(listed.query.argsort(kind="stable"))
    return Pages(queries, listed, counts, has_more)


def _group_requests(requests: Sequence[RecommendationRequest]) -> list[list[int]]:
    """Group the indices of requests that differ only in `user_id`. They may be unhashable."""
    options: list[tuple[object, ...]] = []
    groups: list[list[int]] = []
    for index, request in enumerate(requests):
        # True == 1 in Python, but not in a filter.
        if (key := (*request[:-1], request.context and repr(request.context))) in options:
            groups[options.index(key)].append(index)
        else:
            options.append(key)
            groups.append([index])
    return groups


@kernel
def _cut_pages(
    query: Ints,
    query_indices: Ints,
    is_exhaustive: Mask,
    is_incomplete: Mask,
    page_start: int,
    page_end: int,
    counts: Ints,
    has_more: Mask,
) -> tuple[Ints, Ints]:
    """Return the entries of the complete pages, and the queries whose pages are short.

    It also sets `counts` and `has_more` of `Pages` for these queries.
    """
    entries, pending = np.empty(len(query), np.int64), np.empty(len(query_indices), np.int64)
    entry_count = pending_count = end = 0
    for index in query_indices:
        start = end
        while end < len(query) and query[end] == index:
            end += 1
        if (end - start < page_end or is_incomplete[index]) and not is_exhaustive[index]:
            pending[pending_count] = index
            pending_count += 1
            continue
        counts[index] = min(end - start, page_end)
        has_more[index] = end - start > page_end or not is_exhaustive[index]
        for entry in range(start + page_start, start + counts[index]):
            entries[entry_count] = entry
            entry_count += 1
    return entries[:entry_count], pending[:pending_count]
