"""Normalization of an item's attributes, so that JSON gives the values that an import does."""

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from math import isfinite
from typing import Any

from pgcn.amounts import parse_amount
from pgcn.validation import to_microseconds

# In tiers of falling priority, as in `column_aliases`.
CREATED_AT_ALIASES = (
    "date_created > creation_date > created > created_on > created_date"
    " > creation_timestamp > date_added > added_at > published_at"
)
_CREATION_NAMES = ("created_at", *CREATED_AT_ALIASES.split(" > "))
_AMOUNT_NAME = re.compile(r"(?i)^price[_ ]|(price|cost|stock)s?$")
_CODE_NAME = re.compile(r"(?i:(^|[_ ])(id|code)s?$)|Id$|Code$")
_DECIMAL_COMMA = re.compile(r"\d,\d\d?(?![\d.,])")
_MAX_AMOUNT_LENGTH = 40


def normalize_amounts(attributes: Mapping[str, Any], is_amount: bool = False) -> dict[str, Any]:
    """Convert prices, costs and stock counts that are text to numbers, at any depth.

    Args:
        is_amount: Whether `attributes` is itself the value of an amount, as in `price.eur`.
    """
    return {
        name: _normalize_value(value, _is_amount_name(name, is_amount))
        for name, value in attributes.items()
    }


def find_creation_time(attributes: Mapping[str, Any]) -> tuple[str, int] | None:
    """Return the name and the timestamp of `created_at`, or of its first alias that has one."""
    for name in filter(attributes.__contains__, _CREATION_NAMES):
        with suppress(ValueError, TypeError, OverflowError):
            return name, to_microseconds(attributes[name])
    return None


@lru_cache(4096)
def _is_amount_name(name: str, is_parent_amount: bool) -> bool:
    return bool(is_parent_amount or _AMOUNT_NAME.search(name)) and not _CODE_NAME.search(name)


def _normalize_value(value: Any, is_amount: bool) -> Any:
    if isinstance(value, dict):
        return normalize_amounts(value, is_amount)
    if isinstance(value, list):
        return [_normalize_value(element, is_amount) for element in value]
    if is_amount and isinstance(value, str) and len(value) <= _MAX_AMOUNT_LENGTH:
        number = parse_amount(value, "," if _DECIMAL_COMMA.search(value) else None)
        if number is not None and isfinite(number):
            return number
    return value
