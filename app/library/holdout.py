"""Combines training events and a caller's test events into one dataset."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
from pyarrow import compute

from pgcn import times
from pgcn.errors import UserError
from pgcn.library.inputs import MemoryStore, drop_impressions
from pgcn.model.data.dataset import Dataset
from pgcn.model.data.vocabulary import Vocabulary

_EVENT_KEY = ["user_id", "item_id", "type", "timestamp"]


def build_holdout_dataset(store: MemoryStore, test: pa.Table) -> tuple[Dataset, Vocabulary, int]:
    """Append `test`, from `read_event_table`, to the events of `store`.

    Returns:
        The dataset, its user ids, and the timestamp from which its events are those of `test`.

    Raises:
        UserError: Either has no event, or `test` starts before the events of `store` end.
    """
    training, test = drop_impressions(store.events), drop_impressions(test)
    for name, table in (("events", training), ("test", test)):
        if not len(table):
            raise UserError(f"{name}: has no events other than impressions")
    training_end = compute.max(training["timestamp"]).as_py()
    test_start = compute.min(test["timestamp"]).as_py()
    if test_start < training_end:
        raise UserError(
            f"test: starts at {times.to_datetime(test_start)}, before events ends at "
            f"{times.to_datetime(training_end)}, so the model would train on its future. Divide "
            "the log at one time, or use split='last' to hide each user's last event"
        )
    # An inclusive range on both sides puts the events at the boundary into both tables.
    test = test.append_column("row", [np.arange(len(test))])
    test = test.join(training, _EVENT_KEY, join_type="left anti").sort_by("row")
    events = pa.concat_tables([training, test.select(training.column_names)])
    dataset, user_ids = replace(store, events=events).build_dataset()

    # A timestamp or an order that spans the boundary must not move events across it.
    timestamps = dataset.events.time.copy()
    timestamps[: len(training)] = timestamps[: len(training)].clip(max=test_start - 1)
    timestamps[len(training) :] = timestamps[len(training) :].clip(min=test_start)
    return replace(dataset, events=replace(dataset.events, time=timestamps)), user_ids, test_start
