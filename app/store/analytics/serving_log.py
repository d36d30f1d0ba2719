"""The lists served under placements, retained for as long as a click may refer to one.

A row is a block of lists from one worker. A recommendation id is the block id plus the list's index
in it. The log stores no user ids: the click event supplies the user.
"""

import re
import secrets
import zlib
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import orjson
from sqlalchemy import Connection, delete, select

from pgcn import times
from pgcn.store.database import Store
from pgcn.store.dialects import get_dialect
from pgcn.store.query import Query
from pgcn.store.schema import clicks, serving_log, user_lists

RETENTION_DAYS = 14

_ID_PATTERN = re.compile(r"([0-9a-f]{23})-(0|[1-9][0-9]{0,3})")
_DELETE_BATCH_SIZE = 500

_FROM_GIVEN_BLOCKS = "FROM {texts} AS given CROSS JOIN list_log WHERE block = given.value"
_READ = Query(f"SELECT block, lists {_FROM_GIVEN_BLOCKS}")
_EXISTING_BLOCKS = Query(f"SELECT block {_FROM_GIVEN_BLOCKS}")


class LoggedList(NamedTuple):
    placement: str | None  # None in a holdout, whose items only the shop knows
    experiment: int | None
    offset: int
    item_ids: Sequence[str]


def generate_block_id(timestamp: int) -> str:
    """Return a random id that sorts by `timestamp`. The block's lists must all be from that day."""
    return _format_time_prefix(timestamp) + secrets.token_hex(6)


def get_block_day(block: str) -> int:
    """Return the day number since 1970 that the block id encodes."""
    return int(block[:11], 16) * 1000 // times.DAY


def format_recommendation_id(block: str, index: int) -> str:
    """Return the id of the list at `index` in `block`."""
    return f"{block}-{index}"


def parse_recommendation_id(recommendation_id: str) -> tuple[str, int] | None:
    """Return (block id, list index), or None if the id has another system's format."""
    match = _ID_PATTERN.fullmatch(recommendation_id)
    return (match[1], int(match[2])) if match else None


def serialize_lists(lists: Sequence[Sequence[object]]) -> bytes:
    """Compress `lists`, which are plain tuples with the fields of `LoggedList`."""
    return zlib.compress(orjson.dumps(lists), 1)


def append_blocks(connection: Connection, blocks: Mapping[str, bytes]) -> bool:
    """Insert `blocks`. Return False if they exist, as after a commit whose response was lost."""
    if _EXISTING_BLOCKS.execute_with_list(connection, list(blocks)).first():
        return False
    get_dialect(connection).insert_rows(connection, "list_log (block, lists)", list(blocks.items()))
    return True


def read_lists(
    connection: Connection, locations: Collection[tuple[str, int]]
) -> dict[tuple[str, int], LoggedList | None]:
    """Return the list at each (block id, index) of `locations`.

    A location whose block is missing is omitted. One whose index is out of range maps to None.
    """
    indices_by_block: dict[str, list[int]] = {}
    for block, index in locations:
        indices_by_block.setdefault(block, []).append(index)
    lists_by_location = {}
    for block, serialized in _READ.fetch_rows(connection, list(indices_by_block)):
        lists = orjson.loads(zlib.decompress(serialized))
        for index in indices_by_block[block]:
            lists_by_location[block, index] = (
                LoggedList(*lists[index]) if index < len(lists) else None
            )
    return lists_by_location


def delete_expired_blocks(store: Store) -> None:
    """Delete blocks and users' lists older than `RETENTION_DAYS`, and clicks that await them."""
    timestamp = times.now() - RETENTION_DAYS * times.DAY
    cutoff = _format_time_prefix(timestamp)
    for key, is_expired in (
        (serving_log.c.block, serving_log.c.block < cutoff),
        (clicks.c.event, clicks.c.awaited_block < cutoff),
        (user_lists.c.id, user_lists.c.timestamp < timestamp),
    ):
        expired = select(key).where(is_expired).limit(_DELETE_BATCH_SIZE)
        while True:
            with store.read() as connection:
                if not (keys := connection.scalars(expired).all()):
                    break
            with store.write() as connection:
                connection.execute(delete(key.table).where(key.in_(keys), is_expired))


def _format_time_prefix(timestamp: int) -> str:
    return f"{timestamp // 1000:011x}"
