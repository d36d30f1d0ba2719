"""Amounts that are written as text, with a currency and thousands separators."""

import re
from contextlib import suppress
from unicodedata import normalize

SWAP_MARKS = str.maketrans(",.", ".,")
ONE_GROUP = re.compile(r"-?[1-9]\d{0,2},\d{3}")
_CURRENCY = re.compile(r"^(?:[A-Z]{3}|[A-Z]{0,2}[$€£¥₹])\s*|\s*(?:[A-Z]{3}|[$€£¥₹])$")
# Matches only where the separator cannot be a decimal mark: 1,234.50 and 1 234, but not 1,234.
_GROUPED = re.compile(r"-?\d{1,3}((,\d{3})+\.\d+|(,\d{3}){2,}|([\s'’]\d{3})+(\.\d+)?)")


def strip_currency(text: str) -> str:
    """Remove a currency symbol or code, and normalize the digits and the sign."""
    return _CURRENCY.sub("", normalize("NFKC", text).strip().replace("−", "-"))


def parse_amount(text: str, decimal_mark: str | None) -> float | None:
    """Parse `text`, or return None if it is no number or is ambiguous.

    Args:
        decimal_mark: `","` or `"."`, or None if it is unknown.
    """
    digits = text.translate(SWAP_MARKS) if decimal_mark == "," else text
    with suppress(ValueError):
        return float(digits)
    digits = strip_currency(digits)
    is_grouped = _GROUPED.fullmatch(digits) or (decimal_mark and ONE_GROUP.fullmatch(digits))
    with suppress(ValueError):
        return float(re.sub(r"[,\s'’]", "", digits) if is_grouped else digits)
    return None
