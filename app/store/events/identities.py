"""Which ids are accounts, and which are a tracker's anonymous visitors.

Roles are stored as salted digests, so that they may outlive an erasure.
"""

from collections.abc import Collection, Iterable
from typing import Literal

from sqlalchemy import Connection

from pgcn.store.events import tombstones
from pgcn.store.query import Query

Role = Literal["account", "visitor", "sign-in"]

# SQLite needs the WHERE, to tell ON CONFLICT from the ON of a join.
_INSERT = Query("""
    INSERT INTO identities SELECT given.value FROM {texts} AS given WHERE TRUE
    ON CONFLICT DO NOTHING
""")
_SELECT_BY_DIGESTS = Query("""
    SELECT CAST({collect}(digest) AS TEXT)
    FROM {texts} AS given CROSS JOIN identities WHERE digest = given.value
""")
# With EXISTS, PostgreSQL may scan the whole table.
_WITH_ACCOUNT_DATA = Query("""
    SELECT CAST({collect}(given.value) AS TEXT) FROM {texts} AS given
    WHERE coalesce(
        (SELECT 1 FROM events WHERE user_id = given.value AND is_anonymous IS NULL LIMIT 1),
        (SELECT 1 FROM user_attributes WHERE user_id = given.value),
        (SELECT 1 FROM departures WHERE merged_into = given.value LIMIT 1)) = 1
""")


def record_roles(connection: Connection, roles: Iterable[tuple[Role, str]]) -> None:
    """Store each pair of a role and an id."""
    digest = tombstones.get_digest_function(connection)
    if digests := [digest(f"{role}\n{name}") for role, name in roles]:
        _INSERT.execute_with_list(connection, digests)


def find_with_role(connection: Connection, role: Role, names: Collection[str]) -> set[str]:
    """Return the `names` that were recorded with `role`."""
    digest = tombstones.get_digest_function(connection)
    by_digest = {digest(f"{role}\n{name}"): name for name in names}
    return {
        by_digest[found] for found in _SELECT_BY_DIGESTS.fetch_json(connection, list(by_digest))
    }


def find_accounts(connection: Connection, user_ids: Collection[str]) -> set[str]:
    """Return the `user_ids` that were a `userId` or a merge target, or have non-anonymous data."""
    if not user_ids:
        return set()
    accounts = find_with_role(connection, "account", user_ids)
    return accounts.union(_WITH_ACCOUNT_DATA.fetch_json(connection, list(set(user_ids) - accounts)))


def derive_surrogate_id(connection: Connection, account_id: str) -> str:
    """Return the user id for anonymous events whose `anonymousId` equals `account_id`.

    It depends on the store's salt, so a shopper cannot compute it.
    """
    return "anonymous:" + tombstones.get_digest_function(connection)(f"surrogate\n{account_id}")
