"""`pgcn serve`."""

import logging
import os
import signal
import socket
import tempfile
import threading
from contextlib import ExitStack
from ipaddress import ip_address
from typing import Annotated

import typer

from pgcn.cli.common import open_store
from pgcn.errors import UserError
from pgcn.processes import exit_on_signals, set_up_logging, spawn_child_process
from pgcn.settings import Settings, load_settings
from pgcn.training.loop import train_forever

logger = logging.getLogger(__name__)


def serve(
    host: Annotated[str | None, typer.Option(help="Default: 127.0.0.1.")] = None,
    port: Annotated[int | None, typer.Option(help="Default: 8000.")] = None,
    workers: Annotated[int | None, typer.Option(help="API processes. Default: 1.")] = None,
    no_trainer: Annotated[
        bool, typer.Option("--no-trainer", help="Leave training to `pgcn trainer`.")
    ] = False,
) -> None:
    """Serve the API, and train in the background."""
    settings = load_settings(host=host, port=port, workers=workers)
    set_up_logging(settings.log_format)
    check_address(settings)
    store = open_store(settings)
    store.close()
    logger.info("Using %s", store)
    run_server(settings, with_trainer=not no_trainer)


def run_server(settings: Settings, with_trainer: bool) -> None:
    """Serve until SIGTERM or SIGINT. Workers read their settings from the environment."""
    import uvicorn

    from pgcn.api.connections import KEEP_ALIVE_SECONDS

    # Uvicorn raises the signal again once it has drained; this turns that into a clean exit.
    exit_on_signals(signal.SIGTERM)
    os.environ["PGCN_HOST"] = settings.host
    with ExitStack() as stack:
        if settings.workers > 1:
            directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="pgcn-metrics-"))
            os.environ["PROMETHEUS_MULTIPROC_DIR"] = directory
        if with_trainer:
            stop_event = threading.Event()
            supervisor = threading.Thread(target=_supervise_trainer, args=(settings, stop_event))
            supervisor.start()
            stack.callback(supervisor.join)
            stack.callback(stop_event.set)
        uvicorn.run(
            "pgcn.web:create_worker_app",
            factory=True,
            host=settings.host,
            port=settings.port,
            workers=settings.workers,
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            ws="none",
            http="pgcn.api.connections:BoundedConnection",
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=20,
            timeout_worker_healthcheck=30,
        )


def _supervise_trainer(settings: Settings, stop_event: threading.Event) -> None:
    while not stop_event.is_set():
        with spawn_child_process(train_forever, settings) as trainer:
            while not stop_event.wait(1):
                if not trainer.is_alive():
                    logger.error(
                        "The trainer ended with status %s; restarting it", trainer.exitcode
                    )
                    break


def check_address(settings: Settings) -> None:
    """Raise `UserError` if the address cannot be bound, or is public and no key is set."""
    try:
        family, *_, address = socket.getaddrinfo(settings.host, settings.port)[0]
        is_access_configured = (
            settings.api_key or settings.admin_key or settings.allow_unauthenticated
        )
        if not (is_access_configured or ip_address(address[0]).is_loopback):
            raise UserError(
                f"refusing to listen on {settings.host} with no key: set PGCN_API_KEY, or "
                "PGCN_ALLOW_UNAUTHENTICATED=true if the network already restricts access"
            )
        socket.create_server(address, family=family).close()
    except OSError as error:
        raise UserError(
            f"cannot listen on {settings.host}:{settings.port}: {error.strerror}"
        ) from None
