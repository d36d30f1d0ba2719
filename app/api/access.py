"""Authentication and authorization. A route with no `AccessPolicy` requires the admin key."""

from base64 import b64decode
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from hmac import compare_digest
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import cookie_parser

from pgcn.api.sessions import parse_session_ids
from pgcn.settings import Settings
from pgcn.store.database import Store
from pgcn.store.sessions import has_active_session

Headers = dict[bytes, bytes]

JSON_MEDIA_TYPE = "application/json"
_LOCAL_HOSTS = ("localhost", "127.0.0.1", "::1")


class AccessLevel(Enum):
    """The credentials that a route requires."""

    PROBE = auto()  # open under any host name, since orchestrators call by address
    OPEN = auto()  # needs no key, because it returns no stored data
    SHOP = auto()
    TRACKER = auto()  # as SHOP; without the header, the endpoint calls `check_write_key`
    METRICS = auto()  # as ADMIN, and the metrics key is accepted too
    ADMIN = auto()


@dataclass(frozen=True)
class AccessPolicy:
    """A route's access level and body limits. It decorates the endpoint, below `@router`."""

    level: AccessLevel = AccessLevel.ADMIN
    max_bytes: int = 16 << 20
    media_type: str = JSON_MEDIA_TYPE
    is_streamed: bool = False  # The endpoint writes `request.stream()` to disk as it comes.
    skips_parsing: bool = False  # The endpoint takes only `Request`, to save FastAPI's parsing.

    def __call__[Endpoint: Callable[..., Any]](self, endpoint: Endpoint) -> Endpoint:
        vars(endpoint)["admission"] = self
        return endpoint


def get_access_policy(endpoint: object) -> AccessPolicy:
    """Return the policy of `endpoint`, which defaults to `AccessLevel.ADMIN`."""
    return getattr(endpoint, "admission", AccessPolicy())


class Authenticator:
    """Checks a request's `Host`, origin, and key or session cookie."""

    def __init__(self, settings: Settings, store: Store) -> None:
        self._store = store
        # The last key is the admin key, so a single key grants every level.
        keys = (settings.api_key, settings.admin_key)
        self._keys = [key.get_secret_value().encode() for key in keys if key]
        self.admin_key = self._keys[-1] if self._keys else None
        metrics_key = settings.metrics_key
        self._metrics_key = metrics_key.get_secret_value().encode() if metrics_key else None
        # Checking `Host` prevents DNS rebinding. Requiring a key does too.
        names = (*_LOCAL_HOSTS, settings.host.lower(), *settings.allowed_hosts)
        hosts = {f"[{name}]" if name.count(":") > 1 else name for name in names}
        allows_any_host = "*" in hosts or (self._keys and not settings.allowed_hosts)
        self._hosts = None if allows_any_host else {host.encode() for host in hosts}

    async def authorize(self, level: AccessLevel, method: str, headers: Headers) -> None:
        """Check that a request with `method` and `headers` may call a route of `level`.

        Raises:
            HTTPException: 400 for an unknown `Host`, 401 for a missing or wrong key, and 403 for a
                cross-origin request or a key with too few privileges.
        """
        if level is AccessLevel.PROBE:
            return
        host = headers.get(b"host", b"").lower()
        if self._hosts and host not in self._hosts and host.rpartition(b":")[0] not in self._hosts:
            raise HTTPException(400, "this Host name is not in PGCN_ALLOWED_HOSTS")
        if _is_cross_origin(method, host, headers):
            raise HTTPException(403, "pages from another origin may not call this service")
        needs_key = self._keys or (level is AccessLevel.METRICS and self._metrics_key)
        if not needs_key or level is AccessLevel.OPEN or self.expects_key_in_body(level, headers):
            return
        if b"authorization" in headers or not await self._has_session(headers):
            self._check_authorization(level, headers)

    def expects_key_in_body(self, level: AccessLevel, headers: Headers) -> bool:
        """Whether the key must come from the body's `writeKey`, as no header carries one."""
        return level is AccessLevel.TRACKER and bool(self._keys) and b"authorization" not in headers

    def check_write_key(self, candidate_key: object) -> None:
        """Raise a 401 `HTTPException` unless `candidate_key` is valid or no key is set."""
        if self._keys:
            self._check_key(
                AccessLevel.TRACKER,
                str(candidate_key).encode(errors="replace") if candidate_key else b"",
            )

    async def _has_session(self, headers: Headers) -> bool:
        cookies = cookie_parser(headers.get(b"cookie", b"").decode("latin-1"))
        # The signature is verified first, so that a forged cookie causes no query.
        if not (self.admin_key and (session_ids := parse_session_ids(self.admin_key, cookies))):
            return False
        return await run_in_threadpool(has_active_session, self._store, session_ids)

    def _check_authorization(self, level: AccessLevel, headers: Headers) -> None:
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        candidate_key = token.strip() if scheme.lower() == b"bearer" else b""
        if level is AccessLevel.TRACKER and scheme.lower() == b"basic":
            with suppress(ValueError):  # The key is the user name, and may hold a colon.
                candidate_key = b64decode(token).rsplit(b":", 1)[0]
        self._check_key(level, candidate_key)

    def _check_key(self, level: AccessLevel, candidate_key: bytes) -> None:
        if (
            level is AccessLevel.METRICS
            and self._metrics_key
            and compare_digest(candidate_key, self._metrics_key)
        ):
            return
        matches = [compare_digest(candidate_key, key) for key in self._keys]
        if not any(matches):
            key_location = (
                "the write key" if level is AccessLevel.TRACKER else "`Authorization: Bearer KEY`"
            )
            raise HTTPException(
                401, f"send a valid key as {key_location}", {"WWW-Authenticate": "Bearer"}
            )
        if level in (AccessLevel.METRICS, AccessLevel.ADMIN) and not matches[-1]:
            raise HTTPException(403, "this route needs the admin key")


def _is_cross_origin(method: str, host: bytes, headers: Headers) -> bool:
    # `Sec-Fetch-Site` stays valid behind a proxy that rewrites `Host`. Navigation is allowed.
    if site := headers.get(b"sec-fetch-site"):
        is_link = method == "GET" and headers.get(b"sec-fetch-dest") == b"document"
        return site not in (b"same-origin", b"none") and not is_link
    origin = headers.get(b"origin")
    return origin is not None and origin.lower().partition(b"://")[2] != host
