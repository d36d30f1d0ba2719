"""Parses timestamp columns. The day/month order is inferred from the whole column."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal
from functools import lru_cache
from typing import Any

import pyarrow as pa
from dateutil import parser
from pyarrow import compute

from pgcn import times
from pgcn.files.column_aliases import UTC_OFFSET_HOURS
from pgcn.files.messages import DecodeError, ImportOption, Message
from pgcn.files.rows import RowError, format_excerpt
from pgcn.validation import FIRST_MILLISECOND_TIMESTAMP

_DATE_ORDERS = {"day-first": "%d %m %Y", "month-first": "%m %d %Y", "year-first": "%Y %m %d"}
_THREE_NUMBERS = re.compile(
    r"(?<![\d:])(\d{4}|\d\d?)([./ -]) ?(\d\d?)[./ ,-]+(\d{4}|\d\d?)(?![\d:])"
)
_NUMBER = re.compile(r"[+-]?\d+\.?\d*(e[+-]?\d\d?)?", re.IGNORECASE)
_COMPACT = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d(([01]\d|2[0-3])([0-5]\d){1,2})?")
_SPREADSHEET_DAY = re.compile(r"(3[6-9]|4\d|5[0-4])\d{3}([.,]\d+)?")
_COMPACT_WITH_YEAR_LAST = re.compile(r"[0-3]?\d[0-3]\d20[0-3]\d")
_YEAR, _MONTH, _DAY = r"[12]\d", "(0[1-9]|1[0-2])", r"(0[1-9]|[12]\d|3[01])"
_SIX_DIGITS = re.compile(f"{_YEAR}{_MONTH}{_DAY}|({_DAY}{_MONTH}|{_MONTH}{_DAY}){_YEAR}")
_CLOCK = re.compile(r"\s*\d\d?:\d\d[\d:.+-]*( ?[a-z.]{1,4})?\s*", re.IGNORECASE)
# After a date, Python would read 10.30 as ten o'clock and 0.3 seconds.
_DOTTED_CLOCK = re.compile(r"(?<=-\d\d-\d\d[ T])\d\d?(\.\d\d){1,2}(?!\d)")
_MIDNIGHT = re.compile(r"[ T]0?0:00(:00(\.0+)?)?$")
_YEAR_DIRECTIVE = re.compile(r"%[-_0^#]?[EO]?[YyGcxDF]")
_SPREADSHEET_EPOCH_DAY = 25_569
# dateutil would read the offset in JavaScript's "GMT+0100 (Central European Time)" backwards.
_ZONE_LABEL = re.compile(r"(?:GMT|UTC) ?(?=[+-]\d)| \(.*\)$|(?<=[+-]\d{4}) [A-Z]+$| UTC$")


class TimestampParser:
    """Parses one column to microseconds. Call `observe_batch` on each batch before parsing it."""

    def __init__(self, field: str, time_format: str | None) -> None:
        self._field = field
        self._orders = {time_format} if time_format in _DATE_ORDERS else set(_DATE_ORDERS)
        self._is_order_given = time_format in _DATE_ORDERS
        self._format = None if self._is_order_given else time_format
        self._is_first_batch = True
        self._is_compact = False
        self._parsed_column: tuple[Sequence[Any], list[int] | None] = (), None
        self._seen: set[tuple[str, ...]] = set()
        self._first_ambiguous: tuple[int, str] | None = None  # its line and its text

    def observe_batch(self, cells: Sequence[Any], lines: Sequence[int]) -> bool:
        """Narrow the possible date orders, and return whether all cells so far are unambiguous."""
        if self._format or self._is_order_given:
            return True
        if self._is_first_batch and any(cells):
            self._is_first_batch = False
            self._detect_numeric_format(cells, lines)
        self._parsed_column = cells, self._parse_vectorized(cells)
        if not self._parsed_column[1]:
            for line, cell in zip(lines, cells, strict=True):
                if isinstance(cell, str) and (match := _THREE_NUMBERS.search(cell)):
                    self._narrow_orders(match.group(1, 3, 4), line, cell)
        return len(self._orders) == 1 or not self._first_ambiguous

    def resolve_date_order(self) -> None:
        """Choose the date order after the last batch, or raise `RowError` if it is ambiguous."""
        first_numbers, _, last_numbers = map(set, zip(*self._seen, strict=True))
        if len(first_numbers) > len(last_numbers):  # A log has more distinct days than years.
            self._orders.discard("year-first")
        if self._first_ambiguous and len(self._orders) > 1:
            line, cell = self._first_ambiguous
            raise RowError(
                line,
                t"{self._field} {format_excerpt(cell)} is ambiguous, and no row determines "
                t"the order of day and month: use {_suggest_formats(*sorted(self._orders))}",
            )

    def parse_column(self, cells: Sequence[Any]) -> list[int] | None:
        """Parse a column of ISO 8601, or of integers in one unit. Return None for any other."""
        return (
            self._parsed_column[1]
            if cells is self._parsed_column[0]
            else self._parse_vectorized(cells)
        )

    def _parse_vectorized(self, cells: Sequence[Any]) -> list[int] | None:
        if self._format or self._is_compact or None in cells:
            return None
        with suppress(pa.ArrowException, OverflowError, UnicodeError):
            column = pa.array(cells)
            if column.type not in (pa.string(), pa.int64()):
                return None
            if _NUMBER.fullmatch(str(cells[0])):
                column = column.cast(pa.int64())
                min_unit, max_unit = map(
                    _infer_unit_nanoseconds, compute.min_max(column).as_py().values()
                )
                timestamps = compute.divide(compute.multiply_checked(column, min_unit), 1000)
                return timestamps.to_pylist() if min_unit == max_unit else None
            zone = "UTC" if re.search(r":.*(Z|[+-][\d:]+)$", cells[0]) else None
            return column.cast(pa.timestamp("us", zone)).cast(pa.int64()).to_pylist()  # type: ignore[no-any-return]
        return None

    def parse(self, cell: Any) -> int:
        """Parse one cell, or raise `ValueError`."""
        if isinstance(cell, date):  # A workbook's typed dates need no format.
            return times.from_datetime(datetime.fromisoformat(cell.isoformat()))
        if self._format and "%" in self._format and not _YEAR_DIRECTIVE.search(self._format):
            raise DecodeError(
                t"needs a format with a year, unlike {_suggest_formats(self._format)}"
            )
        try:
            return self._parse_text(str(cell).strip())
        except ValueError, ArithmeticError, re.error:
            if self._format:
                raise DecodeError(t"does not match {_suggest_formats(self._format)}") from None
            raise DecodeError(
                t"is not a full date with a known time zone, or a Unix time; for other forms "
                t"give the format, as in {_suggest_formats('%d/%m/%Y %H:%M')}"
            ) from None

    def _parse_text(self, text: str) -> int:
        if self._format == "spreadsheet":
            days = float(text.replace(",", ".")) - _SPREADSHEET_EPOCH_DAY
            return round(days * 86_400) * times.SECOND
        if self._format and self._format != "unix":
            return times.from_datetime(datetime.strptime(text, self._format))
        if self._is_compact and _COMPACT.fullmatch(text):
            text = f"{text[:8]}T{text[8:] or '00'}"
        elif _NUMBER.fullmatch(text):
            number = Decimal(text)
            return round(number * _infer_unit_nanoseconds(number)) // 1000
        elif self._format:
            raise ValueError
        return _parse_datetime(_THREE_NUMBERS.sub(self._format_date_match, text, 1))

    def _format_date_match(self, match: re.Match[str]) -> str:
        date_by_order = _parse_date_candidates(match.group(1, 3, 4))
        orders = date_by_order if len(match[1]) == 4 else self._orders
        (day,) = {date_by_order[order] for order in orders if order in date_by_order}
        return day.isoformat()

    def _detect_numeric_format(self, cells: Sequence[Any], lines: Sequence[int]) -> None:
        """Detect dates written as one number, which would parse as Unix times in the 1970s."""
        non_empty = [(line, str(cell)) for line, cell in zip(lines, cells, strict=True) if cell]
        self._is_compact = _is_majority([_COMPACT.fullmatch(cell) for _, cell in non_empty])
        ambiguous_formats = {
            _SPREADSHEET_DAY: ["spreadsheet"],
            _COMPACT_WITH_YEAR_LAST: ["%d%m%Y", "%m%d%Y"],
            _SIX_DIGITS: ["%y%m%d", "%d%m%y", "%m%d%y"],
        }
        for pattern, time_formats in () if self._is_compact else ambiguous_formats.items():
            if _is_majority([pattern.fullmatch(cell) for _, cell in non_empty]):
                line, cell = non_empty[0]
                raise RowError(
                    line,
                    t"{self._field} {format_excerpt(cell)} could be a date or a Unix time: "
                    t"use {_suggest_formats(*time_formats, 'unix')}",
                )

    def _narrow_orders(self, numbers: tuple[str, ...], line: int, cell: str) -> None:
        if (
            len(numbers[0]) == 4
            or numbers in self._seen
            or not (date_by_order := _parse_date_candidates(numbers))
        ):
            return
        self._seen.add(numbers)
        if self._orders.isdisjoint(date_by_order):
            raise RowError(
                line,
                t"{self._field} {format_excerpt(cell)} is {min(date_by_order)}, and earlier "
                t"rows are not: choose one order, as in {_suggest_formats('day-first')}",
            )
        self._orders &= date_by_order.keys()
        if not self._first_ambiguous and len({date_by_order[order] for order in self._orders}) > 1:
            self._first_ambiguous = line, cell


def looks_like_time(cell: object) -> bool:
    """Return whether `cell` is a full date or a plausible Unix time."""
    if _NUMBER.fullmatch(text := str(cell).strip()):
        number = Decimal(text)
        timestamp = number * _infer_unit_nanoseconds(number) / 1000
        return 30 * 365 * times.DAY < timestamp < times.now() or bool(_COMPACT.fullmatch(text))
    with suppress(ValueError, ArithmeticError):
        return bool(_parse_datetime(text))
    return False


def are_clock_times(cells: Sequence[Any]) -> bool:
    """Return whether most non-empty `cells` are times of day with no date."""
    non_empty = [str(cell) for cell in cells if cell is not None]
    return not non_empty or _is_majority(list(map(_CLOCK.fullmatch, non_empty)))


def combine_date_and_time(day: Any, clock_time: Any) -> Any:
    """Join `day` and `clock_time` into one cell, unless `day` already has a time."""
    if day is None or clock_time is None:
        return day
    text = _MIDNIGHT.sub("", str(day).strip())
    is_unix = _NUMBER.fullmatch(text) and len(text) > len("20240304")
    return day if is_unix or ":" in text else f"{text} {str(clock_time).strip()}"


def _suggest_formats(first: str, *others: str) -> Message:
    """Join the `time_format` option's possible values with "or"."""
    alternatives = t" or {_suggest_formats(*others)}" if others else ""
    return t"{ImportOption('time_format', first)}{alternatives}"


def _is_majority(matches: list[Any]) -> bool:
    """Return whether over 60% are truthy, so that a few bad rows do not change the format."""
    return sum(map(bool, matches)) > 0.6 * len(matches)


def _infer_unit_nanoseconds(number: int | Decimal) -> int:
    """Return the unit of a Unix time, in nanoseconds: the finest that puts it after 1973."""
    steps = sum(number >= FIRST_MILLISECOND_TIMESTAMP * 1000**step for step in range(3))
    return int(1000 ** (3 - steps))


@lru_cache(1 << 15)
def _parse_date_candidates(numbers: tuple[str, ...]) -> dict[str, date]:
    date_by_order = {}
    for order, pattern in _DATE_ORDERS.items():
        if is_short := all(len(number) < 4 for number in numbers):
            pattern = pattern.replace("%Y", "%y")
        with suppress(ValueError):
            day = datetime.strptime(" ".join(numbers), pattern).date()
            if not (is_short and day.year > date.today().year + 1):
                date_by_order[order] = day
    return date_by_order


@lru_cache(1 << 15)
def _parse_datetime(text: str) -> int:
    if len(text) > 100:
        raise ValueError
    text = _ZONE_LABEL.sub("", text)
    text = _DOTTED_CLOCK.sub(lambda clock_time: clock_time[0].replace(".", ":"), text)
    with suppress(ValueError):  # Fast path: 50 times faster than dateutil.
        return times.from_datetime(datetime.fromisoformat(text))
    parsed = parser.parse(text, default=datetime(1, 1, 1), tzinfos=_get_utc_offset)
    # dateutil fills missing components from `default`, so a second default reveals them.
    if 1 in (parsed.year, parsed.month, parsed.day):
        reparsed = parser.parse(text, default=datetime(4, 3, 2), tzinfos=_get_utc_offset)
        if reparsed != parsed:
            raise ValueError
    return times.from_datetime(parsed)


def _get_utc_offset(name: str | None, offset: int | None) -> int | None:
    if name is None or offset is not None:
        return offset
    if name not in UTC_OFFSET_HOURS:
        raise ValueError
    return UTC_OFFSET_HOURS[name] * 3600
