"""The rows of a workbook. These functions run through `IsolatedFile.parse`."""

from collections.abc import Iterable, Iterator
from typing import IO, Any

from python_calamine import CalamineWorkbook, CellError, SheetVisibleEnum

from pgcn.errors import UserError
from pgcn.files.limits import MAX_ROW_SIZE, ROW_TOO_LONG, check_column_count, take_batch

type SheetRow = tuple[int, list[Any]]  # The row's number, and its cells.


def list_sheets(file: IO[bytes]) -> Iterator[str]:
    """The names of the visible sheets."""
    sheets = CalamineWorkbook.from_filelike(file).sheets_metadata
    return (sheet.name for sheet in sheets if sheet.visible == SheetVisibleEnum.Visible)


def read_first_rows(file: IO[bytes], names: list[str], row_count: int) -> Iterator[list[SheetRow]]:
    """For each of these sheets, up to `row_count` of its first non-empty rows."""
    workbook = CalamineWorkbook.from_filelike(file)
    for name in names:
        yield take_batch(_iterate_rows(workbook, name), row_count, get_row_size)


def read_rows(file: IO[bytes], name: str) -> Iterator[SheetRow]:
    """The non-empty rows of one sheet."""
    return _iterate_rows(CalamineWorkbook.from_filelike(file), name)


def get_row_size(row: SheetRow) -> int:
    """The size that `pgcn.files.limits` bounds."""
    return len(row[1]) + sum(len(cell) for cell in row[1] if type(cell) is str)


def _iterate_rows(workbook: CalamineWorkbook, name: str) -> Iterator[SheetRow]:
    sheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
    check_column_count(sheet.width)
    rows: Iterable[list[Any]] = sheet.iter_rows(preserve_errors=True) if sheet.end else []
    for number, cells in enumerate(rows, 1):
        if cells.count("") < len(cells) and any(str(cell).strip() for cell in cells):
            if get_row_size((number, cells)) > MAX_ROW_SIZE:
                raise UserError(f"row {number}: {ROW_TOO_LONG}")
            yield number, list(map(_convert_cell, cells))


def _convert_cell(cell: Any) -> Any:
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < 1e15:
        return int(cell)  # A workbook has no other kind of number.
    return cell.value if isinstance(cell, CellError) else cell
