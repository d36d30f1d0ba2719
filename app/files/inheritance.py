"""Fills in the cells that a shop export writes only in the first row of an order or a product."""

import os
import pickle
from collections.abc import Iterator, Sequence
from typing import IO, Any

from xxhash import xxh3_128_digest

from pgcn.files.limits import MAX_BATCH_SIZE
from pgcn.files.rows import RowBatch

type GroupKey = str | int | float


class FirstRowStore:
    """The first row of each group, in a temporary file.

    Memory holds one digest and one offset per group, whatever the size of its key and cells.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._offsets: dict[object, int] = {}

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str | int | float) and _digest_key(key) in self._offsets

    def setdefault(self, key: GroupKey, cells: list[Any]) -> list[Any]:
        """Return the cells stored under `key`, after storing `cells` if there are none."""
        if (digest := _digest_key(key)) in self._offsets:
            self._file.seek(self._offsets[digest])
            return pickle.load(self._file)  # type: ignore[no-any-return]
        self._offsets[digest] = self._file.seek(0, os.SEEK_END)
        pickle.dump(cells, self._file)
        return cells


def fill_from_first_rows(
    rows: RowBatch,
    positions: Sequence[int],
    keys: Sequence[Any],
    first_rows: FirstRowStore | dict[GroupKey, list[Any]],
) -> Iterator[RowBatch]:
    """Fill the empty cells at `positions` from the first row with the same key.

    Args:
        keys: The group of each row. A row whose key is not text or a number inherits nothing.
        first_rows: The first rows of earlier batches. New groups are added to it.

    Yields:
        Consecutive slices of `rows`. Each ends once its inherited cells reach `MAX_BATCH_SIZE`,
        because one large cell can be inherited by every row.
    """
    start, inherited_size = 0, 0
    columns = [list(rows.get_cells(position)) for position in positions]

    def take_slice(end: int) -> RowBatch:
        batch = rows.slice(start, end)
        for position, cells in zip(positions, columns, strict=True):
            batch.columns[position] = cells[start:end]
            cells[start:end] = [None] * (end - start)  # Frees them along with `batch`.
        return batch

    for index, key in enumerate(keys):
        if inherited_size >= MAX_BATCH_SIZE:
            yield take_slice(index)
            start, inherited_size = index, 0
        if isinstance(key, str | int | float):
            first_row = first_rows.setdefault(key, [cells[index] for cells in columns])
            for cells, cell in zip(columns, first_row, strict=True):
                if cells[index] is None and cell is not None:
                    cells[index] = cell
                    inherited_size += len(str(cell))
    yield take_slice(len(keys))


def _digest_key(key: GroupKey) -> object:
    return xxh3_128_digest(key.encode(errors="surrogatepass")) if isinstance(key, str) else key
