"""The options that a variant serves, while its placement may be edited.

A variant's options replace the placement's, so that it can test a looser rule. But a restriction
that the placement gains after the experiment's start applies to every variant.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from pgcn.model.ranking.filter_language import (
    Condition,
    FilterError,
    Logic,
    format_value,
    parse_filter,
)
from pgcn.options import SavedOptions

Options = Mapping[str, Any]

_AND_PATTERN = re.compile(r"(?<![\w.-])and(?![\w.-])", re.IGNORECASE)


def resolve_options(overrides: Options, base: Options, current: Options) -> dict[str, Any]:
    """Return the options of a variant. They may exceed the limits of `SavedOptions`.

    Args:
        overrides: The variant's own options.
        base: The placement's options when the experiment started.
        current: The placement's options now.
    """
    options = _apply_overrides(overrides, base, current)
    clauses = []
    if "filter" in overrides:
        clauses += _find_new_clauses(
            current.get("filter", ""), base.get("filter", ""), overrides["filter"]
        )
    allowed, previously_allowed = current.get("category", []), base.get("category", [])
    if "category" in overrides and allowed:
        if not (previously_allowed or overrides["category"]):
            options["category"] = allowed
        elif not previously_allowed:
            clauses.append(_format_categories(allowed))
        elif removed := _remove_entries(previously_allowed, allowed):
            clauses.append(f"{_format_categories(allowed)} OR NOT {_format_categories(removed)}")
    if clauses:
        options["filter"] = " AND ".join(
            f"({clause})" if _has_operator(parse_filter(clause).condition, "or") else clause
            for clause in (options.get("filter"), *clauses)
            if clause
        )
    return options


def find_dropped_rules(overrides: Options, base: Options, current: Options) -> dict[str, list[Any]]:
    """Return the pins, boosts and excluded items of `current` that a variant lacks, by option."""
    options = _apply_overrides(overrides, base, current)
    return {
        option: entries
        for option in ("pin", "boost", "exclude")
        if (entries := _remove_entries(current.get(option, []), options.get(option, [])))
    }


def normalize_options(options: Options) -> dict[str, Any]:
    """Return all options in a form that ignores defaults, order and the spelling of filters."""
    values = SavedOptions.model_validate(options).model_dump(mode="json")
    return values | {
        **{option: set(values[option]) for option in ("exclude", "category", "fields")},
        "filter": _get_conjuncts(values["filter"]),
        "pin": sorted(map(repr, values["pin"])),
        "boost": sorted(
            repr(boost | {"filter": parse_filter(boost["filter"]).condition})
            for boost in values["boost"]
        ),
    }


def _apply_overrides(overrides: Options, base: Options, current: Options) -> dict[str, Any]:
    options = {**current, **overrides}
    if "exclude" in overrides:
        new_ids = _remove_entries(current.get("exclude", []), base.get("exclude", []))
        options["exclude"] = list(dict.fromkeys([*overrides["exclude"], *new_ids]))
    return options


def _remove_entries(entries: Sequence[Any], removed: Sequence[Any]) -> list[Any]:
    return [entry for entry in entries if entry not in removed]


def _format_categories(categories: Sequence[str]) -> str:
    return f"category IN ({', '.join(map(format_value, categories))})"


def _has_operator(condition: Condition, operator: str) -> bool:
    return isinstance(condition, Logic) and condition.operator == operator


def _find_new_clauses(text: str, *known_filters: str) -> list[str]:
    """Return the clauses of the filter `text` that none of `known_filters` requires."""
    known = set().union(*map(_get_conjuncts, known_filters))
    return [clause for clause in _split_clauses(text) if not _get_conjuncts(clause) <= known]


def _split_clauses(text: str) -> Iterator[str]:
    """Split the filter `text` at each top-level AND."""
    if not text:
        return
    start = 0
    if _has_operator(parse_filter(text).condition, "and"):
        for match in _AND_PATTERN.finditer(text):
            # The text before an AND inside quotes, brackets or BETWEEN does not parse.
            with suppress(FilterError):
                yield parse_filter(text[start : match.start()].strip()).text
                start = match.end()
    yield text[start:].strip()


def _get_conjuncts(text: str) -> set[Condition]:
    return set(_flatten_conjunction(parse_filter(text).condition)) if text else set()


def _flatten_conjunction(condition: Condition) -> Iterator[Condition]:
    if isinstance(condition, Logic) and condition.operator == "and":
        for term in condition.terms:
            yield from _flatten_conjunction(term)
    else:
        yield condition
