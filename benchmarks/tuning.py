"""Choose a peer's settings on validation events, then train it again and score it."""

from collections.abc import Callable
from itertools import product
from typing import Any

from benchmarks.tasks import Method, Result, Stopwatch, Task

Fit = Callable[..., Method]
"""Takes a task and one entry of a grid as keywords."""


def build_grid(**choices: tuple[Any, ...]) -> list[dict[str, Any]]:
    return [dict(zip(choices, values, strict=True)) for values in product(*choices.values())]


def tune_method(task: Task, fit: Fit, candidates: list[dict[str, Any]]) -> Result:
    """Each view gets the settings that suit it best. The time is that of the last fit alone."""
    validation = task.build_validation_task()
    trials = [validation.score(fit(validation, **settings)) for settings in candidates]
    best = {
        view: max(range(len(trials)), key=lambda index: trials[index][view]["ndcg@10"])
        for view in task.views
    }
    runs = {index: measure_method(task, fit, **candidates[index]) for index in set(best.values())}
    return {view: runs[index][view] for view, index in best.items()}


def measure_method(task: Task, fit: Fit, **settings: Any) -> Result:
    """For each view: the metrics, the time to train, and the settings."""
    stopwatch = Stopwatch()
    method = fit(task, **settings)
    details = {**stopwatch.read(), "settings": settings}
    return {view: metrics | details for view, metrics in task.score(method).items()}
