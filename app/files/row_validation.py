"""The validation steps that event, item and user imports share.

`pgcn.validation` defines the field types. An invalid row aborts the import, or is skipped if
`Source.skip_bad` is set.
"""

import json
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import compress
from operator import itemgetter
from os import PathLike
from pathlib import Path
from tempfile import TemporaryFile
from types import GenericAlias
from typing import IO, Any, NotRequired, get_args, get_origin, get_type_hints

import pyarrow as pa
from pydantic import StrictBool, TypeAdapter, ValidationError

from pgcn.files.cells import Decoder, IdDecoder, build_attribute_decoder, decode_integer
from pgcn.files.column_aliases import ImportProfile
from pgcn.files.columns import ColumnMapper, to_snake_case
from pgcn.files.dates import TimestampParser
from pgcn.files.exporting import write_delimited, write_table
from pgcn.files.formats import (
    ESCAPED_COLUMN,
    LINE_COLUMN,
    REASON_COLUMN,
    UNPARSED_COLUMN,
    is_export,
    normalize_name,
    unescape_formulas,
)
from pgcn.files.limits import take_batch
from pgcn.files.messages import ImportOption, Message, SourceError, get_message
from pgcn.files.reading import Source
from pgcn.files.rows import (
    BATCH_SIZE,
    ImportReport,
    RowBatch,
    RowError,
    find_encoding_error,
    format_excerpt,
    format_names,
)
from pgcn.validation import Attributes, Categories, EventFields, ItemFields

_FIELD_TYPES = {
    **get_type_hints(EventFields, include_extras=True),
    **get_type_hints(ItemFields, include_extras=True),
    "deleted": StrictBool,
    "attribute_updates": Attributes,
    "more_categories": Categories,
}
_MAX_REPORTED_ERRORS = 10

type Preprocessor = Callable[[RowBatch], Iterable[RowBatch]]


class FieldBatch:
    """A batch of rows with its cells by field. An invalid cell becomes None.

    Attributes:
        values: The cells of each mapped field, replaced as they are decoded.
        errors: The first error of each invalid row, by row index.
    """

    def __init__(self, rows: RowBatch, columns: ColumnMapper, is_verbatim: bool) -> None:
        self.rows, self.lines = rows, rows.lines
        self.positions, self.extra_positions = columns.positions, columns.extra_positions
        self.is_verbatim = is_verbatim
        self.values = {
            field: rows.get_cells(position) for field, position in self.positions.items()
        }
        self.errors: dict[int, Message] = {}

    def __getitem__(self, field: str) -> Sequence[Any]:
        return self.values.get(field) or [None] * len(self.lines)

    def decode(self, field: str, decode: Decoder | None) -> None:
        """Replace the cells of `field` with their decoded values, if the field is mapped."""
        if decode and field in self.values:
            self.values[field] = self.decode_cells(field, self.values[field], decode)

    def to_objects(
        self, positions: Sequence[int], decimal_mark: str | None
    ) -> list[dict[str, Any]]:
        """Return one dict per row of the cells at `positions`, keyed by snake_case column name."""
        objects: list[dict[str, Any]] = [{} for _ in self.lines]
        used_names = set(self.positions)
        for position in positions:
            name = to_snake_case(self.rows.names[position])
            while name in used_names:
                name += "_"
            used_names.add(name)
            cells = self.rows.get_cells(position)
            values = self.decode_cells(
                name, cells, build_attribute_decoder(name, decimal_mark, cells)
            )
            for target, value in zip(objects, values, strict=True):
                if value is not None:
                    target[name] = value
        return objects

    def validate(self, field: str, is_required: bool = False, type_of: str = "") -> None:
        """Validate the cells of `field` against its type, or that of the field `type_of`."""
        if (cells := self.values.get(field)) is None:
            return
        try:
            self.values[field] = _get_column_validator(type_of or field, is_required)(cells)
        except ValidationError as error:
            cells = list(cells)
            for detail in error.errors(include_url=False):
                index = int(detail["loc"][0])
                self._add_error(
                    index,
                    "attributes" if field == "attribute_updates" else field,
                    cells[index],
                    detail["msg"].removeprefix("Input "),
                )
                cells[index] = None
            self.values[field] = _get_column_validator(type_of or field, False)(cells)

    def decode_cells(self, field: str, cells: Sequence[Any], decode: Decoder) -> list[Any]:
        """Decode `cells`, one per row, and record each failure as an error in `field`."""
        values: list[Any] = []
        for cell in cells:
            try:
                values.append(None if cell is None else decode(cell))
            except ValueError as error:
                self._add_error(len(values), field, cell, get_message(error))
                values.append(None)
        return values

    def _add_error(self, index: int, field: str, value: object, reason: Message) -> None:
        if index not in self.errors:
            cell = (
                self.rows.get_cells(self.positions[field])[index]
                if field in self.positions
                else None
            )
            displayed_value = value if cell is None else cell
            self.errors[index] = (
                f"{field} is empty"
                if displayed_value is None
                else _find_row_encoding_error(self.rows, index)
                or t"{field} {format_excerpt(displayed_value)} {reason}"
            )


class RowValidator:
    """Yields a source's rows as `FieldBatch`es, and separates valid rows from invalid ones."""

    def __init__(
        self, source: Source, profile: ImportProfile, report: ImportReport, rejects: IO[bytes]
    ) -> None:
        self.columns = ColumnMapper(profile, source.columns, source.ignore)
        self.timestamp_parser = TimestampParser(profile.time_field, source.time_format)
        self._source, self._report, self._rejects = source, report, rejects
        self._ids: dict[str, IdDecoder] = {}

    def iterate_batches(self, prepare: Preprocessor) -> Iterator[FieldBatch]:
        """Yield the batches in order, buffering them on disk while the date order is ambiguous.

        Args:
            prepare: Preprocesses and may split each batch, unless pgcn exported the file.
        """
        field, pending_count = self.columns.profile.time_field, 0
        with TemporaryFile() as pending_file:
            for batch in self._map_batches(prepare):
                if not self.timestamp_parser.observe_batch(batch[field], batch.lines):
                    batch.rows.columns[:] = map(batch.rows.get_cells, range(len(batch.rows.names)))
                    pickle.dump(batch, pending_file)
                    pending_count += 1
                    continue
                if pending_count:
                    yield from _unpickle_records(pending_file, pending_count)
                    pending_count = 0
                yield batch
            if pending_count:
                self.timestamp_parser.resolve_date_order()
                yield from _unpickle_records(pending_file, pending_count)

    def decode_ids(self, batch: FieldBatch, field: str) -> None:
        """Decode the id column `field`."""
        is_required = field in self.columns.profile.required
        if batch.is_verbatim or self._source.keep_ids:
            batch.decode(field, decode_integer if self._source.is_typed else None)
        elif field in batch.values:
            guest_id = self.columns.vendor.guest_id if field == "user_id" else None
            ids = self._ids.setdefault(field, IdDecoder(field, is_required, guest_id))
            batch.decode(field, ids.build_decoder(batch[field], batch.lines))

    def select_valid_rows(
        self, batch: FieldBatch, fields: Sequence[str]
    ) -> dict[str, Sequence[Any]]:
        """Return `fields` and `line` for the valid rows of `batch`.

        Raises:
            RowError: A row is invalid, and `Source.skip_bad` is not set.
        """
        columns = {field: batch.values[field] for field in fields if field in batch.values}
        columns["line"] = batch.lines
        if batch.errors or batch.rows.unparsed:
            self._reject_rows(batch)
            is_valid = [index not in batch.errors for index in range(len(batch.lines))]
            columns = {field: list(compress(cells, is_valid)) for field, cells in columns.items()}
        self._report.row_count += len(columns["line"])
        return columns

    def finish(self, retained_positions: Sequence[int]) -> None:
        """Report the unmapped columns outside `retained_positions`, and write the rejected rows."""
        self.columns.check_option_columns(self._source.properties)
        names = self.columns.names
        if ignored := [
            names[index].strip()
            for index in self.columns.get_unused_positions()
            if index not in retained_positions
        ]:
            self._report.add_note(f"Ignored columns: {format_names(list(dict.fromkeys(ignored)))}")
        if self._report.bad_row_count and not isinstance(self._source.skip_bad, bool):
            self._write_rejects(self._source.skip_bad)

    def _map_batches(self, prepare: Preprocessor) -> Iterator[FieldBatch]:
        columns, has_seen_cells = self.columns, False
        for rows in self._source.read_batches(columns, self._report):
            if (rows.names != columns.names or not has_seen_cells) and (rows.names or rows.lines):
                columns.map_fields(rows)
                has_seen_cells = bool(rows.lines)
                self._report.columns = {
                    f: rows.names[index] for f, index in columns.positions.items()
                }
            if ESCAPED_COLUMN in rows.names and any(
                escape_markers := rows.get_cells(rows.names.index(ESCAPED_COLUMN))
            ):
                for index, name in enumerate(rows.names):
                    rows.columns[index] = unescape_formulas(
                        name, rows.get_cells(index), escape_markers
                    )
            is_verbatim = is_export(rows.names, self._source.is_typed)
            for prepared in prepare(rows) if rows.lines and not is_verbatim else [rows]:
                if prepared.lines or prepared.unparsed:
                    yield FieldBatch(prepared, columns, is_verbatim)

    def _reject_rows(self, batch: FieldBatch) -> None:
        rows = batch.rows
        rejected = [(line, reason, {UNPARSED_COLUMN: text}) for line, reason, text in rows.unparsed]
        if not self._source.skip_bad:
            errors = [(rows.lines[index], reason) for index, reason in batch.errors.items()]
            line, reason = min(errors + [error[:2] for error in rejected], key=itemgetter(0))
            raise RowError(line, add_skip_hint(reason))
        names = _deduplicate_names(rows.names)
        for index, reason in batch.errors.items():
            cells = {
                name: _serialize_cell(rows.get_cells(column)[index])
                for column, name in names.items()
            }
            if _find_row_encoding_error(rows, index):  # Prevents reimporting mojibake.
                cells = {UNPARSED_COLUMN: ",".join(cell or "" for cell in cells.values())}
            rejected.append((rows.lines[index], reason, cells))
        for line, reason, cells in sorted(rejected, key=itemgetter(0)):
            text = self._report.render(reason)
            self._report.bad_row_count += 1
            if len(self._report.errors) < _MAX_REPORTED_ERRORS:
                self._report.errors.append(f"{self._source.unit} {line}: {text}")
            if self._source.skip_bad is not True:
                pickle.dump({**cells, LINE_COLUMN: str(line), REASON_COLUMN: text}, self._rejects)

    def _write_rejects(self, target: str | PathLike[str] | IO[bytes]) -> None:
        def get_size(record: dict[str, str | None]) -> int:
            return len(names) + sum(map(len, filter(None, record.values())))

        names = [
            *_deduplicate_names(self.columns.names).values(),
            LINE_COLUMN,
            REASON_COLUMN,
            UNPARSED_COLUMN,
        ]
        records = _unpickle_records(self._rejects, self._report.bad_row_count)
        blocks = (
            [[_escape_surrogates(record.get(name)) for record in block] for name in names]
            for block in iter(lambda: take_batch(records, BATCH_SIZE, get_size), [])
        )
        schema = pa.schema(dict.fromkeys(map(_escape_surrogates, names), pa.string()))
        if isinstance(target, str | PathLike):
            write_table(Path(target), schema, blocks, "csv")
        else:
            target.truncate(target.seek(0))  # An import may validate its file twice.
            write_delimited(target, schema, (pa.table(b, schema=schema) for b in blocks), ",")


@contextmanager
def open_validator(
    source: Source, profile: ImportProfile, report: ImportReport
) -> Iterator[RowValidator]:
    """Yield a validator for `source`, and prefix any error with the source's name."""
    with source.translate_errors(), TemporaryFile() as rejects:
        target = Path(source.skip_bad) if isinstance(source.skip_bad, str | PathLike) else None
        if source.path and target and target.exists() and target.samefile(source.path):
            raise SourceError(t"{ImportOption('skip_bad')} would overwrite it: name another file")
        yield RowValidator(source, profile, report, rejects)


def add_skip_hint(reason: Message) -> Message:
    """Append the suggestion to skip invalid rows to `reason`."""
    return t"{reason}. To skip such rows, use {ImportOption('skip_bad', True)}"


@cache
def _get_column_validator(field: str, is_required: bool) -> Callable[[object], list[Any]]:
    field_type: Any = _FIELD_TYPES[field]
    if get_origin(field_type) is NotRequired:
        (field_type,) = get_args(field_type)
    column_type: Any = GenericAlias(list, field_type if is_required else field_type | None)
    return TypeAdapter(column_type).validate_python


def _find_row_encoding_error(rows: RowBatch, index: int) -> Message | None:
    cells = (column[index] for column in rows.columns if isinstance(column, list | tuple))
    return next(filter(None, map(find_encoding_error, cells)), None)


def _unpickle_records(file: IO[bytes], count: int) -> Iterator[Any]:
    """Yield `count` records from our own temporary file, then rewind it for reuse."""
    file.seek(0)
    for _ in range(count):
        yield pickle.load(file)
    file.seek(0)


def _deduplicate_names(names: Sequence[str]) -> Mapping[int, str]:
    return {
        index: name
        if normalize_name(name) and names.index(name) == index
        else f"column_{index + 1}"
        for index, name in enumerate(names)
        if name not in (ESCAPED_COLUMN, LINE_COLUMN, REASON_COLUMN, UNPARSED_COLUMN)
    }


def _serialize_cell(cell: object) -> Any:
    if isinstance(cell, list | dict):
        return json.dumps(cell, ensure_ascii=False)
    return None if cell is None else str(cell)


def _escape_surrogates(text: str | None) -> str | None:
    return text.encode(errors="backslashreplace").decode() if text else None
