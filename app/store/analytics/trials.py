"""How much exposure `explore` has given each item.

A bitmap of hashed viewers makes each user count once for an item, and stores no user id.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from sqlalchemy import Connection, select
from xxhash import xxh3_64_intdigest

from pgcn import times
from pgcn.model.ranking.exposure import TRIAL, ItemTrials, estimate_visibility
from pgcn.store.dialects import get_dialect
from pgcn.store.query import Query
from pgcn.store.schema import item_trials
from pgcn.store.state import increment_counter

_BITMAP_SIZE = 2048
_ANONYMOUS_PERIOD = 60 * times.SECOND  # The lists with no user count as one user for this long.
_BATCH_SIZE = 5000

_READ = Query("""
    SELECT item_id, exposure, prior_demand, viewers
    FROM {texts} AS given CROSS JOIN item_trials WHERE item_id = given.value
""")
_DELETE = Query(
    "DELETE FROM item_trials WHERE item_id IN (SELECT given.value FROM {texts} AS given)"
)


class ExploredItem(NamedTuple):
    """An item that a served list had with the source `explore`."""

    item_id: str
    position: int  # from 1
    demand: float  # the item's `ItemFeatureStore.demand` at `timestamp`
    user_id: str | None
    timestamp: int


def add_exposure(connection: Connection, explored: Sequence[ExploredItem]) -> None:
    """Add each item's new viewers to its exposure, weighted by the visibility of its position."""
    rows = _READ.fetch_rows(connection, list({item.item_id for item in explored}))
    trials = {row[0]: (row[1], row[2], int.from_bytes(row[3])) for row in rows}
    changed = set()
    for item_id, position, demand, user_id, timestamp in explored:
        exposure, prior_demand, viewers = trials.get(item_id, (0.0, demand, 0))
        key = f"{item_id} {user_id or timestamp // _ANONYMOUS_PERIOD}"
        if not viewers & (bit := 1 << xxh3_64_intdigest(key.encode()) % _BITMAP_SIZE):
            # This viewer also stands for those whose bits were already set by others.
            exposure += estimate_visibility(position) / (1 - viewers.bit_count() / _BITMAP_SIZE)
            trials[item_id] = exposure, prior_demand, viewers | bit
            changed.add(item_id)
    if changed:
        revision = increment_counter(connection, "revision")
        _DELETE.execute_with_list(connection, list(changed))
        get_dialect(connection).insert_rows(
            connection,
            "item_trials (item_id, exposure, prior_demand, viewers, revision)",
            [
                (item_id, exposure, prior_demand, viewers.to_bytes(_BITMAP_SIZE // 8), revision)
                for item_id, (exposure, prior_demand, viewers) in trials.items()
                if item_id in changed
            ],
        )


def iterate_changed_trials(connection: Connection, since: int) -> Iterator[ItemTrials]:
    """Yield batches of the trials that changed after the revision `since`."""
    query = select(item_trials.c.item_id, item_trials.c.exposure, item_trials.c.prior_demand)
    result = connection.execute(query.where(item_trials.c.revision > since))
    for rows in result.partitions(_BATCH_SIZE):
        yield ItemTrials([row[0] for row in rows], np.array([row[1:] for row in rows], TRIAL))
