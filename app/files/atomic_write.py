"""Atomic file replacement: readers see the old content or the new, never a partial write.

A temporary file may hold user ids, so one that a killed process leaves is deleted by the next
write to the same path.
"""

import glob
import shutil
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from secrets import token_hex
from tempfile import TemporaryFile
from typing import IO

from filelock import FileLock, Timeout


@contextmanager
def open_atomically(path: Path) -> Iterator[IO[bytes]]:
    """Yield an anonymous file, whose content replaces `path` if the block succeeds.

    A kill inside the block leaves no file, because a named one exists only for the final copy.
    """
    with TemporaryFile(dir=path.parent) as file:
        yield file
        file.seek(0)
        with write_atomically(path) as temporary_path, temporary_path.open("wb") as output:
            shutil.copyfileobj(file, output)


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which is renamed to `path` if the block succeeds."""
    for stale_path in path.parent.glob(f".{'[0-9a-f]' * 8}.{glob.escape(path.name)}"):
        with suppress(Timeout, PermissionError), _lock_temporary_file(stale_path):
            pass
    temporary_path = path.with_name(f".{token_hex(4)}.{path.name}")
    with _raise_on_sigterm(), _lock_temporary_file(temporary_path):
        yield temporary_path
        temporary_path.replace(path)


@contextmanager
def _lock_temporary_file(temporary_path: Path) -> Iterator[None]:
    """Lock `temporary_path`, and delete it on exit. Raises `Timeout` if a process holds it."""
    lock_path = temporary_path.with_name(f"{temporary_path.name}.lock")
    with FileLock(lock_path, blocking=False):
        try:
            yield
        finally:
            temporary_path.unlink(missing_ok=True)
            with suppress(OSError):
                lock_path.unlink()


@contextmanager
def _raise_on_sigterm() -> Iterator[None]:
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
