"""The second stage: an MLP over live paths corrects the logits of each query's top candidates.

The candidates never depend on the request's rules or page, so an item has one score in all lists.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pgcn.model.arrays import Floats, Ints, sort_keys
from pgcn.model.data.histories import ItemSets
from pgcn.model.data.vocabulary import UNKNOWN
from pgcn.model.features.correction_inputs import (
    SEARCH_CANDIDATES,
    CorrectionInputs,
    ItemLogits,
    compute_correction_inputs,
)
from pgcn.model.features.schema import Popularity, get_vector_column
from pgcn.model.jit import kernel
from pgcn.model.ranking.candidates import Search
from pgcn.model.ranking.correction_model import CorrectionModel, compute_corrections
from pgcn.model.ranking.encoder import NO_PAIR_LOGITS, PairLogits
from pgcn.model.ranking.queries import QueryBatch
from pgcn.model.ranking.search_plan import plan_search
from pgcn.model.ranking.sources import retrieve_by_vector

_CONSTANT_COLUMN = get_vector_column(Popularity.CONSTANT)
_SEARCH_DEPTH = 2 * SEARCH_CANDIDATES  # The paths take some of search's best.


class FirstStage(NamedTuple):
    search: Search  # of all listable items, with no rules
    inputs: CorrectionInputs


def add_corrections(queries: QueryBatch) -> None:
    """If the model has a correction, add it to `queries.encoding` as pair logits and an offset."""
    store, encoding = queries.context.item_store, queries.encoding
    if not (model := store.model.correction) or not (first := run_first_stage(queries, model)):
        return
    search, (rows, candidate_features, query_features) = first
    corrections, offsets = compute_corrections(candidate_features, query_features, model.layers)
    encoding.vectors[:, _CONSTANT_COLUMN] += offsets
    pairs, logits = encoding.pair_logits or NO_PAIR_LOGITS
    *merged, logits = _merge_pair_logits(*pairs, logits, rows, corrections)
    queries.encoding = encoding._replace(pair_logits=PairLogits(ItemSets(*merged), logits))
    # Without rules, the list's own search would repeat this one.
    if queries.eligible is store.listable and not (queries.boosts or queries.request.buy_again):
        assert search.retrieved
        search.retrieved.logit[:] += offsets[search.retrieved.query]
        queries.finished_search = search


def run_first_stage(queries: QueryBatch, model: CorrectionModel) -> FirstStage | None:
    """Retrieve and describe the candidates. Returns None if no query has a history or a context."""
    request, context, encoding = queries.request, queries.context, queries.encoding
    store, histories, user_ids = (
        context.item_store,
        queries.encoder_input.histories,
        context.user_ids,
    )
    if request.is_basket or request.similar_to or not (store.event_graph and store.listable.size):
        return None
    if request.by_age or request.recently_viewed:
        return None
    if request.by_popularity:
        histories = histories._replace(recent_starts=histories.offsets[1:])
        user_ids = [""] * len(user_ids)
    history_lengths = histories.offsets[1:] - histories.recent_starts
    if model.fields:
        values = context.data_source.read_contexts(user_ids, request.context, model.fields)
        indices = np.flatnonzero((history_lengths > 0) | values.any(axis=1))
    else:
        values, indices = np.empty((len(user_ids), 0), np.int32), history_lengths.nonzero()[0]
    if not len(indices):
        return None

    depths = history_lengths + _SEARCH_DEPTH
    eligible = store.listable.partition(store.search_space.is_scorable)
    search = plan_search(queries, indices, depths, *eligible, page_end=0)
    unboosted = replace(queries, boosts=None) if queries.boosts else queries
    search.retrieved = retrieved = retrieve_by_vector(unboosted, search)
    pairs, pair_logits = encoding.pair_logits or NO_PAIR_LOGITS
    inputs = compute_correction_inputs(
        indices,
        histories,
        context.timestamps,
        context.data_source.get_user_keys(user_ids),
        values,
        encoding.context_features,
        encoding.vectors,
        ItemLogits(retrieved.query.searchsorted(np.arange(len(depths) + 1)), *retrieved[1:3]),
        ItemLogits(*pairs, pair_logits),
        queries.encoder_input.with_repeats and encoding.pair_logits is not None,
        queries.items.matrices,
        store.listable.mask,
        store.event_graph,
        model.paths,
    )
    return FirstStage(search, inputs)


@kernel
def _merge_pair_logits(
    offsets: Ints, items: Ints, logits: Floats, rows: Ints, corrections: Floats
) -> tuple[Ints, Ints, Floats]:
    """Add `corrections` of the padded `rows` to the fields of `PairLogits`, which may be empty."""
    capacity, width, count = len(items) + rows.size, rows.shape[1], 0
    merged_offsets, keys = np.zeros(len(rows) + 1, np.int64), np.empty(width, np.int64)
    merged_items, merged_logits = np.empty(capacity, np.int64), np.empty(capacity, np.float32)
    for query in range(len(rows)):
        pair, end = (offsets[query], offsets[query + 1]) if len(items) else (0, 0)
        for slot in range(width):
            keys[slot] = rows[query, slot] << 32 | slot
        sort_keys(keys)
        for index in range(width + 1):
            row = keys[index] >> 32 if index < width else np.iinfo(np.int64).max
            while pair < end and items[pair] <= row:
                merged_items[count], merged_logits[count] = items[pair], logits[pair]
                pair, count = pair + 1, count + 1
            if index == width or row == UNKNOWN:
                continue
            if count == merged_offsets[query] or merged_items[count - 1] != row:
                merged_items[count], merged_logits[count] = row, 0
                count += 1
            merged_logits[count - 1] += corrections[query, keys[index] & 0xFFFFFFFF]
        merged_offsets[query + 1] = count
    return merged_offsets, merged_items[:count], merged_logits[:count]
