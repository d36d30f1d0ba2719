"""Why an item was recommended: the main source of its logit, and what in the history counts."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pgcn.model.arrays import Floats, Ints, Mask
from pgcn.model.data.dataset import DAY
from pgcn.model.data.histories import Histories
from pgcn.model.data.vocabulary import UNKNOWN
from pgcn.model.features.decayed_counts import NEVER
from pgcn.model.features.item_vectors import ItemVectors
from pgcn.model.ranking.correction import add_corrections
from pgcn.model.ranking.item_store import ItemFeatureStore
from pgcn.model.ranking.queries import QueryBatch
from pgcn.model.ranking.query_vectors import encode_users
from pgcn.model.ranking.requests import Reason, ReasonLabel
from pgcn.model.ranking.scorer import score_items

_REASONS_PER_ITEM = 3
_MIN_WEIGHT = 0.1  # A smaller gain in log-odds explains nothing.
_MIN_WEIGHT_FOR_NEW_ITEM = 0.5
# Removing any event also makes older ones more recent. Small losses are mostly that.
_MIN_SHARE_OF_BEST = 0.15
# Nearly all listed items are popular, so a personal gain is the reason at this share of that gain.
_MIN_SHARE_OF_POPULARITY = 0.5
_MAX_ABLATIONS = 12
_SAMPLE_SIZE = 256
_MAX_NEW_DAYS, _MAX_NEW_SHARE_OF_LOG = 30, 0.25


class Explanation(NamedTuple):
    reason: ReasonLabel
    because: list[Reason]  # empty, unless the reason is "history" or "repeat"


def explain_items(
    queries: QueryBatch, query: int, rows: Ints, is_scored: Mask
) -> list[Explanation]:
    """Explain each of the items `rows` in one query's list.

    The log of an item's share of all odds is that of a random guess plus three gains: from
    popularity, from the context, and from the history.

    Args:
        is_scored: For each of `rows`, whether the model ranked it, as opposed to popularity.
    """
    request, store = queries.request, queries.context.item_store
    is_new = _find_new_items(store, rows)
    reasons: list[ReasonLabel] = ["new" if each else "trending" for each in is_new]
    if request.similar_to:
        cosines = _score_rows(queries, query, rows).tolist()
        return [
            Explanation("history", _select_reasons([request.similar_to], [cosine]))
            if scored
            else Explanation(reason, [])
            for reason, cosine, scored in zip(reasons, cosines, is_scored, strict=True)
        ]

    sample, log_mean_odds = store.get_cached("sample", lambda: _sample_by_popularity(store))
    histories = queries.encoder_input.histories
    own_items = histories.item[histories.offsets[query] : histories.offsets[query + 1]]
    # The user's own items may hold most of the odds, though the list leaves them out.
    if not (is_own := np.isin(sample, own_items)).all():
        sample = sample[~is_own]
    causes, logits = _score_ablations(queries, query, rows, sample)
    scored_rows = np.append(rows, sample)
    served = _score_rows(queries, query, scored_rows)
    first_visit = store.search_space.popularity_logits[scored_rows]
    popularity_gains = first_visit[: len(rows)] - log_mean_odds
    context_gains = _compute_log_share_ratios(logits[-1] - first_visit, len(sample))
    history_gains = _compute_log_share_ratios(served - logits[-1], len(sample)) * is_scored
    min_gains = np.maximum(_MIN_WEIGHT, _MIN_SHARE_OF_POPULARITY * popularity_gains)
    # Without an only cause the user is a first visit, whose logits have another level.
    cause_losses = (
        history_gains[None] if len(causes) == 1 else (logits[0] - logits[1:-1])[:, : len(rows)]
    )
    # A new best seller's embedding suits nearly every history, so it needs a specific cause.
    history_gains[is_new & (cause_losses.max(axis=0, initial=0) < _MIN_WEIGHT_FOR_NEW_ITEM)] = 0
    is_repeat = np.isin(rows, own_items) & is_scored & (not request.is_basket)
    is_repeat |= request.lists_own_items

    cause_ids, explanations = store.index.get_ids(causes), []
    for index, losses in enumerate(cause_losses.T.tolist()):
        if is_repeat[index] or history_gains[index] >= max(min_gains[index], context_gains[index]):
            because = _select_reasons(cause_ids, losses)
            explanations.append(Explanation("repeat" if is_repeat[index] else "history", because))
        else:
            is_contextual = context_gains[index] >= min_gains[index]
            explanations.append(Explanation("context" if is_contextual else reasons[index], []))
    return explanations


def _score_rows(queries: QueryBatch, query: int, rows: Ints) -> Floats:
    return score_items(queries.encoding, queries.items, np.full(len(rows), query), rows)


def _sample_by_popularity(store: ItemFeatureStore) -> tuple[Ints, float]:
    """Return rows in proportion to their odds for a first visit, and the log of the mean odds."""
    rows = store.listable.rows
    totals = np.exp(store.search_space.popularity_logits[rows], dtype=np.float64).cumsum()
    quantiles = (np.arange(_SAMPLE_SIZE) + 0.5) / _SAMPLE_SIZE
    return rows[totals.searchsorted(quantiles * totals[-1])], float(np.log(totals[-1] / len(rows)))


def _compute_log_share_ratios(logit_gains: Floats, sample_size: int) -> Floats:
    """Subtract the gain of the total odds, as estimated from the sample in the last columns."""
    total_gain = np.logaddexp.reduce(logit_gains[-sample_size:]) - np.log(sample_size)
    ratios: Floats = logit_gains[:-sample_size] - total_gain
    return ratios


def _select_reasons(item_ids: list[str], weights: list[float]) -> list[Reason]:
    ranked = sorted(zip(item_ids, weights, strict=True), key=lambda pair: -pair[1])
    min_weight = max(_MIN_WEIGHT, _MIN_SHARE_OF_BEST * max(weights, default=0))
    return [
        Reason(item_id=item_id, weight=round(weight, 4))
        for item_id, weight in ranked[:_REASONS_PER_ITEM]
        if weight >= min_weight
    ]


def _find_new_items(store: ItemFeatureStore, rows: Ints) -> Mask:
    """As of the newest event, like popularity. In a young store, most items are not new."""
    newest = int(store.popularity.last.max(initial=0))
    first_times = store.popularity.first[store.popularity.first != NEVER]
    log_days = (newest - int(first_times.min(initial=newest))) / DAY
    max_age = min(_MAX_NEW_DAYS, _MAX_NEW_SHARE_OF_LOG * log_days)
    ages = (store.get_age_days(row, newest) for row in rows.tolist())
    return np.array([age is not None and age < max_age for age in ages])


def _score_ablations(
    queries: QueryBatch, query: int, rows: Ints, sample: Ints
) -> tuple[Ints, Floats]:
    """Score `rows` and `sample` with the whole history, without each cause, and with no history.

    Returns:
        The rows of the causes, and logits of shape (len(causes) + 2, item_count).
    """
    store, users = queries.context.item_store, queries.encoder_input
    histories, space = users.histories, store.search_space
    recent = np.arange(histories.recent_starts[query], histories.offsets[query + 1])
    recent = recent[space.has_direction[histories.item[recent]] & queries.encoding.is_usable[query]]
    causes = _select_causes(
        space.unit_vectors, histories.item[recent], histories.weight[recent], rows
    )
    count = len(causes) + 2
    timestamps = users.timestamps[query].repeat(count)
    variants = _ablate_history(histories, query, np.append(UNKNOWN, causes))
    users = users._replace(histories=variants, timestamps=timestamps)
    user_ids = [queries.context.user_ids[query]] * count
    context = replace(queries.context, user_ids=user_ids, timestamps=timestamps)
    ablated = replace(
        queries, context=context, encoder_input=users, encoding=encode_users(store, users)
    )
    add_corrections(ablated)
    rows = np.append(rows, sample)
    variant = np.arange(count).repeat(len(rows))
    logits = score_items(ablated.encoding, queries.items, variant, np.tile(rows, count))
    return causes, logits.reshape(count, -1)


def _ablate_history(histories: Histories, user: int, removed_items: Ints) -> Histories:
    """Return one user's history without each of `removed_items` in turn, and an empty one."""
    start, end = histories.offsets[user : user + 2]
    is_kept = np.pad(histories.item[start:end] != removed_items[:, None], ((0, 1), (0, 0)))
    events = start + is_kept.nonzero()[1]
    offsets = np.append(0, is_kept.sum(axis=1).cumsum())
    recent_starts = offsets[:-1] + is_kept[:, : histories.recent_starts[user] - start].sum(axis=1)
    return Histories(
        offsets,
        recent_starts,
        histories.item[events],
        histories.time[events],
        histories.weight[events],
    )


def _select_causes(items: ItemVectors, history: Ints, weights: Floats, rows: Ints) -> Ints:
    """Select the history's items to ablate: recent ones, and those similar to the listed `rows`."""
    distinct, inverse = np.unique(history, return_inverse=True)
    if len(distinct) <= _MAX_ABLATIONS:
        return distinct
    recency = np.bincount(inverse, weights / np.sqrt(np.arange(len(history), 0, -1)))
    shares = (items.get_directions(rows) @ items.get_directions(distinct).T).clip(
        0.1
    ) ** 2 * recency
    shares /= shares.max(axis=1, keepdims=True)
    causes: Ints = distinct[np.argsort(-shares.max(axis=0) - shares.mean(axis=0))[:_MAX_ABLATIONS]]
    return causes
