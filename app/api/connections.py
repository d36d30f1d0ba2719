"""Limits on a connection's memory and idle time, which uvicorn does not enforce."""

import asyncio
import json
import resource
from functools import cache
from http import HTTPStatus
from typing import ClassVar

from httptools import HttpParserUpgrade, HttpRequestParser
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

# Longer than load balancers keep an idle connection, so that they never reuse one that we close.
KEEP_ALIVE_SECONDS = 75
_HEAD_TIMEOUT_SECONDS = 10
_MAX_HEAD_BYTES = 80 << 10  # The parser's longest URL, and 16 KiB of headers.
_MAX_HEADERS = 200
_LARGE_HEAD_BYTES = 8 << 10
_MAX_LARGE_HEADS = 64
_MAX_CONNECTIONS = 4096
_RESERVED_DESCRIPTORS = 128


@cache
def _get_connection_limit() -> int:
    """Running out of file descriptors would stop probes and the store too."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    required = _MAX_CONNECTIONS + _RESERVED_DESCRIPTORS
    allowed = required if hard == resource.RLIM_INFINITY else min(required, hard)
    if 0 <= soft < allowed:
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
    return max(allowed - _RESERVED_DESCRIPTORS, allowed // 2)


class _CoalescingTransport:
    """Sends a response's head and body in one system call, which saves about 10% of the CPU."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._head = b""
        self.is_closing = transport.is_closing

    def write(self, data: bytes) -> None:
        if not self._head and data.startswith(b"HTTP/1.1 2"):
            self._head = data
        else:
            self._transport.write(self._head + data)
            self._head = b""

    def flush(self) -> None:
        if self._head and not self.is_closing():
            self.write(b"")

    def close(self) -> None:
        self.flush()
        self._transport.close()


class _RequestParser(HttpRequestParser):
    """Records where a request with `Upgrade` ends, where httptools would raise to uvicorn."""

    has_upgrade_header = False  # Set by the protocol's callback.
    body_offset = 0  # In the data that was fed last.

    def __init__(self, protocol: HttpToolsProtocol) -> None:
        super().__init__(protocol)
        # A request with `Connection: close` gets its response, whatever follows it.
        self.set_dangerous_leniencies(lenient_data_after_close=True)

    def feed_data(self, data: bytes | bytearray | memoryview) -> None:  # type: ignore[override]
        try:
            super().feed_data(data)
        except HttpParserUpgrade as upgrade:
            if not self.has_upgrade_header:  # CONNECT
                raise
            self.body_offset = upgrade.args[0]


class BoundedConnection(HttpToolsProtocol):
    """Uvicorn's HTTP/1.1 protocol, with limits on request heads and idle connections.

    A request's head is its first line and its headers. Trailers count as a head too.
    An `Upgrade` header is ignored, as RFC 9110 allows, so the request's body is still read.
    """

    _open_connections: ClassVar[set[BoundedConnection]] = set()
    # Connections with no pending request, oldest first.
    _idle_connections: ClassVar[dict[BoundedConnection, None]] = {}
    _large_head_connections: ClassVar[set[BoundedConnection]] = set()

    _head_byte_count = 0
    _pending_response_count = 0
    _is_reading_head = False
    _is_between_requests = False
    _timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.parser = self._parser = _RequestParser(self)
        self._response_transport = _CoalescingTransport(transport)
        self._open_connections.add(self)
        self._idle_connections[self] = None
        self._set_timeout(_HEAD_TIMEOUT_SECONDS)
        if len(self._open_connections) > _get_connection_limit():
            next(iter(self._idle_connections))._abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._open_connections.discard(self)
        self._clear_idle_state()
        del self._parser  # It refers to this connection.
        super().connection_lost(exc)

    def data_received(self, data: bytes | memoryview) -> None:
        self._is_between_requests = False
        offset = 0
        while offset < len(data) and not self.transport.is_closing():
            # In chunks, since the parser does not say where in its input a head began.
            chunk_size = min(_LARGE_HEAD_BYTES, _MAX_HEAD_BYTES - self._head_byte_count)
            chunk = data[offset : offset + chunk_size]
            self._head_byte_count += len(chunk)
            super().data_received(chunk)
            if self._parser.has_upgrade_header:
                offset += self._parser.body_offset
                self._reparse_without_upgrade()
            else:
                offset += len(chunk)
            if self._head_byte_count or self._is_reading_head:
                self._check_unfinished_head()
        # Uvicorn cancels its own timeout at the first byte, whatever follows.
        if self in self._idle_connections:
            if self._is_between_requests:  # The rest of a rejected body has arrived.
                self._set_timeout(self.timeout_keep_alive)
            elif not self._timer or self._timer.when() > self.loop.time() + _HEAD_TIMEOUT_SECONDS:
                self._set_timeout(_HEAD_TIMEOUT_SECONDS)

    def on_message_begin(self) -> None:
        self._is_reading_head = True
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        if self._parser.should_upgrade() and self._parser.get_method() != b"CONNECT":
            self._parser.has_upgrade_header = True
            return
        is_large = self._head_byte_count > _LARGE_HEAD_BYTES or len(self.headers) > _MAX_HEADERS
        self._head_byte_count, self._is_reading_head = 0, False
        self._pending_response_count += 1
        self._clear_idle_state()
        super().on_headers_complete()
        self.cycle.transport = self._response_transport  # type: ignore[assignment]
        if is_large:  # Close after the response: an idle connection would retain the head.
            self.shutdown()

    def on_body(self, body: bytes) -> None:
        self._head_byte_count = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self._parser.has_upgrade_header:
            return
        self._head_byte_count, self._is_between_requests = 0, True
        self.scope["pgcn.is_body_complete"] = True  # type: ignore[typeddict-unknown-key]
        super().on_message_complete()

    def on_response_complete(self) -> None:
        self._response_transport.flush()
        self._pending_response_count -= 1
        if not self._pending_response_count and self in self._open_connections:
            self._idle_connections[self] = None
        super().on_response_complete()

    def pause_writing(self) -> None:
        self._set_timeout(self.timeout_keep_alive)  # For a client that has stopped reading.
        super().pause_writing()

    def resume_writing(self) -> None:
        if self not in self._idle_connections:
            self._clear_idle_state()
        super().resume_writing()

    def _reparse_without_upgrade(self) -> None:
        """Feed the head to a new parser, because httptools skips an upgrade request's body."""
        method, version = self._parser.get_method(), self._parser.get_http_version().encode()
        lines = [b"%s %s HTTP/%s" % (method, self.url, version)]
        lines += [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
        self.parser = self._parser = _RequestParser(self)
        super().data_received(b"\r\n".join([*lines, b"", b""]))

    def _check_unfinished_head(self) -> None:
        if self._head_byte_count >= _MAX_HEAD_BYTES or len(self.headers or ()) > _MAX_HEADERS:
            limits = f"{_MAX_HEADERS} headers, of {_MAX_HEAD_BYTES >> 10} KiB with its URL"
            self._reject(431, f"a request may have at most {limits}")
        elif self._head_byte_count > _LARGE_HEAD_BYTES:
            self._large_head_connections.add(self)
            if len(self._large_head_connections) > _MAX_LARGE_HEADS:
                self._reject(503, "the service is overloaded")

    def _reject(self, status: int, detail: str) -> None:
        if self in self._idle_connections and not self.transport.is_closing():
            body = json.dumps({"detail": detail}).encode()
            head = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\n"
            head += "content-type: application/json\r\nconnection: close\r\n"
            head += "retry-after: 1\r\n" if status == 503 else ""
            self.transport.write(f"{head}content-length: {len(body)}\r\n\r\n".encode() + body)
        self._abort()

    def _set_timeout(self, timeout: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self.loop.call_later(timeout, self._abort)

    def _clear_idle_state(self) -> None:
        self._idle_connections.pop(self, None)
        self._large_head_connections.discard(self)
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _abort(self) -> None:
        self._clear_idle_state()
        self.transport.abort()
