"""The pipeline, connected to the store. Nothing here decides an order."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from threading import Event

from pgcn import times
from pgcn.errors import Unavailable
from pgcn.model.ranking.item_store import ItemFeatureStore
from pgcn.model.ranking.pipeline import Pipeline
from pgcn.model.ranking.requests import ItemList, RecommendationRequest
from pgcn.model.ranking.serving_model import ServingModel
from pgcn.serving.sql_source import SqlDataSource
from pgcn.store.database import Store

Deferred = Callable[[Event], ItemList]
"""Computes a list, unless the event is set first."""

_MAX_BATCHED_DEPTH = 600


@dataclass(frozen=True)
class StoreRanker:
    store: Store
    pipeline: Pipeline

    @property
    def item_store(self) -> ItemFeatureStore:
        return self.pipeline.item_store

    @property
    def model(self) -> ServingModel:
        return self.pipeline.item_store.model

    @contextmanager
    def open_data_source(self) -> Iterator[SqlDataSource]:
        """Hold one of the store's connections until the block exits."""
        with self.store.read() as connection:
            yield SqlDataSource(connection, self.model.version)

    def rank(
        self, requests: Sequence[RecommendationRequest], cancelled: Event | None = None
    ) -> list[ItemList]:
        """Return a list for each request. Raises `Unavailable` once `cancelled` is set."""
        with self.open_data_source() as source:
            return self.pipeline.recommend(
                requests, source, times.now(), partial(raise_if_cancelled, cancelled)
            )

    def rank_batch(self, requests: Sequence[RecommendationRequest]) -> list[ItemList | Deferred]:
        """Answer the cheap requests with one read of histories, and defer the expensive ones.

        Calls must not overlap, since they share the store's reserved connection.
        """
        with self.store.read_reserved() as connection:
            source = SqlDataSource(connection, self.model.version)
            user_ids = [request.user_id for request in requests if request.user_id]
            long_histories = source.prefetch_histories(user_ids) if user_ids else ()
            is_cheap = [
                not (request.explain or request.user_id in long_histories)
                and request.page_end + request.shown_count <= _MAX_BATCHED_DEPTH
                for request in requests
            ]
            cheap = [
                request for request, selected in zip(requests, is_cheap, strict=True) if selected
            ]
            responses = iter(self.pipeline.recommend(cheap, source, times.now()))
        return [
            next(responses) if selected else partial(self._rank_deferred, request)
            for request, selected in zip(requests, is_cheap, strict=True)
        ]

    def _rank_deferred(self, request: RecommendationRequest, cancelled: Event) -> ItemList:
        return self.rank([request], cancelled)[0]


def raise_if_cancelled(cancelled: Event | None) -> None:
    if cancelled and cancelled.is_set():
        raise Unavailable("the client disconnected")
