"""A limit on the share of a worker's time that one background task takes."""

import time
from typing import NamedTuple

_SHARE = 0.1
_MAX_SAVED_SECONDS = 2  # After this much idle time, a burst of writes is followed without delay.


class TimeBudget(NamedTuple):
    """A token bucket, in which the tokens are seconds of work."""

    next_time: float = 0.0  # by `time.monotonic`

    @property
    def is_available(self) -> bool:
        return time.monotonic() >= self.next_time

    def spend(self, start_time: float) -> TimeBudget:
        """Return what is left after working from `start_time` until now."""
        earliest = max(self.next_time, start_time - _MAX_SAVED_SECONDS)
        return TimeBudget(earliest + (time.monotonic() - start_time) / _SHARE)
