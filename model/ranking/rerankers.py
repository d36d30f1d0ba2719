"""Rerankers: stages that drop or move an item because of the other items in its list.

Each works from the top of the list down, or in fixed blocks,
so a deeper search never changes what it did.
To add a reranker, write a `Stage` and append it to RERANKERS.
"""

from collections.abc import Iterator
from itertools import compress, count, islice

import numpy as np

from pgcn.model.arrays import Ints, Mask
from pgcn.model.ranking.candidates import Candidates, Search, Tier
from pgcn.model.ranking.exploration import rank_trial_items
from pgcn.model.ranking.filters import Stage
from pgcn.model.ranking.queries import QueryBatch
from pgcn.model.ranking.variety import reorder_for_variety

_MIN_BLOCK_SIZE = 24


def apply_caps(queries: QueryBatch, search: Search, candidates: Candidates) -> Candidates:
    """Keep at most `max_per` items for each attribute value, as far as one past the page."""
    if not queries.request.max_per:
        return candidates
    kept: list[int] = []
    needed = queries.request.ranked_count + 1
    for query in search.query_indices.tolist():
        entries, counter = candidates.get_slice(query), _CapCounter(queries, query)
        admitted = counter.admit(candidates.row[entries], max(_MIN_BLOCK_SIZE, 2 * needed))
        kept += [entries.start + index for index in islice(admitted, needed)]
    return candidates.take(np.array(kept, np.int64))


def insert_fixed_items(queries: QueryBatch, search: Search, candidates: Candidates) -> Candidates:
    """Put pinned and explored items at their positions, and drop the items of earlier pages.

    One whose position is beyond the end of the list comes last, unless `min_score` had cut it.
    """
    request = queries.request
    if not (request.pin or queries.explored or (request.shown and request.is_reranked)):
        return candidates
    order: list[int] = []
    added: list[tuple[int, int, int]] = []  # queries, rows and tiers
    rows = candidates.row.tolist()
    for query in search.query_indices.tolist():
        entries, min_index = candidates.get_slice(query), 0
        reserved = _get_reserved_rows(queries, query)
        listed = [i for i in range(entries.start, entries.stop) if rows[i] not in reserved]
        pins = _resolve_pins(queries, query)
        for position, row in sorted((pins | queries.explored.get(query, {})).items()):
            index = position - 1
            if index >= request.offset:
                index = max(request.offset, index - request.shown_count)
            index, is_pin = max(index, min_index), position in pins
            may_come_last = search.is_exhaustive[query] and (is_pin or row in rows[entries])
            if index <= len(listed) or may_come_last:
                listed.insert(index, len(rows) + len(added))
                added.append((query, row, Tier.PINNED if is_pin else Tier.EXPLORED))
            min_index = index + 1
        order += listed
    query_column, added_rows, tiers = np.array(added, np.int64).reshape(-1, 3).T
    logits = np.zeros(len(added), np.float32)
    fixed = Candidates(query_column, added_rows, logits, tiers.astype(np.int8))
    return Candidates.concatenate([candidates, fixed]).take(np.array(order, np.int64))


RERANKERS: list[Stage] = [apply_caps, reorder_for_variety, insert_fixed_items]


def select_explored_items(queries: QueryBatch) -> dict[int, dict[int, int]]:
    """Return `QueryBatch.explored`: an item on trial for each position that `explore` takes.

    These are the first even positions that have no pin. A cursor's earlier pages have used theirs.
    """
    request = queries.request
    if not request.explore or request.lists_own_items:
        return {}
    pinned = {pin[0] for pin in request.pin}
    unpinned = (position for position in count(2, 2) if position not in pinned)
    positions = [
        position
        for position in islice(unpinned, request.explore)
        if not 0 < position - request.offset <= request.shown_count
    ]
    explored = {}
    for query, ranked in enumerate(rank_trial_items(queries) if positions else ()):
        rows = ranked[~np.isin(ranked, queries.shown_rows)] if request.shown else ranked
        if queries.is_truncated[query] and len(rows):
            rows = rows[~queries.context.find_excluded(query, rows, request.excludes_seen)]
        if request.max_per:
            rows = rows[list(islice(_CapCounter(queries, query).admit(rows), len(positions)))]
        explored[query] = dict(zip(positions, rows.tolist(), strict=False))
    return explored


def find_capped_items(queries: QueryBatch, query: int, listed: Candidates) -> Mask:
    """Return by row which items the caps would drop after `listed`, one query's reranked list."""
    counter, rows = _CapCounter(queries, query), listed.row[listed.tier < Tier.PINNED]
    for values in counter.iterate_values(rows, len(rows) + 1):
        counter.add(values)
    is_capped = np.zeros(len(queries.eligible.mask), bool)
    for column, limit, counts in counter.caps:
        full = [value for value, total in counts.items() if total >= limit]
        is_capped |= column.match_any(full, len(is_capped))
    is_capped[rows] = is_capped[list(counter.reserved)] = False
    return is_capped


class _CapCounter:
    """How many items of one list have each value. Fixed items and earlier pages count first."""

    def __init__(self, queries: QueryBatch, query: int) -> None:
        request, store = queries.request, queries.context.item_store
        self.caps = [
            (store.attributes[name], limit, dict[int, int]()) for name, limit in request.max_per
        ]
        self.reserved = _get_reserved_rows(queries, query)
        rows = [*_resolve_pins(queries, query).values(), *self.reserved]
        for values in self.iterate_values(np.array(rows, np.int64), len(rows) + 1):
            self.add(values)

    def admit(self, rows: Ints, block_size: int = _MIN_BLOCK_SIZE) -> Iterator[int]:
        """Count the items that have room in turn, and yield their indices in `rows`."""
        for index, values in enumerate(self.iterate_values(rows, block_size)):
            if self.reserved and rows[index] in self.reserved:
                yield index
            elif self.has_room(values):
                self.add(values)
                yield index

    def iterate_values(self, rows: Ints, block_size: int) -> Iterator[tuple[list[int], ...]]:
        """Yield each item's values under each cap."""
        for start in range(0, len(rows), block_size):
            block = rows[start : start + block_size]
            yield from zip(*[column.get_bits(block) for column, _, _ in self.caps], strict=True)

    def has_room(self, item_values: tuple[list[int], ...]) -> bool:
        for values, (_, limit, counts) in zip(item_values, self.caps, strict=True):
            for value in values:
                if counts.get(value, 0) >= limit:
                    return False
        return True

    def add(self, item_values: tuple[list[int], ...]) -> None:
        for values, (_, _, counts) in zip(item_values, self.caps, strict=True):
            for value in values:
                counts[value] = counts.get(value, 0) + 1


def _get_reserved_rows(queries: QueryBatch, query: int) -> set[int]:
    """Return the shown and explored items. They keep their rank until `insert_fixed_items`."""
    return {*queries.shown_rows.tolist(), *queries.explored.get(query, {}).values()}


def _resolve_pins(queries: QueryBatch, query: int) -> dict[int, int]:
    """Return the row for each position. A pin overrides the filters and "seen", not a dislike."""
    request, context = queries.request, queries.context
    blocked = set(request.blocked_ids) if request.pin else ()
    pins = {
        position: item_id
        for position, item_id in request.pin
        if item_id not in blocked and (request.candidates is None or item_id in request.candidates)
    }
    if not pins:
        return {}
    index = context.item_store.index
    rows = index.get_rows(list(pins.values()))
    is_kept = context.item_store.get_released_items(int(context.timestamps[query])).mask[rows]
    if request.shown:
        is_kept &= ~np.isin(rows, index.find_hashes(request.shown))
    if context.user_ids[query]:
        is_kept[is_kept] = ~context.find_excluded(query, rows[is_kept], excludes_seen=False)
    return dict(compress(zip(pins, rows.tolist(), strict=True), is_kept))
