"""Decoders that convert a cell to an id, a number, a flag, a list or an object.

A decoder takes a non-empty cell, and raises `ValueError` with the reason if the cell is invalid.
"""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import date, time, timedelta
from typing import Any

from pgcn.amounts import ONE_GROUP, SWAP_MARKS, parse_amount, strip_currency
from pgcn.files.column_aliases import AVAILABILITY, BOOLEAN_WORDS, CODE_WORDS, NULL_IDS, NULLS
from pgcn.files.columns import has_word
from pgcn.files.formats import build_word_lookup, normalize_name
from pgcn.files.messages import DecodeError, ImportOption
from pgcn.files.rows import RowError, format_excerpt

Decoder = Callable[[Any], Any]


def _expand_case_variants(words: Sequence[str]) -> frozenset[str]:
    # Short words are not matched in title case, because Na and Nan are personal names.
    return frozenset(form for word in words for form in (word, word.lower(), word.upper())) | {
        word.title() for word in words if len(word) > 3
    }


_NULLS, _NULL_IDS = _expand_case_variants(NULLS), _expand_case_variants(NULL_IDS)
_BOOLEAN_WORDS, _AVAILABILITY = build_word_lookup(BOOLEAN_WORDS), build_word_lookup(AVAILABILITY)
_INTEGER_WITH_DECIMALS = re.compile(r"(-?(?:0|[1-9]\d*))\.0+")
_FRACTION = re.compile(r"\d+\.\d*[1-9]0*")
_SCIENTIFIC = re.compile(r"\d([.,]\d+)?[Ee]\+\d\d")
_PLAIN_NUMBER = re.compile(r"-?(0|[1-9]\d{0,14})(\.\d+)?")
_WITH_COMMA = re.compile(r"-?[\d.\s]*,\d+")
_DIGITS_AND_MARKS = re.compile(r"\s*-?[\d.,]+\s*")
_KEEP_IDS = ImportOption("keep_ids", True)
_DECIMAL_COMMA = ImportOption("decimal_comma", True)
_DECIMAL_POINT = ImportOption("decimal_point", True)


class IdDecoder:
    """Decodes one id column to text, undoing the number formatting of spreadsheets."""

    def __init__(self, field: str, is_required: bool, guest_id: str | None = None) -> None:
        self._field, self._is_required = field, is_required
        self._null_ids = _NULL_IDS | {guest_id} if guest_id else _NULL_IDS
        self._has_fractions: bool | None = None

    def build_decoder(self, cells: Sequence[Any], lines: Sequence[int]) -> Decoder | None:
        """Return the decoder for `cells`, or None if they need no decoding.

        Raises:
            RowError: An id has a fraction, and an earlier batch had `.0` stripped from its ids.
        """
        with suppress(TypeError):
            joined = "\n".join(filter(None, cells))
            if not any(
                character in joined for character in ". +\xa0"
            ) and self._null_ids.isdisjoint(cells):
                return None
        line_by_text = {
            cell.strip(): line for line, cell in zip(lines, cells, strict=True) if type(cell) is str
        }
        fraction = next(filter(_FRACTION.fullmatch, line_by_text), None)
        if fraction and self._has_fractions is False:
            raise RowError(
                line_by_text[fraction],
                t"{self._field} {format_excerpt(fraction)} is not an integer, unlike earlier ids "
                t"that end in .0: use {_KEEP_IDS} to read all ids verbatim",
            )
        if fraction or any(map(_INTEGER_WITH_DECIMALS.fullmatch, line_by_text)):
            self._has_fractions = self._has_fractions or bool(fraction)
        return self._decode

    def _decode(self, cell: Any) -> Any:
        cell = decode_integer(cell)
        if not isinstance(text := str(cell) if type(cell) is int else cell, str):
            return cell
        if (text := text.strip()) in self._null_ids:
            if self._is_required:
                raise DecodeError(t"is a placeholder; if it is a real id, use {_KEEP_IDS}")
            return None
        if _SCIENTIFIC.fullmatch(text):
            raise DecodeError(t"has lost digits as a number; if it is a real id, use {_KEEP_IDS}")
        integer_match = not self._has_fractions and _INTEGER_WITH_DECIMALS.fullmatch(text)
        return integer_match[1] if integer_match else text


def decode_integer(cell: Any) -> Any:
    """Convert an integral float to `int`. Other cells are returned unchanged."""
    if isinstance(cell, float) and cell.is_integer():
        if abs(cell) >= 2**53:
            raise ValueError("has lost digits as a floating-point number: save the ids as text")
        return int(cell)
    return cell


def make_nullable(decode: Decoder) -> Decoder:
    """Wrap `decode` so that null markers such as `NULL` decode to None."""

    def decode_nullable(cell: Any) -> Any:
        is_null = isinstance(cell, str) and cell.strip() in _NULLS
        return None if is_null else decode(cell)

    return decode_nullable


def has_nulls(cells: Sequence[Any]) -> bool:
    """Return whether `cells` may contain a null marker."""
    with suppress(TypeError):  # An unhashable cell, which validation rejects later.
        return not _NULLS.isdisjoint(cells)
    return True


def mask_null_ids(cells: Sequence[Any]) -> list[Any]:
    """Replace placeholders such as `guest` or `NULL` with None."""
    return [None if str(cell).strip() in _NULL_IDS else cell for cell in cells]


def decode_text(cell: Any) -> Any:
    """Convert a number or a date to text."""
    return str(cell) if isinstance(cell, int | float | date) else cell


def decode_temporal(cell: Any) -> Any:
    """Convert a workbook's date, time or duration to text. Other cells are returned unchanged."""
    if isinstance(cell, date):
        return str(cell).replace(" ", "T")
    return str(cell) if isinstance(cell, time | timedelta) else cell


def decode_number(decimal_mark: str | None, cell: Any) -> Any:
    """Parse a number that may have a currency symbol and thousands separators.

    Args:
        decimal_mark: `","` or `"."`, or None if the user specified neither.
    """
    if not isinstance(cell, str):
        return cell
    if (number := parse_amount(cell, decimal_mark)) is not None:
        return number
    digits = strip_currency(cell)
    if decimal_mark == "," and "." in cell:
        raise DecodeError(t"has a point, though {_DECIMAL_COMMA} is set")
    if decimal_mark or not _WITH_COMMA.fullmatch(digits):
        raise ValueError("is not a plain number")
    alternative = t", and if not, {_DECIMAL_POINT}" if ONE_GROUP.fullmatch(digits) else ""
    raise DecodeError(
        t"is not a plain number; if its comma is a decimal mark, use {_DECIMAL_COMMA}{alternative}"
    )


def decode_flag(cell: Any, true_value: bool = True) -> bool:
    """Parse a boolean word, an availability word, or a number that is true if positive.

    Args:
        true_value: The result for a true cell. False inverts a column such as `sold_out`.
    """
    with suppress(ValueError, TypeError, OverflowError):
        return (float(cell.lstrip("'") if isinstance(cell, str) else cell) > 0) is true_value
    if (flag := decode_flag_word(cell, true_value)) is None:
        raise ValueError("must be true, yes, in stock, false, no, out of stock, or a number")
    return flag


def decode_flag_word(cell: Any, true_value: bool = True) -> bool | None:
    """Like `decode_flag`, but return None for anything other than a known word."""
    word = normalize_name(str(cell))
    return _BOOLEAN_WORDS[word] is true_value if word in _BOOLEAN_WORDS else _AVAILABILITY.get(word)


def decode_json(cell: Any) -> Any:
    """Parse a text cell as JSON."""
    try:
        return json.loads(cell) if isinstance(cell, str) else cell
    except ValueError, RecursionError:
        raise ValueError("is not valid JSON") from None


def decode_list(separator: str, cell: Any) -> Any:
    """Parse a JSON array, or split the text at `separator`."""
    if not isinstance(cell := decode_text(cell), str) or re.match(r"""\[\s*["'\]]""", cell):
        return decode_json(cell)
    parts = re.split(r"(?<!\\),", cell) if separator == "," else cell.split(separator)
    return [name for part in parts if (name := part.replace("\\,", ",").strip())]


def decode_vector(decimal_mark: str | None, cell: Any) -> Any:
    """Parse numbers that are separated by `|`, `;`, commas or spaces, with optional brackets."""
    if not isinstance(cell, str):
        return cell
    text = cell.strip()
    if text[:1] + text[-1:] in ("[]", "{}", "()"):
        text = text[1:-1]
    elif decimal_mark == ",":
        text = text.translate(SWAP_MARKS)
    try:
        return list(map(float, text.split(next((mark for mark in "|;," if mark in text), None))))
    except ValueError:
        raise ValueError("must be numbers, separated by commas, spaces, | or ;") from None


def decode_categories(separator: str, cell: Any) -> Any:
    """Parse a list, and add each path's levels: `Home > Kitchen` adds `Home` and `Kitchen`."""
    if not isinstance(categories := decode_list(separator, cell), list):
        return categories
    levels = (
        name.split(" > ") if isinstance(name, str) and " > " in name else () for name in categories
    )
    unique_levels = dict.fromkeys(level.strip() for path in levels for level in path)
    return [level for level in unique_levels if level and level not in categories] + categories


def build_attribute_decoder(name: str, decimal_mark: str | None, cells: Sequence[Any]) -> Decoder:
    """Build the decoder of an unmapped column: number, flag or JSON if unambiguous, else text."""
    is_code, is_money = has_word(name, CODE_WORDS), has_word(name, "price cost")
    texts = (cell for cell in cells if isinstance(cell, str) and cell not in _NULLS)
    is_numeric = all(map(_DIGITS_AND_MARKS.fullmatch, texts))

    def decode(cell: Any) -> Any:
        if isinstance(cell, date | time | timedelta):
            return decode_temporal(cell)
        if is_code:
            return decode_text(decode_integer(cell))
        if not isinstance(cell, str):
            return cell
        digits = cell.strip().translate(SWAP_MARKS) if decimal_mark == "," else cell.strip()
        if _PLAIN_NUMBER.fullmatch(digits):
            return json.loads(digits)
        if is_numeric and not decimal_mark and _WITH_COMMA.fullmatch(digits):
            raise DecodeError(
                t"may be a number: use {_DECIMAL_COMMA} if its comma is a decimal mark, "
                t"and {_DECIMAL_POINT} if it is not"
            )
        with suppress(ValueError):
            if (is_money and re.search(r"\d", cell)) or (is_numeric and "," in digits):
                return decode_number(decimal_mark, cell)
            if digits.lower() in ("true", "false"):
                return digits.lower() == "true"
            if digits.startswith(("[", "{")):
                return decode_json(cell)
        return cell

    return make_nullable(decode)
