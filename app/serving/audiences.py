"""An item's audience among the users of the store, a block of them at a time."""

from contextlib import AbstractContextManager
from itertools import compress, islice
from threading import Event
from typing import TypedDict

from pgcn import times
from pgcn.model.ranking.audience import ScoredUser, can_score_item, find_seed_items, rank_users
from pgcn.model.ranking.data_source import DataSource
from pgcn.serving.ranker import StoreRanker, raise_if_cancelled
from pgcn.store import catalog, histories
from pgcn.store.audience_candidates import iterate_candidate_users

_MIN_SCORED_USERS, _SCORED_USERS_PER_RESULT = 20_000, 5
_SPARE_USERS = 10


class Audience(TypedDict):
    model_version: int | None
    users: list[ScoredUser]


def compute_audience(
    ranker: StoreRanker,
    item_id: str,
    k: int,
    with_buyers: bool = False,
    at: int | None = None,
    cancelled: Event | None = None,
) -> Audience:
    """Return the `k` users who score the item highest. A large store scores only likely users.

    Raises:
        NotFound: There is no such item.
        Unavailable: `cancelled` was set.
    """
    with ranker.store.read() as connection:
        catalog.get_item(connection, item_id)
    if not can_score_item(ranker.item_store, item_id):
        return {"model_version": ranker.model.version, "users": []}
    timestamp = times.now() if at is None else at
    limit = max(_MIN_SCORED_USERS, _SCORED_USERS_PER_RESULT * k)
    user_ids = _select_users(ranker, item_id, timestamp, limit, cancelled)

    def open_data_source() -> AbstractContextManager[DataSource]:
        raise_if_cancelled(cancelled)
        return ranker.open_data_source()

    ranked = rank_users(
        ranker.pipeline, open_data_source, item_id, user_ids, with_buyers, timestamp
    )
    users = list(islice(ranked, k + _SPARE_USERS))
    with ranker.store.read() as connection:  # A user may have been erased in these seconds.
        has_events = histories.read_recent(connection, [user["user_id"] for user in users], 1)
    return {"model_version": ranker.model.version, "users": list(compress(users, has_events))[:k]}


def _select_users(
    ranker: StoreRanker, item_id: str, timestamp: int, limit: int, cancelled: Event | None
) -> list[str]:
    with ranker.store.read() as connection:
        first_users = histories.list_users(connection, "", limit + 1)
    if len(first_users) <= limit:
        return first_users
    best: list[tuple[float, str]] = []
    seed_items = find_seed_items(ranker.item_store, item_id, timestamp)
    for scores in iterate_candidate_users(ranker.store, seed_items):
        raise_if_cancelled(cancelled)
        best = sorted([*best, *zip(scores.values(), scores, strict=True)], reverse=True)[:limit]
    # Other users fill up to the limit, for an item that few have come near.
    return sorted(list(dict.fromkeys([user_id for _, user_id in best] + first_users))[:limit])
