"""Array type aliases, and index arithmetic that the packages share."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pgcn.model.jit import kernel

Array = NDArray[Any]
Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]
Mask = NDArray[np.bool_]

NOT_FOUND = -1


def find_sorted(sorted_keys: Ints, keys: Ints) -> Ints:
    """Return the index of each key in `sorted_keys`, or `len(sorted_keys)` if it is absent."""
    if not len(sorted_keys):
        return np.zeros(keys.shape, np.int64)
    indices = sorted_keys.searchsorted(keys)
    indices[sorted_keys.take(indices, mode="clip") != keys] = len(sorted_keys)
    return indices


def is_in_sorted(sorted_keys: Ints, keys: Ints) -> Mask:
    """Return whether each key is in `sorted_keys`."""
    return find_sorted(sorted_keys, keys) < len(sorted_keys)


def concatenate_ranges(starts: Ints, lengths: Ints) -> Ints:
    """Concatenate `range(start, start + length)` for each start and length."""
    shifts: Ints = np.repeat(starts + lengths - lengths.cumsum(), lengths)
    return shifts + np.arange(len(shifts))


def pack_pairs(first: Ints, second: Ints) -> Ints:
    """Pack 32-bit pairs into 64-bit keys, which sort by `first` and then by `second`."""
    keys: Ints = first.astype(np.int64) << 32 | second.astype(np.uint32)
    return keys


def unpack_pairs(keys: Ints) -> tuple[Ints, Ints]:
    """Invert `pack_pairs`."""
    return keys >> 32, keys & 0xFFFFFFFF


def sort_by_keys(keys: Sequence[Ints]) -> tuple[Ints, Mask]:
    """Return the stable order by nonnegative `keys`, last key first, and where a key changes."""
    order = np.arange(len(keys[0]))
    for key in keys:
        order = order[argsort_stable(key[order])]
    return order, np.logical_or.reduce([np.diff(key[order], prepend=-1) != 0 for key in keys])


def argsort_stable(values: Ints) -> Ints:
    """Stably argsort 32-bit values. Sorting packed pairs is several times faster than argsort."""
    return unpack_pairs(np.sort(pack_pairs(values, np.arange(len(values)))))[1]


def update_rows(
    array: Array, row_count: int, updates: Sequence[tuple[Ints, Array]], fill_value: float
) -> Array:
    """Copy on write: pad `array` to `row_count` rows, and assign each `(rows, values)`.

    Returns:
        `array` itself if that would change nothing, so that callers can compare by identity.
    """
    if len(array) == row_count and all(
        array[rows].tobytes() == values.tobytes() for rows, values in updates
    ):
        return array
    updated = np.full((row_count, *array.shape[1:]), fill_value, array.dtype)
    updated[: len(array)] = array
    for rows, values in updates:
        updated[rows] = values
    return updated


def make_readonly(array: Array) -> Array:
    """Return a read-only contiguous view, which kernels type like a memory-mapped array."""
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view


@kernel
def binary_search(values: Array, start: int, end: int, value: Any) -> int:
    """Return the index of `value` in the ascending `values[start:end]`, or NOT_FOUND."""
    low, high = np.int64(start), np.int64(end)
    while low < high:
        middle = (low + high) // 2
        if values[middle] < value:
            low = middle + 1
        else:
            high = middle
    return int(low) if low < end and values[low] == value else NOT_FOUND


@kernel
def sort_keys(keys: Ints) -> None:
    """Sort int64 keys in place. Kernels share this function, since a sort is slow to compile."""
    keys.sort()


@kernel
def assign_indices(keys: Ints) -> tuple[Ints, Ints]:
    """Return the distinct int32 keys in order of first appearance, and each key's index in them."""
    bits = 4
    while 1 << bits < 2 * len(keys):
        bits += 1
    table, count = np.zeros(1 << bits, np.int32), 0  # open addressing; holds an index + 1
    distinct, indices = np.empty(len(keys), np.int32), np.empty(len(keys), np.int32)
    for position, key in enumerate(keys):
        slot = (key * 0x9E3779B1 & 0xFFFFFFFF) >> 32 - bits
        while table[slot] and distinct[table[slot] - 1] != key:
            slot = slot + 1 & len(table) - 1
        if not table[slot]:
            distinct[count], table[slot] = key, count + 1
            count += 1
        indices[position] = table[slot] - 1
    return distinct[:count], indices


@kernel
def dot_product(left: Floats, right: Floats) -> Any:
    """Return the inner product of `left` with the first `len(left)` values of `right`."""
    total = np.float32(0)
    for column in range(len(left)):
        total += left[column] * right[column]
    return total
