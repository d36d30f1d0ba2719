"""Make an installed release write a small store on each database, and record its responses.

python -m tests.app.upgrade.record_release RELEASE/bin/pgcn tests/app/upgrade/0.2.0.tar.xz

The archive of 0.1.0 has none of the entries that need a later release.
"""

import json
import re
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

from tests.postgres import Cluster, find_binaries
from tests.processes import Installation, wait_until
from tests.shop import START_TIME, build_shop_events, build_shop_items

RECIPES = ("live", "pgcn-c", "pgcn-a")
EDGE_CASE_EVENTS = [
    {"user_id": "user-1", "item_id": "toys-2", "type": "purchase", "value": 2, "event_id": "o/1"},
    {"user_id": "user-1", "item_id": "toys-9", "type": "dislike"},
    {"user_id": "José/7", "item_id": "茶", "type": "rating", "value": 4.5},
    {"user_id": "visitor", "item_id": "tea-4", "type": "cart", "event_id": "v/1"},
    {"user_id": "visitor", "item_id": "tea-5"},
    {"user_id": "gone", "item_id": "tea-5"},
]
LIST_REQUESTS = [
    *(("GET", f"/users/{user}/recommendations", None) for user in ("user-0", "user-1", "user-2")),
    ("GET", "/users/newcomer/recommendations", None),
    ("GET", "/users/user-3/recommendations?category=books&exclude_seen=false", None),
    ("POST", "/recommendations", {"history": ["tools-3"]}),
    ("POST", "/recommendations", {"history": ["tea-1", "tea-2", "books-7"], "k": 20}),
    *(("GET", f"/items/{item}/similar", None) for item in ("tea-1", "books-7")),
]

AT = START_TIME + 50_000  # Lists depend on the clock, so each request fixes it.
LIST_REQUESTS += [
    ("GET", "/items/tea-1/bought-together", None),
    ("POST", "/recommendations", {"basket": ["tea-1", "tea-2"]}),
    ("GET", "/users/user-1/buy-again", None),
]
ORDERS_CSV = "user_id,item_id,timestamp,price,order_id\n" + "".join(
    f"buyer,{item},{START_TIME + 35_000},2.5,o-7\n" for item in ("tea-1", "tea-2")
)
LIBRARY_SCRIPT = """
import json, sys, pgcn
calls = json.load(sys.stdin)
model = pgcn.fit("events.jsonl", "items.jsonl")
model.placements["tea"] = {"category": ["tea"], "k": 4}
model.save("model.pgcn")
print(json.dumps([[name, kwargs, getattr(model, name)(**kwargs)] for name, kwargs in calls]))
"""
LIBRARY_CALLS = [
    ("recommend", {"user_id": "user-0", "at": AT}),
    ("recommend", {"user_id": "user-4", "placement": "tea", "at": AT}),
    ("recommend", {"history": ["tools-3"], "at": AT}),
    ("similar", {"item_id": "books-7", "at": AT}),
    ("bought_together", {"item_id": "tea-1", "at": AT}),
]


def fix_time(request):
    method, path, body = request
    if body:
        return method, path, body | {"at": AT}
    return method, f"{path}{'&' if '?' in path else '?'}at={AT}", body


def record_analytics(send_request):
    """Store a placement, an experiment, a click and its purchase. Return what is reported."""
    send_request("PUT", "/placements/home", {"k": 4, "filter": "NOT category = 'toys'"})
    variants = [{"name": "popular", "options": {"strategy": "popular"}}, {"name": "personal"}]
    send_request("PUT", "/experiments/first", {"placement": "home", "variants": variants})
    served = send_request("GET", "/users/user-5/recommendations?placement=home")
    click = {"user_id": "user-5", "item_id": served["items"][0]["item_id"]}
    send_request(
        "POST", "/interactions", click | {"recommendation_id": served["recommendation_id"]}
    )
    send_request(
        "POST", "/interactions", click | {"type": "purchase", "price": 19.99, "order_id": "o-9"}
    )
    wait_until(lambda: send_request("GET", "/placements/home/report")["revenue"])
    return {
        "placement": send_request("GET", "/placements/home"),
        "report": send_request("GET", "/placements/home/report"),
        "experiment": send_request("POST", "/experiments/first/stop"),
    }


def record_store(pgcn):
    http = pgcn.serve("--no-trainer").http

    def send_request(method, path, body=None):
        return http.request(method, path, json=body).raise_for_status().json()

    edge_cases = [
        event | {"timestamp": START_TIME + 30_000 + n} for n, event in enumerate(EDGE_CASE_EVENTS)
    ]
    send_request("POST", "/interactions", build_shop_events(users=24) + edge_cases)
    send_request("PUT", "/items", build_shop_items())
    send_request("PATCH", "/items/tea-3", {"attributes": {"price": 4.5, "stock": {"de": 0}}})
    send_request("PATCH", "/items/tea-7", {"available": False})
    http.delete("/items/tools-4").raise_for_status()
    send_request("POST", "/users/user-0/merge", {"from_user_id": "visitor"})
    send_request("DELETE", "/users/gone")
    (pgcn.directory / "orders.csv").write_text(ORDERS_CSV)
    pgcn.run("import", "orders.csv")
    message = {"anonymousId": "cookie", "event": "Product Viewed", "timestamp": START_TIME + 36_000}
    message["timestamp"] = datetime.fromtimestamp(message["timestamp"], UTC).isoformat()
    send_request("POST", "/v1/track", message | {"properties": {"product_id": "tea-9"}})
    for recipe in RECIPES:
        pgcn.run("train", "--recipe", recipe, "--cold")
    late = {"user_id": "newcomer", "item_id": "tea-2", "timestamp": START_TIME + 40_000}
    send_request("POST", "/interactions", late)
    analytics = record_analytics(send_request)
    event_count = 24 * 6 + len(edge_cases) + 5
    wait_until(lambda: f"pgcn_stored_events {event_count}.0" in http.get("/metrics").text)

    lists = {}
    for version in (3, 2, 1):
        send_request("POST", f"/models/{version}/pin")
        lists[version] = [
            [*request, send_request(*request)] for request in map(fix_time, LIST_REQUESTS)
        ]
    pgcn.run("export", "events", "events.jsonl")
    pgcn.run("export", "items", "items.jsonl")
    tables = {
        name: list(map(json.loads, (pgcn.directory / f"{name}.jsonl").read_text().splitlines()))
        for name in ("events", "items")
    }
    return {
        "lists": lists,
        "models": send_request("GET", "/models")["models"],
        **tables,
        **analytics,
    }


def main(program, archive):
    with tempfile.TemporaryDirectory() as name, Cluster(find_binaries()) as cluster:
        directory, postgresql = Path(name), cluster.reset_database()
        for kind, url in {"sqlite": "sqlite:///pgcn.db", "postgresql": postgresql}.items():
            with Installation(directory, url, program) as pgcn:
                (directory / f"{kind}.json").write_text(json.dumps(record_store(pgcn)))
        with closing(sqlite3.connect(directory / "pgcn.db")) as database:
            # Lower-case hex matches PostgreSQL's dump, which halves the compressed archive.
            script = re.sub(r"X'\w+'", lambda blob: blob[0].lower(), "\n".join(database.iterdump()))
            (directory / "sqlite.sql").write_text(script)
        dump = [cluster.binaries / "pg_dump", "--format=custom", "--compress=0", postgresql]
        (directory / "postgresql.dump").write_bytes(subprocess.check_output(dump))
        library = [Path(program).with_name("python"), "-c", LIBRARY_SCRIPT]
        lists = subprocess.check_output(
            library, input=json.dumps(LIBRARY_CALLS).encode(), cwd=directory
        )
        (directory / "library.json").write_bytes(lists)
        with tarfile.open(archive, "w:xz") as tar:
            for file in ("sqlite.sql", "sqlite.json", "postgresql.dump", "postgresql.json"):
                tar.add(directory / file, file)
            for file in ("model.pgcn", "library.json"):
                tar.add(directory / file, file)


if __name__ == "__main__":
    main(*sys.argv[1:])
