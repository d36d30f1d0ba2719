"""The items that a request may list, and what its boosts add to each."""

from functools import cached_property

import numpy as np

from pgcn.model.arrays import Floats, Ints, Mask
from pgcn.model.data.vocabulary import UNKNOWN


class EligibleItems:
    """An immutable set of item rows."""

    def __init__(self, mask: Mask) -> None:
        """`mask` is by row. It has one more entry, which is false, for UNKNOWN."""
        self.mask = mask
        self.size = int(np.count_nonzero(mask))
        self._partitions: dict[int, tuple[Mask, EligibleItems | None, EligibleItems]] = {}

    @cached_property
    def rows(self) -> Ints:
        """Ascending."""
        return np.flatnonzero(self.mask)

    def intersect(self, rows: Ints) -> EligibleItems:
        """Return the items of this set that are in `rows`."""
        mask = np.zeros(len(self.mask), bool)
        mask[rows] = self.mask[rows]
        return EligibleItems(mask)

    def partition(self, is_selected: Mask) -> tuple[EligibleItems, EligibleItems]:
        """Split into the selected items and the rest. The result is cached for that array."""
        if (cached := self._partitions.get(id(is_selected))) is None:
            rest = self.mask.copy()
            rest[:UNKNOWN] &= ~is_selected
            others = EligibleItems(rest)
            selected = EligibleItems(self.mask ^ rest) if others.size else None
            # The entry keeps `is_selected` alive, so that no other array gets its id.
            cached = self._partitions[id(is_selected)] = is_selected, selected, others
        return cached[1] or self, cached[2]


class BoostLogits:
    """What a request's boosts add to the logit of each item."""

    def __init__(self, by_row: Floats) -> None:
        self.by_row = by_row  # with one more entry, for UNKNOWN
        self.max = float(by_row[:UNKNOWN].max(initial=0))
