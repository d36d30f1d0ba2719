"""The catalog's attributes as columns in memory, one for each dotted path."""

import operator
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from datetime import UTC, datetime, timedelta
from functools import cached_property, lru_cache
from itertools import batched
from struct import Struct
from typing import Any, NamedTuple, Self

import numpy as np
from xxhash import xxh3_64_intdigest

from pgcn.model.arrays import Array, Floats, Ints, Mask, concatenate_ranges
from pgcn.model.features.content import MAX_PATH_LENGTH

CATEGORY, ITEM_ID, AGE_DAYS = BUILT_IN = "category", "item_id", "age_days"
TITLE = "title"
MAX_TEXT_LENGTH = 1000  # Equality sees the whole of a text, and other operators only this much.

# Any value is one float. A number is itself, and the others are NaNs that differ in their bits:
# so none of them is less or more than a number, and equal values have equal bits.
_MISSING, EMPTY_LIST, _FALSE, _TRUE = range(0x7FF8 << 48, (0x7FF8 << 48) + 4)
_DATE = 0x7FFA << 48  # plus the milliseconds since _FIRST_DATE
_TEXT = 0x7FFC << 48  # plus a hash
_FIRST_DATE, _MILLISECOND = datetime.min.replace(tzinfo=UTC), timedelta(milliseconds=1)
_UNIX_EPOCH = _DATE + (datetime.fromtimestamp(0, UTC) - _FIRST_DATE) // _MILLISECOND
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d(?:[T ]\d\d:|$)")
# Numbers that are ordered against a date: Unix seconds from 1973 on, and then milliseconds.
_MIN_UNIX_SECONDS, _MIN_UNIX_MILLISECONDS = 1e8, 1e11
_FLOAT, _BITS = Struct("d"), Struct("q")
_ORDERS: dict[str, Callable[[Any, Any], Mask]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_MAX_CACHED_MASKS = 16
_MAX_EXAMPLES, _MAX_EXAMPLE_LENGTH = 200, 48


class Scalar(NamedTuple):
    bits: int
    text: str = ""

    @property
    def number(self) -> float:
        """NaN for what is no number."""
        return float(_FLOAT.unpack(_BITS.pack(self.bits))[0])


@lru_cache(4096, typed=True)
def encode_scalar(value: float | str | bool) -> Scalar:
    if isinstance(value, str):
        if _ISO_DATE.match(value):
            with suppress(ValueError):
                date = datetime.fromisoformat(value)
                elapsed = date.replace(tzinfo=date.tzinfo or UTC) - _FIRST_DATE
                return Scalar(_DATE + max(0, elapsed // _MILLISECOND), value)
        digest = xxh3_64_intdigest(value.encode(errors="replace"))
        return Scalar(_TEXT | digest >> 14, value[:MAX_TEXT_LENGTH])
    if isinstance(value, bool):
        return Scalar(_TRUE if value else _FALSE)
    number = float(max(-1e308, min(value, 1e308))) + 0.0  # JSON has vast integers, and -0.
    return Scalar(_BITS.unpack(_FLOAT.pack(number))[0])


def encode_timestamp(timestamp: int) -> Scalar:
    """Encode microseconds since the Unix epoch as a date."""
    return Scalar(_UNIX_EPOCH + timestamp // 1000)


class Column:
    """An entry for each value of each item that has the attribute, in order of row."""

    def __init__(self, rows: Ints, bits: Ints, texts: Array) -> None:
        self.rows, self.bits, self.texts = rows, bits, texts
        self._masks: dict[object, Mask] = {}

    @classmethod
    def from_scalars(cls, rows: Sequence[int], values: Sequence[Scalar]) -> Self:
        bits, texts = zip(*values, strict=True) if values else ((), ())
        return cls(np.array(rows, np.int32), np.array(bits, np.int64), np.array(texts, object))

    @classmethod
    def from_numbers(cls, by_row: Floats) -> Self:
        rows = np.flatnonzero(~np.isnan(by_row))
        return cls(rows, by_row[rows].view(np.int64), np.full(len(rows), "", object))

    def compare(self, operator: str, values: tuple[Scalar, ...], size: int) -> Mask:
        """By row: whether any value of the item compares so with any of these. Do not modify it.

        `!=` is for the items that have the attribute, and none of the values. For `between`,
        `values` alternates lower and upper bounds.
        """
        if (mask := self._masks.get((operator, values, size))) is None:
            if operator == "!=":
                mask = self._test_rows(lambda bits: bits != _MISSING, size)
                mask &= ~self.compare("=", values, size)
            elif operator == "=":
                mask = self.match_any([value.bits for value in values], size)
            elif operator == "between":
                ranges = batched(values, 2, strict=True)
                tests = (
                    self._test_order(">=", low) & self._test_order("<=", high)
                    for low, high in ranges
                )
                mask = self._select_rows(tests, size)
            elif operator == "contains":
                mask = self._select_rows(map(self._test_substring, values), size)
            elif len(values) == 1 and values[0].bits < _DATE:  # The dense layout is faster.
                order, number = _ORDERS[operator], values[0].number
                mask = self._test_rows(lambda bits: order(bits.view(np.float64), number), size)
            else:
                mask = self._select_rows((self._test_order(operator, v) for v in values), size)
            if len(self._masks) >= _MAX_CACHED_MASKS:
                self._masks = {}
            self._masks[operator, values, size] = mask
        return mask

    def match_any(self, values: Sequence[int], size: int) -> Mask:
        if len(values) == 1:
            return self._test_rows(lambda bits: bits == values[0], size)
        return self._test_rows(lambda bits: np.isin(bits, np.array(values, np.int64)), size)

    def get_values(self, row: int) -> tuple[Scalar, ...]:
        entries = slice(*self.rows.searchsorted(np.array([row, row + 1], self.rows.dtype)))
        values = map(Scalar, self.bits[entries].tolist(), self.texts[entries].tolist(), strict=True)
        return tuple(value for value in values if value.bits != EMPTY_LIST)

    def get_bits(self, rows: Ints) -> list[list[int]]:
        """The values of each of these items."""
        if (dense := self._dense) is not None:
            found = dense.take(rows, mode="clip").tolist()
            return [[] if _MISSING <= bits <= EMPTY_LIST else [bits] for bits in found]
        starts, counts = self._find_entries(rows)
        found, ends = (
            self.bits[concatenate_ranges(starts, counts)].tolist(),
            counts.cumsum().tolist(),
        )
        return [
            [bits for bits in found[start:end] if bits != EMPTY_LIST]
            for start, end in zip([0, *ends], ends, strict=False)
        ]

    @cached_property
    def examples(self) -> list[float | str | bool]:
        """The most frequent values, leaving out long texts."""
        _, indices, counts = np.unique(self.bits, return_index=True, return_counts=True)
        found: list[float | str | bool] = []
        for index in indices[np.argsort(-counts, kind="stable")[:_MAX_EXAMPLES]]:
            value = Scalar(int(self.bits[index]), self.texts[index])
            if value.bits in (_TRUE, _FALSE):
                found.append(value.bits == _TRUE)
            elif value.bits < _MISSING:
                found.append(value.number)
            elif value.bits >= _DATE and len(value.text) < _MAX_EXAMPLE_LENGTH:
                found.append(value.text)
        return found

    def apply_updates(self, stale_rows: Ints, parts: Sequence[Column]) -> Column:
        """Replace the entries of `stale_rows` with `parts`. Returns `self` if nothing changes."""
        stale, new = (
            concatenate_ranges(*self._find_entries(stale_rows)),
            _concatenate_columns(parts),
        )
        if np.array_equal(self.rows[stale], new.rows):
            if np.array_equal(self.bits[stale], new.bits):
                return self
            if np.array_equal(self.texts[stale], new.texts):  # as for new prices
                bits = self.bits.copy()
                bits[stale] = new.bits
                return Column(self.rows, bits, self.texts)
        kept = (np.delete(part, stale) for part in (self.rows, self.bits, self.texts))
        return _concatenate_columns([Column(*kept), new])

    def _find_entries(self, rows: Ints) -> tuple[Ints, Ints]:
        """Where the entries of each row start, and how many there are."""
        rows = rows.astype(self.rows.dtype)
        starts = self.rows.searchsorted(rows)
        return starts, self.rows.searchsorted(rows, "right") - starts

    @cached_property
    def _dense(self) -> Ints | None:
        """By row and one beyond, where many items have one value and none has more."""
        rows = self.rows
        if not len(rows) or len(rows) < rows[-1] / 8 or (rows[1:] == rows[:-1]).any():
            return None
        if len(rows) > rows[-1]:
            return np.append(self.bits, _MISSING)
        dense = np.full(rows[-1] + 2, _MISSING)
        dense[rows] = self.bits
        return dense

    def _test_rows(self, test: Callable[[Ints], Mask], size: int) -> Mask:
        if (dense := self._dense) is not None and len(dense) == size:
            return test(dense)
        mask = np.zeros(size, bool)
        if dense is None:
            mask[self.rows[test(self.bits)]] = True
        else:
            mask[: len(dense)] = test(dense)
        return mask

    def _select_rows(self, entry_masks: Iterable[Mask], size: int) -> Mask:
        mask = np.zeros(size, bool)
        for entry_mask in entry_masks:
            mask[self.rows[entry_mask]] = True
        return mask

    def _test_order(self, operator: str, value: Scalar) -> Mask:
        """By entry. Other text orders a date as it is written, so that `'2026-03'` is a bound."""
        order = _ORDERS[operator]
        if value.bits < _DATE:
            return order(self.bits.view(np.float64), value.number)
        if value.bits < _TEXT:
            return order(self._unix_milliseconds, value.bits - _UNIX_EPOCH)
        return (self.bits >= _DATE) & order(self.texts, value.text)

    def _test_substring(self, value: Scalar) -> Mask:
        """By entry, ignoring case."""
        substring = value.text.casefold()
        is_found = np.array([substring in text for text in self._folded_texts], bool)
        is_found &= (self.bits >= _DATE) & (value.bits >= _DATE)
        return is_found

    @cached_property
    def _folded_texts(self) -> list[str]:
        return list(map(str.casefold, self.texts))

    @cached_property
    def _unix_milliseconds(self) -> Floats:
        """By entry: the instant of a date or of a Unix time, and NaN for any other value."""
        numbers = self.bits.view(np.float64)
        instants = np.where(numbers >= _MIN_UNIX_SECONDS, numbers, np.nan)
        instants[instants < _MIN_UNIX_MILLISECONDS] *= 1000
        is_date = (self.bits >= _DATE) & (self.bits < _TEXT)
        instants[is_date] = self.bits[is_date] - _UNIX_EPOCH
        return instants


NO_COLUMN = Column.from_scalars([], [])


def _concatenate_columns(parts: Sequence[Column]) -> Column:
    fields = [(part.rows, part.bits, part.texts) for part in (NO_COLUMN, *parts)]
    rows, bits, texts = map(np.concatenate, zip(*fields, strict=True))
    order = rows.argsort(kind="stable")
    return Column(rows[order], bits[order], texts[order])


class AttributeUpdates:
    """New attributes of some items, collected in batches."""

    def __init__(self) -> None:
        self.rows: dict[tuple[str, ...], list[int]] = defaultdict(list)  # by the paths they have
        self.parts: dict[str, list[Column]] = defaultdict(list)

    def add(self, rows: Ints, attribute_maps: Sequence[Mapping[str, Any]]) -> None:
        entries: dict[str, tuple[list[int], list[Scalar]]] = defaultdict(lambda: ([], []))
        for row, attributes in zip(rows.tolist(), attribute_maps, strict=True):
            flat: dict[tuple[str, Scalar], None] = {}
            for name, value in attributes.items():
                _flatten_json(name, value, flat)
            for path, value in flat:
                column_rows, values = entries[path]
                column_rows.append(row)
                values.append(value)
            self.rows[tuple({path: None for path, _ in flat})].append(row)
        for path, column in entries.items():
            self.parts[path].append(Column.from_scalars(*column))


def _flatten_json(path: str, value: Any, flat: dict[tuple[str, Scalar], None]) -> None:
    if len(path) > MAX_PATH_LENGTH:  # Only an item that an earlier release stored has one.
        return
    if isinstance(value, str | int | float):
        flat[path, encode_scalar(value)] = None
    elif isinstance(value, dict):
        for name, inner in value.items():
            _flatten_json(f"{path}.{name}", inner, flat)
    elif value:
        for inner in value:
            _flatten_json(path, inner, flat)
    elif value is not None:
        flat[path, Scalar(EMPTY_LIST)] = None


def get_json_value(path: str, node: Any) -> Any:
    """Return the JSON value at a dotted path: a list if the path crosses one, None if absent."""
    if isinstance(node, list):
        found = [get_json_value(path, inner) for inner in node]
        return [value for value in found if value is not None] or None
    if not isinstance(node, dict):
        return None
    if path in node:
        return node[path]
    inner = (get_json_value(path[len(n) + 1 :], node[n]) for n in node if path.startswith(f"{n}."))
    return next((value for value in inner if value is not None), None)


class Attributes:
    """A collection of the paths that a rule may name. A change makes a new one."""

    def __init__(self) -> None:
        self._columns: dict[str, Column] = {}
        # A change visits only the columns that its items are in, however many others there are.
        self._layout = np.zeros(0, np.int32)  # by row: the number of the item's tuple of paths
        self._layouts: dict[tuple[str, ...], int] = {(): 0}  # only grows, and so is shared

    def __contains__(self, path: object) -> bool:
        return path in self._columns or path in BUILT_IN

    def __iter__(self) -> Iterator[str]:
        return iter(sorted({*self._columns, *BUILT_IN}))

    def __len__(self) -> int:
        return len({*self._columns, *BUILT_IN})

    def __getitem__(self, path: str) -> Column:
        return self._columns.get(path, NO_COLUMN)

    def apply_updates(self, updates: AttributeUpdates, item_count: int) -> Self:
        if not updates.rows:
            return self
        new = copy(self)
        new._columns = dict(self._columns)
        new._layout = np.pad(self._layout, (0, item_count - len(self._layout)))
        stale = np.sort(np.concatenate(list(updates.rows.values())))
        layouts = list(self._layouts)
        touched = {path for old in np.unique(new._layout[stale]) for path in layouts[old]}
        for layout, rows in updates.rows.items():
            new._layout[rows] = self._layouts.setdefault(layout, len(self._layouts))
        for path in touched.union(updates.parts):
            new._columns[path] = self[path].apply_updates(stale, updates.parts.get(path, ()))
            if not len(new._columns[path].rows):
                del new._columns[path]
        return new
