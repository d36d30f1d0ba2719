import socket
import threading
import time
from contextlib import ExitStack, suppress

import httpx
import pytest
import uvicorn

from pgcn.api import connections
from pgcn.web import create_app
from tests.postgres import find_free_port
from tests.processes import wait_until

pytestmark = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)

HEALTH_REQUEST = b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n"
BAD_HOST_REQUEST = b"POST /interactions HTTP/1.1\r\nHost: elsewhere\r\n"


@pytest.fixture
def app(store, settings):
    return create_app(settings)


@pytest.fixture
def connect(app, monkeypatch):
    """Opens a connection to a server in this process, and sends it some bytes."""
    monkeypatch.setattr(connections, "_HEAD_TIMEOUT_SECONDS", 0.3)
    port = find_free_port()
    options = {"http": connections.BoundedConnection, "timeout_keep_alive": 75, "ws": "none"}
    server = uvicorn.Server(uvicorn.Config(app, port=port, log_config=None, **options))
    thread = threading.Thread(target=server.run)
    thread.start()
    wait_until(lambda: server.started)
    with ExitStack() as stack:

        def open_connection(data=b""):
            client = stack.enter_context(socket.create_connection(("127.0.0.1", port), 10))
            with suppress(ConnectionError):
                client.sendall(data)
            return client

        yield open_connection
    server.should_exit = True
    thread.join()


def read_status(client):
    """Return the next response's status code, or None if the server closes the connection."""
    response = b""
    with suppress(ConnectionError):
        while not response.endswith(b"}") and (chunk := client.recv(1 << 16)):
            response += chunk
    return int(response.split()[1]) if response else None


def test_head_size_and_header_count_are_limited(connect):
    def build_head(size):
        return (HEALTH_REQUEST + b"X: ").ljust(size - 4, b"x") + b"\r\n\r\n"

    assert read_status(connect(build_head(80 << 10))) == 200
    assert read_status(connect(build_head((80 << 10) + 1))) == 431
    assert read_status(connect(HEALTH_REQUEST + b"a: b\r\n" * 300)) == 431


def test_unfinished_large_heads_are_limited(connect, monkeypatch):
    monkeypatch.setattr(connections, "_HEAD_TIMEOUT_SECONDS", 60)
    monkeypatch.setattr(connections, "_MAX_LARGE_HEADS", 1)
    large = HEALTH_REQUEST + b"X: " + b"x" * 9000
    first = connect(large)
    assert read_status(connect(HEALTH_REQUEST + b"\r\n")) == 200
    assert read_status(connect(large)) == 503
    first.sendall(b"\r\n\r\n")
    assert read_status(first) == 200


def test_trailer_size_is_limited(connect, monkeypatch):
    monkeypatch.setattr(connections, "_HEAD_TIMEOUT_SECONDS", 60)
    client = connect(BAD_HOST_REQUEST + b"Transfer-Encoding: chunked\r\n\r\n0\r\n")
    assert read_status(client) == 400
    client.sendall(b"X: ".ljust(80 << 10, b"x"))
    assert read_status(client) == 431


@pytest.mark.parametrize(
    ("initial_bytes", "repeated_bytes"),
    [
        (HEALTH_REQUEST + b"X: ", b"x"),
        (HEALTH_REQUEST + b"\r\n", b"\r\n"),
        (BAD_HOST_REQUEST + b"Content-Length: 9999\r\n\r\n", b"x"),
    ],
)
def test_slow_bytes_do_not_reset_head_timeout(connect, initial_bytes, repeated_bytes):
    def send_slowly(client):
        for _ in range(200):
            client.sendall(repeated_bytes)
            time.sleep(0.05)

    with pytest.raises(ConnectionError):
        send_slowly(connect(initial_bytes))


def test_head_timeout_is_shorter_than_keep_alive_timeout(connect):
    served, rejected = (
        connect(HEALTH_REQUEST + b"\r\n"),
        connect(BAD_HOST_REQUEST + b"Content-Length: 2\r\n\r\n1"),
    )
    assert (read_status(served), read_status(rejected)) == (200, 400)
    rejected.sendall(b"2")
    assert [read_status(connect()), read_status(connect())] == [None, None]
    for client in (served, rejected):
        client.sendall(HEALTH_REQUEST + b"\r\n")
        assert read_status(client) == 200


@pytest.mark.parametrize("close_header", [b"", b"Connection: close\r\n"])
def test_pipelined_responses_without_body_are_complete_and_ordered(connect, close_header):
    head = HEALTH_REQUEST.replace(b"GET", b"HEAD")
    client = connect(head + b"\r\n" + HEALTH_REQUEST + b"\r\n" + head + close_header + b"\r\n")
    responses = b""
    while responses.count(b"\r\n\r\n") < 3 and (chunk := client.recv(1 << 16)):
        responses += chunk
    bodies = [
        response.partition(b"\r\n\r\n")[2] for response in responses.split(b"HTTP/1.1 200")[1:]
    ]
    assert bodies == [b"", b'{"status":"ok"}', b""]


def test_expect_header_gets_100_continue(connect):
    head = BAD_HOST_REQUEST.replace(b"elsewhere", b"localhost") + b"Content-Length: 2\r\n"
    client = connect(head + b"Expect: 100-continue\r\n\r\n")
    assert client.recv(100).startswith(b"HTTP/1.1 100")
    client.sendall(b"[]")
    assert read_status(client) == 201


@pytest.mark.parametrize("options", [b"Upgrade, HTTP2-Settings", b"Upgrade, close"])
@pytest.mark.parametrize("is_chunked", [False, True])
@pytest.mark.parametrize("write_size", [7, 1 << 16])
def test_an_upgrade_header_is_ignored_and_the_body_is_read(
    connect, monkeypatch, options, is_chunked, write_size
):
    monkeypatch.setattr(connections, "_HEAD_TIMEOUT_SECONDS", 60)
    body = b'{"user_id": "ann", "item_id": "mug"}'
    request = b"POST /interactions HTTP/1.1\r\nHost: localhost\r\nUpgrade: h2c\r\n"
    request += b"Connection: %s\r\nHTTP2-Settings: AAEAAEAA\r\n" % options
    if is_chunked:
        request += b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n0\r\n\r\n" % (len(body), body)
    else:
        request += b"Content-Length: %d\r\n\r\n%s" % (len(body), body)
    client = connect()
    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    for _ in range(1 if b"close" in options else 2):
        for offset in range(0, len(request), write_size):
            client.sendall(request[offset : offset + write_size])
            time.sleep(0.001)
        assert read_status(client) == 201


def test_pipelined_requests_with_an_upgrade_header_are_all_answered(connect):
    request = HEALTH_REQUEST + b"Upgrade: websocket\r\nConnection: upgrade\r\n\r\n"
    client = connect(request * 3 + HEALTH_REQUEST + b"Connection: close\r\n\r\n")
    assert client.makefile("rb").read().count(b'{"status":"ok"}') == 4


@pytest.mark.parametrize(
    ("head", "expected_status"),
    [
        (b"GET /healthz HTTP/1.1\r\n", 400),
        (b"GET /healthz HTTP/1.1\r\nUpgrade: h2c\r\nConnection: upgrade\r\n", 400),
        (b"GET /healthz HTTP/1.0\r\n", 200),
        (HEALTH_REQUEST + b"Host: localhost\r\n", 400),
        (b"GET http://[ HTTP/1.1\r\nHost: localhost\r\n", 400),
        (b"CONNECT localhost:80 HTTP/1.1\r\nHost: localhost\r\n", 400),
        (b"CONNECT /healthz HTTP/1.1\r\nHost: localhost\r\n", 405),
        (b"\x16\x03\x01", 400),
    ],
)
def test_an_irregular_head_gets_a_response_and_logs_no_error(
    connect, caplog, head, expected_status
):
    assert read_status(connect(head + b"\r\n")) == expected_status
    assert read_status(connect(HEALTH_REQUEST + b"\r\n")) == 200
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


def test_idle_connections_do_not_starve_probes(pgcn):
    ulimit_prefix = ["bash", "-c", 'ulimit -n 256 && exec "$@"', "-"]
    port = find_free_port()
    process = pgcn.start("serve", "--no-trainer", "--port", port, prefix=ulimit_prefix)
    server = pgcn.connect(process, port)
    for _ in range(400):
        pgcn.enter_context(socket.create_connection(("127.0.0.1", port)))
    assert httpx.get(f"{server.url}/readyz", trust_env=False).status_code == 200
    assert server.num_fds() < 200
    assert connections.KEEP_ALIVE_SECONDS > 60


def test_client_disconnect_cancels_slow_ranking(app, connect, monkeypatch):
    started = []

    def rank_slowly(cancelled):
        started.append(cancelled)
        cancelled.wait(30)

    def has_disconnect_count(count):
        return f'status="499"}} {count}.0' in app.service.metrics.render().decode()

    monkeypatch.setattr(
        app.service._read_batcher, "_process_batch", lambda jobs: [rank_slowly] * len(jobs)
    )
    deep_page = b"GET /users/a/recommendations?offset=9999 HTTP/1.1\r\nHost: localhost\r\n\r\n"
    running = [connect(deep_page) for _ in range(2)]
    wait_until(lambda: len(started) == 2)
    for _ in range(4):
        connect(deep_page).close()
    wait_until(lambda: has_disconnect_count(4))
    assert not any(cancelled.is_set() for cancelled in started)
    for client in running:
        client.close()
    wait_until(lambda: has_disconnect_count(6))
    app.service._slow_read_executor.shutdown()
    assert [cancelled.is_set() for cancelled in started] == [True, True]
