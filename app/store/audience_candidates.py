"""Finding the users whose latest events are on certain items, in one pass over the log."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from pgcn.store.database import Store
from pgcn.store.query import Query

_EVENTS_PER_RANGE = 100_000
_LAST_ID = "\U0010ffff" * 257  # No id sorts after it.

_END_OF_RANGE = Query("""
    SELECT user_id FROM events WHERE user_id > :after
    ORDER BY user_id LIMIT 1 OFFSET :events
""")
# IN makes one lookup for each event. SQLite would run a join as a scan of the seeds for each.
_EVENTS_ON_SEED_ITEMS = Query("""
    SELECT CAST({collect}({array}(user_id, item_id, (
        SELECT count(*) FROM (
            SELECT 1 FROM events AS later
            WHERE later.user_id = e.user_id AND later.timestamp > e.timestamp LIMIT 4
        ) AS few
    ))) AS TEXT)
    FROM events AS e
    WHERE user_id > :after AND user_id <= :through
        AND item_id || '' IN (SELECT given.value FROM {texts} AS given)
""")


def iterate_candidate_users(
    store: Store, seed_items: Mapping[str, float]
) -> Iterator[Mapping[str, float]]:
    """Yield a rough score for the users of each id range, holding no connection in between.

    An event counts half as much for each of the user's next few events.
    """
    after = ""
    while after != _LAST_ID:
        with store.read() as connection:
            end = _END_OF_RANGE.execute(connection, after=after, events=_EVENTS_PER_RANGE)
            through = end.scalar() or _LAST_ID
            events = _EVENTS_ON_SEED_ITEMS.fetch_json(
                connection, list(seed_items), after=after, through=through
            )
        scores: dict[str, float] = defaultdict(float)
        for user_id, item_id, later in events:
            scores[user_id] += seed_items[item_id] / 2**later
        yield scores
        after = through
