"""Time each page of the dashboard on a given store, through a real server.

python -m benchmarks.dashboard DATABASE_URL [--user ID]
"""

import sys
import tempfile
from pathlib import Path
from statistics import median
from urllib.parse import urlencode

import typer

from pgcn.store import lookups
from pgcn.store.database import Store
from tests.processes import Installation

LIMIT_MILLISECONDS = 300
REPEATS = 10


def build_page_urls(user_id: str, item_ids: list[str]) -> dict[str, str]:
    def build_url(name: str, **parameters: object) -> str:
        return f"/dashboard/{name}?{urlencode(parameters, doseq=True)}"

    return {
        "Overview": "/",
        "Models": build_url("models"),
        "Explorer": build_url("explorer"),
        "Search by id": build_url("explorer", q=user_id[:2]),
        "Search that reads every title": build_url("explorer", q="no such title"),
        "User": build_url("user", id=user_id),
        "Item": build_url("item", id=item_ids[0]),
        f"Playground after {len(item_ids)} clicks": build_url("playground", item=item_ids),
    }


def main(database_url: str, user: str | None = None) -> None:
    """The user whose page is timed is by default the latest event's."""
    store = Store(database_url)
    with store.read() as connection:
        latest = lookups.list_latest_events(connection, 20)
    pages = build_page_urls(user or latest[0].user_id, [event.item_id for event in latest])

    slowest = 0.0
    url = store.url.render_as_string(hide_password=False)
    with (
        tempfile.TemporaryDirectory() as directory,
        Installation(Path(directory), url) as installation,
    ):
        http = installation.serve("--no-trainer").http
        print("| page | median, ms | slowest, ms |\n|---|---:|---:|")
        for name, path in pages.items():
            responses = [http.get(path).raise_for_status() for _ in range(REPEATS)]
            durations = [1000 * response.elapsed.total_seconds() for response in responses]
            print(f"| {name} | {median(durations):.0f} | {max(durations):.0f} |")
            slowest = max(slowest, *durations)
    if slowest > LIMIT_MILLISECONDS:
        sys.exit(f"a page took over {LIMIT_MILLISECONDS} ms")


if __name__ == "__main__":
    typer.run(main)
