"""What passes between the stages: the search that is under way, and its candidates."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from pgcn.model.arrays import Array, Floats, Ints, Mask
from pgcn.model.ranking.eligibility import EligibleItems


class Tier(IntEnum):
    """A list is ordered by tier and then by logit, so its order never depends on the depth."""

    COOCCURRING = 0  # shares baskets with the request's only item, if that has enough of them
    APPROXIMATE = 1  # the reliable part of the ANN shortlist
    EXACT = 2  # found by exact search
    FALLBACK = 3  # popular, after the items that the model can score; the last in a rank key
    PINNED = 4  # inserted by a reranker
    EXPLORED = 5  # likewise
    UNASSIGNED = 6  # The scorer puts it in the first tier that its logit reaches.


class Candidates(NamedTuple):
    """Arrays with one entry for each pair of a query and an item."""

    query: Ints  # int64: an index into the batch
    row: Ints  # int64
    logit: Floats  # float32
    tier: Ints  # int8

    @classmethod
    def from_pairs(cls, query: Ints, row: Ints, logit: Floats, tier: Tier) -> Candidates:
        tiers = np.empty(len(row), np.int8)
        tiers.fill(tier)
        return cls(query, row, logit, tiers)

    @classmethod
    def concatenate(cls, parts: Sequence[Candidates]) -> Candidates:
        if len(parts) == 1:
            return parts[0]
        return cls(*map(np.concatenate, zip(NO_CANDIDATES, *parts, strict=True)))

    def take(self, selection: Array | slice) -> Candidates:
        query, row, logit, tier = self
        return Candidates(query[selection], row[selection], logit[selection], tier[selection])

    def get_slice(self, query: int) -> slice:
        """Return the entries of one query, for candidates that are sorted by query."""
        return slice(*self.query.searchsorted((query, query + 1)).tolist())

    def get_ranks(self) -> Ints:
        """Return each entry's index in its query's list, for candidates that are sorted."""
        return np.arange(len(self.row)) - self.query.searchsorted(self.query)


NO_CANDIDATES = Candidates.from_pairs(
    np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0, np.float32), Tier.EXACT
)


@dataclass(eq=False, slots=True)
class Search:
    """One attempt to fill the pages of some queries of a batch."""

    query_indices: Ints  # ascending
    depths: Ints  # by query of the batch: how many items each source must retrieve
    scored: EligibleItems | None  # the items that are ranked by the query vector
    exact: EligibleItems | None  # those of them that exact search covers; None for ANN alone
    fallback: EligibleItems  # the items that follow them, by popularity
    retrieved: Candidates | None = None  # by `retrieve_by_vector`, if the correction has run it
    is_incomplete: Mask = field(init=False)  # by query: whether a reranker had too few candidates
    # By query of the batch: whether the sources retrieve all scored items, and all eligible items.
    covers_scored: Mask = field(init=False)
    is_exhaustive: Mask = field(init=False)

    def __post_init__(self) -> None:
        self.is_incomplete = np.zeros(len(self.depths), bool)
        if self.scored and not self.exact:
            self.covers_scored = self.is_exhaustive = np.zeros(len(self.depths), bool)
        else:
            scored_count = self.exact.size if self.exact else 0
            self.covers_scored = self.depths >= scored_count
            self.is_exhaustive = self.depths >= max(scored_count, self.fallback.size)
