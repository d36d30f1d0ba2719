"""Reads valid events from a file or a table, without a database."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

import pyarrow as pa

from pgcn import times
from pgcn.files import cells
from pgcn.files.column_aliases import (
    EVENT_PROFILE,
    ORDER_STATUS_FIELDS,
    POST_SALE_WORDS,
    QUALIFIER_WORDS,
    VOID_WORDS,
)
from pgcn.files.columns import has_word
from pgcn.files.contexts import ContextDecoder, find_context_positions
from pgcn.files.dates import TimestampParser, combine_date_and_time
from pgcn.files.exporting import EVENT_SCHEMA
from pgcn.files.formats import normalize_name
from pgcn.files.inheritance import fill_from_first_rows
from pgcn.files.messages import ImportOption, Message, SourceError
from pgcn.files.reading import Source
from pgcn.files.row_validation import FieldBatch, RowValidator, open_validator
from pgcn.files.rows import PREVIEW_ROW_COUNT, ImportReport, RowBatch, format_names
from pgcn.model.data.event_types import VOID_ORDER, get_canonical_type, is_known_type
from pgcn.validation import (
    DEFAULT_TYPE,
    Event,
    parse_event_timestamp,
    parse_events,
    serialize_properties,
)

EVENT_ROW_SCHEMA = pa.schema(
    {column.name: column.type for column in EVENT_SCHEMA}
    | {
        "timestamp": pa.int64(),
        "properties": pa.string(),
        "context": pa.string(),
        "line": pa.int64(),
    }
)
_ID_FIELDS = ("user_id", "item_id", "event_id", "order_id", "recommendation_id")
_ORDER_FIELDS = ("user_id", "timestamp", *ORDER_STATUS_FIELDS)


def read_events(
    source: Source, report: ImportReport | None = None, known_errors: Mapping[int, Message] = {}
) -> Iterator[pa.RecordBatch]:
    """Yield the valid rows in order, as `EVENT_ROW_SCHEMA`.

    Duplicates are not removed, and `timestamp` may be null.

    Args:
        report: Receives the counts, errors and notes.
        known_errors: Reasons to reject rows, by line number.
    """
    report = report or ImportReport()
    with open_validator(source, EVENT_PROFILE, report) as validator:
        reader = _EventReader(source, validator, report)
        for batch in validator.iterate_batches(reader.prepare):
            reader.read(batch)
            if known_errors:
                line_errors = enumerate(map(known_errors.get, batch.lines))
                batch.errors |= {index: reason for index, reason in line_errors if reason}
            valid_columns = validator.select_valid_rows(batch, Event._fields)
            if row_count := len(valid_columns["line"]):
                columns = [
                    pa.array(valid_columns[name], data_type)
                    if name in valid_columns
                    else pa.nulls(row_count, data_type)
                    for name, data_type in zip(
                        EVENT_ROW_SCHEMA.names, EVENT_ROW_SCHEMA.types, strict=True
                    )
                ]
                events = pa.record_batch(columns, EVENT_ROW_SCHEMA)
                report.type_counts.update(valid_columns["type"])
                preview = to_events(events.slice(0, PREVIEW_ROW_COUNT - len(report.first_rows)))
                report.first_rows += [event.as_json() for event in preview]
                yield events
        if unknown := [name for name in report.type_counts if not is_known_type(name)]:
            report.add_note(
                f"Types with no known meaning, which count as views: {format_names(unknown)}"
            )
        names = validator.columns.names
        if context_positions := find_context_positions(names, validator.columns.extra_positions):
            context_names = [names[position] for position in context_positions]
            report.add_note(f"Columns of context: {format_names(context_names)}")
        validator.finish(context_positions + reader.find_property_positions(names))


def to_events(rows: pa.RecordBatch) -> list[Event]:
    """Convert rows of `EVENT_ROW_SCHEMA` to events."""
    columns = (
        [None] * len(rows) if column.null_count == len(rows) else column.to_pylist()
        for column in rows.select(Event._fields).columns
    )
    return list(map(partial(tuple.__new__, Event), zip(*columns, strict=True)))


class _EventReader:
    def __init__(self, source: Source, validator: RowValidator, report: ImportReport) -> None:
        self._source, self._validator, self._report = source, validator, report
        self._columns = validator.columns
        self._decode_number = cells.make_nullable(partial(cells.decode_number, source.decimal_mark))
        self._first_rows: dict[Any, list[Any]] = {}
        self._contexts = ContextDecoder(report, "context" in self._columns.overrides)
        self._checked_names: Sequence[str] = ()
        self._default_type = None if source.type is None else _parse_event_type(source.type)

    def prepare(self, rows: RowBatch) -> Iterator[RowBatch]:
        if rows.names != self._checked_names:
            self._checked_names = rows.names
            self._columns.reject_unmapped_candidates(
                rows, has_default_type=bool(self._default_type)
            )
        positions = self._columns.positions
        if "clock_time" in positions and "timestamp" in positions:
            days, clock_times = (
                rows.get_cells(positions["timestamp"]),
                rows.get_cells(positions["clock_time"]),
            )
            rows.columns[positions["timestamp"]] = list(
                map(combine_date_and_time, days, clock_times, strict=True)
            )
        if "order_id" in positions and "type" not in positions:
            inherited_positions = [
                positions[field] for field in _ORDER_FIELDS if field in positions
            ]
            keys = cells.mask_null_ids(rows.get_cells(positions["order_id"]))
            yield from fill_from_first_rows(rows, inherited_positions, keys, self._first_rows)
            # An order's lines are contiguous, so only the last order can continue.
            self._first_rows = {
                key: first for key, first in self._first_rows.items() if key == keys[-1]
            }
        else:
            yield rows

    def find_property_positions(self, names: Sequence[str]) -> list[int]:
        requested = set(map(normalize_name, self._source.properties))
        return [index for index, name in enumerate(names) if normalize_name(name) in requested]

    def read(self, batch: FieldBatch) -> None:
        for field in _ID_FIELDS:
            self._validator.decode_ids(batch, field)
            batch.validate(field, field in EVENT_PROFILE.required)
        _decode_timestamps(batch, self._validator.timestamp_parser)
        batch.decode("value", self._decode_number)
        batch.decode("price", self._decode_number)
        self._read_types(batch)
        _normalize_negative_amounts(batch)
        batch.validate("value")
        batch.validate("price")

        batch.decode("properties", cells.make_nullable(cells.decode_json))
        if property_positions := self.find_property_positions(batch.rows.names):
            batch.validate("properties")
            column_properties = batch.to_objects(property_positions, self._source.decimal_mark)
            pairs = zip(batch["properties"], column_properties, strict=True)
            batch.values["properties"] = [
                {**(cell_properties or {}), **additions} or cell_properties
                for cell_properties, additions in pairs
            ]
        batch.validate("properties")
        batch.decode("properties", serialize_properties)
        self._contexts.decode_batch(batch)

    def _read_types(self, batch: FieldBatch) -> None:
        default = self._default_type or DEFAULT_TYPE
        if "type" in batch.values:
            if not batch.is_verbatim and cells.has_nulls(batch["type"]):
                batch.decode("type", cells.make_nullable(lambda cell: cell))
            batch.validate("type")
        elif not self._default_type and (implied := self._columns.infer_event_type()):
            default, column = implied
            self._report.add_note(f"The type is {default}, because of the column {column!r}")
            if column == self._report.columns.get("order_id"):
                option = ImportOption("type", "purchase")
                reason = t"order_id is empty, so this may not be a purchase; if it is, use {option}"
                batch.errors = {
                    index: reason
                    for index, order_id in enumerate(batch["order_id"])
                    if not order_id
                } | batch.errors
        types = [event_type or default for event_type in batch["type"]]

        if "type" not in batch.values and get_canonical_type(default) == "purchase":
            batch.decode("cancelled_at", cells.make_nullable(bool))
            is_void = cache(_is_void)  # Per batch, because a status can be of any size.
            states = zip(batch["cancelled_at"], batch["order_status"], strict=True)
            types = [
                VOID_ORDER if is_cancelled or is_void(str(status)) else default
                for is_cancelled, status in states
            ]
        batch.values["type"] = types


def _normalize_negative_amounts(batch: FieldBatch) -> None:
    """Convert a negative purchase to a return, and make a reversal's amounts positive."""
    types = batch.values["type"] = list(batch["type"])
    reversal_types = "return", VOID_ORDER
    if "value" in batch.values:
        values = batch.values["value"] = list(batch["value"])
        for index, value in enumerate(values):
            if _is_negative(value):
                if get_canonical_type(types[index]) == "purchase":
                    types[index] = "return"
                if get_canonical_type(types[index]) in reversal_types:
                    values[index] = -value
    if "price" in batch.values:
        batch.values["price"] = [
            -price
            if _is_negative(price) and get_canonical_type(event_type) in reversal_types
            else price
            for price, event_type in zip(batch["price"], types, strict=True)
        ]


def _is_negative(cell: Any) -> bool:
    return isinstance(cell, int | float) and cell < 0


def _is_void(status: str) -> bool:
    words = re.findall("[a-z]+", status.lower())
    keywords = [word for word in words if word in f"{VOID_WORDS} {POST_SALE_WORDS}".split()]
    return (
        bool(keywords)
        and keywords[0] in VOID_WORDS.split()
        and not has_word(status, QUALIFIER_WORDS)
    )


def _parse_event_type(type_option: str) -> str:
    try:
        return parse_events([{"user_id": "u", "item_id": "i", "type": type_option}])[0].type
    except ValueError:
        raise SourceError(t"{ImportOption('type')} must be text of 1 to 64 characters") from None


def _decode_timestamps(batch: FieldBatch, timestamp_parser: TimestampParser) -> None:
    if "timestamp" not in batch.values:
        return
    if timestamps := timestamp_parser.parse_column(batch["timestamp"]):
        batch.values["timestamp"] = timestamps
    else:
        batch.decode("timestamp", lambda cell: None if cell == "" else timestamp_parser.parse(cell))
    timestamps = [timestamp for timestamp in batch["timestamp"] if timestamp is not None]
    try:
        for bound in (min(timestamps), max(timestamps)) if timestamps else ():
            _validate_timestamp(bound)
    except ValueError:
        batch.decode("timestamp", _validate_timestamp)


def _validate_timestamp(timestamp: int) -> int:
    try:
        return parse_event_timestamp(times.to_datetime(timestamp).isoformat())
    except OverflowError:
        raise ValueError("is outside the supported date range") from None
