"""Exports events, items and users in the format that the name selects, for a lossless reimport."""

import gzip
import io
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from csv import writer as csv_writer
from pathlib import Path
from typing import IO, Any

import orjson
import pyarrow as pa
from pyarrow import compute, csv, parquet

from pgcn.errors import UserError
from pgcn.files.atomic_write import open_atomically
from pgcn.files.formats import FileFormat, escape_formulas, join_categories
from pgcn.store import catalog, user_attributes
from pgcn.store.database import Store
from pgcn.store.events import event_log

JSON = pa.json_()
TIMESTAMP = pa.timestamp("us", "UTC")
_VECTOR = pa.list_(pa.float32())
RowCountCallback = Callable[[int], None]

EVENT_SCHEMA = pa.schema(
    {
        "user_id": pa.string(),
        "item_id": pa.string(),
        "type": pa.string(),
        "timestamp": TIMESTAMP,
        "value": pa.float64(),
        "event_id": pa.string(),
        "price": pa.float64(),
        "order_id": pa.string(),
        "recommendation_id": pa.string(),
        "properties": JSON,
        "context": JSON,
    }
)
_ITEM_SCHEMA = pa.schema(
    {
        "item_id": pa.string(),
        "title": pa.string(),
        "categories": pa.list_(pa.string()),
        "attributes": JSON,
        "available": pa.bool_(),
        "deleted": pa.bool_(),
        "description": pa.string(),
        "url": pa.string(),
        "image_url": pa.string(),
        "embedding": _VECTOR,
    }
)
_USER_SCHEMA = pa.schema({"user_id": pa.string(), "attributes": JSON})
_USER_BATCH_SIZE = 5000


def write_table(
    path: Path, schema: pa.Schema, blocks: Iterable[Iterable[Any]], file_format: str | None = None
) -> int:
    """Write `blocks` to `path` atomically, and return the row count.

    Args:
        blocks: Each is a sequence of columns, in the order of `schema`.
        file_format: The format to use if the suffix of `path` selects none.

    Raises:
        UserError: The format is not supported.
    """
    suffix_format, gzipped = FileFormat.from_path(path)
    if (file_format := suffix_format or file_format) not in ("csv", "tsv", "json", "parquet"):
        raise UserError(f"{path}: the name must end in .csv, .tsv, .jsonl or .parquet, or in .gz")
    row_count = 0

    def iterate_tables() -> Iterator[pa.Table]:
        nonlocal row_count
        for block in blocks:
            table = pa.table(list(block), schema=schema)
            row_count += len(table)
            yield table

    path.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        file: Any = stack.enter_context(open_atomically(path))
        if gzipped:
            file = stack.enter_context(gzip.GzipFile(path.name, "wb", 4, file, mtime=0))
        if file_format == "parquet":
            _write_parquet(file, schema, iterate_tables())
        elif file_format == "json":
            _write_json_lines(file, iterate_tables())
        else:
            write_delimited(file, schema, iterate_tables(), "\t" if file_format == "tsv" else ",")
    return row_count


def _write_parquet(file: IO[bytes], schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
    with parquet.ParquetWriter(file, schema) as writer:
        for table in tables:
            writer.write_table(table)


def _write_json_lines(file: IO[bytes], tables: Iterable[pa.Table]) -> None:
    for table in tables:
        for row in zip(*map(_to_json_values, table.columns), strict=True):
            record = dict(zip(table.column_names, row, strict=True))
            file.write(orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE))


def _to_json_values(column: pa.ChunkedArray) -> Any:
    if column.type in (JSON, _VECTOR):
        return [text and orjson.Fragment(text) for text in _to_csv_column(column).to_pylist()]
    return (_format_iso_8601(column) if column.type == TIMESTAMP else column).to_pylist()


def write_delimited(
    file: IO[bytes], schema: pa.Schema, tables: Iterable[pa.Table], separator: str
) -> None:
    """Write CSV or TSV, with a header and with formulas escaped."""

    def flatten_table(table: pa.Table) -> pa.Table:
        return escape_formulas(
            pa.table(list(map(_to_csv_column, table.columns)), names=table.column_names)
        )

    flat_schema = flatten_table(schema.empty_table()).schema
    header = io.StringIO()  # pyarrow cannot quote the header only where necessary.
    csv_writer(header, delimiter=separator, lineterminator="\n").writerow(flat_schema.names)
    file.write(header.getvalue().encode())
    options = csv.WriteOptions(include_header=False, delimiter=separator)
    with csv.CSVWriter(file, flat_schema, write_options=options) as writer:
        for table in tables:
            writer.write_table(flatten_table(table))


def _to_csv_column(column: pa.ChunkedArray) -> Any:
    if column.type == TIMESTAMP:
        return _format_iso_8601(column)
    if column.type == _VECTOR:
        numbers = compute.binary_join(column.cast(pa.list_(pa.string())), ",")
        return compute.binary_join_element_wise("[", numbers, "]", "")
    if pa.types.is_list(column.type):
        return pa.array(map(join_categories, column.to_pylist()), pa.string())
    return column.cast(pa.string()) if column.type == JSON else column


def _format_iso_8601(column: pa.ChunkedArray) -> Any:
    text = column.cast(pa.timestamp("us")).cast(pa.string())
    return compute.binary_join_element_wise(compute.replace_substring(text, " ", "T"), "Z", "")


def export_events(store: Store, path: Path, on_rows: RowCountCallback = lambda _count: None) -> int:
    """Write the events stored when the call starts, in insertion order, and return the count."""

    def iterate_blocks() -> Iterator[Any]:
        for page in event_log.iterate_pages(store):
            yield zip(*page, strict=True)
            on_rows(len(page))

    return write_table(path, EVENT_SCHEMA, iterate_blocks())


def export_items(store: Store, path: Path) -> int:
    """Write all items and return the count. Deleted items are included, so they stay excluded."""

    def iterate_blocks() -> Iterator[Any]:
        for items in catalog.iterate_pages(store):
            ids, titles, categories, attributes, *others, _ = zip(*items, strict=True)
            attributes_json = [json.dumps(value, ensure_ascii=False) for value in attributes]
            embeddings = [item.decode_embedding() for item in items]
            yield ids, titles, categories, attributes_json, *others, embeddings

    return write_table(path, _ITEM_SCHEMA, iterate_blocks())


def export_users(store: Store, path: Path) -> int:
    """Write the users that have attributes, and return their count."""

    def iterate_blocks() -> Iterator[Any]:
        last_user_id = ""
        while True:
            with store.read() as connection:
                rows = user_attributes.list_attributes_after(
                    connection, last_user_id, _USER_BATCH_SIZE
                )
            if not rows:
                return
            yield zip(*rows, strict=True)
            last_user_id = rows[-1][0]

    return write_table(path, _USER_SCHEMA, iterate_blocks())
