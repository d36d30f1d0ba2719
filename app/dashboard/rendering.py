"""Template rendering, and the filters that templates use."""

import json
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any
from urllib.parse import quote, urlencode

from fastapi.exceptions import RequestValidationError
from jinja2 import Environment, PackageLoader, StrictUndefined
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from pgcn import times
from pgcn.analytics.experiment_results import format_change
from pgcn.api.responses import build_error_response
from pgcn.api.service import get_service
from pgcn.dashboard import uploads, wording
from pgcn.model.data.event_types import get_canonical_type
from pgcn.store.analytics.conversions import WINDOW_DAYS

_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "form-action 'self'; base-uri 'none'; frame-ancestors 'none'; img-src 'self' data:"
)
_HEADERS = {
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_CURRENCY_SYMBOLS = {"EUR": "€", "GBP": "£", "INR": "₹", "JPY": "¥", "USD": "$"}
_TIME_UNITS = (
    ("year", 365 * 86_400),
    ("day", 86_400),
    ("hour", 3600),
    ("minute", 60),
    ("second", 1),
)


def render_page(
    request: Request,
    template: str,
    status: int = 200,
    *,
    has_remote_images: bool = False,
    **context: object,
) -> HTMLResponse:
    """Render `template` with `context`, as a response with the dashboard's security headers.

    Args:
        has_remote_images: Let the page load images from any host, for items' `image_url`.
    """
    settings = get_service(request).settings
    has_key = bool(settings.api_key or settings.admin_key)
    html = render_fragment(template, request=request, has_key=has_key, **context)
    policy = _CONTENT_SECURITY_POLICY + (" http: https:" if has_remote_images else "")
    return HTMLResponse(html, status, _HEADERS | {"Content-Security-Policy": policy})


def render_fragment(template: str, **context: object) -> str:
    """Render `template` with `context` to a string."""
    return _TEMPLATES.get_template(template).render(**context)


def expects_html(request: Request) -> bool:
    """Whether `request` is for a dashboard URL, or is a browser's navigation to any URL."""
    path: str = request.scope["path"]
    is_browser = "application/xhtml+xml" in request.headers.get("accept", "")
    return is_browser or path == "/" or path.startswith("/dashboard/")


def render_error_page(request: Request, error: Exception) -> HTMLResponse:
    """Render the API's error response as a page. Status 401 renders the sign-in form."""
    json_response = build_error_response(error)
    template = "sign_in.html" if json_response.status_code == 401 else "error.html"
    response = render_page(
        request, template, json_response.status_code, detail=_describe_error(error, json_response)
    )
    for name, value in json_response.headers.items():
        response.headers.setdefault(name, value)
    return response


def _describe_error(error: Exception, json_response: Response) -> str:
    problem = json.loads(bytes(json_response.body))
    if isinstance(error, RequestValidationError) and "field" in problem:
        # Validator messages quote regular expressions and types, which do not help a user.
        field = problem["field"].partition(".")[0]
        return f"the address has no valid value for “{field}”"
    if isinstance(error, HTTPException) and error.status_code in (404, 405):
        return "there is no page at this address"
    return str(problem["detail"])


def format_text(value: object) -> str:
    """Return a string unchanged, and any other `value` as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def build_url(view: str, **parameters: Any) -> str:
    """Return the URL of the dashboard's page `view`, without empty `parameters`."""
    query = urlencode({name: value for name, value in parameters.items() if value}, doseq=True)
    return f"/dashboard/{view}?{query}".removesuffix("?")


def _truncate_middle(text: str, length: int) -> str:
    """Cut from the middle, since long titles often differ only in a size or colour at the end."""
    if len(text) <= length:
        return text
    tail = length // 2
    return f"{text[: length - tail - 1].rstrip()}…{text[-tail:].lstrip()}"


def _format_sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:].rstrip('.')}."


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _format_money(
    amount: float | None, currency: str | None, decimal_count: int | None = None
) -> str:
    if amount is None:
        return "–"
    number = f"{amount:,.{decimal_count or (0 if amount >= 1000 or not amount else 2)}f}"
    if not currency:
        return number
    return _CURRENCY_SYMBOLS.get(currency, f"{currency}\N{NO-BREAK SPACE}") + number


def _format_percent(fraction: float | None) -> str:
    return "–" if fraction is None else f"{fraction:.{1 if fraction >= 0.01 else 2}%}"


def _format_duration(duration: timedelta) -> str:
    seconds = max(1, abs(duration.total_seconds()))
    unit, length = next(unit for unit in _TIME_UNITS if seconds >= unit[1])
    return _format_count(round(seconds / length), unit)


def _format_relative_time(timestamp: datetime) -> str:
    offset = timestamp - datetime.now(UTC)
    if abs(offset) < timedelta(minutes=1):
        return "in a moment" if offset > timedelta(0) else "just now"
    return (
        f"in {_format_duration(offset)}"
        if offset > timedelta(0)
        else f"{_format_duration(offset)} ago"
    )


_TEMPLATES = Environment(
    loader=PackageLoader("pgcn.dashboard"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals.update(
    build_url=build_url, max_upload_bytes=uploads.MAX_BYTES, window_days=WINDOW_DAYS
)
_TEMPLATES.globals.update(
    describe_changes=wording.describe_changes,
    describe_options=wording.describe_options,
    option_labels=wording.OPTION_LABELS,
    strategy_labels=wording.STRATEGY_LABELS,
    source_labels=wording.SOURCE_LABELS,
)
_TEMPLATES.filters.update(
    format_value=wording.format_value,
    format_score=wording.format_score,
    number="{:,}".format,
    format_text=format_text,
    pluralize=_format_count,
    money=_format_money,
    percent=_format_percent,
    change=format_change,
    quote_segment=partial(quote, safe=""),
    truncate_middle=_truncate_middle,
    canonical_type=get_canonical_type,
    sentence=_format_sentence,
    datetime=times.to_datetime,
    duration=_format_duration,
    relative_time=_format_relative_time,
)
