"""Session cookies. The name holds the session id, and the value is its HMAC under the admin key.

Browsers send a host's cookies to all of its ports, so a fixed name would let one shop overwrite
another's cookie. A session is valid only while its row is in this shop's store.
"""

import hmac
import secrets
from collections.abc import Mapping

from pgcn import times
from pgcn.store import sessions
from pgcn.store.database import Store

COOKIE_PREFIX = "pgcn_session_"
LIFETIME_SECONDS = 12 * 3600


def create_session(store: Store, admin_key: bytes) -> tuple[str, str]:
    """Store a new session, and return its cookie's name and value."""
    session_id = secrets.token_hex(12)
    sessions.insert_session(store, session_id, times.now() + LIFETIME_SECONDS * times.SECOND)
    name = COOKIE_PREFIX + session_id
    return name, _sign_name(admin_key, name)


def revoke_sessions(store: Store, admin_key: bytes, cookies: Mapping[str, str]) -> list[str]:
    """Delete this shop's sessions among `cookies`, and return their cookie names."""
    session_ids = parse_session_ids(admin_key, cookies)
    deleted = sessions.delete_sessions(store, session_ids) if session_ids else []
    return [COOKIE_PREFIX + session_id for session_id in deleted]


def parse_session_ids(admin_key: bytes, cookies: Mapping[str, str]) -> list[str]:
    """Return the session ids of the `cookies` that `admin_key` signed."""
    return [
        name.removeprefix(COOKIE_PREFIX)
        for name, value in cookies.items()
        if name.startswith(COOKIE_PREFIX)
        and hmac.compare_digest(value.encode(), _sign_name(admin_key, name).encode())
    ]


def _sign_name(admin_key: bytes, name: str) -> str:
    return hmac.digest(admin_key, name.encode(), "sha256").hex()
