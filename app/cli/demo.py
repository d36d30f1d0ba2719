"""`pgcn demo`."""

import json
import logging
import os
import signal
import socket
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import chdir, contextmanager, suppress
from typing import Annotated

import typer

from pgcn.cli.common import open_store
from pgcn.cli.serve import check_address, run_server
from pgcn.processes import exit_on_signals, set_up_logging
from pgcn.progress import show_progress
from pgcn.settings import Settings, load_settings
from pgcn.training.resources import configure_training_process
from pgcn.training.summary import describe_run

_INSTRUCTIONS = """
Dashboard    {url}/
Playground   {url}/dashboard/playground
Experiments  {url}/dashboard/experiments

Send an event for a new user, get their recommendations, and find similar items:

curl {url}/interactions -H 'Content-Type: application/json' -d '{event}'
curl '{url}/users/you/recommendations?k=3'
curl '{url}/items/{item_id}/similar?k=3'

Ctrl-C stops the demo and removes its store."""


def demo(port: Annotated[int | None, typer.Option(help="Default: 8000.")] = None) -> None:
    """Train and serve a generated shop, in a throwaway store. Settings are ignored."""
    with _isolate_environment():
        settings = load_settings(port=port)
        check_address(settings)
        item_id = _prepare_shop(settings)
        set_up_logging(settings.log_format)
        logging.disable(logging.INFO)
        threading.Thread(target=_print_instructions, args=(settings, item_id), daemon=True).start()
        run_server(settings, with_trainer=True)


@contextmanager
def _isolate_environment() -> Iterator[None]:
    """Unset the settings' variables and enter a temporary directory, which has no `.env`."""
    for name in [name for name in os.environ if name.upper().startswith(("PGCN_", "PROMETHEUS_"))]:
        del os.environ[name]
    exit_on_signals(signal.SIGTERM, signal.SIGHUP)
    with tempfile.TemporaryDirectory(prefix="pgcn-demo-") as directory, chdir(directory):
        yield


def _prepare_shop(settings: Settings) -> str:
    """Seed the store and train a model. Return an item id for the example requests."""
    from pgcn.demo.shop import seed_store
    from pgcn.demo.traffic import simulate_traffic

    store = open_store(settings)
    items, events = seed_store(store)
    events += simulate_traffic(store, items)
    users = {event.user_id for event in events}
    print(
        f"Generated a shop of {len(items):,} items, {len(users):,} users and "
        f"{len(events):,} events, with three weeks of simulated lists. None of it is real.",
        flush=True,
    )
    with show_progress("Training") as progress_bar, store.try_training_lock() as lock:
        configure_training_process()
        from pgcn.training.run import run_training

        assert lock, "no other process knows this store"
        print(
            describe_run(
                run_training(store, settings, lock, on_progress=progress_bar.set_completed)
            ),
            flush=True,
        )
    store.close()
    return items[1]["item_id"]


def _print_instructions(settings: Settings, item_id: str) -> None:
    """Print the URLs and example requests once the server accepts connections."""
    while True:
        with suppress(OSError), socket.create_connection((settings.host, settings.port)):
            break
        time.sleep(0.05)
    url = f"http://{settings.host}:{settings.port}"
    event = json.dumps({"user_id": "you", "item_id": item_id})
    print(_INSTRUCTIONS.format(url=url, event=event, item_id=item_id), flush=True)
