"""The web application: the API and the dashboard, on one router."""

import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cache, partial
from importlib.metadata import version
from importlib.util import find_spec

from anyio import to_thread
from fastapi import FastAPI, Request, Response
from fastapi.telemetry import TelemetryConfig
from threadpoolctl import threadpool_limits

from pgcn.api import (
    audiences,
    experiments,
    health,
    interactions,
    items,
    lists,
    models,
    placements,
    reports,
    segment,
    users,
)
from pgcn.api.access import AccessLevel, AccessPolicy, get_access_policy
from pgcn.api.gateway import GatewayApp
from pgcn.api.openapi import build_openapi_document
from pgcn.api.responses import HANDLED_ERRORS, build_error_response, build_json_response
from pgcn.api.service import Service
from pgcn.dashboard import experiments as experiment_pages
from pgcn.dashboard import explorer, fees, imports, pickers, playground, site, status
from pgcn.dashboard import placements as placement_pages
from pgcn.dashboard import reports as report_pages
from pgcn.dashboard.rendering import expects_html, render_error_page
from pgcn.processes import exit_with_parent, reduce_gc_frequency, set_up_logging
from pgcn.settings import Settings, load_settings

# Routes are tried in this order, so the busiest come first.
_API_ROUTERS = [
    module.router
    for module in (
        interactions,
        lists,
        segment,
        items,
        users,
        audiences,
        models,
        placements,
        reports,
        experiments,
        health,
    )
]
_DASHBOARD_ROUTERS = [
    module.router
    for module in (
        status,
        explorer,
        pickers,
        playground,
        placement_pages,
        report_pages,
        experiment_pages,
        imports,
        fees,
        site,
    )
]
# Small enough that the connection pool always has connections left for the batchers.
_ROUTE_THREAD_COUNT = 8


def create_app(settings: Settings, telemetry: TelemetryConfig | None = None) -> GatewayApp:
    """Create the ASGI application. The store of `settings` must already be migrated."""
    service = Service(settings)

    @asynccontextmanager
    async def lifespan(_api: FastAPI) -> AsyncIterator[None]:
        to_thread.current_default_thread_limiter().total_tokens = _ROUTE_THREAD_COUNT
        with service.run_background_tasks():
            yield

    api = GatewayApp(
        service,
        routes=[
            route for router in (*_API_ROUTERS, *_DASHBOARD_ROUTERS) for route in router.routes
        ],
        title="pgcn",
        version=version("pgcn"),
        summary="Events in, recommendations out.",
        lifespan=lifespan,
        telemetry=telemetry,
        openapi_url=None,
        redirect_slashes=False,
        exception_handlers=dict.fromkeys(HANDLED_ERRORS, _handle_error),
    )
    get_document = cache(partial(build_openapi_document, api))

    @api.get("/openapi.json", include_in_schema=False)
    @AccessPolicy(AccessLevel.OPEN)
    async def get_openapi_document() -> Response:
        return build_json_response(get_document())

    return api


def create_worker_app() -> GatewayApp:
    """Configure this process as a dedicated API worker, and create its application."""
    settings = load_settings()
    set_up_logging(settings.log_format)
    exit_with_parent()
    threadpool_limits(1)  # Parallelism comes from worker processes.
    sys.setswitchinterval(0.001)  # So that a background refresh delays requests less.
    # FastAPI looks for OpenTelemetry's providers in every request. Without the SDK there are none.
    is_traced = find_spec("opentelemetry.sdk") is not None
    app = create_app(settings, {"tracing": is_traced, "metrics": is_traced, "logs": is_traced})
    reduce_gc_frequency()
    return app


async def _handle_error(request: Request, error: Exception) -> Response:
    if get_access_policy(request.scope.get("endpoint")).level is AccessLevel.TRACKER:
        return segment.build_segment_error_response(request, error)
    return (
        render_error_page(request, error) if expects_html(request) else build_error_response(error)
    )
