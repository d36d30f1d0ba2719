"""Runs a native parser in a subprocess with a memory limit.

Calamine and Arrow allocate whatever a file declares, and calamine aborts if the allocation fails.
"""

import gzip
import os
import pickle
import resource
import subprocess
import sys
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, suppress
from tempfile import TemporaryFile
from typing import IO, Any
from zipfile import ZipExtFile

import psutil

from pgcn.errors import UserError

_BASE_MEMORY_BYTES = 512 << 20
_MEMORY_PER_FILE_BYTE = 100
_COPY_BYTES = 1 << 20
# These allocators would otherwise reserve address space that they never use.
_ENVIRONMENT = {
    "ARROW_DEFAULT_MEMORY_POOL": "system",
    "MALLOC_ARENA_MAX": "1",
    "OPENBLAS_NUM_THREADS": "1",
}


class DamagedFileError(Exception):
    """The parser failed on the file's content."""


class IsolatedFile:
    """A seekable file, which parsers read with memory in proportion to `compressed_size`."""

    def __init__(self, file: IO[bytes], compressed_size: int, stack: ExitStack) -> None:
        self._memory_limit = _BASE_MEMORY_BYTES + _MEMORY_PER_FILE_BYTE * compressed_size
        self._file, self._stack = file, stack
        if isinstance(file, gzip.GzipFile | ZipExtFile):
            self._file = stack.enter_context(TemporaryFile())  # noqa: SIM115
            while chunk := file.read(_COPY_BYTES):
                self._file.write(chunk)
                if self._file.tell() > self._memory_limit:
                    raise self._build_limit_error()
            self._file.flush()

    def parse[Result](
        self, parser: Callable[..., Iterator[Result]], *arguments: object
    ) -> Iterator[Result]:
        """Yield the results of `parser(file, *arguments)`, which must be a module-level function.

        Raises:
            UserError: The parser raised one, or exceeded the memory limit.
            DamagedFileError: The parser raised any other exception.
        """
        return self._stack.enter_context(closing(self._stream_results(parser, arguments)))

    def _stream_results(self, parser: object, arguments: tuple[object, ...]) -> Generator[Any]:
        descriptor = self._file.fileno()
        with subprocess.Popen(
            [sys.executable, "-P", "-c", f"import {__name__}; {__name__}.run_parser()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            pass_fds=[descriptor],
            env=os.environ | _ENVIRONMENT,
        ) as process:
            assert process.stdin
            assert process.stdout
            try:
                pickle.dump((parser, arguments, descriptor, self._memory_limit), process.stdin)
                process.stdin.close()
                with suppress(EOFError, pickle.UnpicklingError):
                    while not isinstance(result := pickle.load(process.stdout), Exception):
                        yield result
                    raise self._build_limit_error() if type(result) is MemoryError else result
                if (status := process.wait()) < 0:  # Aborted, or killed for its memory.
                    raise self._build_limit_error()
                if status:
                    raise UserError(f"its parser exited with status {status}")
            finally:
                process.kill()

    def _build_limit_error(self) -> UserError:
        return UserError(
            f"reading it needs more than {self._memory_limit >> 20:,} MiB of memory, the limit for "
            "a file of its size: remove any cells far outside the table, or save it as CSV"
        )


def run_parser() -> None:
    """The subprocess: reads its task from stdin, and pickles the results to stdout."""
    parser, arguments, descriptor, memory_limit = pickle.load(sys.stdin.buffer)
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    limit = psutil.Process().memory_info().vms + memory_limit
    limit = limit if soft == resource.RLIM_INFINITY else min(limit, soft)
    resource.setrlimit(resource.RLIMIT_AS, (limit, hard))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A core dump would hold users' rows.

    def send(message: Any) -> None:
        sys.stdout.buffer.write(pickle.dumps(message))

    try:
        with os.fdopen(descriptor, "rb") as file:
            file.seek(0)
            for result in parser(file, *arguments):
                send(result)
    except MemoryError:
        send(MemoryError())
    except UserError as error:
        send(UserError(str(error)))
    except BaseException as error:  # A Rust panic does not derive from `Exception`.
        send(DamagedFileError(str(error)))
