"""The choices that the placement editor's pickers and rule builder offer."""

import re
from collections.abc import Callable
from typing import Any, Literal, TypedDict

from fastapi import APIRouter, Request, Response
from sqlalchemy import Connection

from pgcn.api.service import CurrentService
from pgcn.dashboard.cards import get_popular_ids, load_cards
from pgcn.dashboard.explorer import SearchText
from pgcn.dashboard.rendering import render_page
from pgcn.model.ranking.attributes import AGE_DAYS, BUILT_IN, Attributes
from pgcn.model.ranking.filter_language import Value, format_attribute
from pgcn.store import lookups

router = APIRouter(prefix="/dashboard", include_in_schema=False)

ValueType = Literal["number", "text", "boolean", "date"]

_MAX_MATCHES = 12
_MAX_ATTRIBUTES = 200
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_FINDERS: dict[str, Callable[[Connection, str, int], list[Any]]] = {
    "items": lookups.find_items,
    "categories": lookups.find_categories,
    "users": lookups.find_users,
}


class AttributeChoice(TypedDict):
    name: str
    token: str  # `name` as a filter spells it
    type: ValueType
    values: list[Value]  # the most frequent first


@router.get("/picker")
def show_picker_options(
    request: Request,
    service: CurrentService,
    source: Literal["items", "categories", "users"],
    q: SearchText = "",
) -> Response:
    """Render the entries of a picker's list that match `q`."""
    if source == "items" and not q:
        matches: list[Any] = get_popular_ids(service.recommender.ranker, _MAX_MATCHES)
    else:
        with service.store.read() as connection:
            matches = _FINDERS[source](connection, q, _MAX_MATCHES)
    cards = load_cards(service.store, matches if source == "items" else ())
    return render_page(request, "picker.html", source=source, q=q, matches=matches, cards=cards)


def list_attribute_choices(attributes: Attributes) -> list[AttributeChoice]:
    """Return the most common attributes, in order of name."""
    names = sorted(attributes, key=lambda name: -len(attributes[name].rows))
    return [
        AttributeChoice(
            name=name,
            token=format_attribute(name),
            type="number" if name == AGE_DAYS else _infer_type(attributes[name].examples),
            values=attributes[name].examples,
        )
        for name in sorted({*names[:_MAX_ATTRIBUTES], *BUILT_IN})
    ]


def _infer_type(examples: list[Value]) -> ValueType:
    match examples:
        case [bool(), *_]:
            return "boolean"
        case [float(), *_]:
            return "number"
        case [str(text), *_] if _ISO_DATE.match(text):
            return "date"
    return "text"
