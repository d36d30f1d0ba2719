"""Filters: stages that drop candidates for one user. Attribute filters apply before retrieval.

To add a filter, write a `Stage` and append it to FILTERS.
"""

from collections.abc import Callable

import numpy as np

from pgcn.model.arrays import NOT_FOUND, Floats, Ints, Mask, binary_search
from pgcn.model.jit import kernel
from pgcn.model.ranking.candidates import Candidates, Search, Tier
from pgcn.model.ranking.queries import QueryBatch
from pgcn.model.ranking.scorer import compute_score

Stage = Callable[[QueryBatch, Search, Candidates], Candidates]
"""Takes and returns candidates that are sorted by query, and best first."""

_MAX_ITEMS_PER_LOOKUP = 2000


def drop_excluded(queries: QueryBatch, search: Search, candidates: Candidates) -> Candidates:
    """Drop the seen and disliked items, and those that the request excludes."""
    is_kept = _find_kept(
        candidates.query, candidates.row, *queries.excluded, queries.requested_exclusions
    )
    return candidates.take(is_kept)


def drop_excluded_by_older_events(
    queries: QueryBatch, search: Search, candidates: Candidates
) -> Candidates:
    """For a truncated history, look up the user's events on the top candidates alone."""
    if not len(truncated := queries.is_truncated.nonzero()[0]):
        return candidates
    request, is_kept = queries.request, np.ones(len(candidates.row), bool)
    for query in truncated.tolist():
        entries = candidates.get_slice(query)
        start, block_size = entries.start, request.page_end
        # One more shows whether there is a next page, and caps may drop any number.
        missing = entries.stop - start if request.max_per else request.ranked_count + 1
        while start < entries.stop and missing > 0:
            block_size = min(2 * block_size, _MAX_ITEMS_PER_LOOKUP)
            block = slice(start, start := min(start + block_size, entries.stop))
            rows = candidates.row[block]
            is_kept[block] = ~queries.context.find_excluded(query, rows, request.excludes_seen)
            missing -= np.count_nonzero(is_kept[block])
        is_kept[start : entries.stop] = False
    return candidates.take(is_kept)


def drop_low_scores(queries: QueryBatch, search: Search, candidates: Candidates) -> Candidates:
    """End each list at its first item with no score, or with a score below `min_score`."""
    request = queries.request
    if request.min_score is None or request.is_unscored:
        return candidates
    is_usable, is_cosine = queries.encoding.is_usable, bool(request.similar_to)
    is_kept, has_ended = _find_high_scores(
        candidates.query,
        candidates.logit,
        candidates.tier,
        is_usable,
        is_cosine,
        float(request.min_score),
    )
    search.is_exhaustive = search.is_exhaustive | has_ended
    return candidates.take(is_kept)


FILTERS: list[Stage] = [drop_low_scores, drop_excluded, drop_excluded_by_older_events]


@kernel
def _find_high_scores(
    query: Ints, logit: Floats, tier: Ints, is_usable: Mask, is_cosine: bool, min_score: float
) -> tuple[Mask, Mask]:
    """Return which entries to keep, and which queries need no deeper search."""
    is_kept, has_ended = np.zeros(len(query), np.bool_), np.zeros(len(is_usable), np.bool_)
    for index in range(len(query)):
        is_scored = is_usable[query[index]] and tier[index] != Tier.FALLBACK
        if is_scored and compute_score(logit[index], is_cosine) >= min_score:
            is_kept[index] = not has_ended[query[index]]
        elif tier[index] != Tier.COOCCURRING:  # The next tier may start with higher scores.
            has_ended[query[index]] = True
    return is_kept, has_ended


@kernel
def _find_kept(query: Ints, row: Ints, offsets: Ints, excluded: Ints, requested: Ints) -> Mask:
    is_kept = np.empty(len(row), np.bool_)
    for index in range(len(row)):
        start, end = offsets[query[index]], offsets[query[index] + 1]
        is_kept[index] = (
            binary_search(excluded, start, end, row[index]) == NOT_FOUND
            and binary_search(requested, 0, len(requested), row[index]) == NOT_FOUND
        )
    return is_kept
