"""The training loss at each step of a run."""

import math

from pgcn.model.errors import ModelRejected

MAX_POINTS = 100


class LossCurve:
    def __init__(self) -> None:
        self._losses: list[float] = []

    @property
    def step_count(self) -> int:
        return len(self._losses)

    def record(self, loss: float) -> None:
        """Append a step's loss. Raises ModelRejected if it is not finite."""
        self._losses.append(loss)
        if not math.isfinite(loss):
            raise ModelRejected(f"its loss is not finite at step {self.step_count}")

    def get_points(self) -> list[dict[str, float]]:
        """Return the mean loss over each of at most MAX_POINTS ranges of steps."""
        stride = math.ceil(self.step_count / MAX_POINTS)
        ranges = {
            start: self._losses[start : start + stride]
            for start in range(0, self.step_count, stride)
        }
        return [
            {"step": start + len(losses), "loss": sum(losses) / len(losses)}
            for start, losses in ranges.items()
        ]
