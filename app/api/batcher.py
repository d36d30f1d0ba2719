"""Batches the jobs of concurrent requests, and runs them on a thread unless they are brief."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Sequence
from queue import SimpleQueue

from pgcn.errors import Unavailable


class Batcher[Job, Result]:
    """Runs jobs in batches with no fill delay: a batch is what was queued during the last one.

    It uses a dedicated thread, because dispatch through an executor costs several times as much.

    Args:
        process_batch: Returns one result per job, in order.
        batch_size: The total job size at which a batch is closed.
        queue_size: The maximum total size of the queued jobs.
        runs_inline: Given a job count, whether the batch may block the event loop. For a brief
            batch, the switch to the thread and back would cost as much as the work.
    """

    def __init__(
        self,
        process_batch: Callable[[list[Job]], Sequence[Result]],
        batch_size: int,
        queue_size: int,
        runs_inline: Callable[[int], bool] = lambda job_count: False,
    ) -> None:
        self._runs_inline = runs_inline
        self._process_batch = process_batch
        self._batch_size = batch_size
        self._queue_size = queue_size
        self._queue: deque[tuple[Job, int, asyncio.Future[Result]]] = deque()
        self._queued_size = 0
        self._is_busy = False
        self._batches: SimpleQueue[tuple[list[Job], list[asyncio.Future[Result]]]] = SimpleQueue()
        self._thread = threading.Thread(target=self._process_batches, daemon=True)

    def submit(self, job: Job, size: int = 1) -> asyncio.Future[Result]:
        """Queue `job`, and return a future for its result.

        Raises:
            Unavailable: `size` would take the queue past `queue_size`.
        """
        if self._queued_size + size > self._queue_size:
            raise Unavailable("the service is overloaded")
        loop = asyncio.get_running_loop()
        future: asyncio.Future[Result] = loop.create_future()
        self._queue.append((job, size, future))
        self._queued_size += size
        if not self._is_busy:
            self._is_busy = True
            loop.call_soon(self._start_batch)  # Runs after the requests that are already ready.
        return future

    def close(self) -> None:
        """Wait for the running batch, and stop the thread."""
        if self._thread.ident:
            self._batches.put(([], []))
            self._thread.join()

    def _start_batch(self) -> None:
        self._is_busy = bool(self._queue)
        if not self._is_busy:
            return
        jobs, futures = self._dequeue_jobs(self._batch_size)
        if self._runs_inline(len(jobs)):
            self._resolve_futures(futures, self._run_batch(jobs))
            return
        if not self._thread.ident:
            self._thread.start()
        self._batches.put((jobs, futures))

    def _process_batches(self) -> None:
        while (batch := self._batches.get())[0]:
            jobs, futures = batch
            outcome = self._run_batch(jobs)
            futures[0].get_loop().call_soon_threadsafe(self._resolve_futures, futures, outcome)

    def _run_batch(self, jobs: list[Job]) -> list[Result] | Exception:
        try:
            return [result for _, result in zip(jobs, self._process_batch(jobs), strict=True)]
        except Exception as error:
            return error

    def _resolve_futures(
        self,
        futures: list[asyncio.Future[Result]],
        outcome: list[Result] | Exception,
    ) -> None:
        if isinstance(outcome, Exception):
            if isinstance(outcome, Unavailable):  # Fail queued jobs now, not after more timeouts.
                futures += self._dequeue_jobs(self._queue_size + 1)[1]
            for future in futures:
                if not future.cancelled():
                    future.set_exception(outcome)
        else:
            for future, result in zip(futures, outcome, strict=True):
                if not future.cancelled():
                    future.set_result(result)
        self._is_busy = bool(self._queue)
        if self._is_busy:  # These responses are sent first.
            futures[0].get_loop().call_soon(self._start_batch)

    def _dequeue_jobs(self, capacity: int) -> tuple[list[Job], list[asyncio.Future[Result]]]:
        jobs, futures = [], []
        while self._queue and capacity > 0:
            job, size, future = self._queue.popleft()
            jobs.append(job)
            futures.append(future)
            capacity -= size
            self._queued_size -= size
        return jobs, futures
