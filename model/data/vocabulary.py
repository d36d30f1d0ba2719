"""The mapping between ids and rows."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np
from xxhash import xxh3_64_intdigest

from pgcn.model.arrays import NOT_FOUND, Array, Ints, binary_search, make_readonly
from pgcn.model.jit import kernel

UNKNOWN = -1


def hash_ids(ids: Sequence[str]) -> Array:
    """Return the 64-bit hash of each id."""
    return np.fromiter(map(xxh3_64_intdigest, map(str.encode, ids)), np.uint64, len(ids))


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """Distinct ids, held in flat arrays so that processes can share one memory-mapped copy."""

    text: Array  # all ids in UTF-8, concatenated
    offsets: Ints  # id i is text[offsets[i] : offsets[i + 1]]
    hashes: Array  # ascending
    hashed_rows: Ints  # the row of each hash

    @classmethod
    def from_ids(cls, ids: Iterable[str]) -> Vocabulary:
        """Number distinct ids in the order given."""
        names = list(ids)
        encoded, hashes = [name.encode() for name in names], hash_ids(names)
        order = np.argsort(hashes)
        text = np.frombuffer(b"".join(encoded), np.uint8)
        offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int64)
        arrays: list[Array] = [text, offsets, hashes[order], order.astype(np.int32)]
        return cls(*map(make_readonly, arrays))

    def __len__(self) -> int:
        return len(self.hashes)

    def get_rows(self, ids: Sequence[str]) -> Ints:
        """Return the row of each id, or UNKNOWN."""
        return _find_rows(self.hashes, self.hashed_rows, hash_ids(ids))

    def get_id(self, row: int) -> str:
        return str(self.text.data[self.offsets[row] : self.offsets[row + 1]], "utf-8")

    def get_ids(self, rows: Ints | None = None) -> list[str]:
        """Return the ids of `rows`, or all ids."""
        text, offsets = self.text.data, self.offsets.data
        indices = range(len(self)) if rows is None else rows.tolist()
        return [str(text[offsets[row] : offsets[row + 1]], "utf-8") for row in indices]

    def get_row_hashes(self) -> Array:
        """Return the hash of each row's id."""
        by_row = np.empty_like(self.hashes)
        by_row[self.hashed_rows] = self.hashes
        return by_row


@kernel
def _find_rows(sorted_hashes: Array, hashed_rows: Ints, hashes: Array) -> Ints:
    rows = np.empty(len(hashes), np.int32)
    for index, value in enumerate(hashes):
        found = binary_search(sorted_hashes, 0, len(sorted_hashes), value)
        rows[index] = UNKNOWN if found == NOT_FOUND else hashed_rows[found]
    return rows


class LabelEncoder(defaultdict[str, int]):
    """Gives each name the next number when it first appears."""

    def __init__(self) -> None:
        super().__init__(count().__next__)

    def number(self, names: Sequence[str]) -> Array:
        return np.fromiter(map(self.__getitem__, names), np.int32, len(names))

    def in_order(self) -> tuple[list[str], Ints]:
        """The names sorted, and for each number the rank of its name among them."""
        names = sorted(self)
        ranks = np.empty(len(names), np.int32)
        ranks[self.number(names)] = np.arange(len(names))
        return names, ranks
