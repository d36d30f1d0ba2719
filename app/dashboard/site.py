"""Routes for static assets, the API reference, and signing in and out."""

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import RedirectResponse
from fastapi.staticfiles import StaticFiles

from pgcn.api import sessions
from pgcn.api.access import AccessLevel, AccessPolicy
from pgcn.api.service import CurrentService
from pgcn.dashboard.rendering import render_page

router = APIRouter(include_in_schema=False)

# Swagger UI's files come with the second package.
_ASSETS = StaticFiles(packages=[("pgcn.dashboard", "static"), ("fastapi_offline", "static")])


@router.get("/static/{path:path}")
@AccessPolicy(AccessLevel.OPEN)
async def get_asset(request: Request, path: str) -> Response:
    response = await _ASSETS.get_response(path, request.scope)
    response.headers["Cache-Control"] = "no-cache"  # An upgrade keeps the files' names.
    return response


@router.get("/docs")
@AccessPolicy(AccessLevel.OPEN)
def show_api_reference(request: Request) -> Response:
    return render_page(request, "docs.html")


@router.get("/dashboard")
@router.get("/dashboard/")
@AccessPolicy(AccessLevel.OPEN)
async def redirect_to_overview() -> Response:
    return RedirectResponse("/")


@router.post("/dashboard/session")
def sign_in(request: Request, service: CurrentService) -> Response:
    """Exchange the admin key, which the gateway has verified, for a session cookie."""
    key = request.app.authenticator.admin_key
    if not (key and request.headers.get("authorization")):
        raise HTTPException(403, "only the admin key starts a session")
    response = sign_out(request, service)  # The new session replaces the browser's previous one.
    response.set_cookie(
        *sessions.create_session(service.store, key),
        max_age=sessions.LIFETIME_SECONDS,
        # `Origin` shows whether the browser uses TLS, even if a proxy terminates it.
        secure=request.headers.get("origin", "").startswith("https:"),
        httponly=True,
        samesite="strict",
    )
    return response


@router.delete("/dashboard/session")
def sign_out(request: Request, service: CurrentService) -> Response:
    """Revoke the request's session in the store, which invalidates every copy of its cookie."""
    response = Response(status_code=204)
    if key := request.app.authenticator.admin_key:
        for name in sessions.revoke_sessions(service.store, key, request.cookies):
            response.delete_cookie(name)
    return response
