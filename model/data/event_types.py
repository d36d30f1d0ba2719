"""What each type of event means, under the spellings that trackers use."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np

from pgcn.model.arrays import Array, Floats


class EventCategory(IntEnum):
    INTEREST = 0
    PURCHASE = 1
    RATING = 2
    DISLIKE = 3
    UNDO = 4
    IMPRESSION = 5


# A line of an order that failed, or was cancelled or refunded, and whose purchase is not stored.
VOID_ORDER = "void_order"

_OTHER_SPELLINGS = {
    "view": "product viewed, viewed product, view item, product view, view content, detail view",
    "click": "product clicked, select item",
    "cart": "add to cart, added to cart, product added, add to basket, add to bag",
    "purchase": "transaction, order, buy, purchased, order completed, completed order, "
    "placed order, ordered product",
    "wishlist": "add to wishlist, product added to wishlist",
    "like": "liked, favorite, favourite",
    "bookmark": "",
    "follow": "",
    "share": "product shared",
    "rating": "rate, rated, review, product reviewed",
    "dislike": "disliked, not interested, thumbs down",
    "impression": "product impression, view item list, product list viewed, shown",
    "return": "returned, refund, refunded, order refunded, refunded order, order cancelled, "
    "order canceled, cancelled order",
    VOID_ORDER: "",
    "remove_from_cart": "removed from cart, product removed, remove from basket, remove from bag",
    "remove_from_wishlist": "product removed from wishlist",
    "unlike": "unliked, unfavorite, unfavourite",
    "unbookmark": "remove bookmark",
    "unfollow": "",
}
_CANONICAL_TYPES = {
    separator.join(spelling.replace("_", " ").split()): name
    for name, others in _OTHER_SPELLINGS.items()
    for spelling in filter(None, (name, *others.split(", ")))
    for separator in ("_", " ", "-", "")
}
_UNDONE_TYPES = {
    "return": "purchase",
    "remove_from_cart": "cart",
    "remove_from_wishlist": "wishlist",
    "unlike": "like",
    "unbookmark": "bookmark",
    "unfollow": "follow",
}
UNDOABLE_TYPES = tuple(_UNDONE_TYPES.values())
_CATEGORIES = {
    "purchase": EventCategory.PURCHASE,
    "rating": EventCategory.RATING,
    "dislike": EventCategory.DISLIKE,
    "impression": EventCategory.IMPRESSION,
    **dict.fromkeys((*_UNDONE_TYPES, VOID_ORDER), EventCategory.UNDO),
}
_DEFAULT_WEIGHTS = {"cart": 2.0, "purchase": 4.0}
_DEFAULT_MAX_RATING = 5.0
_MAX_RATINGS = (_DEFAULT_MAX_RATING, 10.0, 20.0, 100.0)
_MIN_BINARY_RATER_COUNT = 10
# On any scale, most users' highest rating is above the top of the next smaller scale.
_MAX_OUTLIER_SHARE = 0.25


def is_known_type(event_type: str) -> bool:
    """Return whether the type has a built-in meaning. Any other type counts as a view."""
    return event_type in _CANONICAL_TYPES


def get_canonical_type(event_type: str) -> str:
    """`purchase` for `order completed`, and so on. Types are in lower case."""
    return _CANONICAL_TYPES.get(event_type, event_type)


def get_category(event_type: str) -> EventCategory:
    return _CATEGORIES.get(get_canonical_type(event_type), EventCategory.INTEREST)


def get_undone_type(event_type: str) -> str | None:
    """Return the canonical type that `event_type` cancels, if any."""
    return _UNDONE_TYPES.get(get_canonical_type(event_type))


def list_spellings(*categories: EventCategory) -> list[str]:
    return [spelling for spelling in _CANONICAL_TYPES if get_category(spelling) in categories]


def expand_spellings(canonical_types: Collection[str]) -> list[str]:
    """Return the given types, and every other spelling of each."""
    others = [spelling for spelling, name in _CANONICAL_TYPES.items() if name in canonical_types]
    return [*canonical_types, *others]


PURCHASES = list_spellings(EventCategory.PURCHASE)
RETURNS = [spelling for spelling, name in _CANONICAL_TYPES.items() if name == "return"]


def infer_max_rating(highest_ratings: Floats, user_counts: Array) -> float:
    """Return the top of the smallest common scale that holds most users' highest rating.

    Args:
        highest_ratings: Rating values.
        user_counts: For each value, the number of users whose highest rating it is.
    """
    total = user_counts.sum()
    tops = (1.0, *_MAX_RATINGS) if total >= _MIN_BINARY_RATER_COUNT else _MAX_RATINGS
    max_outliers = max(1, _MAX_OUTLIER_SHARE * total)
    return next(
        (top for top in tops if user_counts[highest_ratings > top].sum() <= max_outliers),
        _MAX_RATINGS[-1],
    )


@dataclass(frozen=True)
class FeedbackConfig:
    """How much each type counts in one store."""

    weights: Mapping[str, float] = field(default_factory=dict)  # override the defaults
    max_rating: float = _DEFAULT_MAX_RATING

    def get_weight(self, event_type: str) -> float:
        """Return the implicit feedback weight of one event of this type."""
        if get_category(event_type) >= EventCategory.DISLIKE:
            return 0.0
        name = get_canonical_type(event_type)
        return self.weights.get(event_type, self.weights.get(name, _DEFAULT_WEIGHTS.get(name, 1.0)))

    @property
    def low_rating_limit(self) -> float:
        """A rating below this value is a dislike."""
        return self.max_rating / 2

    def is_low_rating(self, ratings: Floats) -> Array:
        return np.less(ratings, self.low_rating_limit)
