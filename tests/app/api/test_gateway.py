import asyncio

import pytest
from fastapi import Request
from fastapi.testclient import TestClient

from pgcn.api.access import AccessLevel, AccessPolicy
from pgcn.settings import Settings
from pgcn.web import create_app

pytestmark = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)

AUTH_HEADERS = {"Authorization": "Bearer secret"}


@pytest.fixture
def app(store, settings):
    return create_app(Settings(_env_file=None, **settings.model_dump() | {"api_key": "secret"}))


def test_added_middleware_sees_every_request_and_its_route(app):
    traced_routes = []

    class TracingMiddleware:
        def __init__(self, app):
            self.app = app

        async def __call__(self, scope, receive, send):
            await self.app(scope, receive, send)
            if scope["type"] == "http":
                traced_routes.append(scope["route"].path)

    app.add_middleware(TracingMiddleware)

    @app.middleware("http")
    async def add_route_header(request, call_next):
        response = await call_next(request)
        response.headers["X-Route"] = request.scope["route"].path
        return response

    with TestClient(app, headers=AUTH_HEADERS) as api:
        responses = [
            api.post("/interactions", json={"user_id": "a/b", "item_id": "tea"}),
            api.post("/interactions", json={}),
            api.get("/users/a%2Fb/recommendations"),
            api.get("/users/a/recommendations", headers={"Authorization": "Bearer wrong"}),
            api.get("/popular"),
        ]
    assert [response.status_code for response in responses] == [201, 422, 200, 401, 200]
    routes = 2 * ["/interactions"] + 2 * ["/users/{user_id}/recommendations"] + ["/popular"]
    assert traced_routes == [response.headers["x-route"] for response in responses] == routes


def test_route_without_policy_requires_admin_key(app):
    app.get("/new")(lambda: "data")
    api = TestClient(app)
    assert (api.get("/new").status_code, api.get("/new", headers=AUTH_HEADERS).status_code) == (
        401,
        200,
    )


def test_access_policy_limits_body_size_and_media_type(app):
    @app.post("/upload")
    @AccessPolicy(AccessLevel.OPEN, max_bytes=1 << 20, media_type="text/csv", is_streamed=True)
    async def upload(request: Request):
        return sum([len(chunk) async for chunk in request.stream()])

    api = TestClient(app, headers={"Content-Type": "text/csv"})
    max_body = bytes(1 << 20)
    assert api.post("/upload", content=max_body).json() == len(max_body)
    for body in (max_body + b"1", iter([max_body, b"1"])):
        assert api.post("/upload", content=body).json() == {
            "detail": "a body may have at most 1 MiB"
        }
    assert api.post("/upload", content="1", headers={"Content-Type": "a/b"}).status_code == 415


def test_missing_content_type_defaults_to_json(app):
    with TestClient(app, headers=AUTH_HEADERS) as api:
        assert api.post("/recommendations", content='{"k": 1}').status_code == 200


@pytest.mark.parametrize("path", [b"/interactions", b"/recommendations"])
def test_stalled_body_times_out(app, monkeypatch, path):
    monkeypatch.setattr("pgcn.api.gateway._BODY_TIMEOUT_SECONDS", 0.05)
    headers = [(b"authorization", b"Bearer secret"), (b"content-length", b"9")]
    scope = {"type": "http", "method": "POST", "raw_path": path, "headers": headers}
    responses = asyncio.Queue()
    asyncio.run(app(scope | {"query_string": b""}, asyncio.Queue().get, responses.put))
    assert responses.get_nowait()["status"] == 408
