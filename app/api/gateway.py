"""The gateway that every request passes: request metrics, authentication and body limits."""

import asyncio
from copy import copy
from dataclasses import replace
from time import perf_counter
from typing import Any

from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pgcn.api.access import (
    JSON_MEDIA_TYPE,
    AccessLevel,
    AccessPolicy,
    Authenticator,
    Headers,
    get_access_policy,
)
from pgcn.api.service import Service

_BODY_TIMEOUT_SECONDS = 30
_MIN_UPLOAD_BYTES_PER_SECOND = 1 << 19  # A streamed upload at this rate never times out.
_MAX_BYTES_IN_FLIGHT = 64 << 20
_MAX_REQUESTS_IN_FLIGHT = 2048
# Limits for requests whose key is in the unread body, so that they cannot starve the others.
_MAX_UNAUTHENTICATED_IN_FLIGHT = 64
_MAX_UNAUTHENTICATED_BYTES = 1 << 19


class _RequestUsage:
    labels = ("any", "unmatched")
    body_bytes = 0
    is_unauthenticated = False


class GatewayApp(FastAPI):
    """A FastAPI application that enforces each route's `AccessPolicy` before running it."""

    def __init__(self, service: Service, **options: Any) -> None:
        super().__init__(**options)
        self.service = service
        self.authenticator = Authenticator(service.settings, service.store)
        self._requests_in_flight = 0
        self._bytes_in_flight = 0
        self._unauthenticated_in_flight = 0

    def build_middleware_stack(self) -> ASGIApp:
        # This runs before the first request, so it covers routes that were added from outside.
        self.router.routes = [self._wrap_route(route) for route in self.routes]
        return super().build_middleware_stack()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await super().__call__(scope, receive, send)
        start_time, status = perf_counter(), 500

        async def send_and_record_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        # Routes match the undecoded path, so that a %2F in an id is no separator.
        scope["path"] = scope["raw_path"].decode("latin-1")
        scope["pgcn.usage"] = usage = _RequestUsage()
        self._requests_in_flight += 1
        try:
            await super().__call__(scope, receive, send_and_record_status)
        finally:
            self._requests_in_flight -= 1
            self._bytes_in_flight -= usage.body_bytes
            self._unauthenticated_in_flight -= usage.is_unauthenticated
            self.service.metrics.count_request(*usage.labels, status, perf_counter() - start_time)

    def _wrap_route(self, route: Any) -> Any:
        policy, route_app = get_access_policy(route.endpoint), route.app
        labels = (min(route.methods), route.path)

        async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
            scope["pgcn.usage"].labels = labels
            headers: Headers = dict(scope["headers"])
            await self.authenticator.authorize(policy.level, scope["method"], headers)
            is_overloaded = self._requests_in_flight > _MAX_REQUESTS_IN_FLIGHT
            if is_overloaded and policy.level is not AccessLevel.PROBE:
                raise _build_overload_error()
            if headers.get(b"content-length", b"0") != b"0" or b"transfer-encoding" in headers:
                receive = self._limit_body(scope, receive, policy, headers)
            if policy.skips_parsing:
                response = await route.endpoint(Request(scope, receive))
                await response(scope, receive, send)
            else:
                await route_app(scope, receive, send)

        wrapped_route = copy(route)  # A module's routes are shared by all applications.
        wrapped_route.app = handle_request
        return wrapped_route

    def _limit_body(
        self, scope: Scope, receive: Receive, policy: AccessPolicy, headers: Headers
    ) -> Receive:
        """Wrap `receive` to enforce the size and media type of `policy`, and the body timeout."""
        usage: _RequestUsage = scope["pgcn.usage"]
        if self.authenticator.expects_key_in_body(policy.level, headers):
            policy = replace(policy, max_bytes=_MAX_UNAUTHENTICATED_BYTES)
            usage.is_unauthenticated = True
            self._unauthenticated_in_flight += 1
            if self._unauthenticated_in_flight > _MAX_UNAUTHENTICATED_IN_FLIGHT:
                raise _build_overload_error()
        if int(headers.get(b"content-length", 0)) > policy.max_bytes:
            raise _build_size_error(policy)
        if b"content-type" not in headers:
            scope["headers"] = [*scope["headers"], (b"content-type", JSON_MEDIA_TYPE.encode())]
        media_type = (
            headers.get(b"content-type", JSON_MEDIA_TYPE.encode()).decode("latin-1").lower()
        )
        if not media_type.startswith(policy.media_type):
            raise HTTPException(415, f"send the body as `Content-Type: {policy.media_type}`")
        start_time, byte_count, is_complete = perf_counter(), 0, False

        async def receive_with_limits() -> Message:
            nonlocal byte_count, is_complete
            if is_complete:
                return await receive()
            if "pgcn.is_body_complete" in scope:  # Already buffered, so no timer is needed.
                message = await receive()
            else:
                extra_seconds = (
                    byte_count / _MIN_UPLOAD_BYTES_PER_SECOND if policy.is_streamed else 0
                )
                message = await _receive_with_timeout(
                    receive, start_time, _BODY_TIMEOUT_SECONDS + extra_seconds
                )
            if message["type"] == "http.disconnect":
                raise HTTPException(499, "the client disconnected")
            byte_count += len(message["body"])
            is_complete = not message.get("more_body")
            if byte_count > policy.max_bytes:
                raise _build_size_error(policy)
            if not policy.is_streamed:
                usage.body_bytes = byte_count
                self._bytes_in_flight += len(message["body"])
                if not is_complete and self._bytes_in_flight > _MAX_BYTES_IN_FLIGHT:
                    raise _build_overload_error()
            return message

        return receive_with_limits


async def _receive_with_timeout(receive: Receive, start_time: float, timeout: float) -> Message:
    try:
        async with asyncio.timeout(start_time + timeout - perf_counter()):
            return await receive()
    except TimeoutError:
        raise HTTPException(408, f"a body must arrive within {timeout:.0f} s") from None


def _build_size_error(policy: AccessPolicy) -> HTTPException:
    return HTTPException(413, f"a body may have at most {policy.max_bytes / 2**20:,g} MiB")


def _build_overload_error() -> HTTPException:
    return HTTPException(503, "the service is overloaded", {"Retry-After": "1"})
