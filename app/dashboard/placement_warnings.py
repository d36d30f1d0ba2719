"""Finds the rules of a placement that match nothing in the catalog as it is now."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from pgcn import times
from pgcn.dashboard.wording import format_instant
from pgcn.model.data.vocabulary import UNKNOWN
from pgcn.model.ranking.attributes import CATEGORY
from pgcn.model.ranking.filter_evaluator import FilterEvaluator
from pgcn.model.ranking.filter_language import NOW, Comparison, Condition, Logic, parse_filter
from pgcn.model.ranking.item_store import ItemFeatureStore
from pgcn.options import SavedOptions, Schedule


class RuleWarning(NamedTuple):
    option: str
    row: int  # the index in the option's list, or 0
    text: str


def find_warnings(
    options: SavedOptions, item_store: ItemFeatureStore, titles: Mapping[str, str]
) -> list[RuleWarning]:
    """Return a warning for each rule in `options` that has no effect or leaves no item."""
    checker = _RuleChecker(options, item_store, titles)
    texts_by_option = {
        "filter": [checker.check_filter(options.filter)] if options.filter else [],
        "category": list(map(checker.check_category, options.category)),
        "exclude": list(checker.check_item_ids(options.exclude)),
        "pin": list(checker.check_pins()),
        "boost": [
            checker.check_schedule(boost, "This boost") or checker.check_filter(boost["filter"])
            for boost in options.boost
        ],
    }
    return [
        RuleWarning(option, row, text)
        for option, texts in texts_by_option.items()
        for row, text in enumerate(texts)
        if text
    ]


def _iterate_named_values(condition: Condition) -> Iterator[tuple[str, str]]:
    """Yield each attribute and text that `condition` tests for equality."""
    match condition:
        case Comparison(str(attribute), "=" | "!=", operands):
            yield from ((attribute, value) for value in operands if isinstance(value, str))
        case Logic(_, terms):
            for term in terms:
                yield from _iterate_named_values(term)


class _RuleChecker:
    """Each check gives the text of a warning, or None."""

    def __init__(
        self, options: SavedOptions, item_store: ItemFeatureStore, titles: Mapping[str, str]
    ) -> None:
        self._options, self._item_store, self._titles = options, item_store, titles
        self._timestamp = times.now() if options.at is None else options.at
        self._evaluator = FilterEvaluator(item_store, None, self._timestamp)

    def check_item_ids(self, item_ids: Sequence[str]) -> Iterator[str | None]:
        for item_id, row in zip(item_ids, self._item_store.index.get_rows(item_ids), strict=True):
            yield f"No item has the id “{item_id}”." if row == UNKNOWN else None

    def check_category(self, category: str) -> str | None:
        mask = self._evaluator.evaluate(Comparison(CATEGORY, "=", (category,)))
        if (mask & self._item_store.listable.mask).any():
            return None
        return f"No available item is in the category “{category}”."

    def check_filter(self, text: str) -> str | None:
        parsed = parse_filter(text)
        for attribute, value in _iterate_named_values(parsed.condition):
            if not self._evaluator.evaluate(Comparison(attribute, "=", (value,)))[:-1].any():
                return f"No item has “{value}” as its {attribute}."
        if parsed.is_about_item or parsed.variables - {NOW}:
            return None  # What it matches depends on the request.
        if (self._evaluator.evaluate(parsed.condition) & self._item_store.listable.mask).any():
            return None
        return f"No available item matches “{text}”."

    def check_schedule(self, rule: Schedule, subject: str) -> str | None:
        end = rule.get("ends_at")
        if end is None or end > self._timestamp:
            return None
        return f"{subject} ended on {format_instant(times.to_datetime(end).isoformat())}."

    def check_pins(self) -> Iterator[str | None]:
        options, item_ids = self._options, [pin["item_id"] for pin in self._options.pin]
        is_listable = self._item_store.listable.mask[self._item_store.index.get_rows(item_ids)]
        id_warnings = self.check_item_ids(item_ids)
        for pin, is_available, id_warning in zip(
            options.pin, is_listable, id_warnings, strict=True
        ):
            subject = f"The pin of “{self._titles.get(pin['item_id'], pin['item_id'])}”"
            if id_warning:
                yield id_warning
            elif not is_available:
                yield f"{subject} does nothing: the item is unavailable."
            elif pin["item_id"] in options.exclude:
                yield f"{subject} does nothing: the item is also left out."
            else:
                yield self.check_schedule(pin, subject)
