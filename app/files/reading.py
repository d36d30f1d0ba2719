"""Reads a file of any supported format, or a table, in one pass and in batches."""

import codecs
import gzip
import io
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain, compress
from os import PathLike
from pathlib import Path, PurePath
from typing import IO, Any, Protocol
from zipfile import BadZipFile, ZipFile

import pyarrow as pa

from pgcn.errors import UserError
from pgcn.files import parquet_parser, workbook_parser
from pgcn.files.columns import ColumnMapper
from pgcn.files.delimited import (
    MAX_HEADER_LINE,
    REPEATED_HEADER,
    build_missing_header_error,
    build_row_batch,
    read_delimited,
)
from pgcn.files.formats import FileFormat
from pgcn.files.isolation import DamagedFileError, IsolatedFile
from pgcn.files.json_records import batch_records, read_array_records, read_line_records
from pgcn.files.limits import read_lines, take_batch
from pgcn.files.messages import ImportOption, Message, SourceError, get_message
from pgcn.files.rows import (
    BATCH_SIZE,
    ENCODING_HINT,
    ImportReport,
    RowBatch,
    RowError,
    UnparsedRow,
    format_names,
)
from pgcn.files.workbook_parser import SheetRow, get_row_size

_NAMED_COLUMNS = ImportOption("columns", {"FIELD": "NAME"})
_CORRUPT_FILE_ERRORS = (
    pa.ArrowException,
    gzip.BadGzipFile,
    zlib.error,
    EOFError,
    BadZipFile,
    DamagedFileError,
)


class ArrowStream(Protocol):
    """A pandas, Polars or Arrow table, or any object that implements Arrow's C stream protocol."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


@dataclass
class Source:
    """A file or a table, with the options of `pgcn import`."""

    # For an open file, `name` gives the format.
    data: str | PathLike[str] | IO[bytes] | ArrowStream
    columns: str | None = None
    encoding: str = "utf-8"
    time_format: str | None = None
    decimal_comma: bool = False
    decimal_point: bool = False
    type: str | None = None
    keep_ids: bool = False
    # Where to write bad rows; True only counts them.
    skip_bad: str | PathLike[str] | IO[bytes] | bool = False
    properties: Sequence[str] = ()
    ignore: Sequence[str] = ()
    part: str | None = None  # the sheet of a workbook, or the file in an archive
    name: str = ""  # for messages and the list of imports, if not the path

    def __post_init__(self) -> None:
        self.path = Path(self.data) if isinstance(self.data, str | PathLike) else None
        self.name = self.name or str(self.path or "the table")
        self.is_typed = False  # Whether the format has typed cells and named columns.
        self.unit = "row"
        self.decimal_mark = "," if self.decimal_comma else "." if self.decimal_point else None

    def read_batches(self, columns: ColumnMapper, report: ImportReport) -> Iterator[RowBatch]:
        """Yield the rows in batches. `columns` is used to detect the header."""
        with ExitStack() as stack:
            raw: Any = self.data
            if self.path:
                raw = stack.enter_context(self.path.open("rb"))
            elif isinstance(raw, io.IOBase):
                raw.seek(0)
            else:
                self._require_names(columns)
                yield from _read_table(self.data)
                return
            size = self._file_size = os.fstat(raw.fileno()).st_size
            for rows in self._read(self.path or PurePath(self.name), raw, columns, report, stack):
                yield rows
                # A pipe has no size.
                report.record_validation_progress(raw.tell() / size if size else 0)

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Re-raise read errors with this source's name. Use only before anything is stored."""
        try:
            yield
        except RowError as error:
            hint: Message = ""
            if error.line == 1 and self.columns and "=" not in self.columns:
                hint = t". If this line is a header, use {_NAMED_COLUMNS}"
            raise self.build_error(t", {self.unit} {error.line}: {error.message}{hint}") from None
        except UserError as error:
            raise self.build_error(t": {get_message(error)}") from None
        except UnicodeError as error:
            raise self.build_error(t": the text {ENCODING_HINT} ({error})") from None
        except RecursionError:
            raise self.build_error(": a cell is nested too deeply") from None
        except _CORRUPT_FILE_ERRORS as error:
            raise self.build_error(
                f": it is damaged, or not what its name says ({error})"
            ) from None

    def build_error(self, detail: Message) -> SourceError:
        """Build an error whose message is this source's name followed by `detail`."""
        return SourceError(t"{self.name}{detail}")

    def _read(
        self,
        name: PurePath,
        file: Any,
        columns: ColumnMapper,
        report: ImportReport,
        stack: ExitStack,
    ) -> Iterator[RowBatch]:
        file_format, gzipped = FileFormat.from_path(name)
        file = gzip.GzipFile(fileobj=file) if gzipped else file
        if file_format == "zip":
            archive = stack.enter_context(ZipFile(file))
            files = [n for n in archive.namelist() if n.rpartition("/")[2][:1] not in ("", ".")]
            member = self._select_part(
                "member", files, lambda name: bool(FileFormat.from_path(PurePath(name))[0])
            )
            try:
                file = stack.enter_context(archive.open(member))
            except RuntimeError, NotImplementedError:
                raise UserError("it needs a password or another tool: unpack it first") from None
            return self._read(
                PurePath(member.lower().removesuffix(".zip")), file, columns, report, stack
            )
        if file_format == "workbook":
            return self._read_workbook(IsolatedFile(file, self._file_size, stack), columns, report)
        if file_format == "parquet":
            self._require_names(columns)
            table = IsolatedFile(file, self._file_size, stack)
            batches = table.parse(parquet_parser.read_batches, BATCH_SIZE)
            return _read_arrow(next(batches), batches)
        text = self._open_text(file)
        stack.callback(text.detach)  # A file that the caller opened stays open.
        self.unit = "line"
        if file_format != "json":
            return read_delimited(read_lines(text), columns, report)
        self._require_names(columns)
        prefix = text.read(4096)
        if prefix.lstrip().startswith("["):
            self.unit = "record"
            return batch_records(read_array_records(text, prefix))
        return batch_records(read_line_records(text, prefix))

    def _require_names(self, columns: ColumnMapper) -> None:
        self.is_typed = True
        if columns.positional_names:
            raise SourceError(t"this format names its columns: use {_NAMED_COLUMNS}")

    def _select_part(
        self, option: str, parts: list[str], is_supported: Callable[[str], bool]
    ) -> str:
        """Return `self.part`, or the only candidate among `parts`."""
        if self.part in parts:
            return self.part
        candidates = (list(filter(is_supported, parts)) or parts) if len(parts) > 1 else parts
        if len(candidates) == 1 and (not self.part or option == "member"):
            return candidates[0]
        if not parts:
            raise UserError("it is empty")
        raise SourceError(t"choose one of {format_names(parts)} with {ImportOption(option)}")

    def _open_text(self, file: IO[bytes]) -> io.TextIOWrapper:
        try:
            encoding = codecs.lookup(self.encoding).name.replace("utf-8-sig", "utf-8")
            # Undecodable bytes become surrogates, which validation rejects with a line number.
            return io.TextIOWrapper(
                file, encoding.replace("utf-8", "utf-8-sig"), "surrogateescape", newline=""
            )
        except LookupError:
            option = ImportOption("encoding")
            raise SourceError(t"{option}: there is no encoding {self.encoding!r}") from None

    def _read_workbook(
        self, workbook: IsolatedFile, columns: ColumnMapper, report: ImportReport
    ) -> Iterator[RowBatch]:
        def has_header(rows: list[SheetRow]) -> bool:
            required = set(columns.profile.required)
            return any(columns.match_fields(list(map(str, row))) >= required for _, row in rows)

        sheets, sheets_with_header = list(workbook.parse(workbook_parser.list_sheets)), []
        if len(sheets) > 1 and self.part not in sheets:
            heads = workbook.parse(workbook_parser.read_first_rows, sheets, MAX_HEADER_LINE)
            sheets_with_header = list(compress(sheets, map(has_header, heads)))
        sheet = self._select_part("sheet", sheets, sheets_with_header.__contains__)
        if len(sheets) > 1:
            report.add_note(f"Read the sheet {sheet!r}, and no other")
        return _read_sheet(workbook.parse(workbook_parser.read_rows, sheet), columns, report)


def _read_sheet(
    rows: Iterator[SheetRow], columns: ColumnMapper, report: ImportReport
) -> Iterator[RowBatch]:
    if not (head := take_batch(rows, MAX_HEADER_LINE, get_row_size)):
        raise UserError("the sheet is empty")
    line, header = max(head, key=lambda row: columns.score_header(list(map(str, row[1]))))
    names = list(map(str, header))
    if columns.positional_names:
        if len(columns.positional_names) != len(names):
            raise UserError(
                f"it has {len(names)} columns: list them all, with - for each to ignore"
            )
        if not columns.match_fields(names) >= set(columns.profile.required):
            line, header = 0, []
        names = columns.positional_names
    elif not columns.match_fields(names):
        raise build_missing_header_error(*head[0], columns)
    if line > head[0][0]:
        report.add_note(f"Skipped the text above the header, which is row {line}")
    yield build_row_batch(names, [], [])
    rows = chain((row for row in head if row[0] > line), rows)
    while row_by_line := dict(take_batch(rows, BATCH_SIZE, get_row_size, sum(map(len, names)))):
        unparsed = [
            UnparsedRow(number, REPEATED_HEADER, "")
            for number, row in row_by_line.items()
            if row == header
        ]
        row_by_line = {number: row for number, row in row_by_line.items() if row != header}
        yield build_row_batch(names, list(row_by_line.values()), list(row_by_line), unparsed)


def _read_table(table: Any) -> Iterator[RowBatch]:
    if not hasattr(table, "__arrow_c_stream__"):
        raise UserError(
            f"a {type(table).__name__} is not a path or a pandas, Polars or Arrow table"
        )
    try:
        reader = pa.RecordBatchReader.from_stream(table)
    except (pa.ArrowException, ValueError) as error:
        raise UserError(f"each column needs one name and one type ({error})") from None
    return _read_arrow(reader.schema, reader)


def _read_arrow(schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> Iterator[RowBatch]:
    yield build_row_batch(schema.names, [], [])
    row_number = 1
    for batch in batches:
        for start in range(0, len(batch), BATCH_SIZE):
            chunk = batch.slice(start, BATCH_SIZE)
            yield RowBatch(
                schema.names,
                chunk.columns,
                range(row_number, row_number := row_number + len(chunk)),
            )
