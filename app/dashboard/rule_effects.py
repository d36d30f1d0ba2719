"""The effect of each rule on a list, measured by ranking again with one more rule at a time."""

from itertools import compress, pairwise
from typing import Any, NamedTuple

from pgcn import times
from pgcn.dashboard.wording import format_value
from pgcn.model.ranking.filter_evaluator import FilterEvaluator
from pgcn.model.ranking.filter_language import Filter
from pgcn.model.ranking.requests import ItemList, RecommendationRequest
from pgcn.model.ranking.variables import bind_user_attributes
from pgcn.serving.ranker import StoreRanker

_MAX_PREVIEW_SIZE = 50
_EXTRA_DEPTH = 100  # ranks computed past `k`, to track items that enter or leave the list


class RankChange(NamedTuple):
    """An item's 1-based rank before and after a rule. None means beyond the ranked depth."""

    item_id: str
    before: int | None
    after: int | None


class RuleEffect(NamedTuple):
    option: str
    rule: str
    changes: list[RankChange]
    match_count: int | None = None  # the number of eligible items that the rule's filter matches


class _Rule(NamedTuple):
    option: str
    text: str
    value: Any  # of the option, with this rule and those before it
    filter: Filter | None = None


def compute_rule_effects(
    ranker: StoreRanker, request: RecommendationRequest
) -> tuple[ItemList, list[RuleEffect]]:
    """Return the list for `request`, and each rule's effect on top of the preceding rules."""
    k, item_store, rules = (
        min(request.k, _MAX_PREVIEW_SIZE),
        ranker.item_store,
        _extract_rules(request),
    )
    base_request = request._replace(
        exclude=(), category=(), filter=None, boost=(), max_per=(), pin=()
    )
    requests = [base_request._replace(k=k + _EXTRA_DEPTH, explain=False, fields=())]
    for rule in rules:
        requests.append(requests[-1]._replace(**{rule.option: rule.value}))
    preview_request = request._replace(k=k, explain=bool(request.user_id))
    *item_lists, preview = ranker.rank([*requests, preview_request])

    with ranker.open_data_source() as source:
        [(request, _)] = bind_user_attributes(request, [request.user_id or ""], source)
    evaluator = FilterEvaluator.from_request(
        item_store, request, times.now() if request.at is None else request.at
    )
    ranks = [
        {item["item_id"]: rank for rank, item in enumerate(item_list["items"], 1)}
        for item_list in item_lists
    ]
    pinned = [item["item_id"] for item in item_lists[-1]["items"] if item["source"] == "pinned"]
    effects = []
    for rule, (before, after) in zip(rules, pairwise(ranks), strict=True):
        visible_ids = list(dict.fromkeys([*list(before)[:k], *list(after)[:k]]))
        mask = (
            evaluator.evaluate(rule.filter.condition) & item_store.listable.mask
            if rule.filter
            else None
        )
        if rule.option == "pin":
            affected_ids = [item_id for item_id in pinned if item_id in visible_ids]
        elif rule.option == "boost" and mask is not None:
            boosted = compress(visible_ids, mask[item_store.index.get_rows(visible_ids)])
            affected_ids = [
                item_id for item_id in boosted if before.get(item_id) != after.get(item_id)
            ]
        else:
            affected_ids = [item_id for item_id in visible_ids if item_id not in after]
        changes = [
            RankChange(item_id, before.get(item_id), after.get(item_id)) for item_id in affected_ids
        ]
        match_count = None if mask is None else int(mask.sum())
        effects.append(RuleEffect(rule.option, rule.text, changes, match_count))
    return preview, effects


def _extract_rules(request: RecommendationRequest) -> list[_Rule]:
    rules = [
        _Rule("exclude", "", request.exclude),
        _Rule("category", ", ".join(request.category), request.category),
    ]
    if request.filter:
        rules.append(_Rule("filter", request.filter.text, request.filter, request.filter))
    for count, (boost_filter, factor) in enumerate(request.boost, 1):
        rules.append(
            _Rule(
                "boost",
                f"{format_value(factor)} times for {boost_filter.text}",
                request.boost[:count],
                boost_filter,
            )
        )
    for count, (name, max_count) in enumerate(request.max_per, 1):
        rules.append(
            _Rule("max_per", f"at most {max_count} for each {name}", request.max_per[:count])
        )
    rules.append(_Rule("pin", "", request.pin))
    return [rule for rule in rules if rule.value]
