"""Process setup and lifecycle. A child exits with its parent, even if the parent is killed."""

import gc
import json
import logging
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from multiprocessing.process import BaseProcess

from pgcn.settings import Settings


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def set_up_logging(log_format: str) -> None:
    """Configure the root logger. `log_format` is `"plain"` or `"json"`."""
    plain_formatter = logging.Formatter(
        "%(asctime)s %(levelname)-7s %(message)s", "%Y-%m-%d %H:%M:%S"
    )
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter() if log_format == "json" else plain_formatter)
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    for name in ("pgcn", "uvicorn.error"):
        logging.getLogger(name).setLevel(logging.INFO)


@contextmanager
def spawn_child_process(
    target: Callable[[Settings], None], settings: Settings
) -> Iterator[BaseProcess]:
    """Run `target(settings)` in a new interpreter, and terminate it when the block exits."""
    process = multiprocessing.get_context("spawn").Process(
        target=_run_child, args=(target, settings)
    )
    process.start()
    try:
        yield process
    finally:
        process.terminate()
        process.join()


def exit_on_signals(*signals: signal.Signals) -> None:
    """Raise `SystemExit` with status 0 on these signals, so that `finally` blocks run."""
    for signal_number in signals:
        signal.signal(signal_number, lambda *_: sys.exit())


def reduce_gc_frequency() -> None:
    """Collect cycles rarely: rows have none, and scanning them can take a third of the time."""
    gc.freeze()
    gc.set_threshold(20_000)


def exit_with_parent() -> None:
    """Send this process SIGTERM when its parent process exits."""
    if parent := multiprocessing.parent_process():

        def wait_for_parent() -> None:
            parent.join()
            os.kill(os.getpid(), signal.SIGTERM)

        threading.Thread(target=wait_for_parent, daemon=True).start()


def _run_child(target: Callable[[Settings], None], settings: Settings) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C and terminates us.
    exit_with_parent()
    set_up_logging(settings.log_format)
    target(settings)


def lower_thread_priority() -> None:
    """Let other threads have the core first. Only Linux has a nice value for each thread."""
    if sys.platform == "linux":
        os.nice(10)
