"""JSON Lines, or one JSON array, read one record at a time."""

import json
import re
from collections.abc import Iterator
from itertools import chain, count
from math import inf
from operator import attrgetter
from typing import IO, Any, NamedTuple

from pgcn.errors import UserError
from pgcn.files.limits import MAX_ROW_SIZE, ROW_TOO_LONG, read_lines, take_batch
from pgcn.files.rows import (
    BATCH_SIZE,
    RowBatch,
    RowError,
    UnparsedRow,
    find_encoding_error,
    format_excerpt,
)

_MAX_KEYS = 2000
_WHITESPACE = re.compile(r"\s*")
# Python writes a data frame's empty cell as NaN.
_DECODER = json.JSONDecoder(parse_constant={"Infinity": inf, "-Infinity": -inf}.get)


class JsonRecord(NamedTuple):
    number: int
    value: Any
    size: int


def batch_records(records: Iterator[JsonRecord]) -> Iterator[RowBatch]:
    """Convert `records` to batches. A key becomes a column in the first batch that has it."""
    names: dict[str, None] = {}
    while batch := take_batch(records, BATCH_SIZE, attrgetter("size")):
        objects = {number: value for number, value, _ in batch if isinstance(value, dict)}
        unparsed = [
            value
            if isinstance(value, UnparsedRow)
            else UnparsedRow(number, f"{format_excerpt(value)} is not an object", json.dumps(value))
            for number, value, _ in batch
            if number not in objects
        ]
        names |= dict.fromkeys(chain.from_iterable(objects.values()))
        if len(names) > _MAX_KEYS:
            raise UserError(f"its objects have more than {_MAX_KEYS:,} different keys")
        if sum(map(len, names)) > MAX_ROW_SIZE:
            raise UserError(f"its objects' keys have more than {MAX_ROW_SIZE:,} characters in all")
        cells = [[value.get(name) for value in objects.values()] for name in names]
        yield RowBatch(list(names), cells, list(objects), unparsed)


def read_line_records(text: IO[str], prefix: str) -> Iterator[JsonRecord]:
    """Yield one record per line. `prefix` has already been read from `text`."""
    for number, line in enumerate(read_lines(text, prefix), 1):
        if content := line.strip():
            try:
                value = _DECODER.decode(content)
            except (ValueError, RecursionError) as error:
                reason = find_encoding_error(content) or (
                    f"{format_excerpt(content)} is not valid JSON "
                    f"({getattr(error, 'msg', error)}); "
                    "the file needs one object a line, or one array of objects"
                )
                value = UnparsedRow(number, reason, content)
            yield JsonRecord(number, value, len(content))


def read_array_records(text: IO[str], prefix: str) -> Iterator[JsonRecord]:
    """Yield the elements of one array. `prefix` has been read from `text`, and includes `[`."""
    buffer, offset = prefix, prefix.index("[") + 1

    def peek_token() -> str:
        """Skip whitespace, and buffer more than the longest record. Empty at the end of `text`."""
        nonlocal buffer, offset
        while True:
            offset = _WHITESPACE.match(buffer, offset).end()  # type: ignore[union-attr]
            if len(buffer) - offset > MAX_ROW_SIZE or not (chunk := text.read(MAX_ROW_SIZE)):
                return buffer[offset : offset + 1]
            buffer, offset = buffer[offset:] + chunk, 0

    for number in count(1):
        try:
            if (token := peek_token()) == "]":
                offset += 1
                if peek_token():
                    raise ValueError("text follows its end")
                return
            if number > 1:
                if token != ",":
                    raise ValueError("expecting ',' or ']'")
                offset += 1
                peek_token()
            value, end = _DECODER.raw_decode(buffer, offset)
        except UnicodeError:
            raise
        except (ValueError, RecursionError) as error:
            reason = f"the array is not valid JSON ({getattr(error, 'msg', error)})"
            if len(buffer) - offset > MAX_ROW_SIZE:  # The buffer may end inside the record.
                reason += f", or {ROW_TOO_LONG}"
            raise RowError(number, reason) from None
        if end - offset > MAX_ROW_SIZE:
            raise RowError(number, ROW_TOO_LONG)
        yield JsonRecord(number, value, end - offset)
        offset = end
