"""The mapping between item ids and rows, for the model's items and then the newer ones."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from pgcn.model.arrays import Array, Ints, concatenate_ranges
from pgcn.model.data.vocabulary import UNKNOWN, Vocabulary, hash_ids
from pgcn.model.ranking.cursors import ITEM_HASH, shorten_hashes


class ItemIndex:
    """An immutable view. Successive indexes share the newer ids, which are only appended to."""

    def __init__(self, trained: Vocabulary, previous: ItemIndex | None = None) -> None:
        """With `previous`, include every id that `previous.assign_rows` has assigned."""
        self._trained = trained
        self._newer_ids: list[str] = previous._newer_ids if previous else []
        self._newer_rows: dict[str, int] = previous._newer_rows if previous else {}
        self._mapped_vocabulary: tuple[Vocabulary, Ints] | None = None
        known = previous.hashes if previous else shorten_hashes(trained.get_row_hashes())
        added = hash_ids(self._newer_ids[len(known) - len(trained) :])
        self.hashes: Array = np.concatenate((known, shorten_hashes(added)))  # by row, for cursors
        self.size = len(self.hashes)

    def get_ids(self, rows: Ints) -> list[str]:
        """Return the id of each row."""
        if not self._newer_ids:
            return self._trained.get_ids(rows)
        count, get_id = len(self._trained), self._trained.get_id
        return [
            get_id(row) if row < count else self._newer_ids[row - count] for row in rows.tolist()
        ]

    def get_rows(self, ids: Sequence[str]) -> Ints:
        """Return the int32 row of each id, or UNKNOWN."""
        rows = self._trained.get_rows(ids)
        if self._newer_ids:
            for index in (rows == UNKNOWN).nonzero()[0].tolist():
                if (row := self._newer_rows.get(ids[index], UNKNOWN)) < self.size:
                    rows[index] = row
        return rows

    def map_vocabulary(self, items: Vocabulary) -> Ints:
        """Return the row of every item of another vocabulary. The last result is cached."""
        if not self._mapped_vocabulary or self._mapped_vocabulary[0] is not items:
            self._mapped_vocabulary = items, self.get_rows(items.get_ids())
        return self._mapped_vocabulary[1]

    def find_hashes(self, packed_hashes: bytes) -> Ints:
        """Return the rows with the ITEM_HASH values of a cursor. A collision finds both items."""
        order, sorted_hashes = self._sorted_hashes
        hashes = np.unique(np.frombuffer(packed_hashes, ITEM_HASH))
        starts = sorted_hashes.searchsorted(hashes)
        return order[
            concatenate_ranges(starts, sorted_hashes.searchsorted(hashes, "right") - starts)
        ]

    def assign_rows(self, ids: Sequence[str]) -> Ints:
        """Return the row of each id, and give unknown ids rows that only `extend` includes."""
        rows = self._trained.get_rows(ids)
        for index in np.flatnonzero(rows == UNKNOWN).tolist():
            if ids[index] not in self._newer_rows:
                self._newer_rows[ids[index]] = len(self._trained) + len(self._newer_ids)
                self._newer_ids.append(ids[index])
            rows[index] = self._newer_rows[ids[index]]
        return rows

    def extend(self) -> ItemIndex:
        """Return an index that includes all assigned rows: this one, if none is new."""
        is_complete = self.size == len(self._trained) + len(self._newer_ids)
        return self if is_complete else ItemIndex(self._trained, self)

    @cached_property
    def _sorted_hashes(self) -> tuple[Ints, Array]:
        order = self.hashes.argsort().astype(np.int32)
        return order, self.hashes[order]
