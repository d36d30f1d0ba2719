"""The memory and CPU limits of the machine or container, and process settings for training."""

import ctypes
import gc
import os
import platform
from pathlib import Path

import psutil
from threadpoolctl import threadpool_limits

from pgcn.errors import UserError
from pgcn.processes import reduce_gc_frequency

_CGROUP = Path("/sys/fs/cgroup")
_DEFAULT_ADVICE = "set PGCN_TRAINING_WINDOW_DAYS to train on fewer"
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def get_memory_limit() -> int:
    """Return the memory of this machine or container, in bytes."""
    limits = _read_cgroup_numbers("memory.max", "memory/memory.limit_in_bytes")
    return min([psutil.virtual_memory().total, *limits])


def require_memory(required_bytes: int, event_count: int, advice: str = _DEFAULT_ADVICE) -> None:
    """Raise `UserError`, ending with `advice`, if `required_bytes` exceeds the memory limit."""
    if required_bytes > (limit := get_memory_limit()):
        raise UserError(
            f"training on {event_count:,} events needs about {required_bytes / 2**30:.1f} GiB "
            f"of memory, and there is {limit / 2**30:.1f} GiB: {advice}"
        )


def limit_threads_to_cpu_quota() -> None:
    """Cap torch's threads at the cgroup quota. Its default, the host's cores, causes throttling."""
    import torch

    match _read_cgroup_numbers("cpu.max", "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"):
        case [quota, period]:
            torch.set_num_threads(min(torch.get_num_threads(), max(1, quota // period)))


def configure_training_process() -> None:
    """Tune threads, malloc and garbage collection. Call it before torch is imported."""
    # A spin-waiting thread takes the core from the thread that it waits for.
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")
    if platform.libc_ver()[0] == "glibc":
        # Otherwise each update's tensors go back to the system, and fault in again page by page.
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 256 << 20)
    gc.disable()
    limit_threads_to_cpu_quota()
    threadpool_limits(1, "blas")  # numpy's own threads spin too.
    reduce_gc_frequency()
    gc.enable()


def _read_cgroup_numbers(*names: str) -> list[int]:
    """Return the integers in those cgroup files that exist. An unlimited value yields none."""
    texts = [path.read_text() for name in names if (path := _CGROUP / name).exists()]
    return [int(word) for text in texts for word in text.split() if word.isdigit()]
