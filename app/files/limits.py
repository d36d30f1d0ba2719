"""Limits on what reading holds in memory, since a small file can expand to any size."""

from collections.abc import Callable, Iterator
from functools import partial
from io import StringIO
from itertools import chain, islice
from typing import IO

from pgcn.errors import UserError

# Sizes are approximate, in characters. A cell counts for at least one.
MAX_ROW_SIZE = 2 << 20
MAX_BATCH_SIZE = 4 << 20
MAX_COLUMNS = 16_384  # as in a spreadsheet
ROW_TOO_LONG = f"it is longer than {MAX_ROW_SIZE:,} characters, which is the limit for one row"


def read_lines(text: IO[str], prefix: str = "") -> Iterator[str]:
    """Yield the lines of `text`, from which `prefix` has already been read.

    A line above `MAX_ROW_SIZE` raises `UserError` before it is read whole.
    """
    read_line = partial(text.readline, MAX_ROW_SIZE + 1)
    lines = chain(StringIO(prefix + read_line(), newline=""), iter(read_line, ""))
    for number, line in enumerate(lines, 1):
        if len(line) > MAX_ROW_SIZE:
            raise UserError(f"line {number}: {ROW_TOO_LONG}")
        yield line


def take_batch[Row](
    rows: Iterator[Row], max_count: int, get_size: Callable[[Row], int], header_size: int = 0
) -> list[Row]:
    """The next `max_count` rows, or fewer once their sizes reach `MAX_BATCH_SIZE`.

    `header_size` counts for each row, because a column's name becomes a key of each row's object.
    """
    batch, size = [], 0
    for row in islice(rows, max_count):
        batch.append(row)
        size += get_size(row) + header_size
        if size >= MAX_BATCH_SIZE:
            break
    return batch


def check_column_count(column_count: int) -> None:
    """Raise `UserError` if `column_count` exceeds `MAX_COLUMNS`."""
    if column_count > MAX_COLUMNS:
        raise UserError(f"it has more than {MAX_COLUMNS:,} columns")
