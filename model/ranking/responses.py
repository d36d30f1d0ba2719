"""The last stage: pages as arrays, and as the API returns them."""

from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from pgcn.model.arrays import Floats, Ints, Mask
from pgcn.model.data.vocabulary import UNKNOWN, hash_ids
from pgcn.model.jit import kernel
from pgcn.model.ranking.attributes import AGE_DAYS, CATEGORY, ITEM_ID, get_json_value
from pgcn.model.ranking.candidates import Candidates, Tier
from pgcn.model.ranking.catalog import TEXT_FIELDS, CatalogItem
from pgcn.model.ranking.cursors import ITEM_HASH, Cursor, shorten_hashes
from pgcn.model.ranking.explanations import explain_items
from pgcn.model.ranking.queries import QueryBatch, RankingContext
from pgcn.model.ranking.requests import ItemList, ListedItem, SourceLabel
from pgcn.model.ranking.scorer import compute_score

SOURCE_LABELS: tuple[SourceLabel, ...] = (
    "popular",
    "pgcn",
    "pinned",
    "explore",
    "latest",
    "viewed",
)
POPULAR, SCORED, PINNED, EXPLORED, LATEST, VIEWED = range(len(SOURCE_LABELS))


class Pages(NamedTuple):
    """One page for each query of a batch."""

    queries: QueryBatch
    listed: Candidates  # by query, and best first
    counts: Ints  # by query: how many items its list has up to the end of the page
    has_more: Mask  # by query: whether its list may continue after the page

    def compute_scores(self) -> tuple[Floats, Ints]:
        """Return each listed item's score, and an index into SOURCE_LABELS.

        A score is σ of the logit, or the cosine for similar items. Only SCORED items have one.
        """
        query, _, logit, tier = self.listed
        request, is_usable = self.queries.request, self.queries.encoding.is_usable
        unscored = VIEWED if request.recently_viewed else LATEST if request.by_age else POPULAR
        return _compute_scores(query, logit, tier, is_usable, bool(request.similar_to), unscored)


@kernel
def _compute_scores(
    query: Ints, logit: Floats, tier: Ints, is_usable: Mask, is_cosine: bool, unscored_source: int
) -> tuple[Floats, Ints]:
    scores, sources = np.empty(len(logit), np.float64), np.empty(len(logit), np.int8)
    for index, value in enumerate(logit):
        scores[index] = compute_score(value, is_cosine)
        if tier[index] == Tier.PINNED:
            sources[index] = PINNED
        elif tier[index] == Tier.EXPLORED:
            sources[index] = EXPLORED
        else:
            is_scored = is_usable[query[index]] and tier[index] != Tier.FALLBACK
            sources[index] = SCORED if is_scored else unscored_source
    return scores, sources


def build_responses(pages: Pages) -> list[ItemList]:
    """Add ids, titles, explanations, attributes and cursors to each page."""
    queries, listed = pages.queries, pages.listed
    request, context, store = queries.request, queries.context, queries.context.item_store
    scores, source_codes = pages.compute_scores()
    item_ids, codes = store.index.get_ids(listed.row), source_codes.tolist()
    items: list[ListedItem] = [
        {
            "item_id": item_id,
            "score": score if code == SCORED else None,
            "source": SOURCE_LABELS[code],
        }
        for item_id, score, code in zip(item_ids, scores.tolist(), codes, strict=True)
    ]
    if store.catalog.has_titles and items:
        titles = context.data_source.read_titles(list(set(item_ids)))
        for item in items:
            if title := titles.get(item["item_id"]):
                item["title"] = title

    responses: list[ItemList] = []
    hashes, end = store.index.hashes[listed.row].tobytes(), 0
    for query, (count, has_more) in enumerate(
        zip(pages.counts.tolist(), pages.has_more.tolist(), strict=True)
    ):
        start, end = end, end + max(0, count - request.offset)
        page = items[start:end]
        shown = request.shown + hashes[start * ITEM_HASH.itemsize : end * ITEM_HASH.itemsize]
        if request.explain:
            _add_explanations(queries, query, page, listed.row[start:end])
        if request.candidates and not has_more:
            unknown, room = _find_unknown_candidates(context), request.page_end - count
            added, has_more = unknown[max(0, request.offset - count) : room], len(unknown) > room
            page += [{"item_id": item_id, "score": None, "source": "popular"} for item_id in added]
            shown += shorten_hashes(hash_ids(added)).tobytes()
        if request.fields:
            fields = read_item_fields(context, [item["item_id"] for item in page])
            for item, attributes in zip(page, fields, strict=True):
                item["attributes"] = attributes
        cursor = Cursor(request.offset, shown).encode() if has_more else None
        responses.append({"model_version": store.model.version, "items": page, "next": cursor})
    return responses


def _add_explanations(queries: QueryBatch, query: int, page: list[ListedItem], rows: Ints) -> None:
    """A pin needs no explanation, and only a scored item has `because`."""
    if not page:
        return
    is_scored = np.array([item["source"] == "pgcn" for item in page])
    for item, explanation in zip(page, explain_items(queries, query, rows, is_scored), strict=True):
        if item["source"] in ("explore", "latest"):
            item["reason"] = "new"
        elif item["source"] != "pinned":
            item["reason"] = explanation.reason
        if item["source"] == "pgcn":
            item["because"] = explanation.because


def read_item_fields(context: RankingContext, item_ids: Sequence[str]) -> list[dict[str, Any]]:
    """Return, for each item, those of the request's `fields` that it has."""
    store, paths, results = context.item_store, context.request.fields, []
    catalog_items = context.data_source.read_catalog_items(item_ids)
    for item_id, row in zip(item_ids, store.index.get_rows(item_ids).tolist(), strict=True):
        item = catalog_items.get(item_id) or CatalogItem(item_id)
        attributes = item.merge_attributes(TEXT_FIELDS)
        attributes |= {CATEGORY: list(item.categories), ITEM_ID: item_id}
        if AGE_DAYS in paths:
            attributes[AGE_DAYS] = store.get_age_days(row, int(context.timestamps[0]))
        values = {path: get_json_value(path, attributes) for path in paths}
        results.append({path: value for path, value in values.items() if value is not None})
    return results


def _find_unknown_candidates(context: RankingContext) -> list[str]:
    """Candidates that only the request names come last. They pass no filter."""
    request = context.request
    has_min_score = request.min_score is not None and not request.is_unscored
    if request.category or request.filter or request.lists_own_items or has_min_score:
        return []
    excluded = set(request.excluded_ids).difference(item_id for _, item_id in request.pin)
    excluded.update(request.blocked_ids)
    given = [
        item_id for item_id in dict.fromkeys(request.candidates or ()) if item_id not in excluded
    ]
    is_new = ~np.isin(shorten_hashes(hash_ids(given)), np.frombuffer(request.shown, ITEM_HASH))
    return list(compress(given, is_new & (context.item_store.index.get_rows(given) == UNKNOWN)))
