"""Long-running dashboard jobs. Each runs in its own process, so that it never delays lists."""

import asyncio
import multiprocessing
import signal
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

from pgcn.errors import NotFound, Unavailable, UserError
from pgcn.processes import exit_on_signals, reduce_gc_frequency, spawn_child_process
from pgcn.settings import Settings
from pgcn.store.database import Store

MessageSender = Callable[[object], None]
JobFunction = Callable[[Store, MessageSender], None]

_MAX_CONCURRENT_JOBS = 2  # in one worker

_running_tasks: set[asyncio.Task[None]] = set()


def check_capacity() -> None:
    """Raise `Unavailable` if this worker already runs `_MAX_CONCURRENT_JOBS` jobs."""
    if len(_running_tasks) >= _MAX_CONCURRENT_JOBS:
        raise Unavailable("other imports are under way: try again when one has ended")


class BackgroundJob:
    """Runs `function` to completion even if its messages go unread, but ends with the worker."""

    def __init__(self, function: JobFunction, settings: Settings) -> None:
        check_capacity()
        self._message_queue: asyncio.Queue[object] = asyncio.Queue()
        self._process: BaseProcess | None = None
        self.task = asyncio.create_task(self._run(function, settings))
        _running_tasks.add(self.task)
        self.task.add_done_callback(_running_tasks.discard)

    async def iterate_messages(self) -> AsyncIterator[object]:
        """Yield the messages that the job sends. If it fails, the last one is a `UserError`."""
        while (message := await self._message_queue.get()) is not None:
            yield message

    def stop(self) -> None:
        """Send SIGTERM to the job's process."""
        if self._process:
            self._process.terminate()

    async def _run(self, function: JobFunction, settings: Settings) -> None:
        receiver, sender = multiprocessing.Pipe(duplex=False)
        try:
            with spawn_child_process(
                partial(_run_in_child, function, sender), settings
            ) as self._process:
                sender.close()
                with suppress(EOFError, OSError):
                    while True:
                        self._message_queue.put_nowait(await asyncio.to_thread(receiver.recv))
                await asyncio.to_thread(self._process.join)
            if self._process.exitcode:
                self._message_queue.put_nowait(
                    UserError("the job exited unexpectedly; see the service's log")
                )
        finally:
            self._message_queue.put_nowait(None)


def _run_in_child(function: JobFunction, sender: Connection, settings: Settings) -> None:
    # Its priority stays normal, since requests wait for the write lock that it takes.
    exit_on_signals(signal.SIGTERM)
    reduce_gc_frequency()
    try:
        function(Store(settings.database_url.get_secret_value()), sender.send)
    except (UserError, OSError) as error:
        # A subclass with custom constructor arguments cannot be unpickled, so send a base type.
        sender.send((NotFound if isinstance(error, NotFound) else UserError)(str(error)))
