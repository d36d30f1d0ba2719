"""Timestamps, which are integer microseconds since the Unix epoch."""

import time
from datetime import UTC, datetime, timedelta

from pgcn.model.data import dataset

SECOND, DAY = dataset.SECOND, dataset.DAY

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)


def now() -> int:
    """Return the current timestamp."""
    return time.time_ns() // 1000


def from_datetime(value: datetime) -> int:
    """Convert `value` to a timestamp. A naive datetime is taken as UTC."""
    if value.tzinfo is None:
        value = value.replace(tzinfo=UTC)
    return (value - _EPOCH) // _MICROSECOND


def to_datetime(microseconds: int) -> datetime:
    """Convert a timestamp to a datetime in UTC."""
    return _EPOCH + microseconds * _MICROSECOND
