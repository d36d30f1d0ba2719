"""A worker that is ready compiles nothing more."""

import subprocess
import sys

import pytest

from tests.shop import add_events

SERVE_REQUESTS = """
from fastapi.testclient import TestClient
from pgcn.settings import load_settings
from pgcn.web import create_app
import numba, sys

def count_signatures():
    modules = [sys.modules[name] for name in list(sys.modules) if name.startswith("pgcn.model")]
    return {
        name: len(value.signatures) for module in modules for name, value in vars(module).items()
        if isinstance(value, numba.core.dispatcher.Dispatcher)
    }

PATHS = [f"users/{user}/recommendations" for user in ("user-0", "ann", "nobody")]
PATHS += ["users/ann/buy-again", "items/tea-1/similar", "items/tea-1/bought-together", "popular"]
OPTIONS = "", "exclude_seen=false&explain=true", "max_per=category:1&offset=700", "exclude=tea-1"
OPTIONS += "novelty=1&diversity=1&max_per=category:2", "strategy=latest&novelty=0.3"
PATHS.append("users/ann/recently-viewed")

with TestClient(create_app(load_settings()), base_url="http://localhost") as client:
    before = count_signatures()
    for options in OPTIONS:
        for path in PATHS:
            cursor = client.get(f"/{path}?k=2&{options}").raise_for_status().json()["next"]
            client.get(f"/{path}?cursor={cursor or ''}").raise_for_status()
    for body in ({"history": ["tea-1"]}, {"user_id": "ann", "candidates": ["tea-1", "x"]}):
        client.post("/recommendations", json=body).raise_for_status()
    for path in (*PATHS[:3], "items/tea-1/similar", "items/tea-1/bought-together"):
        query = "user_id=ann&" * path.startswith("items") + "rotation=1&explore=2&min_score=0"
        client.get(f"/{path}?{query}").raise_for_status()
    client.get("/items/tea-1/audience").raise_for_status()
    assert any(before.values())
    print([name for name, count in count_signatures().items() if count != before[name]])
"""


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_requests_need_no_kernel_that_the_warm_up_skipped(shop, pgcn):
    types = ["view", "purchase", "dislike", "return"] * 100
    add_events(
        shop,
        [
            {"user_id": "ann", "item_id": f"tea-{n % 7}", "type": name, "order_id": "1"}
            for n, name in enumerate(types)
        ],
    )
    command = [sys.executable, "-c", SERVE_REQUESTS]
    assert subprocess.check_output(command, env=pgcn.build_environment(), text=True) == "[]\n"
