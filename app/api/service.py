"""The state of one API worker, which its routes share."""

import asyncio
import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Annotated, Any

from anyio import to_thread
from fastapi import Depends, HTTPException, Request
from fastapi.exceptions import RequestValidationError

from pgcn.analytics.placement_cache import PlacementCache, PlacementVariant
from pgcn.analytics.serving_log_buffer import ServingLogBuffer
from pgcn.api.batcher import Batcher
from pgcn.api.metrics import ServiceMetrics
from pgcn.errors import Unavailable
from pgcn.model.ranking.requests import ItemList, RecommendationRequest
from pgcn.options import SavedOptions
from pgcn.processes import lower_thread_priority
from pgcn.serving.audiences import Audience
from pgcn.serving.recommender import Recommender
from pgcn.settings import Settings
from pgcn.store.database import Store
from pgcn.store.events import event_log, tracking
from pgcn.store.events.event_log import AppendCounts, AppendResult
from pgcn.store.events.ingestion_errors import IngestionErrorCounter
from pgcn.validation import MAX_BATCH, Event

logger = logging.getLogger(__name__)


_REFRESH_INTERVAL_SECONDS = 0.5
_WRITE_POLL_INTERVAL_SECONDS = 0.03
_PLACEMENT_POLL_INTERVAL_SECONDS = 0.25


class Service:
    """Owns a worker's store connections, recommender, caches, batchers and background threads."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.store = Store(settings.database_url.get_secret_value())
        self.recommender = Recommender(self.store, settings)
        self.metrics = ServiceMetrics(self.store, self.recommender, settings)
        self.ingestion_errors = IngestionErrorCounter(self.store)
        self.placement_cache = PlacementCache(self.store)
        self.serving_log = ServingLogBuffer(self.store, self.metrics.count_dropped_lists)
        self._read_batcher = Batcher(
            self.recommender.rank_batch,
            batch_size=64,
            queue_size=2048,
            runs_inline=self.recommender.is_batch_brief,
        )
        self._event_batcher = Batcher(
            self._commit_events, batch_size=MAX_BATCH, queue_size=10 * MAX_BATCH
        )
        self._tracking_batcher = Batcher(
            self._commit_tracking_batches, tracking.TRANSACTION_SIZE, 20 * MAX_BATCH
        )
        self._slow_read_executor = ThreadPoolExecutor(2)
        self._audience_executor = ThreadPoolExecutor(1, initializer=lower_thread_priority)
        self._last_errors: dict[Callable[[], None], str] = {}

    async def rank(self, request: RecommendationRequest, http_request: Request) -> ItemList:
        """Return the list for `request`, ranked in a batch or, if it is expensive, on a thread.

        Raises:
            HTTPException: 499, if the client of `http_request` disconnects during slow ranking.
        """
        result = await self._read_batcher.submit(request)
        item_list = (
            await _run_until_disconnect(self._slow_read_executor, result, http_request)
            if callable(result)
            else result
        )
        if (request.user_id or request.history) and not request.is_impersonal:
            self.metrics.count_recommendation(item_list)
        return item_list

    async def select_variant(self, placement: str, user_id: str | None) -> PlacementVariant:
        """Return the variant of `placement` that `user_id` is assigned to."""
        if placement not in self.placement_cache:  # Another worker may have just saved it.
            await to_thread.run_sync(self.placement_cache.refresh)
        return self.placement_cache.select_variant(placement, user_id)

    def validate_saved_options(
        self, options: SavedOptions, location_prefix: tuple[str | int, ...] = ()
    ) -> None:
        """Validate the `options` of a placement or variant against the catalog.

        Args:
            location_prefix: The path of `options` in the request body, for the error's `field`.

        Raises:
            RequestValidationError: `options` name an attribute that no item has.
        """
        self.recommender.refresh()
        for location, message in options.find_attribute_errors(
            self.recommender.ranker.item_store.attributes
        ):
            error = {"type": "invalid", "loc": (*location_prefix, *location), "msg": message}
            raise RequestValidationError([error])

    async def validate_request_options(
        self, options: SavedOptions, subject: dict[str, Any]
    ) -> None:
        """Validate a request's own `options` against the catalog and the list's `subject`.

        A placement's options are not validated here, so that it keeps serving after one of its
        attributes has left the catalog.
        """
        if options.references_attributes:
            has_item = RecommendationRequest(**subject).item is not None
            if any(
                options.find_attribute_errors(
                    self.recommender.ranker.item_store.attributes, has_item
                )
            ):
                # Another worker may have just stored the attribute.
                await to_thread.run_sync(self.recommender.refresh)
                options.validate_attributes(self.recommender.ranker.item_store.attributes, has_item)

    async def compute_audience(
        self, compute: Callable[[threading.Event], Audience], http_request: Request
    ) -> Audience:
        """Run `compute` on the audience thread, so that it never delays a list."""
        return await _run_until_disconnect(self._audience_executor, compute, http_request)

    async def append_events(self, batch: list[Event], skip_conflicts: bool = False) -> AppendResult:
        """Store `batch` and return after the commit. `append_batches` defines conflicts."""
        result = await self._event_batcher.submit((batch, skip_conflicts), size=len(batch) or 1)
        self.metrics.count_events(result.receipt)
        return result

    async def apply_tracking_batch(self, batch: tracking.TrackingBatch) -> AppendCounts:
        """Store a tracker's `batch`, count its errors, and return after the commit."""
        batch_counts = [
            await self._tracking_batcher.submit(part, part.size) for part in batch.split()
        ]
        counts = AppendCounts(*map(sum, zip(*batch_counts, strict=True)))
        self.metrics.count_events(counts)
        self.ingestion_errors.record(
            "skipped", (rejection.reason for rejection in batch.rejections)
        )
        self.ingestion_errors.record("ignored", batch.ignored)
        return counts

    @contextmanager
    def run_background_tasks(self) -> Iterator[None]:
        """Load the model, and poll the store for changes until the block exits."""
        stop_event = threading.Event()
        # One thread per task, so that a model load or a lock wait blocks no other task.
        task_intervals = {
            self._refresh_state: _REFRESH_INTERVAL_SECONDS,
            self.recommender.follow_writes: _WRITE_POLL_INTERVAL_SECONDS,
            self.serving_log.run_maintenance: _REFRESH_INTERVAL_SECONDS,
            self.placement_cache.refresh: _PLACEMENT_POLL_INTERVAL_SECONDS,
        }
        threads = [
            threading.Thread(
                target=self._run_periodically, args=(task, interval, stop_event), daemon=True
            )
            for task, interval in task_intervals.items()
        ]
        self._run_task(self.recommender.catch_up)
        self._run_task(self.placement_cache.refresh)
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            stop_event.set()
            for thread in threads:
                thread.join()
            self._read_batcher.close()
            self._event_batcher.close()
            self._tracking_batcher.close()
            self._slow_read_executor.shutdown()
            self._audience_executor.shutdown()
            self._run_task(self.serving_log.close)
            self._run_task(self.ingestion_errors.flush)
            self.store.close()

    def _commit_events(self, jobs: list[tuple[list[Event], bool]]) -> list[AppendResult]:
        skip_conflict_indices = {
            index for index, (_, skip_conflicts) in enumerate(jobs) if skip_conflicts
        }
        with self.store.write() as connection:
            results = event_log.append_batches(
                connection, [batch for batch, _ in jobs], skip_conflict_indices
            )
        self.recommender.note_write()
        return results

    def _commit_tracking_batches(self, batches: list[tracking.TrackingBatch]) -> list[AppendCounts]:
        with self.store.write() as connection:
            batch_counts = [tracking.apply_batch(connection, batch) for batch in batches]
        self.recommender.note_write()
        return batch_counts

    def _run_periodically(
        self, task: Callable[[], None], interval: float, stop_event: threading.Event
    ) -> None:
        while not stop_event.wait(interval):
            self._run_task(task)

    def _refresh_state(self) -> None:
        self.recommender.catch_up()
        self.store.scrub()
        self.ingestion_errors.flush()

    def _run_task(self, task: Callable[[], None]) -> None:
        """Run `task`, logging each distinct error once. The previous state keeps serving."""
        try:
            task()
            self._last_errors.pop(task, None)
        except Exception as error:
            if str(error) not in list(self._last_errors.values()):
                is_expected = isinstance(error, Unavailable)
                logger.warning("Cannot refresh: %s", error, exc_info=not is_expected)
            self._last_errors[task] = str(error)


async def _run_until_disconnect[T](
    executor: ThreadPoolExecutor, deferred: Callable[[threading.Event], T], http_request: Request
) -> T:
    """Run `deferred` on `executor`, and cancel it if the client disconnects first."""
    cancelled = threading.Event()
    future = asyncio.wrap_future(executor.submit(deferred, cancelled))
    disconnect = asyncio.create_task(_wait_for_disconnect(http_request))
    try:
        await asyncio.wait((future, disconnect), return_when=asyncio.FIRST_COMPLETED)
        if not future.done():
            raise HTTPException(499, "the client disconnected")
        return future.result()
    finally:
        disconnect.cancel()
        future.cancel()  # Dequeues it. Once running, it polls `cancelled` instead.
        cancelled.set()


async def _wait_for_disconnect(http_request: Request) -> None:
    while (await http_request.receive())["type"] != "http.disconnect":
        pass


def get_service(request: Request) -> Service:
    """Return the `Service` of the application that received `request`."""
    service: Service = request.scope["app"].service
    return service


async def _inject_service(request: Request) -> Service:
    return get_service(request)


CurrentService = Annotated[Service, Depends(_inject_service)]
