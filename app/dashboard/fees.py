"""The Overview's likely fees, and the action that withdraws or restores one."""

import time
from typing import NamedTuple
from weakref import WeakKeyDictionary

from fastapi import APIRouter

from pgcn.analytics.fees import LikelyFee, find_likely_fees
from pgcn.api import items
from pgcn.api.service import CurrentService
from pgcn.dashboard.explorer import QueryId
from pgcn.store.database import Store

router = APIRouter(prefix="/dashboard/fees", include_in_schema=False)

_MAX_FEES = 12
# The Overview polls, so a slow detection is repeated within a small share of the worker's time.
_SLOW_SECONDS, _MAX_TIME_SHARE = 0.2, 0.005


class _CacheEntry(NamedTuple):
    fees: list[LikelyFee]
    revision: int
    expiry_time: float


_cache: WeakKeyDictionary[Store, _CacheEntry] = WeakKeyDictionary()


def load_likely_fees(store: Store, revision: int) -> list[LikelyFee]:
    """Return the fees to offer. `revision` is that of the store's state."""
    entry, start_time = _cache.get(store), time.monotonic()
    if not entry or (entry.revision != revision and entry.expiry_time <= start_time):
        with store.read() as connection:
            fees = find_likely_fees(connection)[:_MAX_FEES]
        duration = time.monotonic() - start_time
        lifetime = duration / _MAX_TIME_SHARE if duration > _SLOW_SECONDS else 0
        entry = _cache[store] = _CacheEntry(fees, revision, start_time + lifetime)
    return entry.fees


@router.post("/withdraw", status_code=204)
def withdraw_fee(service: CurrentService, item_id: QueryId) -> None:
    items.change_item(service, item_id, {"available": False})


@router.post("/restore", status_code=204)
def restore_fee(service: CurrentService, item_id: QueryId) -> None:
    items.change_item(service, item_id, {"available": True})
