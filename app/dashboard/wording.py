"""Options, values and validation errors in a merchandiser's words."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from pydantic_core import ErrorDetails

from pgcn import times
from pgcn.options import SavedOptions
from pgcn.validation import parse_timestamp

OPTION_LABELS = {
    "k": "Items",
    "strategy": "Ordered by",
    "exclude_seen": "Seen items",
    "filter": "Filter",
    "category": "Categories",
    "exclude": "Left out",
    "pin": "Pins",
    "boost": "Boosts",
    "max_per": "Caps",
    "novelty": "Novelty",
    "diversity": "Diversity",
    "rotation": "Rotation",
    "explore": "Trial positions",
    "min_score": "Lowest score",
    "fields": "Details sent to the shop",
    "offset": "Items skipped",
    "explain": "Reasons sent to the shop",
    "at": "As of",
    "context": "Visit",
}
STRATEGY_LABELS = {"pgcn": "the model", "popular": "popularity", "latest": "newest first"}
SOURCE_LABELS = {"explore": "on trial", "latest": "new"}

_DEFAULTS = SavedOptions().model_dump(mode="json")
_REWORDED_ERRORS = {
    "ends_at must be after starts_at": "“Until” must be later than “From”",
    "pins one item twice": "One item is pinned twice on the same dates",
    "has two items at one position": "Two items are pinned at one position on the same dates",
}
_FILTER_ERROR = re.compile(r"(.*?), at character \d+: (.*?)▶(.*)", re.DOTALL)
_ERROR_TEMPLATES = {
    "int_parsing": "Enter a whole number",
    "int_parsing_size": "Enter a smaller number",
    "float_parsing": "Enter a number, such as 0.5",
    "greater_than_equal": "Enter at least {ge}",
    "less_than_equal": "Enter at most {le}",
    "too_long": "There can be at most {max_length} of these",
    "string_too_long": "Use at most {max_length} characters",
}


class OptionChange(NamedTuple):
    label: str
    before: str
    after: str


def format_value(value: object) -> str:
    """Format a JSON value with no brackets, quotes or exponent."""
    match value:
        case bool():
            return "yes" if value else "no"
        case float():
            return np.format_float_positional(value, trim="-")
        case list() | tuple() if value:
            return ", ".join(map(format_value, value))
        case dict() if value:
            return ", ".join(f"{name} {format_value(inner)}" for name, inner in value.items())
        case str() | int():
            return str(value)
    return "none"


def format_score(score: float) -> str:
    """Format `score` as a percentage with two significant digits."""
    return np.format_float_positional(100 * score, 2, fractional=False, trim="-") + "%"


def format_instant(value: object) -> str:
    """Format an option's timestamp to the minute."""
    instant = times.to_datetime(parse_timestamp(value))
    return f"{instant.day} {instant:%b %Y, %H:%M} UTC"


def describe_option(name: str, value: Any, titles: Mapping[str, str]) -> str:
    """Describe the JSON `value` of the option `name`. `titles` replace item ids."""
    match name:
        case "strategy":
            return STRATEGY_LABELS[value]
        case "exclude_seen":
            return "left out" if value else "let in"
        case "novelty" | "diversity" | "rotation" if not value:
            return "off"
        case "min_score" if value is not None:
            return format_score(value)
        case "at":
            return format_instant(value) if value else "now"
        case "exclude":
            value = [titles.get(item_id, item_id) for item_id in value]
        case "max_per":
            value = [f"at most {count} for each {attribute}" for attribute, count in value.items()]
        case "pin":
            value = [
                f"{titles.get(pin['item_id'], pin['item_id'])} at position {pin['position']}"
                + _describe_schedule(pin)
                for pin in value
            ]
        case "boost":
            value = [
                f"{format_value(boost['factor'])} times for {boost['filter']}"
                + _describe_schedule(boost)
                for boost in value
            ]
    return format_value(value) or "none"


def describe_options(options: Mapping[str, Any], titles: Mapping[str, str] = {}) -> list[str]:
    """Describe each of `options`, such as "Caps: at most 1 for each brand"."""
    return [
        f"{OPTION_LABELS[name]}: {describe_option(name, value, titles)}"
        for name, value in options.items()
    ]


def describe_changes(
    before: Mapping[str, Any], after: Mapping[str, Any], titles: Mapping[str, str] = {}
) -> list[OptionChange]:
    """Describe the options that differ. An omitted option equals its default."""
    old, new = {**_DEFAULTS, **before}, {**_DEFAULTS, **after}
    return [
        OptionChange(
            OPTION_LABELS[name], *(describe_option(name, side[name], titles) for side in (old, new))
        )
        for name in _DEFAULTS
        if old[name] != new[name]
    ]


def iterate_named_items(options: Mapping[str, Any]) -> Iterator[str]:
    """Yield the ids of the items that `options` pin or exclude."""
    yield from (pin["item_id"] for pin in options.get("pin", ()))
    yield from options.get("exclude", ())


def describe_validation_error(error: ErrorDetails) -> str:
    """Reword one of pydantic's errors about an option."""
    if template := _ERROR_TEMPLATES.get(error["type"]):
        limits = {name: format_value(value) for name, value in error.get("ctx", {}).items()}
        return template.format(**limits)
    return describe_option_error(error["msg"])


def describe_option_error(message: str) -> str:
    """Reword a validator's `message`, replacing a filter's parse position with a quotation."""
    if match := _FILTER_ERROR.fullmatch(message):
        message, before, after = match.groups()
        if message.startswith("expected") and after:
            return f"This rule is not understood from “{after}” on"
        if message.startswith("expected"):
            return f"This rule is unfinished after “{before.strip()}”"
    return _REWORDED_ERRORS.get(message) or message[0].upper() + message[1:]


def _describe_schedule(rule: Mapping[str, Any]) -> str:
    return "".join(
        f" {word} {format_instant(rule[name])}"
        for word, name in (("from", "starts_at"), ("until", "ends_at"))
        if rule.get(name)
    )
