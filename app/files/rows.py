"""The types that readers produce: row batches, row errors and the import report."""

import json
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import Any, NamedTuple
from uuid import UUID

import pyarrow as pa
from pyarrow import types

from pgcn.files.messages import (
    ImportOption,
    Message,
    OptionFormatter,
    SourceError,
    format_cli_option,
    render_message,
)

BATCH_SIZE = 5000
PREVIEW_ROW_COUNT = 5
ENCODING_HINT = (
    t"is in another encoding: name it, as in {ImportOption('encoding', 'cp1252')} "
    t"or {ImportOption('encoding', 'utf-16')}"
)
_VALIDATION_TIME_FRACTION = 0.2  # of an import's time


class RowError(SourceError):
    """An error at a 1-based line, row or record number of the source."""

    def __init__(self, line: int, reason: Message) -> None:
        super().__init__(reason)
        self.line = line


class UnparsedRow(NamedTuple):
    """A row that could not be split into cells."""

    line: int
    reason: Message
    text: str


class RowBatch(NamedTuple):
    """Rows in columnar form. `lines` has each row's line number in the source."""

    names: Sequence[str]
    columns: list[Any]  # Arrow arrays are converted lazily, by `get_cells`.
    lines: Sequence[int]
    unparsed: Sequence[UnparsedRow] = ()

    def get_cells(self, position: int) -> Sequence[Any]:
        """Return the column at `position` as JSON values, with None for an empty cell."""
        if isinstance(column := self.columns[position], pa.Array):
            self.columns[position] = column = _to_python_values(column)
        return column  # type: ignore[no-any-return]

    def slice(self, start: int, end: int) -> RowBatch:
        """Return the rows from index `start` up to `end`, with the unparsed rows among them."""
        first_line = self.lines[start] if start else 0
        end_line = self.lines[end] if end < len(self.lines) else inf
        return RowBatch(
            self.names,
            [column[start:end] for column in self.columns],
            self.lines[start:end],
            [row for row in self.unparsed if first_line <= row.line < end_line],
        )

    def drop_rows(self, mask: Sequence[bool]) -> RowBatch:
        """Return a batch without the rows where `mask` is true."""
        kept_indices = [index for index, is_dropped in enumerate(mask) if not is_dropped]
        columns = [
            [cells[index] for index in kept_indices]
            for cells in map(self.get_cells, range(len(self.names)))
        ]
        return self._replace(columns=columns, lines=[self.lines[index] for index in kept_indices])


@dataclass
class ImportReport:
    """The counts, errors and notes of an import, filled in as it proceeds."""

    on_progress: Callable[[float], None] = lambda _fraction: None
    format_option: OptionFormatter = format_cli_option  # for `errors`, `notes` and rejected rows
    columns: dict[str, str] = field(default_factory=dict)  # the file's column for each field
    row_count: int = 0  # valid rows
    first_rows: list[dict[str, Any]] = field(default_factory=list)  # as they are stored
    type_counts: Counter[str] = field(default_factory=Counter)
    bad_row_count: int = 0
    errors: list[str] = field(default_factory=list)  # of the first bad rows
    accepted: int = 0
    duplicates: int = 0
    import_number: int | None = None  # of an import of events, for its undo
    notes: list[str] = field(default_factory=list)  # what was skipped or assumed

    def render(self, message: Message) -> str:
        """Render `message` for the interface that reads this report."""
        return render_message(message, self.format_option)

    def add_note(self, message: Message) -> None:
        if (text := self.render(message)) not in self.notes:
            self.notes.append(text)

    def record_validation_progress(self, fraction: float) -> None:
        self.on_progress(_VALIDATION_TIME_FRACTION * fraction)

    def record_stored(self, accepted: int, duplicates: int) -> None:
        self.accepted += accepted
        self.duplicates += duplicates
        fraction = (self.accepted + self.duplicates) / self.row_count
        self.on_progress(_VALIDATION_TIME_FRACTION + (1 - _VALIDATION_TIME_FRACTION) * fraction)


def format_excerpt(content: object) -> str:
    """Return `repr(content)`, truncated to 80 characters."""
    text = repr(content)
    return text if len(text) <= 80 else f"{text[:79]}…"


def format_names(names: Sequence[str]) -> str:
    """Join the first 20 `names`, quoted and truncated."""
    suffix = f" and {len(names) - 20} more" if len(names) > 20 else ""
    return ", ".join(repr(name[:40]) for name in names[:20]) + suffix


def find_encoding_error(content: object) -> Message | None:
    """Return an error message if `content` has undecodable bytes, or the NULs of UTF-16."""
    if isinstance(content, str) and re.search(r"[\udc80-\udcff]|\x00.\x00", content):
        return t"{format_excerpt(content)} {ENCODING_HINT}"
    return None


def _to_python_values(column: pa.Array) -> list[Any]:
    if types.is_dictionary(column.type):
        values = _to_python_values(column.dictionary)
        return [None if index is None else values[index] for index in column.indices.to_pylist()]
    if types.is_timestamp(column.type):  # The cast converts to UTC.
        column = column.cast(pa.timestamp("us"), safe=False).cast(pa.string())
    elif types.is_date(column.type) or types.is_decimal(column.type):
        column = column.cast(pa.string())
    data_type, cells = column.type, column.to_pylist(maps_as_pydicts="lossy")
    if types.is_floating(data_type):
        return [_convert_float(cell, data_type.bit_width) for cell in cells]
    if types.is_integer(data_type) or data_type in (
        pa.string(),
        pa.large_string(),
        pa.string_view(),
    ):
        return cells  # type: ignore[no-any-return]
    return json.loads(json.dumps(cells, default=_convert_to_text))  # type: ignore[no-any-return]


def _convert_float(number: float | None, bits: int) -> float | str | None:
    if number is None or number != number:
        return None
    # From 2**24 a float32 has lost digits. Scientific notation makes `IdDecoder` reject it.
    return f"{number:.8E}" if bits < 64 and abs(number) >= 2**24 else number


def _convert_to_text(cell: object) -> str:
    """Convert `cell` to text. Unprintable bytes become a UUID or hexadecimal digits."""
    if not isinstance(cell, bytes):
        return str(cell)
    text = cell.decode(errors="surrogateescape")
    if text.isprintable():
        return text
    return str(UUID(bytes=cell)) if len(cell) == 16 else cell.hex()
