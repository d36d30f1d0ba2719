"""Which items pass a request's filter, and what its boosts add to each."""

from collections.abc import Hashable, Sequence
from functools import reduce
from itertools import chain, product
from math import isnan, log
from types import MappingProxyType
from typing import NamedTuple, Self

import numpy as np

from pgcn.model.arrays import Floats, Mask
from pgcn.model.data.contexts import ContextValues, merge_context
from pgcn.model.data.dataset import DAY, SECOND
from pgcn.model.data.vocabulary import UNKNOWN
from pgcn.model.ranking.attributes import (
    AGE_DAYS,
    CATEGORY,
    ITEM_ID,
    Column,
    Scalar,
    encode_scalar,
    encode_timestamp,
)
from pgcn.model.ranking.eligibility import BoostLogits, EligibleItems
from pgcn.model.ranking.filter_language import (
    NOW,
    Comparison,
    Condition,
    Filter,
    ItemReference,
    Operand,
    Value,
    Variable,
)
from pgcn.model.ranking.item_store import ItemFeatureStore
from pgcn.model.ranking.requests import RecommendationRequest

LOG_ODDS_PER_COSINE = 10  # Similar items have no odds, so a boost is scaled to a cosine.


class FilterEvaluator(NamedTuple):
    """Its masks are by row, with one more entry for UNKNOWN, and must not be modified."""

    item_store: ItemFeatureStore
    item: str | None  # whose attributes `item.` means
    timestamp: int
    variables: ContextValues = MappingProxyType({})  # by the names `user.NAME` and `context.NAME`

    @classmethod
    def from_request(
        cls, item_store: ItemFeatureStore, request: RecommendationRequest, timestamp: int
    ) -> Self:
        """`request` needs its `user_attributes`, which `bind_user_attributes` sets."""
        variables = merge_context(request.context, request.user_attributes)
        return cls(item_store, request.item, timestamp, variables)

    def get_eligible_items(self, request: RecommendationRequest) -> EligibleItems:
        """Apply every filter that does not depend on the user's events, before retrieval."""
        eligible = released = self.item_store.get_released_items(self.timestamp)
        if request.category or request.filter:
            key = released.size, tuple(request.category), self._get_cache_key(request.filter)
            eligible = self.item_store.get_cached(
                key, lambda: EligibleItems(self._evaluate_request(request, released.mask))
            )
        if request.candidates is not None:
            eligible = eligible.intersect(self.item_store.index.get_rows(request.candidates))
        return eligible

    def get_boosts(self, request: RecommendationRequest, is_cosine: bool) -> BoostLogits | None:
        """Sum the request's boosts. `is_cosine` is for similar items, which have no odds."""
        if not request.boost:
            return None
        scale = 1 / LOG_ODDS_PER_COSINE if is_cosine else 1
        terms = [(parsed, scale * log(factor)) for parsed, factor in request.boost]
        key = tuple((self._get_cache_key(parsed), term) for parsed, term in terms)
        return self.item_store.get_cached(key, lambda: BoostLogits(self._sum_boosts(terms)))

    def evaluate(self, condition: Condition) -> Mask:
        """Return whether each item meets `condition`."""
        if isinstance(condition, Comparison):
            return self._compare(condition)
        masks = map(self.evaluate, condition.terms)
        if condition.operator == "not":
            return ~next(masks)
        return reduce(np.logical_and if condition.operator == "and" else np.logical_or, masks)

    def _get_cache_key(self, parsed: Filter | None) -> Hashable:
        """Return what a filter's result depends on, beside the item store."""
        if not parsed:
            return None
        timestamp = AGE_DAYS in parsed.attributes and self.timestamp
        # `repr` keeps True apart from 1, and has the whole of a long text.
        names = parsed.variables
        values = {n: self._get_now() if n == NOW else self.variables.get(n) for n in names}
        return parsed.text, parsed.is_about_item and self.item, timestamp, repr(values)

    def _get_now(self) -> int:
        """In whole seconds, so that the requests of one second share a cached result."""
        return self.timestamp // SECOND * SECOND

    def _evaluate_request(self, request: RecommendationRequest, mask: Mask) -> Mask:
        if request.category:
            mask = mask & self._compare(Comparison(CATEGORY, "=", tuple(request.category)))
        return mask & self.evaluate(request.filter.condition) if request.filter else mask

    def _sum_boosts(self, terms: Sequence[tuple[Filter, float]]) -> Floats:
        logits = [self.evaluate(parsed.condition) * np.float32(term) for parsed, term in terms]
        return reduce(np.add, logits)

    def _compare(self, comparison: Comparison) -> Mask:
        attribute, operator, operands = comparison
        size = len(self.item_store.listable.mask)
        if attribute == ITEM_ID:
            named = [
                (self.item or "") if isinstance(each, ItemReference) else self._get_text(each)
                for each in operands
            ]
            mask = np.zeros(size, bool)
            mask[self.item_store.index.get_rows([name for name in named if name])] = True
            return ~mask if operator == "!=" and any(n is not None for n in named) else mask
        as_text = attribute == CATEGORY or operator == "contains"
        resolved = [self._resolve_operand(each, as_text) for each in operands]
        if attribute == AGE_DAYS:
            resolved = [
                [encode_scalar(v.number * DAY - self.timestamp) for v in r if not isnan(v.number)]
                for r in resolved
            ]
        values = tuple(chain(*(product(*resolved) if operator == "between" else resolved)))
        if not values:
            return np.zeros(size, bool)
        if isinstance(attribute, Variable):
            own = self._resolve_operand(attribute, as_text)
            column = Column.from_scalars([0] * len(own), own)
            return np.full(size, column.compare(operator, values, 2)[0])
        store = self.item_store
        column = store.ages if attribute == AGE_DAYS else store.attributes[attribute]
        if attribute == CATEGORY and operator == "!=":  # No item lacks its list of categories.
            return ~column.compare("=", values, size)
        return column.compare(operator, values, size)

    def _get_value(self, operand: Value | Variable) -> Value | None:
        return self.variables.get(operand.name) if isinstance(operand, Variable) else operand

    def _get_text(self, operand: Value | Variable) -> str | None:
        value = self._get_value(operand)
        return None if value is None else _format_id(value)

    def _resolve_operand(self, operand: Operand, as_text: bool) -> Sequence[Scalar]:
        """Return the values of `operand`: none if it is missing, and several for a list."""
        if isinstance(operand, ItemReference):
            values = self._get_item_values(operand.attribute)
        elif isinstance(operand, Variable) and operand.name == NOW:
            values = [encode_timestamp(self._get_now())]
        else:
            value = self._get_text(operand) if as_text else self._get_value(operand)
            values = [] if value is None else [encode_scalar(value)]
        if not isinstance(operand, ItemReference | Variable) or operand.factor is None:
            return values
        products = (value.number * operand.factor for value in values)
        return [encode_scalar(number) for number in products if not isnan(number)]

    def _get_item_values(self, attribute: str) -> Sequence[Scalar]:
        [row] = self.item_store.index.get_rows([self.item or ""]).tolist()
        if row == UNKNOWN:
            return []
        if attribute == ITEM_ID:
            return [encode_scalar(str(self.item))]
        if attribute == AGE_DAYS:
            age = self.item_store.get_age_days(row, self.timestamp)
            return [] if age is None else [encode_scalar(age)]
        return self.item_store.attributes[attribute].get_values(row)


def _format_id(value: Value) -> str:
    """As everywhere, the integer 42 is the id "42"."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)
