"""The decorator that compiles a plain loop with Numba, and caches the result on disk."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, cast

import numba
from llvmlite import ir
from numba.core import caching, cgutils
from numba.extending import intrinsic, overload

# Reordering lets sums vectorize. The other fast-math flags would assume away NaN and infinity.
_OPTIONS: dict[str, Any] = {
    "nogil": True,
    "error_model": "numpy",
    "fastmath": {"reassoc", "contract"},
}


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` at its first call, or load it from the cache. It runs without the GIL.

    The cache is in `NUMBA_CACHE_DIR`, beside the source, or in the user's cache directory:
    the first of these that is writable. If none is, each process compiles.
    """
    dispatcher: Any = numba.njit(**_OPTIONS)(function)
    config: Any = numba.config
    original, config.CACHE_LOCATOR_CLASSES = config.CACHE_LOCATOR_CLASSES, _LOCATORS
    with suppress(RuntimeError):  # No cache directory is writable.
        if not config.DISABLE_JIT:
            dispatcher.enable_caching()
    config.CACHE_LOCATOR_CLASSES = original
    return cast(Function, dispatcher)


@cache
def _hash_package() -> bytes:
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).digest()


class _PackageStamp:
    """Numba checks only a kernel's own file, but it inlines kernels and constants of others."""

    def get_source_stamp(self) -> bytes:
        return _hash_package()


class _ConfiguredLocator(_PackageStamp, caching.UserProvidedCacheLocator): ...


class _InTreeLocator(_PackageStamp, caching.InTreeCacheLocator): ...


class _UserLocator(_PackageStamp, caching.UserWideCacheLocator): ...


_LOCATORS = ",".join(
    f"{__name__}.{locator.__name__}"
    for locator in (_ConfiguredLocator, _InTreeLocator, _UserLocator)
)


def prefetch(address: int) -> None:
    """In a kernel, start loading the cache line at `address`. An invalid address is harmless."""


@intrinsic
def _call_prefetch(_context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        pointer, int32 = builder.inttoptr(arguments[0], cgutils.voidptr_t), cgutils.int32_t
        signature = ir.FunctionType(ir.VoidType(), [pointer.type, int32, int32, int32])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer.type], signature)
        builder.call(function, [pointer, int32(0), int32(3), int32(1)])  # read, keep, data cache
        return context.get_dummy_value()

    return numba.void(numba.int64), generate


overload(prefetch)(lambda address: lambda address: _call_prefetch(address))  # type: ignore[call-arg]
