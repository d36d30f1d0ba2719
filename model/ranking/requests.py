"""The request that the pipeline takes, and the response that it gives."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, NotRequired, TypedDict

from pgcn.model.data.contexts import ContextValues
from pgcn.model.ranking.cursors import ITEM_HASH
from pgcn.model.ranking.filter_language import Filter

SourceLabel = Literal["pgcn", "popular", "pinned", "explore", "latest", "viewed"]
ReasonLabel = Literal["history", "repeat", "trending", "new", "context"]

BLOCK_SIZE = 40  # `novelty`, `rotation` and `diversity` reorder a list in blocks of this length.


class RecommendationRequest(NamedTuple):
    """The options of one list. With no user, history, basket or item, it lists popular items."""

    k: int = 10
    offset: int = 0
    exclude: Sequence[str] = ()
    category: Sequence[str] = ()
    exclude_seen: bool = True
    explain: bool = False
    at: int | None = None  # the timestamp that the list is for, if not now
    history: Sequence[str] = ()  # oldest first, after the user's stored events
    basket: Sequence[str] = ()  # to be completed; a user then adds only their dislikes
    stored_basket: bool = False  # the user's last stored events are the basket to complete
    buy_again: bool = False  # only the user's own purchases
    recently_viewed: bool = False  # only the user's own views, the last first
    candidates: Sequence[str] | None = None
    similar_to: str | None = None
    by_popularity: bool = False  # ignore the user's vector
    by_age: bool = False  # with `by_popularity`: the newest items first instead
    diversity: float = 0
    novelty: float = 0
    rotation: float = 0
    explore: int = 0
    min_score: float | None = None
    placement: str | None = None  # under which earlier pages were logged
    filter: Filter | None = None
    boost: tuple[tuple[Filter, float], ...] = ()  # each with its factor
    max_per: tuple[tuple[str, int], ...] = ()
    pin: tuple[tuple[int, str], ...] = ()  # positions from 1, ascending, with their items
    fields: Sequence[str] = ()
    shown: bytes = b""  # the item hashes of earlier pages, from a cursor
    context: ContextValues | None = None  # as given: its names have no prefix
    user_attributes: ContextValues | None = None  # for the rules; see `bind_user_attributes`
    is_impersonal: bool = False  # the user only hides items, and does not change their order
    user_id: str | None = None  # Last, since requests that differ only in it are ranked together.

    @property
    def item(self) -> str | None:
        """The one item that the list is about."""
        return self.basket[0] if len(set(self.basket)) == 1 else self.similar_to

    @property
    def page_end(self) -> int:
        return self.offset + self.k

    @property
    def shown_count(self) -> int:
        return len(self.shown) // ITEM_HASH.itemsize

    @property
    def is_reranked(self) -> bool:
        return bool(self.diversity or self.novelty or self.rotation or self.explore)

    @property
    def consumed_count(self) -> int:
        """How many candidates the page may use up, with those that `insert_fixed_items` drops."""
        return self.page_end + (self.shown_count + self.explore if self.is_reranked else 0)

    @property
    def ranked_count(self) -> int:
        """How many of the best candidates determine the page."""
        return self.consumed_count + (-self.consumed_count % BLOCK_SIZE if self.is_reranked else 0)

    @property
    def lists_own_items(self) -> bool:
        return self.buy_again or self.recently_viewed

    @property
    def is_unscored(self) -> bool:
        """Whether the list ignores the user's vector, and so has no scores."""
        return self.by_popularity or self.recently_viewed

    @property
    def is_basket(self) -> bool:
        return self.stored_basket or bool(self.basket)

    @property
    def excludes_seen(self) -> bool:
        return self.exclude_seen and (
            self.is_impersonal or not (self.is_basket or self.lists_own_items)
        )

    @property
    def blocked_ids(self) -> list[str]:
        """The items that not even a pin may list."""
        return [*self.exclude, *self.basket, *([self.similar_to] if self.similar_to else ())]

    @property
    def excluded_ids(self) -> list[str]:
        """The items that only a pin may list. `history` is seen, whatever the seen types are."""
        return [
            *self.blocked_ids,
            *(self.history if self.exclude_seen and not self.recently_viewed else ()),
        ]


class Reason(TypedDict):
    """An item of the history, and the log-odds that the score would lose without it."""

    item_id: str
    weight: float


class ListedItem(TypedDict):
    item_id: str
    score: float | None
    source: SourceLabel
    title: NotRequired[str]
    attributes: NotRequired[dict[str, Any]]
    reason: NotRequired[ReasonLabel]
    because: NotRequired[list[Reason]]


class ItemList(TypedDict):
    recommendation_id: NotRequired[str]  # The API adds these three, under a placement.
    variant: NotRequired[str]
    holdout: NotRequired[bool]
    model_version: int | None
    items: list[ListedItem]
    next: str | None
