"""Finds order lines that are fees and not products, such as postage, by title and by behavior."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from sqlalchemy import Connection

from pgcn.store import catalog, purchases
from pgcn.store.folding import fold
from pgcn.store.state import read_state

_MAX_ITEMS, _MAX_EVENTS = 20_000, 100_000
_MIN_PURCHASES, _MIN_RETURNING_BUYERS = 20, 10
_MIN_VIEWED_SHARE = 0.9  # of the best sellers, for a lack of views to be evidence
_MAX_SOLE_LINE_SHARE = 0.05
_MIN_RECURRENCE, _MIN_RECURRENCE_WITH_FEE_WORD = 0.85, 0.5

_WORD = re.compile(r"[^\W\d_]+")
# A title that ends in one of these is a fee, whatever precedes it.
_HEAD_WORDS = "postage fee fees surcharge versandkosten verzendkosten gebuhr"
# These occur in products' titles too, as in "carriage clock".
_FEE_WORDS = (
    "post shipping carriage freight delivery courier packing packaging handling charge charges "
    "commission tax vat versand porto verpackung frais livraison envio spedizione"
)
_MODIFIERS = (
    "and of de di port gastos spese next same day days express standard economy priority tracked "
    "free flat rate local domestic international overseas eu uk us saturday overnight extra "
    "additional order service bank payment sales cost costs insurance protection"
)
_HEADS, _FEES = frozenset(_HEAD_WORDS.split()), frozenset(f"{_HEAD_WORDS} {_FEE_WORDS}".split())
_FEE_VOCABULARY = _FEES.union(_MODIFIERS.split())


class LikelyFee(NamedTuple):
    """An item with its evidence, of which it has at least one kind."""

    item_id: str
    purchase_count: int
    has_fee_title: bool
    is_never_viewed: bool
    recurrence: float | None  # the share of its buyers' later orders that have it, if that is high


def find_likely_fees(connection: Connection) -> list[LikelyFee]:
    """Return the likely fees among the purchased items, the most purchased first."""
    if not (best_sellers := purchases.list_best_sellers(connection, _MAX_ITEMS)):
        return []
    titles = catalog.get_titles(connection, [item.item_id for item in best_sellers])
    first_event_id = read_state(connection).last_event - _MAX_EVENTS
    recurrences = _compute_recurrences(purchases.iterate_purchases(connection, first_event_id))
    is_viewed = [
        item.view_count > 0 for item in best_sellers if item.purchase_count >= _MIN_PURCHASES
    ]
    tracks_views = sum(is_viewed) >= _MIN_VIEWED_SHARE * len(is_viewed)
    fees = []
    for item_id, purchase_count, view_count in best_sellers:
        words = _WORD.findall(fold(titles.get(item_id) or item_id))
        has_fee_word = not _FEES.isdisjoint(words)
        has_fee_title = has_fee_word and (words[-1] in _HEADS or _FEE_VOCABULARY.issuperset(words))
        is_never_viewed = tracks_views and purchase_count >= _MIN_PURCHASES and not view_count
        recurrence = recurrences.get(item_id, 0)
        recurs = recurrence >= (_MIN_RECURRENCE_WITH_FEE_WORD if has_fee_word else _MIN_RECURRENCE)
        if has_fee_title or is_never_viewed or recurs:
            evidence = has_fee_title, is_never_viewed, recurrence if recurs else None
            fees.append(LikelyFee(item_id, purchase_count, *evidence))
    return fees


def _compute_recurrences(lines: Iterable[tuple[str, str | None, int, str]]) -> dict[str, float]:
    """For items that are hardly ever bought alone: the mean share of later orders that have them.

    Each buyer has the same weight, so that no one buyer makes a product look like a fee.
    """
    orders_by_user: dict[str, dict[str | int, set[str]]] = defaultdict(lambda: defaultdict(set))
    for user_id, order_id, timestamp, item_id in lines:
        orders_by_user[user_id][order_id or timestamp].add(item_id)
    order_counts, sole_counts = Counter[str](), Counter[str]()
    shares: dict[str, list[float]] = defaultdict(list)
    for orders in orders_by_user.values():
        counts: Counter[str] = Counter()
        later_order_counts: dict[str, int] = {}
        for index, item_ids in enumerate(orders.values(), 1):
            counts.update(item_ids)
            sole_counts.update(item_ids if len(item_ids) == 1 else ())
            for item_id in item_ids:
                later_order_counts.setdefault(item_id, len(orders) - index)
        order_counts.update(counts)
        for item_id, later_order_count in later_order_counts.items():
            if later_order_count:
                shares[item_id].append((counts[item_id] - 1) / later_order_count)
    return {
        item_id: sum(by_buyer) / len(by_buyer)
        for item_id, by_buyer in shares.items()
        if len(by_buyer) >= _MIN_RETURNING_BUYERS
        and sole_counts[item_id] <= _MAX_SOLE_LINE_SHARE * order_counts[item_id]
    }
