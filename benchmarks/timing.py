"""The time and memory of a command, a call or a training step."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from statistics import median
from typing import NamedTuple

from pgcn.model.data.dataset import Dataset
from pgcn.model.recipes.config import RecipeConfig
from tests.processes import Installation


class CommandCost(NamedTuple):
    seconds: float
    peak_mib: int  # at least the caller's own, which a child starts from

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, peak {self.peak_mib:,} MiB"


def measure_command(pgcn: Installation, command: list[str], **settings: object) -> CommandCost:
    """From start to exit, in the installation's directory and environment."""
    started = time.perf_counter()
    process = pgcn.spawn(command, **settings)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(process.log.read_text())
    return CommandCost(time.perf_counter() - started, usage.ru_maxrss >> 10)


def measure_seconds(call: Callable[[], object], times: int = 1) -> float:
    """The median of so many calls."""

    def measure_once() -> float:
        started = time.perf_counter()
        call()
        return time.perf_counter() - started

    return median(measure_once() for _ in range(times))


def measure_step_seconds(dataset: Dataset, config: RecipeConfig, steps: int) -> float:
    """The mean over the first steps of a run, which is then abandoned."""
    from pgcn.model.training.run import train_model  # Loads torch, which would count in `peak_mib`.

    ends: list[float] = []

    def record_step(_fraction: float) -> None:
        ends.append(time.perf_counter())
        if len(ends) > steps:
            raise StopIteration

    with suppress(StopIteration):
        train_model(dataset, config, on_progress=record_step)
    return (ends[-1] - ends[0]) / steps
