"""The rows of a Parquet file. `read_batches` runs through `IsolatedFile.parse`."""

from collections.abc import Iterator
from operator import itemgetter
from typing import IO

import pyarrow as pa
from pyarrow import parquet, types

from pgcn.errors import UserError
from pgcn.files.limits import MAX_ROW_SIZE, ROW_TOO_LONG, check_column_count, take_batch

_DECODE_BATCH_SIZE = 1000  # This many items with maximal attributes fit the memory limit.


def read_batches(file: IO[bytes], max_row_count: int) -> Iterator[pa.Schema | pa.RecordBatch]:
    """The schema, and then batches of bounded size."""
    table = parquet.ParquetFile(file, pre_buffer=False, buffer_size=1 << 20)
    check_column_count(len(table.schema_arrow))
    yield table.schema_arrow
    slices = (
        sized_slice
        for batch in table.iter_batches(_DECODE_BATCH_SIZE, use_threads=False)
        for sized_slice in _split_batch(batch)
    )
    while sized_slices := take_batch(slices, max_row_count // _DECODE_BATCH_SIZE, itemgetter(1)):
        # The copy also drops the buffers that a slice shares with its batch.
        yield pa.concat_batches([batch for batch, _ in sized_slices])


def _split_batch(batch: pa.RecordBatch) -> Iterator[tuple[pa.RecordBatch, int]]:
    """Slices of at most `MAX_ROW_SIZE`, each with its size."""
    decoded = pa.record_batch(list(map(_decode_dictionary, batch.columns)), batch.schema.names)
    size = sum(map(_get_size, decoded.columns)) + len(batch) * sum(map(len, batch.schema.names))
    if size <= MAX_ROW_SIZE:
        yield decoded, size
    elif len(batch) > 1:
        yield from _split_batch(decoded.slice(0, len(batch) // 2))
        yield from _split_batch(decoded.slice(len(batch) // 2))
    else:
        raise UserError(f"one of its rows: {ROW_TOO_LONG}")


def _decode_dictionary(array: pa.Array) -> pa.Array:
    return array.dictionary_decode() if types.is_dictionary(array.type) else array


def _get_size(array: pa.Array) -> int:
    """The size as Python values. `nbytes` counts neither nulls nor repeated keys and values."""
    array = _decode_dictionary(array)
    if isinstance(array, pa.ExtensionArray):
        return _get_size(array.storage)
    if types.is_struct(array.type):
        key_size = sum(len(field.name) for field in array.type)
        return len(array) * key_size + sum(map(_get_size, array.flatten()))
    if types.is_map(array.type):
        start, end = array.offsets[0].as_py(), array.offsets[-1].as_py()
        return len(array) + _get_size(array.values[start:end])
    if types.is_nested(array.type):
        return len(array) + _get_size(array.flatten())
    if array.type in (pa.string_view(), pa.binary_view()):  # A slice has all of its buffers.
        array = array.cast(pa.large_binary())
    return len(array) + int(array.nbytes)
