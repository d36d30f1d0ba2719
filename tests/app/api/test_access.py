import re
from typing import get_args

import pytest

from pgcn.api.segment_messages import CallType
from pgcn.errors import UserError
from pgcn.settings import load_settings

OPEN_ROUTES = {"/healthz", "/readyz", "/docs", "/openapi.json", "/static/{path:path}"}
SHOP_ROUTES = {
    ("POST", "/interactions"),
    ("GET", "/users/{user_id}/recommendations"),
    ("POST", "/recommendations"),
    ("GET", "/items/{item_id}/similar"),
    ("GET", "/items/{item_id}"),
    ("GET", "/items/{item_id}/bought-together"),
    ("GET", "/users/{user_id}/buy-again"),
    ("GET", "/users/{user_id}/recently-viewed"),
    ("GET", "/popular"),
    ("POST", "/users/{user_id}/merge"),
    *(("POST", f"/v1/{call}") for call in ("batch", "import", "import/", *get_args(CallType))),
    *(("POST", f"/v1/{letter}") for letter in "btiapsg"),
}


@pytest.fixture
def database_url(tmp_path):
    return f"sqlite:///{tmp_path}/pgcn.db"


def get_status(key, api, method, route):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    response = api.request(method, re.sub("{.*?}", "1", route), headers=headers)
    api.cookies.clear()  # Signing in must not admit the requests that follow.
    return response.status_code


def list_protected_routes(api):
    routes = [
        (min(each.methods), each.path) for each in api.app.routes if each.path not in OPEN_ROUTES
    ]
    documented = api.get("/openapi.json").json()["paths"]
    assert set(documented) - OPEN_ROUTES <= {route for _, route in routes}
    return routes


def find_accessible_routes(api, key=None):
    """Return the protected routes that accept `key`."""
    return {
        each for each in list_protected_routes(api) if get_status(key, api, *each) not in (401, 403)
    }


@pytest.mark.parametrize("keys", [["api_key"], ["admin_key"], ["api_key", "admin_key"]])
def test_any_key_configuration_protects_every_route(start_api, api, keys):
    protected_api = start_api(**{name: f"secret-{name}" for name in keys})
    assert (
        find_accessible_routes(protected_api)
        == find_accessible_routes(protected_api, "wrong")
        == set()
    )
    accessible = find_accessible_routes(protected_api, f"secret-{keys[-1]}")
    assert (
        accessible == find_accessible_routes(api) | {("POST", "/dashboard/session")} > SHOP_ROUTES
    )
    pages = [route for method, route in list_protected_routes(api) if method == "GET"]
    assert {get_status(None, protected_api, "HEAD", route) for route in pages} == {401}
    assert protected_api.get("/readyz").status_code == 200


def test_api_key_grants_only_shop_routes(start_api):
    assert (
        find_accessible_routes(start_api(api_key="shop", admin_key="admin"), "shop") == SHOP_ROUTES
    )


def test_metrics_key_grants_only_metrics(start_api):
    api = start_api(api_key="shop", admin_key="admin", metrics_key="metrics")
    assert find_accessible_routes(api, "metrics") == {("GET", "/metrics")}
    statuses = [
        get_status(key, api, "GET", "/metrics") for key in ("metrics", "admin", "shop", None)
    ]
    assert statuses == [200, 200, 403, 401]


def test_a_metrics_key_alone_protects_metrics(start_api):
    api = start_api(metrics_key="metrics")
    statuses = [get_status(key, api, "GET", "/metrics") for key in ("metrics", "wrong", None)]
    assert statuses == [200, 401, 401]


@pytest.mark.parametrize("variable", ["PGCN_API_KEY", "PGCN_ADMIN_KEY"])
def test_the_metrics_key_must_differ_from_the_other_keys(monkeypatch, variable):
    monkeypatch.setenv(variable, "secret")
    monkeypatch.setenv("PGCN_METRICS_KEY", "secret")
    with pytest.raises(UserError, match="PGCN_METRICS_KEY: must differ"):
        load_settings()


def test_unknown_host_header_is_rejected(start_api):
    api = start_api(allowed_hosts="recs.internal,[fd00::1]")
    statuses = {
        host: api.get("/popular", headers={"Host": host}).status_code
        for host in (
            "localhost:8000",
            "[fd00::1]:8000",
            "recs.internal",
            "evil.example",
            "localhost.evil.example",
        )
    }
    assert list(statuses.values()) == [200, 200, 200, 400, 400]


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://evil.example"},
        {"Origin": "null"},
        {"Origin": "http://localhost:3000"},
        {"Sec-Fetch-Site": "same-site"},
    ],
)
def test_cross_origin_reads_and_writes_are_rejected(api, headers):
    event = {"user_id": "ann", "item_id": "tea"}
    for response in (
        api.post("/interactions", json=event, headers=headers),
        api.post("/models", headers=headers),
        api.get("/popular", headers=headers),
    ):
        assert response.status_code == 403
        assert "access-control-allow-origin" not in response.headers
    assert api.post("/interactions", json=event, headers={"Origin": "http://localhost"}).is_success


def test_non_json_content_type_is_rejected(api):
    response = api.post("/interactions", content="{}", headers={"Content-Type": "text/plain"})
    assert response.status_code == 415
