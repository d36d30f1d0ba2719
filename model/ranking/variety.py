"""The reranker for `novelty`, `rotation` and `diversity`. It changes the order, and no score.

Items move only within blocks of BLOCK_SIZE, so the order does not depend on the search depth.
The items of a cursor's earlier pages are still among the candidates, so all pages see one order.
"""

import numpy as np

from pgcn.model.arrays import Array, Floats, Ints, Mask, dot_product
from pgcn.model.data.dataset import DAY
from pgcn.model.features.decayed_counts import NEVER
from pgcn.model.features.item_vectors import ItemMatrices, get_learned_columns
from pgcn.model.features.schema import Popularity
from pgcn.model.jit import kernel
from pgcn.model.ranking.candidates import Candidates, Search, Tier
from pgcn.model.ranking.exposure import UNKNOWN_POSITION, Impressions, estimate_visibility
from pgcn.model.ranking.item_terms import TERM_COUNT
from pgcn.model.ranking.queries import QueryBatch
from pgcn.model.ranking.requests import BLOCK_SIZE

# All penalties are in log-odds.
_NOVELTY_SCALE = 0.92  # for each unit of the item's logit for an average user
_MEAN_DIRECTION_WEIGHT = 1.5
_ROTATION_SCALE = 2.0  # for being ignored once
_ROTATION_EXPONENT = 1.3  # of the number of times, so that 20 outweigh any lead in the logits
_ROTATION_HALF_LIFE = 3 * DAY
# For the item's largest and second largest similarity to those above it. A pair costs few clicks.
_DIVERSITY_SCALES = 0.7, 0.95
_DIVERSITY_POLE = 1.1  # The strength is diversity / (this - diversity): 0.375 at 0.3, and 10 at 1.
_DIRECTION_WEIGHT = 0.25  # of the learned cosine, for items that have terms


def reorder_for_variety(queries: QueryBatch, search: Search, candidates: Candidates) -> Candidates:
    """Reorder the blocks that the page needs, and mark the queries that lack part of them."""
    request, store, events = queries.request, queries.context.item_store, queries.events
    if not request.is_reranked:
        return candidates
    space, terms, row = store.search_space, store.catalog.terms, candidates.row
    offsets = candidates.query.searchsorted(np.arange(len(queries) + 1))
    search.is_incomplete = offsets[1:] - offsets[:-1] < request.ranked_count
    ranges = offsets[:-1], np.minimum(offsets[1:], offsets[:-1] + request.ranked_count)
    last_event_times = _find_last_events(*ranges, row, events.offsets, events.item, events.time)
    # Among other items, the user's own are there for this user alone, however common or alike.
    is_exempt = last_event_times != NEVER
    is_exempt &= not request.lists_own_items
    priority = candidates.logit * np.float32(queries.log_odds_per_logit)
    if request.novelty:
        _demote_common(
            priority,
            _NOVELTY_SCALE * request.novelty,
            *ranges,
            candidates,
            is_exempt,
            queries.encoding.is_usable & (not request.similar_to),
            queries.encoding.vectors,
            space.vectors.matrices,
            space.mean_direction,
        )
    if request.rotation and any(queries.context.user_ids):
        _demote_ignored(
            priority,
            _ROTATION_SCALE * request.rotation,
            *ranges,
            store.index.hashes[row],
            last_event_times,
            queries.impressions,
            queries.context.timestamps,
        )
    order = _select_greedily(
        priority,
        request.diversity / (_DIVERSITY_POLE - request.diversity),
        *ranges,
        request.consumed_count,
        candidates,
        is_exempt,
        terms.hashes,
        terms.weights,
        space.unit_vectors.matrices,
        space.vectors.direction_width,
    )
    return candidates.take(order)


@kernel
def _find_last_events(
    starts: Ints, ends: Ints, row: Ints, event_offsets: Ints, event_item: Ints, event_time: Ints
) -> Ints:
    """Return the time of the user's last event on each entry's item, or NEVER."""
    times = np.full(len(row), NEVER, np.int64)
    for query in range(len(starts)):
        for entry in range(starts[query], ends[query]):
            for event in range(event_offsets[query], event_offsets[query + 1]):
                if event_item[event] == row[entry]:
                    times[entry] = event_time[event]
    return times


@kernel
def _demote_common(
    priority: Floats,
    scale: float,
    starts: Ints,
    ends: Ints,
    candidates: Candidates,
    is_exempt: Mask,
    is_personal: Mask,
    vectors: Floats,
    items: ItemMatrices,
    mean_direction: Floats,
) -> None:
    """Subtract how far each item's logit for an average user exceeds the mean of its block.

    That user has the query's own weights for popularity, and `mean_direction` as their taste.
    Where the query has no taste, the item's all-time share stands for that logit.
    """
    width, logits = len(mean_direction), np.empty(BLOCK_SIZE, np.float32)
    for query in range(len(starts)):
        vector = vectors[query]
        norm = _MEAN_DIRECTION_WEIGHT * np.sqrt(dot_product(vector[:width], vector))
        for start in range(starts[query], ends[query], BLOCK_SIZE):
            count, total = min(BLOCK_SIZE, ends[query] - start), 0.0
            for index in range(count):
                row = candidates.row[start + index]
                if is_personal[query] and candidates.tier[start + index] != Tier.FALLBACK:
                    learned = get_learned_columns(items, row)
                    logits[index] = (
                        norm * dot_product(mean_direction, learned)
                        + dot_product(learned[width:], vector[width:])
                        + dot_product(items.popularity[row], vector[len(learned) :])
                    )
                else:
                    logits[index] = items.popularity[row, Popularity.SHARE_ALL_TIME.value]
                total += logits[index]
            for index in range(count):
                if not is_exempt[start + index]:
                    priority[start + index] -= scale * (logits[index] - total / count)


@kernel
def _demote_ignored(
    priority: Floats,
    scale: float,
    starts: Ints,
    ends: Ints,
    item_hashes: Array,
    last_event_times: Ints,
    impressions: Impressions,
    timestamps: Ints,
) -> None:
    """An impression was ignored if the user has no event on its item from then on."""
    end = 0
    for query in range(len(starts)):
        start = end
        while end < len(impressions.query) and impressions.query[end] == query:
            end += 1
        for entry in range(starts[query], ends[query]):
            item_hash, count = np.int64(item_hashes[entry]), 0.0
            for index in range(start, end):
                time = impressions.time[index]
                if impressions.item_hash[index] == item_hash and time > last_event_times[entry]:
                    position = impressions.position[index]
                    weight = 1 if position == UNKNOWN_POSITION else estimate_visibility(position)
                    count += weight * 0.5 ** ((timestamps[query] - time) / _ROTATION_HALF_LIFE)
            priority[entry] -= scale * count**_ROTATION_EXPONENT


@kernel
def _select_greedily(
    priority: Floats,
    strength: float,
    starts: Ints,
    ends: Ints,
    count: int,
    candidates: Candidates,
    is_exempt: Mask,
    term_hashes: Array,
    term_weights: Floats,
    items: ItemMatrices,
    direction_width: int,
) -> Ints:
    """Return the entries, of which each query's first `count` are in their final order.

    Each position takes the entry of its block with the lowest tier and then the highest priority.
    The other entries of the block then lose priority for their similarity to it.
    """
    row, tier = candidates.row, candidates.tier
    order, largest = np.arange(len(row)), np.zeros((len(row), 2), np.float32)
    for query in range(len(starts)):
        start, end = starts[query], ends[query]
        for position in range(start, min(end, start + count)):
            block_end = min(end, position + BLOCK_SIZE - (position - start) % BLOCK_SIZE)
            best = position
            for index in range(position + 1, block_end):
                entry, other = order[index], order[best]
                if priority[entry] > priority[other] and tier[entry] == tier[other]:
                    best = index
            placed = order[best]
            for index in range(best, position, -1):
                order[index] = order[index - 1]
            order[position] = placed
            for index in range(position + 1, block_end if strength else 0):
                entry = order[index]
                if is_exempt[entry]:
                    continue
                similarity = _compute_similarity(
                    row[placed], row[entry], term_hashes, term_weights, items, direction_width
                )
                for rank in range(2):
                    previous = largest[entry, rank]
                    if similarity > previous:
                        priority[entry] -= (
                            strength * _DIVERSITY_SCALES[rank] * (similarity - previous)
                        )
                        largest[entry, rank], similarity = similarity, previous
    return order


@kernel
def _compute_similarity(
    first: int, second: int, hashes: Array, weights: Floats, items: ItemMatrices, width: int
) -> float:
    """Return the cosine of two items' terms or, if either has none, that of their directions."""
    cosine = dot_product(
        get_learned_columns(items, first)[:width], get_learned_columns(items, second)
    )
    if not (weights[first, 0] and weights[second, 0]):
        return float(cosine)
    total = np.float32(0)
    for left in range(TERM_COUNT):
        for right in range(TERM_COUNT):
            is_shared = hashes[first, left] == hashes[second, right]
            total += weights[first, left] * weights[second, right] * np.float32(is_shared)
    return float(max(total, _DIRECTION_WEIGHT * cosine))
