"""Reads CSV and similar formats as text, after detecting the header and the separator."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, count
from typing import Any, NamedTuple

from pgcn.errors import UserError
from pgcn.files.columns import ColumnMapper
from pgcn.files.limits import (
    MAX_COLUMNS,
    MAX_ROW_SIZE,
    ROW_TOO_LONG,
    check_column_count,
    take_batch,
)
from pgcn.files.messages import ImportOption
from pgcn.files.rows import (
    BATCH_SIZE,
    ImportReport,
    RowBatch,
    RowError,
    UnparsedRow,
    find_encoding_error,
    format_excerpt,
)

MAX_HEADER_LINE = 50
REPEATED_HEADER = "the header is repeated: remove this line"
_SEPARATORS = (",", "\t", "::", ";", "|")
_MAX_CELL_LENGTH = 1 << 20


class _Dialect(NamedTuple):
    separator: str
    padded: bool = False  # a space follows each separator

    @classmethod
    def from_line(cls, line: str, separator: str) -> _Dialect:
        return cls(separator, padded=line.count(f"{separator} ") == line.count(separator) > 0)

    def build_reader(self, lines: Iterable[str], strict: bool = True) -> Any:
        # pyarrow's reader is not used: after an unclosed quote it silently merges rows.
        if self.separator == "::":
            lines = (line.replace("::", "\x1f") for line in lines)
            return csv.reader(lines, delimiter="\x1f", quoting=csv.QUOTE_NONE)
        return csv.reader(
            lines, delimiter=self.separator, skipinitialspace=self.padded, strict=strict
        )

    def split(self, line: str) -> list[str]:
        cells = next(self.build_reader([line[:_MAX_CELL_LENGTH]], strict=False))
        return list(cells[: MAX_COLUMNS + 1])


class _FileLayout(NamedTuple):
    dialect: _Dialect
    names: list[str]
    header: list[str] | None
    lines_before_data: int


def read_delimited(
    text: Iterator[str], columns: ColumnMapper, report: ImportReport
) -> Iterator[RowBatch]:
    """Yield an empty batch with the column names, then the rows of `text` in batches."""
    csv.field_size_limit(_MAX_CELL_LENGTH)
    head = take_batch(text, MAX_HEADER_LINE, len)
    non_empty_lines = {number: line for number, line in enumerate(head, 1) if line.strip()}
    if not non_empty_lines:
        raise UserError("the file is empty")
    detect_layout = _detect_positional_layout if columns.positional_names else _detect_header_layout
    layout = detect_layout(non_empty_lines, columns)
    check_column_count(len(layout.names))
    if layout.lines_before_data > min(non_empty_lines):
        report.add_note(
            f"Skipped the text above the header, which is line {layout.lines_before_data}"
        )

    yield build_row_batch(layout.names, [], [])  # Validates the header of an empty file too.
    buffered, line = iter(head[layout.lines_before_data :]), layout.lines_before_data + 1
    header_size = sum(map(len, layout.names))
    while block := take_batch(
        remaining_lines := chain(buffered, text), BATCH_SIZE, len, header_size
    ):
        rows, line_count = _read_regular_block(block, line, layout), len(block)
        if rows is None:
            rows, line_count = _read_row_by_row(block, remaining_lines, line, layout)
            buffered = iter([*block[line_count:], *buffered])
        yield rows
        line += line_count


def build_row_batch(
    names: list[str], rows: list[Any], lines: Sequence[int], unparsed: Sequence[UnparsedRow] = ()
) -> RowBatch:
    """Transpose `rows` into a `RowBatch`, with None for each empty cell."""
    columns = [
        cells if "" not in cells else [None if cell == "" else cell for cell in cells]
        for cells in (zip(*rows, strict=True) if rows else [()] * len(names))
    ]
    return RowBatch(names, columns, lines, unparsed)


def build_missing_header_error(line: int, content: object, columns: ColumnMapper) -> RowError:
    """Build the error for a first line, `content`, that matches no field."""
    required = columns.profile.required
    positional = ImportOption("columns", [*required, "…"])
    named = ImportOption("columns", dict.fromkeys(required, "NAME"))
    return RowError(
        line,
        t"{format_excerpt(content)} is not a header with {' and '.join(required)}. "
        t"If the file has none, list its columns in order, as in {positional}; "
        t"if it uses other names, give them as {named}",
    )


def _detect_header_layout(lines: dict[int, str], columns: ColumnMapper) -> _FileLayout:
    """Choose the first line and separator that match the most fields as the header."""
    candidates = (
        _FileLayout(dialect, names, names, number)
        for number, line in lines.items()
        for dialect in (_Dialect.from_line(line, separator) for separator in _SEPARATORS)
        for names in [dialect.split(line)]
    )
    best = max(candidates, key=lambda layout: columns.score_header(layout.names))
    if encoding_error := find_encoding_error(lines[best.lines_before_data]):
        raise RowError(best.lines_before_data, encoding_error)
    if columns.match_fields(best.names):
        return best
    number, line = min(lines.items())
    raise build_missing_header_error(number, line.strip(), columns)


def _detect_positional_layout(lines: dict[int, str], columns: ColumnMapper) -> _FileLayout:
    """Choose the separator that splits the first line into one cell per positional name."""
    number, line = min(lines.items())
    # Cells often contain commas and spaces, so those are tried last.
    for separator in (*_SEPARATORS[1:], ",", " "):
        dialect = _Dialect.from_line(line, separator)
        cells, names = dialect.split(line), columns.positional_names
        if cells[len(names) :] == [""]:  # A separator ends each line.
            names = [*names, ""]
        if len(cells) == len(names):
            if columns.match_fields(cells) >= set(columns.profile.required):
                return _FileLayout(dialect, names, cells, number)
            return _FileLayout(dialect, names, None, 0)
    raise RowError(
        number,
        find_encoding_error(line)
        or t"{format_excerpt(line.strip())} does not have the {len(columns.positional_names)} "
        t"columns that {ImportOption('columns')} lists: list them all, with - for each to ignore",
    )


def _read_regular_block(block: list[str], line: int, layout: _FileLayout) -> RowBatch | None:
    """Fast path for a block with one complete row per line. Return None for any other."""
    try:
        rows = list(layout.dialect.build_reader(block))
    except csv.Error:
        return None
    is_regular = len(rows) == len(block) and set(map(len, rows)) == {len(layout.names)}
    if is_regular and layout.header not in rows and all(map(str.strip, map("".join, rows))):
        return build_row_batch(layout.names, rows, range(line, line + len(rows)))
    return None


def _read_row_by_row(
    block: list[str], remaining_lines: Iterator[str], line: int, layout: _FileLayout
) -> tuple[RowBatch, int]:
    """Return the rows that start in `block`, and their line count.

    Lines consumed from `remaining_lines` are appended to `block`.
    """

    def iterate_lines(first_index: int) -> Iterator[str]:
        size = 0
        for index in count(first_index):
            if index == len(block):
                if (text := next(remaining_lines, None)) is None:
                    return
                block.append(text)
            if (size := size + len(block[index])) > MAX_ROW_SIZE:
                raise RowError(line + first_index, ROW_TOO_LONG)
            yield block[index]

    rows, lines, unparsed, width = [], [], [], len(layout.names)
    row_start, block_length = 0, len(block)
    while row_start < block_length:
        reader = layout.dialect.build_reader(iterate_lines(row_start))
        try:
            row, end, reason = next(reader), row_start + reader.line_num, None
        except csv.Error as error:  # Reject only the first line: the next may be a valid row.
            row, end = [], row_start + 1
            reason = f'a quoted cell is not closed properly ({error}); write a quote in it as ""'
        if is_non_empty := "".join(row).strip():
            if row == layout.header:
                reason = REPEATED_HEADER
            elif len(row) != width:
                reason = f"{format_excerpt(row)} should have {width} cells, and has {len(row)}"
                if len(row) > width:
                    reason += "; a cell with a separator in it needs double quotes around it"
        if reason:
            unparsed.append(
                UnparsedRow(line + row_start, reason, "".join(block[row_start:end]).rstrip("\r\n"))
            )
        elif is_non_empty:
            rows.append(row)
            lines.append(line + row_start)
        row_start = end
    return build_row_batch(layout.names, rows, lines, unparsed), row_start
