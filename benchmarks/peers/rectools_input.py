"""Events in the form that RecTools reads."""

import numpy as np
import pandas as pd
from rectools import Columns
from rectools.dataset import Dataset

from pgcn.model.data.dataset import Events


def to_rectools_dataset(events: Events) -> Dataset:
    """Each event gets a time of its own, so that equal timestamps keep their order."""
    events = events.take(np.argsort(events.time, kind="stable"))
    columns = {
        Columns.User: events.user,
        Columns.Item: events.item,
        Columns.Weight: 1.0,
        Columns.Datetime: pd.to_datetime(np.arange(len(events)), unit="s"),
    }
    return Dataset.construct(pd.DataFrame(columns))
